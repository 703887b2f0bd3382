"""Today's code against a recorded run.

The recorded events are folded one by one. Before each, the loop's own step is run up to the point
where it would append, and what it would have appended is compared with what was.
"""

import asyncio
import math
import os
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, cast

from sureloop import events as ev
from sureloop.agent import Agent
from sureloop.children import child_agent
from sureloop.decisions import check_approver
from sureloop.driver import Driver
from sureloop.errors import DecisionError, UsageError
from sureloop.journal import Journal
from sureloop.models import Reply, Request
from sureloop.replies import ask_model, judge_answer
from sureloop.rows import encode
from sureloop.state import State
from sureloop.stores import Store
from sureloop.testing import differences
from sureloop.testing.differences import Difference, Found
from sureloop.testing.exports import Recording, from_file, from_store
from sureloop.tools.gates import admit


@dataclass(frozen=True, repr=False)
class Replay:
    """What a replay found. It is true if nothing differs."""

    run_id: str
    steps: int  # These two count child runs too.
    calls: int
    differences: tuple[Difference, ...]

    @property
    def difference(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"Run {self.run_id} replays the same: {self.steps} steps, {self.calls} calls."
        more = len(self.differences) - 1
        return f"{self.difference}" + (f" ({more} more after that.)" if more else "")


async def replay(agent: Agent[Any], source: str | os.PathLike[str]) -> Replay:
    """Check today's prompt, schemas, gates and checks against a run's id, or an export's path.

    No model and no tool is called, and nothing is appended.
    """
    if isinstance(source, str) and not source.endswith(".jsonl"):
        recording = await from_store(agent.store, source)
    else:
        recording = from_file(Path(source))
    return await _Replayer(agent, recording).run()


class _Appended(BaseException):
    """Carries an event out of the loop, in place of its being stored."""


class _Rehearsal(Journal):
    """A journal that only the replay moves on."""

    async def refresh(self) -> bool:
        return False

    def stage(self, event: ev.Event) -> NoReturn:
        raise _Appended(event)

    async def append(self, *events: ev.Event, **_: Any) -> NoReturn:
        self.stage(events[0])


class _Alone(Driver):
    """Blind to other runs' writes, which depend on timing and not on code."""

    async def kin(self) -> list[State]:
        return []


class _Silent:
    async def reply(self, request: Request) -> Reply:
        return Reply()


async def _would_append(step: Awaitable[object]) -> ev.Event:
    try:
        await step
    except _Appended as appended:
        return cast(ev.Event, appended.args[0])
    raise AssertionError("Every step of the loop ends by appending.")


class _Replayer:
    def __init__(self, agent: Agent[Any], recording: Recording) -> None:
        self.recording = recording
        self.agents = _agents_by_run(agent, recording)
        self.journals = {id: _Rehearsal(cast(Store, self), id) for id in recording.runs}
        self.drivers: dict[str, Driver] = {}

    async def read(self, run_id: str, since: int = 0) -> Sequence[str]:
        """All that a step asks of a store: a child run, for the answer checks."""
        journal = self.journals.get(run_id)
        return list(map(encode, journal.state.events[since:])) if journal else []

    async def run(self) -> Replay:
        found: dict[tuple[str, str], Difference] = {}  # A changed prompt is told once.
        for event in self.recording.events():
            state = self.journals[event.run_id].state
            if event.run_id in self.agents and state.events:
                step = state.steps + isinstance(event, ev.Replied)
                for kind, detail in await self.compare(await self.driver(event.run_id), event):
                    found.setdefault((kind, detail), Difference(event.run_id, step, kind, detail))
            state.apply(event)
        runs = [self.recording.runs[run_id] for run_id in self.agents]
        steps, calls = sum(run.steps for run in runs), sum(len(run.calls) for run in runs)
        return Replay(self.recording.run_id, steps, calls, tuple(found.values()))

    async def compare(self, driver: Driver, then: ev.Event) -> Found:
        state = driver.state
        match then:
            case ev.Replied():
                return differences.of_setup(state, await _would_append(ask_model(driver)))
            case ev.Admitted() | ev.Finished() if not state.calls[then.call].admitted:
                call = state.calls[then.call]
                now = await _would_append(admit(driver, call))
                return differences.of_call(driver.toolbox.tools.get(then.tool), call, then, now)
            case ev.Finished():
                return differences.of_result(driver.toolbox.tools.get(then.tool), then)
            case ev.Answered() | ev.Corrected() if reply := state.unjudged():
                return differences.of_answer(then, await _would_append(judge_answer(driver, reply)))
            case ev.Decided():
                call = state.calls[then.call]
                try:
                    await check_approver(driver.agent, driver.journal, call, then.by)
                except DecisionError as error:
                    return [("approver", f"This decision would now be refused: {error}")]
        return []

    async def driver(self, run_id: str) -> Driver:
        if run_id not in self.drivers:
            journal = self.journals[run_id]
            agent, started = self.agents[run_id], journal.state.started
            roots = [run for run in self.recording.runs.values() if not run.started.parent]
            earlier = [] if started.parent else [r for r in roots if r.started is not started]
            never = asyncio.get_running_loop().create_future()
            driver = _Alone(agent, journal, never, None, (earlier, []), seconds=math.inf)
            self.drivers[run_id] = driver
            driver.toolbox = await agent.toolbox.for_run(State([started]))
        return self.drivers[run_id]


def _agents_by_run(agent: Agent[Any], recording: Recording) -> dict[str, Agent[Any]]:
    """The runs to replay, each with today's agent, whose model is never asked."""
    runs = recording.runs
    top = asked = runs[recording.run_id].started
    while top.agent != agent.name:
        if top.parent is None or runs[top.parent].started.depth >= top.depth:
            raise UsageError(
                f"Run {asked.run_id} belongs to {asked.agent}, not {agent.name}. Use that agent."
            )
        top = runs[top.parent].started
    tree = [(top.run_id, agent)]
    for run_id, owner in tree:
        for call in runs[run_id].delegations:
            child = runs.get(call.child or "")
            below = child_agent(owner, call)
            if child and below and child.started.parent == run_id:
                tree.append((child.started.run_id, below))
    return {run_id: owner.using(model=_Silent()) for run_id, owner in tree}
