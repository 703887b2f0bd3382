"""A store that cannot be used gives one clear error, starts no write and is left unharmed."""

import os
import resource
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from proof.shop import Ledger, approved, charge, plan, shop

from sureloop import Agent, Deferred, StoreError, tool
from sureloop.stores import sqlite
from sureloop.testing import Scripted, call

CHARGE = plan(call("charge", cents=5))
NOBODY = 65534


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


def is_whole(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def fill_the_disk(store, spare=0):
    """The system now refuses to make the store's log more than `spare` bytes longer."""
    size = os.path.getsize(f"{store}-wal") + spare
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@contextmanager
def freed_afterwards():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_full_disk_starts_no_write(agent, store, ledger):
    run = await approved(agent, CHARGE)
    with freed_afterwards(), pytest.raises(StoreError, match=r"runs.db: the disk .*full"):
        fill_the_disk(store)
        await agent.resume(run.id)
    assert (ledger.read(), await agent.get(run.id)) == ([], run)
    assert (await agent.resume(run.id)).status == "done"


async def test_a_disk_that_fills_at_any_moment_doubles_and_hides_no_write(tmp_path_factory):
    endings = set()
    for spare in range(0, 200_000, 3000):
        folder = tmp_path_factory.mktemp("disk")
        store, ledger = folder / "runs.db", Ledger(folder)
        agent = shop(store, ledger)
        run = await agent.run(CHARGE)
        try:
            with freed_afterwards():
                fill_the_disk(store, spare)
                await agent.approve(run.id, run.pending[0].id, by="ann")
            break
        except StoreError:
            run = await agent.resume(run.id)
        endings.add((run.reason or run.status, len(ledger.read())))
        assert is_whole(store)
    assert endings == {("approval", 0), ("unknown_outcome", 1), ("done", 1)}


async def test_a_locked_store_is_waited_for_and_then_named(agent, store, ledger, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCKED_SECONDS", 0.2)
    run = await approved(agent, CHARGE)
    with closing(sqlite3.connect(store)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="another program has kept it locked"):
            await agent.resume(run.id)
        assert (ledger.read(), await agent.get(run.id)) == ([], run)
    assert (await agent.resume(run.id)).status == "done"


@contextmanager
def as_a_plain_user():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, another user can reach it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("name", ["new.db", "below/new.db", "old.db"])
async def test_a_read_only_folder(agent, store, open_folder, name):
    await agent.run(CHARGE)
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    old = Path(shutil.copy(store, open_folder / "old.db"))
    old.chmod(0o666)
    open_folder.chmod(0o555)
    before, charges = old.read_bytes(), []
    eager = replace(charge, approval=False, execute=charges.append)
    with as_a_plain_user(), pytest.raises(StoreError, match=r"read-only|you may write"):
        await agent.using(store=open_folder / name, tools=[eager]).run(CHARGE)
    assert (charges, list(open_folder.iterdir()), old.read_bytes()) == ([], [old], before)


def somebody_elses_database(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE runs (miles)")


def newer_store(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            f"PRAGMA application_id = {int.from_bytes(b'Sure')}; PRAGMA user_version = 3;"
            "CREATE TABLE runs (n)"
        )


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("My notes\n" * 100), "not a Sureloop store"),
        (lambda path: path.write_text("x"), "not a Sureloop store"),
        (somebody_elses_database, "not a Sureloop store"),
        (newer_store, "its format is 3, newer than 2. Upgrade"),
    ],
    ids=["text", "one byte", "database", "newer"],
)
async def test_a_file_that_is_no_store_of_ours_is_left_untouched(agent, store, make, words):
    make(store)
    before = store.read_bytes()
    for verb in (agent.run, agent.get):
        with pytest.raises(StoreError, match=words):
            await verb(CHARGE if verb == agent.run else "r")
    assert (list(store.parent.iterdir()), store.read_bytes()) == ([store], before)


async def test_a_folder_is_no_store(agent, store):
    store.mkdir()
    with pytest.raises(StoreError, match="Give the path of a file"):
        await agent.run(CHARGE)


async def test_a_store_that_was_cut_short(agent, store, tmp_path):
    run = await agent.run(CHARGE)
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (tmp_path / "cut.db").write_bytes(store.read_bytes()[:10_000])
    with pytest.raises(StoreError, match="damaged"):
        await agent.using(store=tmp_path / "cut.db").get(run.id)


@pytest.mark.parametrize("row", ["{", "[]", '"text"', '{"type": "Corrected", "text": ""}'])
async def test_a_damaged_event_is_named_and_strands_no_other_run(agent, store, ledger, row):
    damaged, sound = await approved(agent, CHARGE), await approved(agent, CHARGE)
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE events SET data = ? WHERE id = (SELECT min(id) + 1 FROM events)", [row])
    with pytest.raises(StoreError, match=f"Event 2 of run {damaged.id} .* is damaged"):
        await agent.resume(damaged.id)
    assert [run.id for run in await agent.recover()] == [sound.id]
    assert ledger.read() == ["charge 5"]


async def test_another_agents_damaged_child_run_does_not_stop_recovery(agent, store):
    desk = Agent("desk", model=Scripted(call(agent.name, request=CHARGE)), store=store)
    desk = desk.using(tools=[agent.as_tool("Charges.")])
    waiting = await desk.run("go")
    await desk.approve(waiting.id, waiting.pending[0].id, by="bob", drive=False)
    other = Agent("other", model=Scripted("Hello."), store=store)
    sound = await other.run("Hi", drive=False)
    with closing(sqlite3.connect(store)) as db, db:  # An event that no process has read yet.
        last = "SELECT max(events.id) FROM events, summaries WHERE events.id >> 32 = n AND parent"
        db.execute(f"INSERT INTO events VALUES (({last} IS NOT NULL) + 1, '{{')")
    with pytest.raises(StoreError, match="damaged"):
        await desk.get(waiting.id)
    assert [(run.id, run.output) for run in await other.recover()] == [(sound.id, "Hello.")]


async def test_a_damaged_run_does_not_stop_a_callback_for_another(store):
    @tool(effect="write", approval=False)
    async def send() -> str:
        raise Deferred("job-1")

    agent = Agent("bank", tools=[send], store=store)
    for run_id in ("sound", "damaged"):
        await agent.call("send", run_id=run_id)
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("INSERT INTO events SELECT max(id) + 1, '{' FROM events")
    run = await agent.complete("job-1", "Sent.")
    assert (run.id, run.output) == ("sound", "Sent.")


@pytest.mark.parametrize(
    ("path", "named"),
    [("$.type", "type 'new'"), ("$.later", "field 'later'"), ("$.reply.later", "field 'later'")],
)
async def test_an_event_of_a_later_release_is_refused_by_name(agent, store, path, named):
    await agent.run(CHARGE)
    with closing(sqlite3.connect(store)) as db, db:
        change = "UPDATE events SET data = json_set(data, ?, 'new') WHERE data LIKE '%Replied%'"
        db.execute(change, [path])
    with pytest.raises(StoreError, match=f"has the {named}, unknown to this release"):
        await agent.runs()


async def test_a_store_that_is_removed_under_a_live_process_starts_no_write(agent, store, ledger):
    run = await approved(agent, CHARGE)
    for file in store.parent.glob("runs.db*"):
        file.unlink()
    with pytest.raises(StoreError):
        await agent.resume(run.id)
    assert ledger.read() == []
