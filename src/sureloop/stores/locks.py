"""Claims as locks on bytes of a file, which the system frees the instant that a driver dies."""

import errno
import fcntl
import hashlib
import os
import threading
import weakref
from dataclasses import dataclass

from sureloop.errors import RunBusy


class FileLocks:
    """Locks across processes, or within this one if there is no `path`."""

    def __init__(self, path: str | None) -> None:
        self._held: set[int] = set()  # A process's own locks never conflict, so it keeps count.
        self._mutex = threading.Lock()
        self._fd = None if path is None else os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if self._fd is not None:
            weakref.finalize(self, os.close, self._fd).atexit = False

    def claim(self, key: str) -> "FileClaim":
        offset = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
        with self._mutex:
            if offset in self._held or not self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, offset):
                raise RunBusy(f"A live process is driving {key}. Try again when it has finished.")
            self._held.add(offset)
        return FileClaim(self, offset)

    def release(self, offset: int) -> None:
        with self._mutex:
            self._lock(fcntl.LOCK_UN, offset)
            self._held.discard(offset)

    def forget(self) -> None:
        """A forked child inherits none of its parent's locks."""
        self._held, self._mutex = set(), threading.Lock()

    def _lock(self, operation: int, offset: int) -> bool:
        try:
            if self._fd is not None:
                fcntl.lockf(self._fd, operation, 1, offset)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True


@dataclass(frozen=True)
class FileClaim:
    locks: FileLocks
    offset: int

    def held(self) -> bool:
        return True  # It lasts as long as the process, so it needs no lease.

    async def release(self) -> None:
        self.locks.release(self.offset)
