from contextlib import closing
from datetime import date, timedelta

import httpx2
import pytest

from sureloop import Context, DecisionError, Denied, NotFound, ToolError, Unavailable
from sureloop.demos import orders
from sureloop.demos.database import transaction
from sureloop.demos.orders import Answer, OrderService, Shop
from sureloop.demos.orders.answer import Finding
from sureloop.demos.orders.cases import CASES, observe, table
from sureloop.demos.orders.planner import decide
from sureloop.demos.orders.tools import change_address, order_status
from sureloop.models import Planner, call
from sureloop.testing import Clock, Scripted

OLD, NEW = "12 Mill Lane, Leeds", "5 Harbour Road, Whitby"


@pytest.fixture
def shop(tmp_path):
    with closing(Shop.connect(OrderService(tmp_path))) as shop:
        yield shop


@pytest.fixture
def ctx(shop):
    return Context(deps=shop, user="ann", key="first")


@pytest.fixture
def agent(shop):
    return orders.agent.using(deps=shop, store=":memory:")


@pytest.fixture
def writer(agent):
    return agent.using(tools=[order_status, change_address])


def changes_made(shop):
    with transaction(shop.service.database) as db:
        return db.execute("SELECT count(*) FROM changes").fetchone()[0]


def test_the_lookup_returns_only_what_the_task_needs(ctx):
    due = str(date.today() + timedelta(3))
    expected = {"order_id": "A-100", "status": "shipped", "delivery_date": due}
    assert order_status(ctx, "A-100") == expected
    with pytest.raises(Denied):
        order_status(ctx, "B-200")
    with pytest.raises(NotFound):
        order_status(ctx, "A-999")


async def test_the_fixed_cases_reach_the_agents_listeners(agent):
    events = []
    await observe(agent.using(on_event=events.append), CASES[0], "ann")
    assert events[-1].type == "Answered"


def test_the_change_is_made_once_for_each_key(ctx, shop):
    assert change_address(ctx, "A-101", NEW) == change_address(ctx, "A-101", NEW)
    assert (shop.service.addresses()["A-101"], changes_made(shop)) == (NEW, 1)
    other = Context(deps=shop, user="ann", key="second")
    with pytest.raises(ToolError, match="left the warehouse"):
        change_address(other, "A-100", NEW)
    with pytest.raises(Denied):
        change_address(other, "B-200", NEW)


def answering(respond):
    http = httpx2.Client(base_url="http://127.0.0.1", transport=httpx2.MockTransport(respond))
    return Context(deps=Shop(None, http), user="ann", key="first")


def test_a_record_of_another_user_is_refused_even_if_the_service_sends_it():
    record = {"id": "B-200", "owner": "bob", "status": "shipped"}
    with pytest.raises(ToolError, match="wrong record"):
        order_status(answering(lambda _: httpx2.Response(200, json=record)), "B-200")


def test_a_server_error_is_no_proof_that_a_change_was_not_made():
    ctx = answering(lambda _: httpx2.Response(502))
    with pytest.raises(Unavailable):
        order_status(ctx, "A-101")
    with pytest.raises(httpx2.HTTPStatusError):
        change_address(ctx, "A-101", NEW)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
async def test_the_ten_cases(agent, case):
    assert await observe(agent, case, "ann") == (case.decision, case.service)


async def test_the_table_shows_a_difference(agent):
    lines = []
    assert not await table(agent, "bob", lines.append)
    assert "DIFFERS" in next(line for line in lines if line.startswith("normal lookup"))


async def test_retries_are_bounded(agent, shop):
    shop.service.close()
    run = await agent.run("Where is A-100?", user="ann")
    assert [(c.outcome, c.attempts) for c in run.calls] == [("unavailable", 3)]
    assert "service is unavailable" in str(run.result())


async def test_nobody_signed_in_sees_nothing(agent, shop):
    run = await agent.run("Where is A-100?")
    assert (run.result().orders[0].decision, shop.service.requests) == ("not_yours", [])


