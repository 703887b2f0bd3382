import subprocess
import sys


def test_importing_on_windows_names_wsl():
    like_windows = "import os, sys; sys.platform = 'win32'; del os.register_at_fork"
    command = [sys.executable, "-c", f"{like_windows}; import sureloop"]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: ") and "WSL" in last_line
