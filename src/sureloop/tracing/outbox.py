"""Spans on their way out. Nothing here ever makes a run wait.

The SDK's batch processor would hold up exit for 30 s, and counts spans where backends count bytes.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from sureloop.errors import log, safe_text
from sureloop.lowlevel import spawn
from sureloop.tracing.spans import Span

MAX_QUEUED = 20_000
FULL_BATCH = 512
LINGER_SECONDS = 1.0  # To gather a batch.
EXIT_SECONDS = 3.0

_outboxes: "weakref.WeakSet[Outbox]" = weakref.WeakSet()


class Outbox:
    """A queue, and a thread for as long as there is something in it."""

    def __init__(self, send: Callable[[deque[Span]], None]) -> None:
        self._send = send  # Takes one batch off the queue, and raises if it did not arrive.
        self._reset()
        _outboxes.add(self)

    def _reset(self) -> None:
        self._queue: deque[Span] = deque()
        self._changed = threading.Condition()
        self._busy = self._hurry = self._lost = False
        self._complaints: set[str] = set()

    def put(self, spans: list[Span]) -> None:
        if len(self._queue) >= MAX_QUEUED:
            self._lose("the backend does not keep up.")
            return
        with self._changed:
            self._queue.extend(spans)
            if not self._busy:
                spawn(self._drain)
                self._busy = True
            elif len(self._queue) >= FULL_BATCH:
                self._changed.notify_all()

    def _drain(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._busy = self._hurry = False
                    self._changed.notify_all()
                    return
                self._changed.wait_for(
                    lambda: self._hurry or len(self._queue) >= FULL_BATCH, LINGER_SECONDS
                )
            try:
                self._send(self._queue)
            except Exception as error:
                self._lose(safe_text(error))

    def _lose(self, why: str) -> None:
        self._lost = True
        if why not in self._complaints:  # Once, rather than for every batch.
            self._complaints.add(why)
            log.warning("Some spans were not exported: %s", why)

    def flush(self, seconds: float) -> bool:
        """Whether all the spans since the last flush have arrived by then."""
        with self._changed:
            self._hurry = self._busy
            self._changed.notify_all()
            drained = self._changed.wait_for(lambda: not self._busy, seconds)
            lost, self._lost = self._lost, False
        return drained and not lost


@atexit.register
def _flush_all() -> None:
    deadline, outboxes = time.monotonic() + EXIT_SECONDS, list(_outboxes)
    for outbox in outboxes:
        outbox.flush(0)  # All at once, so that a dead backend costs a live one nothing.
    for outbox in outboxes:
        if not outbox.flush(deadline - time.monotonic()) and outbox._busy:
            outbox._lose(f"the backend had not taken them {EXIT_SECONDS:g} s into exit.")


def _reset_after_fork() -> None:
    for outbox in _outboxes:
        outbox._reset()


os.register_at_fork(after_in_child=_reset_after_fork)
