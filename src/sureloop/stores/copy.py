"""Copying runs and records from one store to another."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from sureloop.errors import RunBusy, UsageError
from sureloop.journal import Journal, summarize
from sureloop.stores.base import Query, Store, claim_key

PAGE = 50_000
AT_ONCE = 100


@dataclass
class Copied:
    runs: Counter[str] = field(default_factory=Counter)  # By status.
    present: int = 0  # The target had these, and perhaps has gone on with them.
    records: int = 0
    clashes: list[str] = field(default_factory=list)  # The target has other events under these ids.


async def copy(source: Store, target: Store) -> Copied:
    """Add to `target` what it lacks. Nothing is overwritten, so it is safe to do again."""
    if source.place == target.place:
        raise UsageError("Both are the same store. Name another to copy to.")
    await target.connect()
    copied = Copied()
    async with AsyncExitStack() as claims:
        # A run that went on in the source would repeat its next writes in the target.
        running = await source.find(Query(status="running"))
        for key in {claim_key(run.id, run.conversation) for run in running}:
            try:
                claims.push_async_callback((await source.claim(key)).release)
            except RunBusy as busy:
                message = f"Nothing was copied, because {key} is being driven. Stop that first."
                raise RunBusy(message, busy.retry_after) from None
        for group in _groups(await _places(source)):
            await asyncio.gather(*(_copy_run(source, target, run_id, copied) for run_id in group))
    known = {(shelf, key) for shelf, key, _ in await target.records()}
    for shelf, key, value in await source.records():
        if (shelf, key) not in known:
            await target.put(shelf, key, value)
            copied.records += 1
    return copied


class _Place(NamedTuple):
    """What says when a run may be copied."""

    parent: str | None
    conversation: str | None


async def _places(store: Store) -> dict[str, _Place]:
    """Of every run, oldest first."""
    runs: list[tuple[str, _Place]] = []
    while page := await store.find(Query(limit=PAGE, offset=len(runs))):
        runs += [(run.id, _Place(run.parent, run.conversation)) for run in page]
    return dict(reversed(runs))


def _groups(places: dict[str, _Place]) -> Iterator[list[str]]:
    """Runs that may be copied together, in an order that is safe to stop at any point.

    Those of one conversation must arrive in order. Children come before their parent, which would
    start a missing one anew and so repeat its writes.
    """
    children: dict[str | None, list[str]] = {}
    for run_id, place in places.items():
        children.setdefault(place.parent if place.parent in places else None, []).append(run_id)

    def from_below(group: list[str]) -> Iterator[list[str]]:
        if below := [child for run_id in group for child in children.get(run_id, ())]:
            yield from from_below(below)
        yield group

    group: list[str] = []
    seen: set[str | None] = set()
    for run_id in children.get(None, ()):
        conversation = places[run_id].conversation
        if len(group) == AT_ONCE or (conversation and conversation in seen):
            yield from from_below(group)
            group, seen = [], set()
        group.append(run_id)
        seen.add(conversation)
    yield from from_below(group)


async def _copy_run(source: Store, target: Store, run_id: str, copied: Copied) -> None:
    journal = Journal(source, run_id)
    if not await journal.refresh():
        return  # Deleted just now.
    state = journal.state
    rows = (await source.read(run_id))[: len(state.events)]
    there = await target.read(run_id)
    if rows[: len(there)] != there[: len(rows)]:
        copied.clashes.append(run_id)
    elif len(there) >= len(rows):
        copied.present += 1
    elif await target.append(
        run_id,
        len(there) + 1,
        rows[len(there) :],
        summary=summarize(state),
        durable=True,
        claim=None,
    ):
        copied.runs[state.status] += 1
    else:
        await _copy_run(source, target, run_id, copied)  # Somebody appended to it meanwhile.
