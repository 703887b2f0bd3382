"""Passing a run's events, and the text of its replies, to a stream as they come."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from sureloop.events import Event, TextDelta, TextDiscarded
from sureloop.journal.observers import Observer, guarded
from sureloop.journal.state import State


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

    def __init__(self, run_id: str, seen: int = 0) -> None:
        self.queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._run_id, self._seen = run_id, seen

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
