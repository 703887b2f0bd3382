"""Cases where two features meet."""

import asyncio
import gc
from contextlib import aclosing

import pytest
from core.kit import Shop, outcomes, told

from sureloop import (
    Agent,
    Approval,
    DecisionError,
    Deferred,
    File,
    Handoff,
    Limits,
    UsageError,
    ask_person,
    tool,
    wait,
)
from sureloop.testing import Clock, Scripted, call

A, B = call("refund", order="A"), call("refund", order="B")
WAIT, ASK = call("wait", hours=1), call("ask_person", question="Again?")


class Slow:
    """A tool named `slow`, which goes on only when the test says so."""

    def __init__(self, effect="read", then=None):
        self.started, self.go = asyncio.Event(), asyncio.Event()

        @tool(effect=effect, approval=False)
        async def slow() -> str:
            self.started.set()
            await self.go.wait()
            if then:
                raise then
            return "done"

        self.tool = slow

    async def press_stop(self, agent, **options):
        """Close a new run's stream while the tool is running."""
        async with aclosing(agent.stream("go", run_id="stopped", **options)) as stream:
            await anext(stream)
            await self.started.wait()
            asyncio.get_running_loop().call_later(0.05, self.go.set)
        return await agent.get("stopped")


@pytest.mark.parametrize("replies", [(A, WAIT, A), (A, [WAIT, A]), ([A, WAIT, A],), (A, ASK, A)])
async def test_the_same_write_after_a_pause_is_asked_about_and_not_dropped(replies):
    shop = Shop(approval=False)
    agent = shop.agent(*replies, "ok", tools=[*shop.tools, wait, ask_person])
    with Clock() as clock:
        run = await agent.run("Refund it now, and again in an hour")
        clock.advance(hours=1)
        if run.reason == "timer":
            (run,) = await agent.recover()
        else:
            run = await agent.answer(run.id, run.pending[0].id, "Yes, again", by="ann")
        assert [item.duplicate_of for item in run.pending] == [run.calls[0].id]
        await agent.approve(run.id, run.pending[0].id, by="bob")
    assert len(shop.ledger) == 2


async def test_a_task_that_a_child_left_half_done_is_not_reported_as_done():
    shop = Shop(approval=False)
    child = shop.agent(A, name="billing", limits=Limits(steps=1))
    task = call("billing", request="Refund A and B")
    agent = shop.agent(task, task, "ok", tools=[child.as_tool("Refunds.")])
    run = await agent.run("go")
    assert outcomes(run) == ["error", None]
    assert run.pending[0].duplicate_of == run.calls[0].id


async def test_an_edit_notices_an_identical_independent_write_that_overtook_it():
    shop = Shop(independent=True, approval=Approval(editable=["order"]))
    agent = shop.agent([A, B], "ok")
    run = await agent.run("go")
    first, second = run.pending
    await agent.approve(run.id, second.id, by="bob")
    with pytest.raises(DecisionError, match="already took effect"):
        await agent.approve(run.id, first.id, by="bob", args={"order": "B"})
    assert shop.ledger == [("B", 500)]


async def test_a_write_that_a_stopped_run_never_started_can_be_asked_for_again(store):
    shop, slow = Shop(store, approval=False), Slow()
    agent = shop.agent([call("slow"), A], A, "ok", tools=[*shop.tools, slow.tool])
    stopped = await slow.press_stop(agent, conversation="c")
    assert stopped.reason == "interrupted"

    run = await agent.run("Sorry, do go on", conversation="c")
    assert outcomes(run) == ["ok"]
    assert told(agent)[1] == "Not run, because the request was stopped first."

    stopped = await agent.resume(stopped.id)
    assert stopped.pending[0].duplicate_of == run.calls[0].id
    assert len(shop.ledger) == 1


async def test_stop_holds_when_the_started_write_turns_out_to_be_deferred():
    shop, slow = Shop(approval=False), Slow("write", Deferred("T-1"))
    agent = shop.agent([call("slow"), A], "ok", tools=[*shop.tools, slow.tool])
    await slow.press_stop(agent)
    run = await agent.complete("T-1", "settled")
    assert (run.reason, shop.ledger, await agent.recover()) == ("interrupted", [], [])
    assert (await agent.resume(run.id)).status == "done"


async def test_a_decision_through_a_child_of_a_stopped_run_returns():
    shop, slow = Shop(), Slow()
    billing = shop.agent(A, "ok", name="billing")
    other = shop.agent(call("slow"), "ok", name="other", tools=[slow.tool])
    tasks = [call("billing", request="a"), call("other", request="b")]
    children = [child.as_tool("Helps.", independent=True) for child in (billing, other)]
    agent = shop.agent(tasks, "ok", tools=children)
    async with aclosing(agent.stream("go", run_id="r")) as stream:
        async for event in stream:
            if event.type == "Delegated" and event.pending:
                await slow.started.wait()
                break
    (item,) = event.pending
    async with asyncio.timeout(20):
        await billing.approve(item.run_id, item.id, by="bob")
    assert shop.ledger == []
    slow.go.set()
    assert ((await agent.resume("r")).status, len(shop.ledger)) == ("done", 1)


