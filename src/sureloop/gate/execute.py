"""Executing a call: check it again, record the intent, call the tool, and record what came of it.

An attempt of a write has three possible results. It took effect, or the tool said that it changed
nothing, or nobody knows. Anything unexpected counts as the last, and waits for proof or a person.
"""

import asyncio
import inspect
import math
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from typing import Any

from sureloop import clock
from sureloop.concurrency import background_loop
from sureloop.errors import (
    Deferred,
    Handoff,
    InDoubt,
    RunBusy,
    SureloopError,
    ToolError,
    describe,
    log,
)
from sureloop.events import Attempted, Effect, Finished, HandedOff, Outcome, Retrying, Suspended
from sureloop.files import File
from sureloop.gate.checks import Refused, Review, admission, review_of, run_checks
from sureloop.gate.gate import Gate, Interrupted, TimedOut
from sureloop.gate.jobs import Returned
from sureloop.gate.versions import require_code
from sureloop.journal import family
from sureloop.journal.call import IN_DOUBT, CallState
from sureloop.journal.journal import Journal
from sureloop.messages import new_call_id
from sureloop.stores import OverLimit
from sureloop.text import text_of
from sureloop.tools import Tool
from sureloop.tools.declare import EFFECTS, came_from_inner_tool
from sureloop.tools.parsing import Invalid, parse_arguments
from sureloop.tools.results import BadOutput

KEY_SECONDS = 3600  # For how long a service is trusted to remember an idempotency key.
CLOCK_SKEW_SECONDS = 5
MAX_INTERRUPTIONS = 10  # A call that kills its process every time must still end.
MAX_PARTS_SEARCHED = 1000  # Of a write's result, for work that was not awaited.
EXPIRED = "The approval expired before the call could run."


