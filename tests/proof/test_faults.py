from dataclasses import replace

import pytest
from proof.shop import approved, balance, charge, plan, refund, shop

from sureloop import DecisionError, NotFound, UsageError
from sureloop.testing import Clock, Scripted, call, faulty


@pytest.fixture
def agent(ledger):
    return shop(":memory:", ledger)


@pytest.mark.parametrize(
    ("fault", "outcome", "effects"),
    [
        ("ok", "ok", 1),
        ("error", "unknown", 0),
        ("unavailable", "unavailable", 0),
        ("timeout", "unknown", 0),
        ("lost_reply", "unknown", 1),
        ("malformed", "bad_output", 1),
        (NotFound("No card."), "not_found", 0),
    ],
)
async def test_each_fault_of_a_write(agent, ledger, fault, outcome, effects):
    agent = agent.using(tools=[faulty(replace(charge, approval=False), fault)])
    run = await agent.run(plan(call("charge", cents=5)))
    assert (run.calls[0].outcome, len(ledger.read())) == (outcome, effects)


async def test_faults_come_in_order_and_then_the_tool_works(agent):
    run = await agent.using(tools=[faulty(balance, "timeout", "unavailable")]).run(
        plan(call("balance"))
    )
    retries = [event.outcome for event in run.events if event.type == "Retrying"]
    assert (retries, run.calls[0].result) == (["timeout", "unavailable"], 100)


async def test_a_toolsets_tools_share_its_faults(agent, ledger):
    class Server:
        async def list_tools(self):
            return [refund]

    agent = agent.using(tools=[faulty(Server(), "lost_reply")])
    run = await agent.resume((await approved(agent, plan(call("refund", cents=5)))).id)
    assert (run.status, run.calls[0].attempts, ledger.read()) == ("done", 2, ["refund 5"])


async def test_a_toolset_with_faults_keeps_its_instructions(agent):
    class Server:
        async def list_tools(self):
            self.instructions = "Give amounts in cents."  # An MCP server has them only once listed.
            return [refund]

    model = Scripted("Hi")
    await agent.using(model=model, tools=[faulty(Server(), "error")]).run("Hello")
    assert "Give amounts in cents." in model.requests[0].instructions


@pytest.mark.parametrize(
    ("fault", "reason", "output"),
    [
        ("error", "model_error", "first"),
        ("unavailable", "model_unavailable", "first"),
        ("timeout", "model_unavailable", "first"),
        ("lost_reply", "model_unavailable", "second"),
        (KeyError(), "model_error", "first"),
    ],
)
async def test_each_fault_of_a_model_fails_the_run_resumably(agent, fault, reason, output):
    agent = agent.using(model=faulty(Scripted("first", "second"), fault))
    run = await agent.run("Hello")
    assert (run.status, run.reason) == ("failed", reason)
    assert (await agent.resume(run.id)).output == output


async def test_a_malformed_reply_is_sent_back(agent):
    run = await agent.using(model=faulty(Scripted("Hi"), "malformed")).run("Hello")
    assert (run.output, run.calls[0].outcome) == ("Hi", "invalid")


def test_what_is_no_fault_or_no_target_is_refused(agent):
    for arguments in [(charge, "slow"), (print, "error"), (agent.tools[-1], "error")]:
        with pytest.raises(UsageError):
            faulty(*arguments)


async def test_the_clock_expires_an_approval_and_is_put_back(agent):
    run = await agent.run(plan(call("charge", cents=5)))
    with Clock() as clock:
        clock.advance(days=1)
        with pytest.raises(DecisionError, match="expired"):
            await agent.approve(run.id, run.pending[0].id, by="ann")
    assert (await agent.approve(run.id, run.pending[0].id, by="ann")).status == "done"
    with pytest.raises(UsageError, match="with Clock"):
        clock.advance(1)
