"""Child agents. A call's child is an ordinary run, whose id is fixed when the call is admitted."""

import time
from typing import TYPE_CHECKING, Any

from sureloop.calls import CallState
from sureloop.driver import Driver
from sureloop.errors import RunBusy
from sureloop.events import Cancelled, Delegated, Finished, Outcome, Started
from sureloop.journal import Journal
from sureloop.limits import MAX_CHILD_DEPTH
from sureloop.state import State

if TYPE_CHECKING:
    from sureloop.agent import Agent


def child_agent(parent: "Agent[Any]", call: CallState) -> "Agent[Any] | None":
    """The call's agent, on its parent's store and heard by its parent's listeners."""
    tool = parent.toolbox.tools.get(call.tool)
    if not (tool and tool.child):
        return None
    child = tool.child
    own = [observer for observer in child.observers if observer not in parent.observers]
    deps = parent.deps if child.deps is None else child.deps
    return child.using(store=parent.store, deps=deps, on_event=[*parent.observers, *own])


async def delegate(driver: Driver, call: CallState) -> None:
    """Start or resume the call's child, and record how it then stands."""
    from sureloop.driving import drive_to_rest  # The loop runs itself here.

    parent = driver.state
    agent = child_agent(driver.agent, call)
    journal = Journal(driver.journal.store, call.child or "", agent.observers if agent else ())
    await journal.refresh()
    child = journal.state
    if agent is None or parent.started.depth >= MAX_CHILD_DEPTH:
        await cancel_tree(journal, by="parent")
        why = f"Agents nest at most {MAX_CHILD_DEPTH} deep." if agent else "The agent is gone."
        return await _close(driver, call, child, "error", why)
    if child.events:
        await driver.record(_standing(call, child), when=lambda: _stale(call, child))
    if not child.ended:
        if not child.events and (limit := parent.budget_spent()):
            return await driver.stop_at(limit)
        limits = _share(driver, agent, child)
        new = None if child.events else _start(parent, agent, call, limits)
        try:
            await drive_to_rest(agent, journal, limits, new, driver.leaving, driver)
        except RunBusy:  # Somebody is driving the child through its own agent.
            return await driver.pause(0.25)
        await driver.record(_standing(call, child), ended_too=True)
    driver.check_interrupted()
    if child.status == "done":
        await _close(driver, call, child, "ok", child.freeze().output)
    elif child.status == "cancelled":
        await _close(driver, call, child, "cancelled", f"The agent was cancelled. {_done(child)}")
    elif child.halted and child.status != "waiting":
        if child.reason in ("model_unavailable", "model_error"):
            await driver.fail(child.reason, f"{agent.name}: {child.halted.detail}")
        elif limit := parent.budget_spent():
            await driver.stop_at(limit)
        else:
            why = f"The agent {child.status} ({child.reason}). {_done(child)}"
            await cancel_tree(journal, by="parent")  # So that what the parent is told stays true.
            await _close(driver, call, child, "error", why)
    return None


def _start(parent: State, agent: "Agent[Any]", call: CallState, limits: dict[str, Any]) -> Started:
    assert call.admitted is not None
    return Started(
        agent=agent.name,
        text=call.admitted.args["request"],
        limits=agent.limits.model_dump() | limits,
        user=parent.started.user,
        metadata=parent.started.metadata,
        parent=parent.started.run_id,
        parent_call=call.id,
        depth=parent.started.depth + 1,
        origin=agent.full_origin(),
    )


def _share(driver: Driver, agent: "Agent[Any]", child: State) -> dict[str, Any]:
    """The child's own limits, cut down to what it has used plus what its parent has left."""
    parent = driver.state
    allowed = {"seconds": child.seconds + driver.deadline - time.monotonic()}
    if (tokens := parent.limits.tokens) is not None:
        allowed["tokens"] = child.usage.tokens + tokens - parent.usage.tokens
    if (cost := parent.limits.cost_usd) is not None:
        allowed["cost_usd"] = (child.usage.cost_usd or 0) + cost - (parent.usage.cost_usd or 0)
    allowed["approval_seconds"] = parent.limits.approval_seconds
    own = agent.limits.model_dump(include={"seconds", "tokens", "cost_usd", "approval_seconds"})
    return own | {name: min(value, own[name] or value) for name, value in allowed.items()}


async def _close(
    driver: Driver, call: CallState, child: State, outcome: Outcome, result: Any
) -> None:
    writes = [c for c in child.calls.values() if c.admitted and c.effect != "read"]
    last_tries = {c.tool: c for c in child.calls.values() if c.effect not in (None, "read")}
    finished = Finished(
        call=call.id,
        tool=call.tool,
        outcome=outcome,
        result=result,
        effect=call.effect,
        landed=any(write.landed for write in writes),
        # A child that answers politely may still have been refused the change it was asked for.
        blocks=outcome != "ok" or any(c.blocks for c in (*writes, *last_tries.values())),
    )
    await driver.record(finished, when=lambda: call.open)


def _done(child: State) -> str:
    tools = [call.tool for call in child.calls.values() if call.landed]
    return (
        f"These of its calls took effect: {', '.join(tools)}." if tools else "It changed nothing."
    )


def _standing(call: CallState, child: State) -> Delegated:
    return Delegated(
        call=call.id,
        tool=call.tool,
        child_seq=len(child.events),
        status=child.status if child.events else "cancelled",  # It never started, and never will.
        pending=child.pending,
        usage=child.usage,
    )


def _stale(call: CallState, child: State) -> bool:
    return not call.delegated or call.delegated.child_seq < len(child.events)


async def _note(parent: Journal, call: CallState, child: State) -> None:
    await parent.refresh()
    await parent.append(_standing(call, child), when=lambda: _stale(call, child))


async def tell_parent(journal: Journal) -> None:
    """Pass a change that the parent's driver did not make up through every ancestor."""
    child = journal.state
    if child.started.parent:
        parent = Journal(journal.store, child.started.parent, journal.observers)
        if await parent.refresh():
            call = parent.state.calls[child.started.parent_call or ""]
            await _note(parent, call, child)
            await tell_parent(parent)


async def parent_cancelled(journal: Journal) -> bool:
    """A cancel reaches the parent first, and its process may die before it reaches the child."""
    parent = journal.state.started.parent
    if parent is None:
        return False
    above = await Journal(journal.store, parent).load()
    return above.state.status == "cancelled" or await parent_cancelled(above)


async def cancel_tree(journal: Journal, by: str) -> None:
    state = journal.state
    if state.events:
        await journal.append(Cancelled(by=by), when=lambda: not state.ended)
        for call in state.delegations:
            child = Journal(journal.store, call.child or "", journal.observers)
            await child.refresh()
            await cancel_tree(child, by)
            await _note(journal, call, child.state)
        await tell_parent(journal)
