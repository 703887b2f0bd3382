"""Those who listen to a run as its events are recorded."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sureloop.errors import describe, log
from sureloop.events import Event, TextDelta, TextDiscarded
from sureloop.state import State

LISTENER_SECONDS = 10


class Observer:
    """An `on_event` that needs more than the event. It runs inline, so it must not block."""

    wants_text = False  # Whether to stream replies, and pass TextDelta and TextDiscarded too.

    def origin(self) -> dict[str, str]:
        """What to record in `Started.origin`. Called in the context of whoever starts the run."""
        return {}

    def observe(self, event: Event, state: State) -> Any:
        """Called after the commit, in the task that goes on to act. It may be async."""

    def release(self, state: State) -> None:
        """Called when this process stops driving the run, for whatever reason."""


Listener = Callable[[Event], Any] | Observer
OnEvent = Listener | Sequence[Listener] | None


@dataclass
class _Function(Observer):
    function: Callable[[Event], Any]

    def observe(self, event: Event, state: State) -> Any:
        return self.function(event)


def as_observers(on_event: OnEvent) -> tuple[Observer, ...]:
    listeners = on_event if isinstance(on_event, Sequence) else [on_event] if on_event else []
    return tuple(x if isinstance(x, Observer) else _Function(x) for x in listeners)


def guarded(method: Callable[..., Any], *args: Any) -> Any:
    """A listener's fault is logged, and never the run's."""
    try:
        return method(*args)
    except Exception as error:
        log.warning("on_event raised %s", describe(error))


async def publish(observers: Sequence[Observer], event: Event, state: State) -> None:
    for observer in observers:
        if inspect.isawaitable(rest := guarded(observer.observe, event, state)):
            try:
                await asyncio.wait_for(rest, LISTENER_SECONDS)
            except Exception as error:
                log.warning("on_event raised %s", describe(error))


@dataclass
class TextRelay:
    """Passes one reply's text on as it arrives."""

    observers: Sequence[Observer]
    state: State
    written: bool = False

    def write(self, text: str) -> None:
        if text:
            self.written = True
            self._send(TextDelta(run_id=self.state.started.run_id, text=text))

    def discard(self) -> None:
        if self.written:
            self.written = False
            self._send(TextDiscarded(run_id=self.state.started.run_id))

    def _send(self, event: Event) -> None:
        for observer in self.observers:
            guarded(observer.observe, event, self.state)


class Feed(Observer):
    """Queues one run's events for `Agent.stream`, with those that other processes recorded."""

    wants_text = True

    def __init__(self, run_id: str) -> None:
        self.queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._run_id = run_id
        self._seen = 0

    def observe(self, event: Event, state: State) -> None:
        if event.run_id == self._run_id:
            self._catch_up(state, event.seq)
            if not event.seq:
                self.queue.put_nowait(event)

    def release(self, state: State) -> None:
        if state.events and state.started.run_id == self._run_id:
            self._catch_up(state, len(state.events))

    def _catch_up(self, state: State, until: int) -> None:
        for event in state.events[self._seen : until]:
            self.queue.put_nowait(event)
        self._seen = max(self._seen, until)
