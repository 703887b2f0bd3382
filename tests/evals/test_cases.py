"""Cases in JSON Lines."""

import pytest

from sureloop import UsageError
from sureloop.evals import Case, load_cases
from sureloop.evals.cases import append_case

LINES = ['{"request": "Grüße\u2028"}', '{"request": ["a", "b"], "id": "two", "calls": ["look"]}']


@pytest.mark.parametrize("start", ["", "\ufeff", "\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_a_file_as_people_save_it(tmp_path, start, newline):
    path = tmp_path / "cases.jsonl"
    path.write_bytes((start + newline.join(LINES)).encode())
    added = Case("Third", facts=["x", ["y", "z"]], calls={"tool": "t", "args": {"n": 1}})
    append_case(path, added)
    two = Case(["a", "b"], id="two", calls="look")
    assert load_cases(path) == [Case("Grüße\u2028"), two, added]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"request": "a"', "not valid JSON"),
        ("[1]", "one case on each line"),
        ("{}", "request: Field required"),
        ('{"request": " "}', "request: it is blank"),
        ('{"request": []}', "request"),
        ('{"request": "a", "fact": "b"}', "no field 'fact'"),
        ('{"request": "a", "self": 1}', "no field 'self'"),
        ('{"request": "a", "facts": [[]]}', "facts"),
        ('{"request": "a", "status": "fine"}', "status"),
        ('{"request": "a", "decisions": "yes"}', '"approve"'),
        ('{"request": "a", "decisions": 5}', "decisions"),
        ('{"request": "a", "calls": [{"name": "f"}]}', "calls"),
        ('{"request": "a", "world": "os.system"}', "world"),
        ("[" * 5000, "nested"),
        (LINES[0], "its own id"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = tmp_path / "cases.jsonl"
    path.write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(UsageError, match=r"cases\.jsonl, line 3: ") as raised:
        load_cases(path)
    assert message in str(raised.value)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load_cases(tmp_path / "none.jsonl")
    (tmp_path / "wide.jsonl").write_text(LINES[0], "utf-16")
    with pytest.raises(UsageError, match="UTF-8"):
        load_cases(tmp_path / "wide.jsonl")
