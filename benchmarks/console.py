"""How long the console's pages take, over HTTP on loopback, with many runs in the store.

The store is filled with copies of real runs of the support desk. One in twenty waits.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import aiohttp
import uvicorn

from sureloop import Agent, Limits, tool
from sureloop.cli.serve import listen
from sureloop.console import Console, Person
from sureloop.demos import support
from sureloop.models import Planner, call
from sureloop.stores import Query

TARGET_MS = 100
USERS = 1_000


@tool(effect="read")
async def read_line(number: int) -> str:
    """Read one line."""
    return f"Line {number} of a long report. " * 10


async def fill(agent, count):
    store, samples = agent.store, {}
    for request in support.REQUESTS:
        run = await agent.run(request, user="sample")
        [summary] = await store.find(Query(prefix=run.id))
        samples[run.status] = summary, await store.read(run.id)
    for n in range(count):
        summary, rows = samples["waiting" if n % 20 == 0 else "done"]
        run_id = f"{n:016x}"
        pending = tuple(replace(item, run_id=run_id) for item in summary.pending)
        created = summary.created - (count - n) * 60
        copy = replace(summary, id=run_id, user=f"u{n % USERS}", pending=pending, created=created)
        await store.append(run_id, 1, rows, summary=copy, durable=False, claim=None)


async def long_run(store, steps):
    def decide(request):
        done = len(request.calls)
        return call("read_line", number=done) if done < steps - 1 else "Read."

    reader = Agent("reader", model=Planner(decide), tools=[read_line], store=store)
    return (await reader.run("Read the report", limits=Limits(steps=steps))).id


def identify(request):
    user = request.headers.get("x-user")
    return user or Person("lead", sees="all", decides="all")


async def measure(session, path, user, repeats):
    """Median and worst wall time, and mean CPU time of client and server together, in ms."""
    walls, cpu = [], 0.0
    for _ in range(repeats + 1):
        began, used = time.perf_counter(), time.process_time()
        async with session.get(path, headers={"x-user": user}, raise_for_status=True) as response:
            await response.read()
        cpu += time.process_time() - used if walls else 0  # The first compiles the template.
        walls.append((time.perf_counter() - began) * 1000)
    return statistics.median(walls[1:]), max(walls[1:]), cpu * 1000 / repeats


async def main(options, folder):
    agent = support.agent.using(
        store=options.store or folder / "runs.db", deps=support.Desk.create(folder)
    )
    await fill(agent, options.runs)
    lists = [
        ("Inbox", "/", ""),
        ("Inbox of one user", "/", "u20"),
        ("Runs", "/runs", ""),
        ("Runs of one user", "/runs", "u7"),
        ("Runs, by status", "/runs?status=waiting", ""),
        ("Runs, by status and user", "/runs?status=done&user=u20", ""),
        ("Runs, last page", f"/runs?page={max(options.runs // 25, 1)}", ""),
        ("Runs, an agent with none", "/runs?agent=nobody", ""),
        ("Runs, dates with none", "/runs?until=2001-01-01", ""),
    ]
    others = [
        ("Failure patterns", "/patterns", ""),
        ("A run of 10 steps", f"/runs/{await long_run(agent.store, 10)}", ""),
        ("A run of 1,000 steps", f"/runs/{await long_run(agent.store, 1000)}", ""),
    ]
    server = uvicorn.Server(uvicorn.Config(Console(agent, identify=identify), log_level="error"))
    listener = listen("127.0.0.1", 0)
    serving, slow = asyncio.create_task(server.serve([listener])), []
    print(f"{options.runs:,} runs\n{'':28}{'median':>8}{'worst':>8}{'CPU':>8}  (ms)")
    async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
        for name, path, user in lists + others:
            median, worst, cpu = await measure(session, path, user, options.repeats)
            print(f"{name:28}{median:8.1f}{worst:8.1f}{cpu:8.1f}")
            if median > TARGET_MS and (name, path, user) in lists:
                slow.append(name)
    server.should_exit = True
    await serving
    return f"Over {TARGET_MS} ms: {'; '.join(slow)}" if slow else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--store", help="An empty store to fill. By default a temporary file.")
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(asyncio.run(main(parser.parse_args(), Path(scratch))))
