"""Telling Temporal of the runs that need a driver or a notification.

The journal is the outbox: the commit of a request or a decision also marks its run as due. So
whoever made it need not know of Temporal, or live a moment longer.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sureloop import Agent, clock
from sureloop.errors import RunBusy, SureloopError, log
from sureloop.lowlevel import Query, Summary
from sureloop.temporal.workflow import model_is_away

POLL_SECONDS = 0.5
SWEEP_SECONDS = 10
REMIND_SECONDS = 60  # In case Temporal has lost a workflow, or somebody has ended one.
REMIND_WAITING_SECONDS = 5  # A worker with a slower clock may have found the run not yet due.
STARTED_AT_ONCE = 16
FAILURES_SEEN = 1000  # The newest failed runs are searched for a model that was away,
FAILURE_SECONDS = 3600  # and an older failure than this is left for a person.


@dataclass
class _Told:
    updated: float  # The state of the run that Temporal was told of.
    wake: bool  # An open workflow may be older than that state.
    remind: float = REMIND_WAITING_SECONDS
    again: float = 0

    @staticmethod
    def of(run: Summary) -> "_Told":
        remind = REMIND_SECONDS if run.status == "running" else REMIND_WAITING_SECONDS
        return _Told(run.updated, run.seq > 1, remind)


class Relay:
    def __init__(self, agent: Agent[Any], start: Callable[[str, bool], Awaitable[None]]) -> None:
        self._agent, self._start = agent, start
        self._told: dict[str, _Told] = {}
        self._swept = -float("inf")
        self._strays: list[str] = []

    async def serve(self) -> None:
        """Every worker runs this, but only the one that holds the claim relays."""
        while True:
            try:
                claim = await self._agent.store.claim(f"the relay of {self._agent.name}")
                try:
                    while claim.held():
                        began = time.monotonic()
                        await self._look()
                        looked = time.monotonic() - began
                        await self._tell()
                        # A long backlog must leave this worker time to drive.
                        await asyncio.sleep(min(max(POLL_SECONDS, 2 * looked), SWEEP_SECONDS))
                finally:
                    await claim.release()
            except RunBusy:
                await asyncio.sleep(1)
            except SureloopError as error:
                log.warning("%s", error)
                await asyncio.sleep(5)

    async def _look(self) -> None:
        agent, now = self._agent, clock.now()
        due = await agent.store.find(Query(agent=agent.name, due=now, top_level=True))
        if agent.on_pending:
            due = await agent.store.find(Query(agent=agent.name, notify=now, top_level=True)) + due
        wanted = {run.id: _Told.of(run) for run in reversed(due)}
        if time.monotonic() > self._swept + SWEEP_SECONDS:
            self._swept = time.monotonic()
            self._strays = [run_id for run_id in await self._find_strays() if run_id not in wanted]
        wanted = {run_id: _Told(0, False) for run_id in self._strays} | wanted
        known, self._told = self._told, wanted
        for run_id in known.keys() & wanted.keys():
            if known[run_id].updated == wanted[run_id].updated:
                wanted[run_id] = known[run_id]

    async def _tell(self) -> None:
        todo = (item for item in self._told.items() if item[1].again <= time.monotonic())

        async def tell() -> None:
            for run_id, told in todo:
                await self._start(run_id, told.wake)
                told.wake, told.again = False, time.monotonic() + told.remind

        tellers = (tell() for _ in range(STARTED_AT_ONCE))
        for error in await asyncio.gather(*tellers, return_exceptions=True):
            if error:
                raise error

    async def _find_strays(self) -> list[str]:
        """The runs that are slower to find: a child changed, or a model failed outside a worker."""
        agent, recent = self._agent, clock.now() - FAILURE_SECONDS
        query = Query(agent=agent.name, status="failed", top_level=True, limit=FAILURES_SEEN)
        failed = await agent.store.find(query)
        away = [run.id for run in failed if model_is_away(run) and run.updated > recent]
        return away + await agent.due()
