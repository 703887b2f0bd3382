"""Effects and crashes: real processes, real `kill -9`, and effects counted outside the store."""

import asyncio
import os
import signal
import threading
from dataclasses import replace

import pytest
from proof.shop import approved, charge, plan, refund, take_over, until

from sureloop import RunBusy, Unavailable, tool
from sureloop.testing import Clock, Scripted, StandIn, call, faulty
from sureloop.testing.provider import error

CHARGE, REFUND = call("charge", cents=5), call("refund", cents=5)


@pytest.fixture
def inside_the_write(agent, store, ledger, processes):
    """Has another process drive a run as far as its first effect, and stay there."""

    async def start(*steps):
        run = await approved(agent, plan(*steps))
        ledger.hold()
        [driver] = processes(1, f"{store}?lease=3" if "://" in store else store)
        driver.tell("resume", run.id)
        await until(ledger.read)
        return run, driver

    return start


async def test_a_500_after_a_charge_retries_only_the_model_request(agent, ledger):
    with StandIn(CHARGE, error(500), "Done") as provider:
        agent = agent.using(model=provider.model("chat"))
        run = await agent.resume((await approved(agent, "Charge 5")).id)
    assert (run.status, len(provider.requests)) == ("done", 3)
    assert provider.requests[1].body == provider.requests[2].body
    assert ledger.read() == ["charge 5"]


@pytest.mark.parametrize(("happened", "outcome"), [(True, "ok"), (False, "error")])
async def test_a_write_killed_after_its_effect_waits_in_doubt(
    agent, ledger, inside_the_write, happened, outcome
):
    run, driver = await inside_the_write(CHARGE)
    driver.kill()
    ledger.release()
    for _ in range(2):
        run = await take_over(agent, run.id)
        assert (run.status, run.reason) == ("waiting", "unknown_outcome")
        assert run.calls[0].outcome == "unknown"
    run = await agent.settle(run.id, run.pending[0].id, happened=happened, by="ann")
    assert (run.status, run.calls[0].outcome) == ("done", outcome)
    assert ledger.read() == ["charge 5"]


async def test_an_idempotent_call_killed_after_its_effect_is_retried_with_its_key(
    agent, ledger, inside_the_write
):
    run, driver = await inside_the_write(REFUND)
    driver.kill()
    run = await take_over(agent, run.id)
    first, second = ledger.read("keys")
    assert (run.status, run.calls[0].attempts, first) == ("done", 2, second)
    assert ledger.read() == ["refund 5"]


async def test_a_key_is_not_trusted_after_an_hour(agent, ledger, inside_the_write):
    run, driver = await inside_the_write(REFUND)
    driver.kill()
    with Clock() as clock:
        clock.advance(minutes=61)
        run = await take_over(agent, run.id)
    assert (run.reason, len(ledger.read("keys"))) == ("unknown_outcome", 1)


@pytest.mark.parametrize(("then", "now"), [("charge", "idempotent"), ("refund", "write")])
async def test_recovery_uses_the_stricter_of_the_recorded_and_the_current_effect(
    agent, ledger, inside_the_write, then, now
):
    run, driver = await inside_the_write(call(then, cents=5))
    driver.kill()
    ledger.release()
    changed = agent.using(tools=[replace(charge, effect=now), replace(refund, effect=now)])
    run = await take_over(changed, run.id)
    assert (run.reason, run.calls[0].attempts) == ("unknown_outcome", 1)


@pytest.mark.parametrize(
    ("found", "status"), [("charged", "done"), (None, "waiting"), ("", "waiting")]
)
async def test_reconcile_can_only_confirm(agent, ledger, inside_the_write, found, status):
    run, driver = await inside_the_write(CHARGE)
    driver.kill()
    ledger.release()
    looking = agent.using(tools=[replace(charge, reconcile=lambda ctx, args: found)])
    assert (await take_over(looking, run.id)).status == status
    assert ledger.read() == ["charge 5"]


