"""The journal in one SQLite file, shared by the processes of one machine.

A commit is a write to the log, which survives `kill -9` and takes microseconds, so it runs on the
event loop. Syncing takes milliseconds, so one thread does it for all the runs that are waiting.
"""

import asyncio
import atexit
import contextlib
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from sureloop.concurrency import resolve_all, spawn
from sureloop.errors import StoreError
from sureloop.events import FORMAT
from sureloop.stores.base import Claim, Query, Store, Summary
from sureloop.stores.locks import FileLocks, mark_in_use

T = TypeVar("T")

DEFAULT_PATH = ".sureloop/runs.db"
MEMORY = ":memory:"
LOCKED_SECONDS = 10
sync_file = getattr(os, "fdatasync", os.fsync)  # macOS has only the slower one.
_APPLICATION_ID = int.from_bytes(b"Sure")

# An event's id is its run's number and then its position, so events need no index.
_SCHEMA = f"""
CREATE TABLE runs (
    n INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, user_id TEXT,
    conversation TEXT, parent TEXT, created REAL NOT NULL, status TEXT NOT NULL,
    pending INTEGER NOT NULL, due REAL, summary TEXT NOT NULL);
CREATE INDEX runs_status ON runs (status);
CREATE INDEX runs_user ON runs (user_id) WHERE user_id IS NOT NULL;
CREATE INDEX runs_conversation ON runs (conversation) WHERE conversation IS NOT NULL;
CREATE INDEX runs_pending ON runs (n) WHERE pending > 0;
CREATE INDEX runs_due ON runs (due) WHERE due IS NOT NULL;
CREATE TABLE events (id INTEGER PRIMARY KEY, data TEXT NOT NULL);
CREATE TABLE records (shelf TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (shelf, key));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT}
"""
_APPEND = """
INSERT INTO events SELECT (n << 32) + column1, column2 FROM (VALUES {}), runs
WHERE id = ? AND (? OR EXISTS (SELECT 1 FROM events WHERE id = (n << 32) + ?))
"""
_ROWS_AT_ONCE = 100
_PRAGMAS = (
    "synchronous = NORMAL",
    "journal_mode = WAL",
    "secure_delete = ON",
    "cache_size = -256",  # KB. The system caches the file too, and an append touches few pages.
)
_RANGE = "events.id > (n << 32) + ? AND events.id < (n + 1) << 32"

_NOT_A_STORE = "it is not a Sureloop store. Choose another path."
_REMOVED = "it was removed while in use. Restart the program to begin a new one."
_MENDS = {
    sqlite3.SQLITE_BUSY: f"another program has kept it locked for {LOCKED_SECONDS} s. Close that.",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space, then resume.",
    sqlite3.SQLITE_IOERR: "the disk failed or is full. Check it, then resume.",
    sqlite3.SQLITE_READONLY: "it or its folder is read-only. Allow writing, or choose another.",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Give the path of a file that you may write.",
    sqlite3.SQLITE_NOTADB: _NOT_A_STORE,
    sqlite3.SQLITE_CORRUPT: "it is damaged. Restore it from a backup.",
}


