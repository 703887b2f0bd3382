"""Asking the model for its next reply, and judging an answer."""

import math
import time
import weakref
from dataclasses import replace
from typing import Any

from sureloop.errors import ModelError, Unavailable, UsageError, describe
from sureloop.events import Answered, Configured, Corrected, Halted, Replied, Retried
from sureloop.journal.state import State
from sureloop.limits import MAX_CALLS_PER_REPLY, MAX_SHOWN_CHARS, MAX_TEXT_CHARS
from sureloop.messages import Reply, ToolCall, Usage, new_call_id
from sureloop.models import Request
from sureloop.models.repairs import repair
from sureloop.runtime import summaries
from sureloop.runtime.driver import Driver
from sureloop.runtime.history import messages_of
from sureloop.runtime.pace import wait_for_turn
from sureloop.runtime.parts import Parts
from sureloop.text import clean, dumps, loads, shorten, text_of
from sureloop.tools.parsing import Invalid, parse_answer
from sureloop.tools.toolbox import Toolbox

_NOT_RUN = (
    "unknown_tool",
    "invalid",
    "rejected",
    "expired",
    "repeated",
    "skipped",
    "cancelled",
    None,
)


async def ask_model(driver: Driver) -> None:
    try:
        if change := await configuration_now(driver):
            await driver.journal.stage(change)
        if driver.journal.staged:  # It should be safe before the long wait begins.
            await driver.journal.append()
        await wait_for_turn()
        await _take_step(driver)
    except ModelError as error:
        if driver.relay:
            driver.relay.discard()
        await driver.fail(error.reason, clean(str(error)))


async def _take_step(driver: Driver) -> None:
    agent, state, relay = driver.agent, driver.state, driver.relay

    # A model may keep its requests, and that should not keep the whole run in memory.
    journal = weakref.proxy(driver.journal)

    async def note_retry(cause: str, delay: float) -> None:
        await journal.append(Retried(cause=clean(shorten(cause, 500)), delay=delay))

    exchanges = await driver.history.sent()
    steers = len(state.unread)
    request = Request(
        instructions=state.instructions or "",
        messages=messages_of(exchanges),
        tools=driver.gate.toolbox.specs,
        output_schema=agent.answer_schema.json_schema if agent.answer_schema else None,
        text=state.started.text,
        calls=state.call_views(),
        deadline=driver.gate.deadline,
        stream=relay,
        metered=bool(state.limits.tokens or state.limits.cost_usd),
        on_retry=note_retry,
    )
    tokens = summaries.estimate(driver, exchanges)
    window = summaries.window_of(driver, tokens)
    if (
        window
        and tokens > window * summaries.FULL
        and await _make_room(driver, request, window, tokens > window)
    ):
        return
    if relay:
        relay.written = False
    began = time.monotonic()
    try:
        reply = await _ask(driver, request)
    except ModelError as error:
        if error.reason == "context_overflow" and await _make_room(driver, request, window, True):
            return
        raise
    if relay and not relay.written:  # From a model that does not stream.
        relay.write(reply.text)
    seconds = round(time.monotonic() - began, 4)
    await driver.journal.stage(Replied(reply=reply, seconds=seconds, steers=steers or None))
    if reply.refusal:
        await driver.fail("refusal", f"The model refused. {shorten(reply.text, 500)}".strip())


async def _make_room(driver: Driver, request: Request, window: int | None, must: bool) -> bool:
    """Record a summary if that helps, or else if the request `must` shrink, a cut."""
    try:
        summary = window and await summaries.summarize(
            driver, request, window, lambda r: _ask(driver, r)
        )
    except ModelError as error:
        if error.reason != "context_overflow":
            raise
        summary = None
    event = summary or (await driver.history.shorter() if must else None)
    if event:
        await driver.journal.append(event)
    return bool(event)


