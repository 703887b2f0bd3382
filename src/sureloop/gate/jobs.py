"""Running one of the application's functions, so that the gate can stop waiting for it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, NamedTuple

from sureloop.concurrency import Protected, in_thread
from sureloop.errors import Unavailable


class Returned(NamedTuple):
    """What a function returned, or else what it raised."""

    value: Any = None
    error: BaseException | None = None


class Job:
    """An async function runs in a task of its own, and any other on a thread.

    Either can be left behind, even if it ignores being cancelled. If it ends after that, `late`
    is told how.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        late: Callable[[Returned], object] | None,
    ) -> None:
        self.returned: Returned | None = None
        self._late, self._loop = late, asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._thread: Future[Any] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._abandoned = False
        if inspect.iscoroutinefunction(function):
            self._start_task(lambda: function(*args))
        else:
            self._start_thread(function, args)

    async def wait(self, seconds: float, or_until: "asyncio.Future[Any] | None") -> None:
        """Return when the function has, when `or_until` is done, or after this long."""
        if self._task and not self._waiter:
            await asyncio.sleep(0)  # A function that awaits nothing is done by now.
        if self.returned:
            return
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(seconds, self._wake)
        if or_until:
            or_until.add_done_callback(self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()
            if or_until:
                or_until.remove_done_callback(self._wake)

    def abandon(self) -> None:
        """Stop waiting. A task is cancelled, but a thread cannot be."""
        self._abandoned = True
        if self.returned:
            return
        if self._task:
            self._task.cancel()
        elif self._thread:  # This event loop may be gone by the time that the thread ends.
            self._thread.add_done_callback(self._hand_on)

    def _start_task(self, work: Callable[[], Awaitable[Any]]) -> None:
        async def run() -> None:
            try:
                returned = Returned(await work())
            except BaseException as error:  # SystemExit too: whatever a tool does ends as a status.
                returned = Returned(error=error)
            self._end(returned)

        self._task = Protected(run()) if self._late else self._loop.create_task(run())

    def _start_thread(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        context = copy_context()

        def tell_loop(thread: "Future[Any]") -> None:
            with suppress(RuntimeError):  # The event loop has been closed.
                self._loop.call_soon_threadsafe(self._thread_ended, thread, context=context)

        try:
            self._thread = in_thread(function, *args)
        except Unavailable as error:
            self.returned = Returned(error=error)
        else:
            self._thread.add_done_callback(tell_loop)

    def _thread_ended(self, thread: "Future[Any]") -> None:
        self._thread = None  # It refers to this job, and a cycle would keep both in memory.
        if self._abandoned:
            return
        returned = _result_of(thread)
        if inspect.isawaitable(work := returned.value):
            self._start_task(lambda: work)
        else:
            self._end(returned)

    def _end(self, returned: Returned) -> None:
        self.returned = returned
        self._wake()
        if self._abandoned and self._late:
            self._late(returned)

    def _hand_on(self, thread: "Future[Any]") -> None:
        returned = _result_of(thread)
        if self._late and not inspect.isawaitable(returned.value):  # That is work not yet done.
            self._late(returned)

    def _wake(self, _: object = None) -> None:
        if self._waiter and not (self._waiter.done() or self._loop.is_closed()):
            self._waiter.set_result(None)


def _result_of(thread: "Future[Any]") -> Returned:
    error = thread.exception()
    return Returned(thread.result()) if error is None else Returned(error=error)
