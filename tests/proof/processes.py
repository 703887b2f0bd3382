"""Simulated processes, which go from one stop to the next only when the state machine says so.

A process stops before and after every commit, around every claim, and wherever the application's
own code would take time. Between two moves nothing runs and no timer fires, so an example goes the
same way each time.
"""

import asyncio
import selectors
from contextvars import ContextVar, copy_context
from dataclasses import dataclass

from sureloop import RunBusy, StoreError
from sureloop.lowlevel import Store, decode
from sureloop.testing.mortal import Crash

PROCESS = ContextVar("process", default=None)


class Scheduler(selectors.DefaultSelector):
    """An event loop whose time stands still, and which stops when every task is waiting."""

    def __init__(self):
        super().__init__()
        self.now, self.store_calls, self.stop_when_idle = 0, 0, False
        self.loop = asyncio.SelectorEventLoop(self)
        self.loop.time = lambda: self.now
        self.loop.set_task_factory(self.new_task)

    def new_task(self, loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        if process := PROCESS.get():
            process.tasks.add(task)
            task.add_done_callback(process.forget)
        return task

    def select(self, timeout=None):
        if timeout != 0 and self.stop_when_idle and not self.store_calls:
            self.loop.stop()
            return []
        events = super().select(timeout)
        if timeout and not events:  # The store has timers of its own.
            self.now += timeout
        return events

    def run_until_idle(self, seconds=0):
        self.now += seconds
        self.stop_when_idle = True
        self.loop.run_forever()
        self.stop_when_idle = False

    async def counted(self, store_call):
        self.store_calls += 1
        try:
            return await store_call
        finally:
            self.store_calls -= 1


@dataclass
class Lease:
    process: "Process"
    claim: object
    lost: bool = False

    def held(self):
        return not self.lost and self.claim.held()

    async def release(self):
        try:
            await self.process.stop("letting go")
        finally:
            await self.lose()

    async def lose(self):
        if not self.lost:
            self.lost = True
            await self.process.scheduler.counted(self.claim.release())


@Store.register
class Process:
    """The tasks of one process, and its view of the store."""

    def __init__(self, scheduler, world, version):
        self.scheduler, self.world, self.version = scheduler, world, version
        self.tasks, self.stops, self.leases = set(), {}, []
        self.died = False
        self.outage = None  # Whether its next commit fails "before" or "after" it is stored.

    def start(self, coroutine):
        context = copy_context()
        context.run(PROCESS.set, self)
        task = context.run(self.scheduler.loop.create_task, coroutine)
        self.scheduler.run_until_idle()
        return task

    @property
    def busy(self):
        return bool(self.stops or self.tasks)

    def forget(self, task):
        self.tasks.remove(task)
        if self.died and not task.cancelled():
            task.exception()  # Nobody else will look at the Crash.

    def move(self, choices, until=None):
        """Pass one stop for each choice, but stay at the place `until`."""
        naps = 0
        for choice in choices:
            if not self.busy or until in self.stops.values() or naps == 3:
                return
            if stops := list(self.stops):
                stops[choice % len(stops)].set_result(choice)
            naps += not stops
            self.scheduler.run_until_idle(0 if stops else 0.3)

    async def stop(self, place=""):
        """Wait here, and return the machine's choice of what happens next."""
        self.check_alive()
        choice = asyncio.get_running_loop().create_future()
        self.stops[choice] = place
        try:
            await choice
        finally:
            del self.stops[choice]
        self.check_alive()
        return choice.result()

    def check_alive(self):
        if self.died:
            raise Crash

    def kill(self):
        self.died = True
        self.move([0] * 100)

    async def lose_claims(self):
        for lease in self.leases:
            await lease.lose()

    # The store.

    async def append(self, run_id, seq, rows, *, claim, **options):
        events = [decode(row, run_id, n) for n, row in enumerate(rows, seq)]
        await self.stop(f"before {events[-1].type}" if events else "")
        if claim and claim.lost:  # This is what a store with leases promises.
            raise RunBusy("Fenced.")
        self.fail_if("before")
        append = self.__getattr__("append")
        if appended := await append(run_id, seq, rows, claim=claim and claim.claim, **options):
            for event in events:
                self.world.committed(event)
        await self.stop("after a commit")
        self.fail_if("after")
        return appended

    def fail_if(self, moment):
        if self.outage == moment:
            self.outage = None
            raise StoreError("The connection was lost.")

    async def claim(self, key):
        await self.stop()
        self.leases.append(lease := Lease(self, await self.__getattr__("claim")(key)))
        return lease

    def __getattr__(self, name):
        self.check_alive()
        found = getattr(self.world.store, name)
        if not callable(found):
            return found
        return lambda *args, **options: self.scheduler.counted(found(*args, **options))
