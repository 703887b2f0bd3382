import re
from pathlib import Path

from sureloop import limits

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guarantees.md").read_text()


def test_every_test_that_the_page_names_exists():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert len(named) > 40
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()


def test_the_page_states_every_limit_of_size():
    stated = re.findall(r"^\|[^|]+\| ([\d,]+) ", PAGE, re.M)
    enforced = {f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert enforced <= set(stated)
