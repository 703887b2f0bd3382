"""Steps a second on PostgreSQL, beside LangGraph with its PostgreSQL checkpointer.

    scripts/with-services --no-temporal .venv/bin/python benchmarks/postgres.py

Run `make bench` once before, which installs the peers. Each sample is a fresh process and database.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import subprocess
import sys
from pathlib import Path

import contenders
from compare import ENVIRONMENT, PEERS_PYTHON, serving

JOBS = {
    "8 approved writes, 1 run at a time": {"steps": 9, "runs": 20, "writes": True},
    "1 run at a time": {"steps": 8, "runs": 40},
    "100 runs at once": {"steps": 8, "runs": 3, "at_once": 100},
    "1 run of 200 steps": {"steps": 200, "result_bytes": 2000},
}


async def langgraph(url, stack, pooled=False, durability=None):
    """By default a step does not wait for its checkpoint. With "sync" it does, as in Sureloop."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    database = os.environ["SURELOOP_STORE"]
    if pooled:
        settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        pool = AsyncConnectionPool(database, min_size=6, kwargs=settings, open=False)
        saver = AsyncPostgresSaver(await stack.enter_async_context(pool))
    else:
        saver = await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(database))
    await saver.setup()
    return await contenders.langgraph(url, stack, saver, durability)


async def raw_postgres(url, stack):
    """The floor: one bare INSERT for each commit that a run needs."""
    import asyncpg

    pool = asyncpg.create_pool(os.environ["SURELOOP_STORE"], min_size=1, max_size=6, reset=no_reset)
    await stack.enter_async_context(pool)
    await pool.execute("CREATE TABLE t (x text)")

    async def insert(text, synced):
        await pool.execute("INSERT INTO t VALUES ($1)", text)

    return await contenders.raw_aiohttp(url, stack, contenders.recorded(insert))


async def no_reset(connection):
    """By default the pool spends a round trip on each connection that is given back."""


SET_UPS = {
    "Sureloop": contenders.sureloop,
    "Raw loop": raw_postgres,
    "LangGraph": langgraph,
    "LangGraph, pool of 6": lambda url, stack: langgraph(url, stack, pooled=True),
    'LangGraph, durability="sync"': lambda url, stack: langgraph(url, stack, durability="sync"),
}
SIZE = "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables"


async def sql(url, statement):
    import asyncpg

    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


async def server_cpu_seconds():
    """Of the server's processes that have ended, as each does with its connection."""
    await asyncio.sleep(0.5)
    pid_file = Path(os.environ["SURELOOP_TEST_PG_CTL"]).with_name("data") / "postmaster.pid"
    stat = Path(f"/proc/{pid_file.read_text().split()[0]}/stat").read_text().split()
    return (int(stat[15]) + int(stat[16])) / os.sysconf("SC_CLK_TCK")


async def sample(name, url, job):
    server, database = os.environ["SURELOOP_TEST_POSTGRES"], f"bench_{secrets.token_hex(4)}"
    store = f"{server.rpartition('/')[0]}/{database}"
    python = sys.executable if name in ("Sureloop", "Raw loop") else PEERS_PYTHON
    command = [python, Path(__file__), "--sample", name, url, json.dumps(job)]
    await sql(server, f"CREATE DATABASE {database}")
    try:
        before = await server_cpu_seconds()
        output = subprocess.check_output(command, env=ENVIRONMENT | {"SURELOOP_STORE": store})
        server_cpu = await server_cpu_seconds() - before
        size = await sql(store, SIZE)
    finally:
        await sql(server, f"DROP DATABASE {database} WITH (FORCE)")
    figures = json.loads(output)
    steps = job["steps"] * job.get("runs", 1) * job.get("at_once", 1)
    return (
        steps / figures["wall_s"],
        figures["cpu_ms"],
        1000 * server_cpu / steps,
        size / steps / 1000,
    )


async def compare(rounds):
    print("| | | Steps a second | Client CPU ms | Server CPU ms | kB stored |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    with serving() as url:
        for title, job in JOBS.items():
            samples = [[await sample(name, url, job) for name in SET_UPS] for _ in range(rounds)]
            medians = [
                [statistics.median(values) for values in zip(*of_one, strict=True)]
                for of_one in zip(*samples, strict=True)
            ]
            for name, (rate, *costs) in zip(SET_UPS, medians, strict=True):
                ratio = "" if name == "Sureloop" else f" ({rate / medians[0][0]:.2f}x)"
                each_step = " | ".join(f"{cost:.2f}" for cost in costs)
                print(f"| {title} | {name} | {rate:.0f}{ratio} | {each_step} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sample", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sample:
        name, url, job = options.sample
        print(json.dumps(asyncio.run(contenders.measure(SET_UPS[name], url, **json.loads(job)))))
    else:
        asyncio.run(compare(options.rounds))
