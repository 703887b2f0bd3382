import pytest
from proof.shop import plan, until

from sureloop.testing import call

CHARGE, REFUND = call("charge", cents=5), call("refund", cents=5)


async def test_one_approval_from_several_processes_runs_one_call_once(agent, ledger, processes):
    run = await agent.run(plan([CHARGE, REFUND]))
    first, second = run.pending
    for approver in [each.tell("approve", run.id, first.id, by="ann") for each in processes(3)]:
        assert await approver.outcome() in ("running", "waiting")
    run = await agent.get(run.id)
    assert (run.pending, len(run.calls[0].decisions)) == ((second,), 1)
    assert ledger.read() == ["charge 5"]


async def test_of_an_approval_and_a_rejection_at_once_one_stands(agent, ledger, processes):
    run = await agent.run(plan(CHARGE))
    yes, no = processes(2)
    yes.tell("approve", run.id, run.pending[0].id, by="ann")
    no.tell("reject", run.id, run.pending[0].id, by="bob")
    assert (await yes.outcome(), await no.outcome(), ledger.read()) in [
        ("done", "DecisionError", ["charge 5"]),
        ("DecisionError", "done", []),
    ]


async def test_two_approvals_from_two_processes_strand_neither(agent, ledger, processes):
    run = await agent.run(plan([CHARGE, REFUND]))
    approvers = processes(2)
    for approver, item in zip(approvers, run.pending, strict=True):
        approver.tell("approve", run.id, item.id, by="ann")
    assert "done" in [await approver.outcome() for approver in approvers]
    assert ledger.read() == ["charge 5", "refund 5"]


@pytest.mark.parametrize("drive", [True, False])
async def test_a_decision_reaches_a_driver_in_another_process(agent, ledger, processes, drive):
    run = await agent.run(plan([CHARGE, REFUND]))
    first, second = run.pending
    ledger.hold()
    driver = processes(1)[0].tell("approve", run.id, first.id, by="ann")
    await until(ledger.read)
    assert (await agent.approve(run.id, second.id, by="bob", drive=drive)).status == "running"
    ledger.release()
    assert await driver.outcome() == "done"
    assert ledger.read() == ["charge 5", "refund 5"]


async def test_a_decision_is_taken_up_by_the_driver_of_its_conversation(agent, ledger, processes):
    earlier = await agent.run(plan(REFUND), conversation="talk")
    later = await agent.run(plan(CHARGE), conversation="talk")
    ledger.hold()
    driver = processes(1)[0].tell("approve", later.id, later.pending[0].id, by="ann")
    await until(ledger.read)
    await agent.approve(earlier.id, earlier.pending[0].id, by="bob")
    ledger.release()
    await driver.outcome()
    assert [run.status for run in await agent.runs()] == ["done", "done"]
    assert ledger.read() == ["charge 5", "refund 5"]


async def test_a_child_writes_waits_and_is_resumed_through_its_parent(agent, ledger, processes):
    run = await agent.run(plan(call("clerk", request=plan(CHARGE, REFUND))))
    for process, status in zip(processes(2), ["waiting", "done"], strict=True):
        [item] = (await agent.get(run.id)).pending
        assert await process.tell("approve", run.id, item.id, by="ann").outcome() == status
    assert ledger.read() == ["charge 5", "refund 5"]
