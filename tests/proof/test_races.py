"""Interleavings of processes that once went wrong, each as a plain example."""

import pytest
from proof.shop import approved, balance, plan, shop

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
