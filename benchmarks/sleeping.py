"""What 100,000 sleeping runs cost a server, and how late they wake when 100 a second fall due.

    .venv/bin/python benchmarks/sleeping.py
    scripts/with-services --no-temporal .venv/bin/python benchmarks/sleeping.py --postgres

The server is a FastAPI application with the console mounted, in a process of its own. It is
measured while idle, first on the empty store and then on the full one. Every run is a real one,
whose model has called `wait`. The figures come from /proc, so this needs Linux.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from sureloop import Agent, wait
from sureloop.models import Planner, call
from sureloop.stores import Query

STARTED_AT_ONCE = 100
MONTH = 30 * 86_400


async def decide(request):
    """The request is the time at which to wake."""
    return "Awake." if request.calls else call("wait", seconds=float(request.text) - time.time())


agent = Agent("sleeper", model=Planner(decide), tools=[wait])


def serve():
    import uvicorn
    from fastapi import FastAPI

    from sureloop.console import Console

    app = FastAPI()
    Console(agent).mount(app, "/agents")
    uvicorn.run(app, host="127.0.0.1", port=0, log_level="info")


@contextmanager
def server():
    with subprocess.Popen(
        [sys.executable, __file__, "--serve"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            if not any("Uvicorn running" in line for line in process.stderr):
                sys.exit("The server did not start.")
            yield Path(f"/proc/{process.pid}")
        finally:
            process.terminate()


def cpu_seconds(process):
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def megabytes(process):
    return round(
        int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6, 1
    )


async def idle(process, seconds):
    await asyncio.sleep(2)  # The first sweep opens the store.
    before = cpu_seconds(process)
    await asyncio.sleep(seconds)
    share = (cpu_seconds(process) - before) / seconds
    return {"percent_of_a_core": round(100 * share, 2), "megabytes": megabytes(process)}


async def put_to_sleep(times):
    todo, ids = iter(times), []

    async def work():
        for at in todo:
            run = await agent.run(str(at))
            assert run.reason == "timer", run.report()
            ids.append(run.id)

    await asyncio.gather(*(work() for _ in range(STARTED_AT_ONCE)))
    return ids


async def wake_some(process, count, rate, seconds_to_start_one):
    first = time.time() + 2 * count * seconds_to_start_one + 2
    ids = await put_to_sleep(first + n / rate for n in range(count))
    await asyncio.sleep(first - time.time())
    before = cpu_seconds(process)
    await asyncio.sleep(count / rate)
    give_up, still_due = time.monotonic() + 120, Query(due=first + count / rate + 1, limit=1)
    while await agent.store.find(still_due) and time.monotonic() < give_up:
        await asyncio.sleep(0.5)
    cpu, late = cpu_seconds(process) - before, []
    for run_id in ids:
        events = {event.type: event for event in (await agent.get(run_id)).events}
        if "Answered" in events:
            late.append(events["Finished"].at - events["Suspended"].until)
    cuts = statistics.quantiles(late, n=100, method="inclusive")
    lateness = {"least": min(late), "median": cuts[49], "99th": cuts[98], "most": max(late)}
    return {
        "due": count,
        "never_woke": count - len(late),
        "seconds_late": {name: round(value, 3) for name, value in lateness.items()},
        "cpu_ms_each": round(1000 * cpu / count, 1),
        "megabytes": megabytes(process),
    }


async def measure(options):
    if await agent.store.find(Query(limit=1)):
        sys.exit("The store must be empty.")
    figures = {"sleeping": options.runs}
    with server() as process:
        figures["idle_when_empty"] = await idle(process, options.idle_seconds)
    began = time.monotonic()
    await put_to_sleep(time.time() + MONTH for _ in range(options.runs))
    each = (time.monotonic() - began) / options.runs
    with server() as process:
        figures["idle_when_full"] = await idle(process, options.idle_seconds)
        count = round(options.rate * options.waking_seconds)
        figures["waking"] = await wake_some(process, count, options.rate, each)
    print(json.dumps(figures, indent=2))
    return figures["waking"]["never_woke"] > 0 or figures["waking"]["seconds_late"]["least"] < 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--rate", type=float, default=100, help="runs that fall due each second")
    parser.add_argument("--idle-seconds", type=float, default=30)
    parser.add_argument("--waking-seconds", type=float, default=30)
    parser.add_argument("--postgres", action="store_true", help="that of scripts/with-services")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    with tempfile.TemporaryDirectory() as folder:
        url = os.environ["SURELOOP_TEST_POSTGRES"] if options.postgres else f"{folder}/runs.db"
        os.environ["SURELOOP_STORE"] = url
        return asyncio.run(measure(options))


if __name__ == "__main__":
    sys.exit(main())
