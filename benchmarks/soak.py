"""Kill workers with SIGKILL at random moments, then hold the store against a separate ledger.

Each worker starts runs, recovers those of the dead, approves, and settles writes in doubt by
looking them up. The ledger is a plain file that gets one line for each effect, and one for each
event once its commit has returned.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import multiprocessing
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

from sureloop import Agent, Context, DecisionError, RunBusy, tool
from sureloop.lowlevel import encode
from sureloop.models import Planner
from sureloop.stores import Query
from sureloop.testing import call

RUNS_AT_ONCE = 4  # In each worker.
# A worker records up to this many events, and is killed up to this long after the last of them.
# Time alone would let a busy machine kill workers that have done nothing yet.
LIFE_EVENTS, LIFE_SECONDS = 100, 0.03
DRAIN_SECONDS = 120
REQUIRED_ZERO = ("duplicate_effects", "misreported_effects", "lost_events", "stuck_runs")


class Ledger:
    def __init__(self, folder):
        self.folder = Path(folder)

    def add(self, book, line):
        """One system call, so a kill leaves the whole line or none of it."""
        file = os.open(self.folder / book, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, f"{line}\n".encode())
        os.close(file)

    def read(self, book):
        path = self.folder / book
        return path.read_text().splitlines() if path.exists() else []


async def over_the_network(ctx, line):
    await asyncio.sleep(random.uniform(0, 0.01))
    ctx.deps.add(f"effects-{ctx.metadata}", line)
    await asyncio.sleep(random.uniform(0, 0.01))
    return "Done."


@tool(effect="write")
async def charge(item: str, ctx: Context) -> str:
    """A service that charges whenever it is asked."""
    return await over_the_network(ctx, item)


@tool(effect="idempotent")
async def refund(item: str, ctx: Context) -> str:
    """A service that takes requests with the same key as one."""
    return await over_the_network(ctx, f"{item} {ctx.key}")


@tool(effect="read")
async def look() -> str:
    """A read."""
    return "Fine."


PLANS = {
    "parent": [
        [call("look"), call("charge", item="charge"), call("refund", item="refund")],
        [call("child", request="child")],
    ],
    "child": [[call("refund", item="child-refund"), call("charge", item="child-charge")]],
}


def follow(request):
    steps = PLANS[request.text][request.calls[-1].step if request.calls else 0 :]
    return steps[0] if steps else "Done."


def effects_of(ledger, run_id):
    """How often each item took effect. Requests that share a key count once."""
    lines = ledger.read(f"effects-{run_id}")
    keyed = {line for line in lines if " " in line}
    return Counter(line.split()[0] for line in (*keyed, *(x for x in lines if x not in keyed)))


def fingerprint(event):
    digest = hashlib.blake2b(encode(event).encode(), digest_size=8).hexdigest()
    return f"{event.run_id} {event.seq} {digest}"


def build(name, store, ledger):
    model, tools = Planner(follow), [look, charge, refund]
    child = Agent(f"{name}-child", model=model, tools=tools).as_tool("Delegate.", name="child")

    def committed(event):
        ledger.add("events", fingerprint(event))

    return Agent(
        name, model=model, tools=[*tools, child], store=store, deps=ledger, on_event=committed
    )


async def attend(agent, run_id, items):
    """Be the person for one waiting item. Other workers may be doing the same."""
    item = random.choice(items)
    with contextlib.suppress(DecisionError):
        if item.kind == "approval":
            return await agent.approve(run_id, item.id, by="soak")
        happened = item.args["item"] in effects_of(agent.deps, run_id)
        return await agent.settle(run_id, item.id, happened=happened, by="soak")


async def take_up_old_work(agent):
    """Move one unfinished run on, and say whether there was any."""
    waiting = await agent.store.find(Query(agent=agent.name, status="waiting"))
    due = await agent.due()
    for run_id in random.sample(due, min(len(due), 3)):
        with contextlib.suppress(RunBusy):
            await agent.resume(run_id)
    if waiting:
        run = random.choice(waiting)
        await attend(agent, run.id, run.pending)
    return bool(waiting or due)


async def keep_busy(agent):
    parent = os.getppid()
    while os.getppid() == parent:
        await take_up_old_work(agent)
        if not await agent.store.find(Query(agent=agent.name, status="waiting", offset=3, limit=1)):
            run_id = secrets.token_hex(8)
            with contextlib.suppress(RunBusy):
                await agent.run("parent", run_id=run_id, metadata=run_id)


def work(name, store, folder, ripe):
    events_left = random.randint(1, LIFE_EVENTS)

    def count(event):
        nonlocal events_left
        events_left -= 1
        if events_left == 0:
            ripe.send(True)

    async def main():
        agent = build(name, store, Ledger(folder))
        agent = agent.using(on_event=[agent.on_event, count])
        asyncio.get_running_loop().call_later(10, ripe.send, True)  # In case every run is stuck.
        await asyncio.gather(*(keep_busy(agent) for _ in range(RUNS_AT_ONCE)))

    asyncio.run(main())


def kill_at_random(kills, workers, *arguments):
    """Returns how many workers ended in any other way."""
    context = multiprocessing.get_context("fork")  # Imports would take most of a worker's life.
    working, doomed, failures = {}, {}, 0
    try:
        while kills:
            while len(working) + len(doomed) < workers:
                ripe, sender = context.Pipe(duplex=False)
                working[ripe] = context.Process(target=work, args=(*arguments, sender))
                working[ripe].start()
                sender.close()
            for ripe in wait(list(working), timeout=0.005):
                doomed[working.pop(ripe)] = time.monotonic() + random.uniform(0, LIFE_SECONDS)
            for worker in [w for w, at in doomed.items() if at <= time.monotonic()][:kills]:
                worker.kill()
                worker.join()
                failures += worker.exitcode != -signal.SIGKILL
                kills -= 1
                del doomed[worker]
    finally:
        for worker in (*working.values(), *doomed):
            worker.kill()
            worker.join()
    return failures


async def audit(agent, ledger):
    """Bring every run to its end, and count what is wrong."""
    deadline = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < deadline and await take_up_old_work(agent):
        await agent.recover()
    figures, stored = Counter(dict.fromkeys(REQUIRED_ZERO, 0)), set()
    runs = await agent.runs()
    for run in runs:
        tree = [run, *run.children]
        calls = [c for each in tree for c in each.calls if "item" in c.args]
        effects = effects_of(ledger, run.id)
        stored.update(fingerprint(event) for each in tree for event in each.events)
        figures["stuck_runs"] += any(each.status != "done" for each in tree)
        figures["duplicate_effects"] += effects.total() - len(effects)
        figures["misreported_effects"] += len(
            {c.args["item"] for c in calls if c.took_effect} ^ set(effects)
        )
        figures["effects"] += effects.total()
        figures["writes_in_doubt"] += sum(c.via == "settle" for c in calls)
        figures["retried_with_key"] += sum(c.attempts > 1 for c in calls)
    committed = set(ledger.read("events"))
    figures["lost_events"] = len(committed - stored)
    return {"runs": len(runs), "events": len(committed), **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--store", help="a path, or a PostgreSQL URL that ends in ?lease=1")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        name, store = f"soak-{secrets.token_hex(4)}", options.store or f"{folder}/runs.db"
        began = time.monotonic()
        failures = kill_at_random(options.kills, options.workers, name, store, folder)
        ledger = Ledger(folder)
        figures = asyncio.run(audit(build(name, store, ledger), ledger))
    figures |= {"failed_workers": failures, "seconds": round(time.monotonic() - began)}
    print(json.dumps({"kills": options.kills, "workers": options.workers, **figures}, indent=2))
    idle = not (figures["effects"] and figures["events"])
    return int(any([failures, idle, *(figures[name] for name in REQUIRED_ZERO)]))


if __name__ == "__main__":
    sys.exit(main())
