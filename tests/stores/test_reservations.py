"""Reservations: exact sums that expire, and limits that hold under concurrent commits."""

import asyncio
import random
from contextlib import ExitStack
from decimal import Decimal

import pytest
from stores.support import add, call_row, hold, python

from sureloop.stores import CallQuery, Changes, OverLimit, Query, sqlite


async def test_totals_and_limits_agree_with_a_plain_sum(db):
    rng, held, seq, refused = random.Random(2), {}, 1, 0

    def others(now, but):
        return {h: r for h, r in held.items() if h != but and r.amount and (r.expires or 1e9) > now}

    for step in range(200):
        now, holder = step + rng.randrange(-20, 20), f"h{rng.randrange(30)}"  # Clocks differ.
        live, found = others(now, holder), await db.reserved("k", now, but=holder)
        assert found.total == sum(each.amount for each in live.values())
        assert found[1:] in ([(r.at, r.holder) for r in live.values()] or [(None, None)])
        expires = rng.choice([None, now + 5, now + 40])
        new = hold(
            "k", holder, rng.choice(["0", "0.1", "0.7"]), now, rng.choice([3, None]), expires
        )
        attempt = add(db, "r", seq, "x", keep=Changes(reservations=[new]))
        if new.limit and found.total + new.amount > new.limit:
            with pytest.raises(OverLimit):
                await attempt
            refused += 1
        else:
            assert await attempt
            held[holder], seq = new, seq + 1
    assert 10 < refused < 200


async def test_amounts_are_exact_at_any_size(db):
    both = [hold("k", "a", "1E+40"), hold("k", "b", "1E-10")]
    await add(db, "r", 1, "x", keep=Changes(reservations=both))
    assert (await db.reserved("k", 0)).total == Decimal("1" + "0" * 40 + ".0000000001")


async def test_a_commit_past_a_limit_keeps_nothing_and_fails_no_other(db):
    changes = Changes([call_row("r", "c")], [hold("j", "h", 1), hold("k", "h", 2, limit=1)])
    over, other = await asyncio.gather(
        add(db, "r", 1, "x", keep=changes), add(db, "s", 1, "x"), return_exceptions=True
    )
    assert isinstance(over, OverLimit) and other is True
    assert [run.id for run in await db.find(Query())] == ["s"]
    assert await db.calls(CallQuery()) == [] and await db.reserved("j", 0) == (0, None, None)


async def test_reservations_outlive_their_run(db):
    await add(db, "r", 1, "x", keep=Changes(reservations=[hold("once", "h", 1, at=5)]))
    await db.delete(["r"], [hold("deleted", "r", 1, at=6)])
    assert await db.reserved("once", 9) == (1, 5, "h")
    assert await db.reserved("deleted", 9) == (1, 6, "r")
    with pytest.raises(OverLimit):  # An amount of 0 takes nothing, and still checks its limit.
        await add(db, "r", 1, "x", keep=Changes(reservations=[hold("deleted", "", 0, limit=0)]))
    assert await add(db, "s", 1, "x", keep=Changes(reservations=[hold("k", "", 0, limit=0)]))


async def test_many_may_expire_at_once(db, monkeypatch):
    monkeypatch.setattr(sqlite, "QUICK_SECONDS", 0)
    many = [hold("k", f"h{n}", 1, expires=n + 1) for n in range(500)]
    await add(db, "r", 1, "x", keep=Changes(reservations=many))
    assert [(await db.reserved("k", now)).total for now in (490, 490, 10)] == [10, 10, 490]


async def test_a_limit_holds_across_processes(db, store):
    code = """
async def spend(db, n):
    id = f"{sys.argv[2]} {n}"
    both = [hold(key, id, "0.1", limit=5) for key in ("jk", "kj")[n % 2]]
    try:
        return await add(db, id, 1, "x", keep=Changes(reservations=both))
    except OverLimit:
        return 0
async def main():
    db = open_store(sys.argv[1])
    await db.connect()
    input("ready\\n")
    print(sum([sum(await asyncio.gather(*(spend(db, n + i) for i in range(3))))
               for n in range(0, 30, 3)]))
asyncio.run(main())"""
    with ExitStack() as stack:
        processes = [stack.enter_context(python(code, store, n)) for n in range(3)]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
        for process in processes:
            print(file=process.stdin, flush=True)
        assert sum(int(process.communicate()[0]) for process in processes) == 50
    assert (await db.reserved("k", 0)).total == (await db.reserved("j", 0)).total == 5
