"""What a model in JSON mode is told after its results, in whole runs over HTTP."""

import json

import jsonschema
import pytest

from sureloop import Agent, Limits, NotFound, tool
from sureloop.testing.provider import StandIn


@tool(effect="read")
def find_bills(name: str = "") -> str:
    """List bills."""
    return "B-7 and B-8, both unpaid"


@tool(effect="read")
def wait(seconds: int) -> str:
    """Pause."""
    return "The time has passed."


@tool(effect="write", approval=False)
def pay(bill: str) -> str:
    """Pay a bill."""
    if bill not in ("B-7", "B-8"):
        raise NotFound(f"There is no bill {bill}. Use find_bills.")
    return "Paid."


@tool(effect="write", approval=False)
def email(to: str) -> str:
    """Send a receipt."""
    return "Sent."


FIND, WAIT = ("find_bills", {}), ("wait", {"seconds": 5})
PAY, GUESS, EMAIL = ("pay", {"bill": "B-7"}), ("pay", {"bill": "B-1"}), ("email", {"to": "ann"})


def reply_of(*calls):
    return {"calls": [{"name": name, "arguments": args} for name, args in calls]}


def play(request, *steps):
    """The run, and the body of the request that followed each step's calls."""
    with StandIn(*(json.dumps(reply_of(*step)) for step in steps), '{"answer": "Ok"}') as provider:
        model, tools = provider.model(tool_mode="json"), [find_bills, wait, pay, email]
        run = Agent("bills", model=model, tools=tools, limits=Limits(repeats=9)).run_sync(request)
    assert run.status == "done"
    return run, [got.body for got in provider.requests[1:]]


def added(body):
    """The runtime's own words after the newest results."""
    return body["messages"][-1]["content"].partition("\n\n")[2]


def allows(body, *calls):
    schema = body["response_format"]["json_schema"]["schema"]
    return jsonschema.Draft202012Validator(schema).is_valid(reply_of(*calls))


@pytest.mark.parametrize(
    "request_text",
    ["Pay Johnson and Johnson 500 dollars", "Pay Ann's older bill", "Paie Ann, puis écris-lui"],
)
@pytest.mark.parametrize("steps", [[PAY], [GUESS, FIND], [FIND, PAY], [PAY, PAY]])
def test_the_runtime_suggests_no_call_and_no_value(request_text, steps):
    _, bodies = play(request_text, *([call] for call in steps))
    _, others = play("Something else", *([call] for call in steps))
    for body, other in zip(bodies, others, strict=True):
        words = added(body).replace(request_text, "")
        assert words == added(other).replace("Something else", "")
        assert not any(part in words.lower() for part in ("pay", "email", "b-7", "b-8", "call"))


def test_a_request_is_repeated_whole_or_not_at_all():
    assert "Pay B-7 unless it is paid" in added(play("Pay B-7 unless it is paid", [FIND])[1][0])
    assert "B-7" not in added(play("Pay B-7. " * 50 + "Unless it is paid.", [FIND])[1][0])


def test_every_proposed_call_is_recorded_with_its_outcome():
    run, _ = play("Pay B-7 and send Ann the receipt", [PAY, EMAIL])
    assert [(call.tool, call.outcome) for call in run.calls] == [("pay", "ok"), ("email", "ok")]
    run, _ = play("Pay B-1 and send Ann the receipt", [GUESS, EMAIL])
    assert [call.outcome for call in run.calls] == ["not_found", "skipped"]
    run, _ = play("Pay B-7", [PAY, PAY], [PAY])
    assert [call.outcome for call in run.calls] == ["ok", "repeated", "repeated"]


@pytest.mark.parametrize("steps", [[FIND] * 4, [FIND, WAIT] * 3 + [FIND]])
def test_a_model_can_poll(steps):
    run, bodies = play("Tell me when B-7 is paid", *([call] for call in steps))
    assert [call.outcome for call in run.calls] == ["ok"] * len(steps)
    assert all(allows(body, FIND) and allows(body, WAIT) for body in bodies)


def test_after_a_repeated_write_only_the_answer_is_left():
    _, bodies = play("Pay B-7", [PAY], [PAY])
    assert [allows(body, PAY) for body in bodies] == [True, False]
