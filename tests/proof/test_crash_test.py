from dataclasses import dataclass, field, replace

import pytest
from proof.shop import Ledger, balance, charge, plan, refund, shop

from sureloop import Agent, Context, UsageError, ask_person, tool
from sureloop.stores import Query
from sureloop.testing import (
    CrashTestFailed,
    Scripted,
    call,
    crash_point,
    crash_test,
    crash_test_sync,
    faulty,
)


@dataclass
class Bank:
    paid: list = field(default_factory=list)
    keys: set = field(default_factory=set)


def paying(service, effect="idempotent"):
    @tool(effect=effect)
    def pay(ctx: Context) -> str:
        """Pay."""
        service(ctx.deps, ctx.key)
        return "paid"

    return lambda: Agent("payer", model=Scripted(call("pay"), "Paid"), tools=[pay], deps=Bank())


def honours_its_key(bank, key):
    if key not in bank.keys:
        bank.keys.add(key)
        bank.paid.append(5)


def ignores_its_key(bank, key):
    bank.paid.append(5)


def paid_once(run, bank):
    assert bank.paid == [5], f"paid {bank.paid}"


async def test_every_commit_is_a_point_twice_and_a_script_keeps_its_place():
    trials = await crash_test(paying(honours_its_key), "Pay", check=paid_once)
    assert {trial.run.output for trial in trials} == {"Paid"}
    before, after = trials[::2], trials[1::2]
    for one, other in zip(before, after, strict=True):
        assert one.point.partition("before ")[2] == other.point.partition("after ")[2]
    recorded = " ".join(trial.point for trial in after)
    assert all(event.type in recorded for event in trials[-1].run.events)


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_tool_that_claims_idempotent_and_ignores_its_key_is_caught(blocking):
    setup = paying(ignores_its_key)
    with pytest.raises(CrashTestFailed, match=r"after pay ran.*paid \[5, 5\]") as failed:
        if blocking:
            crash_test_sync(setup, "Pay", check=paid_once)
        else:
            await crash_test(setup, "Pay", check=paid_once)
    assert len(failed.value.trials) == 1


async def test_the_same_tool_declared_a_write_passes_and_waits_in_doubt():
    setup = paying(ignores_its_key, "write")
    trials = await crash_test(setup, "Pay", check=lambda run, bank: len(bank.paid) <= 1)
    assert [trial.run.reason for trial in trials].count("unknown_outcome") == 2


async def test_a_crash_point_catches_a_service_that_stores_its_key_too_late():
    def service(bank, key):
        if key not in bank.keys:
            bank.paid.append(5)
            crash_point("between paying and storing the key")
            bank.keys.add(key)

    with pytest.raises(CrashTestFailed, match="between paying and storing the key"):
        await crash_test(paying(service), "Pay", check=paid_once)


@pytest.mark.parametrize(
    ("verdict", "told"), [(False, "returned False"), ("", "returned ''"), ("too much", "too much")]
)
async def test_a_check_that_fails_without_a_crash_says_so(verdict, told):
    with pytest.raises(CrashTestFailed, match=f"without any crash.\n.*{told}"):
        await crash_test(paying(honours_its_key), "Pay", check=lambda run, bank: verdict)


@pytest.mark.parametrize(
    "mistake",
    [
        {"setup": Bank},
        {"setup": paying(honours_its_key)()},
        {"check": lambda run, bank: bank.paid},
        {"check": None},
        {"by": 5},
        {"args": {}, "text": call("pay")},
        {"text": lambda agent, run_id: None},
        {"user": "ann", "text": lambda agent, run_id: None},
        {"person": lambda item, bank: "yes"},
    ],
)
async def test_a_mistake_in_the_test_itself_is_named(mistake):
    arguments = {"setup": paying(honours_its_key), "text": "Pay", "check": paid_once} | mistake
    with pytest.raises(UsageError, match=next(iter(mistake))):
        await crash_test(**arguments)


async def test_the_agents_own_store_is_left_alone(tmp_path):
    await crash_test(paying(honours_its_key), "Pay", check=paid_once, conversation="talk")
    assert list(tmp_path.iterdir()) == []


def truthful(item, ledger):
    if item.kind == "unknown_outcome":
        return f"{item.tool} {item.args['cents']}" in ledger.read()
    return "Go on" if item.kind == "handoff" else item.args["cents"] != 13


def exactly_what_took_effect(run, ledger):
    calls = [c for each in (run, *run.children) for c in each.calls if not c.child]
    recorded = [f"{c.tool} {c.args['cents']}" for c in calls if c.took_effect]
    assert run.status == "done"
    assert sorted(ledger.read()) == sorted(set(recorded))


async def test_a_two_level_agent_repeats_no_effect_at_any_point(store, tmp_path_factory):
    below = plan([call("balance"), call("refund", cents=1)], call("charge", cents=2))
    text = plan([call("clerk", request=below), call("refund", cents=3)], call("charge", cents=4))
    trials = await crash_test(
        lambda: shop(None, Ledger(tmp_path_factory.mktemp("ledger"))),
        text,
        check=exactly_what_took_effect,
        person=truthful,
        store=store,
    )
    assert len(trials) > 50
    assert {len(trial.run.children) for trial in trials} == {1}
    kept = shop(store, None)
    clerks = await kept.store.find(Query(agent="clerk", any_sandbox=True))
    assert len(clerks) == len(trials) + 2  # Two live on.
    assert await kept.runs() == []  # Trials are not listed with real runs.


async def test_faults_refusals_and_hand_offs_survive_every_point(store, tmp_path_factory):
    def setup():
        tools = [faulty(replace(refund, retries=0), "lost_reply"), charge, balance, ask_person]
        return shop(None, Ledger(tmp_path_factory.mktemp("ledger")), tools=tools)

    text = plan(
        [call("balance"), call("ask_person", question="Sure?"), call("refund", cents=1)],
        [call("charge", cents=13), call("charge", cents=2)],
    )

    def check(run, ledger):
        exactly_what_took_effect(run, ledger)
        assert [each.outcome for each in run.calls] == ["ok", "ok", "ok", "rejected", "skipped"]

    await crash_test(setup, text, check=check, person=truthful, store=store)
