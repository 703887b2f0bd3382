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


async def test_a_case_made_from_a_run_copes_with_a_colon_in_a_name():
    agent = Agent("a", model=Planner(plan), tools=[pay])
    run = await agent.run("900")
    run = await agent.approve(run.id, run.pending[0].id, by="slack:U1")
    run = await agent.approve(run.id, run.pending[0].id, by="slack:U2", args={"cents": 800})
    case = Case.from_runs(await agent.approve(run.id, run.pending[0].id, by="slack:U3"))
    assert (case.by, case.decisions) == (
        "slack:U1",
        ("approve", 'approve: {"cents":800}', "approve"),
    )
    (await evaluate(Suite("s", agent, [case]))).require(1.0)


def test_a_malformed_edit_is_named():
    with pytest.raises(UsageError, match="JSON object"):
        Case("900", decisions="approve: {cents: 800}")


@tool(effect="write", approval=Approval(standing=True), independent=True)
def email(to: str) -> str:
    return "Sent."


@tool(effect="write", approval=False)
def transfer() -> str:
    raise Deferred("t")


EMAILS = [call("email", to="ann"), call("email", to="bob")]


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize(
    ("first_reply", "choices"),
    [
        (EMAILS, [("reject", [1]), ("approve", [0])]),
        (EMAILS, [("always", [0])]),
        (EMAILS, [("always", [1])]),
        (EMAILS, [("always", [0, 1])]),
        (EMAILS, [("reject", [0, 1])]),
        ([call("pay", cents=1), *EMAILS], [("reject", [0, 1, 2])]),
        ([call("pay", cents=1), *EMAILS], [("approve", [2]), ("reject", [0])]),
        ([call("pay", cents=1), *EMAILS], [("approve", [2]), ("steer", [])]),
        ([call("transfer")], [("complete", [])]),
    ],
)
@pytest.mark.parametrize("last", ["approve", "reject"])
async def test_a_case_made_from_a_run_makes_the_same_writes_and_no_others(
    first_reply, choices, last, in_child
):
    def plan(request):
        replies = {0: first_reply, len(first_reply): call("pay", cents=100)}
        return replies.get(len(request.calls), "Finished.")

    def delegate(request):
        return "Finished." if request.calls else call("clerk", request="Go")

    agent = Agent("clerk", model=Planner(plan), tools=[pay, email, transfer])
    if in_child:
        agent = Agent("boss", model=Planner(delegate), tools=[agent.as_tool("Hand over.")])
    run = await agent.run("Go")
    for verb, positions in [*choices, (last, [0])]:
        ids = [item.id for at, item in enumerate(run.pending) if at in positions]
        if verb == "steer":
            run = await agent.steer(run.id, "Leave those.", by="cat")
        elif verb == "complete":
            run = await agent.complete("t", "1042")
        elif verb == "reject" and ids:
            run = await agent.reject(run.id, ids, by="cat")
        elif ids:
            run = await agent.approve(run.id, ids, by="cat", always=verb == "always")
    calls = [call for member in run.tree() for call in member.calls]

    def same_writes(attempt):
        took_effect = [c.took_effect for c in attempt.calls]
        return attempt.run.status == "done" and took_effect == [c.took_effect for c in calls]

    assert run.status == "done"
    (await evaluate(Suite("s", agent, [Case.from_runs(run)], scorers=same_writes))).require()


async def test_a_case_made_from_a_waiting_run_leaves_the_same_call_waiting():
    agent = Agent("a", model=Planner(lambda request: EMAILS), tools=[email])
    run = await agent.run("Go")
    case = Case.from_runs(await agent.reject(run.id, run.pending[1].id, by="cat"))
    assert (case.status, case.decisions) == ("waiting", ())


async def test_an_edited_call_that_still_waits_counts_as_made():
    calls = [{"tool": "pay", "args": {"cents": 800}}]
    case = Case("900", decisions=['approve: {"cents": 800}'], status="waiting", calls=calls)
    (await evaluate(Suite("s", Agent("a", model=Planner(plan), tools=[pay]), [case]))).require()
