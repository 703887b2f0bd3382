"""How long the console's pages take, over HTTP on loopback, with many runs in the store.

The store is filled with copies of real runs, each about a customer of its own. A run looks the
customer up and emails them. One in twenty still waits for its approval.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import uvicorn

from sureloop import Agent, Limits, tool
from sureloop.cli.serve import listen
from sureloop.console import Console, Person
from sureloop.journal import index
from sureloop.lowlevel import Changes, Journal
from sureloop.models import Planner, call

SLOW_MS = 100
USERS = 1_000
CUSTOMER = "sample@mail.example"
LONG_RUNS = 10  # More than the console keeps in memory.


@tool(effect="read")
async def find_customer(address: str) -> dict[str, str]:
    """Look a customer up."""
    return {"address": address, "plan": "yearly", "note": "Prefers to be written to."}


@tool(effect="write")
async def send_email(to: str, body: str) -> str:
    """Email a customer."""
    return f"Sent to {to}."


@tool(effect="read")
async def read_line(number: int) -> str:
    """Read one line."""
    return f"Line {number} of a long report. " * 10


def decide(request):
    verb, _, rest = request.text.partition(" ")
    done = len(request.calls)
    if verb == "Read":
        return call("read_line", number=done) if done < int(rest) - 1 else "Read."
    steps = [
        call("find_customer", address=rest),
        call("send_email", to=rest, body="Your plan renews next week."),
        f"I have reminded {rest} of the renewal.",
    ]
    return steps[done]


async def copier(store, run_id):
    """A function that stores the nth copy of a run, with its rows in the index of calls."""
    journal = await Journal(store, run_id).load()
    rows, summary = await store.read(run_id), index.summarize(journal.state)
    calls = [index.call_row(each, journal.keys) for each in journal.state.calls.values()]
    text = index.search_text(journal.state.events)

    async def copy(n, age):
        copy_id, user = f"{n:016x}", f"u{n % USERS}"

        def own(text):
            text = text.replace(CUSTOMER, f"customer{n}@mail.example").replace(run_id, copy_id)
            return text.replace('"user":"sample"', f'"user":"{user}"')

        about = {"run_id": copy_id, "root": copy_id, "user": user, "keys": ()}
        copies = [replace(row, data=own(row.data), at=row.at - age, **about) for row in calls]
        pending = tuple(replace(item, run_id=copy_id) for item in summary.pending)
        row = replace(summary, id=copy_id, user=user, text=own(summary.text), pending=pending)
        await store.append(
            copy_id,
            1,
            list(map(own, rows)),
            summary=replace(row, created=summary.created - age),
            durable=False,
            claim=None,
            changes=Changes(calls=copies, text=own(text)),
        )

    return copy


def identify(request):
    return request.headers.get("x-user") or Person(
        "lead", sees="all", decides="all", calls_tools=True
    )


@asynccontextmanager
async def serving(agent):
    server = uvicorn.Server(uvicorn.Config(Console(agent, identify=identify), log_level="error"))
    listener = listen("127.0.0.1", 0)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


async def measure(session, paths, user, repeats):
    """Median and worst wall time, and mean CPU time of client and server together, in ms."""
    walls, cpu = [], 0.0
    for path in islice(cycle([paths] if isinstance(paths, str) else paths), repeats + 1):
        began, used = time.perf_counter(), time.process_time()
        async with session.get(path, headers={"x-user": user}, raise_for_status=True) as response:
            await response.read()
        cpu += time.process_time() - used if walls else 0  # The first compiles the template.
        walls.append((time.perf_counter() - began) * 1000)
    return statistics.median(walls[1:]), max(walls[1:]), cpu * 1000 / repeats


async def pages(agent, options):
    run = await agent.run(f"Remind {CUSTOMER}", user="sample")
    waiting = await copier(agent.store, run.id)
    await agent.approve(run.id, run.pending[0].id, by="lead")
    done = await copier(agent.store, run.id)
    for n in range(options.runs):
        await (done if n % 20 else waiting)(n, age=(options.runs - n) * 60)
    short = await agent.run("Read 10")
    long = [await agent.run("Read 1000", limits=Limits(steps=1000)) for _ in range(LONG_RUNS)]
    for _ in range(20):
        await agent.run("Read 3", conversation="talk")
    cases = [
        ("Inbox", "/", ""),
        ("Inbox of one user", "/", "u20"),
        ("Runs", "/runs", ""),
        ("Runs of one user", "/runs", "u7"),
        ("Runs, by status", "/runs?status=waiting", ""),
        ("Runs, by status and user", "/runs?status=done&user=u20", ""),
        ("Runs, last page", f"/runs?page={max(options.runs // 25, 1)}", ""),
        ("Runs, an agent with none", "/runs?agent=nobody", ""),
        ("Runs, dates with none", "/runs?until=2001-01-01", ""),
        ("Runs, by tool and decider", "/runs?tool=send_email&by=lead", ""),
        ("Runs, an outcome with none", "/runs?tool=send_email&outcome=rejected", ""),
        ("Search, one customer", "/runs?q=customer7@mail.example", ""),
        ("Search, a word in all", "/runs?q=renews", ""),
        ("Search, a word in none", "/runs?q=zebra", ""),
        ("Search of one user", "/runs?q=renews", "u7"),
        ("API, calls by decider", "/api/calls?by=lead", ""),
        ("Failure patterns", "/patterns", ""),
        ("A conversation of 20 turns", "/conversations/talk", ""),
        ("A run of 10 steps", f"/runs/{short.id}", ""),
        ("1,000 steps, first view", [f"/runs/{run.id}" for run in long], ""),
        ("1,000 steps, later views", f"/runs/{long[0].id}", ""),
    ]
    slow = []
    print(f"{options.runs:,} runs\n{'':28}{'median':>8}{'worst':>8}{'CPU':>8}  (ms)")
    async with serving(agent) as url, aiohttp.ClientSession(url) as session:
        async with session.get("/runs?q=customer7@mail.example") as response:
            assert f'id="run-{7:016x}"' in await response.text(), "The search found nothing."
        for name, path, user in cases:
            median, worst, cpu = await measure(session, path, user, options.repeats)
            print(f"{name:28}{median:8.1f}{worst:8.1f}{cpu:8.1f}")
            slow += [name] if median > SLOW_MS else []
    return f"Over {SLOW_MS} ms: {'; '.join(slow)}" if slow else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--store", help="An empty store to fill. By default a temporary file.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tools = [find_customer, send_email, read_line]
        store = given.store or Path(scratch, "runs.db")
        desk = Agent("desk", model=Planner(decide), tools=tools, store=store)
        raise SystemExit(asyncio.run(pages(desk, given)))
