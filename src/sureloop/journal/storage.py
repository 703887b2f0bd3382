"""Work on many stored runs at once: indexing old ones, deleting, and making a backup."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sureloop import clock
from sureloop.calls import Call
from sureloop.errors import HandedOver, UnknownRun, UsageError
from sureloop.events import Restored
from sureloop.journal import family, index
from sureloop.journal.journal import Journal
from sureloop.stores import (
    CallQuery,
    CallRow,
    Query,
    Reservation,
    Store,
    Summary,
    deleted_key,
    open_store,
)

PAGE = 200
DELETED_AT_ONCE = 5000  # Each deletion searches the whole of a SQLite file for leftovers.


async def pages(store: Store, query: Query) -> AsyncIterator[list[Summary]]:
    """The matching runs a page at a time, so that memory stays flat and other tasks get a turn."""
    left = query.limit
    while left is None or left > 0:
        size = PAGE if left is None else min(PAGE, left)
        page = await store.find(replace(query, limit=size))
        if page:
            yield page
        if len(page) < size:
            return
        query = replace(query, before=page[-1].number, offset=0)
        left = None if left is None else left - size
        await asyncio.sleep(0)


async def journals(store: Store, query: Query) -> AsyncIterator[Journal]:
    async for page in pages(store, query):
        for run in page:
            await asyncio.sleep(0)
            try:
                journal = await Journal(store, run.id).load()
            except UnknownRun:  # It has just been deleted.
                continue
            yield journal


async def index_old_runs(store: Store, query: Query) -> None:
    """Put the calls of matching runs of format 1 into the index, before the index is relied on.

    The upgrade of a store leaves this for later, since it needs every event and takes far longer.
    """
    if not store.has_unindexed:
        return
    rows: dict[str, Sequence[CallRow]] = {}
    async for journal in journals(store, replace(query, unindexed=True)):
        for run in await journal.tree():
            rows[run.run_id] = [index.call_row(c, run.keys) for c in run.state.calls.values()]
        if len(rows) >= PAGE:
            await store.index(rows)
            rows = {}
    if rows:
        await store.index(rows)


async def find_calls(store: Store, query: CallQuery) -> list[Call]:
    await store.connect()
    await index_old_runs(store, Query(any_sandbox=True))
    calls = []
    for data in await store.calls(query):
        calls.append(index.IndexedCall.decode(data).call)
        if len(calls) % PAGE == 0:
            await asyncio.sleep(0)
    return calls


async def deletable(journal: Journal) -> list[str] | None:
    """The ids of an ended run and of the runs below it, or None if a person has yet to see one."""
    tree = await journal.tree()
    if any(
        run.state.pending or any(c.in_doubt for c in run.state.open_calls.values()) for run in tree
    ):
        return None
    return [run.run_id for run in tree]


async def prune(store: Store, query: Query, dry_run: bool) -> int:
    """Delete the matching runs that can be. `query.until` applies to when they ended."""
    count = 0
    ids: list[str] = []
    for status in ("done", "cancelled"):
        async for journal in journals(store, replace(query, status=status)):
            ended = journal.state.ended
            assert ended is not None
            if (query.until is None or ended.at < query.until) and (
                tree := await deletable(journal)
            ):
                count += 1
                ids += () if dry_run else tree
            if len(ids) >= DELETED_AT_ONCE:
                await delete_runs(store, ids)
                ids = []
    if ids:
        await delete_runs(store, ids)
    return count


async def delete_runs(store: Store, run_ids: Sequence[str]) -> None:
    """Erase runs, and keep a hash of each id, so that a repeated delivery cannot start it again."""
    now = clock.now()
    ids = [Reservation(deleted_key(run_id), "deleted", index.ONE, now) for run_id in run_ids]
    await store.delete(run_ids, ids)


async def backup(store: Store, path: str | os.PathLike[str]) -> int:
    """Write the store to a new SQLite file, and return how many open runs it holds.

    The original goes on after this moment. So in the copy, every open write is in doubt, and no
    run goes on until somebody resumes it.
    """
    target = Path(os.path.expanduser(path)).absolute()
    if target.exists():
        raise UsageError(f"{target} exists already. Give the name of a new file.")
    # The file gets its name last, so that a backup that was cut short is never taken for whole.
    unfinished = target.with_name(f"{target.name}.{os.urandom(4).hex()}.unfinished")
    copy, open_runs = open_store(unfinished), 0
    try:
        await store.snapshot(str(unfinished))
        for status in ("stopped", "failed", "waiting", "running"):
            async for journal in journals(copy, Query(status=status, any_sandbox=True)):
                if not isinstance(_last_own_event(journal), Restored):
                    with suppress(HandedOver):  # It cannot go on in the backup either.
                        await journal.append(Restored())
                        await family.tell_parents(journal)
                        open_runs += 1
        await copy.close()
        unfinished.rename(target)
    finally:
        await copy.close()
        with suppress(OSError):
            unfinished.unlink()
    return open_runs


def _last_own_event(journal: Journal) -> object:
    return next(event for event in reversed(journal.state.events) if event.type != "Delegated")
