"""The journal in PostgreSQL, shared by many machines.

Every commit is synced, whether or not it is `durable`. Others can read an event as soon as it is
committed, so one that a crash of the server took back could not be put right. The runs of an event
loop share their commits instead.
"""

import asyncio
import base64
import contextlib
import contextvars
import copy
import math
import os
import secrets
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from sureloop.concurrency import LoopThread, PerLoop, per_process
from sureloop.errors import RunBusy, StoreError
from sureloop.stores import postgres_schema as schema
from sureloop.stores.base import Claim, OverLimit, Reservation, Reserved, lost_claim
from sureloop.stores.copy import transfer
from sureloop.stores.postgres_pool import UPGRADE_SECONDS, Batcher, Pool, Server, now
from sureloop.stores.postgres_url import parse
from sureloop.stores.rows import Commit, Entry, handed_over
from sureloop.stores.sql import MANY, Parameters, SQLStore
from sureloop.stores.sqlite import SQLiteStore
from sureloop.stores.sqlite_file import new_file
from sureloop.stores.words import words_of
from sureloop.text import dumps, is_id
from sureloop.values import values_of

RENEWALS_PER_LEASE = 5
QUERIES_AT_ONCE = 3  # With commits, claims and renewals, these make at most six connections.
_TRUSTED = 0.95  # Of a lease. The rest allows for clocks that run at different speeds.
_READ = """
SELECT data FROM sureloop.events WHERE run = (SELECT n FROM sureloop.summaries WHERE id = $1)
AND seq > $2::bigint ORDER BY seq LIMIT $3
"""

# No user's code runs on this thread, so a blocked event loop delays no renewal.
_renewal_thread = per_process(lambda: LoopThread("sureloop-leases"))


