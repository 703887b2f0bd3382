"""Rules that hold across runs: once keys, budgets, duplicates, the list of calls, and pruning."""

import asyncio
import decimal
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from core.kit import Shop, outcomes

from sureloop import Agent, Approval, Budget, Limits, UsageError, tool
from sureloop.testing import Clock, call

ONCE = {"once": lambda ctx, args: args.order}
CAP = Budget("day", 1000, amount=lambda ctx, args: args.cents)


def payments(shop):
    return Agent("payments", tools=shop.tools, store=shop.store)


async def pay(agent, order="A", cents=500, **options):
    return await agent.call("refund", {"order": order, "cents": cents}, **options)


async def test_of_many_runs_with_one_key_one_takes_effect(store):
    shop = Shop(store, approval=False, **ONCE)
    runs = await asyncio.gather(*(pay(payments(shop), cents=n, user=f"u{n}") for n in range(8)))
    assert (sorted(run.calls[0].outcome for run in runs), len(shop.ledger)) == (
        ["ok", *["repeated"] * 7],
        1,
    )
    winner = next(run for run in runs if run.output)
    refused = next(run for run in runs if not run.output)
    assert not [x for x in (winner.id, winner.user, winner.calls[0].id) if x in refused.report()]
    await payments(shop).delete(winner.id)
    assert outcomes(await pay(payments(shop))) == ["repeated"]


@pytest.mark.parametrize("end", ["reject", "cancel", "expire", "edit"])
async def test_a_key_is_free_once_its_call_is_known_not_to_have_happened(store, end):
    agent = payments(Shop(store, approval=Approval(editable=["order"]), **ONCE))
    with Clock() as clock:
        run = await pay(agent)
        ids = run.id, run.pending[0].id
        assert outcomes(await pay(agent, cents=1)) == ["repeated"]
        if end == "reject":
            await agent.reject(*ids, by="bob")
        elif end == "cancel":
            await agent.cancel(run.id, by="bob")
        elif end == "edit":
            await agent.approve(*ids, by="bob", args={"order": "B"})
            assert outcomes(await pay(agent, "B", 1)) == ["repeated"]
        else:
            clock.advance(days=2)
        assert (await pay(agent, cents=1)).reason == "approval"


async def test_a_write_in_doubt_keeps_its_key_and_its_share_of_the_budget(store):
    @tool(effect="write", approval=False, budgets=[CAP], **ONCE)
    def refund(order: str, cents: int) -> None:
        raise ConnectionResetError

    agent = Agent("a", tools=[refund], store=store)
    run = await pay(agent, cents=900)
    assert outcomes(await pay(agent, cents=1)) + outcomes(await pay(agent, "B")) == [
        "repeated",
        "denied",
    ]
    await agent.settle(run.id, run.pending[0].id, happened=False, by="bob")
    assert (await pay(agent, cents=1000)).reason == "unknown_outcome"


@pytest.mark.parametrize("key", [None, object(), "", True])
async def test_an_unusable_key_blocks_the_call(key):
    assert outcomes(await pay(payments(Shop(once=lambda *_: key)))) == ["denied"]


async def test_concurrent_runs_cannot_pass_a_budget(store):
    shop = Shop(store, budgets=[CAP])
    agent = payments(shop)
    runs = [await pay(agent, str(n), 400) for n in range(6)]
    runs = await asyncio.gather(*(agent.approve(r.id, r.pending[0].id, by="bob") for r in runs))
    assert sorted(run.calls[0].outcome for run in runs) == [*["denied"] * 4, "ok", "ok"]
    assert outcomes(await pay(agent, "late", 201)) == ["denied"]  # Nobody is asked.
    assert (await pay(agent, "late", 200)).reason == "approval"


