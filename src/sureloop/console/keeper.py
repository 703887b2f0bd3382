"""Driving runs apart from any request, and winding down without cutting a write short."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context
from typing import Any

from sureloop import Agent, Limits
from sureloop.errors import RunBusy, log, safe_text
from sureloop.lowlevel import Query

BUSY_SECONDS = 0.5


class Keeper:
    def __init__(self, agents: Sequence[Agent[Any]], *, drives: bool, sweep_seconds: float) -> None:
        self.agents, self.drives, self.sweep_seconds = agents, drives, sweep_seconds
        self.loop: asyncio.AbstractEventLoop | None = None
        self.stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.start()
        try:
            # A server waits for open streams before it ends the lifespan, so that is too late.
            with _before_exit_handlers(self.stop):
                yield
        finally:
            self.stop()
            if self._tasks:
                await asyncio.wait(self._tasks)

    def start(self) -> None:
        self.loop, self.stopping, self._tasks = asyncio.get_running_loop(), asyncio.Event(), set()
        self._spawn(self._sweep)

    def stop(self) -> None:
        """End streams and start nothing more. A cancelled verb lets its started write finish."""
        if not self.stopping.is_set():
            self.stopping.set()
            for task in self._tasks:
                task.cancel()

    def drive(self, agent: Agent[Any], run_id: str, limits: Limits | None = None) -> None:
        self._spawn(lambda: self._drive(agent, run_id, limits))

    async def _drive(self, agent: Agent[Any], run_id: str, limits: Limits | None) -> None:
        while True:
            try:
                run = await agent.resume(run_id, limits=limits)
                break
            except RunBusy:
                # A running run is found by its driver, or else by a sweep. A halted one is not.
                await asyncio.sleep(BUSY_SECONDS)
                if not limits or (await agent.get(run_id)).status not in ("stopped", "failed"):
                    return
        if run.conversation:  # A request that came meanwhile found the conversation busy.
            queued = Query(conversation=run.conversation, agent=agent.name, status="running")
            for oldest in (await agent.store.find(queued))[-1:]:
                self.drive(agent, oldest.id)

    async def _sweep(self) -> None:
        while True:
            for agent in self.agents:
                self._spawn(agent.recover)  # Not awaited, so that one long run delays no other.
            await asyncio.sleep(self.sweep_seconds)

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        if self.drives and not self.stopping.is_set():
            # An empty context: one person's request must not colour another's run.
            task = asyncio.create_task(_logged(work), context=Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


async def _logged(work: Callable[[], Coroutine[Any, Any, object]]) -> None:
    try:
        await work()
    except Exception as error:
        log.warning("The console could not drive a run: %s", safe_text(error))


@contextmanager
def _before_exit_handlers(callback: Callable[[], None]) -> Iterator[None]:
    """Have the loop call `callback` on SIGTERM or Ctrl-C, besides the server's own handlers."""
    loop = asyncio.get_running_loop()
    theirs: dict[int, Callable[..., Any]] = {}

    def handle(number: int, frame: Any) -> None:
        loop.call_soon_threadsafe(callback)
        theirs[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in map(int, (signal.SIGINT, signal.SIGTERM)):
            if callable(handler := signal.getsignal(number)):
                theirs[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
