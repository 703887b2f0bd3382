"""Opening a SQLite store's file, and keeping the file together with its log.

Recent commits are only in the log, FILE-wal. A file without its log is an older state of the
store, in which a write that has run may look as if it had not. So while the log holds anything,
the file's header carries a different application id, written there directly. The log holds the
header with the usual id. Whoever moves the log into the file, even another program, thereby
restores the usual id, and a file that still has the other one is known to need its log.
"""

import contextlib
import errno
import os
import secrets
import sqlite3
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from sureloop.errors import StoreError, UsageError
from sureloop.events import FORMAT
from sureloop.stores import sqlite_search, sqlite_tables
from sureloop.stores.locks import lock_in_use, lock_name

DEFAULT_PATH = ".sureloop/runs.db"
MEMORY = ":memory:"

_WHOLE, _NEEDS_LOG = b"Sure", b"Sur+"
_ID_OFFSET = 68
_SET_WHOLE = f"PRAGMA application_id = {int.from_bytes(_WHOLE)}"
_PRAGMAS = (
    "synchronous = NORMAL",
    "secure_delete = ON",
    "cache_size = -256",  # KB. The system caches the file too, and an append touches few pages.
)

_NOT_A_STORE = "it is not a Sureloop store. Choose another path."
_REMOVED = "it was removed while in use. Restart the program to begin a new one."
_NO_DESCRIPTOR = "there are too many open files. Close some or raise `ulimit -n`, then resume."
_REASONS = {
    sqlite3.SQLITE_BUSY: "another program has kept it locked for too long. Close that.",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space, then resume.",
    sqlite3.SQLITE_IOERR: "the disk failed or is full. Check it, then resume.",
    sqlite3.SQLITE_READONLY: "it or its folder is read-only. Allow writing, or choose another.",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Give the path of a file that you may write.",
    sqlite3.SQLITE_NOTADB: _NOT_A_STORE,
    sqlite3.SQLITE_CORRUPT: "it is damaged. Restore it from a backup.",
}
_LIKE_SQLITES = {
    errno.ENOSPC: sqlite3.SQLITE_FULL,
    errno.EIO: sqlite3.SQLITE_IOERR,
    errno.EISDIR: sqlite3.SQLITE_CANTOPEN,
}


class MissingLog(StoreError):
    """The file was moved or copied without its log."""


def code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def unusable(place: str, why: str | sqlite3.Error | OSError) -> StoreError:
    if isinstance(why, sqlite3.Error) and code_of(why) == sqlite3.SQLITE_CANTOPEN:
        try:  # SQLite does not say whether the process has run out of descriptors.
            FileIO(os.devnull).close()
        except OSError as error:
            why = error
    if isinstance(why, sqlite3.Error):
        why = _REASONS.get(code_of(why), f"{why}.")
    elif isinstance(why, OSError) and why.errno in (errno.EMFILE, errno.ENFILE):
        why = _NO_DESCRIPTOR
    elif isinstance(why, OSError):
        other = f"{why.strerror}. Choose a place you may write."
        why = _REASONS.get(_LIKE_SQLITES.get(why.errno or 0, 0), other)
    return StoreError(f"Cannot use the store {place}: {why}")


