"""The journal in one SQLite file, shared by the processes of one machine.

A commit is a write to the log, which survives `kill -9` and takes microseconds, so it runs on the
event loop. Syncing takes milliseconds, so one thread does it for all the runs that are waiting.
Long queries and bulk changes run on another thread, with a connection of their own.
"""

import asyncio
import atexit
import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any, TypeVar

from sureloop import clock
from sureloop.concurrency import resolve_all, spawn
from sureloop.errors import StoreError
from sureloop.stores import sqlite_erase as erase
from sureloop.stores import sqlite_file, sqlite_search
from sureloop.stores import sqlite_tables as tables
from sureloop.stores.base import Claim, Reservation, Reserved
from sureloop.stores.locks import FileLocks
from sureloop.stores.rows import Commit, Entry
from sureloop.stores.sql import HAS_UNINDEXED, MANY, SQLStore
from sureloop.stores.sqlite_file import Database, MissingLog, code_of, transaction, unusable
from sureloop.text import is_id

T = TypeVar("T")

DEFAULT_PATH, MEMORY = sqlite_file.DEFAULT_PATH, sqlite_file.MEMORY
LOCKED_SECONDS = 10
QUICK_SECONDS = 0.01  # A query that takes longer on the event loop starts again on a thread.
sync_file = getattr(os, "fdatasync", os.fsync)  # macOS has only the slower one.

_READ = """
SELECT data FROM summaries, events
WHERE summaries.id = ? AND events.id > (n << 32) + ? AND events.id < (n + 1) << 32
ORDER BY events.id LIMIT ?
"""


class _TooSlow(Exception):
    """A query was stopped, because it held up the event loop."""