async def test_recover_takes_a_killed_run_and_leaves_a_live_one(agent, inside_the_write):
    run, driver = await inside_the_write(REFUND)
    assert await agent.recover() == []
    driver.kill()
    while not (recovered := await agent.recover()):  # A lease must run out first.
        await asyncio.sleep(0.1)
    assert [(each.id, each.status) for each in recovered] == [(run.id, "done")]


async def test_a_timeout_and_then_unavailable_is_still_in_doubt(agent, ledger):
    flaky = faulty(refund, "lost_reply", Unavailable("down"), Unavailable("down"))
    agent = agent.using(tools=[flaky])
    run = await agent.resume((await approved(agent, plan(REFUND))).id)
    assert (run.reason, run.calls[0].attempts) == ("unknown_outcome", 3)
    assert ledger.read() == ["refund 5"]


async def test_nobody_takes_a_run_whose_tool_outlasts_any_lease(agent, ledger, inside_the_write):
    run, driver = await inside_the_write(CHARGE)
    with pytest.raises(RunBusy) as busy:
        await agent.resume(run.id)
    lease = busy.value.retry_after or 0
    with Clock() as clock:
        clock.advance(hours=2)
        for _ in range(10):
            await asyncio.sleep(lease / 6)
            with pytest.raises(RunBusy):
                await agent.resume(run.id)
    ledger.release()
    assert await driver.outcome() == "done"
    assert ledger.read() == ["charge 5"]


async def test_of_processes_that_resume_at_once_one_drives(agent, ledger, processes):
    run = await approved(agent, plan(CHARGE))
    ledger.hold()
    drivers = [process.tell("resume", run.id) for process in processes(3)]
    await until(lambda: sum(driver.ended for driver in drivers) == 2)
    ledger.release()
    assert sorted([await driver.outcome() for driver in drivers]) == ["RunBusy", "RunBusy", "done"]
    assert ledger.read() == ["charge 5"]


async def test_a_late_result_closes_the_doubt(agent, ledger):
    agent = agent.using(tools=[replace(charge, timeout=0.05)])
    ledger.hold()
    run = await agent.resume((await approved(agent, plan(CHARGE))).id)
    assert run.reason == "unknown_outcome"  # Back while the write is still blocked.
    ledger.release()
    async for event in agent.watch(run.id, since=len(run.events)):
        assert (event.type, event.via, event.result) == ("Finished", "late", "charged")
        break
    [run] = await agent.recover()
    assert (run.status, run.calls[0].outcome) == ("done", "ok")
    assert ledger.read() == ["charge 5"]


async def test_a_write_that_the_model_repeats_happens_once(agent, ledger):
    agent = agent.using(tools=[replace(charge, approval=False)])
    run = await agent.run(plan(CHARGE, CHARGE, CHARGE, CHARGE))
    assert [each.outcome for each in run.calls] == ["ok", "repeated", "repeated", "repeated"]
    assert ledger.read() == ["charge 5"]


async def test_a_webhook_delivered_to_two_processes_makes_one_run(agent, ledger, processes):
    handlers = [process.tell("run", plan(CHARGE), run_id="event-7") for process in processes(2)]
    assert {await handler.outcome() for handler in handlers} - {"RunBusy"} == {"waiting"}
    run = await agent.run(plan(CHARGE), run_id="event-7")
    await agent.approve(run.id, run.pending[0].id, by="ann")
    assert (await agent.run(plan(CHARGE), run_id="event-7")).status == "done"
    assert [(each.id, len(each.calls)) for each in await agent.runs()] == [("event-7", 1)]
    assert ledger.read() == ["charge 5"]


async def test_an_exception_that_cannot_be_pickled_or_printed_is_recorded(agent):
    class Awkward(Exception):
        def __str__(self):
            raise ValueError

        __repr__ = __reduce__ = __str__

    @tool(effect="read")
    def look() -> str:
        """Look."""
        raise Awkward(threading.Lock())

    run = await agent.using(tools=[look], model=Scripted(call("look"), "Sorry")).run("Look")
    run = await agent.get(run.id)
    assert (run.output, run.calls[0].outcome) == ("Sorry", "error")
    assert "Awkward" in run.report()


