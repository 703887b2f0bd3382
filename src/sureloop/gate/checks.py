"""The checks that every call passes, in the order of `CHECKS`.

The same list is run when a call is proposed, when a person edits it, and again before each attempt,
since anything may have changed while the call waited. A check records nothing. It refuses the call
by raising `Refused`, or notes what it found in the `Review`.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

from sureloop import clock
from sureloop.errors import Denied, describe, log
from sureloop.events import Admitted, Charge, Finished, Outcome
from sureloop.gate import duplicates
from sureloop.gate.duplicates import Duplicate
from sureloop.gate.gate import Gate
from sureloop.gate.versions import guards_of
from sureloop.journal.call import CHILDREN, TIMERS, CallState
from sureloop.journal.family import lineage
from sureloop.journal.index import IndexedCall
from sureloop.stores import OverLimit
from sureloop.text import clean, digest, shorten, text_of
from sureloop.tools import Tool
from sureloop.tools.built_in import wait
from sureloop.tools.controls import is_amount, is_quorum
from sureloop.tools.fingerprints import fingerprints
from sureloop.tools.parsing import Invalid, parse_arguments

MAX_SUMMARY_CHARS = 2000


class Refused(Exception):
    """A check stopped the call. The model is told `text`, and the developer `detail`."""

    def __init__(
        self, outcome: Outcome, text: str, detail: str | None = None, *, blocks: bool = True
    ) -> None:
        self.outcome, self.text, self.detail, self.blocks = outcome, text, detail, blocks


@dataclass(eq=False)
class Review:
    """One pass of a call through the checks, and what they have found so far."""

    gate: Gate
    call: CallState
    arguments: str
    admitted: Admitted | None  # What an earlier pass recorded. None if the values are new.
    edited: bool = False
    record: Any = None  # The values as JSON, which is what people see and the journal keeps.

    tool: Tool[..., Any] = field(init=False)
    given: dict[str, Any] = field(init=False)
    values: Any = None  # Only the tool itself gets these.
    fingerprints: tuple[str, ...] = ()
    exact: bool = False
    duplicate: Duplicate | None = None
    once: str | None = None
    charges: tuple[Charge, ...] = ()
    needs_approval: bool = False
    quorum: int = 1
    standing_by: str | None = None
    _untrusted: bool | None = None

    def __post_init__(self) -> None:
        self.key = self.call.admitted.key if self.call.admitted else os.urandom(16).hex()

    @property
    def write(self) -> bool:
        return self.tool.effect != "read" or self.call.effect not in (None, "read")

    def as_write(self) -> duplicates.Write:
        return duplicates.Write(self.call, self.fingerprints, self.exact, self.arguments)

    async def untrusted(self) -> bool:
        if self._untrusted is None:
            self._untrusted = await self.gate.untrusted(self.call.step)
        return self._untrusted

    async def ask(self, name: str, hook: Any, is_valid: Callable[[Any], bool], *more: Any) -> Any:
        """The answer of one of the tool's functions, or `hook` itself if it is a plain value.

        Each function gets values of its own, so none can change what is shown or what runs.
        """
        if not callable(hook):
            return hook
        context = self.gate.context(await self.untrusted(), self.key, self.call.attempts + 1)
        try:
            args = self.tool.as_args(self.tool.schema.restore(self.given, self.record))
        except Invalid as error:
            raise Refused("invalid", str(error)) from None
        answer, fault = await self.gate.call(hook, context, args, *more, timeout=self.tool.timeout)
        if isinstance(fault, Denied):
            raise Refused("denied", text_of(fault))
        if fault or not is_valid(answer):
            gave = describe(fault) if fault else f"an unusable {type(answer).__name__}"
            raise Refused("denied", "The call could not be checked.", f"{name} gave {gave}")
        return answer


# The checks.


async def listed(review: Review) -> None:
    call, toolbox = review.call, review.gate.toolbox
    if call.problem:
        raise Refused("invalid", call.problem)
    if call.tool not in toolbox.tools:
        name = shorten(call.tool, 80)
        raise Refused(
            "unknown_tool", f"There is no tool {name!r}. The tools are: {toolbox.names()}."
        )
    review.tool = toolbox.tools[call.tool]
    if review.admitted and bool(review.tool.child) != bool(call.child):
        raise Refused("invalid", "The tool has changed since this call was made.")


async def valid(review: Review) -> None:
    schema = review.tool.schema
    try:
        review.given = parse_arguments(review.arguments)
        if review.record is None:
            review.values, review.record = schema.validate(review.given)
        else:  # Exactly the recorded values run, or else nothing does.
            review.values = schema.restore(review.given, review.record)
    except Invalid as error:
        raise Refused("invalid", str(error)) from None


async def in_order(review: Review) -> None:
    if review.write and review.gate.state.blocked(review.call, group_of(review.tool)):
        raise Refused("skipped", "Not run, because an earlier call did not take effect.")


async def permitted(review: Review) -> None:
    if review.tool.permit and not await review.ask("permit", review.tool.permit, is_bool):
        raise Refused("denied", "This user may not make this call.")


async def not_repeated(review: Review) -> None:
    tool, admitted = review.tool, review.admitted
    if not review.write:
        return
    if admitted and admitted.fingerprints:
        review.fingerprints, review.exact = admitted.fingerprints, bool(admitted.exact)
    else:
        found, review.exact = fingerprints(tool.name, tool.schema, review.given, review.values)
        review.fingerprints = tuple(found)
    if tool.repeatable or (admitted and admitted.duplicate_of):  # The approver was told.
        return
    review.duplicate = await duplicates.in_family(review.gate, review.as_write())
    if (duplicate := review.duplicate) and duplicate.repeats:
        done = "already took effect" if duplicate.call.took_effect else "is waiting or under way"
        text, detail = f"Not run again: the same call {done}.", f"same as {duplicate.call.id}"
        raise Refused("repeated", text, detail, blocks=duplicate.blocks)


async def only_once(review: Review) -> None:
    if not review.tool.once:
        return
    state, store = review.gate.state, review.gate.journal.store
    key = _key_text(await review.ask("once", review.tool.once, is_key))
    review.once = digest(state.started.sandbox, "once", review.tool.name, key)
    first = await store.reserved(review.once, clock.now(), but=review.call.id)
    if first.total:
        when = f"{datetime.fromtimestamp(first.at or 0, UTC):%Y-%m-%d %H:%M} UTC"
        text = f"Not run: this may be done only once, and a call for it was made at {when}."
        raise Refused("repeated", text)


async def within_budgets(review: Review) -> None:
    state, store = review.gate.state, review.gate.journal.store
    for budget in review.tool.budgets:
        amount = Decimal(str(await review.ask("amount", budget.amount, is_amount)))
        per = budget.per and _key_text(await review.ask("per", budget.per, is_key))
        if amount < 0:
            raise Refused("denied", f"A negative amount cannot be taken from {budget.name!r}.")
        key = digest(state.started.sandbox, "budget", budget.name, per)
        spent = await store.reserved(key, clock.now(), but=review.call.id)
        # A sum of Decimals is rounded as the application has set, but the store adds exactly.
        if Fraction(spent.total) + Fraction(amount) > Fraction(str(budget.limit)):
            raise Refused(
                "denied", f"This call would go over the budget {budget.name!r}.", "over budget"
            )
        review.charges += (Charge(key, str(amount), str(budget.limit), budget.seconds),)


async def approved(review: Review) -> None:
    """Work out whether people must approve the call, and how many."""
    gate, tool, admitted = review.gate, review.tool, review.admitted
    rule = tool.approval_rule
    if admitted and not review.write and admitted.expires_at is None:
        review.standing_by = admitted.standing_by  # A read is judged once, when it is proposed.
        return
    # A child's own writes ask for themselves, so handing it the task need not.
    suspect = review.write and not tool.child and (await review.untrusted() or _restored(gate))
    asked_before = review.edited or (admitted and admitted.expires_at is not None)
    must_ask = bool(suspect or asked_before or review.duplicate)
    if not (must_ask or await review.ask("approval", rule.when, is_bool)):
        return
    if review.write and not (
        tool.repeatable or review.duplicate or (admitted and admitted.duplicate_of)
    ):
        review.duplicate = await duplicates.of_same_user(gate, review.as_write())
    review.quorum = await review.ask("quorum", rule.quorum, is_quorum)
    if rule.standing and review.quorum == 1 and not (must_ask or review.duplicate):
        review.standing_by = await _standing_approver(review)
    review.needs_approval = review.standing_by is None


CHECKS: tuple[Callable[[Review], Awaitable[None]], ...] = (
    listed,
    valid,
    in_order,
    permitted,
    not_repeated,
    only_once,
    within_budgets,
    approved,
)
# The other checks are about whether a call may start, and a call that is retried has started.
CHECKS_BEFORE_A_RETRY = listed, valid, permitted


async def run_checks(review: Review) -> Review:
    for check in CHECKS_BEFORE_A_RETRY if review.call.attempts else CHECKS:
        await check(review)
    return review


def review_of(gate: Gate, call: CallState) -> Review:
    admitted = call.admitted
    return Review(gate, call, call.arguments, admitted, record=admitted and admitted.args)


def _restored(gate: Gate) -> bool:
    return any(run.state.restored for run in lineage(gate.journal))


async def _standing_approver(review: Review) -> str | None:
    """Who approved this tool for the rest of the conversation, if they may approve this call."""
    gate, tool = review.gate, review.tool
    key = gate.journal.keys.standing(gate.state.started.agent, tool.name)
    tried: set[str] = set()
    for limit in (1, None):  # The latest usually covers the call, so the others are rarely read.
        rows = (await gate.journal.store.calls_with([key], limit)).get(key)
        if not rows or await review.untrusted():
            return None
        for decided in (each for data in rows for each in IndexedCall.decode(data).call.decisions):
            if decided.always and decided.by not in tried:
                tried.add(decided.by)
                with suppress(Refused):
                    if await review.ask("approver", tool.approver or True, is_bool, decided.by):
                        return decided.by
    return None


# Recording what the checks found.


async def admit(gate: Gate, call: CallState) -> None:
    """Take a proposed call through the checks, and record how far it got."""
    async with gate.lock:
        event = await verdict(gate, call)
        # Another process may take the same `once` key, and a sibling must be able to see a write.
        if isinstance(event, Admitted) and (
            event.once or (event.fingerprints and gate.journal.parent)
        ):
            try:
                await gate.journal.append(event)
            except OverLimit:  # It did. The call is still proposed, and the next pass refuses it.
                return
        else:
            await gate.journal.stage(event)


async def verdict(gate: Gate, call: CallState) -> Admitted | Finished:
    try:
        return await admission(await run_checks(review_of(gate, call)))
    except Refused as refused:
        tool = gate.toolbox.tools.get(call.tool)
        effect = tool.effect if tool else None
        return Finished(
            call=call.id,
            tool=call.tool,
            outcome=refused.outcome,
            result=refused.text,
            effect=effect,
            blocks=refused.blocks and effect != "read",
            group=group_of(tool) if tool else None,
            detail=refused.detail,
        )


async def admission(review: Review) -> Admitted:
    """The event that records a passed review, with all that an approver is to be shown."""
    tool = review.tool
    for_approvers = await _for_approvers(review) if review.needs_approval else {}
    return Admitted(
        call=review.call.id,
        tool=tool.name,
        args=review.record,
        effect=tool.effect,
        key=review.key,
        fingerprints=review.fingerprints or None,
        exact=review.exact if review.fingerprints else None,
        once=review.once,
        guarded=bool(tool.approver) or None,
        guards=guards_of(tool) or None,
        group=group_of(tool),
        repeatable=tool.repeatable or None,
        child=review.key[:16] if tool.child else None,
        standing_by=review.standing_by,
        **for_approvers,
    )


async def _for_approvers(review: Review) -> dict[str, Any]:
    gate, rule, before = review.gate, review.tool.approval_rule, review.admitted
    first: tuple[str | None, str | None, float | None] = None, None, None
    if before and before.duplicate_of:
        first = before.duplicate_of, before.duplicate_run, before.duplicate_at
    elif duplicate := review.duplicate:
        first = duplicate.call.id, duplicate.call.run_id, duplicate.call.at
    untrusted = await review.untrusted()
    return {
        "expires_at": clock.now() + gate.state.limits.approval_seconds,
        "item": before.item if before else None,
        "duplicate_of": first[0],
        "duplicate_run": first[1],
        "duplicate_at": first[2],
        "summary": await _summary(review),
        "quorum": review.quorum if review.quorum > 1 else None,
        "editable": tuple(rule.editable) or None,
        "standing": (rule.standing and not untrusted) or None,
        "untrusted": untrusted or None,
        "sources": await gate.find_sources(review.record) if gate.find_sources else None,
    }


async def _summary(review: Review) -> str | None:
    try:
        describer = review.tool.approval_rule.describe
        text = await review.ask("describe", describer, lambda x: isinstance(x, str))
    except Refused as refused:  # The person still sees the exact values.
        log.warning("tool=%s has no summary: %s", review.tool.name, refused.detail or "denied")
        return None
    return text and clean(shorten(text, MAX_SUMMARY_CHARS))


def group_of(tool: Tool[..., Any]) -> str | None:
    if tool.function is wait.function:
        return TIMERS
    return (CHILDREN if tool.child else tool.name) if tool.independent else None


def is_bool(value: object) -> bool:
    return isinstance(value, bool)


def is_key(value: object) -> bool:
    """A key is a plain value or a tuple of them. None is more likely a forgotten `return`."""
    if isinstance(value, tuple | list):
        return bool(value) and all(part is None or is_key(part) for part in value)
    # An object with no text of its own would give its address, and so a new key for each call.
    has_text = type(value).__str__ is not object.__str__ or isinstance(value, int | float)
    return has_text and value != "" and not isinstance(value, bool)


def _key_text(value: Any) -> Any:
    """Equal keys are spelled alike, whether they come as 7, 7.0, "7" or Decimal("7.00")."""
    if isinstance(value, tuple | list):
        return [_key_text(part) for part in value]
    if is_amount(value) and value == int(value):
        return str(int(value))
    text = str(value)
    return text.rstrip("0") if isinstance(value, Decimal) and "E" not in text else text
