"""Guarantee 10: history is always valid, in conversations and when it is shortened."""

import asyncio
import gc
import weakref

import pytest
from core.kit import Shop, assert_valid, eventually, outcomes, told

from sureloop import Agent, RunBusy, UsageError, tool
from sureloop.models import ModelError, Reply, Results, UserMessage
from sureloop.testing import call

A = call("refund", order="A")


async def test_the_customer_writes_again_while_a_refund_waits(store):
    shop = Shop(store)
    agent = shop.agent(A, A, "It is waiting.", "Refunded.", "Yes.")
    first = await agent.run("Refund A", conversation="c")
    second = await agent.run("Any news?", conversation="c")
    assert (second.output, outcomes(second)) == ("It is waiting.", ["repeated"])
    assert told(agent)[0].startswith("Still waiting")
    assert (await agent.get(first.id)).pending == first.pending
    await agent.approve(first.id, first.pending[0].id, by="bob")
    await agent.run("Done?", conversation="c")
    assert (told(agent)[0], shop.ledger) == ("refunded", [("A", 500)])
    for request in agent.model.requests:
        assert_valid(request.messages)


async def test_a_conversation_goes_on_after_a_cancel(store):
    agent = Shop(store).agent([A, call("look", order="A")], "Hello.")
    run = await agent.run("Refund A", conversation="c")
    await agent.cancel(run.id, by="bob")
    await agent.run("Hello?", conversation="c")
    assert_valid(agent.model.requests[-1].messages)
    assert all(text.startswith("cancelled") for text in told(agent))


async def test_a_conversation_has_one_owner(store):
    agent = Shop(store).agent("Hello.")
    await agent.run("Hi", conversation="c", user="ann")
    for other, user in ((agent, "eve"), (agent, None), (agent.using(name="other"), "ann")):
        with pytest.raises(UsageError, match="belongs to another"):
            await other.run("Hi", conversation="c", user=user)


async def test_a_decision_is_not_stranded_behind_the_conversations_driver(store):
    shop = Shop(store)

    async def meanwhile(request):
        with pytest.raises(RunBusy):
            await agent.run("Third", conversation="c")
        await agent.approve(first.id, first.pending[0].id, by="bob")
        return "It is waiting."

    agent = shop.agent(A, meanwhile, "Refunded.")
    first = await agent.run("Refund A", conversation="c")
    assert (await agent.run("Any news?", conversation="c")).output == "It is waiting."
    assert ((await agent.get(first.id)).output, shop.ledger) == ("Refunded.", [("A", 500)])


async def test_a_deleted_run_leaves_the_conversation(store):
    agent = Shop(store).agent("One.", "Two.", "Three.")
    first = await agent.run("private", conversation="c")
    await agent.run("second", conversation="c")
    await agent.delete(first.id)
    await agent.run("third", conversation="c")
    texts = [message.text for message in agent.model.requests[-1].messages]
    assert texts == ["second", "Two.", "third"]


async def test_what_a_provider_needs_back_is_stored_unchanged(store):
    signed = Reply(calls=(A,), native=[{"signature": "s\u0000ig", "n": 1.5, "none": None}])
    shop = Shop(store)
    run = await shop.agent(signed).run("go")
    later = shop.agent("end")
    await later.approve(run.id, run.pending[0].id, by="bob")
    assert later.model.requests[0].messages[1].native == signed.native


@tool(effect="read")
async def page(n: int) -> str:
    return "x" * 300 * (n + 1)


class Narrow:
    """Reads four pages for each request, in a context of `room` characters."""

    def __init__(self, room):
        self.room, self.overflows, self.fitted = room, 0, []

    async def reply(self, request):
        assert_valid(request.messages)
        size = sum(
            sum(len(r.text) + 20 for r in m.results) if isinstance(m, Results) else len(m.text)
            for m in request.messages
        )
        if size > self.room:
            self.overflows += 1
            raise ModelError("Too long.", "context_overflow")
        self.fitted.append(request)
        n = len(request.calls)
        return (
            Reply(calls=(call("page", n=n), call("page", n=n + 1))) if n < 4 else Reply("y" * 200)
        )


async def test_history_is_shortened_to_fit_at_every_size():
    for room in range(0, 10_000, 97):
        model = Narrow(room)
        agent = Agent("a", model=model, tools=[page], store=":memory:")
        runs = [await agent.run(f"task {n}", conversation="c") for n in range(3)]
        expected = {None} if room > 600 else {None, "context_overflow"}
        assert {run.reason for run in runs} <= expected, room
        for request in model.fitted:
            assert UserMessage(request.text) in request.messages
        assert all(len(c.result) == 300 * (c.args["n"] + 1) for run in runs for c in run.calls)


async def test_old_results_go_before_old_turns():
    model = Narrow(5000)
    agent = Agent("a", model=model, tools=[page])
    for n in range(2):
        run = await agent.run(f"task {n}", conversation="c")
    messages = model.fitted[-1].messages
    assert (messages[0].text, model.overflows) == ("task 0", 1)
    assert "left out" in messages[2].results[0].text
    assert messages[-1].results[-1].text == "x" * 1200
    assert "shortened" in run.report()


async def test_changed_instructions_are_journalled_once_each():
    async def instructions(ctx):
        return f"{ctx.user} {ctx.metadata['tier']} {min(len(ctx.calls), 1)}"

    looks = [call("look", order=order) for order in "AB"]
    agent = Shop().agent(*looks, "end", instructions=instructions)
    run = await agent.run("go", user="ann", metadata={"tier": "gold"})
    changes = [(e.instructions, bool(e.tools)) for e in run.events if e.type == "Configured"]
    assert changes == [("ann gold 0", True), ("ann gold 1", False)]


async def test_a_repeated_run_id_is_one_run(store):
    agent = Shop(store).agent("Once.")
    both = [agent.run("go", run_id="hook-1", user="ann") for _ in range(2)]
    results = await asyncio.gather(*both, return_exceptions=True)
    assert all(isinstance(r, RunBusy) or r.output == "Once." for r in results)
    assert (await agent.run("go", run_id="hook-1", user="ann")).output == "Once."
    for text, user in (("stop", "ann"), ("go", "eve")):
        with pytest.raises(UsageError, match="exists with another"):
            await agent.run(text, run_id="hook-1", user=user)


async def test_a_recent_conversation_does_not_keep_its_store_open(tmp_path):
    agent = Shop(tmp_path / "runs.db").agent("one", "two")
    for _ in range(2):
        await agent.run("go", conversation="c")
    store = weakref.ref(agent.store)
    del agent

    async def is_gone():
        gc.collect()
        return store() is None

    assert await eventually(is_gone)


async def test_imported_content_that_is_an_object_is_refused_rather_than_cut_to_its_keys():
    with pytest.raises(UsageError, match="Message 1: its content is neither text nor a list"):
        await Shop().agent().import_history("c", [{"role": "user", "content": {"balance": 512}}])
