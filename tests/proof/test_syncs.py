"""No test can cut the power, so these watch what SQLite's log holds each time it is synced."""

import errno
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from proof.shop import charge, plan

from sureloop import StoreError
from sureloop.stores import sqlite
from sureloop.testing import Scripted, call

CHARGE = call("charge", cents=5)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def unsynced(store, monkeypatch):
    """Counts the events that have been committed since the last sync began."""
    synced, fsync = [0], sqlite.sync_file

    def committed():
        with closing(sqlite3.connect(store)) as db:
            return db.execute("SELECT count(*) FROM events").fetchone()[0]

    def watched(file):
        count = committed()
        fsync(file)
        synced.append(count)

    monkeypatch.setattr(sqlite, "sync_file", watched)
    return lambda: committed() - synced[-1]


async def test_intents_results_decisions_and_returned_runs_are_synced(agent, unsynced):
    seen = {}

    def write(args, ctx):
        seen["intent"] = unsynced()

    def answer(request):
        seen["result"] = unsynced()
        return "Done"

    tools = [replace(charge, execute=write, function=None)]
    agent = agent.using(model=Scripted(CHARGE, answer), tools=tools)
    run = await agent.run("Charge", drive=False)
    seen["recorded"] = unsynced()
    run = await agent.resume(run.id)
    seen["waiting"] = unsynced()
    await agent.approve(run.id, run.pending[0].id, by="ann", drive=False)
    seen["decision"] = unsynced()
    await agent.resume(run.id)
    seen["done"] = unsynced()
    assert seen == dict.fromkeys(["recorded", "waiting", "decision", "intent", "result", "done"], 0)


async def test_an_intent_that_cannot_be_synced_starts_no_write(agent, ledger, monkeypatch):
    def failing(file):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(sqlite, "sync_file", failing)
    with pytest.raises(StoreError, match="the disk failed"):
        await agent.using(tools=[replace(charge, approval=False)]).run(plan(CHARGE))
    assert ledger.read() == []
