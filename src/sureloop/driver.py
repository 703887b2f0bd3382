"""The driver: the one holder of a run, who appends to it and waits on its behalf."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sureloop.concurrency import invoke
from sureloop.errors import StoreError
from sureloop.events import Event, Halted
from sureloop.frozen import fill_in
from sureloop.history import History
from sureloop.journal import Journal
from sureloop.observers import TextRelay
from sureloop.state import State

if TYPE_CHECKING:
    from sureloop.agent import Agent

Ending = tuple[Any, BaseException | None]  # What a function returned, or else raised.


class Interrupted(Exception):
    """The deadline, a cancel or the caller's leaving cut a step short. Nothing is lost by it."""


class Driver:
    def __init__(
        self,
        agent: "Agent[Any]",
        journal: Journal,
        leaving: asyncio.Future[None],
        parent: "Driver | None",
        others: tuple[list[State], list[State]],
    ) -> None:
        self.agent, self.journal, self.state = agent, journal, journal.state
        self.leaving = leaving  # Done once the caller has stopped waiting for the run.
        self.parent = parent
        self.earlier, self.later = others
        self.toolbox = agent.toolbox
        self.fresh_args: dict[str, Any] = {}  # By call: just validated, so not validated again.
        self.history = History(self.earlier, self.state)
        listeners = [o for o in journal.observers if o.wants_text and parent is None]
        self.relay = TextRelay(listeners, self.state) if listeners else None
        self._alarm = _Alarm()
        leaving.add_done_callback(self._alarm.ring)
        self._descendants: dict[str, Journal] = {}
        self._zero = time.monotonic() - self.state.seconds

    def close(self) -> None:
        self.leaving.remove_done_callback(self._alarm.ring)
        self._alarm.stop()

    @cached_property
    def deadline(self) -> float:
        """Only `Resumed` changes the limits, and that comes before all else that a driver does."""
        return self._zero + self.state.limits.seconds

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def record(
        self, *events: Event, when: Callable[[], object] | None = None, ended_too: bool = False
    ) -> Awaitable[bool]:
        """Commit, unless the run was cancelled meanwhile or `when` has ceased to hold."""
        return self.journal.append(
            *map(self._timed, events),
            when=lambda: (ended_too or not self.state.ended) and (when is None or when()),
        )

    def stage(self, event: Event) -> None:
        """Record an event that can share a commit. `attend` commits it before anything is done."""
        if not self.state.ended:
            self.journal.stage(self._timed(event))

    def _timed(self, event: Event) -> Event:
        fill_in(event, "elapsed", math.ceil((time.monotonic() - self._zero) * 1e4) / 1e4)
        return event

    async def stop_at(self, limit: str) -> None:
        await self.record(Halted(status="stopped", reason=limit))

    async def fail(self, reason: str, detail: str) -> None:
        await self.record(Halted(status="failed", reason=reason, detail=detail))

    def check_interrupted(self) -> None:
        if self.leaving.done() or self.state.ended or self.out_of_time:
            raise Interrupted

    async def pause(self, seconds: float) -> None:
        await self.attend(asyncio.sleep, seconds)

    async def attend(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float = math.inf,
        late: Callable[[Any], object] | None = None,
    ) -> Ending:
        """Run a model's or a user's function for as long as the run allows.

        Only a write passes `late`. It is left to finish if the run is cancelled or the caller
        leaves, and if time runs out, `late` gets whatever it returns afterwards.
        """
        if self.journal.staged:
            await self.record()
        if not late:
            self.check_interrupted()
        loop, now = self._alarm.loop, time.monotonic()
        woken = loop.create_future()

        async def ending() -> Ending:
            try:
                return await invoke(function, *args, late=late), None
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:  # SystemExit too: whatever a tool does ends as a status.
                return None, error
            finally:
                _wake(woken)

        task = loop.create_task(ending())
        until, patience = min(now + timeout, self.deadline), 1
        look_at = math.inf if late else now + patience
        try:
            while now < until:
                await self._alarm.sleep(min(until, look_at) - now, woken)
                if task.done():
                    return task.result()
                if time.monotonic() >= look_at:  # Another process may have cancelled the run.
                    await self._look_up()
                    patience = min(patience * 2, 2)
                    look_at = time.monotonic() + patience
                if task.done():
                    return task.result()
                if not late:
                    self.check_interrupted()
                woken, now = loop.create_future(), time.monotonic()
        finally:
            if task.cancel() and late:
                task.add_done_callback(lambda _: _hand_on(task, late))
        if self.out_of_time:
            raise Interrupted
        return None, TimeoutError()

    async def _look_up(self) -> None:
        try:
            await self.journal.refresh()
        except StoreError:
            return  # The next append will say so, if the store is still away by then.
        self.journal.check_claim()

    async def kin(self) -> list[State]:
        """The runs whose writes this one must not repeat: its conversation and its tree."""
        root = self
        while root.parent:
            root = root.parent
        states = [*root.earlier, *root.later, root.state]
        for state in states:
            states += [await root._descendant(call.child or "") for call in state.delegations]
        return states

    async def _descendant(self, run_id: str) -> State:
        journal = self._descendants.setdefault(run_id, Journal(self.journal.store, run_id))
        if not journal.state.ended or journal.state.pending:
            await journal.refresh()
        return journal.state


class _Alarm:
    """One timer for all of a driver's waits. Most end long before it, and so never touch it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._sleepers: set[asyncio.Future[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def sleep(self, seconds: float, woken: "asyncio.Future[None]") -> None:
        """Wait until `woken` is done or `seconds` have passed, and perhaps less long."""
        when = self.loop.time() + seconds
        if not self._timer or when < self._timer.when():
            self.stop()
            self._timer = self.loop.call_at(when, self.ring)
        self._sleepers.add(woken)
        try:
            await woken
        finally:
            self._sleepers.discard(woken)

    def ring(self, _: object = None) -> None:
        self.stop()
        for woken in self._sleepers:
            _wake(woken)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _wake(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)


def _hand_on(task: "asyncio.Task[Ending]", late: Callable[[Any], object]) -> None:
    if not task.cancelled() and not task.exception() and task.result()[1] is None:
        late(task.result()[0])
