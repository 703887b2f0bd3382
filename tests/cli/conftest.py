"""A shell in an empty folder, with real subprocesses and a real pseudo-terminal."""

import json
import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

import sureloop

PATIENCE = 90
STYLES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "LOGNAME": "me",
            "PYTHONPATH": str(Path(sureloop.__file__).parents[1]),  # The code under test.
        }
        self.started = []

    def __call__(self, *args, code=0, input="", cwd=None, **env):
        done = subprocess.run(
            ["sureloop", *map(str, args)],
            input=input,
            capture_output=True,
            encoding="utf-8",
            cwd=cwd or self.folder,
            env=self.env | env,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def refuses(self, *args, **options):
        """The one line that a command was refused with."""
        lines = self(*args, code=2, **options).stderr.splitlines()
        assert lines[-1].startswith("Error: "), lines
        return lines[-1]

    def paste(self, text, verb, **options):
        """Run the first command of this kind that was printed in `text`."""
        line = re.search(rf"sureloop {verb} [^\r\n]*", text)[0]
        return self(*shlex.split(line)[1:], **options)

    def start(self, *args, **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            ["sureloop", *args], cwd=self.folder, env=self.env, text=True, **pipes | streams
        )
        self.started.append(process)
        return process

    def start_held(self, tool, *args):
        """Start a command, and return once it is inside that tool. `release` lets it go on."""
        (self.folder / f"hold-{tool}").touch()
        process = self.start(*args)
        self.await_tool()
        return process

    def await_tool(self):
        deadline = time.monotonic() + PATIENCE
        while not (self.folder / "reached").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        (self.folder / "reached").unlink()

    def release(self, tool):
        (self.folder / f"hold-{tool}").unlink()

    def terminal(self, *args):
        return Terminal(self, args)

    @staticmethod
    def script(*replies):
        """A request for desk.py. A reply is a (tool, arguments) pair, or a list of them."""
        return json.dumps([reply if isinstance(reply, list) else [reply] for reply in replies])

    @property
    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text().splitlines() if path.exists() else []


class Terminal:
    def __init__(self, shell, args):
        self.master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (30, 100))
        self.process = shell.start(*args, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.raw, self._seen = b"", 0

    @property
    def text(self):
        return STYLES.sub("", self.raw.decode(errors="replace"))

    def _read(self, deadline):
        left = deadline - time.monotonic()
        assert left > 0 and select.select([self.master], [], [], left)[0], self.text
        try:
            data = os.read(self.master, 65536)
        except OSError:  # Linux's way of saying that the other end has closed.
            data = b""
        self.raw += data
        return data

    def expect(self, text):
        deadline = time.monotonic() + PATIENCE
        while (found := self.text.find(text, self._seen)) < 0:
            assert self._read(deadline), f"{text!r} never came:\n{self.text}"
        self._seen = found + len(text)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def reply(self, prompt, line):
        self.expect(prompt)
        self.type(line + "\n")

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        while self._read(deadline):
            pass
        os.close(self.master)
        assert "Traceback" not in self.text, self.text
        return self.process.wait()


@pytest.fixture
def sh(tmp_path):
    folder = tmp_path.resolve() / "my project"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("desk.py"), folder)
    shell = Shell(folder)
    yield shell
    for process in shell.started:
        process.kill()
        process.communicate()
