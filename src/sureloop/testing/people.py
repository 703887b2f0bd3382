"""Whoever a crash test's run waits for: approvers, the user, a service that calls back, or time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sureloop import Agent, Run
from sureloop.errors import UsageError
from sureloop.events import Admitted, Pending
from sureloop.lowlevel import has_approved, invoke
from sureloop.testing.faults import Clock

_CHOICES = {
    "approval": 'True, False, "always", a dict of edits',
    "unknown_outcome": "True, False",
    "handoff": "text",
    "timer": "True, text",
}


@dataclass(frozen=True)
class Steer:
    """What `person` returns to add the user's words to the run, in place of a decision."""

    text: str


def approve_all(item: Pending, deps: Any) -> bool | None:
    return True if item.kind in ("approval", "timer") else None


@dataclass
class Person:
    choose: Callable[[Pending, Any], Any]
    by: str | Sequence[str]

    def __post_init__(self) -> None:
        if not callable(self.choose):
            raise UsageError("person is a function of (pending, deps).")
        if not (isinstance(self.by, str | list | tuple) and self.by):
            raise UsageError("by is a name, or a list of names for a quorum.")

    async def act(self, agent: Agent[Any], run: Run[Any], clock: Clock) -> Run[Any] | None:
        """Deal with the first item on which the person has something to say, if there is one."""
        for item in run.pending:
            choice = None if item.expired else await invoke(self.choose, item, agent.deps)
            if item.kind == "timer" and choice is True:
                soonest = min(each.expires_at for each in run.pending if each.expires_at)
                clock.advance(max(soonest - clock.now(), 0) + 0.001)
                return await agent.resume(run.id)
            if item.expired:  # Perhaps `choose` has just moved the clock.
                return await agent.resume(run.id)
            if choice is not None and (by := self.name_for(item)):
                return await _decide(agent, run.id, item, choice, by)
        return None

    def name_for(self, item: Pending) -> str | None:
        """Somebody who has not approved the item yet. One name stands for as many as are needed."""
        names = self.by
        if isinstance(names, str):
            names = [names, *(f"{names} {n}" for n in range(2, item.quorum + 1))]
        free = (name for name in names if item.kind != "approval" or not has_approved(name, item))
        return next(free, None)


async def _decide(agent: Agent[Any], run_id: str, item: Pending, choice: Any, by: str) -> Run[Any]:
    match item.kind, choice:
        case _, Steer(text):
            return await agent.steer(run_id, text, by=by)
        case "approval", False:
            return await agent.reject(run_id, item.id, by=by)
        case "approval", True | "always":
            return await agent.approve(run_id, item.id, by=by, always=choice == "always")
        case "approval", dict():
            return await agent.approve(run_id, item.id, by=by, args=choice)
        case "unknown_outcome", bool():
            return await agent.settle(run_id, item.id, happened=choice, by=by)
        case "handoff" | "timer", str():
            return await agent.answer(run_id, item.id, choice, by=by)
        case "external", _:
            ref = item.ref or await _key_of(agent, item)
            if choice is False or isinstance(choice, Exception):
                await agent.complete(ref, error=(choice and str(choice)) or "It failed.")
            else:
                await agent.complete(ref, None if choice is True else choice)
            return await agent.get(run_id)
    raise UsageError(f"For {item.kind}, person must return {_CHOICES[item.kind]} or None.")


async def _key_of(agent: Agent[Any], item: Pending) -> str:
    events = (await agent.get(item.run_id)).events
    return next(e.key for e in events if isinstance(e, Admitted) and e.call == item.call)
