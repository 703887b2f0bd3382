"""What every store promises, tested once for all of them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from stores.support import add, once_free, python, short_lease, summary

from sureloop.errors import RunBusy
from sureloop.events import Pending
from sureloop.files import File
from sureloop.stores import Changes, Query


async def test_rows_come_back_in_order_from_any_position(db):
    assert await add(db, "r", 1, "a", "b")
    assert await add(db, "other", 1, "x")
    assert await add(db, "r", 3, "c", durable=True)
    assert await db.read("r") == ["a", "b", "c"]
    assert await db.read("r", 2) == ["c"]
    assert await db.read("r", 1, limit=1) == ["b"]
    assert await add(db, "r", 4, durable=True)
    assert await db.read("r", 3) == await db.read("missing") == await db.read("r\0") == []


@pytest.mark.parametrize(
    "row", ["", "NULL", '{"a","b"}\\u0000', "'; --\r\n", "é😀" * 500_000], ids=len
)
async def test_rows_are_kept_exactly(db, row):
    await add(db, "r'é", 1, row, row)
    assert await db.read("r'é") == [row, row]


@pytest.mark.parametrize("seq", [1, 2, 4], ids=["first", "taken", "gap"])
async def test_an_append_at_any_but_the_next_position_changes_nothing(db, seq):
    await add(db, "r", 1, "a", "b")
    assert not await add(db, "r", seq, "x", "y", "z", status="done")
    assert not await add(db, "r", seq, "x")
    assert await db.read("r") == ["a", "b"]
    assert await db.find(Query()) == [summary("r", number=1)]


async def test_of_racing_appends_exactly_one_wins_even_if_they_are_alike(db):
    for seq in (1, 2, 3):
        assert sum(await asyncio.gather(*(add(db, "r", seq, "same") for _ in range(20)))) == 1
    assert await db.read("r") == ["same"] * 3


async def test_concurrent_runs_each_get_their_own_answer(db):
    ids = [f"r{n * 7919 % 600}" for n in range(600)]
    await asyncio.gather(*(add(db, id, 1, id) for id in ids))
    won = await asyncio.gather(*(add(db, id, 1 + n % 2, "x") for n, id in enumerate(ids)))
    assert won == [bool(n % 2) for n in range(600)]
    rows = await asyncio.gather(*map(db.read, ids))
    assert rows == [[id] + ["x"] * (n % 2) for n, id in enumerate(ids)]


async def test_a_deleted_run_is_gone_and_its_id_is_free(db):
    await add(db, "kept", 1, "k")
    await add(db, "r", 1, "a", "b")
    await db.delete(["r"])
    await db.delete(["r"])
    assert not await add(db, "r", 3, "late")
    assert await db.find(Query()) == [summary("kept", number=1)]
    assert await add(db, "r", 1, "new")
    assert await db.read("r") == ["new"]


ITEM = Pending(id="c", run_id="ab", kind="approval", tool="t", args={"x": "\0"}, expires_at=50.0)


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        (Query(), ["Ac", "a%", "b", "ab"]),
        (Query(limit=2, offset=1), ["a%", "b"]),
        (Query(agent="other"), ["b"]),
        (Query(user="ann", status="done"), ["b"]),
        (Query(user="ann\0"), []),
        (Query(conversation="talk"), ["Ac", "ab"]),
        (Query(prefix="a"), ["a%", "ab"]),
        (Query(prefix="a%"), ["a%"]),
        (Query(since=2, until=4), ["a%", "b"]),
        (Query(due=49), ["a%"]),
        (Query(due=50), ["a%", "ab"]),
        (Query(notify=6), []),
        (Query(notify=7), ["ab"]),
        (Query(before=3), ["b", "ab"]),
        (Query(sandbox="trial"), ["t"]),
        (Query(any_sandbox=True, limit=2), ["t", "Ac"]),
        (Query(pending=True), ["ab"]),
        (Query(top_level=True), ["Ac", "b", "ab"]),
    ],
)
async def test_queries(db, query, ids):
    await add(db, "ab", 1, "x", user="ann", conversation="talk", due=0)
    await add(db, "b", 1, "x", user="ann", agent="other", status="done", created=2)
    await add(db, "a%", 1, "x", parent="ab", due=0, created=3)
    await add(db, "Ac", 1, "x", conversation="talk", created=4)
    await add(db, "ab", 2, "x", status="waiting", pending=(ITEM,), waiting=1, due=50, notify=7)
    await add(db, "t", 1, "x", sandbox="trial", due=0, notify=0, waiting=1)
    await add(db, "ab", 3, "x")
    found = await db.find(query)
    assert [run.id for run in found] == ids
    assert all(run.pending == (ITEM,) for run in found if run.id == "ab")


async def test_records_are_replaced_and_sorted(db):
    for record in [("s", "b", "1"), ("s", "B", "2"), ("r", "k", "3"), ("s", "b", "4")]:
        await db.put(*record)
    assert await db.records() == [("r", "k", "3"), ("s", "B", "2"), ("s", "b", "4")]
    assert await db.records("r") == [("r", "k", "3")]
    assert await db.records("none") == await db.records("\0") == []


async def test_a_key_has_one_holder_at_a_time(db):
    tries = await asyncio.gather(*(db.claim("run r") for _ in range(9)), return_exceptions=True)
    (claim,) = [each for each in tries if not isinstance(each, RunBusy)]
    other = await db.claim("run s")
    assert claim.held() and await add(db, "r", 1, "a", claim=claim)
    await claim.release()
    await (await db.claim("run r")).release()
    assert other.held()


async def test_a_killed_holder_loses_its_claim_and_none_of_its_rows(db, store):
    code = """
