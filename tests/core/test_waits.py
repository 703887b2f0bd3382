"""Work that ends later, and users who change their minds."""

import asyncio
import threading
from typing import NoReturn

import pytest
from core.kit import Shop, assert_valid, outcomes, told

from sureloop import (
    Agent,
    Approval,
    Context,
    DecisionError,
    Deferred,
    File,
    Handoff,
    InvalidResult,
    Limits,
    UnknownRef,
    ask_person,
    tool,
    wait,
)
from sureloop.events import TextDelta
from sureloop.models import Planner, Reply, Usage
from sureloop.testing import Clock, call

A, B, SEND = call("refund", order="A"), call("refund", order="B"), call("send")


def bank(effect="write", before=None):
    keys = []

    @tool(effect=effect, approval=False)
    async def send(ctx: Context) -> str:
        keys.append(ctx.key)
        if before:
            await before(ctx)
        raise Deferred("T-1", seconds=600)

    return send, keys


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("by_key", [False, True])
async def test_a_deferred_write_holds_later_writes_until_it_is_completed(store, in_child, by_key):
    shop, (send, keys) = Shop(store, approval=False), bank()
    agent = shop.agent([SEND, A], "end", name="kid", tools=[send, *shop.tools])
    if in_child:
        agent = shop.agent(call("kid", request="go"), "end", tools=[agent.as_tool("")])
    run = await agent.run("go")
    assert (run.reason, run.pending[0].needs_person, shop.ledger) == ("external", False, [])
    assert await agent.resume(run.id) == run and "Accepted" in run.report()
    for _ in range(2):
        run = await agent.complete(keys[0] if by_key else "T-1", "settled")
    assert (run.status, run.writes()[0].result, len(keys), len(shop.ledger)) == (
        "done",
        "settled",
        1,
        1,
    )
    for contradiction in ({"error": "Bounced."}, {"result": "other"}):
        with pytest.raises(DecisionError):
            await agent.complete("T-1", **contradiction)


async def test_a_callback_with_an_error_skips_later_writes_and_an_unknown_ref_is_refused(store):
    shop, (send, _) = Shop(store, approval=False), bank()
    agent = shop.agent([SEND, A], "end", tools=[send, *shop.tools])
    with pytest.raises(UnknownRef):
        await agent.complete("T-1")
    await agent.run("go")
    with pytest.raises(UnknownRef):
        await agent.using(name="other").complete("T-1")
    assert outcomes(await agent.complete("T-1", error="Bounced.")) == ["error", "skipped"]


@pytest.mark.parametrize("effect", ["write", "read"])
async def test_a_callback_may_come_before_the_tool_returns(store, effect):
    send, _ = bank(effect, before=lambda ctx: agent.complete(ctx.key, "settled"))
    agent = Agent("a", tools=[send], store=store)
    run = await agent.call("send")
    assert (run.output, await agent.complete("T-1", "settled")) == ("settled", run)


@pytest.mark.parametrize("first", ["timeout", "cancel", "written off"])
async def test_a_late_callback_closes_the_doubt(store, first):
    send, keys = bank("idempotent")
    agent = Agent("a", tools=[send], store=store)
    run = await agent.call("send")
    with Clock() as clock:
        clock.advance(601)
        (run,) = (
            [await agent.cancel(run.id, by="bob")] if first == "cancel" else await agent.recover()
        )
        assert [item.kind for item in run.pending] == ["unknown_outcome"]
        if first == "written off":
            await agent.settle(run.id, run.pending[0].id, happened=False, by="bob")
        run = await agent.complete("T-1", "settled")
    assert (run.calls[0].took_effect, len(keys), bool(run.pending)) == (
        True,
        1,
        first == "written off",
    )


async def test_a_write_that_is_deferred_after_its_timeout_can_still_be_completed(store):
    release = threading.Event()

    @tool(effect="write", approval=False, timeout=0.05)
    def send() -> str:
        release.wait(60)
        raise Deferred("T-1")

    agent = Agent("a", tools=[send], store=store)
    run = await agent.call("send")
    assert run.reason == "unknown_outcome"
    release.set()
    async with asyncio.timeout(60):
        await anext(agent.watch(run.id, len(run.events)))
    assert [(p.kind, p.ref) for p in (await agent.get(run.id)).pending] == [
        ("unknown_outcome", "T-1")
    ]
    run = await agent.complete("T-1", "settled")
    assert (run.output, run.calls[0].attempts) == ("settled", 1)


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("waits_for", ["callback", "timer"])
async def test_ending_each_of_many_waits_does_not_read_the_whole_run_again(
    tmp_path, monkeypatch, waits_for, in_child
):
    @tool(effect="write", approval=False)
    async def send(ref: str) -> str:
        raise Deferred(ref)

    refs = [str(n) for n in range(40)]
    steps = [call("send", ref=r) if waits_for == "callback" else call("wait", days=1) for r in refs]
    shop, limits = Shop(tmp_path / "runs.db"), Limits(steps=100)
    agent = shop.agent(*steps, "end", name="kid", tools=[send, wait], limits=limits)
    if in_child:
        agent = shop.agent(call("kid", request="go"), "end", tools=[agent.as_tool("")])
    run, rows, read = await agent.run("go"), [], agent.store.read

    async def counted(*args):
        rows.extend(found := await read(*args))
        return found

    monkeypatch.setattr(agent.store, "read", counted)
    with Clock() as clock:
        for ref in refs:
            if waits_for == "callback":
                run = await agent.complete(ref, "sent")
            else:
                clock.advance(86_401)
                (run,) = await agent.recover()
    assert run.status == "done"
    assert len(rows) < 5 * sum(len(each.events) for each in run.tree())