class SQLiteStore(Store):
    """Get one from `open_store`."""

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self._mutex = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._locks: FileLocks | None = None
        self._unsynced: list[asyncio.Future[str | None]] = []
        self._syncing = False
        self._opened = contextlib.ExitStack()
        # At exit `_disconnect` closes it instead, since a thread may still be at work.
        weakref.finalize(self, self._opened.close).atexit = False
        _stores.add(self)

    async def append(
        self,
        run_id: str,
        seq: int,
        rows: Sequence[str],
        *,
        summary: Summary | None,
        durable: bool,
        claim: Claim | None,
    ) -> bool:
        def insert(db: sqlite3.Connection) -> bool:
            if summary is None and len(rows) <= _ROWS_AT_ONCE:  # One statement is a transaction.
                return _insert(db, run_id, seq, rows)
            with _transaction(db):
                if summary:
                    _index(db, summary, new=seq == 1)
                for at in range(0, len(rows), _ROWS_AT_ONCE):
                    if not _insert(db, run_id, seq + at, rows[at : at + _ROWS_AT_ONCE]):
                        raise sqlite3.IntegrityError  # Takes the summary back too.
            return True

        try:
            appended = await self._use(insert)
        except sqlite3.IntegrityError:
            return False
        if durable:
            await self._sync()
        return appended

    async def read(self, run_id: str, since: int = 0) -> list[str]:
        sql = f"SELECT data FROM runs, events WHERE runs.id = ? AND {_RANGE} ORDER BY events.id"
        return [data for (data,) in await self._rows(sql, run_id, since)]

    async def claim(self, key: str) -> Claim:
        def claim(_: sqlite3.Connection) -> Claim:
            if self._locks is None:
                self._locks = FileLocks(None if self.place == MEMORY else self.place + "-locks")
            return self._locks.claim(key)

        return await self._use(claim)

    async def find(self, query: Query) -> list[Summary]:
        clauses, parameters = query.sql(lambda _: "?")
        rows = await self._rows(f"SELECT summary FROM runs {clauses}", *parameters)
        return [Summary.decode(summary) for (summary,) in rows]

    async def delete(self, run_id: str) -> None:
        def delete(db: sqlite3.Connection) -> None:
            events = f"SELECT events.id FROM runs, events WHERE runs.id = ? AND {_RANGE}"
            with _transaction(db):
                db.execute(f"DELETE FROM events WHERE id IN ({events})", (run_id, 0))
                db.execute("DELETE FROM runs WHERE id = ?", (run_id,))
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log holds old copies of the text.

        await self._use(delete)

    async def put(self, shelf: str, key: str, value: str) -> None:
        await self._rows("REPLACE INTO records VALUES (?, ?, ?)", shelf, key, value)

    async def records(self, shelf: str | None = None) -> list[tuple[str, str, str]]:
        if shelf is None:
            return await self._rows("SELECT * FROM records ORDER BY shelf, key")
        return await self._rows("SELECT * FROM records WHERE shelf = ? ORDER BY key", shelf)

    async def _rows(self, sql: str, *parameters: Any) -> list[Any]:
        return await self._use(lambda db: db.execute(sql, parameters).fetchall())

    async def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work`, and wait out other writers without holding up the event loop."""
        began = time.monotonic()
        while True:
            try:
                with self._mutex:
                    self._db = self._db or self._connect()
                    return work(self._db)
            except sqlite3.IntegrityError:
                raise
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                waited = time.monotonic() - began
                if code != sqlite3.SQLITE_BUSY or waited > LOCKED_SECONDS:
                    raise self._unusable(_MENDS.get(code, f"{error}.")) from None
            except OSError as error:
                raise self._unusable(f"{error.strerror}. Choose a place you may write.") from None
            await asyncio.sleep(min(waited / 4 + 0.001, 0.05) * random.random())

    def _unusable(self, why: str) -> StoreError:
        return StoreError(f"Cannot use the store {self.place}: {why}")

    def _connect(self) -> sqlite3.Connection:
        if self.place != MEMORY:
            _create_private(Path(self.place))
            self._file = os.stat(self.place)
            if self._file.st_size == 1:  # SQLite would take this for an empty database.
                raise self._unusable(_NOT_A_STORE)
        db = sqlite3.connect(self.place, timeout=0, isolation_level=None, check_same_thread=False)
        with contextlib.ExitStack() as opened:
            opened.callback(db.close)
            new = self._is_new(db)  # First of all, so that somebody else's file is left untouched.
            for pragma in _PRAGMAS:
                db.execute(f"PRAGMA {pragma}")
            if new:
                with _transaction(db):
                    for statement in _SCHEMA.split(";") if self._is_new(db) else ():
                        db.execute(statement)
            if self.place != MEMORY:
                self._is_new(db)  # A read, which opens the log.
                mark_in_use(self.place, opened)
            self._opened.push(opened.pop_all())
        return db

    def _is_new(self, db: sqlite3.Connection) -> bool:
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner != _APPLICATION_ID:
            raise self._unusable(_NOT_A_STORE)
        if version > FORMAT:
            raise self._unusable(f"its format is {version}, newer than {FORMAT}. Upgrade Sureloop.")
        return not tables

    async def _sync(self) -> None:
        if self.place == MEMORY:
            return
        synced: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        with self._mutex:
            self._unsynced.append(synced)
            if not self._syncing:
                self._syncing = True
                spawn(self._sync_for_all)
        if fault := await synced:
            raise self._unusable(fault)

    def _sync_for_all(self) -> None:
        while True:
            with self._mutex:
                waiting, self._unsynced = self._unsynced, []
                self._syncing = bool(waiting)
            if not waiting:
                return
            fault = self._sync_log()
            resolve_all([(future, fault) for future in waiting])

    def _sync_log(self) -> str | None:
        """Sync every commit so far, or say why that cannot be done."""
        try:
            with self._mutex:  # If the connection has been closed since, that synced it.
                log = FileIO(self.place + "-wal") if self._db else None
            if log:
                with log:
                    sync_file(log)  # SQLite itself syncs whatever it moves out of the log.
            return None if os.path.samestat(self._file, os.stat(self.place)) else _REMOVED
        except FileNotFoundError:
            return _REMOVED
        except OSError:
            return _MENDS[sqlite3.SQLITE_IOERR]

    def _disconnect(self) -> None:
        """With the mutex held. The last process to do this moves the log into the file."""
        if self._db and self.place != MEMORY:
            self._db = None
            self._opened.close()

    def _before_fork(self) -> None:
        # A child that inherited the connection would believe that it holds the parent's locks.
        self._mutex.acquire()
        self._disconnect()

    def _after_fork(self, in_child: bool) -> None:
        if in_child:
            self._unsynced, self._syncing = [], False
            if self._locks:  # Or the child would keep its parent's claims after the parent's death.
                self._locks.close()
            self._locks = None
        self._mutex.release()


def _create_private(path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.match(DEFAULT_PATH):
            path.with_name(".gitignore").write_text("*\n")
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


@contextlib.contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _insert(db: sqlite3.Connection, run_id: str, seq: int, rows: Sequence[str]) -> bool:
    values = (*chain.from_iterable(enumerate(rows, seq)), run_id, seq == 1, seq - 1)
    return db.execute(_append_sql(len(rows)), values).rowcount > 0


@cache
def _append_sql(rows: int) -> str:
    return _APPEND.format(",".join(["(?, ?)"] * rows))


def _index(db: sqlite3.Connection, run: Summary, *, new: bool) -> None:
    standing = (run.status, len(run.pending), run.due, run.encode())
    if new:
        about = (run.id, run.agent, run.user, run.conversation, run.parent, run.created)
        db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", about + standing)
    else:
        update = "UPDATE runs SET status = ?, pending = ?, due = ?, summary = ? WHERE id = ?"
        db.execute(update, (*standing, run.id))


_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_forking = threading.local()


@atexit.register
def _leave_whole_files() -> None:
    for store in list(_stores):
        with store._mutex:
            store._disconnect()


def _before_fork() -> None:
    _forking.stores = list(_stores)
    for store in _forking.stores:
        store._before_fork()


def _after_fork(in_child: bool) -> None:
    while _forking.stores:
        _forking.stores.pop()._after_fork(in_child)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
