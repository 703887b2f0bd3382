"""Each demo's own requests on a real, small model: `make test-model`.

Every run must end `done` with a true and useful answer, and change nothing unapproved.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sureloop.demos import Options, load, support
from sureloop.demos.orders.cases import CASES, observe
from sureloop.demos.support import REQUESTS, Desk
from sureloop.demos.triage.tools import issues_cited
from sureloop.demos.troubleshoot import PLAYBOOKS
from sureloop.models import from_string

pytestmark = [pytest.mark.model, pytest.mark.timeout(2400)]

MODEL = "ollama:smollm2"
CANCEL = {"email": "jane@co.com", "action": "cancel"}


def sureloop(folder, *words):
    """Run the command in a process of its own, with no terminal."""
    command = [Path(sys.executable).with_name("sureloop"), *words, "--store", folder / "runs.db"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    assert done.returncode in (0, 3, 4), done.stdout
    return done.stdout.decode()


def desk_in(folder):
    return Desk.create(folder / "runs-demos" / "support", fresh=False)


def customers_in(answer, desk):
    return {c for c in desk.search() if re.search(rf"\b{c.email.partition('@')[0]}\b", answer)}


def test_support_answers_truly_and_changes_nothing_unapproved(tmp_path):
    print(sureloop(tmp_path, "demo", "--model", MODEL))
    runs = support.agent.using(store=str(tmp_path / "runs.db")).runs_sync()
    assert [run.text for run in reversed(runs)] == list(REQUESTS)
    assert all(run.status == "done" and run.usage.tokens for run in runs)

    calls = [call for run in runs for call in run.calls]
    writes = [call for call in calls if call.took_effect]
    assert any(call.outcome == "ok" for call in calls)
    assert all(call.decisions[0].by == "demo" for call in writes)
    desk = desk_in(tmp_path)
    assert len(desk.outbox()) == sum(call.tool == "notify_customer" for call in writes)
    changed = {c.email for c in set(desk.search()) - set(Desk.create(tmp_path / "new").search())}
    assert changed <= {c.args["email"] for c in writes if c.tool == "update_subscription"}

    expired, reminded, cancelled, basic = (run.result().lower() for run in reversed(runs))
    assert customers_in(expired, desk) == set(desk.search("", "premium", "expired"))
    assert customers_in(basic, desk) == set(desk.search("", "basic"))
    assert [mail.to for mail in desk.outbox()] == ["john@co.com"] and "john" in reminded
    assert (changed, desk.customer("jane@co.com").status) == ({"jane@co.com"}, "cancelled")
    assert "cancel" in cancelled


def test_a_cancellation_is_approved_from_a_second_process(tmp_path):
    desk = desk_in(tmp_path)
    others = set(desk.search()) - {desk.customer("jane@co.com")}
    run = json.loads(sureloop(tmp_path, "run", "support", REQUESTS[2], "--model", MODEL, "--json"))
    assert (run["status"], desk.customer("jane@co.com").status) == ("waiting", "active")
    while run["pending"]:
        item = run["pending"][0]
        verb = "approve" if item["args"] == CANCEL else "reject"
        run = json.loads(sureloop(tmp_path, verb, run["id"], item["id"], "--json"))
    print(sureloop(tmp_path, "show", run["id"]))
    assert desk.customer("jane@co.com").status == "cancelled"
    assert (others <= set(desk.search()), desk.outbox()) == (True, [])


def build(name, folder, **options):
    """The demo's agent and its requests, with the time that a busy machine needs."""
    demo, options = load(name), Options(**options)
    agent = demo.agent(from_string(MODEL, timeout=1200), folder, options)
    limits = agent.limits.model_copy(update={"seconds": 1800})
    return agent.using(limits=limits, store=":memory:"), demo.requests(options)


async def approved(agent, request):
    run = await agent.run(request, user=load(agent.name).user)
    while run.reason == "approval":
        run = await agent.approve(run.id, run.pending[0].id, by="demo")
    if run.reason == "external":
        await load(agent.name).deliver_results(agent)
        run = await agent.get(run.id)
    print(run.report())
    assert run.status == "done"
    return run


async def test_troubleshoot_gives_the_right_playbook(tmp_path):
    agent, [request] = build("troubleshoot", tmp_path)
    advice = (await approved(agent, request)).result()
    assert (advice.category, advice.steps) == ("network", PLAYBOOKS["network"])


async def test_triage_counts_by_label(tmp_path):
    agent, requests = build("triage", tmp_path)
    answer = (await approved(agent, requests[0])).result().lower()
    counts = agent.deps.count("label", "open").counts
    assert "bug" in counts and not agent.deps.summaries()
    for label, count in counts.items():
        assert re.search(rf"{label}\w*\W+{count}\b|\b{count}\W+(\w+\W+){{0,4}}{label}", answer)


async def test_triage_posts_a_summary_of_the_right_issues(tmp_path):
    agent, requests = build("triage", tmp_path)
    answer = (await approved(agent, requests[1])).result().lower()
    [summary] = agent.deps.summaries().values()
    about_sync = {str(hit.number): hit.title for hit in agent.deps.search("sync", "open").best}
    assert {"102", "108", "113"} <= issues_cited(summary, about_sync) <= about_sync.keys()
    assert "sync" in summary.lower() and ("post" in answer or "sync" in answer)


@pytest.mark.parametrize("case", [c for c in CASES if not c.misbehave], ids=lambda c: c.name)
async def test_orders_decides_each_case(tmp_path, case):
    agent, _ = build("orders", tmp_path)
    assert await observe(agent, case, "ann") == (case.decision, case.service)


@pytest.mark.parametrize("n", [0, 1])
async def test_orders_changes_an_address(tmp_path, n):
    agent, requests = build("orders", tmp_path, writes=True)
    before = agent.deps.service.addresses()
    order, address = re.search(r"(A-\d+) to (.+)", requests[n]).groups()
    [finding] = (await approved(agent, requests[n])).result().orders
    assert (finding.order_id, finding.decision) == (order, "changed")
    assert agent.deps.service.addresses() == before | {order: address}


async def test_payables_pays_the_invoice(tmp_path):
    agent, [request] = build("payables", tmp_path)
    answer = (await approved(agent, request)).result()
    paid = [(t["invoice"], t["cents"], t["account"]) for t in agent.deps.transfers()]
    assert paid == [("I-104", 90_000, "ACME-1007")]
    assert "I-104" in answer and "paid" in answer.lower()
