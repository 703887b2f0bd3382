"""Recording what a person decided or a service reported, from any process and at any moment.

Nothing here executes a call. A decision is one more event, and whoever drives the run next acts
on it.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sureloop import clock
from sureloop.arguments import plain_json
from sureloop.errors import DecisionError, InvalidResult, RunBusy
from sureloop.events import Admitted, Decided, Decision, Event, Proposed, Wait
from sureloop.gate import checks, versions
from sureloop.gate.checks import Refused, Review
from sureloop.gate.execute import Execution
from sureloop.gate.gate import Gate
from sureloop.journal import family
from sureloop.journal.call import UNSTARTED, CallState, has_approved, person
from sureloop.messages import new_call_id
from sureloop.stores import OverLimit
from sureloop.text import MASK, as_text, dumps
from sureloop.tools.parsing import Invalid, parse_arguments
from sureloop.tools.records import pin

_ENDS: dict[Decision, tuple[Wait, ...]] = {
    "approved": ("approval",),
    "rejected": ("approval",),
    "happened": ("unknown_outcome",),
    "did_not_happen": ("unknown_outcome",),
    "answered": ("handoff", "timer"),
}
_WAITS_FOR: dict[Wait, str] = {
    "approval": "approval. Use approve or reject",
    "unknown_outcome": "somebody to say whether it happened. Use settle",
    "handoff": "an answer. Use answer",
    "timer": "a time. Use answer",
    "external": "its result. Use complete",
}


@dataclass(frozen=True)
class Choice:
    """What one person wants to record."""

    decision: Decision
    by: str
    value: Any = None  # The reason, the settled result or the answer.
    edit: dict[str, Any] | None = None
    always: bool = False


@dataclass(frozen=True)
class Checked:
    """A choice on one item, which the person has been found to be entitled to."""

    call: CallState
    item: str
    choice: Choice
    edit: Admitted | None = None  # The admission of the new values, if they passed the checks,
    arguments: str = ""  # their JSON,
    seen: bool = True  # and whether they are just what the person gave.
    lacks_code: bool = False


async def check_choice(gate: Gate, item: str, choice: Choice) -> Checked:
    """Run the application's functions that bear on a decision. This records nothing."""
    call = gate.state.items[item]
    lacking = versions.missing_code(gate, call) if call.open or call.waiting else None
    if choice.decision == "rejected" and lacking and call.tool not in gate.toolbox.tools:
        return Checked(call, item, choice, lacks_code=True)  # Or nobody could ever close it.
    if choice.decision == "approved" and lacking and call.stage == "approval":
        raise DecisionError(
            f"Could not check {call.tool}, because this process lacks {lacking}. Decide through "
            "a process that has it. If it is gone for good, reject the call."
        )
    checked = Checked(call, item, choice, lacks_code=bool(lacking))
    review = checks.review_of(gate, call)
    if choice.decision == "approved" and call.stage == "approval" and item == call.item:
        assert call.admitted is not None
        if choice.always and not gate.toolbox.tools[call.tool].approval_rule.standing:
            raise DecisionError(f"{call.tool} allows no standing approval. Approve each call.")
        if _changes(call.admitted.args, choice.edit):
            review = await _review_edit(gate, call, choice.edit or {})
            edit = await checks.admission(review)
            checked = _with_edit(checked, review, edit)
    await check_approver(review, choice.by)
    if call.stage == "unknown_outcome" and choice.decision in ("happened", "did_not_happen"):
        await _refuse_while_running(gate, call)
    return checked


async def record_choices(gate: Gate, choices: Sequence[Checked], sync: bool = True) -> bool:
    """Record choices on calls of one run in one commit. False if they only repeat earlier ones."""
    journal = gate.journal
    try:
        return await journal.update(lambda: [e for c in choices for e in events_of(c)], sync=sync)
    except OverLimit:
        raise DecisionError("The edit was refused: another call has that once key.") from None
    finally:  # Also after a refusal, which may mean that the parent is out of date.
        await family.tell_parents(journal, sync)


