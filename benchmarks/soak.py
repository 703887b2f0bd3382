"""Kill workers with SIGKILL at random moments, then hold the store against a separate ledger.

Each worker starts runs and recovers those of the dead. It also plays the people, who act only on
what they have been notified of: they approve, edit, and settle writes in doubt by looking them up.
Half of the runs pay an invoice that other runs want to pay too, under a quorum and a shared budget.

The ledger is plain files. They get one line for each effect, each approval and each notification,
and one for each event once its commit has returned.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import logging
import multiprocessing
import os
import random
import re
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

from sureloop import Agent, Approval, Budget, Context, DecisionError, RunBusy, tool
from sureloop.lowlevel import encode
from sureloop.models import Planner
from sureloop.stores import Query
from sureloop.testing import call

RUNS_AT_ONCE = 4  # In each worker.
# A worker records up to this many events, and is killed up to this long after the last of them.
# Time alone would let a busy machine kill workers that have done nothing yet.
LIFE_EVENTS, LIFE_SECONDS = 100, 0.03
DRAIN_SECONDS = 120
MOST_WAITING = 6  # No run is started while this many wait.
PEOPLE, QUORUM = ("ann", "bob", "cy"), 2
INVOICES_PER_VENDOR, CENTS, EDITS, BUDGET = 3, 400, (300, 500), 700
REQUIRED_ZERO = (
    "duplicate_effects",
    "misreported_effects",
    "lost_events",
    "stuck_runs",
    "keys_used_twice",
    "budgets_passed",
    "paid_on_too_few_approvals",
    "paid_on_unseen_values",
    "unnotified_items",
)


class Ledger:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.name = self.folder.name  # Keys outlive a soak, in a store that is used again.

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


@tool(
    effect="write",
    approval=Approval(quorum=QUORUM, editable=["cents"]),
    once=lambda ctx, args: (ctx.deps.name, args.invoice),
    budgets=[
        Budget(
            "vendor",
            BUDGET,
            amount=lambda ctx, args: args.cents,
            per=lambda ctx, args: (ctx.deps.name, args.invoice // INVOICES_PER_VENDOR),
        )
    ],
)
async def pay(item: str, invoice: int, cents: int, ctx: Context) -> str:
    """A service that pays whenever it is asked."""
    return await over_the_network(ctx, f"{item}:{invoice}:{cents}")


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
    if request.text.isdigit():
        invoice = int(request.text)
        return "Done." if request.calls else call("pay", item="pay", invoice=invoice, cents=CENTS)
    steps = PLANS[request.text][request.calls[-1].step if request.calls else 0 :]
    return steps[0] if steps else "Done."


def effects_of(ledger, run_id):
    """How often each item took effect. Requests that share a key count once."""
    lines = ledger.read(f"effects-{run_id}")
    keyed = {line for line in lines if " " in line}
    return Counter(
        re.split("[ :]", line)[0] for line in (*keyed, *(x for x in lines if x not in keyed))
    )


def fingerprint(event):
    digest = hashlib.blake2b(encode(event).encode(), digest_size=8).hexdigest()
    return f"{event.run_id} {event.seq} {digest}"


def build(name, store, ledger):
    model, tools = Planner(follow), [look, charge, refund, pay]
    child = Agent(f"{name}-child", model=model, tools=tools).as_tool("Delegate.", name="child")

    def committed(event):
        ledger.add("events", fingerprint(event))

    async def notify(run, item):
        await asyncio.sleep(random.uniform(0, 0.005))
        if random.random() < 0.005:
            raise ConnectionError
        ledger.add(f"notices-{run.id}", notice_of(item))

    listeners = {"on_event": committed, "on_pending": notify}
    return Agent(name, model=model, tools=[*tools, child], store=store, deps=ledger, **listeners)


def notice_of(item):
    return f"{item.id} {item.since}"


def was_notified(ledger, run_id, item):
    return notice_of(item) in ledger.read(f"notices-{run_id}")


async def decide(agent, run_id, items):
    """Be a person for one waiting item. Other workers may be doing the same."""
    item, by = random.choice(items), random.choice(PEOPLE)
    if not was_notified(agent.deps, run_id, item):
        return await asyncio.sleep(0.005)
    with contextlib.suppress(DecisionError):
        if item.kind == "approval" and item.tool == "pay":
            await asyncio.sleep(random.uniform(0, 0.02))  # Meanwhile another may edit the values.
            cents = random.choice(EDITS) if random.random() < 0.25 else None
            agent.deps.add(f"approvals-{run_id}", f"{by} {cents or item.args['cents']}")
            return await agent.approve(run_id, item.id, by=by, args=cents and {"cents": cents})
        if item.kind == "approval":
            return await agent.approve(run_id, item.id, by=by)
        happened = item.args["item"] in effects_of(agent.deps, run_id)
        return await agent.settle(run_id, item.id, happened=happened, by=by)


async def take_up_old_work(agent):
    """Move one unfinished run on, and say whether there was any."""
    waiting = await agent.store.find(Query(agent=agent.name, status="waiting"))
    due = await agent.due()
    for run_id in random.sample(due, min(len(due), 3)):
        with contextlib.suppress(RunBusy):
            await agent.resume(run_id)
    if waiting:
        run = random.choice(waiting)
        await decide(agent, run.id, run.pending)
    return bool(waiting or due)


async def keep_busy(agent):
    parent = os.getppid()
    while os.getppid() == parent:
        await take_up_old_work(agent)
        too_many = Query(agent=agent.name, status="waiting", offset=MOST_WAITING, limit=1)
        if not await agent.store.find(too_many):
            run_id = secrets.token_hex(8)
            text = random.choice(["parent", str(next_invoice(agent.deps))])
            with contextlib.suppress(RunBusy):
                await agent.run(text, run_id=run_id, metadata=run_id)


def next_invoice(ledger):
    """One of the current vendor's few. The vendor changes after every so many requests."""
    ledger.add("requests", "")
    vendor = (ledger.folder / "requests").stat().st_size // 12
    return vendor * INVOICES_PER_VENDOR + random.randrange(INVOICES_PER_VENDOR)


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
        figures["unnotified_items"] += sum(not was_notified(ledger, run.id, p) for p in run.pending)
        figures["notifications"] += len(ledger.read(f"notices-{run.id}"))
    figures.update(audit_payments(ledger, [run for run in runs if run.text.isdigit()]))
    committed = set(ledger.read("events"))
    figures["lost_events"] = len(committed - stored)
    return {"runs": len(runs), "events": len(committed), **figures}


def audit_payments(ledger, runs):
    figures, invoices, spent = Counter(), Counter(), Counter()
    for run in runs:
        approvals = [line.split() for line in ledger.read(f"approvals-{run.id}")]
        for line in ledger.read(f"effects-{run.id}"):
            _, invoice, cents = line.split(":")
            invoices[invoice] += 1
            spent[int(invoice) // INVOICES_PER_VENDOR] += int(cents)
            saw_these_values = {by for by, seen in approvals if seen == cents}
            figures["paid_on_too_few_approvals"] += len({by for by, _ in approvals}) < QUORUM
            figures["paid_on_unseen_values"] += len(saw_these_values) < QUORUM
            figures["paid_after_an_edit"] += int(cents) != CENTS
        figures["refused_by_key"] += sum(c.outcome == "repeated" for c in run.calls)
        figures["refused_by_budget"] += sum(c.outcome == "denied" for c in run.calls)
    figures["payments"] = invoices.total()
    figures["keys_used_twice"] = invoices.total() - len(invoices)
    figures["budgets_passed"] = sum(cents > BUDGET for cents in spent.values())
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--store", help="a path, or a PostgreSQL URL that ends in ?lease=1")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The channel fails on purpose.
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
