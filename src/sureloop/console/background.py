"""Driving runs apart from any request, and shutting down without cutting a write short."""

import asyncio
import signal
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from sureloop import Agent, Limits, Run, clock
from sureloop.errors import RunBusy, UnknownRun, log, safe_text
from sureloop.events import Event, Replied, TextDelta, TextDiscarded
from sureloop.lowlevel import Observer, Query, State, Store, wake

BUSY_SECONDS = 0.5
LONGEST_BUSY_SECONDS = 5  # Between looks at a run that another process is driving.
LONGEST_RETRY_SECONDS = 60
MAX_SWEPT_AT_ONCE = 500


class Drafts(Observer):
    """The text so far of each reply that a model is writing in this process."""

    wants_text = True

    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}

    def of(self, run_id: str) -> str:
        return "".join(self._pieces.get(run_id, ()))

    def observe(self, event: Event, state: State) -> None:
        if isinstance(event, TextDelta):
            self._pieces.setdefault(event.run_id, []).append(event.text)
        elif isinstance(event, TextDiscarded | Replied):
            self._pieces.pop(event.run_id, None)

    def release(self, state: State) -> None:
        if state.events:
            self._pieces.pop(state.started.run_id, None)


class Background:
    """The tasks that drive a console's runs, so that no request has to stay open for one."""

    def __init__(
        self, store: Store, agents: Sequence[Agent[Any]], *, drives: bool, sweep_seconds: float
    ) -> None:
        self.store, self.drives, self.sweep_seconds = store, drives, sweep_seconds
        self.drafts = Drafts()
        self.agents = {
            agent.name: agent.using(store=store, on_event=[*agent.observers, self.drafts])
            for agent in agents
        }
        self.loop: asyncio.AbstractEventLoop | None = None
        self.stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._busy: Counter[str] = Counter()  # The runs that this process has tasks for.
        # By agent and run: how often it has been put off, and when to try it again.
        self._put_off_runs: dict[str, dict[str, tuple[int, float]]] = {n: {} for n in self.agents}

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
            await self.close_store()

    async def close_store(self) -> None:
        """A server that is ended by a signal runs no exit handlers, so nothing else would."""
        await _logged("close the store", self.store.close)

    def start(self) -> None:
        self.loop, self.stopping, self._tasks = asyncio.get_running_loop(), asyncio.Event(), set()
        self._busy.clear()
        for agent in self.agents.values() if self.drives else ():
            self._spawn("look for runs", partial(self._sweep, agent))

    def stop(self) -> None:
        """End streams and start nothing more. A cancelled driver lets its started write finish."""
        if not self.stopping.is_set():
            self.stopping.set()
            for task in self._tasks:
                task.cancel()

    def drive(self, agent: Agent[Any], run_id: str) -> None:
        """Drive a run if it is due. One that was interrupted never is."""
        self.take_up(agent, run_id, partial(wake, agent, run_id, patience=0))

    def resume(self, agent: Agent[Any], run_id: str, limits: Limits) -> None:
        """Drive a run that has stopped or failed, as a person has asked."""

        async def resume() -> Run[Any]:
            while True:
                try:
                    return await agent.resume(run_id, limits=limits)
                except RunBusy:  # No sweep would find this run, so wait for its conversation.
                    await asyncio.sleep(BUSY_SECONDS)
                    if (run := await agent.get(run_id)).status not in ("stopped", "failed"):
                        return run

        self.take_up(agent, run_id, resume)

    def take_up(
        self, agent: Agent[Any], run_id: str, verb: Callable[[], Awaitable[Run[Any]]]
    ) -> None:
        async def drive() -> None:
            try:
                run = await verb()
            except (RunBusy, UnknownRun):  # Another driver has it, or it has been deleted.
                self._put_off(agent, run_id, LONGEST_BUSY_SECONDS)
                return
            except Exception:
                self._put_off(agent, run_id, LONGEST_RETRY_SECONDS)
                raise
            finally:
                self._busy[run_id] -= 1
                if self._busy[run_id] <= 0:
                    del self._busy[run_id]
            if agent.on_pending and any(item.needs_person for item in run.pending):
                self._put_off(agent, run_id, LONGEST_BUSY_SECONDS)  # Its notification may be slow.
            if run.conversation:  # A request that came meanwhile found the conversation busy.
                queued = Query(conversation=run.conversation, agent=agent.name, status="running")
                for oldest in (await self.store.find(queued))[-1:]:
                    if oldest.id != run_id:
                        self.drive(agent, oldest.id)

        if self.drives:
            self._busy[run_id] += 1
            self._spawn(f"drive run {run_id}", drive)

    def _put_off(self, agent: Agent[Any], run_id: str, longest: float) -> None:
        """While the run stays due, keep each sweep from trying it, and logging its fault, anew."""
        runs = self._put_off_runs[agent.name]
        times = runs.get(run_id, (0, 0.0))[0]
        delay = clock.backoff(times, self.sweep_seconds, longest)
        runs[run_id] = times + 1, time.monotonic() + delay

    async def _sweep(self, agent: Agent[Any]) -> None:
        failures = 0
        while True:
            try:
                self._drive_due(agent, await agent.due())
                failures, pause = 0, self.sweep_seconds
            except Exception as error:
                log.warning("The console could not look for runs: %s", safe_text(error))
                failures += 1
                pause = clock.backoff(failures, self.sweep_seconds, LONGEST_RETRY_SECONDS)
            await asyncio.sleep(pause)

    def _drive_due(self, agent: Agent[Any], due: list[str]) -> None:
        now, before = time.monotonic(), self._put_off_runs[agent.name]
        put_off = self._put_off_runs[agent.name] = {key: before[key] for key in before.keys() & due}
        for run_id in due:
            ready = now >= put_off.get(run_id, (0, 0.0))[1] and run_id not in self._busy
            if ready and len(self._busy) < MAX_SWEPT_AT_ONCE:
                self.drive(agent, run_id)  # Not awaited, so that one long run delays no other.

    def _spawn(self, what: str, work: Callable[[], Awaitable[object]]) -> None:
        if not self.stopping.is_set():
            # An empty context keeps one person's request variables out of another's run.
            task = asyncio.create_task(_logged(what, work), context=Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


async def _logged(what: str, work: Callable[[], Awaitable[object]]) -> None:
    try:
        await work()
    except Exception as error:
        log.warning("The console could not %s: %s", what, safe_text(error))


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
