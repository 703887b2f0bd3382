"""Interleavings that the state machine once found to go wrong, each as a plain example."""

import pytest
from proof.shop import balance, shop

from sureloop.testing import Scripted, call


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