async def test_a_deferred_read_times_out():
    agent = Agent("a", tools=[bank("read")[0]])
    await agent.call("send")
    with Clock() as clock:
        clock.advance(601)
        (run,) = await agent.recover()
        assert (outcomes(run), await agent.complete("T-1", "late")) == (["timeout"], run)


async def test_a_model_can_poll_between_waits(store):
    shop, poll = Shop(store), [call("look", order="A"), call("wait", minutes=10)]
    agent = shop.agent(*poll * 5, "end", tools=[wait, *shop.tools], limits=Limits(seconds=60))
    with Clock() as clock:
        run = await agent.run("go")
        for _ in range(4):
            assert (run.reason, await agent.recover()) == ("timer", [])
            clock.advance(minutes=10)
            (run,) = await agent.recover()
        run = await agent.answer(run.id, run.pending[0].id, "It has arrived.", by="bob")
    assert (run.status, "ended the wait early" in told(agent)[-1]) == ("done", True)


async def test_a_repeatable_read_may_give_the_same_result_again():
    @tool(effect="read", repeatable=True)
    def status() -> str:
        return "queued"

    run = await Shop().agent(*[call("status")] * 5, "end", tools=[status]).run("go")
    assert run.status == "done"


@pytest.mark.parametrize("in_child", [False, True])
async def test_steering_withdraws_what_has_not_started_approved_or_not(store, in_child):
    shop, less = Shop(store), call("refund", order="A", cents=400)
    child = shop.agent([A, B], name="kid")
    first = call("kid", request="go") if in_child else [A, B, call("ask_person", question="?")]
    agent = shop.agent(first, less, "end", tools=[*shop.tools, ask_person, child.as_tool("")])
    run = await agent.run("go")
    old = run.pending
    await agent.approve(run.id, old[0].id, by="bob", drive=False)
    run = await agent.steer(run.id, "No, I meant 400", by="ann")
    with pytest.raises(DecisionError, match="skipped"):
        await agent.approve(run.id, old[1].id, by="bob")
    assert run.pending[0].sources["cents"] == "request"
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert (run.status, shop.ledger) == ("done", [("A", 400)])
    assert agent.model.requests[1].messages[-1].text == "No, I meant 400"
    for request in agent.model.requests:
        assert_valid(request.messages)
    with pytest.raises(DecisionError, match="new run"):
        await agent.steer(run.id, "Wait!", by="ann")


@pytest.mark.parametrize("overtaken", [A, "All done."])
async def test_a_reply_that_was_written_before_the_users_words_does_not_count(store, overtaken):
    async def thinking(request):
        await agent.steer("r", "Stop", by="ann")
        return overtaken

    shop = Shop(store, approval=False)
    agent = shop.agent(thinking, "Stopped.")
    run = await agent.run("go", run_id="r")
    assert (run.output, shop.ledger) == ("Stopped.", [])
    assert agent.model.requests[1].messages[-1].text == "Stop"
    assert_valid(agent.model.requests[1].messages)


async def test_steering_lets_a_started_write_finish(store):
    @tool(effect="write", approval=False)
    async def send() -> str:
        await agent.steer("r", "Stop", by="ann")
        return "sent"

    shop = Shop(store, approval=False)
    agent = shop.agent([SEND, A], "end", tools=[send, *shop.tools])
    assert outcomes(await agent.run("go", run_id="r")) == ["ok", "skipped"]


async def test_what_follows_an_approval_can_be_streamed(store):
    agent = Shop(store).agent(A, "Refunded.")
    run = await agent.run("go")
    run = await agent.approve(run.id, run.pending[0].id, by="bob", drive=False)
    *events, done = [item async for item in agent.stream(run_id=run.id)]
    assert [e for e in events if e.seq] == list(done.events[len(run.events) :])
    assert [e.text for e in events if isinstance(e, TextDelta)] == ["Refunded."]


