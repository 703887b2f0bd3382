"""A run can go on in one store only, however it is copied."""

import asyncio
import shutil
from dataclasses import replace

import pytest
from stores.support import add, call_row, hold, ids

from sureloop.errors import HandedOver, StoreError, UsageError
from sureloop.files import File
from sureloop.stores import CallQuery, Changes, Query, open_store
from sureloop.stores.copy import copy
from sureloop.text import digest

FILE = File(b"\0\xff", "image/png")
WAITING = {"status": "waiting", "waiting": 1, "due": 5, "notify": 0}


@pytest.fixture(params=["into", "out of"])
def pair(request, db, tmp_path):
    pair = open_store(tmp_path / "other.db"), db
    return pair if request.param == "into" else pair[::-1]


async def live(store):
    """The runs that the store offers to drivers, which are those that it offers to people."""
    due, *others = [
        await store.find(query) for query in (Query(due=9), Query(notify=9), Query(pending=True))
    ]
    assert others == [due, due]
    return [run.id for run in due]


async def fill(store):
    await add(store, "ended", 1, "a", status="done")
    call = call_row("r", "c", {"to": "ann"}, keys=("k",), by=("bob",))
    held = [hold("once", "c", 1), hold("budget", "c", "0.25", expires=50)]
    await add(store, "r", 1, "a", "b", keep=Changes([call], held, [FILE], "plumber"), **WAITING)
    await store.put("evals", "one", "{}")


async def assert_filled(store):
    assert await store.read("r") == ["a", "b"] and await store.read("ended") == ["a"]
    assert [run.id for run in await store.find(Query(text="plumber"))] == ["r"]
    assert ids(await store.calls(CallQuery(text="ann", by="bob"))) == ["c"]
    assert ids((await store.calls_with(["k"], 1))["k"]) == ["c"]
    assert [(await store.reserved("budget", now)).total for now in (49, 50)] == [0.25, 0]
    assert (await store.reserved("once", 1e12)).holder == "c"
    assert await store.file(FILE.attachment.digest) == FILE.data
    assert await store.records() == [("evals", "one", "{}")]


async def test_the_target_gets_everything_and_the_source_lets_go(pair):
    old, new = pair
    await fill(old)
    copied = await copy(old, new)
    assert (copied.runs, copied.handed_over) == ({"done": 1, "waiting": 1}, 1)
    await assert_filled(new)
    assert (await live(old), await live(new)) == ([], ["r"])
    for late in (add(old, "r", 3, "c"), add(old, "child", 1, "a", parent="r")):
        with pytest.raises(HandedOver) as refused:
            await late
        assert new.place in str(refused.value)
    assert await add(new, "r", 3, "c") and await add(old, "ended", 2, "b")


async def test_a_repeat_revives_no_run_and_no_reservation(pair):
    old, new = pair
    await fill(old)
    await copy(old, new)
    await add(new, "r", 3, "c", keep=Changes(reservations=[hold("once", "c", 0)]))
    await new.delete(["r"], [hold(digest("deleted", "r"), "deleted", 1)])
    copied = await copy(old, new)
    assert (copied.present, copied.runs, await new.read("r")) == (2, {}, [])
    assert (await new.reserved("once", 0)).total == 0


async def test_only_the_store_that_has_a_run_can_hand_it_on_or_back(pair, tmp_path):
    (a, b), c = pair, open_store(tmp_path / "third.db")
    await fill(a)
    steps = [(a, b, b), (a, c, b), (c, b, b), (b, a, a), (c, b, a), (a, b, b), (b, c, c), (a, b, c)]
    for source, target, owner in steps:
        await copy(source, target)
        assert [store for store in (a, b, c) if await live(store)] == [owner]
    await add(c, "r", 3, "end", status="done", keep=Changes(reservations=[hold("once", "c", 0)]))
    await copy(c, a)
    assert await add(a, "r", 4, "later") and (await a.reserved("once", 0)).total == 0


async def test_a_copy_that_is_cut_off_leaves_runs_live_nowhere_until_it_is_repeated(pair):
    old, new = pair
    await fill(old)

    async def fails(*_):
        raise StoreError("The disk is full.")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(new, "commit", fails)
        await copy(old, new)
    assert await live(old) == await live(new) == []
    await asyncio.gather(copy(old, new), copy(old, new))
    await assert_filled(new)
    assert await live(new) == ["r"]


async def test_a_run_whose_id_is_taken_stays_with_its_relatives(pair):
    old, new = pair
    await add(old, "r", 1, "ours", **WAITING)
    await add(old, "child", 1, "a", parent="r", **WAITING)
    await add(new, "r", 1, "theirs", status="done")
    assert (await copy(old, new)).clashes == ["r"]
    assert (await live(old), await live(new)) == (["child", "r"], [])


async def test_a_copy_of_the_file_is_not_another_store(tmp_path):
    await fill(old := open_store(tmp_path / "old.db"))
    await old.close()
    with pytest.raises(UsageError, match="same store"):
        await copy(old, open_store(shutil.copy(old.place, tmp_path / "new.db")))


async def test_a_snapshot_is_one_private_file_and_changes_nothing(db, tmp_path):
    await fill(db)
    await db.snapshot(str(path := tmp_path / "backups/one.db"))
    assert list(path.parent.iterdir()) == [path] and path.stat().st_mode & 0o077 == 0
    await assert_filled(backup := open_store(path))
    both = [[replace(run, number=0) for run in await s.find(Query())] for s in (db, backup)]
    assert both[0] == both[1] and await live(db) == await live(backup) == ["r"]
    with pytest.raises(UsageError, match="exists already"):
        await db.snapshot(str(path))


async def test_a_backup_of_the_target_cannot_be_handed_a_run_again(pair, tmp_path):
    old, new = pair
    await fill(old)
    await new.snapshot(str(tmp_path / "before.db"))
    await copy(old, new)
    await copy(old, restored := open_store(tmp_path / "before.db"))
    assert await live(restored) == []
