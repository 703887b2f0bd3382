"""Child agents, under the same gates and journal."""

import asyncio

import pytest
from core.kit import Shop, outcomes, told

from sureloop import Agent, DecisionError, Limits, UsageError, clock, tool
from sureloop.lowlevel import Query
from sureloop.models import ModelError, Planner, Reply, Usage
from sureloop.testing import Scripted, call

A, ASK = call("refund", order="A"), call("billing", request="Refund A")


def family(shop, child_replies, parent_replies, **child_parts):
    child = shop.agent(*child_replies, name="billing", **child_parts)
    tools = [child.as_tool("Handles money."), *shop.tools]
    return shop.agent(*parent_replies, name="desk", tools=tools), child


@pytest.mark.parametrize("by_childs_id", [False, True])
async def test_a_childs_approval_is_decided_through_its_parent(store, by_childs_id):
    shop = Shop(store, permit=lambda ctx, args: ctx.user == "ann")
    parent, child = family(shop, [A, "Refunded."], [ASK, "All done."])
    run = await parent.run("go", user="ann")
    (pending,) = run.pending
    assert (run.reason, pending.tool, pending.run_id) == ("approval", "refund", run.children[0].id)
    assert (await parent.resume(run.id)).pending == run.pending
    for _ in range(2):
        done = await parent.approve(pending.run_id if by_childs_id else run.id, pending.id, by="b")
    assert (done.id, done.output, told(parent)) == (run.id, "All done.", ["Refunded."])
    assert (shop.ledger, len(await child.runs())) == ([("A", 500)], 1)
    assert "| Run " in done.report()
    await parent.delete(run.id)
    assert await child.runs() == []


async def test_a_decision_through_the_childs_own_agent_reaches_the_parent(store):
    parent, child = family(Shop(store), [A, "Refunded."], [ASK, "All done."])
    (pending,) = (await parent.run("go")).pending
    await child.approve(pending.run_id, pending.id, by="bob")
    assert [run.output for run in await parent.recover()] == ["All done."]


async def test_a_childs_approval_expires(store, monkeypatch):
    parent, _ = family(Shop(store), [A, "It expired."], [ASK, "Sorry."])
    await parent.run("go")
    monkeypatch.setattr(clock, "offset", 90_000)
    (run,) = await parent.recover()
    assert (run.output, outcomes(run.children[0])) == ("Sorry.", ["expired"])


async def test_no_write_follows_a_child_that_was_refused(store):
    shop = Shop(store, approval=lambda ctx, args: args.order == "A")
    parent, _ = family(shop, [A, "Could not."], [[ASK, call("refund", order="B")], "end"])
    run = await parent.run("go")
    run = await parent.reject(run.id, run.pending[0].id, by="bob")
    assert (outcomes(run), shop.ledger) == (["ok", "skipped"], [])


async def test_a_write_is_not_duplicated_across_the_tree(store):
    shop = Shop(store, approval=False)
    again = call("billing", request="Please refund A")
    for second in (again, A):
        parent, _ = family(shop, [A, "Refunded.", A], [ASK, second])
        assert (await parent.run("go")).pending[0].duplicate_of
    assert len(shop.ledger) == 2


async def test_a_child_spends_its_parents_budget(store):
    looks = [Reply(calls=(call("look", order=o),), usage=Usage(10, 0)) for o in "ABC"]
    first = Reply(calls=(ASK,), usage=Usage(10, 0))
    parent, child = family(Shop(store), [*looks, "Found."], [first, "end"])
    run = await parent.run("go", limits=Limits(tokens=25))
    assert (run.reason, run.usage.tokens, outcomes(run)) == ("tokens", 30, [None])
    run = await parent.resume(run.id, limits=Limits(tokens=100))
    assert (run.output, run.usage.tokens, len(await child.runs())) == ("end", 40, 1)


async def test_a_child_keeps_its_parents_deadline():
    release = asyncio.Event()

    async def ponder(request):
        await release.wait()
        return "Found."

    child = Agent("billing", model=Planner(ponder))
    parent = Agent(
        "desk", model=Planner(lambda r: "end" if r.calls else ASK), tools=[child.as_tool("")]
    )
    run = await parent.run("go", limits=Limits(seconds=0.3))
    assert run.reason == "seconds"
    release.set()
    assert (await parent.resume(run.id, limits=Limits(seconds=600))).output == "end"


