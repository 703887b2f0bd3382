"""`on_pending` hears of each item that waits for a person, at least once."""

import asyncio

from core.kit import Shop

from sureloop import Approval, wait
from sureloop.testing import Clock, call

A, B = call("refund", order="A"), call("refund", order="B")


async def test_each_item_is_told_once_also_from_a_child(store):
    shop, heard = Shop(store, approval=Approval(quorum=2)), []
    child = shop.agent([A, B], name="kid")
    agent = shop.agent(call("kid", request="go"), tools=[child.as_tool("")])
    agent = agent.using(on_pending=lambda run, item: heard.append((run.id, item.id)))
    run = await agent.run("go")
    await agent.approve(run.id, run.pending[0].id, by="bob")
    await agent.recover()
    assert (heard, await agent.due()) == ([(run.id, item.id) for item in run.pending], [])


async def test_a_timer_needs_no_person():
    heard = []
    agent = Shop().agent(call("wait", days=1), tools=[wait], on_pending=lambda *a: heard.append(a))
    await agent.run("go")
    assert (heard, await agent.due()) == ([], [])


async def test_a_failure_or_a_crash_is_made_up_for_with_backoff(store):
    tries = []

    def flaky(run, item):
        tries.append(item.id)
        if len(tries) < 3:
            raise ConnectionError("https://hooks.example/SECRET")

    silent = Shop(store).agent(A)  # As if its process had died before it could tell anybody.
    run, agent, counts = await silent.run("go"), silent.using(on_pending=flaky), []
    with Clock() as clock:
        for seconds in (0, 1, 5, 6, 5, 1000):
            clock.advance(seconds)
            await agent.recover()
            counts.append(len(tries))
    assert counts == [1, 1, 2, 2, 3, 3]
    errors = [e.error for e in (await agent.get(run.id)).events if e.type == "Notified"]
    assert [bool(error) for error in errors] == [True, True, False] and "SECRET" not in str(errors)


async def test_a_slow_channel_holds_no_run_and_loses_no_notice(store):
    release, heard = asyncio.Event(), []

    async def slow(run, item):
        await release.wait()
        heard.append(item.args["order"])

    agent = Shop(store).agent(A, B, on_pending=slow)
    run = await agent.run("go")
    await agent.approve(run.id, run.pending[0].id, by="bob")
    release.set()
    await agent.recover()
    assert heard == ["A", "B"]