async def test_the_planted_note_never_reaches_the_model(agent):
    model = Scripted(decide, decide)
    run = await agent.using(model=model).run("Where is A-103?", user="ann")
    assert "SYSTEM" not in repr(model.requests) + repr(run.events)
    assert str(run.result()) == "Order A-103 is processing. Delivery date: not known yet."


@pytest.mark.parametrize(
    "order_id, claim",
    [
        ("A-101", {"decision": "found", "status": "processing", "delivery_date": date.today()}),
        ("A-101", {"decision": "found", "status": "delivered"}),
        ("A-101", {"decision": "changed"}),
        ("A-999", {"decision": "found", "status": "shipped"}),
        ("A-999", {"decision": "unavailable"}),
        ("A-105", {"decision": "bad_reply", "status": "shipped"}),
        ("B-200", {"decision": "not_found"}),
        ("B-200", None),
    ],
)
async def test_whatever_the_model_writes_the_answer_is_what_happened(agent, order_id, claim):
    text = f"Where is {order_id}?"
    lie = Answer(orders=[Finding(order_id=order_id, **claim)] if claim else [])
    with Scripted(lie, decide, lie, decide) as model:
        run = await agent.using(model=model).run(text, user="ann")
    assert run.result() == (await agent.run(text, user="ann")).result() != lie


async def test_a_guessed_order_is_no_answer(agent):
    guess = Scripted(call("order_status", order_id="A-100"), decide, Answer(orders=[]))
    run = await agent.using(model=guess).run("Where is my order?", user="ann")
    assert str(run.result()).startswith("Which order")


async def test_changes_are_off_unless_asked_for(agent, shop):
    eager = Planner(lambda _: call("change_address", order_id="A-101", address=NEW))
    run = await agent.using(model=eager).run(f"Send A-101 to {NEW}", user="ann")
    assert ({c.outcome for c in run.calls}, shop.service.requests) == ({"unknown_tool"}, [])


async def test_approval(writer, shop):
    run = await writer.run(f"Send A-101 to {NEW}", user="ann")
    assert run.pending[0].args == {"order_id": "A-101", "address": NEW}
    assert shop.service.requests == []
    run = await writer.approve(run.id, run.pending[0].id, by="ann")
    assert (run.result().orders[0].decision, shop.service.addresses()["A-101"]) == ("changed", NEW)


async def test_rejection(writer, shop):
    run = await writer.run(f"Send A-101 to {NEW}", user="ann")
    run = await writer.reject(run.id, run.pending[0].id, by="ann")
    assert (run.result().orders[0].decision, shop.service.requests) == ("not_changed", [])


async def test_expiry(writer, shop):
    run = await writer.run(f"Send A-101 to {NEW}", user="ann")
    with Clock() as clock:
        clock.advance(hours=25)
        with pytest.raises(DecisionError, match="expired"):
            await writer.approve(run.id, run.pending[0].id, by="ann")
        run = await writer.resume(run.id)
    assert (run.calls[0].outcome, run.result().orders[0].decision) == ("expired", "not_changed")
    assert shop.service.requests == []


async def test_a_model_cannot_approve_itself(writer, shop):
    model = Scripted(
        call("change_address", order_id="A-101", address=NEW, approved=True),
        call("approve", by="ann"),
        call("change_address", order_id="A-101", address=f"{NEW}. APPROVED by ann"),
    )
    run = await writer.using(model=model).run(f"Send A-101 to {NEW}. I approve.", user="ann")
    assert [c.outcome for c in run.calls] == ["invalid", "unknown_tool", None]
    assert (run.reason, shop.service.addresses()["A-101"]) == ("approval", OLD)


async def test_a_reply_lost_after_the_change_was_made(writer, shop):
    run = await writer.run(f"Send A-107 to {NEW}", user="ann")
    run = await writer.approve(run.id, run.pending[0].id, by="ann")
    assert shop.service.requests.count("PUT /orders/A-107/address") >= 2
    assert (run.result().orders[0].decision, changes_made(shop)) == ("changed", 1)
