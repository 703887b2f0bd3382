"""Finding the runs that need a driver or a notification, and taking many up at once."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from sureloop import clock
from sureloop.errors import RunBusy, SureloopError, UnknownRun, log
from sureloop.journal import family
from sureloop.journal.index import due_at
from sureloop.journal.journal import Journal, Unreadable
from sureloop.journal.run import Run
from sureloop.runtime import cache
from sureloop.runtime.driving import Order, drive
from sureloop.runtime.notifications import MOMENT_SECONDS, wait_for_deliveries
from sureloop.runtime.parts import OutputT, Parts
from sureloop.runtime.runs import hand_back, load_own
from sureloop.stores import Query

AT_ONCE = 32


async def due_runs(agent: Parts[Any]) -> list[str]:
    """The runs that need a driver, oldest first, and then those that need only a notification."""
    store, now = agent.store, clock.now()
    ids = []
    for run in reversed(await store.find(Query(due=now, sandbox=agent.sandbox))):
        if run.parent is None:
            ids += [run.id] if run.agent == agent.name else []
            continue
        with _skipping_unreadable():
            # The process that changed this child may have died before it told the parent.
            child = await cache.take(store, run.id, agent.observers)
            root = child.root.state
            if root.started.agent == agent.name and root.status != "running":
                await family.follow_parents(child)
                await family.tell_parents(child)
                ids += [root.started.run_id] if is_due(child.root) else []
            cache.keep(child)
    if agent.on_pending:
        unnotified = await store.find(Query(agent=agent.name, notify=now, top_level=True))
        ids += [run.id for run in reversed(unnotified)]
    for name in agent.notifying_children():
        for run in await store.find(Query(agent=name, notify=now)):
            with _skipping_unreadable():
                root = (await Journal(store, run.id).load()).root.state
                # A parent reaches a child's items only once the child has told it of them.
                if root.started.agent == agent.name and root.pending:
                    ids.append(root.started.run_id)
            await asyncio.sleep(0)
    return list(dict.fromkeys(ids))


@contextmanager
def _skipping_unreadable() -> Iterator[None]:
    """A run that has just been deleted, or is damaged, must not keep others from being found."""
    try:
        with suppress(UnknownRun):
            yield
    except Unreadable as error:
        _warn_once(str(error))


@lru_cache(1024)  # Each sweep would meet the same run again.
def _warn_once(why: str) -> None:
    log.warning("a run was not recovered: %s", why)


def is_due(journal: Journal) -> bool:
    due = due_at(journal.state)
    return due is not None and due <= clock.now()


async def wake(
    agent: Parts[OutputT], run_id: str, *, retry: bool = False, patience: float = MOMENT_SECONDS
) -> Run[OutputT]:
    """`resume` for a sweep, whose list may be stale: drive the run only if it is still due.

    With `retry`, so is one whose model was unavailable. One that was interrupted never is.
    """
    return await _wake(agent, await load_own(agent, run_id), retry, patience)


async def _wake(
    agent: Parts[OutputT], journal: Journal, retry: bool, patience: float
) -> Run[OutputT]:
    if is_due(journal) or (retry and journal.state.reason == "model_unavailable"):
        try:
            await drive(agent, journal, Order())
        except RunBusy:
            cache.keep(journal)  # Or each decision on a busy run would read all of it again.
            raise
    return await hand_back(agent, journal, patience)


async def recover_runs(
    agent: Parts[OutputT], ids: Iterable[str], failed: Callable[[str, SureloopError], object]
) -> list[Run[OutputT]]:
    """Wake those of the runs that have no driver. One that fails goes to `failed`, alone."""
    todo = iter(enumerate(ids))
    runs: dict[int, Run[OutputT]] = {}
    # A conversation has one driver at a time, so its runs would find each other busy.
    turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def wake_in_turn(run_id: str) -> Run[OutputT]:
        journal = await load_own(agent, run_id)
        turn = turns[journal.claim_key]
        must_wait = turn.locked()
        async with turn:
            if must_wait:
                await journal.refresh()
            return await _wake(agent, journal, retry=False, patience=0)

    async def work() -> None:
        for position, run_id in todo:
            try:
                runs[position] = await wake_in_turn(run_id)
            except (RunBusy, UnknownRun):  # Its driver is alive, or it has just been deleted.
                pass
            except SureloopError as error:
                failed(run_id, error)

    async with asyncio.TaskGroup() as group:  # If cancelled, it waits for each started write.
        for _ in range(AT_ONCE):
            group.create_task(work())
    await wait_for_deliveries()  # Only now, since notifications may be slow.
    return [runs[position] for position in sorted(runs)]
