"""Run a server, and end it and all that it started once its owner has gone, however that went.

Usage: python guard.py OWNER_PID COMMAND... as the leader of a new process group.
"""

import os
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 1.0


def main(owner: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass on to the server.
    server = subprocess.Popen(command)
    os.close(0)  # Each end must see at once that the other has closed its pipe.
    os.close(1)
    ended = threading.Thread(target=server.wait, daemon=True)
    ended.start()
    while ended.is_alive() and os.getppid() == owner:
        ended.join(0.25)
    ended.join(GRACE_SECONDS)  # Its input has closed, which is how MCP asks a server to leave.
    os.killpg(0, signal.SIGTERM)
    ended.join(GRACE_SECONDS)
    time.sleep(0.02)  # For its own children to act on the signal.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():
        sys.exit("This would signal other programs: start it in a process group of its own.")
    main(int(sys.argv[1]), sys.argv[2:])
