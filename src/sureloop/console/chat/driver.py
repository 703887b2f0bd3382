"""Driving a run on behalf of one open response, so that closing the response stops it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sureloop import Agent, Run, clock
from sureloop.console.background import Background
from sureloop.errors import RunBusy
from sureloop.events import Event, Resumed, TextDelta, TextDiscarded
from sureloop.lowlevel import Journal, Observer, State, cancel_means_stop, wake


class ChatDriver(Observer):
    """Drives one run among the console's background tasks, and hears its text as it is written."""

    wants_text = True

    def __init__(self, background: Background, agent: Agent[Any], run_id: str) -> None:
        self.run_id, self._background = run_id, background
        self._agent = agent.using(on_event=[*agent.observers, self])
        self._task: asyncio.Task[Run[Any]] | None = None
        self._stopped = False
        self.active = False
        self.drafts: dict[int, list[str]] = defaultdict(list)  # By the number of the reply.
        self.news = asyncio.Event()
        self.recorded = False  # Whether an event was recorded, as opposed to only streamed text.

    def observe(self, event: Event, state: State) -> None:
        if isinstance(event, TextDelta):
            self.drafts[len(state.turns)].append(event.text)
        elif isinstance(event, TextDiscarded):
            self.drafts.clear()
        else:
            self.recorded = True
        self.news.set()

    @contextmanager
    def after(self) -> Iterator[None]:
        """Drive the run after the `with` block, which records a message or a decision.

        The driver is registered first. Otherwise a sweep might drive the run, out of Stop's reach.
        """
        succeeded: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

        async def drive() -> Run[Any]:
            try:
                if await asyncio.shield(succeeded):
                    return await self._drive()
                return await wake(self._agent, self.run_id, patience=0)  # A part may be recorded.
            finally:
                self.active, self.recorded = False, True
                self.news.set()

        self.active = self._background.drives
        self._background.take_up(self._agent, self.run_id, drive)
        try:
            yield
        except BaseException:
            succeeded.set_result(False)
            raise
        succeeded.set_result(True)

    def stop(self) -> None:
        """Stop the run as `interrupted`. A write that has started finishes first."""
        if self._task and not self._background.stopping.is_set():
            self._stopped = True
            self._task.cancel()

    async def _drive(self) -> Run[Any]:
        with cancel_means_stop():
            self._task = task = asyncio.create_task(self._resume_when_free())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:  # The server is shutting down.
            unfinished = not self._stopped and task.cancel()
            await asyncio.wait([task])
            if unfinished:  # Nobody asked for it to stop, so leave it for the next server.
                journal = await Journal(self._agent.store, self.run_id).load()
                await journal.append(Resumed(limits={}), when=lambda: journal.state.interrupted)
            raise
        return await self._agent.get(self.run_id) if task.cancelled() else task.result()

    async def _resume_when_free(self) -> Run[Any]:
        failures = 0
        while True:
            try:
                return await self._agent.resume(self.run_id)
            except RunBusy:  # The driver from before a reload may still be finishing a write.
                await asyncio.sleep(clock.backoff(failures, 0.02, 0.5))
                failures += 1
            run = await self._agent.get(self.run_id)
            if run.status not in ("running", "stopped"):
                return run
