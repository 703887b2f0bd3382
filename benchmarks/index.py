"""How long look-ups take in a store with 1,000,000 calls in 100,000 runs.

    scripts/with-services --no-temporal .venv/bin/python benchmarks/index.py

The rows are written straight into the tables, which is far quicker than running an agent. Every
run sleeps on a timer, and every call holds a live reservation under the same budget key. Name
stores as arguments to keep them: one that has been filled is measured again as it is.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from decimal import Decimal
from itertools import count

from sureloop.models import Usage
from sureloop.stores import (
    CallQuery,
    CallRow,
    Changes,
    Query,
    Reservation,
    Summary,
    open_store,
    sqlite_file,
    sqlite_search,
)
from sureloop.stores.rows import Entry, RunRow
from sureloop.stores.words import words_of
from sureloop.text import digest

CALLS_PER_RUN = 10
TOOLS = ["look_up"] * 6 + ["send_email"] * 2 + ["pay"] * 2
FAR = 1e12


def summary(n):
    about = (f"run{n}", "payables", f"user{n % 500}", None, None, f"Pay order {n}", "waiting")
    return Summary(*about, "timer", (), n * 10.0, n * 10.0, FAR + n, 1, 0, 0, Usage(), {})


def call(n, rng):
    run, tool = summary(n // CALLS_PER_RUN), rng.choice(TOOLS)
    tool = "retired" if tool == "look_up" and n < 200_000 else tool
    args = {"invoice": f"I-{n}", "to": f"vendor{rng.randrange(2000)}@example.com"}
    data = json.dumps({"args": args, "result": f"Done, {rng.randrange(10_000)} cents in all."})
    outcome = "ok" if rng.random() < 0.97 else "rejected" if tool == "pay" else "error"
    by = (f"approver{rng.randrange(20)}",) if tool == "pay" else ()
    about = (run.id, run.id, run.agent, run.agent, run.user, None, tool)
    return CallRow(f"call{n}", *about, float(n), outcome, by, (digest(n),), data)


def tables(runs, extra_column, extra_value):
    """For each table, its columns and its rows."""
    calls, rng = runs * CALLS_PER_RUN, random.Random(1)

    def entries():
        for n in range(calls):
            entry = Entry.of(call(n, rng))
            yield (extra_value(entry), *entry)
        for run in map(summary, range(runs)):
            entry = Entry.of_text(run.id, 1, run.text)
            yield (extra_value(entry), *entry)

    keys = sorted((digest(n), 1, n + 1) for n in range(calls))
    held = (("budget", f"call{n:07}", "0.5", 0.0, FAR + n, 1) for n in range(calls))
    return {
        "summaries": (
            ("id", *RunRow._fields),
            ((run.id, *RunRow.of(run)) for run in map(summary, range(runs))),
        ),
        "calls": ((extra_column, *Entry._fields), entries()),
        "call_keys": (("key", "position", "call"), keys),
        "reservations": (("key", "holder", "amount", "at", "expires", "version"), held),
        "totals": (("key", "total", "at"), [("budget", str(calls / 2), 0.0)]),
    }


async def fill_sqlite(path, runs):
    with closing(sqlite_file.connect(path)) as db, sqlite_file.transaction(db):
        db.execute("PRAGMA cache_size = -200000")
        for table, (columns, rows) in tables(runs, "positions", lambda _: "{}").items():
            values = ", ".join("?" * len(columns))
            db.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({values})", rows)
        db.execute("INSERT INTO search_queue SELECT n FROM calls")
        while sqlite_search.index_batch(db):
            pass


async def fill_postgres(url, runs):
    import asyncpg

    db = await asyncpg.connect(url)
    await db.execute("ALTER TABLE sureloop.summaries ALTER seq SET DEFAULT 0")
    words = lambda entry: words_of(entry.data) + " ".join(entry.labels())  # noqa: E731
    for table, (columns, rows) in tables(runs, "words", words).items():
        await db.copy_records_to_table(table, records=rows, columns=columns, schema_name="sureloop")
    await db.execute("VACUUM ANALYZE")
    await db.close()


async def milliseconds(*jobs, times):
    """The times of each job. They take turns, so that noise affects them alike."""
    samples = [[] for _ in jobs]
    for _ in range(times):
        for job, taken in zip(jobs, samples, strict=True):
            began = time.perf_counter()
            await job()
            taken.append((time.perf_counter() - began) * 1000)
    return samples


async def measure_writes(store, calls):
    run, seq, rng = replace(summary(0), id=secrets.token_hex(8)), count(1), random.Random(2)

    async def commit(*reservations):
        n = next(seq)
        options = {"durable": False, "claim": None, "changes": Changes(reservations=reservations)}
        assert await store.append(run.id, n, ["{}"], summary=run if n == 1 else None, **options)

    async def reserve(key, limit, expires):
        await store.reserved(key, now := time.time())
        await commit(Reservation(key, secrets.token_hex(8), Decimal(1), now, limit, expires))

    plain, once, budget, duplicate = await milliseconds(
        commit,
        lambda: reserve(secrets.token_hex(16), Decimal(1), None),
        lambda: reserve("budget", Decimal(FAR), FAR),
        lambda: store.calls_with([digest(rng.randrange(calls)), secrets.token_hex(16)], 5),
        times=500,
    )
    yield "A commit with no reservation", plain
    yield "Checking a `once` key, and a commit that takes it", once
    yield "Checking a budget, and a commit that spends from it", budget
    yield "Looking for a duplicate", duplicate
    yield "Deleting one run", *await milliseconds(lambda: store.delete([run.id]), times=3)


def queries(calls):
    quarter = {"since": calls * 0.5, "until": calls * 0.75}
    for filters in [
        {},
        {"tool": "pay"},
        {"user": "user7"},
        {"outcome": "rejected"},
        {"tool": "retired"},
        {"tool": "look_up", "outcome": "rejected"},
        {"tool": "pay", "by": "approver3", **quarter},
        {"text": "done"},
        {"text": "I-7"},
        {"text": "vendor7@example.com"},
        {"text": "nowhere"},
    ]:
        yield CallQuery(**filters, limit=50), filters
    for filters in [
        {},
        {"agent": "nobody"},
        {"user": "user7"},
        {"text": "done"},
        {"text": "I-7"},
        {"text": "vendor7@example.com"},
        {"tool": "pay", "by": "approver3"},
        {"outcome": "rejected"},
        {"outcome": "rejected", "by": "approver3"},
        {"tool": "look_up", "outcome": "rejected"},
        {"due": 0},
        {"notify": 0},
    ]:
        yield Query(**filters, limit=50), filters


def show(name, times):
    print(f"| {name} | {statistics.median(times):.2f} | {min(times):.2f} |", flush=True)


async def measure(place, runs):
    store = open_store(place)
    if not await store.find(Query(limit=1)):
        await (fill_postgres if place.startswith("postgres") else fill_sqlite)(place, runs)
    print(f"\n| {type(store).__name__} | Median ms | Least ms |\n| --- | ---: | ---: |")
    async for name, taken in measure_writes(store, runs * CALLS_PER_RUN):
        show(name, taken)
    for query, filters in queries(runs * CALLS_PER_RUN):
        verb = store.calls if isinstance(query, CallQuery) else store.find
        (taken,) = await milliseconds(lambda: verb(query), times=9)  # noqa: B023
        show(f"{verb.__name__} {filters}: {len(await verb(query))} rows", taken)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stores", nargs="*")
    parser.add_argument("--runs", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        both = filter(None, [f"{folder}/runs.db", os.environ.get("SURELOOP_TEST_POSTGRES")])
        for place in options.stores or both:
            await measure(place, options.runs)


if __name__ == "__main__":
    asyncio.run(main())
