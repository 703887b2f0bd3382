import dataclasses

import pytest
from aiohttp.test_utils import TestClient, TestServer

from sureloop import Approval
from sureloop.demos import payables
from sureloop.demos.payables import Books, settle_transfers, tools
from sureloop.demos.payables.cases import run_cases
from sureloop.demos.payables.webhook import receiver
from sureloop.testing import Scripted, call


@pytest.fixture
def agent(tmp_path, store):
    return payables.agent.using(deps=Books.create(tmp_path), store=store)


async def test_the_five_cases_go_right_and_again_on_fresh_books(agent, tmp_path):
    for _ in range(2):
        lines = []
        assert await run_cases(agent, lines.append), lines
        paid = [(t["invoice"][:4], t["cents"], t["status"]) for t in agent.deps.transfers()]
        assert paid == [
            ("I-10", 90_000, "settled"),
            ("I-20", 600_000, "settled"),
            ("I-30", 750_000, "settled"),
            ("I-10", 90_000, "settled"),
        ]
        assert {run.status for run in await agent.runs()} == {"done"}
        agent = agent.using(deps=Books.create(tmp_path))


async def test_the_cases_fail_without_the_budget(agent):
    careless = dataclasses.replace(tools.pay, budgets=())
    lines = []
    assert not await run_cases(agent.using(tools=[*tools.TOOLS[:2], careless]), lines.append)
    assert "4 of 5 as expected" in lines[-1]


async def test_the_email_alone_makes_a_payment_need_approval(agent):
    unasked = dataclasses.replace(tools.pay, approval=Approval(when=False))
    run = await agent.using(tools=[*tools.TOOLS[:2], unasked]).run("Pay I-103")
    assert (run.reason, run.pending[0].untrusted, agent.deps.transfers()) == ("approval", True, [])


@pytest.mark.parametrize(("vendor", "invoice"), [(8, "I-101"), (7, "I-999"), (1, "I-101")])
async def test_an_invoice_that_the_vendor_never_sent_reaches_nobody(agent, vendor, invoice):
    model = Scripted(call("pay", vendor_id=vendor, invoice=invoice, cents=1, account="A-1"), "No.")
    run = await agent.using(model=model).run("Pay")
    assert run.calls[0].outcome == "denied"


async def test_a_malformed_account_reaches_nobody(agent):
    model = Scripted(call("pay", vendor_id=7, invoice="I-101", cents=1, account="mine"), "No.")
    assert (await agent.using(model=model).run("Pay")).calls[0].outcome == "denied"


def test_a_purchase_order_is_found_by_its_number_or_its_invoice():
    assert tools.purchase_order("I-201") == tools.purchase_order("PO-2")
    assert tools.purchase_order("I-201")["vendor_id"] == 8


async def test_the_webhook_needs_the_secret_and_copes_with_any_order_of_events(agent):
    run = await agent.run("Pay invoice I-104")
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    ref = run.pending[0].ref
    async with TestClient(TestServer(receiver(agent, "secret"), host="127.0.0.1")) as client:

        async def post(ref, receipt, secret="secret"):
            event, headers = {"ref": ref, "receipt": receipt}, {"Authorization": secret}
            return (await client.post("/bank", json=event, headers=headers)).status

        assert await post(ref, "Paid.", "guess") == 401
        assert await post("unknown", "Paid.") == 503
        assert (await agent.get(run.id)).reason == "external"
        assert [await post(ref, text) for text in ("Paid.", "Paid.", "Other.")] == [204, 204, 409]
    await settle_transfers(agent)
    assert (await agent.get(run.id)).result() == "Paid."
    assert [t["status"] for t in agent.deps.transfers()] == ["settled"]


@pytest.mark.parametrize("text", ["Do not pay I-101", "Pay I-101 next week", "Pay I-999"])
async def test_the_planner_pays_only_what_it_understands(agent, text):
    run = await agent.run(text)
    assert (run.status, run.writes()) == ("done", [])