async def test_a_cancel_from_another_process_lets_a_started_write_finish(
    agent, ledger, inside_the_write
):
    run, driver = await inside_the_write([CHARGE, REFUND])
    run = await agent.cancel(run.id, by="ann")
    assert [item.kind for item in run.pending] == ["unknown_outcome"]
    ledger.release()
    assert await driver.outcome() == "cancelled"
    run = await agent.get(run.id)
    assert ([each.outcome for each in run.calls], run.pending) == (["ok", "cancelled"], ())
    assert ledger.read() == ["charge 5"]


async def test_a_killed_write_of_a_cancelled_run_can_be_settled(agent, inside_the_write):
    run, driver = await inside_the_write(CHARGE)
    driver.kill()
    run = await agent.cancel(run.id, by="ann")
    run = await agent.settle(run.id, run.pending[0].id, happened=True, by="ann")
    assert (run.status, run.calls[0].took_effect, run.pending) == ("cancelled", True, ())


async def test_ctrl_c_lets_a_started_write_finish_and_leaves_a_resumable_run(
    agent, ledger, inside_the_write
):
    run, driver = await inside_the_write(CHARGE)
    os.kill(driver.pid, signal.SIGINT)
    await asyncio.sleep(0.1)
    ledger.release()
    await until(lambda: driver.ended)
    run = await agent.resume(run.id)
    assert (run.status, run.calls[0].outcome) == ("done", "ok")
    assert ledger.read() == ["charge 5"]


async def test_a_child_killed_in_its_write_is_resumed_and_never_started_again(
    agent, ledger, inside_the_write
):
    run, driver = await inside_the_write(call("clerk", request=plan(CHARGE)))
    driver.kill()
    ledger.release()
    run = await take_over(agent, run.id)
    [child], [doubt] = run.children, run.pending
    assert (doubt.kind, doubt.run_id) == ("unknown_outcome", child.id)
    assert (await agent.settle(run.id, doubt.id, happened=True, by="ann")).status == "done"
    assert len(await agent.using(name="clerk").runs()) == 1
    assert ledger.read() == ["charge 5"]


@pytest.mark.parametrize("proposal", [CHARGE, call("clerk", request=plan(CHARGE))])
async def test_a_cancel_that_overtakes_a_reply_starts_nothing(agent, ledger, proposal):
    async def too_late(request):
        await agent.cancel("run", by="ann")
        return proposal

    tools = [replace(charge, approval=False), agent.tools[-1]]
    run = await agent.using(model=Scripted(too_late), tools=tools).run("Go", run_id="run")
    assert (run.status, ledger.read()) == ("cancelled", [])
    assert await agent.using(name="clerk").runs() == []


@pytest.mark.parametrize("permit", [None, lambda ctx, args: True], ids=["ungated", "permit"])
@pytest.mark.parametrize("approval", [False, True])
async def test_a_late_result_overrules_a_wrong_settlement_and_stops_the_repeat(
    agent, ledger, permit, approval
):
    async def again_as_the_first_lands(request):
        ledger.release()
        async for event in agent.watch("run"):
            if event.type == "Finished" and event.via == "late":
                break
        return CHARGE

    tools = [replace(charge, timeout=0.3)]
    agent = agent.using(model=Scripted(CHARGE, again_as_the_first_lands, "Done"), tools=tools)
    ledger.hold()
    run = await agent.resume((await approved(agent, "Charge", run_id="run")).id)
    agent = agent.using(tools=[replace(charge, approval=approval, permit=permit)])
    run = await agent.settle(run.id, run.pending[0].id, happened=False, by="ann")
    for item in run.pending:  # Admitted before the driver knew. It is checked again before it runs.
        run = await agent.approve(run.id, item.id, by="ann")
    assert [each.outcome for each in run.calls] == ["ok", "repeated"]
    assert ledger.read() == ["charge 5"]