async def _ask(driver: Driver, request: Request) -> Reply:
    reply, error = await driver.gate.call(driver.agent.model.reply, request)
    if isinstance(error, UsageError | ModelError):
        raise error
    if isinstance(error, Unavailable):
        raise ModelError(text_of(error), "model_unavailable")
    if error:
        hint = "SURELOOP_DEBUG=1 logs the traceback."
        raise ModelError(f"The model raised {describe(error)}. {hint}")
    try:
        repaired = repair(_recordable(reply), request)
    except (AttributeError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise ModelError("The model returned no well-formed Reply.") from None
    if request.stream and repaired.text != reply.text:  # It is written again, as repaired.
        request.stream.discard()
    return repaired


def configuration(
    agent: Parts[Any], toolbox: Toolbox, text: str, state: State
) -> Configured | None:
    """What the model is about to be told, as far as that has changed."""
    now = agent.full_instructions(text, toolbox.instructions), toolbox.record, agent.labels
    told = state.instructions, state.tools, state.labels
    if now == told:
        state.tools = toolbox.record  # The next comparison is then of one list with itself.
        return None
    changes: list[Any] = [None if new == old else new for new, old in zip(now, told, strict=True)]
    return Configured(instructions=changes[0], tools=changes[1], labels=changes[2])


async def configuration_now(driver: Driver) -> Configured | None:
    gate = driver.gate
    text: Any = driver.agent.instructions
    if callable(text):
        text, error = await gate.call(text, gate.context(await gate.untrusted()))
        if not isinstance(text, str):
            fault = describe(error) if error else f"{type(text).__name__} in place of text"
            raise ModelError(f"The instructions function gave {fault}.")
    return configuration(driver.agent, gate.toolbox, text, driver.state)


def _recordable(reply: Reply) -> Reply:
    """The reply as it will read back from the store: with our own call ids, and within limits."""
    given = reply.usage
    usage = Usage(
        int(given.input_tokens),
        int(given.output_tokens),
        None if given.cost_usd is None else float(given.cost_usd),
        int(given.cache_read_tokens),
        int(given.cache_write_tokens),
    )
    if usage.tokens < 0 or not math.isfinite(usage.cost_usd or 0):
        raise ValueError
    if len(reply.calls) > MAX_CALLS_PER_REPLY or len(reply.text) > MAX_TEXT_CHARS:
        too_much = f"Send at most {MAX_CALLS_PER_REPLY} calls and {MAX_TEXT_CHARS:,} characters."
        reply = Reply(model=reply.model, problem=too_much)
    calls = tuple(
        ToolCall(
            clean(call.tool[:200]),
            clean(call.arguments[: MAX_TEXT_CHARS + 1]),  # Still too long, if it was.
            clean(call.provider_id),
            new_call_id(),
        )
        for call in (() if reply.refusal else reply.calls)
    )
    native = None if (native := reply.native) is None else loads(dumps(native))
    problem = reply.problem and clean(reply.problem)
    about = usage, clean(reply.model), native, problem, bool(reply.refusal)
    return Reply(clean(reply.text), calls, *about)


async def judge_answer(driver: Driver, reply: Reply) -> None:
    """Accept the answer, or send it back with what is wrong."""
    event = await judgement(driver, reply)
    await driver.journal.append(event)
    if driver.relay and not driver.state.ended:  # Or the user's new words have overtaken it.
        driver.relay.discard()


async def judgement(driver: Driver, reply: Reply) -> Answered | Corrected | Halted:
    try:
        return Answered(output=await _accepted(driver, reply))
    except Invalid as problem:
        return Corrected(text=clean(shorten(str(problem), MAX_SHOWN_CHARS)))
    except ModelError as error:
        return Halted(status="failed", reason=error.reason, detail=str(error))


async def _accepted(driver: Driver, reply: Reply) -> Any:
    agent = driver.agent
    empty = "Your reply was empty. Call a tool, or give the answer."
    if reply.problem or not (reply.text.strip() or agent.answer_schema):
        raise Invalid(reply.problem or empty)
    record = reply.text
    if agent.answer_schema:
        try:
            _, record = agent.answer_schema.validate(answer_json(reply.text))
        except Invalid as error:
            misfit = f"Your answer does not fit the schema: {error}"
            raise Invalid(misfit if reply.text.strip() else empty) from None
    for check in agent.checks:
        run = replace(await driver.journal.snapshot(), earlier=await _earlier_evidence(driver))
        problem, fault = await driver.gate.call(check, run, typed_output(agent, reply.text, record))
        if fault or not isinstance(problem, str | None):
            gave = describe(fault) if fault else f"{type(problem).__name__}, not text or None"
            raise ModelError(f"An answer check gave {gave}.")
        if problem:
            raise Invalid(problem)
    return record


def answer_json(text: str) -> Any:
    """An empty reply stands for None, which some types of answer allow."""
    return parse_answer(text) if text.strip() else None


def typed_output(agent: Parts[Any], text: str, record: Any) -> Any:
    """A new value of the agent's output type. `Invalid` if the answer no longer fits that."""
    schema = agent.answer_schema
    return schema.restore(answer_json(text), record, exact=False) if schema else record


async def _earlier_evidence(driver: Driver) -> tuple[str, ...]:
    """What the user said apart from this run's request, and what tools returned in earlier runs."""
    state = driver.state
    texts = [steer.text for turn in state.turns for steer in turn.steers]
    for exchange in (each for run in await driver.history.earlier() for each in run.exchanges):
        texts += exchange.user_texts
        texts += [result.text for result in exchange.results if result.outcome not in _NOT_RUN]
    return tuple(texts)
