import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def program(tmp_path):
    """Run one of `programs/` in a process of its own, since each host changes the whole process."""

    def program(name, *args):
        command = [sys.executable, Path(__file__).with_name("programs") / name, *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr and "on_event raised" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    return program
