"""Recording what a person decided, from any process and at any moment."""

import asyncio
from typing import TYPE_CHECKING, Any

from sureloop import clock
from sureloop.calls import CallState
from sureloop.children import child_agent, parent_cancelled, tell_parent
from sureloop.concurrency import invoke
from sureloop.errors import DecisionError, describe
from sureloop.events import Decided, Decision, Wait
from sureloop.journal import Journal
from sureloop.tools.gates import recorded_args

if TYPE_CHECKING:
    from sureloop.agent import Agent

_ENDS: dict[Decision, Wait] = {
    "approved": "approval",
    "rejected": "approval",
    "happened": "unknown_outcome",
    "did_not_happen": "unknown_outcome",
    "answered": "handoff",
}
_VERB = {"approval": "approve or reject", "unknown_outcome": "settle", "handoff": "answer"}


async def decide(
    agent: "Agent[Any]", journal: Journal, call_id: str, decision: Decision, by: str, value: Any
) -> bool:
    """Record a decision on a call of this run or of one below it. False if it only repeats one."""
    found = await _locate(agent, journal, call_id)
    if found is None:
        waiting = ", ".join(item.id for item in journal.state.pending) or "none"
        raise DecisionError(
            f"Run {journal.run_id} has no call {call_id!r}. The waiting calls are: {waiting}."
        )
    agent, owner, call = found
    await check_approver(agent, owner, call, by)
    if _ENDS[decision] != "unknown_outcome" and call.open and await parent_cancelled(owner):
        raise DecisionError(f"Too late to decide on {call.tool}: the run was cancelled.")
    event = Decided(call=call.id, tool=call.tool, decision=decision, by=by, value=value)
    try:
        fresh = await owner.append(event, when=lambda: _undecided(call, event))
    finally:  # Also after a refusal, which may mean that the parent is out of date.
        await tell_parent(owner)
    if owner is not journal:
        await journal.refresh()
    return fresh


async def _locate(
    agent: "Agent[Any]", journal: Journal, call_id: str
) -> tuple["Agent[Any]", Journal, CallState] | None:
    if call := journal.state.calls.get(call_id):
        return agent, journal, call
    for child in reversed(await journal.children()):
        if below := child_agent(agent, journal.state.calls[child.state.started.parent_call or ""]):
            child.observers = below.observers
            if found := await _locate(below, child, call_id):
                return found
    return None


def _undecided(call: CallState, new: Decided) -> bool:
    wait = _ENDS[new.decision]
    if call.waiting == wait:
        if wait == "approval" and call.expired(clock.now()):
            raise DecisionError(
                f"The approval of {call.tool} has expired. Resume the run to let the model go on."
            )
        return True
    for old in reversed(call.decisions):
        if _ENDS[old.decision] == wait:
            if old.decision == new.decision and (wait != "handoff" or old.value == new.value):
                return False
            decided = old.decision.replace("_", " ")
            raise DecisionError(f"{call.tool} is already decided: {decided}, by {old.by}.")
    if call.waiting:
        raise DecisionError(f"{call.tool} waits for {call.waiting}. Use {_VERB[call.waiting]}.")
    standing = f"its outcome is {call.outcome}" if call.outcome else "it is under way"
    raise DecisionError(f"{call.tool} is not waiting for a decision: {standing}.")


async def check_approver(agent: "Agent[Any]", journal: Journal, call: CallState, by: str) -> None:
    admitted, tool = call.admitted, agent.toolbox.tools.get(call.tool)
    if not (admitted and (admitted.guarded or (tool and tool.approver))):
        return
    unchecked = f"Could not check who may decide on {call.tool}"
    try:
        tool = tool or (await agent.toolbox.for_run(journal.state)).tools[call.tool]
        verdict = True
        if tool.approver:
            context = agent.context(journal.state, admitted.key, max(call.attempts, 1))
            asked = invoke(tool.approver, context, recorded_args(tool, call), by)
            verdict = await asyncio.wait_for(asked, tool.timeout)
    except Exception as error:
        raise DecisionError(f"{unchecked}: {describe(error)}. Mend its approver.") from None
    if not isinstance(verdict, bool):
        raise DecisionError(f"{unchecked}: its approver must return a bool.")
    if not verdict:
        raise DecisionError(f"{by} may not decide on {call.tool}. Ask somebody who may.")
