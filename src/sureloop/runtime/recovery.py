"""Finding the runs that need a driver or a notification, and taking many up at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from sureloop import clock
from sureloop.errors import RunBusy, SureloopError, UnknownRun
from sureloop.journal import family
from sureloop.journal.index import due_at
from sureloop.journal.journal import Journal
from sureloop.journal.storage import journals
from sureloop.runtime.parts import Parts
from sureloop.stores import Query

T = TypeVar("T")

AT_ONCE = 32


async def due_runs(agent: Parts[Any]) -> list[str]:
    """The runs that need a driver, oldest first, and then those that need only a notification."""
    store, now = agent.store, clock.now()
    ids = []
    for run in reversed(await store.find(Query(due=now, sandbox=agent.sandbox))):
        if run.parent is None:
            ids += [run.id] if run.agent == agent.name else []
            continue
        with suppress(UnknownRun):
            # The process that changed this child may have died before it told the parent.
            child = await Journal(store, run.id, agent.observers).load()
            root = child.root.state
            if root.started.agent == agent.name and root.status != "running":
                await family.follow_parents(child)
                await family.tell_parents(child)
                ids += [root.started.run_id] if is_due(child.root) else []
    if agent.on_pending:
        unnotified = await store.find(Query(agent=agent.name, notify=now, top_level=True))
        ids += [run.id for run in reversed(unnotified)]
    for name in agent.notifying_children():
        async for child in journals(store, Query(agent=name, notify=now)):
            root = child.root.state
            # A parent reaches a child's items only once the child has told it of them.
            if root.started.agent == agent.name and root.pending:
                ids.append(root.started.run_id)
    return list(dict.fromkeys(ids))


def is_due(journal: Journal) -> bool:
    due = due_at(journal.state)
    return due is not None and due <= clock.now()


async def for_each_run(
    verb: Callable[[str], Awaitable[T]],
    ids: Iterable[str],
    failed: Callable[[str, SureloopError], object],
) -> list[T]:
    """Apply `verb` to the runs that have no driver. A bad one goes to `failed`, alone."""
    todo = iter(enumerate(ids))
    results: dict[int, T] = {}

    async def work() -> None:
        for position, run_id in todo:
            try:
                results[position] = await verb(run_id)
            except (RunBusy, UnknownRun):  # Its driver is alive, or it has just been deleted.
                pass
            except SureloopError as error:
                failed(run_id, error)

    async with asyncio.TaskGroup() as group:  # If cancelled, it waits for each started write.
        for _ in range(AT_ONCE):
            group.create_task(work())
    return [results[position] for position in sorted(results)]
