"""The SQLite store among other users of its files."""

import shutil
import subprocess
import sys

import pytest

from sureloop import Agent, UsageError
from sureloop.testing import Scripted

PROGRAM = """
import os, pathlib, signal, subprocess, sys
from sureloop import Agent, RunBusy, tool
from sureloop.models import Planner
from sureloop.models import call

@tool(effect="read")
def search() -> None:
    for path in pathlib.Path().glob("*"):
        path.read_bytes()
    subprocess.run([sys.executable, "program.py", "rival"], check=True)

@tool(effect="write", approval=False)
def charge() -> None:
    print("charged", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

steps = [call("search"), call("charge")]
agent = Agent("a", model=Planner(lambda r: steps[len(r.calls)]), tools=[search, charge])
try:
    print(agent.run_sync("go", run_id="r").reason)
except RunBusy:
    print("busy")
"""


def python(*words, folder):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_a_tool_that_reads_the_stores_files_loses_no_lock(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert python("program.py", folder=tmp_path).stdout == "busy\ncharged\n"
    assert python("program.py", folder=tmp_path).stdout == "unknown_outcome\n"


def test_after_a_clean_exit_the_one_file_holds_everything(tmp_path):
    imports = "from sureloop import Agent; from sureloop.testing import Scripted"
    python(
        "-c", f"{imports}; a = Agent('a', model=Scripted('hi')); a.run_sync('go')", folder=tmp_path
    )
    copy = shutil.copy(tmp_path / "default.db", tmp_path / "copy.db")
    assert [run.output for run in Agent("a", model=Scripted(), store=copy).runs_sync()] == ["hi"]


@pytest.mark.parametrize("place", ["host=db password=hunter2", "mysql://ann:hunter2@db/runs"])
def test_another_kind_of_address_is_not_taken_for_a_path(place):
    with pytest.raises(UsageError, match="postgresql://") as refused:
        Agent("a", model=Scripted(), store=place)
    assert "hunter2" not in str(refused.value)