async def test_a_childs_own_limit_is_an_error_and_its_outage_is_resumable():
    down = ModelError("Down.", "model_unavailable")
    parent, _ = family(Shop(approval=False), [down, A], [ASK, "end"], limits=Limits(steps=1))
    run = await parent.run("go")
    assert (run.status, run.reason) == ("failed", "model_unavailable")
    run = await parent.resume(run.id)
    assert (outcomes(run), run.children[0].status) == (["error"], "cancelled")
    assert "stopped (steps). These of its calls took effect: refund." in told(parent)[0]


async def test_a_child_is_cancelled_with_its_parent(store):
    shop = Shop(store)
    parent, child = family(shop, [A], [ASK])
    run = await parent.run("go")
    (pending,) = run.pending
    run = await parent.cancel(run.id, by="bob")
    assert (run.status, run.children[0].status, run.pending) == ("cancelled", "cancelled", ())
    with pytest.raises(DecisionError):
        await child.approve(pending.run_id, pending.id, by="bob")


async def test_a_childs_doubt_outlives_a_cancel(store):
    @tool(effect="write", approval=False)
    def send() -> None:
        raise ConnectionError

    parent, _ = family(Shop(store), [call("send")], [ASK], tools=[send])
    run = await parent.cancel((await parent.run("go")).id, by="bob")
    assert [item.kind for item in run.pending] == ["unknown_outcome"]
    with pytest.raises(UsageError, match="in doubt"):
        await parent.delete(run.id)
    run = await parent.settle(run.id, run.pending[0].id, happened=True, by="bob")
    assert (run.status, run.pending) == ("cancelled", ())


async def test_depth_is_limited():
    model = Planner(lambda r: r.calls[0].result if r.calls else call("a", request=r.text + "!"))
    agent = Agent("a", model=model)
    for _ in range(7):
        agent = Agent("a", model=model, tools=[agent.as_tool("")])
    assert (await agent.run("go")).output == "Agents nest at most 5 deep."


async def test_a_childs_approval_expires_though_its_parent_is_out_of_time(monkeypatch):
    parent, _ = family(Shop(), [A], [ASK])
    run = await parent.run("go")
    assert (await parent.resume(run.id, limits=Limits(seconds=1e-6))).reason == "approval"
    monkeypatch.setattr(clock, "offset", 90_000)
    (run,) = await parent.recover()
    assert (run.reason, outcomes(run.children[0])) == ("seconds", ["expired"])
    assert await parent.due() == []


async def test_a_childs_call_that_is_approved_just_as_it_comes_to_rest_still_runs(store):
    sent = []

    @tool(effect="write")
    async def send(to: str) -> str:
        """Send a letter."""
        sent.append(to)
        return "Sent."

    async def approve_the_second(event):
        if event.type == "Finished" and sent == ["ann"]:
            await parent.approve(run.id, run.pending[1].id, by="bob", drive=False)

    script = Scripted([call("send", to="ann"), call("send", to="cy")], "Both are sent.")
    child = Agent("post", model=script, tools=[send], on_event=approve_the_second)
    model = Scripted(call("post", request="go"), "end")
    parent = Agent("office", model=model, tools=[child.as_tool("Post.")], store=store)
    run = await parent.run("go")
    after = await parent.approve(run.id, run.pending[0].id, by="bob")
    assert sent == ["ann", "cy"]
    assert (after.status, after.children[0].status) == ("done", "done")


async def test_what_a_child_did_before_a_cancel_is_listed_and_told_in_the_next_turn(store):
    desk, _ = family(Shop(store), [A, call("refund", order="B")], [ASK, "A was refunded."])
    run = await desk.run("go", conversation="c")
    await desk.approve(run.id, run.pending[0].id, by="bob")
    assert (await desk.cancel(run.id, by="bob")).calls[0].took_effect
    assert [row.changed for row in await desk.store.find(Query(agent="desk"))] == [True]
    await desk.run("Did it go out?", conversation="c")
    said = desk.model.requests[-1].messages[-2].text
    assert 'Done: refund(order="A"' in said and 'Not done: refund(order="B"' in said
