"""The journal in PostgreSQL, shared by many machines.

Every commit is synced, whether or not it is `durable`. Others can read an event as soon as it is
committed, so one that a crash of the server took back could not be put right. The runs of a
process share their commits instead.
"""

import asyncio
import contextlib
import math
import re
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from sureloop.errors import RunBusy, StoreError, UsageError
from sureloop.stores import postgres_schema as sql
from sureloop.stores.base import Claim, Query, Store, Summary
from sureloop.stores.postgres_pool import Lane, Pool, now

LEASE_SECONDS = 15.0
RENEWALS_PER_LEASE = 5
_TRUSTED = 0.95  # Of a lease. The rest allows for clocks that run at different speeds.
_HOSTS = re.compile(r"(?:(?:\[[^]]*\]|[^:,]*+)(?::\d+)?(?:,|$))++")


class PostgresStore(Store):
    """Get one from `open_store`. `?lease=SECONDS` in the URL sets the takeover time."""

    def __init__(self, url: str) -> None:
        self._url, place, self.lease = _parse(url)
        super().__init__(place)
        self._open()

    def _open(self) -> None:
        self._opened = _Client(Pool(self._url, self.place), self.lease)
        weakref.finalize(self, self._opened.pool.close)

    @property
    def _client(self) -> "_Client":
        if self._opened.pool.inherited:
            self._open()
        return self._opened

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
        fence = (claim.key, claim.token) if isinstance(claim, Lease) else (None, None)
        addition = _Addition(run_id, seq, list(rows), *fence, *_columns(summary))
        appended: bool | None = await self._client.appends.ask(addition)
        if appended is None:
            raise RunBusy(f"This process lost its hold on run {run_id}, and has stopped.")
        return appended

    async def read(self, run_id: str, since: int = 0) -> list[str]:
        if not run_id.isprintable():  # A character that is refused would fail the whole batch.
            return []
        rows: list[str] = await self._client.reads.ask((run_id, min(max(since, 0), 2**31)))
        return rows

    async def claim(self, key: str) -> Claim:
        client = self._client
        lease = Lease(client, key)
        try:
            left = await client.leases.ask((lease, self.lease))
        except asyncio.CancelledError:
            client.leases.ask((lease, 0)).cancel()
            raise
        if left is not None:
            raise RunBusy(
                f"Another process is driving {key}. Try again when it has finished. "
                f"If it has died, its lease ends in {math.ceil(left)} s.",
                retry_after=left,
            )
        return lease

    async def find(self, query: Query) -> list[Summary]:
        clauses, parameters = query.sql(lambda n: f"${n}")
        rows = await self._rows(f"SELECT summary FROM sureloop.runs {clauses}", *parameters)
        return [Summary.decode(summary) for (summary,) in rows]

    async def delete(self, run_id: str) -> None:
        await self._rows("SELECT sureloop.erase($1)", run_id)

    async def put(self, shelf: str, key: str, value: str) -> None:
        replace = "ON CONFLICT (shelf, key) DO UPDATE SET value = excluded.value"
        insert = f"INSERT INTO sureloop.records VALUES ($1, $2, $3) {replace}"
        await self._rows(insert, shelf, key, value)

    async def records(self, shelf: str | None = None) -> list[tuple[str, str, str]]:
        if shelf is None:
            return await self._rows("SELECT * FROM sureloop.records ORDER BY shelf, key")
        if "\0" in shelf:
            return []
        on_shelf = "SELECT * FROM sureloop.records WHERE shelf = $1 ORDER BY key"
        return await self._rows(on_shelf, shelf)

    async def _rows(self, *statement: Any) -> list[Any]:
        return [tuple(row) for row in await self._client.queries.ask(statement)]


@dataclass(eq=False)
class Lease:
    """A claim that ends unless it is renewed. Once it has lapsed, it stays so."""

    client: "_Client"
    key: str
    token: str = field(default_factory=lambda: secrets.token_hex(12))
    until: float = 0  # Counted from before the server was asked, so it ends here first.

    def held(self) -> bool:
        return now() < self.until and not self.client.pool.inherited

    async def release(self) -> None:
        if not self.client.pool.inherited:
            # If the server is away, the lease ends all the same.
            with contextlib.suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self.client.leases.ask((self, 0)), self.until - now())


class _Addition(NamedTuple):
    """The SQL type of the same name."""

    id: str
    seq: int
    rows: list[str]
    key: str | None
    token: str | None
    agent: str | None = None
    user_id: str | None = None
    conversation: str | None = None
    parent: str | None = None
    created: float | None = None
    status: str | None = None
    pending: int | None = None
    due: float | None = None
    summary: str | None = None


