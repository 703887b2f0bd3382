"""Guarantee 5: no write is duplicated by the model."""

import uuid
from decimal import Decimal
from secrets import token_hex

from core.kit import Shop, outcomes
from pydantic import Field, SecretStr

from sureloop import clock, tool
from sureloop.testing import Clock, call

A, B = call("refund", order="A"), call("refund", order="B")


async def test_a_repeat_of_the_last_write_is_not_executed(store):
    shop = Shop(store, approval=False)
    spelled_out = call("refund", cents=500.0, order="A")
    run = await shop.agent(A, A, call("look", order="A"), [spelled_out, B], "end").run("go")
    assert outcomes(run) == ["ok", "repeated", "ok", "repeated", "ok"]
    assert shop.ledger == [("A", 500), ("B", 500)]


async def test_twins_in_one_reply_are_one_approval():
    run = await Shop().agent([A, A]).run("go")
    assert (outcomes(run), len(run.pending)) == ([None, "repeated"], 1)


async def test_a_repeat_of_an_earlier_write_needs_approval(store):
    for replies in ((A, B, A), (A, [B, A])):
        shop = Shop(store, approval=False)
        agent = shop.agent(*replies, "end")
        run = await agent.run("go")
        assert (run.pending[0].duplicate_of, len(shop.ledger)) == (run.calls[0].id, 2)
        await agent.approve(run.id, run.pending[0].id, by="bob")
        assert len(shop.ledger) == 3


async def test_a_write_that_failed_may_be_tried_again():
    missing = call("refund", order="missing")
    run = await Shop(approval=False).agent(missing, missing, "end").run("go")
    assert outcomes(run) == ["not_found", "not_found"]


async def test_repeatable_turns_both_off():
    shop = Shop(approval=False, repeatable=True)
    await shop.agent([A, A], B, A, "end").run("go")
    assert len(shop.ledger) == 4


async def test_a_fresh_default_or_another_spelling_hides_no_repeat():
    @tool(effect="write", approval=False)
    def pay(amount: Decimal, ref: uuid.UUID = Field(default_factory=uuid.uuid4)) -> None: ...  # noqa: B008

    agent = Shop().agent(call("pay", amount="5.00"), call("pay", amount=5), "end", tools=[pay])
    assert outcomes(await agent.run("go")) == ["ok", "repeated"]


async def test_a_write_of_an_earlier_run_in_the_conversation_needs_approval(store):
    shop = Shop(store, approval=False)
    agent = shop.agent(A, "end", A, A, "end")
    first = await agent.run("go", conversation="c")
    assert (await agent.run("again", conversation="c")).pending[0].duplicate_of == first.calls[0].id
    assert (await agent.run("again", conversation="other")).status == "done"


async def test_a_default_spelled_out_hides_no_repeat_and_secrets_differ():
    @tool(effect="write", approval=False)
    def pay(
        pin: SecretStr, note: str = "", ref: str = Field(default_factory=token_hex)
    ) -> None: ...

    replies = call("pay", pin="1"), call("pay", pin="1", note=""), call("pay", pin="2"), "end"
    assert outcomes(await Shop().agent(*replies, tools=[pay]).run("go")) == ["ok", "repeated", "ok"]


async def test_an_expired_approval_is_no_twin(monkeypatch):
    agent = Shop().agent(A, A)
    await agent.run("go", conversation="c")
    monkeypatch.setattr(clock, "offset", 90_000)
    assert (await agent.run("again", conversation="c")).reason == "approval"


async def test_expired_duplicates_do_not_hide_the_write_that_took_effect(store):
    shop = Shop(store, approval=False)
    with Clock() as time:
        first = await shop.agent(A, "end").run("go", conversation="c")
        for _ in range(45):
            time.advance(days=2)
            run = await shop.agent(A, "end").run("go", conversation="c")
            assert [item.duplicate_of for item in run.pending] == [first.calls[0].id]
    assert len(shop.ledger) == 1


async def test_expired_duplicates_do_not_hide_the_same_users_write_in_doubt(store):
    @tool(effect="write")
    async def refund(order: str) -> str:
        raise ConnectionError

    agent = Shop(store).agent(tools=[refund])
    with Clock() as time:
        first = await agent.call("refund", {"order": "A"}, user="ann")
        await agent.approve(first.id, first.pending[0].id, by="bob")
        for _ in range(12):
            time.advance(days=2)
            run = await agent.call("refund", {"order": "A"}, user="ann")
            assert run.pending[0].duplicate_of == first.calls[0].id
