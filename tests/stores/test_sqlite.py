"""The files of a SQLite store, and a process that is short of threads or descriptors."""

import asyncio
import gc
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
from stores.support import add, call_row, ids, python

from sureloop import concurrency
from sureloop.errors import RunBusy, StoreError
from sureloop.files import File
from sureloop.stores import MEMORY, CallQuery, Changes, Query, open_store, sqlite, sqlite_search

WRITER = """
async def main():
    db = open_store(sys.argv[1])
    await db.claim("run r")
    for seq in range(1, int(sys.argv[2]) + 1):
        await add(db, "r", seq, "x" * 50_000)
    input("ready\\n")
asyncio.run(main())"""


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "runs.db")


@contextmanager
def writer(store, rows=1):
    with python(WRITER, store, rows) as process:
        assert process.stdout.readline() == "ready\n"
        yield


@pytest.mark.parametrize("rows", [1, 150], ids=["short log", "log that was moved in once"])
async def test_a_file_without_its_log_is_refused_and_can_go_on(store, tmp_path, rows):
    with writer(store, rows):
        pass
    moved = open_store(shutil.copy(store, tmp_path / "moved.db"))
    for _ in range(2):
        with pytest.raises(StoreError, match=r"log that is missing.*sureloop backup"):
            await moved.connect()
    await moved.snapshot(str(tmp_path / "saved.db"))
    assert len(await open_store(tmp_path / "saved.db").read("r")) < rows
    with pytest.raises(StoreError, match="log that is missing"):
        await moved.connect()
    shutil.copy(f"{store}-wal", f"{moved.place}-wal")
    assert len(await moved.read("r")) == len(await open_store(store).read("r")) == rows


async def test_another_program_may_move_the_log_into_the_file(db, store):
    with writer(store):
        pass
    with closing(sqlite3.connect(store)) as other:
        assert other.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert not os.path.exists(f"{store}-wal") and len(await db.read("r")) == 1


async def test_the_last_process_to_close_leaves_one_whole_file(db, store, tmp_path):
    with writer(store):
        await add(db, "mine", 1, "a")
        await db.close()
        with pytest.raises(StoreError, match="log that is missing"):
            await open_store(shutil.copy(store, tmp_path / "early.db")).connect()
        await db.connect()
    await db.close()
    assert [file for file in tmp_path.glob("runs.db*") if file.stat().st_size] == [Path(store)]
    assert len(await open_store(shutil.copy(store, tmp_path / "late.db")).find(Query())) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
async def test_a_store_is_used_under_one_name_at_a_time(db, store, tmp_path):
    with writer(store):
        os.link(store, tmp_path / "link.db")
        with pytest.raises(StoreError, match="in use under another name"):
            await open_store(tmp_path / "link.db").claim("run r")
        for locks in tmp_path.glob("*-locks"):
            locks.unlink()
        with pytest.raises(RunBusy):
            await db.claim("run r")
    await db.close()
    assert len(await open_store(tmp_path / "link.db").read("r")) == 1


async def test_it_works_when_no_thread_can_be_started(db, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(concurrency._process(), "threads", concurrency.Threads())
        patch.setattr(threading.Thread, "start", refuse)
        assert await add(db, "r", 1, "a", durable=True)
        await db.delete(["other"])
    assert await asyncio.wait_for(add(db, "r", 2, "b", durable=True), 30)


@contextmanager
def no_free_descriptor():
    gc.collect()  # Or the stores of earlier tests could free descriptors at any moment.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as held:
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        with suppress(OSError):
            while True:
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


async def test_a_commit_needs_no_new_descriptor_and_the_lack_of_one_is_named(db, tmp_path):
    await add(db, "r", 1, "a", durable=True)
    new = open_store(tmp_path / "new.db")
    with no_free_descriptor():
        assert await add(db, "r", 2, "b", durable=True)
        with pytest.raises(StoreError, match="too many open files"):
            await new.connect()
    assert await add(new, "r", 1, "a", durable=True)


def stored(store):
    """Read by another process, since closing a descriptor here would drop SQLite's locks."""
    files = list(Path(store).parent.glob("runs.db*"))
    return subprocess.run(["cat", *files], capture_output=True, check=True).stdout


async def test_deleted_text_is_in_no_file(db, store, monkeypatch):
    monkeypatch.setattr(sqlite_search, "BATCH_CALLS", 16)
    rng, runs = random.Random(3), [f"r{n}" for n in range(400)]
    for seq in (1, 2, 3):  # Rows that grow and shrink make SQLite move them between pages.
        for id in rng.sample(runs, len(runs)):
            text = f"secret{id}x " * rng.randrange(1, 60)
            files = [File(text.encode(), "text/plain")]
            keep = Changes([call_row(id, "c", result=text)], files=files, text=text)
            await add(db, id, seq, text, keep=keep, text=text)
    gone = rng.sample(runs, 300)
    for start in range(0, 300, 100):
        await db.delete(gone[start : start + 100])
    content = stored(store)
    assert {id for id in runs if f"secret{id}x".encode() in content} == {*runs} - {*gone}
    await db.delete(runs)
    assert await db.select("SELECT * FROM search_terms") == []


async def test_delete_waits_for_a_reader_or_says_that_text_is_left(db, store, monkeypatch):
    await add(db, "r", 1, "secret")
    with closing(sqlite3.connect(store, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM events").fetchall()
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="text is still in"):
            patch.setattr(sqlite, "LOCKED_SECONDS", 0.1)
            await db.delete(["r"])
        asyncio.get_running_loop().call_later(0.1, reader.execute, "COMMIT")
        await db.delete([])
        assert b"secret" not in stored(store)


async def test_other_tasks_run_during_a_long_query(db):
    count = "WITH RECURSIVE c (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c WHERE i < 1e6)"
    await db.connect()
    query = asyncio.create_task(db.select(f"{count} SELECT max(i) FROM c"))
    await asyncio.sleep(0)
    assert await add(db, "r", 1, "a") and not query.done()
    assert await query == [(1_000_000,)]


async def test_a_store_in_memory_does_all_the_same(tmp_path):
    db = open_store(MEMORY)
    await add(db, "r", 1, "a", keep=Changes([call_row("r", "c", result="paid")]), durable=True)
    await db.close()
    await db.snapshot(str(tmp_path / "kept.db"))
    assert ids(await db.calls(CallQuery(text="paid"))) == ["c"]
    await db.delete(["r"])
    assert (await db.read("r"), await open_store(tmp_path / "kept.db").read("r")) == ([], ["a"])


async def test_a_busy_event_loop_is_not_taken_for_a_locked_store(db, store, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCKED_SECONDS", 0.2)
    await db.connect()
    with closing(sqlite3.connect(store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        adding = asyncio.create_task(add(db, "r", 1, "a"))
        await asyncio.sleep(0)
        time.sleep(0.4)
        await asyncio.sleep(0.01)
        other.execute("COMMIT")
        assert await adding
