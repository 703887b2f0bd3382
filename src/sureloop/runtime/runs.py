"""What the public methods do before and after their own work: read a run, and hand it back."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from sureloop.errors import UsageError
from sureloop.journal import family, storage
from sureloop.journal.journal import Journal
from sureloop.journal.packing import pack
from sureloop.journal.run import Run
from sureloop.runtime import cache, driving
from sureloop.runtime.notifications import MOMENT_SECONDS, notify
from sureloop.runtime.parts import OutputT, Parts
from sureloop.runtime.replies import typed_output
from sureloop.stores import Query
from sureloop.tools.parsing import Invalid

UNPACKED_EVENTS = 10_000  # In one list of runs. The runs after these are packed.


async def load(agent: Parts[Any], run_id: str) -> Journal:
    if not isinstance(run_id, str):
        raise UsageError(f"run_id must be a string, such as run.id, not {type(run_id).__name__}.")
    return await cache.take(agent.store, run_id, agent.observers)


async def load_own(agent: Parts[Any], run_id: str) -> Journal:
    """The run, or if it is another agent's child, the run of this agent above it."""
    journal = await load(agent, run_id)
    if own := own_run(agent, journal):
        return own
    owner = journal.state.started.agent
    raise UsageError(f"Run {run_id} belongs to {owner}, not {agent.name}. Use that agent.")


def own_run(agent: Parts[Any], journal: Journal) -> Journal | None:
    """The run if it is this agent's, or else the nearest run of this agent above it."""
    return next(
        (run for run in family.lineage(journal) if run.state.started.agent == agent.name), None
    )


async def go_on(
    agent: Parts[OutputT], journal: Journal, drive: bool, also_if_halted: bool = False
) -> Run[OutputT]:
    """After a decision or a callback: drive the run if it can go on, and hand it back."""
    status = journal.state.status
    try:
        if drive and (status == "running" or (also_if_halted and status in ("stopped", "failed"))):
            await driving.drive_after_decision(agent, journal)
    finally:
        await journal.sync()
    return await hand_back(agent, journal)


async def hand_back(
    agent: Parts[OutputT], journal: Journal, patience: float = MOMENT_SECONDS
) -> Run[OutputT]:
    """Send the notifications that are due, and give the run as it then stands."""
    await notify(agent, journal, patience)
    run = await view(agent, journal)
    cache.keep(journal)
    return run


async def view(agent: Parts[OutputT], journal: Journal) -> Run[OutputT]:
    """The run, with its answer as a value of the agent's output type."""
    run, turns = await journal.snapshot(), journal.state.turns
    if agent.answer_schema and run.status == "done" and run.agent == agent.name and run.steps:
        with suppress(Invalid):  # The type has changed since, so the answer stays plain JSON.
            run = replace(run, output=typed_output(agent, turns[-1].reply.text, run.output))
    return run


async def list_runs(agent: Parts[OutputT], query: Query) -> list[Run[OutputT]]:
    runs, events = [], 0
    async for journal in storage.journals(agent.store, query):
        runs.append(await view(agent, journal))
        if (events := events + len(journal.state.events)) > UNPACKED_EVENTS:
            pack(runs[-1])
    return runs
