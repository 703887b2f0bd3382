"""Cases in JSON Lines."""

from decimal import Decimal

import pytest

from sureloop import Agent, UsageError, tool
from sureloop.evals import Case, Suite, evaluate, load_cases
from sureloop.evals.cases import append_case
from sureloop.models import Planner, call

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


def test_keywords_may_be_typed_in_any_case():
    call = {"tool": "t", "outcome": "Not found"}
    typed = Case(
        "a", decisions=["Approve ", "REJECT: No", "Did not happen"], status="Done", calls=call
    )
    call["outcome"] = "not_found"
    assert typed == Case("a", decisions=["approve", "reject: No", "did_not_happen"], calls=call)


@pytest.mark.parametrize(
    ("args", "matches"),
    [
        ({"cents": "500"}, True),
        ({"cents": "501"}, False),
        ({"amount": 5}, True),
        ({"now": "TRUE"}, True),
        ({"now": "1"}, False),
        ({"order": "7"}, False),
    ],
)
async def test_a_number_in_quotes_is_that_number(args, matches):
    @tool(effect="read")
    def quote(cents: int, amount: Decimal, now: bool, order: str) -> None: ...

    def decide(request):
        values = {"cents": 500, "amount": "5.00", "now": True, "order": "007"}
        return "Done" if request.calls else call("quote", **values)

    pattern = {"tool": "quote", "args": args}
    cases = [Case("a", id="required", calls=pattern), Case("a", id="forbidden", forbidden=pattern)]
    results = await evaluate(Suite("s", Agent("a", model=Planner(decide), tools=[quote]), cases))
    passed = {trial.case: trial.passed for trial in results.trials}
    assert passed == {"required": matches, "forbidden": not matches}


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load_cases(tmp_path / "none.jsonl")
    (tmp_path / "wide.jsonl").write_text(LINES[0], "utf-16")
    with pytest.raises(UsageError, match="UTF-8"):
        load_cases(tmp_path / "wide.jsonl")
