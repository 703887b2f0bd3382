"""Runs on three workers, which are killed and frozen meanwhile, while PostgreSQL crashes and
restarts. It exits with 1 if a guarantee was broken.

Each run has a read, a write that a person decides on, and a write without approval. Every other
run also makes a deferred write, whose callback comes twice, and then sleeps on a timer.

    scripts/with-services .venv/bin/python benchmarks/fleet.py [--calm]
"""

import argparse
import asyncio
import os
import random
import secrets
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from sureloop import Agent, Context, Deferred, tool, wait
from sureloop.models import Planner, call
from sureloop.stores import Query
from sureloop.temporal import Fleet

WORKERS = 3
IN_PLAY = 150  # More would only queue, where no fault can reach them.
SLEEP_SECONDS = 2
MOVES_ON = ("approval", "external", "timer")  # The waits that this program or a worker will end.


async def effect(*words):
    """The outside world is a file, which takes a while to reach and a while to answer."""
    await asyncio.sleep(0.2)
    with open(os.environ["LEDGER"], "a") as ledger:
        print(*words, file=ledger)
    await asyncio.sleep(0.2)
    return "Done."


@tool(effect="read")
async def find_order(order: str) -> str:
    """Look an order up."""
    return f"Order {order} arrived broken."


@tool(effect="write")
async def refund(order: str, ctx: Context) -> str:
    """Refund an order."""
    return await effect(ctx.run_id, "refund")


@tool(effect="write", approval=False)
async def email(order: str, ctx: Context) -> str:
    """Tell the customer."""
    return await effect(ctx.run_id, "email")


@tool(effect="write", approval=False)
async def collect(order: str, ctx: Context) -> str:
    """Have the order collected. The carrier calls back, perhaps before this has returned."""
    await effect(ctx.run_id, "collect", ctx.key)
    raise Deferred


async def decide(request):
    await asyncio.sleep(0.5)
    plan = [call(name, order=request.text) for name in ("find_order", "refund", "email")]
    if int(request.text[-1]) % 2:
        plan[2:2] = call("collect", order=request.text), call("wait", seconds=SLEEP_SECONDS)
    return [*plan, "Dealt with."][len(request.calls)]


agent = Agent("shop", model=Planner(decide), tools=[find_order, refund, email, collect, wait])


def read_ledger():
    return [line.split() for line in Path(os.environ["LEDGER"]).read_text().splitlines()]


