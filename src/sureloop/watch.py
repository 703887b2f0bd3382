"""Cutting a driver's waits short: when time is up, the run is cancelled or the caller leaves."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

# Only the store can tell that another process has cancelled the run.
FIRST_LOOK_SECONDS = 1
NEXT_LOOK_SECONDS = 2


@dataclass(eq=False, slots=True)
class Wait:
    """One thing that a driver is waiting for."""

    stop: Callable[[], object]
    until: float
    look_at: float  # Infinite for a write, which only its time can stop.
    stopped: bool = False


class Watch:
    """One timer for all of a driver's waits. Most end long before it, and so never touch it."""

    def __init__(
        self, look_up: Callable[[], Awaitable[None]], interrupted: Callable[[], bool]
    ) -> None:
        self._look_up, self._interrupted = look_up, interrupted
        self._waits: list[Wait] = []
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf
        self._looking: asyncio.Future[None] | None = None

    def add(self, stop: Callable[[], object], until: float, *, write: bool) -> Wait:
        """Call `stop` at most once, if the wait must end before it is removed."""
        look_at = math.inf if write else time.monotonic() + FIRST_LOOK_SECONDS
        self._waits.append(wait := Wait(stop, until, look_at))
        self._ring_by(min(until, look_at))
        return wait

    def remove(self, wait: Wait) -> None:
        self._waits.remove(wait)

    def ring(self, _: object = None) -> None:
        self._stop_timer()
        now = time.monotonic()
        for wait in self._waits:
            if wait.stopped:
                continue
            if now >= wait.until or (wait.look_at < math.inf and self._interrupted()):
                wait.stopped = True
                wait.stop()
                continue
            if now >= wait.look_at:
                wait.look_at = now + NEXT_LOOK_SECONDS
                if not self._looking or self._looking.done():
                    self._looking = asyncio.ensure_future(self._look_up())
                    self._looking.add_done_callback(self.ring)
            self._ring_by(min(wait.until, wait.look_at))

    def close(self) -> None:
        self._stop_timer()
        if self._looking:
            self._looking.cancel()
        del self._look_up, self._interrupted  # Or the run would stay until a garbage collection.

    def _ring_by(self, when: float) -> None:
        if when < self._rings_at:
            self._stop_timer()
            loop, self._rings_at = asyncio.get_running_loop(), when
            self._timer = loop.call_later(when - time.monotonic(), self.ring)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, math.inf
