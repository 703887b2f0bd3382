"""Streaming a run to a browser: whatever the journal holds and the browser has not been sent."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from sureloop import Call
from sureloop.console.chat import transcript
from sureloop.console.chat.thread import Place, Thread
from sureloop.console.chat.transcript import Question, Step, Words
from sureloop.errors import SureloopError, log, safe_text
from sureloop.lowlevel import Journal, State, run_cache
from sureloop.text import dumps

POLL_SECONDS = 0.25  # For what other processes record.
PING_SECONDS = 15

History = Callable[[], Awaitable[list[Words | Step]]]


class Writer(ABC):
    """Puts what happens into one protocol's events."""

    last_frame = b""

    def __init__(self, base: str) -> None:
        self.base = base  # Of the console's addresses.
        self.headers: dict[str, str] = {}
        self._frames: list[bytes] = []

    def send(self, kind: str, /, **fields: Any) -> None:
        self._frames.append(b"data: %s\n\n" % dumps({"type": kind, **fields}))

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    @abstractmethod
    def begin_text(self, step: str) -> None: ...

    @abstractmethod
    def add_text(self, step: str, text: str) -> None: ...

    @abstractmethod
    def end_text(self, step: str) -> None: ...

    @abstractmethod
    async def take_back_text(self, step: str, history: History) -> None:
        """End the text and remove it. `history` gives the thread without it."""

    @abstractmethod
    def call(self, step: str, part: str, tool: str, args: dict[str, Any]) -> None: ...

    @abstractmethod
    def result(self, part: str, call: Call) -> None: ...

    @abstractmethod
    def finish(self, state: State, questions: Sequence[Question]) -> None: ...

    @abstractmethod
    def fail(self, message: str) -> None: ...


def standing(state: State) -> dict[str, Any]:
    """How the run stands, for the page to show or to pass to the rest of the API."""
    return {"runId": state.started.run_id, "status": state.status, "reason": state.reason}