async def test_a_steer_withdraws_a_hand_off_that_was_about_to_begin():
    slow = Slow(then=Handoff("Which one?"))
    agent = Agent("a", model=Scripted(call("slow"), "Fine."), tools=[slow.tool])
    running = asyncio.create_task(agent.run("go", run_id="r"))
    await slow.started.wait()
    await agent.steer("r", "Never mind", by="ann")
    slow.go.set()
    run = await running
    assert (run.output, outcomes(run)) == ("Fine.", ["skipped"])


async def test_a_steer_does_not_wait_for_a_deferred_read():
    slow = Slow(then=Deferred("report"))
    slow.go.set()
    agent = Agent("a", model=Scripted(call("slow"), "Fine."), tools=[slow.tool])
    run = await agent.steer((await agent.run("go")).id, "Never mind", by="ann")
    assert (run.output, outcomes(run)) == ("Fine.", ["skipped"])
    assert outcomes(await agent.complete("report", "late")) == ["skipped"]


async def test_a_read_that_follows_a_wait_in_one_reply_runs_after_it():
    shop, look = Shop(), call("look", order="A")
    agent = shop.agent([look, WAIT, look], "ok", tools=[*shop.tools, wait])
    with Clock() as clock:
        run = await agent.run("Check now, and again in an hour")
        assert outcomes(run) == ["ok", None, None]
        clock.advance(hours=1)
        (run,) = await agent.recover()
    assert outcomes(run) == ["ok"] * 3


async def test_a_read_keeps_the_name_of_its_standing_approver():
    @tool(effect="read", approval=Approval(standing=True))
    async def fetch(url: str) -> str:
        return url

    model = Scripted(call("fetch", url="a"), call("fetch", url="b"), "ok")
    agent = Agent("a", model=model, tools=[fetch])
    run = await agent.run("go")
    run = await agent.approve(run.id, run.pending[0].id, by="bob", always=True)
    assert run.calls[1].standing_by == "bob"
    assert len(await agent.calls(by="bob")) == 2


async def test_a_file_whose_name_starts_with_a_tilde_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.txt").write_text("Hello")
    run = await Shop().agent("ok").run("Read it", files=["~draft.txt"])
    assert run.files[0].name == "~draft.txt"


async def test_held_by_names_what_it_takes():
    agent = Shop().agent(A, B)
    run, other = await agent.run("one"), await agent.run("two")
    for item in (run.pending[0].id, other.pending[0]):
        with pytest.raises(UsageError, match=r"run\.pending"):
            run.held_by(item)


async def test_one_recovery_takes_up_every_run_of_a_conversation(store):
    agent = Shop(store).agent("1", "2", "3")
    for text in "abc":
        await agent.run(text, conversation="c", drive=False)
    assert [run.status for run in await agent.recover()] == ["done"] * 3


async def test_stop_does_not_stop_another_run_that_its_driver_took_up():
    shop, slow = Shop(), Slow()

    async def approve_meanwhile(request):
        await agent.approve(first.id, first.pending[0].id, by="bob", drive=False)
        return "Hello."

    replies = [A, call("slow")], approve_meanwhile, "ok"
    agent = shop.agent(*replies, tools=[*shop.tools, slow.tool])
    first = await agent.run("Refund A", conversation="c")
    assert (await slow.press_stop(agent, conversation="c")).status == "done"
    assert [(run.id, run.status) for run in await agent.recover()] == [(first.id, "done")]


async def test_a_waiting_run_keeps_no_file_in_memory():
    agent = Shop().agent(A, B)
    run = await agent.run("Pay it", files=[File(b"Invoice", "text/plain", "held.txt")])
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    agent.model.requests.clear()
    await asyncio.sleep(0)
    gc.collect()
    assert run.status == "waiting"
    assert not [each for each in gc.get_objects() if type(each) is File and each.name == "held.txt"]


async def test_a_summary_does_not_say_for_ever_that_a_waiting_write_is_not_done():
    agent = Shop().agent(A, *["ok"] * 10, context_tokens=2000)
    first = await agent.run("Refund A. " * 200, conversation="c")
    await agent.run("Tell me more. " * 200, conversation="c")
    await agent.approve(first.id, first.pending[0].id, by="bob")
    await agent.run("Was it refunded?", conversation="c")
    summary = agent.model.requests[-1].messages[0].text
    assert summary.endswith("waiting (This may have changed since.)")


async def test_a_refused_direct_call_promises_no_output():
    run = await Shop(permit=lambda ctx, args: False).agent().call("refund", {"order": "A"})
    assert "ended as denied" in repr(run)


async def test_a_stream_of_an_existing_run_refuses_not_to_drive():
    shop = Shop(approval=False)
    agent = shop.agent(A, "ok")
    run = await agent.run("go", drive=False)
    with pytest.raises(UsageError, match="watch"):
        await anext(agent.stream(run_id=run.id, drive=False))
    assert shop.ledger == []


@pytest.mark.parametrize(
    "wrap",
    [lambda work: {"sent": [work]}, asyncio.ensure_future, asyncio.gather],
    ids=["inside", "task", "gather"],
)
async def test_a_write_that_returns_work_it_did_not_await_is_in_doubt(wrap):
    shop, work = Shop(approval=False), asyncio.sleep(0)

    @tool(effect="write", approval=False)
    async def send():
        return wrap(work)

    run = await shop.agent([call("send"), A], "ok", tools=[*shop.tools, send]).run("go")
    assert (run.reason, run.calls[0].took_effect, shop.ledger) == ("unknown_outcome", False, [])
    assert "missing await" in run.calls[0].detail
    await asyncio.sleep(0.01)
    work.close()
