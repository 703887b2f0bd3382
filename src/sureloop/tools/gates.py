"""The gates that every call passes, in order: allow-list, validate, permit, approve."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sureloop import clock
from sureloop.calls import CallState
from sureloop.driver import Driver
from sureloop.errors import Denied, describe
from sureloop.events import Admitted, Finished, Outcome
from sureloop.text import shorten, text_of
from sureloop.tools.declare import Tool
from sureloop.tools.duplicates import Twin, find_twin
from sureloop.tools.fingerprints import fingerprints
from sureloop.tools.parsing import Invalid, parse_arguments

EXPIRED = "The approval expired before the call could run."


class Refused(Exception):
    """A gate stopped the call."""

    def __init__(
        self, outcome: Outcome, text: str, detail: str | None = None, *, blocks: bool = True
    ) -> None:
        self.outcome, self.text, self.detail, self.blocks = outcome, text, detail, blocks


async def admit(driver: Driver, call: CallState) -> None:
    """Take a proposed call through the gates, and record how far it got."""
    event: Admitted | Finished
    try:
        event = await _admission(driver, call)
    except Refused as refused:
        tool = driver.toolbox.tools.get(call.tool)
        effect = tool.effect if tool else None
        event = Finished(
            call=call.id,
            tool=call.tool,
            outcome=refused.outcome,
            result=refused.text,
            effect=effect,
            blocks=refused.blocks and effect != "read",
            detail=refused.detail,
        )
    driver.stage(event)


async def _admission(driver: Driver, call: CallState) -> Admitted:
    if problem := driver.state.turns[-1].reply.problem:
        raise Refused("invalid", problem)
    tool = _listed(driver, call)
    try:
        given = parse_arguments(call.proposal.arguments)
        values, record = tool.schema.validate(given)
    except Invalid as error:
        raise Refused("invalid", str(error)) from None
    args, key = tool.as_args(values), os.urandom(16).hex()
    marks = twin = None
    if tool.effect != "read":
        _check_order(driver, call)
    await _check_permit(driver, tool, call, args, key)
    if tool.effect != "read":
        marks, _ = fingerprints(tool.name, tool.schema, given, values)
        twin = await _check_twin(driver, tool, call, marks)
    ask = twin or await _needs_approval(driver, tool, call, args, key)
    if not (ask or tool.permit or tool.approval):  # No gate has had the chance to change them.
        driver.fresh_args[call.id] = args
    return Admitted(
        call=call.id,
        tool=tool.name,
        args=record,
        effect=tool.effect,
        key=key,
        marks=marks,
        expires_at=_expiry(driver) if ask else None,
        duplicate_of=twin.call.id if twin else None,
        guarded=True if tool.approver else None,
        child=key[:16] if tool.child else None,
    )


async def clear(driver: Driver, call: CallState) -> tuple[Tool[..., Any], Any] | None:
    """Check an admitted call again just before an attempt, since anything may have changed.

    Returns its tool and arguments, or None if it must now wait for an approval after all.
    """
    admitted = call.admitted
    assert admitted is not None
    tool = _listed(driver, call)
    first_write = {tool.effect, call.effect} != {"read"} and not call.attempts
    if first_write:
        _check_order(driver, call)
    try:
        args = driver.fresh_args.pop(call.id, None) or recorded_args(tool, call)
    except Invalid as error:
        raise Refused("invalid", str(error)) from None
    if bool(tool.child) != bool(call.child):
        raise Refused("invalid", "The tool has changed since this call was made.")
    await _check_permit(driver, tool, call, args, admitted.key)
    if first_write:
        twin = await _check_twin(driver, tool, call, admitted.marks or [])
        asked = admitted.expires_at is not None
        if asked and twin and not admitted.duplicate_of:  # The approver did not know of it.
            raise _repeated(twin)
        if not asked and (twin or await _needs_approval(driver, tool, call, args, admitted.key)):
            duplicate_of = twin.call.id if twin else None
            await driver.record(
                replace(admitted, expires_at=_expiry(driver), duplicate_of=duplicate_of)
            )
            return None
    if call.expired(clock.now()):
        raise Refused("expired", EXPIRED)
    return tool, args


def recorded_args(tool: Tool[..., Any], call: CallState) -> Any:
    """Exactly the values that were admitted, and that a person saw."""
    assert call.admitted is not None
    given = parse_arguments(call.proposal.arguments)
    return tool.as_args(tool.schema.restore(given, call.admitted.args))


def _listed(driver: Driver, call: CallState) -> Tool[..., Any]:
    if tool := driver.toolbox.tools.get(call.tool):
        return tool
    name, names = shorten(call.tool, 80), driver.toolbox.names()
    raise Refused("unknown_tool", f"There is no tool {name!r}. The tools are: {names}.")


def _check_order(driver: Driver, call: CallState) -> None:
    if driver.state.blocked(call):
        raise Refused("skipped", "Not run, because an earlier call did not take effect.")


async def _check_permit(
    driver: Driver, tool: Tool[..., Any], call: CallState, args: Any, key: str
) -> None:
    if tool.permit and not await _ask(driver, tool, tool.permit, call, args, key):
        raise Refused("denied", "This user may not make this call.")


async def _check_twin(
    driver: Driver, tool: Tool[..., Any], call: CallState, marks: list[str]
) -> Twin | None:
    twin = None if tool.repeatable else find_twin(driver.state, await driver.kin(), call, marks)
    if twin and twin.repeats:
        given = parse_arguments(call.proposal.arguments)
        if not fingerprints(tool.name, tool.schema, given, tool.schema.values(given))[1]:
            return replace(twin, repeats=False)  # It only may be the same, so a person decides.
        raise _repeated(twin)
    return twin


def _repeated(twin: Twin) -> Refused:
    done = "already took effect" if twin.call.landed else "is already waiting or under way"
    text = f"Not run again: the same call {done}."
    return Refused("repeated", text, f"same as {twin.call.id}", blocks=twin.blocks)


async def _needs_approval(
    driver: Driver, tool: Tool[..., Any], call: CallState, args: Any, key: str
) -> bool:
    if callable(tool.approval):
        return await _ask(driver, tool, tool.approval, call, args, key)
    return tool.effect != "read" if tool.approval is None else tool.approval


async def _ask(
    driver: Driver,
    tool: Tool[..., Any],
    gate: Callable[..., Any],
    call: CallState,
    args: Any,
    key: str,
) -> bool:
    context = driver.agent.context(driver.state, key, call.attempts + 1)
    verdict, error = await driver.attend(gate, context, args, timeout=tool.timeout)
    if isinstance(verdict, bool):
        return verdict
    if isinstance(error, Denied):
        raise Refused("denied", text_of(error))
    fault = describe(error) if error else f"{type(verdict).__name__} in place of a bool"
    raise Refused("denied", "The call could not be checked.", f"a gate gave {fault}")


def _expiry(driver: Driver) -> float:
    return clock.now() + driver.state.limits.approval_seconds
