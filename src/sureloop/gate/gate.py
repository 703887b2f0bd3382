"""What the gate needs of one run, and how it waits for the application's functions."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sureloop import clock
from sureloop.errors import StoreError
from sureloop.gate.jobs import Job, Returned
from sureloop.journal.call import CallState
from sureloop.journal.journal import Journal
from sureloop.text import digest
from sureloop.tools import Context
from sureloop.tools.toolbox import Toolbox

POLL_SECONDS = 1  # How often a long wait looks in the store for a cancel.

Sources = dict[str, str | None]


class Interrupted(Exception):
    """The deadline, a cancel or the caller's leaving cut a step short. Nothing is lost by it."""


@dataclass(eq=False)
class Gate:
    journal: Journal
    toolbox: Toolbox
    deps: Any
    deadline: float = math.inf  # By `time.monotonic()`.
    leaving: "asyncio.Future[bool] | None" = None  # Done once the caller no longer waits.
    # Children that run at once share this, so that each sees the writes of the others.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    find_sources: Callable[[dict[str, Any]], Awaitable[Sources]] | None = None

    def __post_init__(self) -> None:
        self.state = self.journal.state

    @property
    def has_relatives(self) -> bool:
        state = self.state
        return bool(state.started.conversation or state.started.parent or state.delegations)

    async def untrusted(self, step: float = math.inf) -> bool:
        """Whether a model that works on this run had seen a stranger's text by this step."""
        after = self.state.untrusted_after
        if after is not None and step > after:
            return True
        journal = self.journal
        if not self.has_relatives:
            return False
        key, own = journal.keys.untrusted(), digest(journal.run_id)
        held = await journal.store.reserved(key, clock.now(), but=own)
        return held.total > 0

    def context(self, untrusted: bool, key: str = "", attempt: int = 1) -> Context[Any]:
        """A new context, which shares nothing that can be changed with any other."""
        started = self.state.started
        return Context(
            run_id=started.run_id,
            key=key,
            attempt=attempt,
            user=started.user,
            metadata=started.metadata or {},
            deps=self.deps,
            calls=self.state.call_views(),
            untrusted=untrusted,
        )

    async def context_of(self, call: CallState) -> Context[Any]:
        assert call.admitted is not None
        untrusted = await self.untrusted(call.step)
        return self.context(untrusted, call.admitted.key, max(call.attempts, 1))

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def left(self) -> bool:
        return bool(self.leaving and self.leaving.done())

    def check_interrupted(self) -> None:
        self.journal.check_claim()
        driving_an_ended_run = self.leaving and self.state.ended
        if self.left or self.out_of_time or driving_an_ended_run:
            raise Interrupted

    async def pause(self, seconds: float) -> None:
        await self.call(asyncio.sleep, seconds)

    async def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float = math.inf,
        late: Callable[[Returned], object] | None = None,
    ) -> Returned:
        """Call one of the application's functions, and wait for as long as the run allows.

        Only a write passes `late`. It is left to finish if the run is cancelled or the caller
        leaves, and if time runs out, `late` is told how it ends afterwards.
        """
        if not late:
            self.check_interrupted()
        until = min(time.monotonic() + timeout, self.deadline)
        job = Job(function, args, late)
        try:
            while True:
                left = until - time.monotonic()
                await job.wait(min(left, POLL_SECONDS), None if late else self.leaving)
                if job.returned or time.monotonic() >= until:
                    break
                if not late:
                    await self._poll()
        finally:
            job.abandon()
        returned = job.returned or Returned(error=TimedOut())
        if isinstance(returned.error, KeyboardInterrupt):
            raise returned.error
        if not job.returned and (self.out_of_time or not late):
            self.check_interrupted()
        elif isinstance(returned.error, asyncio.CancelledError) and not late:
            self.check_interrupted()  # The event loop may be shutting down.
        return returned

    async def _poll(self) -> None:
        self.check_interrupted()
        if self.leaving:
            if self.journal.staged:
                await self.journal.append()
            with suppress(StoreError):  # The next append says so, if the store is still away then.
                await self.journal.refresh()
            self.check_interrupted()


class TimedOut(TimeoutError):
    """The gate stopped waiting, so the function may still be running."""