def team(shop, plan, count, **parts):
    child = Agent("kid", model=Planner(plan), tools=shop.tools)
    asks = [call("kid", request=str(n)) for n in range(count)]
    return shop.agent(asks, "end", tools=[child.as_tool("", independent=True)], **parts)


async def test_independent_children_run_at_once_and_make_one_write_once(store):
    barrier = asyncio.Barrier(4)

    async def plan(request):
        if request.calls:
            return "ok"
        await barrier.wait()
        return A

    shop = Shop(store, approval=False, permit=lambda *_: True)
    run = await team(shop, plan, 4).run("go")
    assert shop.ledger == [("A", 500)]
    assert all(item.duplicate_of for item in run.pending)


async def test_independent_children_wait_and_are_refused_separately(store):
    shop = Shop(store)
    agent = team(shop, lambda r: "ok" if r.calls else call("refund", order=r.text), 3)
    run = await agent.run("go")
    first, *others = run.pending
    await agent.reject(run.id, first.id, by="bob")
    run = await agent.approve(run.id, [item.id for item in others], by="bob")
    assert (run.status, sorted(shop.ledger)) == ("done", [("1", 500), ("2", 500)])


async def test_independent_children_share_their_parents_limit():
    async def plan(request):
        return Reply(calls=(call("look", order=str(len(request.calls))),), usage=Usage(10, 0))

    run = await team(Shop(), plan, 4, limits=Limits(tokens=100)).run("go")
    assert (run.reason, outcomes(run)) == ("tokens", [None] * 4)
    assert run.usage.tokens <= 100 + 4 * 10  # Each may have had one reply on its way.


@pytest.mark.parametrize("returns", [None, NoReturn])
async def test_a_tool_that_only_defers_takes_any_result(returns):
    def send():
        raise Deferred("T-1")

    send.__annotations__["return"] = returns
    agent = Agent("a", tools=[tool(effect="write", approval=False)(send)])
    await agent.call("send")
    assert (await agent.complete("T-1", {"fee": 1})).result() == {"fee": 1}


async def test_a_result_of_the_wrong_type_is_refused_and_can_be_sent_again(store):
    agent = Agent("bank", tools=[bank()[0]], store=store)
    run = await agent.call("send")
    with pytest.raises(InvalidResult, match="return type of send"):
        await agent.complete("T-1", {"receipt": "R-1"})
    assert await agent.get(run.id) == run
    assert (await agent.complete("T-1", "R-1")).output == "R-1"


async def test_a_report_names_the_files_the_missing_approvals_and_the_way_to_complete():
    @tool(effect="write", approval=Approval(quorum=2))
    def send() -> str:
        raise Deferred("secret-ref")

    agent = Agent("bank", model=Planner(lambda request: SEND), tools=[send], store=":memory:")
    run = await agent.run("go", files=[File(b"$9", "text/plain", "invoice.txt")])
    assert "Files: invoice.txt" in run.report()
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert "1 of the 2 approvals" in repr(run)
    run = await agent.approve(run.id, run.pending[0].id, by="cat")
    assert "agent.complete(run.pending[0].ref, result)" in repr(run)
    assert "secret-ref" not in run.report()


async def test_a_planner_that_raises_says_how_to_see_why():
    run = await Agent("a", model=Planner(lambda request: 1 / 0), store=":memory:").run("go")
    assert "ZeroDivisionError" in run.detail and "SURELOOP_DEBUG=1" in run.detail


async def test_one_callback_completes_any_number_of_calls_with_its_ref(store):
    agent = Agent("bank", tools=[bank()[0]], store=store)
    for _ in range(105):
        await agent.call("send")
    await agent.complete("T-1", "Settled.")
    assert [run.output for run in await agent.runs()] == ["Settled."] * 105


async def test_a_callback_completes_a_write_that_was_handed_to_a_person(store):
    async def hand_off(ctx):
        raise Handoff("It is held for review.")

    send, keys = bank(before=hand_off)
    agent = Agent("bank", tools=[send], store=store)
    assert (await agent.call("send")).reason == "handoff"
    run = await agent.complete(keys[0], "Sent.")
    assert (run.output, run.calls[0].took_effect, run.pending) == ("Sent.", True, ())


async def test_a_result_that_never_comes_is_a_doubt_even_if_the_run_has_no_time_left(store):
    @tool(effect="write", approval=False, independent=True, reconcile=lambda ctx, args: None)
    async def send(slow: bool) -> str:
        if slow:
            await asyncio.Event().wait()
        raise Deferred(seconds=60)

    both = [call("send", slow=False), call("send", slow=True)]
    agent = Shop(store).agent(both, tools=[send], limits=Limits(seconds=2))
    with Clock() as clock:
        run = await agent.run("go")
        assert run.pending[0].kind == "external"
        clock.advance(days=1)
        [run] = await agent.recover()
        assert [item.kind for item in run.pending] == ["unknown_outcome"] * 2
        assert await agent.due() == []
