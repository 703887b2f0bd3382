import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sureloop import Agent
from sureloop.runtime.parts import OtherParts

SAMPLE = Path(__file__).with_name("programs") / "typed.py"


def mypy():
    return [sys.executable, "-m", "mypy", "--strict", "--follow-imports", "silent"]


def pyright():
    import pyright

    # The package's own command would look for updates, and download Node.js if there is none.
    return ["node", Path(pyright.__file__).parent / "dist/index.js", "--pythonpath", sys.executable]


@pytest.mark.parametrize("checker", [mypy, pytest.param(pyright, marks=pytest.mark.node)])
def test_a_checker_objects_to_the_wrong_lines_and_no_others(checker, tmp_path):
    (tmp_path / "typed.py").write_text(code := SAMPLE.read_text())
    done = subprocess.run([*checker(), "typed.py"], cwd=tmp_path, capture_output=True, text=True)
    objected = {int(n) for n in re.findall(r"typed\.py:(\d+):(?:\d+ -)? error", done.stdout)}
    wrong = {n for n, line in enumerate(code.splitlines(), 1) if line.endswith("# wrong")}
    assert objected == wrong, done.stdout + done.stderr


def test_using_is_typed_for_every_parameter_of_an_agent():
    typed = {*OtherParts.__annotations__, "output"} - {"origin", "sandbox"}
    assert typed == set(inspect.signature(Agent).parameters)
