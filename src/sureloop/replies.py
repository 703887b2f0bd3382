"""Asking the model for its next reply, and judging an answer."""

import math
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sureloop.driver import Driver
from sureloop.errors import ModelError, UsageError, describe
from sureloop.events import Answered, Configured, Corrected, Replied
from sureloop.limits import MAX_CALLS_PER_REPLY, MAX_SHOWN_CHARS, MAX_TEXT_CHARS
from sureloop.messages import Reply, ToolCall, Usage
from sureloop.models.base import Request
from sureloop.models.hosted import Hosted
from sureloop.state import State
from sureloop.text import as_text, clean, dumps, loads, shorten
from sureloop.tools.parsing import Invalid, parse_answer
from sureloop.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from sureloop.agent import Agent

_ID_LETTERS = b"abcdefghijkmnpqrstuvwxyz23456789" * 8  # A letter for each value of a byte.


async def ask_model(driver: Driver) -> None:
    agent, state = driver.agent, driver.state
    if not await _configure(driver):
        return
    request = Request(
        instructions=state.instructions or "",
        messages=driver.history.messages(),
        tools=driver.toolbox.specs,
        output_schema=agent.answer_schema.json_schema if agent.answer_schema else None,
        text=state.started.text,
        calls=state.frozen_calls(),
        deadline=driver.deadline,
        stream=driver.relay,
        metered=bool(state.limits.tokens or state.limits.cost_usd),
    )
    if driver.relay:
        driver.relay.written = False
    began = time.monotonic()
    if isinstance(agent.model, Hosted) and agent.model.is_plain:
        reply, error = await driver.attend_own(agent.model.reply, request)
    else:
        reply, error = await driver.attend(agent.model.reply, request)
    if error or not (reply := _recordable(reply)):
        await _model_failed(driver, error)
        return
    if driver.relay and not driver.relay.written:  # From a model that does not stream.
        driver.relay.write(reply.text)
    driver.stage(Replied(reply=reply, seconds=round(time.monotonic() - began, 4)))
    if reply.refusal:
        await driver.fail("refusal", f"The model refused. {shorten(reply.text, 500)}".strip())


def configuration(
    agent: "Agent[Any]", toolbox: Toolbox, text: str, state: State, elapsed: float | None = None
) -> Configured | None:
    """What the model is about to be told, as far as that has changed."""
    now = agent.full_instructions(text), toolbox.record, agent.labels
    told = state.instructions, state.tools, state.labels
    if now == told:
        return None
    changes: list[Any] = [None if new == old else new for new, old in zip(now, told, strict=True)]
    return Configured(instructions=changes[0], tools=changes[1], labels=changes[2], elapsed=elapsed)


async def _configure(driver: Driver) -> bool:
    agent, state = driver.agent, driver.state
    text: Any = agent.instructions
    if callable(text):
        text, error = await driver.attend(text, agent.context(state))
        if not isinstance(text, str):
            fault = describe(error) if error else f"{type(text).__name__} in place of text"
            await driver.fail("model_error", f"The instructions function gave {fault}.")
            return False
    change = configuration(agent, driver.toolbox, text, state)
    return not change or await driver.record(change)


async def _model_failed(driver: Driver, error: BaseException | None) -> None:
    if driver.relay:
        driver.relay.discard()
    if isinstance(error, UsageError):
        raise error
    if not isinstance(error, ModelError):
        fault = f"raised {describe(error)}" if error else "returned no well-formed Reply"
        await driver.fail("model_error", f"The model {fault}.")
    elif error.reason == "context_overflow" and (cut := driver.history.shorter()):
        await driver.record(cut)
    else:
        await driver.fail(error.reason, clean(str(error)))


def _recordable(reply: Any) -> Reply | None:
    """The reply as it will read back from the store, if it is well formed."""
    try:
        return _bounded(reply)
    except (AttributeError, TypeError, ValueError, ArithmeticError, RecursionError):
        return None


def _bounded(reply: Reply) -> Reply | None:
    """With the runtime's own call ids, plain values, and within the limits of size."""
    given = reply.usage
    usage = Usage(
        int(given.input_tokens),
        int(given.output_tokens),
        None if given.cost_usd is None else float(given.cost_usd),
        int(given.cache_read_tokens),
        int(given.cache_write_tokens),
    )
    if usage.tokens < 0 or not math.isfinite(usage.cost_usd or 0):
        return None
    if len(reply.calls) > MAX_CALLS_PER_REPLY or len(reply.text) > MAX_TEXT_CHARS:
        too_much = f"Send at most {MAX_CALLS_PER_REPLY} calls and {MAX_TEXT_CHARS:,} characters."
        reply = Reply(model=reply.model, problem=too_much)
    calls = tuple(
        ToolCall(
            clean(call.tool[:200]),
            clean(call.arguments[: MAX_TEXT_CHARS + 1]),  # Still too long, if it was.
            clean(call.provider_id),
            os.urandom(9).translate(_ID_LETTERS).decode(),
        )
        for call in (() if reply.refusal else reply.calls)
    )
    native = None if reply.native is None else loads(dumps(reply.native))
    problem = reply.problem and clean(reply.problem)
    about = usage, clean(reply.model), native, problem, bool(reply.refusal)
    return Reply(clean(reply.text), calls, *about)


async def judge_answer(driver: Driver, reply: Reply) -> None:
    """Accept the answer, or send it back with what is wrong."""
    try:
        await driver.record(Answered(output=await _accepted(driver, reply)))
    except Invalid as problem:
        if driver.relay:
            driver.relay.discard()
        await driver.record(Corrected(text=clean(shorten(str(problem), MAX_SHOWN_CHARS))))
    except ModelError as error:
        await driver.fail(error.reason, str(error))


async def _accepted(driver: Driver, reply: Reply) -> Any:
    agent = driver.agent
    if reply.problem or not reply.text.strip():
        raise Invalid(reply.problem or "Your reply was empty. Call a tool, or give the answer.")
    output = record = reply.text
    if agent.answer_schema:
        try:
            output, record = agent.answer_schema.validate(parse_answer(reply.text))
        except Invalid as error:
            raise Invalid(f"Your answer does not fit the schema: {error}") from None
    if not agent.checks:
        return record
    earlier = [run.started.text for run in driver.earlier]
    calls = [call for run in driver.earlier for call in run.calls.values() if call.attempts]
    earlier += [as_text(call.result) for call in calls if call.result is not None]
    run = replace(await driver.journal.snapshot(), earlier=tuple(earlier))
    for check in agent.checks:
        problem, fault = await driver.attend(check, run, output)
        if fault or not isinstance(problem, str | None):
            gave = describe(fault) if fault else f"{type(problem).__name__}, not text or None"
            raise ModelError(f"An answer check gave {gave}.")
        if problem:
            raise Invalid(problem)
    return record
