"""`Agent.call`: the gate with no model."""

import json
from datetime import date
from decimal import Decimal

import pytest
from core.kit import Shop, assert_valid, outcomes
from pydantic import BaseModel, SecretStr

from sureloop import Agent, Approval, DecisionError, MissingCode, UsageError, tool


async def test_a_call_waits_is_decided_and_runs_once(store):
    shop = Shop(store)
    agent = Agent("payments", tools=shop.tools, store=store)
    run = await agent.call("refund", {"order": "A", "cents": 9}, run_id="r", user="ann")
    assert (run.reason, run.pending[0].args) == ("approval", {"order": "A", "cents": 9})
    run = await agent.approve("r", run.pending[0].id, by="bob")
    assert (run.status, run.result(), run.steps) == ("done", "refunded", 0)
    assert await agent.call("refund", {"cents": 9, "order": "A"}, run_id="r", user="ann") == run
    assert (shop.ledger, await agent.runs()) == ([("A", 9)], [run])
    assert 'Done: refund(order="A", cents=9)' in run.report()
    for name, args in (("refund", {"order": "A", "cents": 10}), ("look", {"order": "A"})):
        with pytest.raises(UsageError, match="exists with another"):
            await agent.call(name, args, run_id="r", user="ann")


@pytest.mark.parametrize(
    ("name", "args", "outcome"),
    [
        ("nope", {}, "unknown_tool"),
        ("look", {"order": 1}, "invalid"),
        ("look", {"order": "missing"}, "not_found"),
    ],
)
def test_a_call_that_fails_is_done_and_has_no_result(name, args, outcome):
    run = Agent("a", tools=Shop().tools).call_sync(name, args)
    assert (run.status, run.output, outcomes(run)) == ("done", None, [outcome])
    with pytest.raises(UsageError, match=outcome):
        run.result()


async def test_a_recorded_call_is_recovered_by_a_process_that_has_its_tool(store):
    shop = Shop(store, approval=False)
    agent = Agent("a", tools=shop.tools, store=store)
    run = await agent.call("refund", {"order": "A"}, drive=False)
    with pytest.raises(MissingCode):
        await agent.using(tools=[]).resume(run.id)
    assert [run.output for run in await agent.recover()] == ["refunded"]


async def test_python_values_are_passed_as_their_json():
    @tool(effect="read")
    def due(day: date, amount: Decimal) -> str:
        return f"{day.year} {amount}"

    run = await Agent("a", tools=[due]).call(
        "due", {"day": date(2027, 1, 2), "amount": Decimal("1.10")}
    )
    assert run.output == "2027 1.10"


async def test_an_agent_without_a_model_starts_and_drives_no_run():
    agent = Shop().agent()
    with pytest.raises(UsageError, match="has no model"):
        await agent.using(model=None).run("go")
    run = await agent.run("go", drive=False)
    with pytest.raises(MissingCode, match="no model"):
        await agent.using(model=None).resume(run.id)


async def test_a_call_is_part_of_its_conversation(store):
    agent = Shop(store, approval=False).agent("Yes.")
    first = await agent.call("refund", {"order": "A"}, conversation="c")
    second = await agent.call("refund", {"order": "A"}, conversation="c")
    assert second.pending[0].duplicate_of == first.calls[0].id
    await agent.run("Was it refunded?", conversation="c")
    assert_valid(agent.model.requests[0].messages)


@pytest.mark.parametrize("written", ["1.234567890123456789", "12345678901234567.89"])
async def test_a_decimal_that_a_float_may_have_rounded_on_its_way_is_refused(written):
    @tool(effect="write", approval=False)
    async def pay(amount: Decimal, rate: float) -> str:
        """Pay."""
        return f"{amount} at {rate}"

    agent, number = Agent("payments", tools=[pay]), json.loads(written)
    [refused] = (await agent.call("pay", {"amount": number, "rate": 1})).calls
    assert (refused.outcome, "as a string" in refused.result) == ("invalid", True)
    for amount in (written, 1234567890123.45):
        run = await agent.call("pay", {"amount": amount, "rate": number})
        assert run.result() == f"{amount} at {number}"


async def test_a_secret_is_never_replaced_by_its_mask_nor_shown():
    class Login(BaseModel):
        password: SecretStr

    @tool(effect="write", approval=Approval(editable=["password"]))
    async def set_password(password: SecretStr) -> bool:
        return password.get_secret_value() == "hunter2"

    agent = Agent("accounts", tools=[set_password])
    run = await agent.call("set_password", {"password": "hunter2"})
    assert "hunter2" not in run.text + run.report()
    for args in (
        Login(password="new"),
        {"password": map(SecretStr, ["new"])},
        {"password": SecretStr("new")},
    ):
        with pytest.raises(UsageError, match="get_secret_value"):
            await agent.call("set_password", args)
    with pytest.raises(UsageError, match="get_secret_value"):
        await agent.approve(run.id, run.pending[0].id, by="bob", args=args)
    assert (await agent.approve(run.id, run.pending[0].id, by="bob")).result() is True


async def test_an_edit_that_copies_a_masked_secret_is_refused():
    class Login(BaseModel):
        name: str
        password: SecretStr

    @tool(effect="write", approval=Approval(editable=["login"]))
    async def create(login: Login) -> str:
        return login.password.get_secret_value()

    agent = Agent("accounts", tools=[create])
    run = await agent.call("create", {"login": {"name": "a", "password": "hunter2"}})
    [item] = run.pending
    edited = item.args["login"] | {"name": "b"}
    with pytest.raises(DecisionError, match="masked secret"):
        await agent.approve(run.id, item.id, by="bob", args={"login": edited})
    edit = {"login": edited | {"password": "new"}}
    run = await agent.approve(run.id, item.id, by="bob", args=edit)
    while run.pending:
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert run.result() == "new"