class Trial:
    def __init__(self, options):
        self.options, self.random = options, random.Random(options.seed)
        url = os.environ["SURELOOP_TEST_POSTGRES"]
        os.environ["SURELOOP_STORE"] = url + (f"?lease={options.lease}" if options.lease else "")
        os.environ["TEMPORAL_ADDRESS"] = os.environ["SURELOOP_TEST_TEMPORAL"]
        self.fleet = Fleet(queue=secrets.token_hex(4))
        self.workers, self.faults = [], Counter()
        self.workers_started, self.cpu = 0, None
        self.decisions = {}  # Those that the store acknowledged, by run.
        self.callbacks = Counter()  # The same, counted by run.

    async def start_worker(self):
        command = ["worker", f"{__file__}:agent", "--queue", self.fleet.queue]
        sureloop = Path(sys.executable).with_name("sureloop")
        log = self.options.log
        worker = await asyncio.create_subprocess_exec(sureloop, *command, stdout=log, stderr=log)
        self.workers_started += 1
        return worker

    async def until_workers_are_up(self):
        """A worker exits if the database is down as it starts, so the next fault waits for this."""
        log = Path(self.options.log.name)
        while log.read_text().count("Working for") < self.workers_started:
            assert all(worker.returncode is None for worker in self.workers), log.read_text()
            await asyncio.sleep(0.1)

    def cpu_seconds(self):
        stats = (Path(f"/proc/{worker.pid}/stat").read_text().split() for worker in self.workers)
        return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    async def submit(self):
        for first in range(0, self.options.runs, 10):
            while await agent.store.find(Query(status="running", limit=1, offset=IN_PLAY)):
                await asyncio.sleep(0.1)
            ten = range(first, min(first + 10, self.options.runs))
            await asyncio.gather(*(self.fleet.submit(agent, f"A-{n}") for n in ten))
            await asyncio.sleep(0 if self.options.calm else 10 / self.options.rate)

    async def decide_until_all_rest(self):
        async def one(item):
            verb = agent.approve if self.random.random() < 0.9 else agent.reject
            await verb(item.run_id, item.id, by="ann", drive=False)
            self.decisions[item.run_id] = "approved" if verb == agent.approve else "rejected"

        async def call_back(run_id, _, key):
            await agent.complete(key, "Collected.", drive=False)
            self.callbacks[run_id] += 1

        def callbacks_due():
            return [line for line in read_ledger() if line[2:] and self.callbacks[line[0]] < 2]

        async def all_rest():
            if callbacks_due():
                return False
            last = await agent.store.find(Query(limit=1, offset=self.options.runs - 1))
            if not last or await agent.store.find(Query(status="running", limit=1)):
                return False
            runs = await agent.store.find(Query())  # One snapshot, since runs move on.
            return not any(r.status == "running" or r.reason in MOVES_ON for r in runs)

        while not await all_rest():
            waiting = await agent.store.find(Query(pending=True))
            await asyncio.gather(*(one(r.pending[0]) for r in waiting if r.reason == "approval"))
            await asyncio.gather(*(call_back(*line) for line in callbacks_due()))
            await asyncio.sleep(0.2)

    async def do_harm(self):
        """One fault after another. A frozen worker stays so until its leases have ended."""
        loop, frozen = asyncio.get_running_loop(), None
        while True:
            for fault in ("kill", "freeze", "kill", "crash"):
                await asyncio.sleep(self.options.calm_seconds * self.random.uniform(0.5, 1.5))
                n = self.random.choice([n for n in range(WORKERS) if n != frozen])
                if fault == "kill":
                    self.workers[n].kill()
                    await self.workers[n].wait()
                    self.workers[n] = await self.start_worker()
                    await self.until_workers_are_up()
                elif fault == "freeze":
                    frozen, worker = n, self.workers[n]
                    worker.send_signal(signal.SIGSTOP)
                    loop.call_later(agent.store.lease + 2, thaw, worker)
                else:
                    restart = os.environ["SURELOOP_TEST_PG_CTL"], "restart", "--mode", "immediate"
                    process = await asyncio.create_subprocess_exec(*restart)
                    assert await process.wait() == 0
                self.faults[fault] += 1

    async def run(self):
        if await agent.store.find(Query(limit=1)):
            sys.exit("The store must be empty. Run this under scripts/with-services.")
        self.workers = [await self.start_worker() for _ in range(WORKERS)]
        try:
            await self.until_workers_are_up()
            began, cpu = time.monotonic(), self.cpu_seconds() if self.options.calm else 0
            async with asyncio.TaskGroup() as group:
                submitting = group.create_task(self.submit())
                if not self.options.calm:
                    harm = group.create_task(self.do_harm())
                    submitting.add_done_callback(lambda _: harm.cancel())
                deciding = group.create_task(self.decide_until_all_rest())
                await asyncio.wait([deciding], timeout=self.options.patience)
                submitting.cancel()
                deciding.cancel()
            seconds = time.monotonic() - began
            if self.options.calm:
                self.cpu = self.cpu_seconds() - cpu
            else:  # Whoever is still frozen gets the chance to misbehave.
                for worker in self.workers:
                    thaw(worker)
                await asyncio.sleep(3)
            self.faults["died unasked"] = sum(w.returncode is not None for w in self.workers)
        finally:
            for worker in self.workers:
                if worker.returncode is None:
                    worker.kill()
                await worker.wait()
        return seconds


def thaw(worker):
    if worker.returncode is None:
        worker.send_signal(signal.SIGCONT)