class Execution:
    """One call, from when its turn comes until it has an outcome, waits, or is delegated."""

    def __init__(self, gate: Gate, call: CallState) -> None:
        self.gate, self.journal, self.call = gate, gate.journal, call
        self.tool = gate.toolbox.tools.get(call.tool)
        # The tool may have been declared otherwise since the call was made. The stricter holds.
        current = self.tool.effect if self.tool else "read"
        self.effect: Effect = max(call.effect or current, current, key=EFFECTS.index)
        self.write = self.effect != "read"
        self.files: list[File] = []

    async def run(self) -> None:
        await self.step()
        while self.call.stage in ("ready", "started") and not self.gate.state.halted:
            await self.step()

    async def step(self) -> None:
        call = self.call
        if call.attempts and not self.may_retry():
            return await self.fail("error", "The attempt was interrupted.")
        if call.expired(clock.now()):
            return await self.fail("expired", EXPIRED)
        require_code(self.gate, call)
        try:
            if self.write:
                async with self.gate.lock:
                    review = await self.record_intent()
            else:
                review = await self.record_intent()
        except Refused as refused:
            return await self.fail(refused.outcome, refused.text, refused.detail, refused.blocks)
        except OverLimit:  # Another process took the budget or the key. The next pass says which.
            return None
        if review and not call.child:
            await self.attempt(review.tool, review.tool.as_args(review.values))
        return None

    async def record_intent(self) -> Review | None:
        """Run the checks again, and commit the intent. None if the call is not to start now."""
        gate, call, state = self.gate, self.call, self.gate.state
        if not (call.open and call.admitted):  # A commit for another call has brought news.
            return None
        last_write = state.last_write
        review = await run_checks(review_of(gate, call))
        if not call.attempts and await self.ask_again(review):
            return None
        if self.write:
            await family.follow_parents(self.journal)
        gate.check_interrupted()
        tool = review.tool
        intent = Attempted(
            call=call.id,
            tool=call.tool,
            attempt=call.attempts + 1,
            effect=self.effect,
            timeout=tool.timeout if self.write and tool.timeout < math.inf else None,
            charges=review.charges or None,
            untrusted=tool.untrusted or None,
            keyed=tool.takes_context or None,
        )

        def still_clear() -> bool:
            """The checks took time, in which a late result may have made the call a duplicate."""
            in_time = self.may_retry() if call.attempts else not call.expired(clock.now())
            return in_time and (state.last_write is last_write or not self.write)

        return review if await self.journal.append(intent, when=still_clear) else None

    async def ask_again(self, review: Review) -> bool:
        """Go back to waiting if the call now needs an approval that it does not have."""
        call, admitted = self.call, review.admitted
        assert admitted is not None
        enough = len(call.approved_by) >= review.quorum and not review.duplicate
        if review.needs_approval and not enough:
            event = await admission(review)
            if call.approved_by and review.duplicate:  # Those who approved did not know of it.
                event = replace(event, item=new_call_id())
            await self.journal.append(event)
            return True
        if (review.once, review.standing_by) != (admitted.once, admitted.standing_by):
            event = replace(admitted, once=review.once, standing_by=review.standing_by)
            await self.journal.append(replace(event, expires_at=None))
        return False

    def may_retry(self) -> bool:
        call = self.call
        if self.effect == "write" or call.attempts - call.failures > MAX_INTERRUPTIONS:
            return False
        # A first attempt in the future means a wrong clock, so the key's age is not known.
        return self.effect == "read" or -CLOCK_SKEW_SECONDS < clock.now() - call.at < KEY_SECONDS

    async def attempt(self, tool: Tool[..., Any], args: Any) -> None:
        gate, call = self.gate, self.call
        given = (args, await gate.context_of(call)) if tool.takes_context else (args,)

        def start() -> Any:
            self.journal.check_claim()  # The process may have been frozen since the intent.
            return tool.execute(*given)

        async def start_async() -> Any:
            return await start()

        value, error = await gate.call(
            start_async if tool.is_async else start,
            timeout=tool.timeout,
            late=self.on_late_return if self.write else None,
        )
        await (self.returned(tool, value) if error is None else self.raised(tool, error))

    async def returned(self, tool: Tool[..., Any], value: Any) -> None:
        finished = self.checked(value)
        if finished.outcome == "ok" or not await self.fall_back(tool):
            await self.record_outcome(finished)

    async def record_outcome(self, event: Finished | Suspended) -> None:
        try:
            await self.journal.append(event, files=self.files)
        except RunBusy:  # Another driver has the run now, and would be left in doubt.
            if self.write:
                await self.record_late(event)
            raise

    async def raised(self, tool: Tool[..., Any], error: BaseException) -> None:
        call = self.call
        about: dict[str, Any] = {"call": call.id, "tool": call.tool}
        if isinstance(error, Deferred):
            await self.record_outcome(self.suspended(error))
            return
        outcome, text, detail, changed_nothing = _explain(tool, error)
        if self.write and came_from_inner_tool(error):
            changed_nothing = False
        hands_off = isinstance(error, Handoff) and not self.in_doubt(changed_nothing)
        if hands_off and await self.journal.append(HandedOff(text=text, **about)):
            return
        temporary = outcome in ("unavailable", "timeout") or (self.write and not changed_nothing)
        if temporary and call.runnable and call.failures < tool.retries and self.may_retry():
            delay = round(clock.backoff(call.failures, 0.2, 30), 3)
            retrying = Retrying(
                outcome=outcome, delay=delay, answered=changed_nothing, detail=detail, **about
            )
            if await self.journal.append(retrying):
                await self.gate.pause(delay)
                return
        if not ((temporary or not changed_nothing) and await self.fall_back(tool)):
            await self.fail(outcome, text, detail, changed_nothing=changed_nothing)

    def checked(self, value: Any) -> Finished:
        """What to record of a value that the tool returned. A write that returned took effect."""
        assert self.tool is not None
        if self.write and _is_unstarted_work(value):
            text = "The tool returned before doing its work, so the change was not made."
            detail = f"it returned a {type(value).__name__}: look for a missing await, or a yield"
            return self.finished("error", text, detail, blocks=True, partial=True)
        if self.write and _holds_unfinished_work(value):
            text = "The tool returned before its work had ended. It may or may not take effect."
            detail = "its result holds a coroutine or a future: look for a missing await"
            return self.finished("unknown", text, detail)
        self.files = []
        try:
            result = self.tool.result_type.as_json(value, self.files)
        except BadOutput as error:
            self.files = []
            text = "The tool's result was malformed, and is withheld."
            text += " The change itself took effect." if self.write else ""
            return self.finished("bad_output", text, str(error), took_effect=self.write or None)
        files = tuple(file.attachment for file in self.files) or None
        return self.finished("ok", result, None, took_effect=self.write or None, files=files)

    def finished(self, outcome: Outcome, result: Any, detail: str | None, **more: Any) -> Finished:
        about: dict[str, Any] = {"call": self.call.id, "tool": self.call.tool, **more}
        return Finished(outcome=outcome, result=result, detail=detail, effect=self.effect, **about)

    def suspended(self, deferred: Deferred) -> Suspended:
        call, until = self.call, clock.now() + deferred.seconds
        return Suspended(
            call=call.id, tool=call.tool, kind=deferred.kind, until=until, ref=deferred.ref
        )

    async def close(self, finished: Finished) -> None:
        await self.journal.append(finished, files=self.files)

    def in_doubt(self, changed_nothing: bool) -> bool:
        """Whether any attempt may have taken effect, given what the tool said of the last one."""
        return self.write and self.call.uncertain_attempts - (1 if changed_nothing else 0) > 0

    async def fail(
        self,
        outcome: Outcome,
        text: str,
        detail: str | None = None,
        blocks: bool = True,
        *,
        changed_nothing: bool = False,
    ) -> None:
        """Close the call as failed, unless some attempt may have taken effect."""
        if not self.in_doubt(changed_nothing):
            await self.close(self.finished(outcome, text, detail, blocks=blocks and self.write))
        elif not await self.reconcile():
            doubt = f"{text} It may or may not have taken effect."
            why = IN_DOUBT if outcome == "error" and not detail else doubt
            await self.close(self.finished("unknown", why, detail))

    async def review_wait(self) -> None:
        """End a wait whose time has run out, or a doubt that the service can now clear up."""
        call = self.call
        if call.stage == "unknown_outcome":
            await self.reconcile()
        elif not call.expired(clock.now()):
            return
        elif call.stage == "timer":
            await self.close(self.finished("ok", "The time has passed.", None))
        elif call.stage == "external":
            await self.fail("timeout", "Its result did not arrive in time.")
        else:
            await self.fail("expired", EXPIRED)

    async def fall_back(self, tool: Tool[..., Any]) -> bool:
        if self.write or not tool.fallback:
            return False
        value, error = await self._look_up(tool, tool.fallback)
        if error or (finished := self.checked(value)).outcome != "ok":
            return False
        await self.close(replace(finished, via="fallback"))
        return True

    async def reconcile(self) -> bool:
        """Look the write up in its service. Only finding it proves anything."""
        tool = self.tool
        if not (tool and tool.reconcile) or self.gate.state.ended:
            return False
        try:
            found, _ = await self._look_up(tool, tool.reconcile)
        except Interrupted:
            if not self.gate.out_of_time:
                raise
            return False  # No later driver has any more time, so the doubt goes to a person.
        if not found:
            return False
        finished = self.checked(found)
        if finished.outcome != "ok" and (found is True or tool.returns is type(None)):
            # The write was found, and there is no result to give.
            finished = self.finished("ok", None, None, took_effect=True)
        if finished.outcome != "ok":
            log.warning("tool=%s reconcile gave an unusable %s", tool.name, finished.detail)
            return False
        await self.close(replace(finished, via="reconcile"))
        return True

    async def _look_up(self, tool: Tool[..., Any], hook: Any) -> tuple[Any, BaseException | None]:
        call = self.call
        assert call.admitted is not None
        try:
            values = tool.schema.restore(parse_arguments(call.arguments), call.admitted.args)
        except Invalid as error:
            return None, error
        context = await self.gate.context_of(call)
        return await self.gate.call(hook, context, tool.as_args(values), timeout=tool.timeout)

    def on_late_return(self, returned: Returned) -> None:
        """Called from any thread, perhaps long after the driver and its event loop have gone."""
        value, error = returned
        deferred = error if isinstance(error, Deferred) else None  # Its callback needs its `ref`.

        async def record() -> None:
            await self.record_late(self.suspended(deferred) if deferred else self.checked(value))

        if error is None or deferred:
            asyncio.run_coroutine_threadsafe(record(), background_loop())

    async def record_late(self, event: Finished | Suspended) -> None:
        driven = self.journal
        late = replace(event, elapsed=None)  # It is not recorded by the run's driver.
        late = replace(late, via="late") if isinstance(late, Finished) else late
        try:
            journal = await Journal(driven.store, driven.run_id, driven.observers).load()
            if await journal.append(late, files=self.files):
                await family.tell_parents(journal)
        except SureloopError as error:
            log.warning("run=%s a late result could not be recorded: %s", driven.run_id, error)


