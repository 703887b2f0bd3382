"""What a model in JSON mode is told after its results, in whole runs over HTTP."""

import json
from dataclasses import replace

import jsonschema
import pytest

from sureloop import Agent, Denied, Limits, NotFound, tool
from sureloop.testing.provider import StandIn


@tool(effect="read")
def find_bills(name: str = "") -> str:
    """List bills."""
    return "" if name else "B-7 and B-8, both unpaid"


@tool(effect="read")
def get_bill(bill: str) -> str:
    """Read a bill."""
    return "Unpaid"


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


TOOLS = [find_bills, get_bill, wait, pay, email]
FIND, WAIT = ("find_bills", {}), ("wait", {"seconds": 5})
PAY, GUESS, EMAIL = ("pay", {"bill": "B-7"}), ("pay", {"bill": "B-1"}), ("email", {"to": "ann"})


def reply_of(*calls):
    return {"calls": [{"name": name, "arguments": args} for name, args in calls]}


def play(request, *steps):
    """The run, and the body of the request that followed each step's calls."""
    with StandIn(*(json.dumps(reply_of(*step)) for step in steps), '{"answer": "Ok"}') as provider:
        model = provider.model(tool_mode="json")
        run = Agent("bills", model=model, tools=TOOLS, limits=Limits(repeats=9)).run_sync(request)
    assert run.status == "done"
    return run, [got.body for got in provider.requests[1:]]


def added(body):
    """The runtime's own words after the newest results."""
    return body["messages"][-1]["content"].partition("\n\n")[2]


def allows(body, *calls, **fields):
    schema = body["response_format"]["json_schema"]["schema"]
    return jsonschema.Draft202012Validator(schema).is_valid(reply_of(*calls) | fields)


@pytest.mark.parametrize(
    "request_text",
    ["Pay Johnson and Johnson 500 dollars", "Pay Ann's older bill", "Paie Ann, puis écris-lui"],
)
@pytest.mark.parametrize("steps", [[PAY], [GUESS, FIND], [FIND, PAY], [PAY, PAY]])
def test_the_runtime_suggests_no_write_and_no_value(request_text, steps):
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


@pytest.mark.parametrize("guess", ["B-1", "Ann Lee"])
def test_a_guessed_id_is_looked_up_and_the_request_is_put_afresh(guess):
    request = "Pay the older bill of Ann Lee"
    _, (look, again, end) = play(request, [("pay", {"bill": guess})], [FIND], [PAY])
    assert allows(look, FIND)
    assert not any(allows(look, c) for c in (PAY, EMAIL, WAIT, ("get_bill", {"bill": "B-7"})))
    assert [message["content"] for message in again["messages"][1:]] == [
        f"Known: B-7 and B-8, both unpaid\n{request}"
    ]
    assert f"no bill {guess}" in json.dumps(end["messages"])


def test_no_other_record_is_sought_for_an_id_that_the_user_gave():
    for body in play("Pay B-1", [GUESS], [FIND])[1]:
        assert "no bill B-1" in json.dumps(body["messages"]) and "Look it up" not in added(body)


def test_a_write_that_took_effect_is_never_left_out():
    for body in play("Write to Ann and pay her bill", [EMAIL, GUESS], [FIND])[1]:
        assert "Result of email: Sent." in json.dumps(body["messages"])
        assert "Nothing has been changed" not in added(body)


def test_an_empty_result_points_to_the_other_reads_and_can_be_polled():
    search = ("find_bills", {"name": "B-7"})
    _, [body] = play("Is B-7 paid?", [search])
    assert added(body).endswith("look with get_bill.") and allows(body, search)


def test_a_request_that_the_model_calls_conditional_starts_with_one_read():
    request = "Pay B-7 if it is due"
    plain, conditional = ({"request": request, "condition": c} for c in ("none", "if it is due"))
    with StandIn(json.dumps(conditional | reply_of(FIND)), '{"answer": "No"}') as provider:
        agent = Agent("bills", model=provider.model(tool_mode="json"), tools=TOOLS)
        run = agent.run_sync(request)
    first, second = (got.body for got in provider.requests)
    assert [call.outcome for call in run.calls] == ["ok"]
    assert allows(first, FIND, **conditional) and allows(first, FIND, PAY, **plain)
    assert not allows(first, PAY, **conditional) and not allows(first, FIND, FIND, **conditional)
    for no_condition in ("Pay B-7 if it", "if it is late"):
        assert not allows(first, FIND, request=request, condition=no_condition)
    assert allows(second, PAY)


@pytest.mark.parametrize(
    ("request_text", "fields"),
    [
        ('Pay "B-7"\r\nfrom C:\\bills', {"request": "Pay B-7 from C: bills", "condition": "none"}),
        ("Pay", {"request": "Pay", "condition": "none"}),
        ("支付账单", {"request": "支付账单", "condition": "none"}),
        ("Pay B-7. " * 50, {}),
    ],
    ids=["escapes", "one word", "no spaces", "long"],
)
def test_any_request_can_start_with_a_write(request_text, fields):
    with StandIn(json.dumps(fields | reply_of(PAY)), '{"answer": "Ok"}') as provider:
        agent = Agent("bills", model=provider.model(tool_mode="json"), tools=TOOLS)
        assert agent.run_sync(request_text).calls[0].took_effect
    assert allows(provider.requests[0].body, PAY, **fields)


def test_a_denial_that_names_a_read_leads_to_it_and_stays_in_sight():
    def deny(ctx, args):
        raise Denied("Check it with get_bill.")

    tools, get = [find_bills, get_bill, replace(pay, permit=deny)], ("get_bill", {"bill": "B-7"})
    replies = [json.dumps(reply_of(call)) for call in (PAY, get)]
    with StandIn(*replies, '{"answer": "No"}') as provider:
        Agent("bills", model=provider.model(tool_mode="json"), tools=tools).run_sync("Pay B-7")
    look, again = (got.body for got in provider.requests[1:])
    assert allows(look, get) and not allows(look, PAY) and not allows(look, FIND)
    assert [message["content"] for body in (look, again) for message in body["messages"][1:]] == [
        "Pay B-7\n\ndenied: Check it with get_bill.",
        "Known: denied: Check it with get_bill.\nKnown: Unpaid\nPay B-7",
    ]
    assert allows(again, PAY) and not allows(again, PAY, PAY) and not allows(again, get)


def test_a_write_that_was_denied_beside_a_read_is_considered_again_with_both_results():
    def deny(ctx, args):
        raise Denied("Over the limit.")

    guarded = replace(pay, permit=deny)
    replies = [json.dumps(reply_of(*step)) for step in ([FIND, PAY], [PAY])]
    with StandIn(*replies, '{"answer": "No"}') as provider:
        agent = Agent("bills", model=provider.model(tool_mode="json"), tools=[find_bills, guarded])
        run = agent.run_sync("Pay Ann")
    again, end = (got.body["messages"][1:] for got in provider.requests[1:])
    assert [message["content"] for message in again] == [
        "Known: B-7 and B-8, both unpaid\nKnown: denied: Over the limit.\nPay Ann"
    ]
    assert json.dumps(end).count("Over the limit.") == 2 and not run.calls[-1].took_effect
