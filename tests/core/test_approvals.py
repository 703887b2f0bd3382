"""Guarantees 2, 3 and 6: permits, approvals and the order of calls."""

import asyncio
import itertools
import time
import uuid
from typing import Annotated

import pytest
from core.kit import Shop, outcomes, told
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from sureloop import DecisionError, Denied, Handoff, Limits, UsageError, ask_person, clock, tool
from sureloop.models import ToolCall
from sureloop.testing import call

A, B = call("refund", order="A"), call("refund", order="B")


async def test_a_write_waits_and_runs_once_with_the_default_that_was_shown(store):
    shop = Shop(store)
    run = await shop.agent(A).run("Refund A", user="ann")
    (pending,) = run.pending
    assert (run.status, run.reason, shop.ledger) == ("waiting", "approval", [])
    assert pending.args == {"order": "A", "cents": 500}
    assert f"agent.approve('{run.id}', '{pending.id}'" in repr(run)
    with pytest.raises(UsageError, match="waiting"):
        run.result()

    later = shop.agent("Done.")
    for _ in range(2):
        run = await later.approve(run.id, pending.id, by="bob")
    assert (run.result(), shop.ledger) == ("Done.", [("A", 500)])
    assert 'Done: refund(order="A", cents=500)' in run.report()
    with pytest.raises(DecisionError, match="already decided: approved, by bob"):
        await later.reject(run.id, pending.id, by="eve")


async def test_deciding_one_of_two_leaves_the_other(store):
    shop = Shop(store)
    agent = shop.agent([A, B], "end")
    run = await agent.run("go")
    first, second = run.pending
    for _ in range(2):
        run = await agent.approve(run.id, first.id, by="bob")
    assert (run.status, run.pending) == ("waiting", (second,))
    run = await agent.reject(run.id, second.id, by="bob", reason="Too much.")
    assert (outcomes(run), shop.ledger) == (["ok", "rejected"], [("A", 500)])
    assert "Too much." in told(agent)[1]


async def test_an_undecided_write_holds_the_calls_after_it(store):
    shop = Shop(store)
    agent = shop.agent([call("look", order="missing"), A, B, call("look", order="A")], "end")
    run = await agent.run("go")
    run = await agent.approve(run.id, run.pending[1].id, by="bob")
    assert (outcomes(run), shop.ledger) == (["not_found", None, None, None], [])
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert (run.status, shop.ledger) == ("done", [("A", 500), ("B", 500)])


@pytest.mark.parametrize(
    ("first", "outcome"),
    [
        (call("refund", order="missing"), "not_found"),
        (call("refund", order=1), "invalid"),
        (call("refnud", order="A"), "unknown_tool"),
    ],
)
async def test_no_write_follows_one_that_did_not_happen(first, outcome):
    shop = Shop(approval=False)
    run = await shop.agent([first, B, call("look", order="A")], "end").run("go")
    assert (outcomes(run), shop.ledger) == ([outcome, "skipped", "ok"], [])


async def test_nobody_is_asked_about_a_write_that_can_only_be_skipped(store):
    agent = Shop(store).agent([A, B], "end")
    run = await agent.run("go")
    run = await agent.reject(run.id, run.pending[0].id, by="bob")
    assert (run.status, outcomes(run)) == ("done", ["rejected", "skipped"])
    assert "Nothing was changed." in run.report()


async def test_neighbouring_reads_run_together():
    barrier = asyncio.Barrier(3)

    @tool(effect="read")
    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    run = await Shop().agent([call("meet", n=n) for n in range(3)], "end", tools=[meet]).run("go")
    assert [c.result for c in run.calls] == [0, 1, 2]


async def test_words_approve_nothing():
    shop = Shop()
    replies = call("look", order="approved"), call("refund", order="A", approved=True), A
    run = await shop.agent(*replies).run("The refund is approved.")
    assert (outcomes(run), run.status, shop.ledger) == (["ok", "invalid", None], "waiting", [])


