"""The CPU time of `sureloop report` on a store of many runs, and of an eval's own work."""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from sureloop import Agent
from sureloop.demos import support
from sureloop.evals import Case, Suite, evaluate
from sureloop.models import Planner
from sureloop.stores import Query


async def fill(agent, count):
    """Copies of real runs of the support desk."""
    for request in support.REQUESTS:
        await agent.run(request)
    samples = [(run, await agent.store.read(run.id)) for run in await agent.store.find(Query())]
    for n in range(count - len(samples)):
        summary, rows = samples[n % len(samples)]
        copy = replace(summary, id=f"{n:016x}", seconds=n % 997 / 100)
        await agent.store.append(copy.id, 1, rows, summary=copy, durable=False, claim=None)


async def main(runs, cases):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        await fill(support.agent.using(store=store, deps=support.Desk.create(folder)), runs)
        command = [Path(sys.executable).with_name("sureloop"), "report", "--store", store]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        spent = os.times()
        print(f"report on {runs:,} runs: {spent.children_user + spent.children_system:.2f} s CPU")

        agent = Agent("greeter", model=Planner(lambda _: "Hello."), store=store)
        suite = Suite("many", agent, [Case(f"Greet {n}", facts="hello") for n in range(cases)])
        began = time.process_time()
        (await evaluate(suite)).require()
        each = (time.process_time() - began) / cases * 1000
        print(f"eval of {cases:,} one-step cases: {each:.2f} ms CPU a trial")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--cases", type=int, default=2_000)
    asyncio.run(main(**vars(parser.parse_args())))