def events_of(checked: Checked) -> list[Event]:
    """The events that record a choice, given how its call stands at this moment."""
    call, choice = checked.call, checked.choice
    decision = choice.decision
    if call.stage == "disputed" and decision in ("approved", "happened"):
        decision = "happened"  # Either one says that the person has seen it.
    elif not _is_undecided(checked):
        return []
    about: dict[str, Any] = {"call": call.id, "tool": call.tool}
    always = choice.always or None
    decided = Decided(decision=decision, by=choice.by, value=choice.value, always=always, **about)
    if not checked.edit:
        return [decided]
    # Whoever approves after an edit must name a new id, and so must have seen the new values.
    settled = checked.seen and not checked.edit.quorum
    admitted = replace(checked.edit, item=call.item if settled else new_call_id())
    edit = Proposed(arguments=checked.arguments, by=choice.by, **about)
    return [edit, admitted, decided] if checked.seen else [edit, admitted]


def _is_undecided(checked: Checked) -> bool:
    """True if the choice can be recorded, False if it repeats one, and else a `DecisionError`."""
    call, choice = checked.call, checked.choice
    waits = _ENDS[choice.decision]
    same_values = not (call.admitted and _changes(call.admitted.args, choice.edit))
    if checked.item != call.item and "approval" in waits:
        if (
            choice.edit
            and call.edit
            and call.edit.by == choice.by
            and _was_edited_to(call, choice.edit)
        ):
            return False
        raise DecisionError(
            f"{call.tool} has changed since it was shown under that id. "
            f"Look at it again, and decide on {call.item}."
        )
    changed_nothing = call.stage in UNSTARTED or (call.stage == "started" and not call.in_doubt)
    if checked.lacks_code and choice.decision == "rejected" and changed_nothing:
        return True
    if call.stage in waits:
        if call.stage == "approval" and call.expired(clock.now()):
            raise DecisionError(
                f"The approval of {call.tool} has expired. Resume the run to let the model go on."
            )
        return not (choice.decision == "approved" and has_approved(choice.by, call) and same_values)
    earlier = [old for old in call.decisions if _ENDS[old.decision] == waits]
    if earlier and (call.stage != "disputed" or "approval" in waits):
        last = earlier[-1]
        people = call.approved_by if last.decision == "approved" else (last.by,)
        same = (last.decision, last.value) == (choice.decision, choice.value) and same_values
        if same and person(choice.by) in map(person, people):
            return False
        decided = last.decision.replace("_", " ")
        raise DecisionError(
            f"{call.tool} is already decided: {decided}, by {' and '.join(people)}."
        )
    if call.stage == "disputed":
        raise DecisionError(f"{call.tool} is known to have taken effect. Settle it as such.")
    if call.waiting:
        raise DecisionError(f"{call.tool} waits for {_WAITS_FOR[call.waiting]}.")
    standing = f"its outcome is {call.outcome}" if call.outcome else "it is under way"
    raise DecisionError(f"{call.tool} is not waiting for a decision: {standing}.")


async def check_approver(review: Review, by: str) -> None:
    call = review.call
    tool = review.gate.toolbox.tools.get(call.tool)
    unchecked = f"Could not check who may decide on {call.tool}"
    if not (tool and tool.approver):
        if call.admitted and call.admitted.guarded:
            raise DecisionError(
                f"{unchecked}, because this process lacks its approver. "
                "Decide through a process that has it."
            )
        return
    if not call.admitted:
        return
    review.tool, review.given = tool, parse_arguments(review.arguments)
    try:
        allowed = await review.ask("approver", tool.approver, checks.is_bool, by)
    except Refused as refused:
        if refused.outcome == "denied" and not refused.detail:
            raise DecisionError(f"{by} may not decide on {call.tool}: {refused.text}") from None
        raise DecisionError(
            f"{unchecked}: {refused.detail or refused.text}. Fix its approver."
        ) from None
    if not allowed:
        raise DecisionError(f"{by} may not decide on {call.tool}. Ask somebody who may.")


async def _refuse_while_running(gate: Gate, call: CallState) -> None:
    """A write that is still running may yet take effect, so nobody can say whether it has."""
    lease_left = None
    while (left := call.running_until - clock.now()) > 0:
        try:
            return await (await gate.journal.store.claim(gate.journal.claim_key)).release()
        except RunBusy as busy:
            # A dead process's lease only runs down, so one that grows shows a live process.
            if busy.retry_after is None or (lease_left and busy.retry_after > lease_left):
                raise DecisionError(
                    f"{call.tool} is still finishing, and cannot be settled until it has ended or "
                    f"timed out. Look again in at most {left:.0f} s."
                ) from None
            lease_left = busy.retry_after
        await asyncio.sleep(0.1)
    return None


