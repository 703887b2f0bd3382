"""The experiment is fair: either set of tools can pass every case, and doing nothing cannot."""

import json
import re

import pytest

from sureloop import Agent
from sureloop.demos import support, tool_design
from sureloop.demos.tool_design import generic
from sureloop.demos.tool_design.cases import cases, state
from sureloop.evals import evaluate_sync
from sureloop.models import Planner, call
from sureloop.testing import Scripted

CASES = {case.request[0]: case for case in cases()}
LETTER = "Thanks! Invoice, Friday, maintenance, discount, renewal, cancellation, premium, basic."
ACTIONS = {"active": "renew", "cancelled": "cancel"}
SETS = {
    "purpose-built": {
        "read": lambda email: call("get_user_details", email=email),
        "send": lambda email: call("notify_customer", email=email, message=LETTER),
        "set": lambda email, field, value: call(
            "update_subscription", email=email, action=ACTIONS.get(value, f"switch_to_{value}")
        ),
    },
    "generic": {
        "read": lambda email: call("read_record", table="customers", key=email),
        "send": lambda email: call("send_message", channel="email", recipient=email, body=LETTER),
        "set": lambda email, field, value: call(
            "modify_record", table="customers", key=email, values={field: value}
        ),
    },
}


def knowing_the_answers(tools, start):
    """Reads a case's expectations, so it shows only that the tools can meet them."""

    def decide(request):
        case = CASES[request.text]
        if request.calls:
            return ", ".join(forms[0] for forms in case.facts) or "Done."
        calls = [tools["read"](email) for email in start]
        for name, wanted in case.changes.items():
            if name.startswith("mail to "):
                calls.append(tools["send"](name.removeprefix("mail to ")))
                continue
            field = "plan" if wanted["plan"] != start[name]["plan"] else "status"
            calls.append(tools["set"](name, field, wanted[field]))
        return calls

    return Planner(decide)


def test_both_sets_can_pass_every_case_and_the_baselines_cannot(tmp_path):
    suite, start = tool_design.suite(support.agent.model), state(support.Desk.create(tmp_path))
    for name, tools in SETS.items():
        suite.variants[name] = suite.variants[name].using(model=knowing_the_answers(tools, start))
    result = evaluate_sync(suite, store=":memory:")
    assert [t.why for t in result.trials if t.variant in SETS and not t.passed] == []
    passed = {variant: result.stats(variant).passed for variant in result.variants}
    assert passed == {"purpose-built": 36, "generic": 36, "echo": 1, "do-nothing": 1}
    assert len(result.tagged("held-out").cases) == 12


def test_the_sets_have_the_same_gates_and_the_wrappers_thirty_parameters():
    def gates(tools):
        return [(t.effect, t.approval_rule.when, t.permit, t.timeout) for t in tools]

    assert gates(generic.TOOLS) == gates(support.TOOLS)
    assert sum(len(tool.spec.parameters["properties"]) for tool in generic.TOOLS) == 30


@pytest.fixture
def use(tmp_path):
    desk = support.Desk.create(tmp_path)

    def use(tool, **args):
        args |= {} if tool == "send_message" or "table" in args else {"table": "customers"}
        agent = Agent("g", model=Scripted(call(tool, **args), "Ok"), tools=generic.TOOLS, deps=desk)
        run = agent.run_sync("Go")
        for item in run.pending:
            run = agent.approve_sync(run.id, item.id, by="ann")
        return run.calls[0].result

    return use


def test_the_wrappers_read(use):
    page = {"fields": ["name"], "sort_by": "ends", "descending": True, "offset": 1, "limit": 1}
    premium = use("query_table", filters={"plan": "Premium"}, **page)
    assert premium == {"total": 6, "rows": [{"name": "Carlos Ruiz"}]}
    assert use("query_table", search="smith", count_only=True) == {"total": 2}
    assert "Use: name, email" in use("query_table", filters={"tier": "gold"})
    by_name = {"key": "Jane Doe", "key_field": "name", "fields": ["plan"], "format": "csv"}
    assert use("read_record", **by_name).split() == ["plan", "basic"]
    assert "6 records" in use("read_record", key="premium", key_field="plan")


def test_the_wrappers_write(use):
    mail = {"channel": "sms", "recipient": "jane@co.com", "body": "Hi $x", "cc": ["bob@co.com"]}
    use("send_message", **mail, dry_run=True)
    assert "No record" in use("send_message", **mail | {"cc": ["x@co.com"]})
    use("send_message", **mail, variables={"x": "you"}, subject="News", priority="high")
    assert use("query_table", table="messages")["total"] == 2
    related = json.dumps(use("read_record", key="bob@co.com", include_related=True))
    assert re.search(r"sms, high\] News.*Hi you", related)

    change = {"key": "bob@co.com", "values": {"plan": "free", "status": "active"}}
    assert use("modify_record", **change, dry_run=True)["record"]["plan"] == "premium"
    assert "only_if" in use("modify_record", **change, only_if={"status": "active"})
    assert "Set plan to" in use("modify_record", key="bob@co.com", values={"plan": "gold"})
    assert use("modify_record", **change, fields=["plan", "status"])["record"] == change["values"]
