"""The index of calls, and search."""

import json
import random

import pytest
from stores.support import add, call_row, ids

from sureloop.stores import CallQuery, Changes, Query, sql, sqlite_search


@pytest.fixture(params=["scanned", "indexed"])
def search(request, monkeypatch):
    """Each way to answer a search: by reading the newest rows, and from the index."""
    if request.param == "indexed":
        monkeypatch.setattr(sql, "_RECENT_CALLS", 0)
        monkeypatch.setattr(sql, "_RECENT_RUNS", 0)
        monkeypatch.setattr(sqlite_search, "BATCH_CALLS", 2)


async def keep(db, *calls, **changes):
    run_id = calls[0].run_id
    seq = len(await db.read(run_id)) + 1
    assert await add(db, run_id, seq, "x", keep=Changes(calls), **changes)


async def test_filters_agree_with_a_plain_scan(db, search):
    rng, calls = random.Random(1), {}
    choices = {
        "tool": ["pay", "pay now", "pay_now"],
        "outcome": ["ok", "denied", None],
        "by": [(), ("ann",), ("bob", "ann"), ("anna",)],
    }
    for at in range(300):
        n = rng.randrange(150)  # So about half of them replace another.
        changing = {name: rng.choice(values) for name, values in choices.items()}
        fixed = {"user": f"u{n % 3}", "agent": f"a{n % 2}", "root_agent": f"a{n % 4}"}
        fixed |= {"sandbox": None if n % 10 else "trial"}
        args = {"colour": rng.choice(["red", "green", "dark red"])}
        calls[n] = call_row(f"r{n % 7}", f"c{n}", args, at=at, **changing, **fixed)
        await keep(db, calls[n])
    tests = {
        "tool": (choices["tool"], lambda call, value: call.tool == value),
        "outcome": (["ok", "denied"], lambda call, value: call.outcome == value),
        "by": (["ann", "bob", "an"], lambda call, value: value in call.by),
        "user": (["u0", "u1"], lambda call, value: call.user == value),
        "agent": (["a0", "a3"], lambda call, value: value in (call.agent, call.root_agent)),
        "text": (["red", "dark"], lambda call, value: value in call.data),
        "since": ([100, 250], lambda call, value: call.at >= value),
        "until": ([200, 280], lambda call, value: call.at < value),
    }
    for _ in range(150):
        given = {
            name: rng.choice(tests[name][0]) for name in rng.sample([*tests], rng.randrange(4))
        }
        sandbox, limit = rng.choice([None, None, "trial"]), rng.choice([None, 3, 100])
        wanted = [
            call.id
            for call in sorted(calls.values(), key=lambda call: -call.at)
            if call.sandbox == sandbox and all(tests[k][1](call, v) for k, v in given.items())
        ]
        found = await db.calls(CallQuery(**given, sandbox=sandbox, limit=limit, offset=1))
        assert ids(found) == wanted[1:][:limit], given


FOUND = ["ANN@example.com", "i-7", "straße", "STRASSE", "請求書", "ใบแจ้ง", "900", "nul", "i-7 900"]
FOUND += ["बिल", "🙂", "x" * 5000, " ", '"i-7"*', "second"]
MISSED = ["ann@example.org", "7-i", "i-70", "exam", "書請", "unsearched", "i-7 OR zzz", "%", "\0"]
MISSED += ["invoice", "'; --", "nsecond", "बल", "{0}", "$1", "\ud800"]


async def test_search_finds_whole_words_in_any_script_and_takes_plain_text(db, search):
    args = {"to": ["ann@example.com"], "invoice": "I-7", "cents": 900, "at": {"a": "Straße\0NUL"}}
    result = f"この請求書を支払う ส่งใบแจ้งหนี้ बिल 🙂 {'x' * 5000}\nsecond"
    await keep(db, call_row("r", "c", args, result), call_row("r", "d", {"n": 7, "m": "I"}))
    await keep(db, *[call_row("s", f"e{n}", sandbox="other") for n in range(4)])
    for text in FOUND:
        assert "c" in ids(await db.calls(CallQuery(text=text, limit=5))), text
    assert ids(await db.calls(CallQuery(text="I-7"))) == ["c"]
    for text in MISSED:
        assert await db.calls(CallQuery(text=text)) == await db.find(Query(text=text)) == [], text


async def test_a_huge_result_and_a_made_up_tool_are_kept(db):
    result = " ".join(f"w{n}" for n in range(140_000))[:1_000_000]
    await keep(db, call_row("r", "c", result=result, tool="no\0such"))
    (found,) = await db.calls(CallQuery(text="w133333"))
    assert json.loads(found)["result"] == result


async def test_runs_are_found_by_their_text_and_by_the_calls_of_their_tree(db, search):
    await add(db, "top", 1, "x", text="Pay the plumber")
    await add(db, "other", 1, "x", text="Pay rent", keep=Changes(text="Pay rent before Friday"))
    call = call_row("kid", "c", {"iban": "DE89"}, root="top", by=("ann",))
    await keep(
        db, call, call_row("kid", "d", tool="mail", outcome="denied", root="top"), parent="top"
    )
    await add(db, "top", 2, "x", keep=Changes(text="All settled"))

    async def found(**filters):
        return [run.id for run in await db.find(Query(**filters, limit=10))]

    assert await found(text="PAY") == ["other", "top"]
    assert await found(text="friday") == ["other"]
    assert await found(text="settled") == await found(text="plumber", by="ann") == ["top"]
    assert await found(text="de89") == await found(tool="mail", outcome="denied") == ["kid", "top"]
    assert await found(tool="pay", by="ann", top_level=True) == ["top"]
    assert await found(tool="pay", outcome="denied") == await found(text="rent", by="ann") == []
    assert ids(await db.calls(CallQuery())) == ["d", "c"]
    await db.delete(["top", "kid"])
    assert await found(text="de89") == await db.calls(CallQuery()) == []


async def test_a_key_gives_the_calls_that_got_it_last(db):
    await keep(db, *[call_row("r", id, keys=("k", id)) for id in "abc"])
    await keep(db, call_row("r", "a", keys=("a",)), call_row("r", "b", result=1, keys=("b", "k")))
    assert ids((await db.calls_with(["k"], 5))["k"]) == ["c", "b"]
    await keep(db, call_row("r", "a", keys=("k",)))
    found = await db.calls_with(["k", "k", "a", "b", *map(str, range(600))], 2)
    assert {key: ids(calls) for key, calls in found.items()} == {"k": ["a", "c"], "b": ["b"]}
    assert json.loads(found["b"][0])["result"] == 1
    await db.delete(["r"])
    await keep(db, call_row("s", "new"))
    assert await db.calls_with(["k", "b"], 5) == await db.calls_with([], 5) == {}
