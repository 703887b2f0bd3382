import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sureloop.mcp import Server


class Awkward:
    """Sets up awkward.py in a folder, and reads its notes."""

    command = (sys.executable, "-S", str(Path(__file__).with_name("awkward.py")))

    def __init__(self, folder):
        self.folder, self.servers = folder, []
        self.offer("look", "send")

    def offer(self, *tools):
        named = [{"name": tool} if isinstance(tool, str) else tool for tool in tools]
        full = [{"inputSchema": {"type": "object"}, **tool} for tool in named]
        (self.folder / "tools.json").write_text(json.dumps(full))

    def server(self, *flags, name="s", reads=("look",), **options):
        server = Server(name, [*self.command, *flags], cwd=self.folder, reads=reads, **options)
        self.servers.append(server)
        return server

    def notes(self, name):
        file = self.folder / name
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []

    def called(self):
        return [name for name, _ in self.notes("calls")]

    def alive(self):
        return sum(running(pid) for start in self.notes("starts") for pid in start["pids"])


def running(pid):
    try:
        os.kill(pid, 0)
        # In a container nobody may reap an orphan that has ended.
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


@pytest.fixture
def awkward(tmp_path):
    awkward = Awkward(tmp_path)
    yield awkward
    for server in awkward.servers:
        server.close()


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture
def repo(tmp_path):
    """A git repository with one file staged."""
    folder = tmp_path / "repo"
    folder.mkdir()
    (folder / "note.txt").write_text("hello")
    for words in (
        "init --quiet",
        "config user.name Test",
        "config user.email test@example.com",
        "config core.hooksPath .git/hooks",
        "add note.txt",
    ):
        subprocess.run(["git", "-C", folder, *words.split()], check=True)
    return str(folder)