class PostgresStore(SQLStore):
    """Get one from `open_store`. `?lease=SECONDS` in the URL sets the takeover time."""

    LENGTH = "seq"
    _SEARCHED = "n, words"

    def __init__(self, url: str) -> None:
        address = parse(url)
        super().__init__(address.place)
        self.lease = address.lease
        self._server = Server(address)
        self._frozen: Any = None  # The one connection of a snapshot.
        self._open()

    def _open(self) -> None:
        self._opened = _Client(self._server)
        weakref.finalize(self, self._opened.close).atexit = False

    async def _session(self) -> "_Session":
        if self._opened.inherited:
            self._open()
        return await self._opened.sessions.get()

    @property
    def has_unindexed(self) -> bool:
        return self._server.has_unindexed

    @has_unindexed.setter
    def has_unindexed(self, value: bool) -> None:
        self._server.has_unindexed = value

    async def close(self) -> None:
        self._opened.close()
        await asyncio.sleep(0)

    async def commit(self, commit: Commit, claim: Claim | None = None) -> bool:
        run = {"id": commit.run_id, "seq": commit.seq + len(commit.events) - 1}
        for columns in (commit.run, commit.custody):
            run |= columns._asdict() if columns else {}
        parts = {
            "calls": _calls(commit.entries),
            "reservations": commit.reservations,
            "files": {key: base64.b64encode(data).decode() for key, data in commit.files.items()},
        }
        whole: dict[str, Any] = {"run": run, "seq": commit.seq, "events": commit.events}
        whole |= {name: part for name, part in parts.items() if part}
        if isinstance(claim, Lease):
            whole |= {"key": claim.key, "token": claim.token}
        encoded = dumps(whole).decode()
        answer: str = await (await self._session()).commits.ask((commit, encoded), len(encoded))
        if answer == "lost":
            raise lost_claim(commit.run_id)
        if answer == "over":
            raise OverLimit
        if answer.startswith("moved "):
            raise handed_over(commit.run_id, answer.removeprefix("moved "))
        return answer == "appended"

    async def sync(self) -> None:
        """Every commit has been synced already."""

    async def read(self, run_id: str, since: int = 0, limit: int | None = None) -> list[str]:
        page = (min(max(since, 0), 2**31), MANY if limit is None else min(limit, MANY))
        return [row[0] for row in await self.select(_READ, run_id, *page)] if is_id(run_id) else []

    async def claim(self, key: str) -> Claim:
        leases = (await self._session()).leases
        lease = Lease(self._opened, key)
        try:
            left = await leases.ask((lease, self.lease))
        except asyncio.CancelledError:
            leases.ask((lease, 0)).cancel()
            raise
        if left is not None:
            raise RunBusy(
                f"Another process is driving {key}. Try again when it has finished. "
                f"If it has died, its lease ends in {math.ceil(left)} s.",
                retry_after=left,
            )
        return lease

    async def reserved(self, key: str, now: float, but: str = "") -> Reserved:
        rows = await self.select(schema.RESERVED, key, now, but)
        return Reserved(*rows[0]) if rows else Reserved(Decimal(0), None, None)

    async def merge(self, reservations: Sequence[tuple[Reservation, int]]) -> None:
        versions = [{**values_of(each), "version": version} for each, version in reservations]
        await self._erase((), versions)

    async def delete(
        self, run_ids: Sequence[str], reservations: Sequence[Reservation] = ()
    ) -> None:
        await self._erase(run_ids, [values_of(each) for each in reservations])

    async def _erase(self, run_ids: Sequence[str], reservations: list[dict[str, Any]]) -> None:
        keys = [each["key"] for each in reservations]
        values = (list(run_ids), dumps(reservations).decode(), keys)
        await self._fetch("SELECT sureloop.erase($1, $2, $3)", *values, timeout=UPGRADE_SECONDS)

    async def snapshot(self, path: str) -> None:
        view = copy.copy(self)
        with new_file(path) as partial:
            target = SQLiteStore(partial)
            try:
                async with (await self._session()).pool.frozen() as view._frozen:
                    await transfer(view, target, backup=True)
            finally:
                await target.close()

    async def select(self, sql: str, *values: Any) -> list[Any]:
        return await self._fetch(sql, *values)

    async def _list(self, sql: str, *values: Any) -> list[Any]:
        return await self._fetch(sql, *values, replan=True)

    async def execute(self, sql: str, *values: Any) -> None:
        await self._fetch(f"WITH done AS ({sql}) SELECT sureloop.insist_on_sync()", *values)

    async def _fetch(self, sql: str, *values: Any, **options: Any) -> list[Any]:
        if self._frozen:
            return list(await self._frozen.fetch(sql, *values))
        session = await self._session()
        async with session.queries:
            return (await session.pool.fetch(sql, *values, **options)).rows

    async def _index(self, entries: dict[str, list[Entry]]) -> None:
        for run_id, rows in entries.items():
            calls = dumps(_calls(rows)).decode()
            await self._fetch("SELECT sureloop.index_run($1, $2)", run_id, calls)

    def _candidates(self, bind: Parameters, phrases: list[str], labels: list[str]) -> str:
        return f"string_to_array(words, ' ') @> {bind(''.join(phrases).split() + labels)}::text[]"

    def _contains(self, bind: Parameters, phrases: list[str]) -> str:
        patterns = bind([f"%{phrase}%" for phrase in phrases])  # Words hold neither % nor _.
        return f"c.words LIKE ALL ({patterns}::text[])"


