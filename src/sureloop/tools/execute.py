"""Executing an admitted call: record the intent, attempt it, check the result, record that."""

import asyncio
import random
from dataclasses import replace
from typing import Any

from sureloop import clock
from sureloop.calls import IN_DOUBT, CallState
from sureloop.children import delegate, tell_parent
from sureloop.concurrency import background_loop
from sureloop.driver import Driver
from sureloop.errors import (
    Handoff,
    InDoubt,
    RunBusy,
    SureloopError,
    ToolError,
    Unavailable,
    describe,
    log,
)
from sureloop.events import Attempted, Effect, Finished, HandedOff, Outcome, Retrying
from sureloop.journal import Journal
from sureloop.text import text_of
from sureloop.tools.declare import EFFECTS, Context, Tool
from sureloop.tools.gates import EXPIRED, Refused, clear, recorded_args
from sureloop.tools.parsing import Invalid
from sureloop.tools.results import BadOutput

KEY_SECONDS = 3600  # For how long a service is trusted to remember an idempotency key.
MAX_INTERRUPTIONS = 10  # A call that kills its process every time must still end.


async def execute(driver: Driver, calls: list[CallState]) -> None:
    """Take each call to an outcome or a wait. Several calls are reads, and run together."""
    if len(calls) == 1:
        return await _Execution(driver, calls[0]).finish()
    together = (_Execution(driver, call).finish() for call in calls)
    for error in await asyncio.gather(*together, return_exceptions=True):
        if error:
            raise error
    return None


async def revisit(driver: Driver) -> None:
    """Close the waits that need no person any more."""
    for call in driver.state.open_calls:
        await _Execution(driver, call).revisit()


