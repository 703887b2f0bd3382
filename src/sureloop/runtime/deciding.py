"""Finding the call that a decision or a callback names, in a run or in the runs below it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sureloop.errors import DecisionError, Unavailable, UnknownRef, UnknownRun, log
from sureloop.gate import checks, decisions
from sureloop.gate.decisions import Checked, Choice
from sureloop.gate.gate import Gate
from sureloop.journal import family
from sureloop.journal.call import CallState
from sureloop.journal.index import IndexedCall, ref_key
from sureloop.journal.journal import Journal, Unreadable
from sureloop.runtime import cache
from sureloop.runtime.parts import Parts
from sureloop.runtime.runs import load_own, own_run
from sureloop.tools.toolbox import Toolbox


async def decide(
    agent: Parts[Any], journal: Journal, items: Sequence[str], choice: Choice, sync: bool = True
) -> bool:
    """Record one choice on these items. False if it only repeats what is recorded."""
    gates: dict[Journal, Gate] = {}
    checked: dict[Journal, list[Checked]] = {}
    for item in dict.fromkeys(items):
        owner_agent, owner = await _locate(agent, journal, item)
        if owner not in gates:
            await family.follow_parents(owner)
        call = owner.state.items[item]
        # People can decide while a tool server is away, unless the decision needs its tool.
        plain = call.waiting and not (choice.edit or choice.always or _is_guarded(call))
        if owner not in gates or (gates[owner].toolbox.toolsets and not plain):
            try:
                list_tools = not plain or choice.decision == "approved"  # It may have changed.
                gates[owner] = await _gate(owner_agent, owner, list_tools)
            except DecisionError:
                if not plain:
                    raise
                gates[owner] = await _gate(owner_agent, owner, list_tools=False)
        checked.setdefault(owner, []).append(
            await decisions.check_choice(gates[owner], item, choice)
        )
    for owner, choices in checked.items():
        if choice.always:
            choices += await _covered_by_standing(gates[owner], choices)
        # Each run has a commit of its own, so refuse before the first of them.
        if len(checked) > 1:
            for each in choices:
                decisions.events_of(each)
    fresh = [await decisions.record_choices(gates[run], checked[run], sync) for run in checked]
    return any(fresh)


async def refusal(agent: Parts[Any], run_id: str, item: str, by: str) -> str | None:
    """Why this person may not decide on a pending item, or None if they may."""
    journal, why = await load_own(agent, run_id), None
    try:
        owner_agent, owner = await _locate(agent, journal, item)
        call = owner.state.items[item]
        review = checks.review_of(await _gate(owner_agent, owner, _is_guarded(call)), call)
        await decisions.check_approver(review, by)
    except DecisionError as error:
        why = str(error)
    cache.keep(journal)
    return why


async def _covered_by_standing(gate: Gate, chosen: list[Checked]) -> list[Checked]:
    """The other waiting calls of the tool, which a standing approval covers too."""
    choice, covered = replace(chosen[0].choice, edit=None, always=False), []
    named, tools = {each.item for each in chosen}, {each.call.tool for each in chosen}
    for item in gate.state.pending:
        plain = item.standing and item.quorum == 1 and not (item.duplicate_of or item.expired)
        own = item.id in gate.state.items  # And not a child's.
        if plain and own and item.tool in tools and item.id not in named:
            with suppress(DecisionError):  # That one stays for somebody who may approve it.
                covered.append(await decisions.check_choice(gate, item.id, choice))
    return covered


async def _locate(
    agent: Parts[Any], journal: Journal, item: str
) -> tuple[Parts[Any] | None, Journal]:
    if item in journal.state.items:
        return agent, journal
    # A waiting item names its child, so the other children need not be read.
    member = journal
    while call := next((c for c in member.state.delegations if item in c.items), None):
        await (member := member.child(call)).refresh()
        if item in member.state.items:
            return _agent_of(agent, journal, member), member
    for member in reversed(await journal.tree()):
        if item in member.state.items:
            return _agent_of(agent, journal, member), member
    waiting = ", ".join(each.id for each in journal.state.pending[:20]) or "none"
    raise DecisionError(
        f"Run {journal.run_id} has no call {item!r:.80}. The waiting calls are: {waiting}."
    )


def _agent_of(agent: Parts[Any], top: Journal, member: Journal) -> Parts[Any] | None:
    """The agent of a run at or below `top`, if this process has it."""
    if member is top:
        return agent
    assert member.parent is not None
    above = _agent_of(agent, top, member.parent)
    found = above and above.child_for(family.parent_call(member))
    member.observers = found.observers if found else member.parent.observers
    return found


def _is_guarded(call: CallState) -> bool:
    return bool(call.admitted and call.admitted.guarded)


async def _gate(agent: Parts[Any] | None, journal: Journal, list_tools: bool = True) -> Gate:
    if agent is None:
        return Gate(journal, Toolbox(()), None)
    if not list_tools:
        return Gate(journal, agent.toolbox, agent.deps)
    try:
        return await agent.gate_for(journal)
    except Unavailable as error:
        raise DecisionError(
            f"Could not check the call, since its tool server is away: {error}"
        ) from None


async def complete(agent: Parts[Any], ref: str, result: Any, error: str | None) -> list[Journal]:
    """Record the result of each open call with this reference, and return this agent's runs."""
    found = await agent.store.calls_with([ref_key(agent.sandbox, ref)])
    calls = [IndexedCall.decode(data).call for rows in found.values() for data in rows]
    # A service may use a reference again. It then means the calls that still wait, or the latest.
    calls.sort(key=lambda call: (call.outcome in (None, "unknown"), call.at), reverse=True)
    runs: list[Journal] = []
    damage = None
    for call in calls:
        if runs and call.outcome not in (None, "unknown"):
            break
        try:
            owner = await cache.take(agent.store, call.run_id, agent.observers)
            if top := own_run(agent, owner):
                gate = await _gate(_agent_of(agent, top, owner), owner)
                await decisions.complete(gate, owner.state.calls[call.id], result, error)
                runs.append(top)
        except UnknownRun:  # It has just been deleted.
            continue
        except Unreadable as unreadable:  # It may be another agent's, and must not stop the rest.
            log.warning("%s", damage := unreadable)
    if not runs:
        raise damage or UnknownRef(
            f"No call of {agent.name} has the reference {ref!r:.200}. If its tool has not returned "
            "yet, try again in a moment."
        )
    return runs
