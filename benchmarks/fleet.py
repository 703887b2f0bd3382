"""Runs with approvals and writes on three workers, which are killed and frozen meanwhile, while
PostgreSQL crashes and restarts. It exits with 1 if a guarantee was broken.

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

from sureloop import Agent, Context, tool
from sureloop.models import Planner, call
from sureloop.stores import Query
from sureloop.temporal import Fleet

WORKERS = 3
IN_PLAY = 150  # More would only queue, where no fault can reach them.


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


async def decide(request):
    await asyncio.sleep(0.5)
    plan = ["find_order", "refund", "email"][len(request.messages) // 2 :]
    return call(plan[0], order=request.messages[0].text) if plan else "Dealt with."


agent = Agent("shop", model=Planner(decide), tools=[find_order, refund, email])


class Trial:
    def __init__(self, options):
        self.options, self.random = options, random.Random(options.seed)
        url = os.environ["SURELOOP_TEST_POSTGRES"]
        os.environ["SURELOOP_STORE"] = url + (f"?lease={options.lease}" if options.lease else "")
        os.environ["TEMPORAL_ADDRESS"] = os.environ["SURELOOP_TEST_TEMPORAL"]
        self.fleet = Fleet(queue=secrets.token_hex(4))
        self.workers, self.faults = [], Counter()
        self.cpu = None
        self.decisions = {}  # Those that the store acknowledged, by run.

    async def start_worker(self):
        command = ["worker", f"{__file__}:agent", "--queue", self.fleet.queue]
        sureloop = Path(sys.executable).with_name("sureloop")
        log = self.options.log
        return await asyncio.create_subprocess_exec(sureloop, *command, stdout=log, stderr=log)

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

        async def all_rest():
            last = await agent.store.find(Query(limit=1, offset=self.options.runs - 1))
            if not last or await agent.store.find(Query(status="running", limit=1)):
                return False
            runs = await agent.store.find(Query())  # One snapshot, since runs move on.
            return not any(r.status == "running" or r.reason == "approval" for r in runs)

        while not await all_rest():
            waiting = await agent.store.find(Query(pending=True))
            await asyncio.gather(*(one(r.pending[0]) for r in waiting if r.reason == "approval"))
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
            while Path(self.options.log.name).read_text().count("Working for") < WORKERS:
                assert all(worker.returncode is None for worker in self.workers)
                await asyncio.sleep(0.1)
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


def audit(runs, decisions, effects):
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
        for name in ("refund", "email"):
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


async def main(options):
    trial = Trial(options)
    seconds = await trial.run()
    runs = await agent.runs()
    lines = Path(os.environ["LEDGER"]).read_text().splitlines()
    wrong = audit(runs, trial.decisions, Counter(tuple(line.split()) for line in lines))
    wrong["runs lost"] = options.runs - len(runs)
    wrong["workers that died unasked"] = trial.faults.pop("died unasked")
    wakes = statistics.quantiles(wake_seconds(runs), n=100, method="inclusive")
    resumes = [sum(event.type == "Resumed" for event in run.events) for run in runs]
    print(f"{len(runs)} runs in {seconds:.1f} s, {len(runs) / seconds:.1f} a second")
    print("faults:", dict(trial.faults))
    print("runs:", dict(Counter(run.reason or run.status for run in runs)))
    print(f"runs taken over: {sum(count > 2 for count in resumes)}")
    print(f"decisions: {len(trial.decisions)}, effects: {len(lines)}")
    print(f"from decision to worker: median {wakes[49]:.2f} s, 99th percentile {wakes[98]:.2f} s")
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