class _Execution:
    def __init__(self, driver: Driver, call: CallState) -> None:
        self.driver, self.call = driver, call
        self.tool = driver.toolbox.tools.get(call.tool)
        current = self.tool.effect if self.tool else "read"
        self.effect: Effect = max(call.effect or current, current, key=EFFECTS.index)
        self.write = self.effect != "read"

    async def revisit(self) -> None:
        call = self.call
        if call.waiting == "approval" and call.expired(clock.now()):
            await self.fail("expired", EXPIRED)
        elif call.waiting == "unknown_outcome":
            await self.reconcile()
        elif call.delegated and self.driver.out_of_time:  # The loop would not get this far.
            await delegate(self.driver, call)

    async def finish(self) -> None:
        await self.step()
        while self.call.runnable and not self.driver.state.halted:
            await self.step()

    async def step(self) -> None:
        call = self.call
        if call.child and call.attempts:
            return await delegate(self.driver, call)
        if call.attempts and not self.may_retry():
            return await self.fail("error", "The attempt was interrupted.")
        state = self.driver.state
        last_write = state.last_write
        try:
            cleared = await clear(self.driver, call)
        except Refused as refused:
            return await self.fail(refused.outcome, refused.text, refused.detail, refused.blocks)
        if cleared is None:
            return None
        self.driver.check_interrupted()
        if call.attempts and not self.may_retry():  # The gates took time.
            return None
        intent = Attempted(
            call=call.id, tool=call.tool, attempt=call.attempts + 1, effect=self.effect
        )

        def still_clear() -> bool:  # A late result may have made this call a duplicate.
            return call.runnable and state.last_write is last_write

        if await self.driver.record(intent, when=still_clear) and not call.child:
            await self.attempt(*cleared)
        return None

    def may_retry(self) -> bool:
        call = self.call
        if self.effect == "write" or call.attempts - call.failures > MAX_INTERRUPTIONS:
            return False
        return self.effect == "read" or clock.now() < call.first_attempt_at + KEY_SECONDS

    def context(self) -> Context:
        assert self.call.admitted is not None
        key, attempt = self.call.admitted.key, self.call.attempts
        return self.driver.agent.context(self.driver.state, key, attempt)

    async def attempt(self, tool: Tool[..., Any], args: Any) -> None:
        driver, call = self.driver, self.call
        given = (args, self.context()) if tool.takes_context else (args,)

        def start() -> Any:
            driver.journal.check_claim()  # The process may have been frozen since the intent.
            return tool.execute(*given)

        async def start_async() -> Any:
            return await start()

        value, error = await driver.attend(
            start_async if tool.is_async else start,
            timeout=tool.timeout,
            late=self.record_late if self.write else None,
        )
        if error is None:
            return await self.returned(tool, args, value)
        doubt_before = self.write and call.unanswered > 1
        if isinstance(error, Handoff) and not doubt_before and call.outcome is None:
            await driver.record(HandedOff(call=call.id, tool=call.tool, text=text_of(error)))
            return None
        answered = isinstance(error, ToolError | Handoff)
        outcome, text, detail = _explain(error)
        temporary = isinstance(error, Unavailable | TimeoutError) or (self.write and not answered)
        if temporary and call.runnable and call.failures < tool.retries and self.may_retry():
            delay = round(min(0.2 * 2 ** min(call.failures, 8), 30) * random.uniform(0.5, 1), 3)
            retrying = Retrying(
                call=call.id,
                tool=call.tool,
                outcome=outcome,
                delay=delay,
                answered=answered,
                detail=detail,
            )
            if await driver.record(retrying, when=lambda: call.runnable):
                await driver.pause(delay)
        elif not ((temporary or not answered) and await self.fall_back(tool, args)):
            await self.fail(outcome, text, detail, answered=answered)
        return None

    async def returned(self, tool: Tool[..., Any], args: Any, value: Any) -> None:
        finished = self.checked(value)
        if finished.outcome == "ok" or not await self.fall_back(tool, args):
            try:
                await self.close(finished)
            except RunBusy:  # Another driver has the run now, and would be left in doubt.
                if self.write:
                    await self._record_late(value)
                raise

    def checked(self, value: Any) -> Finished:
        """What to record of a value that the tool returned. A write that returned took effect."""
        assert self.tool is not None
        outcome: Outcome = "ok"
        try:
            result, detail = self.tool.result_type.as_json(value, []), None
        except BadOutput as error:
            outcome, detail = "bad_output", str(error)
            result = "The tool's result was malformed, and is withheld."
            result += " The change itself took effect." if self.write else ""
        return self.finished(outcome, result, detail, landed=self.write or None)

    def finished(self, outcome: Outcome, result: Any, detail: str | None, **more: Any) -> Finished:
        about: dict[str, Any] = {"call": self.call.id, "tool": self.call.tool, **more}
        return Finished(outcome=outcome, result=result, detail=detail, effect=self.effect, **about)

    async def close(self, finished: Finished) -> None:
        call = self.call
        # That a write happened is worth recording even over a person's finding that it did not.
        await self.driver.record(
            finished, when=lambda: not call.landed if finished.landed else call.open, ended_too=True
        )

    async def fail(
        self,
        outcome: Outcome,
        text: str,
        detail: str | None = None,
        blocks: bool = True,
        *,
        answered: bool = False,
    ) -> None:
        """Close the call as failed, unless some attempt may have taken effect."""
        call = self.call
        if self.write and call.unanswered > answered:
            if not await self.reconcile():
                doubt = f"{text} It may or may not have taken effect."
                why = IN_DOUBT if outcome == "error" and not detail else doubt
                await self.close(self.finished("unknown", why, detail))
        else:
            finished = self.finished(outcome, text, detail, blocks=blocks and self.write)
            if outcome == "expired":  # Unless a person got there first.
                waiting = call.waiting
                await self.driver.record(
                    finished, when=lambda: call.open and call.waiting == waiting
                )
            else:
                await self.close(finished)

    async def fall_back(self, tool: Tool[..., Any], args: Any) -> bool:
        if self.write or not tool.fallback:
            return False
        value, error = await self.driver.attend(
            tool.fallback, self.context(), args, timeout=tool.timeout
        )
        if error or (finished := self.checked(value)).outcome != "ok":
            return False
        await self.close(replace(finished, via="fallback"))
        return True

    async def reconcile(self) -> bool:
        """Look the write up. Only finding it proves anything."""
        tool = self.tool
        if not (tool and tool.reconcile) or self.driver.state.ended:
            return False
        try:
            args = recorded_args(tool, self.call)
        except Invalid:
            return False
        found, _ = await self.driver.attend(
            tool.reconcile, self.context(), args, timeout=tool.timeout
        )
        if not found or (finished := self.checked(found)).outcome != "ok":
            return False
        await self.close(replace(finished, via="reconcile"))
        return True

    def record_late(self, value: Any) -> None:
        """Called from any thread, perhaps long after the driver and its event loop have gone."""
        asyncio.run_coroutine_threadsafe(self._record_late(value), background_loop())

    async def _record_late(self, value: Any) -> None:
        driven = self.driver.journal
        try:
            journal = await Journal(driven.store, driven.run_id, driven.observers).load()
            call = journal.state.calls.get(self.call.id)
            late = replace(self.checked(value), via="late")
            if await journal.append(late, when=lambda: call and not call.landed):
                await tell_parent(journal)
        except SureloopError as error:
            log.warning("run=%s a late result could not be recorded: %s", driven.run_id, error)


def _explain(error: BaseException) -> tuple[Outcome, str, str | None]:
    """The outcome, what the model is told, and what only the developer is."""
    if isinstance(error, ToolError):
        return error.outcome, text_of(error), type(error).__name__
    if isinstance(error, InDoubt):
        return "error", text_of(error), "InDoubt"
    if isinstance(error, TimeoutError):
        return "timeout", "The tool gave no result in time.", None
    return "error", f"The tool raised {type(error).__name__}.", describe(error)
