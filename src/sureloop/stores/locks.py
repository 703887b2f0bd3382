"""Locks on bytes of a store's file, which the system frees the instant that a process dies.

A process loses its ordinary locks on a file when it closes any descriptor of it, as a tool that
searches the folder would. Linux has locks that belong to one descriptor, so there we use those,
on the database itself: that cannot be removed unnoticed, and is the same under any name.
"""

import errno
import fcntl
import hashlib
import os
import struct
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from io import FileIO

from sureloop.errors import RunBusy

_OWN_LOCKS = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x")
# The bytes that SQLite locks to say "in use", in the database and in its shared memory.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}
# Our own two ranges of bytes, far beyond those.
_RANGE = 2**56
_CLAIMS, _NAMES = _RANGE, 2 * _RANGE


def _offset(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def _lock(file: FileIO, kind: int, start: int, length: int = 1) -> None:
    if sys.platform == "linux":
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))
    else:
        operation = fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX | fcntl.LOCK_NB
        fcntl.lockf(file, operation, length, start)


def lock_in_use(database: str, until: ExitStack) -> None:
    """Double SQLite's own locks. Without them, another process would remove the live log."""
    for suffix, (start, length) in _IN_USE.items() if _OWN_LOCKS else ():
        _lock(until.enter_context(FileIO(database + suffix)), fcntl.F_RDLCK, start, length)


def lock_name(file: FileIO, path: str) -> bool:
    """False if the file is in use under another name, and so with another log."""
    if sys.platform != "linux":
        return os.fstat(file.fileno()).st_nlink == 1
    folder, name = os.path.split(path)
    mine = _NAMES + _offset(f"{os.stat(folder).st_ino} {name!r}")
    _lock(file, fcntl.F_RDLCK, mine)
    for start, end in (_NAMES, mine), (mine + 1, _NAMES + _RANGE):
        asked = _FLOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0)
        if _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK:
            return False
    return True


class FileLocks:
    """Claims across processes, or within this one if there is no `database`.

    A claim is a lock in the file DATABASE-locks, which works on every system. Format 1 kept it
    there too, so a process that upgrades a store cannot take a run from an older one.
    Where the system allows, the database is locked too, since the other file may be removed.
    """

    _files: tuple[tuple[FileIO, int], ...] = ()  # Each with the start of its range of bytes.

    def __init__(self, database: str | None) -> None:
        self._held: set[int] = set()  # A holder's own locks never conflict, so it keeps count.
        self._mutex = threading.Lock()
        if database:
            descriptor = os.open(database + "-locks", os.O_RDWR | os.O_CREAT, 0o600)
            self._files = ((FileIO(descriptor, "r+"), 0),)
        if database and _OWN_LOCKS:  # SQLite's own unlocking would free ordinary locks there.
            self._files += ((FileIO(database, "r+"), _CLAIMS),)

    def claim(self, key: str) -> "FileClaim":
        offset = _offset(key)
        with self._mutex:
            if offset in self._held or not self._take(offset):
                raise RunBusy(f"A live process is driving {key}. Try again when it has finished.")
            self._held.add(offset)
        return FileClaim(self, offset)

    def release(self, offset: int) -> None:
        with self._mutex:
            self._lock_all(fcntl.F_UNLCK, offset)
            self._held.discard(offset)

    def close(self) -> None:
        files, self._files = self._files, ()
        for file, _ in files:
            file.close()

    __del__ = close

    def _take(self, offset: int) -> bool:
        try:
            self._lock_all(fcntl.F_WRLCK, offset)
        except OSError as error:
            self._lock_all(fcntl.F_UNLCK, offset)
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def _lock_all(self, kind: int, offset: int) -> None:
        for file, start in self._files:
            _lock(file, kind, start + offset)


@dataclass(frozen=True, slots=True)
class FileClaim:
    """One locked byte."""

    locks: FileLocks
    offset: int

    def held(self) -> bool:
        return True  # It lasts as long as the process, so it needs no lease.

    async def release(self) -> None:
        self.locks.release(self.offset)