async def test_a_budget_slides_is_shared_by_name_and_is_kept_for_each_key(store):
    cap = Budget(
        "order", 0.3, amount=lambda ctx, a: a.cents / 10, per=lambda ctx, a: a.order, seconds=60
    )
    one, other = (
        payments(Shop(store, approval=False, repeatable=True, budgets=[cap])) for _ in "12"
    )
    with Clock() as clock:
        got = outcomes(await pay(one, cents=1))
        clock.advance(40)
        for agent, order, cents in ((other, "A", 2), (one, "A", 1), (one, "B", 3), (one, "A", -1)):
            got += outcomes(await pay(agent, order, cents))
        clock.advance(30)
        got += outcomes(await pay(one, cents=2)) + outcomes(await pay(one, cents=1))
    assert got == ["ok", "ok", "denied", "ok", "denied", "denied", "ok"]


async def test_trials_share_no_key_with_real_runs(store):
    agent = payments(Shop(store, approval=False, **ONCE))
    for each in (agent.using(sandbox="one"), agent.using(sandbox="two"), agent):
        assert outcomes(await pay(each)) == ["ok"]
    assert (len(await agent.runs()), len(await agent.calls())) == (1, 1)


async def test_the_same_users_identical_write_in_another_run_is_marked(store):
    agent = payments(Shop(store))
    with Clock() as clock:
        first = await pay(agent, user="ann")
        second = await pay(agent, user="ann")
        assert (second.pending[0].duplicate_of, second.pending[0].duplicate_run) == (
            first.calls[0].id,
            first.id,
        )
        assert (await pay(agent, user="eve")).pending[0].duplicate_of is None
        for run in (second, first):
            assert (await agent.approve(run.id, run.pending[0].id, by="bob")).output == "refunded"
        third = await pay(agent, user="ann")
        assert third.pending[0].duplicate_of
        await agent.cancel(third.id, by="bob")
        clock.advance(hours=25)
        assert (await pay(agent, user="ann")).pending[0].duplicate_of is None


async def test_an_approver_who_was_not_told_of_a_duplicate_is_asked_again(store):
    shop = Shop(store)
    agent = payments(shop)
    run = await pay(agent)
    await pay(payments(Shop(store, approval=False)))
    (item,) = (await agent.approve(run.id, run.pending[0].id, by="bob")).pending
    assert (bool(item.duplicate_of), item.id == run.pending[0].id, shop.ledger) == (True, False, [])
    assert (await agent.approve(run.id, item.id, by="bob")).output == "refunded"


async def test_calls_are_listed_across_runs_by_their_own_time(store):
    shop = Shop(store)
    child = shop.agent(call("refund", order="I-7"), "ok", name="kid")
    agent = shop.agent(call("look", order="ann@example.com"), call("kid", request="x"), "end")
    agent = agent.using(tools=[*shop.tools, child.as_tool("")])
    await pay(payments(shop))
    with Clock() as clock:
        run = await agent.run("go", user="ann")
        clock.advance(hours=2)
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
    look, (paid,) = run.calls[0], run.children[0].calls
    soon = datetime.now(UTC) + timedelta(hours=1)
    for query in (
        {"by": "bob"},
        {"tool": "refund", "outcome": "ok"},
        {"since": soon},
        {"limit": 1},
        {"text": "i-7"},
    ):
        assert await agent.calls(**query) == [paid], query
    assert (paid.run_id, paid.user) == (run.children[0].id, "ann")
    assert await agent.calls(text="ann@example.com", until=soon, user="ann") == [look]
    assert await agent.calls(text="its way") == [look]
    assert await agent.calls(user="eve") == []


async def test_prune_deletes_only_ended_runs_that_match_and_hold_no_doubt(store):
    @tool(effect="write", approval=False)
    def send() -> None:
        raise ConnectionResetError

    shop = Shop(store)
    agent = Agent("a", tools=[*shop.tools, send], store=store)
    with Clock() as clock:
        for user in ("ann", "ann", "eve"):
            await agent.call("look", {"order": "A"}, user=user)
        await pay(agent, user="ann")
        await agent.cancel((await agent.call("send", user="ann")).id, by="bob")
        late = await pay(agent, "B", user="ann")
        clock.advance(hours=2)
        await agent.approve(late.id, late.pending[0].id, by="bob")
    with pytest.raises(UsageError, match="needs before"):
        await agent.prune()
    assert await agent.prune(before=datetime.now() + timedelta(hours=1), user="ann") == 2
    assert (await agent.prune(user="eve"), len(await agent.runs())) == (1, 3)
    assert await agent.calls(tool="look") == []


