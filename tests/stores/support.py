"""What the tests of stores and of the fleet share."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import asyncpg

from sureloop.errors import RunBusy
from sureloop.models import Usage
from sureloop.stores import NO_CHANGES, CallRow, Reservation, Summary

ROOT = Path(__file__).parents[2]


def summary(run_id, **changes):
    plain = Summary(
        id=run_id,
        agent="a",
        user=None,
        conversation=None,
        parent=None,
        text="hi",
        status="running",
        reason=None,
        pending=(),
        created=1.0,
        updated=1.0,
        due=None,
        seq=1,
        steps=0,
        seconds=0,
        usage=Usage(),
        outcomes={},
    )
    return replace(plain, **changes)


async def add(store, run_id, seq, *rows, claim=None, durable=False, keep=NO_CHANGES, **changes):
    about = summary(run_id, **changes) if seq == 1 or changes else None
    options = {"summary": about, "durable": durable, "claim": claim, "changes": keep}
    return await store.append(run_id, seq, rows, **options)


def call_row(run_id, id, args=None, result=None, **changes):
    data = json.dumps({"id": id, "tool": "unsearched", "args": args or {}, "result": result})
    plain = CallRow(id, run_id, run_id, "a", "a", None, None, "pay", 1.0, "ok", (), (), data)
    return replace(plain, **changes)


def ids(calls):
    return [json.loads(data)["id"] for data in calls]


def hold(key, holder, amount, at=0, limit=None, expires=None):
    limit = None if limit is None else Decimal(limit)
    return Reservation(key, holder, Decimal(amount), at, limit, expires)


async def sql(url, statement):
    connection = await asyncpg.connect(url, statement_cache_size=0)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


async def until(check, seconds=90):
    """The first true answer of an async function."""
    deadline = time.monotonic() + seconds
    while not (answer := await check()):
        assert time.monotonic() < deadline, "It never came to pass."
        await asyncio.sleep(0.05)
    return answer


async def once_free(verb, *args):
    async def attempt():
        with contextlib.suppress(RunBusy):
            return await verb(*args)

    return await until(attempt)


def short_lease(store):
    return f"{store}?lease=2" if store.startswith("postgres") else store


@contextlib.contextmanager
def python(code, *args):
    """Another process, killed when the block ends."""
    prelude = f"import asyncio, os, sys, time; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    prelude += "from sureloop.stores import *\nfrom stores.support import add, call_row, hold\n"
    command = [sys.executable, "-u", "-c", prelude + code, *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass
class Server:
    url: str
    pg_ctl: str

    async def control(self, *args):
        await asyncio.to_thread(subprocess.run, [self.pg_ctl, *args], check=True)


@contextlib.contextmanager
def own_server():
    """A PostgreSQL that a test may crash."""
    tell = 'echo "$SURELOOP_TEST_POSTGRES $SURELOOP_TEST_PG_CTL"; cat'
    command = [ROOT / "scripts/with-services", "--no-temporal", "sh", "-c", tell]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:
        yield Server(*p.stdout.readline().split())