def audit(runs, decisions, callbacks, effects):
    """Count what must never happen, from the journal and the outside world."""
    wrong = Counter({"duplicate effects": sum(effects.values()) - len(effects)})
    for run in runs:
        decision, calls = decisions.get(run.id), {call.tool: call for call in run.calls}
        refund = calls.get("refund")
        acted = {"approved": ("ok", "unknown"), "rejected": ("rejected",)}.get(decision, ())
        recorded = [event.decision for event in run.events if event.type == "Decided"]
        wrong["runs left unfinished"] += run.status != "done" and run.reason != "unknown_outcome"
        wrong["lost decisions"] += recorded != [decision] or refund.outcome not in acted
        wrong["unapproved effects"] += decision != "approved" and (run.id, "refund") in effects
        wrong["lost callbacks"] += run.id in callbacks and calls["collect"].outcome != "ok"
        wrong["lost wake-ups"] += run.reason in ("external", "timer")
        wrong["timers that woke early"] += any(late < 0 for late in timer_lateness([run]))
        for name in ("refund", "email", "collect"):
            outcome = calls[name].outcome if name in calls else None
            disagrees = (outcome == "ok") != ((run.id, name) in effects)
            wrong["effects that the journal has wrong"] += outcome != "unknown" and disagrees
    return wrong


def wake_seconds(runs):
    """From each decision to the next event, which a worker makes."""
    return [
        after.at - event.at
        for run in runs
        for event, after in zip(run.events, run.events[1:], strict=False)
        if event.type == "Decided"
    ]


def timer_lateness(runs):
    for run in runs:
        timers = {
            e.call: e.until for e in run.events if e.type == "Suspended" and e.kind == "timer"
        }
        yield from (
            e.at - timers[e.call] for e in run.events if e.type == "Finished" and e.call in timers
        )


def was_taken_over(run):
    """Whether a worker resumed it straight after a worker's event that left it running."""
    in_the_middle = ("Resumed", "Configured", "Attempted", "Finished")
    return any(
        after.type == "Resumed" and event.type in in_the_middle and event.elapsed is not None
        for event, after in zip(run.events, run.events[1:], strict=False)
    )


def spread(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"median {cuts[49]:.2f} s, 99th percentile {cuts[98]:.2f} s"


async def main(options):
    trial = Trial(options)
    seconds = await trial.run()
    runs = await agent.runs()
    lines = read_ledger()
    wrong = audit(
        runs, trial.decisions, trial.callbacks, Counter(tuple(line[:2]) for line in lines)
    )
    wrong["runs lost"] = options.runs - len(runs)
    wrong["workers that died unasked"] = trial.faults.pop("died unasked")
    print(f"{len(runs)} runs in {seconds:.1f} s, {len(runs) / seconds:.1f} a second")
    print("faults:", dict(trial.faults))
    print("runs:", dict(Counter(run.reason or run.status for run in runs)))
    print(f"runs taken over: {sum(map(was_taken_over, runs))}")
    print(f"decisions: {len(trial.decisions)}, effects: {len(lines)}")
    print(f"callbacks: {trial.callbacks.total()}")
    print(f"from decision to worker: {spread(wake_seconds(runs))}")
    print(f"from a timer's time to its waking: {spread(timer_lateness(runs))}")
    if options.calm:
        print(f"workers' CPU: {1000 * trial.cpu / len(runs):.1f} ms a run")
    for what, count in wrong.items():
        print(f"{what}: {count}")
    return any(wrong.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--calm", action="store_true", help="no faults, and as fast as it goes")
    parser.add_argument("--rate", type=float, default=10, help="runs submitted each second")
    parser.add_argument("--calm-seconds", type=float, default=5, help="between faults")
    parser.add_argument("--lease", type=float, help="seconds; by default the store's own")
    parser.add_argument("--patience", type=float, default=900, help="seconds for it all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--log", type=argparse.FileType("w"), help="for the workers' messages")
    with tempfile.NamedTemporaryFile() as ledger, tempfile.NamedTemporaryFile() as log:
        os.environ["LEDGER"] = ledger.name
        parser.set_defaults(log=log)
        sys.exit(asyncio.run(main(parser.parse_args())))