async def test_runs_can_be_filtered_by_datetime_and_iterated(store, monkeypatch):
    monkeypatch.setattr("sureloop.journal.storage.PAGE", 2)
    agent = payments(Shop(store))
    ids = [(await agent.call("look", {"order": "A"})).id for _ in range(5)][::-1]
    assert await agent.runs(until=datetime.now() - timedelta(hours=1)) == []
    assert [run.id async for run in agent.iter_runs(until=datetime.now(UTC))] == ids
    assert [run.id for run in await agent.runs(limit=3, offset=1)] == ids[1:4]


WRONG = {
    "run": [
        {"text": 5},
        {"drive": "no"},
        {"untrusted": 1},
        {"files": "a.pdf"},
        {"tools": 5},
        {"user": 5},
        {"metadata": float("nan")},
        {"limits": {}},
        {"run_id": 7},
    ],
    "call": [
        {"tool": None},
        {"args": "{}"},
        {"args": {"a": object()}},
        {"args": {"a": float("inf")}},
    ],
    "approve": [
        {"run_id": 5},
        {"call_id": 5},
        {"call_id": []},
        {"by": None},
        {"always": "no"},
        {"args": []},
        {"drive": 0},
    ],
    "settle": [{"happened": "no"}, {"call_id": ["a"]}],
    "runs": [
        {"since": "2027-01-01"},
        {"until": datetime.now().date()},
        {"until": float("nan")},
        {"limit": "5"},
        {"limit": -1},
        {"offset": True},
        {"user": 5},
        {"status": "ok"},
    ],
    "calls": [{"since": True}, {"outcome": "done"}, {"by": ["bob"]}, {"text": 5}, {"limit": 1.5}],
    "prune": [{"before": "yesterday"}, {"user": 5}],
    "complete": [{"ref": 5}, {"error": 5}, {"error": "no", "result": 1}],
    "steer": [{"text": ""}, {"by": 5}],
    "get": [{"run_id": None}],
    "import_history": [{"messages": "hi"}, {"conversation": None}],
}
RIGHT = {
    "run": {"text": "go"},
    "call": {"tool": "look"},
    "approve": {"run_id": "r", "call_id": "c", "by": "bob"},
    "settle": {"run_id": "r", "call_id": "c", "by": "bob", "happened": True},
    "complete": {"ref": "r"},
    "steer": {"run_id": "r", "text": "no", "by": "ann"},
    "import_history": {"conversation": "c", "messages": [{"role": "user", "content": "hi"}]},
}


@pytest.mark.parametrize("verb", WRONG)
async def test_a_wrong_type_is_refused(verb):
    agent = Shop().agent(call("refund", order="A"))
    run = await agent.run("go", run_id="r")
    for wrong in WRONG[verb]:
        with pytest.raises(UsageError) as refused:
            await getattr(agent, verb)(**RIGHT.get(verb, {}) | wrong)
        assert type(refused.value) is UsageError, wrong
    assert await agent.runs() == [run]


@pytest.mark.parametrize("amount", ["3", "1E-30", "1E-20000000", "1E+1000000"])
async def test_a_spent_budget_denies_any_amount_however_decimals_are_rounded(store, amount):
    budget = Budget("day", 1_000_000, amount=lambda ctx, args: args.dollars)

    @tool(effect="write", approval=False, budgets=[budget])
    async def send(dollars: Decimal) -> None: ...

    agent = Agent("payments", tools=[send], store=store, limits=Limits(seconds=20))
    with decimal.localcontext(prec=6):
        runs = [await agent.call("send", {"dollars": each}) for each in ("1000000", amount)]
    assert [outcomes(run) for run in runs] == [["ok"], ["denied"]]