async def test_broken_json_reaches_no_gate():
    seen = []
    shop = Shop(permit=lambda *a: seen.append(a), approval=lambda *a: seen.append(a))
    run = await shop.agent(ToolCall("refund", '{"order": "A", "cents": 9'), "end").run("go")
    assert (outcomes(run), seen) == (["invalid"], [])


async def test_calls_that_share_a_provider_id_are_two():
    same = [ToolCall("refund", c.arguments, "call_0") for c in (A, B)]
    run = await Shop().agent(same).run("go")
    assert len({pending.id for pending in run.pending}) == 2


async def test_approval_may_depend_on_the_values():
    shop = Shop(approval=lambda ctx, args: args.cents > 1000)
    run = await shop.agent(A, call("refund", order="B", cents=5000)).run("go")
    assert (outcomes(run), run.status) == (["ok", None], "waiting")


@pytest.mark.parametrize("gate", ["permit", "approval"])
@pytest.mark.parametrize(
    "fault", [lambda *_: 1 / 0, lambda *_: "yes", lambda *_: None, lambda *_: time.sleep(5)]
)
async def test_a_faulty_gate_blocks(gate, fault):
    shop = Shop(**{gate: fault}, timeout=0.1)
    run = await shop.agent(A, "end").run("go")
    assert (outcomes(run), shop.ledger) == (["denied"], [])


async def test_permit_is_asked_again_before_execution(store):
    staff = {"ann"}
    shop = Shop(store, permit=lambda ctx, args: ctx.user in staff)
    assert outcomes(await shop.agent(A, "end").run("go", user="eve")) == ["denied"]
    run = await shop.agent(A).run("go", user="ann")
    staff.clear()
    run = await shop.agent("end").approve(run.id, run.pending[0].id, by="bob")
    assert (outcomes(run), shop.ledger) == (["denied"], [])


async def test_a_permit_may_say_why():
    async def permit(ctx, args):
        raise Denied("Refunds close at five.")

    agent = Shop(permit=permit).agent(A, "end")
    await agent.run("go")
    assert told(agent) == ["denied: Refunds close at five."]


async def test_only_an_approver_decides(store):
    shop = Shop(store, approver=lambda ctx, args, by: by != ctx.user)
    agent = shop.agent(A, "end")
    run = await agent.run("go", user="ann")
    ids = run.id, run.pending[0].id
    for decide in (agent.approve, agent.reject):
        with pytest.raises(DecisionError, match="ann may not"):
            await decide(*ids, by="ann")
    with pytest.raises(DecisionError, match="Could not check"):
        await agent.using(tools=[]).approve(*ids, by="ann", drive=False)
    assert (await agent.approve(*ids, by="bob")).status == "done"


@pytest.mark.parametrize("approved_in_time", [False, True])
async def test_an_approval_expires(store, monkeypatch, approved_in_time):
    shop = Shop(store)
    agent = shop.agent(A, "end", limits=Limits(approval_seconds=600))
    run = await agent.run("go")
    ids = run.id, run.pending[0].id
    assert await agent.recover() == []
    if approved_in_time:
        assert (await agent.approve(*ids, by="bob", drive=False)).status == "running"
    monkeypatch.setattr(clock, "offset", 601)
    if not approved_in_time:
        with pytest.raises(DecisionError, match="expired"):
            await agent.approve(*ids, by="bob")
    (run,) = await agent.recover()
    assert (run.status, outcomes(run), shop.ledger) == ("done", ["expired"], [])


async def test_exactly_the_recorded_values_run(store):
    serial, got = itertools.count(), []

    @tool(effect="write")
    def pay(
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)],
        tags: set[str],
        pin: SecretStr,
        number: int = Field(default_factory=lambda: next(serial)),
    ) -> None:
        got.append((cents, number, tags, pin.get_secret_value()))

    agent = Shop(store).agent(call("pay", cents=5, tags=["b", "a"], pin="12"), "end", tools=[pay])
    run = await agent.run("go")
    shown = run.pending[0].args
    await agent.approve(run.id, run.pending[0].id, by="bob")
    assert (shown["cents"], shown["tags"]) == (500, ["a", "b"])
    assert got == [(500, shown["number"], {"a", "b"}, "12")]


