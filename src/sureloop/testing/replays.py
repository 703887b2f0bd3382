"""Today's code against a recorded run.

The recorded events are put into an empty store one by one. Before each, the gate or the runtime is
asked what it would record at that point, and that is compared with what was recorded.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sureloop import Agent, lowlevel
from sureloop import events as ev
from sureloop.errors import DecisionError, ModelError, UsageError
from sureloop.lowlevel import Changes, Choice, Driver, Journal, State
from sureloop.testing import differences
from sureloop.testing.differences import Difference, Found
from sureloop.testing.exports import Recording, from_file, from_store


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
    if not isinstance(agent, Agent) or not isinstance(source, str | os.PathLike):
        raise UsageError("replay takes an agent, and a run's id or the path of an export.")
    if isinstance(source, str) and not source.endswith(".jsonl"):
        recording = await from_store(agent.store, source)
    else:
        recording = from_file(Path(source))
    return await _Replayer(agent, recording).run()


class _Replayer:
    def __init__(self, agent: Agent[Any], recording: Recording) -> None:
        self.recording = recording
        self.store = lowlevel.open_store(lowlevel.MEMORY)
        self.agents = _agents_by_run(agent, recording)
        self.journals: dict[str, Journal] = {}
        self.drivers: dict[str, Driver] = {}
        self.files = list(recording.files)

    async def run(self) -> Replay:
        found: dict[tuple[str, str], Difference] = {}  # A changed prompt is told once.
        for event in self.recording.events():
            state = self.journal(event.run_id).state
            if event.run_id in self.agents and state.events:
                step = state.steps + isinstance(event, ev.Replied)
                for kind, detail in await self.compare(await self.driver(event.run_id), event):
                    found.setdefault((kind, detail), Difference(event.run_id, step, kind, detail))
            await self.add(event)
        runs = [self.recording.runs[run_id] for run_id in self.agents]
        steps, calls = sum(run.steps for run in runs), sum(len(run.calls) for run in runs)
        return Replay(self.recording.run_id, steps, calls, tuple(found.values()))

    async def compare(self, driver: Driver, then: ev.Event) -> Found:
        state, gate = driver.state, driver.gate
        match then:
            case ev.Replied():
                try:
                    return differences.of_setup(state, await lowlevel.configuration_now(driver))
                except ModelError as error:
                    return [("instructions", str(error))]
            case ev.Admitted() | ev.Finished() if not state.calls[then.call].admitted:
                call = state.calls[then.call]
                now = await lowlevel.verdict(gate, call)
                return differences.of_call(gate.toolbox.tools.get(then.tool), call, then, now)
            case ev.Attempted(attempt=1):
                return differences.of_attempt(gate.toolbox.tools.get(then.tool), then)
            case ev.Finished():
                return differences.of_result(gate.toolbox.tools.get(then.tool), then)
            case ev.Answered() | ev.Corrected() if reply := state.unjudged():
                return differences.of_answer(then, await lowlevel.judgement(driver, reply))
            case ev.Decided() | ev.Proposed() if then.by:
                try:
                    await _decide_again(driver, then, then.by)
                except DecisionError as error:
                    return [("approver", f"This decision would now be refused: {error}")]
        return []

    def journal(self, run_id: str) -> Journal:
        if run_id not in self.journals:
            parent = self.recording.runs[run_id].started.parent
            above = self.journal(parent) if parent else None
            self.journals[run_id] = journal = Journal(self.store, run_id, parent=above)
            if above:
                above.children[run_id] = journal
        return self.journals[run_id]

    async def add(self, event: ev.Event) -> None:
        """Only standing approvals are indexed. Other runs' calls depend on timing, not on code."""
        journal = self.journal(event.run_id)
        changed, keys, rows = journal.state.apply(event), journal.keys, []
        if isinstance(event, ev.Decided) and event.always:
            key = keys.standing(journal.state.started.agent, event.tool)
            rows = [replace(lowlevel.call_row(call, keys), keys=(key,)) for call in changed]
        files, self.files = self.files, []
        await self.store.append(
            event.run_id,
            event.seq,
            [lowlevel.encode(event)],
            summary=lowlevel.summarize(journal.state),
            durable=False,
            claim=None,
            changes=Changes(rows, lowlevel.event_reservations([event], keys), files),
        )

    async def driver(self, run_id: str) -> Driver:
        if run_id not in self.drivers:
            # Nothing was offered yet at the run's first event, so every toolset's tool is compared.
            agent, journal = self.agents[run_id], self.journal(run_id)
            gate = await agent.gate_for(journal)
            self.drivers[run_id] = Driver(agent, gate)
        return self.drivers[run_id]


async def _decide_again(driver: Driver, then: ev.Decided | ev.Proposed, by: str) -> None:
    gate, call = driver.gate, driver.state.calls[then.call]
    if isinstance(then, ev.Proposed):
        old, new = map(lowlevel.parse_arguments, (call.arguments, then.arguments))
        edit = {name: new[name] for name in new if name not in old or new[name] != old[name]}
        await lowlevel.check_choice(gate, call.item, Choice("approved", by, edit=edit))
    elif then.always:
        await lowlevel.check_choice(gate, call.item, Choice("approved", by, always=True))
    else:
        await lowlevel.check_approver(lowlevel.review_of(gate, call), by)


def _agents_by_run(agent: Agent[Any], recording: Recording) -> dict[str, Any]:
    """The runs to replay, each with today's agent."""
    runs: dict[str, State] = recording.runs
    top = asked = runs[recording.run_id].started
    while top.agent != agent.name:
        if top.parent is None or runs[top.parent].started.depth >= top.depth:
            raise UsageError(
                f"Run {asked.run_id} belongs to {asked.agent}, not {agent.name}. Use that agent."
            )
        top = runs[top.parent].started
    tree: list[tuple[str, Any]] = [(top.run_id, agent)]
    for run_id, owner in tree:
        for call in runs[run_id].delegations:
            child, below = runs.get(call.child or ""), owner.child_for(call)
            if child and below and child.started.parent == run_id:
                tree.append((child.started.run_id, below))
    return dict(tree)