class _Busy:
    """Waits out other writers without holding up the event loop."""

    waited, failures = 0.0, 0  # Time in which the event loop was busy does not count.

    def __init__(self, place: str) -> None:
        self.place = place

    async def wait_or_raise(self, error: sqlite3.Error | OSError) -> None:
        if code_of(error) != sqlite3.SQLITE_BUSY or self.waited > LOCKED_SECONDS:
            raise unusable(self.place, error) from None
        await asyncio.sleep(pause := clock.backoff(self.failures // 3, 0.001, 0.03))
        self.waited, self.failures = self.waited + pause, self.failures + 1


class SQLiteStore(SQLStore):
    """Get one from `open_store`."""

    LENGTH = tables.LENGTH
    _candidates = staticmethod(sqlite_search.candidates)
    _contains = staticmethod(sqlite_search.contains)

    def __init__(self, place: str) -> None:
        super().__init__(place)
        # These locks are taken in this order.
        self._bulk = threading.RLock()  # For opening, and for the thread's connection.
        self._syncer = threading.Lock()
        self._mutex = threading.Lock()  # For the event loops' connection, and for the rest.
        self._database: Database | None = None
        self._claims: FileLocks | None = None
        self._unsynced: list[asyncio.Future[StoreError | None]] = []
        self._syncing = self._indexing = False
        self._queued = 0.0  # Roughly, how many batches this process has left for search to index.
        self._opened = contextlib.ExitStack()
        # At exit `_disconnect` closes it instead, since a thread may still be at work.
        weakref.finalize(self, self._opened.close).atexit = False
        _stores.add(self)

    async def close(self) -> None:
        await _off_loop(self._close)

    async def commit(self, commit: Commit, claim: Claim | None = None) -> bool:
        queued = await self._on_loop(self._transact, tables.append, commit)
        if queued:
            self._index_soon(queued)
        return queued is not None

    async def read(self, run_id: str, since: int = 0, limit: int | None = None) -> list[str]:
        page = (min(max(since, 0), 2**31), MANY if limit is None else min(limit, MANY))
        rows = await self.select(_READ, run_id, *page) if is_id(run_id) else []
        return [data for (data,) in rows]

    async def claim(self, key: str) -> Claim:
        def claim(_: Connection) -> Claim:
            self._claims = self._claims or FileLocks(None if self.place == MEMORY else self.place)
            return self._claims.claim(key)

        return await self._on_loop(claim)

    async def reserved(self, key: str, now: float, but: str = "") -> Reserved:
        def read(db: Connection) -> Reserved:
            with transaction(db, "DEFERRED"):
                return self._quickly(db, tables.reserved, key, now, but)

        def catch_up(db: Connection) -> Reserved:
            tables.expire(db, key, now)
            return tables.reserved(db, key, now, but)

        try:
            return await self._on_loop(read)
        except _TooSlow:  # Many reservations have expired since the last one was made.
            return await self._write_in_bulk(catch_up)

    async def merge(self, reservations: Sequence[tuple[Reservation, int]]) -> None:
        await self._write_in_bulk(tables.merge, reservations)

    async def delete(
        self, run_ids: Sequence[str], reservations: Sequence[Reservation] = ()
    ) -> None:
        await self._write_in_bulk(tables.delete, run_ids, reservations)
        try:
            if pages := await self._on_thread(lambda db: erase.find_pages(db, self._open())):
                await self._on_thread(lambda db: erase.clear_pages(db, self._open(), pages))
        except StoreError as error:
            raise StoreError(
                "The runs are deleted, but their text is still in the store's files until the "
                f"next delete. {error}"
            ) from None

    async def snapshot(self, path: str) -> None:
        def salvage() -> None:
            with contextlib.closing(sqlite_file.connect(self.place)) as db:
                sqlite_file.write_snapshot(db, path)

        try:
            await self._on_thread(lambda db: sqlite_file.write_snapshot(db, path))
        except MissingLog:  # Such a file is an older state of the store, as any backup is.
            await self._retrying(salvage)

    async def select(self, sql: str, *values: Any) -> list[Any]:
        if "has_phrases" not in sql:  # The time limit cannot stop that function.
            with contextlib.suppress(_TooSlow):
                return await self._on_loop(self._quickly, _fetch, sql, values)
        return await self._on_thread(lambda db: _fetch(db, sql, values))

    async def execute(self, sql: str, *values: Any) -> None:
        await self._write_in_bulk(_fetch, sql, values)
        await self.sync()

    async def _index(self, entries: dict[str, list[Entry]]) -> None:
        await self._write_in_bulk(tables.index, entries)
        self._index_soon([entry for each in entries.values() for entry in each])

    def _index_soon(self, entries: Sequence[Entry]) -> None:
        """Start indexing for search, once these and earlier entries make up a batch."""
        for entry in entries:
            self._queued += 1 / sqlite_search.BATCH_CALLS
            self._queued += len(entry.data) / sqlite_search.BATCH_CHARS
        if self._queued >= 1 and not self._indexing:
            self._indexing, self._queued = True, 0
            _spawn_or_run(self._index_queue)

    def _index_queue(self) -> None:
        def batch(db: Connection) -> bool:
            db.execute("PRAGMA busy_timeout = 1000")
            # The event loops wait for this short batch. If thousands of runs kept retrying
            # instead, they would starve this thread of the interpreter while it holds the store.
            with transaction(db), self._mutex if self.place != MEMORY else contextlib.nullcontext():
                return sqlite_search.index_batch(db)

        try:
            with contextlib.suppress(sqlite3.Error, OSError, StoreError):  # The calls stay queued.
                while True:
                    with self._bulk:  # It must not open a store that has just been closed.
                        if not (self._database and self._in_bulk(batch)):
                            return
                    time.sleep(0.005)  # Let other writers in.
        finally:
            self._indexing = False

    async def _write_in_bulk(self, work: Callable[..., T], *args: Any) -> T:
        return await self._on_thread(lambda db: self._transact(db, work, *args))

    def _transact(self, db: Connection, work: Callable[..., T], *args: Any) -> T:
        with transaction(db):
            result = work(db, *args)
        # The commit stands even if this fails. `sync` insists on it.
        with contextlib.suppress(sqlite3.Error, OSError):
            self._open().require_log(db)
        return result

    def _quickly(self, db: Connection, read: Callable[..., T], *args: Any) -> T:
        """Raise `_TooSlow` if a read takes long. A write that is stopped may have committed."""
        deadline = time.monotonic() + QUICK_SECONDS
        if self.place != MEMORY:  # That has only one connection.
            db.set_progress_handler(lambda: time.monotonic() > deadline, 250)
        try:
            return read(db, *args)
        except sqlite3.OperationalError as error:
            raise _TooSlow if code_of(error) == sqlite3.SQLITE_INTERRUPT else error from None
        finally:
            db.set_progress_handler(None, 0)

    async def _on_loop(self, work: Callable[..., T], *args: Any) -> T:
        """Call `work(db, *args)` with the connection that the event loops share."""
        busy = _Busy(self.place)
        while True:
            try:
                with self._mutex:
                    if self._database:
                        return work(self._database.db, *args)
                await _off_loop(lambda: self._in_bulk(lambda _: None))  # It may need an upgrade.
            except (sqlite3.Error, OSError) as error:
                await busy.wait_or_raise(error)

    async def _on_thread(self, work: Callable[[Connection], T]) -> T:
        return await self._retrying(lambda: self._in_bulk(work))

    def _in_bulk(self, work: Callable[[Connection], T]) -> T:
        with self._bulk:
            if self.place == MEMORY:
                with self._mutex:
                    return work(self._open().db)
            self._open().check_present()
            with contextlib.closing(sqlite_file.connect(self.place)) as db:
                return work(db)

    async def _retrying(self, job: Callable[[], T]) -> T:
        busy = _Busy(self.place)
        while True:
            try:
                return await _off_loop(job)
            except (sqlite3.Error, OSError) as error:
                await busy.wait_or_raise(error)

    def _open(self) -> Database:
        """Only a holder of `_bulk` may find the store closed."""
        if database := self._database:
            return database
        database = Database(self.place)
        self._opened.callback(database.close)
        db = database.db
        self.has_unindexed = bool(db.execute(tables.translate(HAS_UNINDEXED)).fetchone()[0])
        (queued,) = db.execute("SELECT count(*) FROM search_queue").fetchone()
        self._queued = queued / sqlite_search.BATCH_CALLS
        self._database = database
        return database

    async def sync(self) -> None:
        if self.place == MEMORY:
            return
        await self._on_loop(lambda db: self._open().require_log(db))
        synced: asyncio.Future[StoreError | None] = asyncio.get_running_loop().create_future()
        with self._mutex:
            self._unsynced.append(synced)
            idle, self._syncing = not self._syncing, True
        if idle:
            _spawn_or_run(self._sync_for_all)
        await synced

    def _sync_for_all(self) -> None:
        while True:
            with self._mutex:
                waiting, self._unsynced = self._unsynced, []
                self._syncing = bool(waiting)
            if not waiting:
                return
            failure = self._sync_log()
            resolve_all([(future, failure and StoreError(failure)) for future in waiting])

    def _sync_log(self) -> str | None:
        """Sync every commit so far, or say why that cannot be done."""
        try:
            with self._syncer:  # If the store has been closed since, that synced it.
                if (database := self._database) and database.log:
                    sync_file(database.log)  # SQLite syncs whatever it moves out of the log.
                    database.check_present()
        except OSError as error:
            return str(unusable(self.place, error))
        except StoreError as error:
            return str(error)
        return None

    def _close(self) -> None:
        with self._bulk, self._syncer, self._mutex:
            self._disconnect()

    def _disconnect(self) -> None:
        """With all three locks held. The last process to do this moves the log into the file."""
        if (database := self._database) and database.log:
            self._database = None
            with self._opened:
                if self._syncing:
                    sync_file(database.log)

    def _before_fork(self) -> None:
        # A child that inherited the connection would believe that it holds the parent's locks.
        self._bulk.acquire()
        self._syncer.acquire()
        self._mutex.acquire()
        self._disconnect()

    def _after_fork(self, in_child: bool) -> None:
        if in_child:
            self._unsynced, self._syncing, self._indexing = [], False, False
            if self._claims:  # Or the child would keep its parent's claims after its death.
                self._claims.close()
            self._claims = None
        self._mutex.release()
        self._syncer.release()
        self._bulk.release()


def _fetch(db: Connection, sql: str, values: Sequence[Any]) -> list[Any]:
    return db.execute(tables.translate(sql), values).fetchall()


async def _off_loop(job: Callable[[], T]) -> T:
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def run() -> None:
        try:
            resolve_all([(future, job())])
        except Exception as error:
            resolve_all([(future, error)])

    _spawn_or_run(run)
    return await future


def _spawn_or_run(job: Callable[[], None]) -> None:
    try:
        spawn(job)
    except RuntimeError:  # No thread can be started, and slow is better than failing.
        job()


_stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
_forking = threading.local()


@atexit.register
def _leave_whole_files() -> None:
    for store in list(_stores):
        store._close()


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
