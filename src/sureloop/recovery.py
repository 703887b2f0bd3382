"""Finding the runs that need a driver, and resuming many at once."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sureloop import clock
from sureloop.children import cancel_tree, parent_cancelled, tell_parent
from sureloop.errors import RunBusy, SureloopError, UnknownRun
from sureloop.journal import Journal
from sureloop.run import Run
from sureloop.stores import Query

if TYPE_CHECKING:
    from sureloop.agent import Agent

AT_ONCE = 32


async def due_runs(agent: "Agent[Any]") -> list[str]:
    ids = []
    for run in reversed(await agent.store.find(Query(due=clock.now()))):
        if run.parent is None:
            ids += [run.id] if run.agent == agent.name else []
            continue
        with suppress(UnknownRun):
            # The process that changed this child may have died before it told the parent.
            child = await Journal(agent.store, run.id, agent.observers).load()
            root = await child.root()
            if root.state.started.agent == agent.name:
                if await parent_cancelled(child):
                    await cancel_tree(child, by="parent")
                elif root.state.status == "waiting":
                    await tell_parent(child)
                    ids.append(root.run_id)
    return list(dict.fromkeys(ids))


async def resume_all(
    agent: "Agent[Any]", ids: Iterable[str], failed: Callable[[str, SureloopError], object]
) -> list[Run[Any]]:
    """Resume those that have no driver. One bad run goes to `failed`, and strands no other."""
    room = asyncio.Semaphore(AT_ONCE)

    async def resume(run_id: str) -> Run[Any] | None:
        try:
            async with room:
                return await agent.resume(run_id)
        except (RunBusy, UnknownRun):  # Its driver is alive, or it has just been deleted.
            pass
        except SureloopError as error:
            failed(run_id, error)
        return None

    async with asyncio.TaskGroup() as group:  # If cancelled, it waits for each started write.
        tasks = [group.create_task(resume(run_id)) for run_id in ids]
    return [run for task in tasks if (run := task.result())]
