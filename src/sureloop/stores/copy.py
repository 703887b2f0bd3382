"""Copying a store, and handing its open runs over so that each can go on in one store only.

The source first records that its open runs now belong to the target, and only then are they copied.
A copy that is cut off therefore leaves a run live in neither store, and never in both. Repeating it
completes the handover.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from sureloop import clock
from sureloop.errors import RunBusy, UsageError
from sureloop.stores.base import Reservation, Store, claim_key, deleted_key
from sureloop.stores.rows import ENTRY_COLUMNS, Commit, Custody, Entry, RunRow
from sureloop.stores.sql import Parameters, SQLStore

PAGE = 2000
_OPEN = "(status NOT IN ('done', 'cancelled') OR waiting > 0 OR coalesce(due, notify) IS NOT NULL)"


@dataclass
class Copied:
    runs: Counter[str] = field(default_factory=Counter)  # By status.
    handed_over: int = 0  # Of those, how many can now go on in the target, and only there.
    present: int = 0  # The target had these, and perhaps has gone on with them or deleted them.
    records: int = 0
    clashes: list[str] = field(default_factory=list)  # The target has other events under these ids.


async def copy(source: Store, target: Store) -> Copied:
    """Add to `target` what it lacks, and hand the open runs over. It is safe to do again."""
    if not (isinstance(source, SQLStore) and isinstance(target, SQLStore)):
        raise UsageError("Only SQLite and PostgreSQL stores can be copied.")
    if await _id_of(source) == (target_id := await _id_of(target)):
        raise UsageError("Both are the same store, or copies of one file. Name another to copy to.")
    async with AsyncExitStack() as claims:
        trees = [tree for tree in await _trees(source) if any(run.live for run in tree)]
        roots = [tree[-1] for tree in trees if any(run.running for run in tree)]
        for key in {claim_key(root.id, root.conversation) for root in roots}:
            try:
                claims.push_async_callback((await source.claim(key)).release)
            except RunBusy as busy:
                message = f"Nothing was copied, because {key} is being driven. Stop that first."
                raise RunBusy(message, busy.retry_after) from None
        # A run whose id the target uses for another stays here, and its relatives with it.
        staying = [
            run.id for tree in trees if await _any_clash(source, target, tree) for run in tree
        ]
        bind = Parameters()
        await source.execute(
            f"UPDATE sureloop.summaries SET moves = moves + 1, moved_to = {bind(target_id)},"
            f" moved_place = {bind(target.place)}"
            f" WHERE {_OPEN} AND moved_to IS NULL AND id NOT IN ({bind.each(['', *staying])})",
            *bind,
        )
    return await transfer(source, target)


async def transfer(source: SQLStore, target: SQLStore, *, backup: bool = False) -> Copied:
    """Copy what `target` lacks. A run that can go on in `source` is copied only for a `backup`."""
    copied, target_id = Copied(), await _id_of(target)
    # Reservations come first, so that no run goes on in the target without them.
    await _copy_reservations(source, target)
    for tree in await _trees(source):
        await asyncio.sleep(0)
        for run in tree:
            await _copy_run(source, target, target_id, run.id, copied, backup)
    known = {(collection, key) for collection, key, _ in await target.records()}
    for collection, key, value in await source.records():
        if (collection, key) not in known:
            await target.put(collection, key, value)
            copied.records += 1
    await target.sync()
    return copied


async def _id_of(store: SQLStore) -> str:
    return str((await store.select("SELECT id FROM sureloop.store"))[0][0])


class _Run(NamedTuple):
    number: int
    id: str
    parent: str | None
    conversation: str | None
    running: bool
    live: bool  # It is open, and has not been handed over.


async def _trees(store: SQLStore) -> list[list[_Run]]:
    """Each run that has no parent, oldest first, after the runs below it.

    In this order a copy may stop at any point. A parent would start a missing child anew, and so
    repeat its writes.
    """
    runs: list[_Run] = []
    while page := await store.select(
        f"SELECT n, id, parent, conversation, status = 'running', {_OPEN} AND moved_to IS NULL"
        f" FROM sureloop.summaries WHERE n > $1 ORDER BY n LIMIT {PAGE}",
        runs[-1].number if runs else 0,
    ):
        runs += [_Run(*row) for row in page]
    ids = {run.id for run in runs}
    children: dict[str | None, list[_Run]] = defaultdict(list)
    for run in runs:
        children[run.parent if run.parent in ids else None].append(run)

    def from_below(run: _Run) -> Iterator[_Run]:
        for child in children.get(run.id, ()):
            yield from from_below(child)
        yield run

    return [list(from_below(root)) for root in children[None]]


def _differ(ours: list[str], theirs: list[str]) -> bool:
    return ours[: len(theirs)] != theirs[: len(ours)]


async def _any_clash(source: Store, target: Store, runs: list[_Run]) -> bool:
    for run in runs:
        if (there := await target.read(run.id)) and _differ(await source.read(run.id), there):
            return True
    return False


async def _copy_reservations(source: SQLStore, target: SQLStore) -> None:
    after = ("", "")
    while page := await source.select(
        "SELECT key, holder, amount, at, expires, version FROM sureloop.reservations"
        f" WHERE (key, holder) > ($1, $2) ORDER BY key, holder LIMIT {PAGE}",
        *after,
    ):
        versions = []
        for key, holder, amount, at, expires, version in page:
            end = None if expires == math.inf else expires
            versions.append((Reservation(key, holder, Decimal(amount), at, None, end), version))
        await target.merge(versions)
        after = page[-1][0], page[-1][1]


async def _copy_run(
    source: SQLStore, target: SQLStore, target_id: str, run_id: str, copied: Copied, backup: bool
) -> None:
    by_id = "FROM sureloop.summaries WHERE id = $1"
    columns = ", ".join([source.LENGTH, _OPEN, *Custody._fields, *RunRow._fields])
    if not (found := await source.select(f"SELECT {columns} {by_id}", run_id)):
        return  # It was deleted just now.
    length, is_open, moves, moved_to, moved_place, unindexed, *row = found[0]
    events, there = await source.read(run_id, 0, length), await target.read(run_id)
    if _differ(events, there):
        copied.clashes.append(run_id)
        return
    if is_open and not moved_to and not backup:
        return  # It began after the handover, or stays with a relative that clashes.
    if there:
        moves_there = await target.select(f"SELECT moves {by_id}", run_id)
        needless = (len(there), moves_there[0][0] if moves_there else 0) >= (length, moves)
    else:
        needless = bool((await target.reserved(deleted_key(run_id), clock.now())).total)
    if needless and (there or not backup):
        copied.present += 1
        return
    if arrives := moved_to == target_id:
        moved_to = moved_place = None
    commit = Commit(run_id, len(there) + 1, events[len(there) :], run := RunRow(*row))
    commit.custody = Custody(moves, moved_to, moved_place, bool(unindexed))
    calls = f"SELECT {ENTRY_COLUMNS} FROM sureloop.calls WHERE run_id = $1 ORDER BY n"
    commit.entries = [Entry(*each) for each in await source.select(calls, run_id)]
    files = "SELECT digest, data FROM sureloop.run_files JOIN sureloop.files USING (digest)"
    commit.files = dict(await source.select(f"{files} WHERE run_id = $1", run_id))
    if await target.commit(commit):
        copied.runs[run.status] += 1
        copied.handed_over += arrives
        target.has_unindexed |= bool(unindexed)
    else:  # Another copy got there first.
        copied.present += 1