async def main():
    db = open_store(sys.argv[1])
    claim = await db.claim("run r")
    print(await add(db, "r", 1, "a", claim=claim))
    input()
asyncio.run(main())"""
    with python(code, short_lease(store)) as holder:
        assert holder.stdout.readline() == "True\n"
        with pytest.raises(RunBusy, match="run r"):
            await db.claim("run r")
    assert await add(db, "r", 2, "b", claim=await once_free(db.claim, "run r"))
    assert await db.read("r") == ["a", "b"]


async def test_processes_that_start_at_once_share_one_new_store(db, store):
    code = """
async def main():
    db, mine = open_store(sys.argv[1]), 0
    input("ready\\n")
    while mine < 20:
        mine += await add(db, "r", len(await db.read("r")) + 1, f"{sys.argv[2]} {mine}")
asyncio.run(main())"""
    with ExitStack() as stack:
        processes = [stack.enter_context(python(code, store, n)) for n in range(6)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 6
        for process in processes:
            print(file=process.stdin, flush=True)
        assert [process.communicate() for process in processes] == [("", "")] * 6
    assert sorted(await db.read("r")) == sorted(f"{n} {i}" for n in range(6) for i in range(20))


def test_any_thread_and_event_loop_may_use_it(db):
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda n: asyncio.run(add(db, f"r{n}", 1, "a")), range(64)))
    assert len(asyncio.run(db.find(Query()))) == 64


async def test_a_forked_child_has_its_own_connections_and_none_of_the_claims(db, store):
    code = """
import warnings
from sureloop.errors import RunBusy
warnings.filterwarnings("ignore", ".*multi-threaded")
db = open_store(sys.argv[1])
claim = asyncio.run(db.claim("run r"))
asyncio.run(add(db, "r", 1, "parent", claim=claim))
if os.fork() == 0:
    try:
        asyncio.run(db.claim("run r"))
    except RunBusy:
        asyncio.run(add(db, "r", 2, "child"))
    sys.exit()
os.wait()
asyncio.run(add(db, "r", 3, "parent again", claim=claim))"""
    with python(code, store) as process:
        assert process.communicate() == ("", "")
    assert await db.read("r") == ["parent", "child", "parent again"]


async def test_a_huge_limit_or_offset_is_no_error(db):
    await add(db, "r", 1, "a")
    assert len(await db.find(Query(limit=10**24))) == 1
    assert await db.find(Query(offset=10**24)) == []


async def test_a_conversation_lists_how_far_each_run_has_come(db):
    for id, changes in {
        "a": {},
        "other": {"user": "bob"},
        "b": {},
        "c": {"status": "running"},
    }.items():
        await add(db, id, 1, "x", **{"conversation": "talk", "status": "done", **changes})
    await add(db, "b", 2, "y", "z")
    assert await db.conversation("talk", "a", None) == [("a", 1), ("b", 3), ("c", None)]
    assert await db.conversation("talk", "a", None, "b") == [("b", 3), ("c", None)]
    assert len(await db.conversation("talk", "a", None, "other")) == 3
    assert await db.conversation("talk", "a", "bob") == [("other", 1)]
    assert await db.conversation("talk", "another", None) == []


async def test_a_file_stays_until_the_last_run_that_has_it_is_deleted(db):
    file = File(bytes(range(256)), "image/png")
    for id in "abc":
        await add(db, id, 1, "x", keep=Changes(files=[file, file]))
    await db.delete(["a"])
    assert await db.file(file.attachment.digest) == file.data
    await db.delete(["b", "c"])
    assert await db.file(file.attachment.digest) is await db.file("\0") is None


async def test_a_closed_store_opens_again_and_keeps_its_claims(db):
    claim = await db.claim("run r")
    await db.close()
    with pytest.raises(RunBusy):
        await db.claim("run r")
    assert await add(db, "r", 1, "a", claim=claim, durable=True)