def _columns(run: Summary | None) -> tuple[Any, ...]:
    if run is None:
        return ()
    about = (run.agent, run.user, run.conversation, run.parent, run.created)
    return (*about, run.status, len(run.pending), run.due, run.encode())


class _Client:
    """A store's side in one process. Its methods run on the pool's thread."""

    def __init__(self, pool: Pool, seconds: float) -> None:
        self.pool, self._seconds = pool, seconds
        # With the renewer's, these make at most six connections.
        self.appends = Lane(pool, self._append)
        self.reads = Lane(pool, self._read)
        self.leases = Lane(pool, self._lease)
        self.queries = Lane(pool, self._query, size=1, width=2)
        self._held: weakref.WeakSet[Lease] = weakref.WeakSet()  # An abandoned lease lapses.
        self._renewing = False

    async def _append(self, additions: list[_Addition]) -> list[bool | None]:
        # All processes lock runs in one order. New runs are numbered in the order of asking.
        order = sorted(
            range(len(additions)), key=lambda i: additions[i].id if additions[i].seq > 1 else ""
        )
        reply = await self.pool.fetch(sql.APPEND, [additions[i] for i in order])
        answers = [row[0] for _, row in sorted(zip(order, reply.rows, strict=True))]
        if reply.repeated:  # What is in the way may be the first attempt, whose reply was lost.
            stored = await self._read([(each.id, each.seq - 1) for each in additions])
            for i, (addition, rows) in enumerate(zip(additions, stored, strict=True)):
                if rows[: len(addition.rows)] == addition.rows:
                    answers[i] = True
        return answers

    async def _read(self, reads: list[tuple[str, int]]) -> list[list[str]]:
        reply = await self.pool.fetch(sql.READ, *zip(*reads, strict=True))
        return [row[0] for row in reply.rows]

    async def _query(self, statements: list[tuple[Any, ...]]) -> list[list[Any]]:
        return [(await self.pool.fetch(*statement, replan=True)).rows for statement in statements]

    async def _lease(self, requests: list[tuple[Lease, float]]) -> list[float | None]:
        """Take each lease for its seconds, or with 0 end it."""
        ordered = sorted(requests, key=lambda request: request[0].key)
        for lease, _ in ordered:
            lease.until = 0
        columns = zip(*((one.key, one.token, seconds) for one, seconds in ordered), strict=True)
        reply = await self.pool.fetch(sql.LEASE, *columns)
        answers = {}
        for (lease, seconds), (left,) in zip(ordered, reply.rows, strict=True):
            answers[lease, seconds] = left
            if seconds and left is None:
                lease.until = reply.sent + seconds * _TRUSTED
                self._held.add(lease)
            else:
                lease.until = 0
                self._held.discard(lease)
        if self._held and not self._renewing:
            self._renewing = True
            self.pool.start(self._keep_renewing)
        return [answers[request] for request in requests]

    async def _keep_renewing(self) -> None:
        try:
            while any(lease.held() for lease in self._held):
                await asyncio.sleep(self._seconds / RENEWALS_PER_LEASE)
                with contextlib.suppress(StoreError):
                    await self._renew()
        finally:
            self._renewing = False

    async def _renew(self) -> None:
        """One statement renews them all, however many they are."""
        if leases := {lease.token: lease for lease in self._held if lease.held()}:
            keys, seconds = [lease.key for lease in leases.values()], self._seconds
            # A dead connection must be given up while there is time to try another.
            reply = await self.pool.fetch(sql.RENEW, keys, [*leases], seconds, timeout=seconds / 3)
            for (token,) in reply.rows:
                if leases[token].held():
                    leases[token].until = reply.sent + seconds * _TRUSTED


def _parse(url: str) -> tuple[str, str, float]:
    """The URL for the driver, the URL for messages, and the lease."""
    try:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
        user, at, host = parts.netloc.rpartition("@")
        # Otherwise part of the password could pass for a host, a port or a path, and be shown.
        if "#" in url or url.count("@") != len(at) or not _HOSTS.fullmatch(host):
            raise ValueError
    except ValueError:
        raise UsageError(
            "The store's URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "and percent-encode any of @ / ? # & [ ] in the user or the password."
        ) from None
    shown = {name: value for name, value in options.items() if "password" not in name.lower()}
    try:
        lease = float(options.pop("lease", LEASE_SECONDS))
    except ValueError:
        lease = math.nan
    if not 0.1 <= lease <= 3600:
        raise UsageError("lease in the store's URL must be seconds, from 0.1 to 3600.")

    def join(authority: str, query: dict[str, str]) -> str:
        return f"{parts.scheme}://{authority}{parts.path}?{urlencode(query)}".removesuffix("?")

    return join(parts.netloc, options), join(user.partition(":")[0] + at + host, shown), lease
