"""Child agents. A call's child is an ordinary run, whose id is fixed when the call is admitted."""

import time
from typing import Any

from sureloop.events import Answered, Finished, Outcome, Started
from sureloop.gate.versions import require_code
from sureloop.journal import family
from sureloop.journal.call import CallState
from sureloop.journal.journal import Journal
from sureloop.journal.state import WITHDRAWN, State
from sureloop.limits import MAX_CHILD_DEPTH
from sureloop.runtime.driver import Driver
from sureloop.runtime.parts import Parts


async def delegate(driver: Driver, call: CallState) -> None:
    """Start or resume the call's child, and record how it then stands."""
    require_code(driver.gate, call)
    agent, journal = driver.agent.child_for(call), driver.journal.child(call)
    assert agent is not None and driver.drive_child is not None
    journal.observers, child = agent.observers, journal.state
    await journal.refresh()
    await family.steer_children(driver.journal)
    if child.events:
        await family.note_child(driver.journal, call)
    elif call.withdrawn:
        return await _close(driver, call, "skipped", WITHDRAWN)
    elif driver.state.started.depth >= MAX_CHILD_DEPTH:
        return await _close(driver, call, "error", f"Agents nest at most {MAX_CHILD_DEPTH} deep.")
    elif limit := driver.spent():
        return await driver.stop_at(limit)
    if not child.ended:
        limits = _share(driver, agent, child)
        new = None if child.events else _start(driver.state, agent, call, limits)
        await driver.drive_child(agent, journal, limits, new, driver)
        await family.note_child(driver.journal, call)
    driver.gate.check_interrupted()
    if call.delegated and call.delegated.child_seq > len(child.events):
        return None  # Somebody has just changed the child, so the loop must read it again.
    if call.items or child.status == "running":
        return None  # Until its writes in doubt are settled, nobody can say what it did.
    if isinstance(child.ended, Answered):
        await _close(driver, call, "ok", child.ended.output)
    elif child.ended:
        why = "was stopped, because the user added a message" if call.withdrawn else "was cancelled"
        await _close(driver, call, "cancelled", f"The agent {why}. {await _changes(journal)}")
    elif child.halted and child.reason in ("model_unavailable", "model_error"):
        await driver.fail(child.reason, f"{agent.name}: {child.halted.detail}")
    elif limit := driver.spent():
        await driver.stop_at(limit)
    else:
        why = f"The agent {child.status} ({child.reason})."
        # It is ended for good, so that what the parent is told stays true.
        await family.cancel_tree(journal, by="parent")
        await family.note_child(driver.journal, call)
        await _close(driver, call, "error", f"{why} {await _changes(journal)}")
    return None


def _start(parent: State, agent: Parts[Any], call: CallState, limits: dict[str, Any]) -> Started:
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
        sandbox=parent.started.sandbox,
    )


def _share(driver: Driver, agent: Parts[Any], child: State) -> dict[str, Any]:
    """The child's own limits, cut down to what it has used plus what its parent has left."""
    limits, used = driver.state.limits, driver.usage
    allowed = {"seconds": child.seconds + driver.gate.deadline - time.monotonic()}
    if limits.tokens is not None:
        allowed["tokens"] = child.usage.tokens + limits.tokens - used.tokens
    if limits.cost_usd is not None:
        allowed["cost_usd"] = (child.usage.cost_usd or 0) + limits.cost_usd - (used.cost_usd or 0)
    allowed["approval_seconds"] = limits.approval_seconds
    own = agent.limits.model_dump(include={"seconds", "tokens", "cost_usd", "approval_seconds"})
    return own | {name: min(value, own[name] or value) for name, value in allowed.items()}


async def _close(driver: Driver, call: CallState, outcome: Outcome, result: Any) -> None:
    child = driver.journal.child(call).state
    calls = child.calls.values()
    writes = [c for c in calls if c.admitted and c.effect != "read"]
    last_tries = {c.tool: c for c in calls if c.effect not in (None, "read")}
    finished = Finished(
        call=call.id,
        tool=call.tool,
        outcome=outcome,
        result=result,
        effect=call.effect,
        took_effect=child.changed_something,
        # A child that answers politely may still have been refused the change it was asked for.
        blocks=outcome != "ok" or any(c.blocks for c in (*writes, *last_tries.values())),
    )
    await driver.journal.append(finished, when=lambda: call.open)


async def _changes(child: Journal) -> str:
    """What the child and the runs below it did, as far as the journal knows."""
    writes = (await child.snapshot()).writes()
    done = ", ".join(call.tool for call in writes if call.took_effect)
    unsure = ", ".join(call.tool for call in writes if call.in_doubt or call.partial)
    sentences = [f"These of its calls took effect: {done}."] if done else []
    sentences += [f"These may or may not have taken effect: {unsure}."] if unsure else []
    return " ".join(sentences) or "It changed nothing."
