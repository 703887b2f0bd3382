"""Cutting waits short. Many share one timer, since most end long before it and never touch it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Self

FIRST_LOOK_SECONDS = 1
NEXT_LOOK_SECONDS = 2


class Stopped(Exception):
    """The watch ended a wait."""


class Wait:
    """A `with` block that the watch ends, like `asyncio.timeout`, by cancelling what it awaits."""

    __slots__ = ("_cancels", "_task", "_watch", "look_at", "stopped", "until")

    def __init__(self, watch: "Watch", until: float, *, interruptible: bool = False) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._watch, self._task, self._cancels = watch, task, task.cancelling()
        self.until, self.stopped = until, False
        self.look_at = time.monotonic() + FIRST_LOOK_SECONDS if interruptible else math.inf

    def __enter__(self) -> Self:
        self._watch.waits.add(self)
        self._watch.ring_by(min(self.until, self.look_at))
        return self

    def __exit__(self, *_: object) -> None:
        self._watch.waits.discard(self)
        # Unless somebody else has cancelled the task as well.
        if self.stopped and self._task.uncancel() <= self._cancels:
            raise Stopped from None

    def move(self, until: float) -> None:
        self.until = until
        self._watch.ring_by(until)

    def stop(self) -> None:
        self._watch.waits.discard(self)
        self.stopped = True
        self._task.cancel()


class Watch:
    """Ends each wait at its time, and an interruptible one also as soon as `interrupted()`.

    While one of those lasts it calls `look_up` now and then, for news from other processes.
    """

    def __init__(
        self,
        interrupted: Callable[[], bool] | None = None,
        look_up: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.waits: set[Wait] = set()
        self._interrupted, self._look_up = interrupted, look_up
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf
        self._looking: asyncio.Future[None] | None = None

    def ring_by(self, when: float) -> None:
        if when < self._rings_at:
            self._stop_timer()
            delay, self._rings_at = when - time.monotonic(), when
            self._timer = asyncio.get_running_loop().call_later(delay, self.ring, context=Context())

    def ring(self, _: object = None) -> None:
        self._stop_timer()
        now, interrupted = time.monotonic(), self._interrupted and self._interrupted()
        for wait in list(self.waits):
            if now >= wait.until or (interrupted and wait.look_at < math.inf):
                wait.stop()
            elif now >= wait.look_at:
                wait.look_at = now + NEXT_LOOK_SECONDS
                if self._look_up and (not self._looking or self._looking.done()):
                    self._looking = asyncio.ensure_future(self._look_up())
                    self._looking.add_done_callback(self.ring)
        self.ring_by(min((min(w.until, w.look_at) for w in self.waits), default=math.inf))

    def close(self) -> None:
        self._stop_timer()
        if self._looking:
            self._looking.cancel()
        self._interrupted = self._look_up = None  # Or their owner would wait for a collection.

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, math.inf
