"""Stores of format 1, as dumped after the last release of that format had written them."""

import asyncio
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import asyncpg
import pytest
from stores.support import add, call_row, ids, python, sql

from sureloop.stores import CallQuery, Changes, Query, open_store
from sureloop.stores.copy import copy

DUMPS = Path(__file__).with_name("format_1")


async def script(store, text):
    if store.startswith("postgres"):
        connection = await asyncpg.connect(store)
        try:
            await connection.execute(text)
        finally:
            await connection.close()
    else:
        with closing(sqlite3.connect(store)) as db:
            db.executescript(text.replace("sureloop.", ""))


@pytest.fixture(autouse=True)
async def old(store):
    kind = "postgres" if store.startswith("postgres") else "sqlite"
    await script(store, (DUMPS / f"{kind}.sql").read_text(encoding="utf-8"))


async def test_runs_keep_their_events_and_their_place_in_lists(db):
    queued, child, parent, done = await db.find(Query())
    assert [(run.waiting, run.notify, run.changed) for run in (queued, parent, done)] == [
        (0, None, None),
        (1, 0, None),
        (0, None, None),
    ]
    assert parent.text == "Pay\0" and parent.pending[0].args == {"cents": 5}
    assert await db.find(Query(notify=0)) == await db.find(Query(pending=True)) == [child, parent]
    assert await db.find(Query(due=0)) == [queued]
    assert await db.conversation("talk", "clerk", "ann") == [("done", len(await db.read("done")))]
    assert len(await db.records("evals")) == 1
    assert await add(db, "done", done.seq + 1, "x") and await add(db, "new", 1, "x")
    assert [run.id for run in await db.find(Query(limit=1))] == ["new"]


async def test_a_trial_and_its_children_get_a_sandbox(db):
    child, trial = await db.find(Query(any_sandbox=True, limit=2))
    assert trial.agent.startswith("eval:") and child.parent == trial.id
    assert await db.find(Query(sandbox=trial.sandbox)) == [child, trial]
    await db.index({child.id: [call_row(child.id, "c")]})
    assert await db.calls(CallQuery()) == []
    assert ids(await db.calls(CallQuery(sandbox=trial.sandbox))) == ["c"]


async def test_calls_are_indexed_later_and_replace_none(db):
    runs = await db.find(Query(unindexed=True, any_sandbox=True))
    assert len(runs) == 6 and db.has_unindexed
    newer = call_row("done", "b", keys=("k",), outcome="newer")
    await add(db, "done", runs[-1].seq + 1, "x", keep=Changes([newer]))
    await db.index({"done": [call_row("done", id, keys=("k",)) for id in "abc"], "gone": []})
    assert ids((await db.calls_with(["k"], 5))["k"]) == ["b", "c", "a"]
    assert ids(await db.calls(CallQuery(outcome="newer"))) == ["b"]
    assert [run.id for run in await db.find(Query(text="plumber"))] == ["done"]
    assert db.has_unindexed
    await db.index({run.id: [] for run in runs})
    assert not db.has_unindexed and await db.find(Query(unindexed=True)) == []


async def test_a_copy_knows_what_is_not_indexed_yet(db, tmp_path):
    await copy(db, target := open_store(tmp_path / "new.db"))
    assert target.has_unindexed and len(await target.find(Query(unindexed=True))) == 4
    assert len(await target.find(Query(notify=0))) == 2


async def test_the_statements_of_format_1_fail_afterwards(db, store):
    await db.connect()
    with pytest.raises((sqlite3.OperationalError, asyncpg.UndefinedTableError)):
        await script(store, "SELECT n FROM sureloop.runs")
    if store.startswith("postgres"):
        with pytest.raises(asyncpg.RaiseError, match="Upgrade Sureloop"):
            await sql(store, "SELECT sureloop.append(NULL)")


async def test_upgrades_may_race_and_be_killed(db, store):
    await script(
        store,
        "WITH RECURSIVE more (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM more WHERE i < 10099)"
        " INSERT INTO sureloop.runs {}"
        " SELECT i, 'r' || i, {} agent, user_id, conversation, parent, created, status, pending,"
        " due, summary FROM more, sureloop.runs WHERE id = 'done'".format(
            *(("OVERRIDING SYSTEM VALUE", "seq,") if store.startswith("postgres") else ("", ""))
        ),
    )
    code = """
db = open_store(sys.argv[1])
input("ready\\n")
print(len(asyncio.run(db.find(Query(pending=True)))))"""
    with ExitStack() as stack:
        processes = [stack.enter_context(python(code, store)) for _ in range(4)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
        for process, seconds in zip(processes, (0.03, 0.08, 0, 0), strict=True):
            print(file=process.stdin, flush=True)
            if seconds:
                await asyncio.sleep(seconds)
                process.kill()
        assert [process.communicate() for process in processes[2:]] == [("2\n", "")] * 2
    assert len(await db.find(Query(unindexed=True, offset=10_000))) == 4
