"""Interleavings of processes that once went wrong, each as a plain example."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace

import pytest
from proof.shop import approved, balance, charge, plan, shop

from sureloop import Approval, Limits
from sureloop.errors import ModelError
from sureloop.events import Replied, Steered
from sureloop.lowlevel import Journal
from sureloop.models import Planner, Reply, UserMessage
from sureloop.testing import Clock, Scripted, call


@pytest.mark.parametrize(
    "proposed", [[call("balance")] * 2, [call("clerk", request=text) for text in "ab"]]
)
async def test_a_steer_overtakes_calls_that_would_start_together(store, ledger, proposed):
    clerk = shop(store, ledger, name="clerk").as_tool("Ask.", independent=True)

    async def steered_meanwhile(request):
        await agent.steer("r", "Never mind.", by="ann", drive=False)
        return proposed

    agent = shop(store, ledger, tools=[balance, clerk], model=Scripted(steered_meanwhile, "Fine."))
    run = await agent.run("Go", run_id="r")
    assert ([each.outcome for each in run.calls], run.output) == (["skipped"] * 2, "Fine.")


async def test_a_process_that_lacks_a_childs_tool_records_nothing_in_the_parent(agent, ledger):
    run = await approved(agent, plan(call("clerk", request=plan(call("charge", cents=5)))))
    older = agent.using(tools=[agent.tools[-1].child.using(tools=[]).as_tool("Ask.")])
    assert await older.recover() == []
    assert await agent.get(run.id) == run
    assert ((await agent.resume(run.id)).status, ledger.read()) == ("done", ["charge 5"])


async def test_a_childs_own_notification_is_made_up_by_the_parents_recovery(agent):
    heard = []

    def flaky(run, item):
        heard.append(item.id)
        assert len(heard) > 1

    agent = agent.using(tools=[agent.tools[-1].child.using(on_pending=flaky).as_tool("Ask.")])
    run = await agent.run(plan(call("clerk", request=plan(call("charge", cents=5)))))
    await agent.recover()  # This waits for the first delivery, which fails.
    with Clock() as clock:
        clock.advance(minutes=1)
        await agent.recover()
        assert (heard, await agent.due()) == ([run.pending[0].id] * 2, [])


async def test_two_runs_that_propose_one_write_at_once_and_are_approved_at_once(store, ledger):
    both = asyncio.Barrier(2)

    async def in_step(ctx, args):
        """Keeps each run from committing until the other has looked for duplicates too."""
        with suppress(TimeoutError):
            await asyncio.wait_for(both.wait(), 0.5)
        return 1

    agent = shop(store, ledger, tools=[replace(charge, approval=Approval(quorum=in_step))])
    runs = await asyncio.gather(*(agent.call("charge", {"cents": 5}, user="ann") for _ in "12"))
    runs = await asyncio.gather(*(agent.approve(r.id, r.pending[0].id, by="bob") for r in runs))
    done, asked = sorted(runs, key=lambda run: run.status)
    assert ledger.read() == ["charge 5"]
    assert asked.pending[0].duplicate_run == done.id


async def test_an_event_that_is_staged_during_another_tasks_commit_is_stored(agent, monkeypatch):
    """A child's driver stages a reply while the task of a sibling passes a steer on to it."""
    run = await agent.run("[]", drive=False)
    journal, append = await Journal(agent.store, run.id).load(), agent.store.append

    async def slow_append(*args, **options):
        await asyncio.sleep(0.01)
        return await append(*args, **options)

    monkeypatch.setattr(agent.store, "append", slow_append)
    steering = asyncio.create_task(journal.append(Steered(text="No.", by="ann")))
    await asyncio.sleep(0)
    await journal.stage(Replied(reply=Reply("Done."), seconds=0))
    await steering
    await journal.append()
    assert [e.type for e in (await agent.get(run.id)).events] == ["Started", "Steered", "Replied"]


@pytest.mark.parametrize("context_tokens", [None, 3000], ids=["cut", "summarized"])
async def test_the_users_correction_stays_for_as_long_as_the_request(agent, context_tokens):
    sent = []

    def decide(request):
        texts = [m.text for m in request.messages if isinstance(m, UserMessage)]
        if "Write a summary" in texts[-1]:
            return "Some pages were read."
        if not context_tokens and len(request.messages) > 8:
            raise ModelError("Too long.", "context_overflow")
        sent.append(texts)
        n = len(request.calls)
        return Reply("word " * 400, (call("balance", page=n),)) if n < 7 else "Done."

    limits = Limits(invalid_replies=99)
    agent = agent.using(model=Planner(decide), context_tokens=context_tokens, limits=limits)
    run = await agent.run("Pay 900.", drive=False)
    run = await agent.steer(run.id, "No, 800.", by="ann")
    assert run.status == "done"
    assert any(e.type == "Summarized" or getattr(e, "dropped", 0) > 1 for e in run.events)
    assert {tuple(texts[-2:]) for texts in sent} == {("Pay 900.", "No, 800.")}


async def test_closing_a_childs_stream_stops_its_parent_too(agent, ledger):
    run = await agent.run(plan(call("clerk", request=plan(call("charge", cents=5)))))
    run = await agent.approve(run.id, run.pending[0].id, by="ann", drive=False)
    asked = asyncio.Event()

    async def think_for_ever(request):
        asked.set()
        await asyncio.Event().wait()

    clerk = agent.tools[-1].child.using(store=agent.store, deps=ledger)
    stream = clerk.using(model=Planner(think_for_ever)).stream(run_id=run.children[0].id)
    async with aclosing(stream):
        await anext(stream)
        await asked.wait()
    assert await agent.recover() == []
    assert (await agent.get(run.id)).reason == "interrupted"
    assert (await agent.resume(run.id)).status == "done"