def _calls(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    return [
        {**entry._asdict(), "words": words_of(entry.data) + " ".join(entry.labels())}
        for entry in entries
    ]


@dataclass(eq=False)
class Lease:
    """A claim that ends unless it is renewed. Once it has lapsed, it stays so."""

    client: "_Client"
    key: str
    token: str = field(default_factory=lambda: secrets.token_hex(12))
    until: float = 0  # Counted from before the server was asked, so it ends here first.

    def held(self) -> bool:
        return now() < self.until and not self.client.inherited

    async def release(self) -> None:
        if not self.client.inherited:
            left, leases = self.until - now(), (await self.client.sessions.get()).leases
            self.client.drop(self)
            with contextlib.suppress(StoreError, TimeoutError):  # It ends by itself anyway.
                async with asyncio.timeout(left):
                    await leases.ask((self, 0))


class _Session:
    """A store's side in one event loop."""

    def __init__(self, client: "_Client") -> None:
        self._client, self.pool = client, Pool(client.server)
        self.commits, self.leases = Batcher(self._commit), Batcher(self._hold)
        self.queries = asyncio.Semaphore(QUERIES_AT_ONCE)
        client.pools.append(self.pool)

    async def close(self) -> None:
        self._client.pools.remove(self.pool)
        self.pool.close_idle()
        await asyncio.sleep(0)  # A transport closes its socket in the loop's next turn.

    async def _commit(self, requests: list[tuple[Commit, str]], repeated: bool) -> list[str]:
        commits = [commit for commit, _ in requests]
        # All processes lock runs in one order. New runs are numbered in the order of asking.
        order = sorted(range(len(commits)), key=lambda i: commits[i].run_id * (commits[i].seq > 1))
        reservations = [each for commit in commits for each in commit.reservations]
        keys = [each.key for each in reservations if each.amount or each.limit is None]
        sql = "SELECT sureloop.commit_all($1, $2)"
        reply = await self.pool.fetch(sql, [requests[i][1] for i in order], keys)
        answers = [answer for _, answer in sorted(zip(order, reply.rows[0][0], strict=True))]
        # What is in the way may be an earlier attempt, whose reply was lost.
        for i, each in enumerate(commits) if repeated or reply.repeated else ():
            if answers[i] != "appended" and each.events:
                stored = await self.pool.fetch(_READ, each.run_id, each.seq - 1, len(each.events))
                if [row[0] for row in stored.rows] == list(each.events):
                    answers[i] = "appended"
        return answers

    async def _hold(self, requests: list[tuple[Lease, float]], _: bool) -> list[float | None]:
        """Take each lease for its seconds, or with 0 end it."""
        ordered = sorted(requests, key=lambda request: request[0].key)
        columns = zip(
            *((one.key, one.token, str(seconds)) for one, seconds in ordered), strict=True
        )
        reply = await self.pool.fetch(schema.HOLD, *columns)
        answers = {}
        for (lease, seconds), (left,) in zip(ordered, reply.rows, strict=True):
            answers[lease, seconds] = left
            if seconds and left is None:
                self._client.keep(lease, reply.sent)
            else:
                self._client.drop(lease)
        return [answers[request] for request in requests]


class _Client:
    """A store's side in one process: its sessions, and the leases that it renews."""

    def __init__(self, server: Server) -> None:
        self.server, self._seconds, self._pid = server, server.address.lease, os.getpid()
        self.sessions = PerLoop(lambda: _Session(self), _Session.close)
        self.pools: list[Pool] = []
        self._lock = threading.Lock()
        self._held: weakref.WeakSet[Lease] = weakref.WeakSet()  # An abandoned lease lapses.
        self._renewer: object = None

    @property
    def inherited(self) -> bool:
        return self._pid != os.getpid()

    def close(self) -> None:
        """Safe from any thread, and from the garbage collector, so it takes no lock."""
        for pool in () if self.inherited else list(self.pools):
            with contextlib.suppress(RuntimeError):  # That loop has been closed.
                pool.loop.call_soon_threadsafe(pool.close_idle)

    def keep(self, lease: Lease, since: float) -> None:
        with self._lock:
            if not self._renewer:
                try:
                    loop = _renewal_thread().started()
                except RuntimeError:
                    raise StoreError("No more threads can be started. Try again later.") from None
                start = asyncio.run_coroutine_threadsafe
                self._renewer = contextvars.Context().run(start, self._keep_renewing(), loop)
            lease.until = since + self._seconds * _TRUSTED
            self._held.add(lease)

    def drop(self, lease: Lease) -> None:
        with self._lock:
            lease.until = 0
            self._held.discard(lease)

    async def _keep_renewing(self) -> None:
        pool = (await self.sessions.get()).pool
        while True:
            await asyncio.sleep(self._seconds / RENEWALS_PER_LEASE)
            with contextlib.suppress(StoreError):
                if not await self._renew(pool):
                    return

    async def _renew(self, pool: Pool) -> bool:
        """One statement renews them all, however many they are. False if there are none."""
        with self._lock:
            if not (leases := {lease.token: lease for lease in self._held if lease.held()}):
                self._renewer = None
                pool.close_idle()
                return False
        keys, seconds = [lease.key for lease in leases.values()], self._seconds
        # A dead connection must be given up while there is time to try another.
        reply = await pool.fetch(schema.RENEW, keys, [*leases], seconds, timeout=seconds / 3)
        with self._lock:
            for (token,) in reply.rows:
                if leases[token].held():
                    leases[token].until = reply.sent + seconds * _TRUSTED
        return True