# Edits.


def _changes(args: dict[str, Any], edit: dict[str, Any] | None) -> dict[str, Any]:
    edit = edit or {}
    return {k: v for k, v in edit.items() if k not in args or not _same_value(v, args[k])}


def _same_value(given: Any, recorded: Any) -> bool:
    """A decimal number is recorded as text."""
    if isinstance(recorded, str) and isinstance(given, int | float):
        return dumps(given).decode() == recorded
    return bool(given == recorded) and isinstance(given, bool) == isinstance(recorded, bool)


def _was_edited_to(call: CallState, edit: dict[str, Any]) -> bool:
    assert call.admitted is not None
    return not _changes(call.admitted.args, _changes(parse_arguments(call.arguments), edit))


async def _review_edit(gate: Gate, call: CallState, edit: dict[str, Any]) -> Review:
    admitted, tool = call.admitted, gate.toolbox.tools[call.tool]
    assert admitted is not None
    edit = _changes(admitted.args, edit)
    editable = [name for name in admitted.editable or () if name in tool.approval_rule.editable]
    if fixed := edit.keys() - editable:
        choice = f"Only these can: {', '.join(editable)}." if editable else "No field can."
        raise DecisionError(f"{min(fixed)!r:.80} of {call.tool} cannot be edited. {choice}")
    for name, value in edit.items():  # A copy of what is shown would replace a secret by its mask.
        if MASK in as_text(value) and MASK in as_text(admitted.args.get(name)):
            raise DecisionError(f"The edit of {name} holds a masked secret. Give its real value.")
    given = parse_arguments(call.arguments)
    try:
        # Defaults that are made afresh, such as an id, stay as the person saw them.
        kept = pin(given, tool.schema.validate(given)[1], admitted.args)
        _, record = tool.schema.validate(kept | edit)
        review = Review(gate, call, dumps(given | edit).decode(), None, edited=True, record=record)
        return await checks.run_checks(review)
    except Invalid as error:
        raise DecisionError(f"The edit was refused: {error}") from None
    except Refused as refused:
        raise DecisionError(f"The edit was refused. {refused.text}") from None


def _with_edit(checked: Checked, review: Review, edit: Admitted) -> Checked:
    before = checked.call.admitted
    assert before is not None
    given = _changes(before.args, checked.choice.edit)
    # If a validator changed a value, or the call has become a duplicate, the person looks again.
    seen = not _changes(edit.args, before.args | given) and (
        not edit.duplicate_of or edit.duplicate_of == before.duplicate_of
    )
    sources = (before.sources or {}) | dict.fromkeys(given, "edit")
    edit = replace(edit, sources=sources, expires_at=before.expires_at)
    return replace(checked, edit=edit, arguments=review.arguments, seen=seen)


# Results that arrive by callback.


async def complete(gate: Gate, call: CallState, result: Any, error: str | None) -> bool:
    """Record a deferred call's result. False if that repeats it, or is too late to matter."""
    execution = Execution(gate, call)
    if error is not None:
        finished = execution.finished("error", error, None, blocks=execution.write)
    elif result is None:  # "It is done" is news enough, whatever the tool's return type.
        finished = execution.finished("ok", None, None, took_effect=execution.write or None)
    elif execution.tool and execution.tool.returns is type(None):  # It never returns one itself.
        result = plain_json("result", result)
        finished = execution.finished("ok", result, None, took_effect=execution.write or None)
    else:
        versions.require_code(gate, call)
        finished = execution.checked(result)
        if finished.outcome != "ok":  # Unlike a tool that has returned, the caller can try again.
            raise InvalidResult(
                f"The result does not fit the return type of {call.tool} ({finished.detail}), so "
                "nothing was recorded. Give a result of that type, or none."
            )
    finished = replace(finished, via="complete")

    def news() -> list[Event]:
        if call.via == "complete":
            if (call.outcome, call.result) == (finished.outcome, finished.result):
                return []
            raise DecisionError(f"{call.tool} was already completed otherwise: {call.outcome}.")
        if error is not None and call.took_effect:
            raise DecisionError(f"{call.tool} is already recorded as having taken effect.")
        return [finished]

    fresh = await gate.journal.update(news, files=execution.files)
    await family.tell_parents(gate.journal)
    return fresh