def _explain(tool: Tool[..., Any], error: BaseException) -> tuple[Outcome, str, str | None, bool]:
    """The outcome, what the model is told, what only the developer is, and if nothing changed."""
    if isinstance(error, ToolError | Handoff):
        outcome = error.outcome if isinstance(error, ToolError) else "error"
        return outcome, text_of(error), type(error).__name__, True
    if isinstance(error, InDoubt):
        return "error", text_of(error), "InDoubt", False
    if isinstance(error, tool.expected) and not isinstance(error, TimedOut | SureloopError):
        return "error", text_of(error), type(error).__name__, True
    if isinstance(error, TimeoutError):
        return "timeout", "The tool gave no result in time.", None, False
    return "error", f"The tool raised {type(error).__name__}.", describe(error), False


def _is_unstarted_work(value: Any) -> bool:
    """Whether a tool returned the body of a function that has not begun to run."""
    if inspect.iscoroutine(value):
        value.close()
        return True
    generator = inspect.isgenerator(value) or inspect.isasyncgen(value)
    return generator and value.__name__ != "<genexpr>"


def _holds_unfinished_work(value: Any) -> bool:
    """Whether a result is or holds work that was not awaited, as in `[send(x) for x in to]`."""
    parts = [value]
    for part in parts:
        if isinstance(part, dict | list | tuple | set):
            inner = part.values() if isinstance(part, dict) else part
            parts += islice(inner, MAX_PARTS_SEARCHED - len(parts))
        elif isinstance(part, Coroutine | asyncio.Future | Future):
            return True
    return False
