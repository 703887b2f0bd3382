"""Telling when a model proposes a write that it has proposed before."""

from collections.abc import Sequence
from dataclasses import dataclass

from sureloop import clock
from sureloop.calls import CallState
from sureloop.state import State


@dataclass(frozen=True, slots=True)
class Twin:
    """An earlier write that is identical to a new one."""

    call: CallState
    repeats: bool  # The new call must not run. Otherwise it may, if a person agrees.
    blocks: bool = False  # Nothing says that the change will have happened.


def find_twin(
    state: State, kin: Sequence[State], call: CallState, marks: Sequence[str]
) -> Twin | None:
    """An identical write, in this run or its kin, that is still open or that took effect."""
    others = [run for run in kin if run.events and run.started.run_id != state.started.run_id]
    twins = [
        twin
        for run in (*others, state)
        for mark in marks
        for twin in run.writes.get(mark, ())
        if twin.id != call.id
    ]
    reply = state.turns[-1].calls
    for twin in twins:
        if twin.open and not twin.expired(clock.now()):
            return Twin(twin, repeats=True, blocks=twin not in reply)
    landed = [twin for twin in twins if twin.landed]
    if not landed:
        return None
    # With another write to come first, this one would undo that, so it is no mere repeat.
    overtaken = any(c.open and c.effect != "read" for c in reply[: reply.index(call)])
    return Twin(landed[-1], repeats=state.last_write in landed and not overtaken)
