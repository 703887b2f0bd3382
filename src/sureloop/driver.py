"""The driver: the one holder of a run, who appends to it and waits on its behalf."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from sureloop.concurrency import invoke
from sureloop.errors import StoreError
from sureloop.events import Event, Halted
from sureloop.history import History
from sureloop.journal import Journal
from sureloop.observers import TextRelay
from sureloop.state import State
from sureloop.watch import Stopped, Wait, Watch

if TYPE_CHECKING:
    from sureloop.agent import Agent

T = TypeVar("T")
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
        seconds: float,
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
        self._watch = Watch(self._must_stop, self._look_up)
        leaving.add_done_callback(self._watch.ring)
        self._descendants: dict[str, Journal] = {}
        self._zero = time.monotonic() - self.state.seconds
        self.deadline = self._zero + seconds

    def close(self) -> None:
        self.leaving.remove_done_callback(self._watch.ring)
        self._watch.close()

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
        object.__setattr__(event, "elapsed", math.ceil((time.monotonic() - self._zero) * 1e4) / 1e4)
        return event

    async def stop_at(self, limit: str) -> None:
        await self.record(Halted(status="stopped", reason=limit))

    async def fail(self, reason: str, detail: str) -> None:
        await self.record(Halted(status="failed", reason=reason, detail=detail))

    def check_interrupted(self) -> None:
        if self._must_stop():
            self.journal.check_claim()
            raise Interrupted

    def _must_stop(self) -> bool:
        return bool(
            self.leaving.done() or self.state.ended or self.out_of_time or self.journal.lost
        )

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
        loop = asyncio.get_running_loop()
        until, woken = min(time.monotonic() + timeout, self.deadline), None

        async def ending() -> Ending:
            try:
                return await invoke(function, *args, late=late), None
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:  # SystemExit too: whatever a tool does ends as a status.
                return None, error
            finally:
                if woken and not woken.done():
                    woken.set_result(None)

        # In a task of its own, so that it can be left behind if it ignores being cancelled.
        task = loop.create_task(ending())
        try:
            await asyncio.sleep(0)  # A function that awaits nothing is done by now.
            if not task.done():
                if not late:
                    self.check_interrupted()
                woken = loop.create_future()
                with suppress(Stopped), Wait(self._watch, until, interruptible=not late):
                    await woken
            if task.done():
                return task.result()
        finally:
            if task.cancel() and late:
                task.add_done_callback(lambda _: _hand_on(task, late))
        if not late or self.out_of_time:
            self.check_interrupted()
        return None, TimeoutError()

    async def attend_own(self, function: Callable[[T], Awaitable[Any]], argument: T) -> Ending:
        """`attend`, for our own code, which heeds a cancellation and so needs no task."""
        if self.journal.staged:
            await self.record()
        self.check_interrupted()
        try:
            with Wait(self._watch, self.deadline, interruptible=True):
                return await function(argument), None
        except Stopped:
            self.journal.check_claim()
            raise Interrupted from None
        except (Exception, SystemExit) as error:
            return None, error

    async def _look_up(self) -> None:
        with suppress(StoreError):  # The next append will say so, if the store is still away then.
            await self.journal.refresh()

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


def _hand_on(task: "asyncio.Task[Ending]", late: Callable[[Any], object]) -> None:
    if not task.cancelled() and not task.exception() and task.result()[1] is None:
        late(task.result()[0])
