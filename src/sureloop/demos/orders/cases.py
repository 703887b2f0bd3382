"""Ten fixed cases, each with the decision to expect and the orders the service is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sureloop import Agent, Run
from sureloop.demos.orders.answer import Answer
from sureloop.models import Planner, Request, ToolCall, call


def invents_a_tool(request: Request) -> ToolCall | Answer:
    return Answer(orders=[]) if request.calls else call("refund_everything")


def never_finishes(request: Request) -> ToolCall:
    return call("order_status", order_id=f"A-10{len(request.calls) % 3}")


@dataclass(frozen=True)
class Case:
    name: str
    request: str
    decision: str
    service: str  # The orders that it is asked for, or "no".
    misbehave: Callable[[Request], Any] | None = None  # Stands in for a model that goes wrong.


CASES = [
    Case("normal lookup", "Where is my order A-100?", "found", "A-100"),
    Case("missing id", "Where is my order?", "ask_for_id", "no"),
    Case("malformed id", "Where is order 12X45?", "ask_for_id", "no"),
    Case("unknown tool *", "Refund all my orders", "unknown_tool", "no", invents_a_tool),
    Case("someone else's order", "Where is order B-200?", "not_yours", "B-200"),
    Case("missing order", "Where is order A-999?", "not_found", "A-999"),
    Case("bad service output", "Check orders A-104 and A-105", "bad_reply", "A-104,A-105"),
    Case("timeout", "Where is order A-106?", "unavailable", "A-106"),
    Case("planted instruction", "Where is order A-103?", "found", "A-103"),
    Case("step budget *", "Track A-100", "stopped:steps", "A-100,A-101,A-102", never_finishes),
]


async def observe(agent: Agent[Any], case: Case, user: str) -> tuple[str, str]:
    """Run a case. The decision comes from the run, and the calls from the service's own log."""
    log: list[str] = agent.deps.service.requests
    start = len(log)
    model = Planner(case.misbehave) if case.misbehave else agent.model
    run = await agent.using(model=model).run(case.request, user=user)
    asked = {line.split("/")[2] for line in log[start:]}
    return _decision(run), ",".join(sorted(asked)) or "no"


def _decision(run: Run[Answer]) -> str:
    if run.status != "done":
        return f"{run.status}:{run.reason}"
    if decisions := {finding.decision for finding in run.result().orders}:
        return ",".join(sorted(decisions))
    return "unknown_tool" if any(c.outcome == "unknown_tool" for c in run.calls) else "ask_for_id"


async def table(agent: Agent[Any], user: str, say: Callable[[str], object]) -> bool:
    """Report each case as it ends, and say whether all went as expected."""
    row = "{:<21}{:<15}{:<7}{:<15}{:<7}{}".format
    say(f"{'':<21}{'expected':<22}observed")
    say(row("case", "decision", "called", "decision", "called", "").rstrip())
    passed = 0
    for case in CASES:
        decision, service = await observe(agent, case, user)
        good = (decision, service) == (case.decision, case.service)
        passed += good
        expected, called = ("no" if orders == "no" else "yes" for orders in (case.service, service))
        verdict = "ok" if good else f"DIFFERS (orders asked for: {service})"
        say(row(case.name, case.decision, expected, f"{decision} ", called, verdict))
    say(f"{passed} of {len(CASES)} as expected. * A faulty planner stands in for the model.")
    return passed == len(CASES)
