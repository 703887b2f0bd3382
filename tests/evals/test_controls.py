"""Cases that script quorums, edits, standing approvals, callbacks and steering."""

import pytest

from sureloop import Agent, Approval, Budget, Deferred, UsageError, tool
from sureloop.evals import Case, Suite, evaluate
from sureloop.models import Planner, call


@tool(
    effect="write",
    approval=Approval(quorum=lambda ctx, a: 1 + (a.cents > 500), editable=["cents"], standing=True),
    once=lambda ctx, args: args.cents,
    budgets=[Budget("day", 1000, amount=lambda ctx, args: args.cents)],
)
def pay(cents: int) -> str:
    if cents == 7:
        raise Deferred
    return "Paid."


def plan(request):
    said = [m.text for m in request.messages if type(m).__name__ == "UserMessage"][-1]
    done = [c for c in request.calls if c.outcome != "skipped"]
    return "Finished." if done else [call("pay", cents=int(cents)) for cents in said.split()]


def paid(*amounts, outcome="ok"):
    return [{"tool": "pay", "args": {"cents": cents}, "outcome": outcome} for cents in amounts]


CASES = [
    Case("900", decisions="approve", calls=paid(900)),
    Case("900", decisions="Approve by cat", status="waiting"),
    Case("900", decisions=['approve: {"cents": 800}', "approve by cat"], calls=paid(800)),
    Case("1 2", decisions=["always"], calls=paid(1, 2)),
    Case("1 2", decisions=["always"], untrusted=True, id="stranger", status="waiting"),
    Case("7", decisions=["approve", "complete: settled"], calls=paid(7)),
    Case("7", decisions=["approve", "fail: bounced"], calls=paid(7, outcome="error")),
    Case("900", decisions=["steer: 300", "approve"], calls=paid(300)),
]


async def test_each_control_can_be_scripted_and_trials_use_up_nothing_real(store):
    agent = Agent("a", model=Planner(plan), tools=[pay], store=store)
    (await evaluate(Suite("s", agent, CASES), trials=2, store=store)).require(1.0)
    assert ((await agent.run("900")).reason, len(await agent.calls())) == ("approval", 1)


async def test_a_case_made_from_a_run_repeats_its_edit_and_its_people():
    agent = Agent("a", model=Planner(plan), tools=[pay])
    run = await agent.run("900")
    run = await agent.approve(run.id, run.pending[0].id, by="bob", args={"cents": 800})
    case = Case.from_runs(await agent.approve(run.id, run.pending[0].id, by="cat"))
    assert (case.by, case.decisions) == ("bob", ('approve: {"cents":800}', "approve by cat"))
    (await evaluate(Suite("s", agent, [case]))).require(1.0)


def test_a_malformed_edit_is_named():
    with pytest.raises(UsageError, match="JSON object"):
        Case("900", decisions="approve: {cents: 800}")