def connect(place: str) -> sqlite3.Connection:
    db = sqlite3.connect(place, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        db.create_function("has_phrases", 2, sqlite_search.has_phrases)
        for pragma in _PRAGMAS:
            db.execute(f"PRAGMA {pragma}")
    except BaseException:
        db.close()
        raise
    return db


def transaction(db: sqlite3.Connection, kind: str = "IMMEDIATE") -> sqlite3.Connection:
    """Begin a transaction, for a `with` statement to commit or roll back."""
    db.execute(f"BEGIN {kind}")
    return db


class Database:
    """An open store, in the current format."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.file: FileIO | None = None
        self.log: FileIO | None = None
        with contextlib.ExitStack() as opened:
            if place != MEMORY:
                _create_private(Path(place))
                mode = "r+" if os.access(place, os.W_OK) else "r"
                self.file = opened.enter_context(FileIO(place, mode))
                self._check(self.file)
            later = opened.enter_context(contextlib.ExitStack())  # Closed after the connection.
            self.db = opened.enter_context(contextlib.closing(connect(place)))
            self._prepare()
            if place != MEMORY:
                self.log = later.enter_context(FileIO(place + "-wal"))
                lock_in_use(place, opened)
            self._files = {f.name: os.fstat(f.fileno()) for f in (self.file, self.log) if f}
            self.close = opened.pop_all().close

    def _check(self, file: FileIO) -> None:
        if os.fstat(file.fileno()).st_size == 1:  # SQLite would take this for an empty database.
            raise unusable(self.place, _NOT_A_STORE)
        if not lock_name(file, self.place):
            raise unusable(
                self.place,
                "it is in use under another name, such as a hard link or a mount of this one file."
                " Use one path for it, or mount its whole folder.",
            )
        # The id is read twice, because another process may be closing the store just now.
        if self._needs_log() and not self.has_log() and self._needs_log():
            raise MissingLog(
                f"Cannot use the store {self.place}: its latest changes are in a log that is"
                f" missing. Put the -wal file from beside the original at {self.place}-wal. If"
                f" that is lost, `sureloop backup NEW_FILE --store {self.place}` saves the rest,"
                " and holds each open write in doubt."
            )

    def _needs_log(self) -> bool:
        return bool(self.file and os.pread(self.file.fileno(), 4, _ID_OFFSET) == _NEEDS_LOG)

    def has_log(self) -> bool:
        try:
            return os.path.getsize(self.place + "-wal") > 0
        except FileNotFoundError:
            return False

    def _prepare(self) -> None:
        version, whole = self._format()  # First, so that somebody else's file is left untouched.
        self.db.execute("PRAGMA journal_mode = WAL")
        if version < FORMAT or not whole:
            with transaction(self.db):
                if (version := self._format()[0]) < FORMAT:
                    sqlite_tables.create(self.db, version)
                self.db.execute(_SET_WHOLE)
            # Otherwise the file alone would pass for a new store, or for one of the old format.
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._format()  # A read, which opens the log.

    def _format(self) -> tuple[int, bool]:
        """The format, or 0 for an empty database, and whether it has the usual id."""
        owner, version, tables = self.db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner not in map(int.from_bytes, (_WHOLE, _NEEDS_LOG)):
            raise unusable(self.place, _NOT_A_STORE)
        if version > FORMAT:
            newer = f"its format is {version}, newer than {FORMAT}. Upgrade Sureloop."
            raise unusable(self.place, newer)
        return version if tables else 0, owner == int.from_bytes(_WHOLE)

    def require_log(self, db: sqlite3.Connection) -> None:
        """After a commit, record in the file that it needs its log."""
        if not self.file or self._needs_log():
            return
        # Under the write lock, no checkpoint can take the usual id out of the log meanwhile.
        with transaction(db):
            if self.has_log():
                db.execute(_SET_WHOLE)
                os.pwrite(self.file.fileno(), _NEEDS_LOG, _ID_OFFSET)
                try:
                    db.commit()
                except sqlite3.Error:
                    os.pwrite(self.file.fileno(), _WHOLE, _ID_OFFSET)
                    raise

    def check_present(self) -> None:
        """Raise if the file or its log has been removed, so that commits would be lost."""
        try:
            present = all(os.path.samestat(os.stat(name), was) for name, was in self._files.items())
        except FileNotFoundError:
            present = False
        if not present:
            raise unusable(self.place, _REMOVED)


def _create_private(path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.match(DEFAULT_PATH):
            path.with_name(".gitignore").write_text("*\n")
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


@contextlib.contextmanager
def new_file(path: str) -> Iterator[str]:
    """An empty file to fill, which gets the name `path` only once it is complete."""
    if os.path.lexists(path) or os.path.lexists(path + "-wal"):
        raise UsageError(f"{path} or its log exists already. Name a new file.")
    partial = Path(f"{path}.{secrets.token_hex(4)}.partial").absolute()
    try:
        _create_private(partial)
        yield str(partial)
        with FileIO(partial) as file:
            os.fsync(file)
        partial.rename(path)
    except (sqlite3.Error, OSError) as error:
        raise unusable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_snapshot(db: sqlite3.Connection, path: str) -> None:
    with new_file(path) as partial:
        db.execute("VACUUM INTO ?", [partial])
        with contextlib.closing(connect(partial)) as copy:
            copy.execute("UPDATE store SET id = ?", [secrets.token_hex(16)])
            copy.execute(_SET_WHOLE)
