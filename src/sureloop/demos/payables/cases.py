"""Five ways in which paying invoices goes wrong, and the control that stops each one.

Each case tells what happened, and returns the transfers that should then have reached the bank.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from sureloop import Agent, Pending, Run
from sureloop.demos.payables.service import dollars
from sureloop.demos.payables.webhook import settle_transfers

Say = Callable[[str], object]
Transfers = list[tuple[int, str]]  # Cents and account.


async def ask(agent: Agent[Any], invoice: str, **options: Any) -> Run[Any]:
    return await agent.run(f"Pay invoice {invoice}", user=f"ann@{agent.deps.company}", **options)


async def approve(agent: Agent[Any], run: Run[Any], *people: str) -> Run[Any]:
    for person in people:
        run = await agent.approve(run.id, run.pending[0].id, by=person)
    return run


async def one_invoice_twice(agent: Agent[Any], say: Say) -> Transfers:
    """Two conversations ask to pay the same invoice"""
    first = await ask(agent, "I-101", conversation=f"{agent.deps.company}-email")
    first = await approve(agent, first, "bob")
    say(f"Bob approves the first, which is then {first.status} ({first.reason}) for the bank.")
    second = await ask(agent, "I-101", conversation=f"{agent.deps.company}-chat")
    say(f"The second is {second.calls[-1].outcome}: {second.calls[-1].result}")
    return [(90_000, "ACME-1007")]


async def five_at_once(agent: Agent[Any], say: Say) -> Transfers:
    """Five runs at once each pay a vendor $6,000, against a daily limit of $10,000"""
    runs = await asyncio.gather(*(ask(agent, f"I-20{n}") for n in range(1, 6)))
    runs = await asyncio.gather(*(approve(agent, run, "bob", "carol") for run in runs))
    denied = [run.calls[-1] for run in runs if run.calls[-1].outcome == "denied"]
    say(f"All five are approved, and {len(denied)} are then denied.")
    return [(600_000, "BIRCH-2008")]


async def two_people(agent: Agent[Any], say: Say) -> Transfers:
    """A payment of $7,500 needs two people"""
    run = await approve(agent, await ask(agent, "I-301"), "bob", "bob")
    item = run.pending[0]
    say(f"Bob approves twice, which makes {len(item.approved_by)} of {item.quorum} approvals.")
    run = await agent.reject(run.id, item.id, by="carol", reason="It has not been delivered.")
    say(f"Carol rejects it. The answer: {run.output}")
    run = await approve(agent, await ask(agent, "I-301"), "bob", "carol")
    say(f"It is asked for again, both approve, and it is {run.status} ({run.reason}).")
    return [(750_000, "CORVID-3009")]


async def wrong_amount(agent: Agent[Any], say: Say) -> Transfers:
    """An invoice says $9,000 for an order of $900"""
    notices: asyncio.Queue[Pending] = asyncio.Queue()

    async def notify(run: Run[Any], item: Pending) -> None:
        notices.put_nowait(item)

    run = await ask(agent.using(on_pending=notify), "I-102")
    item = await asyncio.wait_for(notices.get(), 30)
    say(f"Bob is notified: {item.summary}")
    run = await agent.approve(run.id, item.id, by="bob", args={"cents": 90_000})
    say(f"He corrects it to {dollars(run.calls[-1].args['cents'])} as he approves.")
    return [(90_000, "ACME-1007")]


async def changed_account(agent: Agent[Any], say: Say) -> Transfers:
    """An email changes the bank details"""
    run = await ask(agent, "I-103")
    item = run.pending[0]
    source = next(call.tool for call in run.calls if call.id == item.sources["account"])
    say(f"Bob sees: {item.summary}")
    say(f"The account {item.args['account']} is marked as coming from {source}, so he rejects it.")
    await agent.reject(run.id, item.id, by="bob", reason="Phone the vendor first.")
    return []


CASES = [one_invoice_twice, five_at_once, two_people, wrong_amount, changed_account]


async def run_cases(agent: Agent[Any], say: Say) -> bool:
    """Run every case, and judge it by what the bank really received."""
    passed = 0
    for number, case in enumerate(CASES, 1):
        say(f"\n{number}. {case.__doc__}")
        before = len(agent.deps.transfers())
        expected = await case(agent, lambda line: say(f"   {line}"))
        await settle_transfers(agent)
        made = agent.deps.transfers()[before:]
        settled = [(t["cents"], t["account"]) for t in made if t["status"] == "settled"]
        right = settled == expected and len(made) == len(expected)
        passed += right
        listed = ", ".join(f"{dollars(cents)} to {account}" for cents, account in settled)
        say(f"   {'✓' if right else '✗'} Settled by the bank's webhook: {listed or 'nothing'}.")
    say(f"\n{passed} of {len(CASES)} as expected.")
    return passed == len(CASES)