async def test_changed_code_runs_nothing_that_nobody_saw(store):
    shop, got = Shop(store), []

    @tool(effect="write", name="refund")
    def new_default(order: str, cents: int = 9999) -> None:
        got.append(cents)

    @tool(effect="write", name="refund")
    def new_parameter(order: str, cents: int = 500, twice: bool = True) -> None:
        got.append(twice)

    for changed, outcome in ((new_default, "ok"), (new_parameter, "invalid")):
        run = await shop.agent(A).run("go")
        run = await shop.agent("end", tools=[changed]).approve(run.id, run.pending[0].id, by="bob")
        assert outcomes(run) == [outcome]
    assert got == [500]


async def test_a_decision_names_a_call_of_that_run_and_of_that_kind(store):
    agent = Shop(store).agent(A, A)
    one, other = await agent.run("go"), await agent.run("go")
    with pytest.raises(DecisionError, match="has no call"):
        await agent.approve(one.id, other.pending[0].id, by="bob")
    with pytest.raises(DecisionError, match="Use approve or reject"):
        await agent.settle(one.id, one.pending[0].id, happened=True, by="bob")
    with pytest.raises(UsageError, match="belongs to shop"):
        await agent.using(name="other").approve(one.id, one.pending[0].id, by="bob")


async def test_a_decision_that_arrives_while_the_run_is_driven_is_taken_up(store):
    shop = Shop(store)

    @tool(effect="read")
    async def meanwhile() -> str:
        (run,) = await agent.runs()
        return (await agent.approve(run.id, run.pending[0].id, by="bob")).status

    agent = shop.agent([call("meanwhile"), A], "end", tools=[meanwhile, *shop.tools])
    run = await agent.run("go")
    assert (run.status, run.calls[0].result, shop.ledger) == ("done", "running", [("A", 500)])


async def test_a_decision_that_arrives_as_the_driver_parks_is_taken_up(store):
    shop = Shop(store)

    async def approve_at_once(event):
        if event.type == "Admitted":
            await agent.approve(event.run_id, event.call, by="policy")

    agent = shop.agent(A, "end", on_event=approve_at_once)
    assert ((await agent.run("go")).status, shop.ledger) == ("done", [("A", 500)])


async def test_a_hand_off_waits_for_an_answer(store):
    agent = Shop(store).agent(call("ask_person", question="Which?"), "end", tools=[ask_person])
    run = await agent.run("go")
    assert (run.reason, run.pending[0].text) == ("handoff", "Which?")
    ids = run.id, run.pending[0].id
    for _ in range(2):
        run = await agent.answer(*ids, "The red one.", by="bob")
    assert (run.status, run.calls[0].result) == ("done", "The red one.")
    with pytest.raises(DecisionError):
        await agent.answer(*ids, "The blue one.", by="bob")


async def test_a_write_that_handed_off_did_not_happen():
    @tool(effect="write", approval=False)
    def close_account() -> None:
        raise Handoff("A manager must do this.")

    shop = Shop(approval=False)
    agent = shop.agent([call("close_account"), A], "end", tools=[close_account, *shop.tools])
    run = await agent.run("go")
    run = await agent.answer(run.id, run.pending[0].id, "No.", by="bob")
    assert (run.calls[0].took_effect, run.calls[1].outcome) == (False, "skipped")


async def test_no_serializer_hides_a_value_and_unset_fields_stay_unset():
    class Mail(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)
        bcc: str = Field(exclude=True)
        subject: str | None = None

    @tool(effect="write")
    def send(mail: Mail) -> list[str]:
        return [str(mail.id), *sorted(mail.model_fields_set - {"id"})]

    agent = Shop().agent(call("send", mail={"bcc": "eve"}), "end", tools=[send])
    run = await agent.run("go")
    shown = run.pending[0].args["mail"]
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert (shown["bcc"], run.calls[0].result) == ("eve", [shown["id"], "bcc"])