class Reply(StreamingResponse):
    """The run from `place` until it rests. `open_parts` are the calls shown with no result yet.

    With `wait`, it also stays open while the run waits for other people, a result or a time.
    """

    def __init__(
        self, thread: Thread, place: Place, writer: Writer, open_parts: Collection[str], wait: bool
    ) -> None:
        self._thread, self._writer, self._wait = thread, writer, wait
        self._driver, self._since = place.driver, place.since
        self._open = dict.fromkeys(open_parts)
        self._shown = set(map(transcript.call_of_part, open_parts))
        self._turn = 0  # The first reply whose text has not been sent in full.
        self._text = ""  # The part of that text that has been sent.
        self._calls_from = 0  # The first reply that may have a call still to show.
        headers = {"x-accel-buffering": "no", **writer.headers}
        super().__init__(self._frames(), media_type="text/event-stream", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette may notice a closed connection only when it next writes, too late for Stop.
        sending = asyncio.create_task(self.stream_response(send))
        listening = asyncio.create_task(self.listen_for_disconnect(receive))
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(OSError):
                    sending.result()
        finally:
            self._driver.stop()
            sending.cancel()
            listening.cancel()

    async def _frames(self) -> AsyncIterator[bytes]:
        writer, sent_at = self._writer, monotonic()
        yield writer.take()
        try:
            async for _ in self._follow():
                if (frames := writer.take()) or monotonic() - sent_at > PING_SECONDS:
                    yield frames or b": ping\n\n"
                    sent_at = monotonic()
        except SureloopError as error:
            log.warning("The console could not follow a chat: %s", safe_text(error))
            writer.fail("The run cannot be read. The server's log says why.")
        yield writer.take() + writer.last_frame

    async def _follow(self) -> AsyncIterator[None]:
        """Write the run's events, and pause each time that the browser is up to date."""
        driver, stopping = self._driver, self._thread.background.stopping
        driving = driver.active  # Read before the journal, which then has all that it recorded.
        journal = await self._thread.journal(driver.run_id)
        state = journal.state
        self._turn = sum(turn.seq <= self._since for turn in state.turns)
        while not stopping.is_set():
            resting = not driving and state.status != "running"
            await self._catch_up(journal, resting)
            if resting:
                questions = await self._thread.questions(journal)
                if not questions:
                    self._show_waiting_calls(state)
                if questions or not (self._wait and state.status == "waiting"):
                    self._finish(state, questions)
                    run_cache.keep(journal)  # For the request that answers the questions.
                    return
            yield
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await driver.news.wait()
            only_text = driver.news.is_set() and not driver.recorded
            driver.news.clear()
            if not only_text:
                driver.recorded, driving = False, driver.active
                await journal.refresh()
        self._writer.fail("The server is shutting down. The run is kept, so come back shortly.")

    async def _catch_up(self, journal: Journal, resting: bool) -> None:
        state = journal.state
        await self._send_results(journal)
        while self._turn < len(state.turns):
            self._show_calls(state)
            text, final = transcript.text_of(state, self._turn)
            await self._send_text(state, text)
            if not final:
                return
            if self._text:
                self._writer.end_text(transcript.step_id(state, self._turn))
            self._turn, self._text = self._turn + 1, ""
        self._show_calls(state)
        draft = () if resting else self._driver.drafts.get(self._turn, ())
        await self._send_text(state, "".join(draft))

    async def _send_text(self, state: State, text: str) -> None:
        step = transcript.step_id(state, self._turn)
        if not text.startswith(self._text):  # The model's attempt failed, or a check refused it.
            later = state.turns[self._turn :]
            until = later[0].seq - 1 if later else len(state.events)
            await self._writer.take_back_text(step, partial(self._thread.history, state, until))
            self._text = ""
        if more := text[len(self._text) :]:
            if not self._text:
                self._writer.begin_text(step)
            self._writer.add_text(step, more)
            self._text = text

    def _show_calls(self, state: State) -> None:
        """Show the calls that have begun, of the replies whose text has been sent."""
        for number in range(self._calls_from, self._turn):
            self._calls_from = number
            for call in state.turns[number].calls:
                if call.changed > self._since and transcript.has_begun(call):
                    self._show(transcript.step_id(state, number), call.view())

    def _show_waiting_calls(self, state: State) -> None:
        for call in state.open_calls.values():
            if call.waiting:
                self._show(transcript.step_id(state, len(state.turns) - 1), call.view())

    def _show(self, step: str, call: Call) -> None:
        if call.id not in self._shown:
            self._shown.add(call.id)
            self._writer.call(step, call.id, call.tool, call.args)
            self._open[call.id] = None
            self._send_result(call.id, call)

    async def _send_results(self, journal: Journal) -> None:
        calls = journal.state.calls
        if any(transcript.call_of_part(part) not in calls for part in self._open):
            # The person was asked about a child's call.
            calls = {k: v for run in await journal.tree() for k, v in run.state.calls.items()}
        for part in list(self._open):
            if call := calls.get(transcript.call_of_part(part)):
                self._send_result(part, call.view())
            else:
                del self._open[part]

    def _send_result(self, part: str, call: Call) -> None:
        if call.outcome:
            del self._open[part]
            self._writer.result(part, call)

    def _finish(self, state: State, questions: Sequence[Question]) -> None:
        if state.status == "failed":
            return self._writer.fail(f"The model failed ({state.reason}). Try again.")
        if state.status == "stopped" and not state.interrupted:
            return self._writer.fail(f"The run stopped at its limit on {state.reason}.")
        step = f"sureloop-{state.started.run_id}-questions{len(state.events)}"
        for question in questions:
            if question.part_id not in self._open:
                self._writer.call(step, question.part_id, question.item.tool, question.item.args)
        return self._writer.finish(state, questions)
