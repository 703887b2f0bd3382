"""What a model in JSON mode is told after its results, in whole runs over HTTP."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator

from sureloop import Agent, NotFound, tool
from sureloop.testing.provider import StandIn


def _no_spaces(code):
    if " " in code:
        raise ValueError("give the code, which find_rooms has")
    return code


@tool(effect="read")
def find_rooms(name: str = "", floor: Literal["ground", "top"] | None = None) -> str:
    """List rooms."""
    return "None." if floor == "top" else "Blue Room (R-7), painted on 2026-01-02"


@tool(effect="write", approval=False)
def book(code: Annotated[str, AfterValidator(_no_spaces)], purpose: str) -> str:
    """Book a room."""
    if code != "R-7":
        raise NotFound(f"There is no room {code}.")
    return "Booked."


class Asked:
    def __init__(self, body):
        self.history = " ".join(message["content"] for message in body["messages"][1:])
        self.last = body["messages"][-1]["content"]
        *calls, answer = body["response_format"]["json_schema"]["schema"]["anyOf"]
        assert answer["required"] == ["answer"]
        choices = calls[0]["properties"]["calls"]["items"]["anyOf"] if calls else []
        self.tools = [choice["properties"]["name"]["const"] for choice in choices]


def after(request, *calls):
    """What the model is asked after each of these calls."""
    calls = [(n, args | {"purpose": "Lunch"} if n == "book" else args) for n, args in calls]
    replies = [json.dumps({"calls": [{"name": n, "arguments": args}]}) for n, args in calls]
    with StandIn(*replies, '{"answer": "Ok"}') as provider:
        agent = Agent("rooms", model=provider.model(tool_mode="json"), tools=[find_rooms, book])
        assert agent.run_sync(request).status == "done"
    return [Asked(got.body) for got in provider.requests[1:]]


@pytest.mark.parametrize("guess", ["R-1", "Blue Room"])
def test_a_key_that_failed_is_looked_up_and_the_write_is_tried_again(guess):
    steps = ("book", {"code": guess}), ("find_rooms", {"name": "Blue"}), ("book", {"code": "R-7"})
    look, retry, end = after("Book the Blue Room", *steps)
    assert look.tools == ["find_rooms"] and "book failed" in look.last
    assert retry.last.endswith("Now call book, once for each code that it means: R-7")
    assert f'"{guess}"' not in look.history + retry.history
    assert f'"{guess}"' in end.history and "answer now" in end.last


def test_no_stand_in_is_suggested_for_a_key_that_the_user_gave():
    for asked in after("Book R-1", ("book", {"code": "R-1"}), ("find_rooms", {})):
        assert "The request was: Book R-1" in asked.last and "Now call" not in asked.last
        assert "no room R-1" in asked.history


def test_a_filter_that_nobody_gave_is_questioned():
    search = ("find_rooms", {"floor": "top"})
    assert '"floor": null' in after("Where is the Blue Room?", search)[0].last
    assert "guess" not in after("List the top rooms", search)[0].last


def test_the_next_part_is_named_unless_it_has_a_condition():
    search = ("find_rooms", {})
    assert after("Find a room, then book it", search)[0].last.endswith("needs one: book it")
    assert "next part" not in after("Find a room, and book it if it is red", search)[0].last


def test_going_in_circles_leaves_only_the_answer():
    search, write = ("find_rooms", {}), ("book", {"code": "R-7"})
    assert [bool(asked.tools) for asked in after("R-7", search, search)] == [True, False]
    assert [bool(asked.tools) for asked in after("R-7", write, write)] == [True, False]
    assert all(asked.tools for asked in after("R-7", search, write, search))


def test_a_copied_batch_of_writes_is_not_put_to_a_person_again():
    sent = []

    @tool(effect="write")
    def send(to: str) -> None:
        """Send a letter."""
        sent.append(to)

    batch = json.dumps({"calls": [{"name": "send", "arguments": {"to": to}} for to in "abc"]})
    with StandIn(batch, batch, '{"answer": "Sent"}') as provider:
        agent = Agent("post", model=provider.model(tool_mode="json"), tools=[send])
        run = agent.run_sync("Write to a, b, c")
        for item in run.pending:
            run = agent.approve_sync(run.id, item.id, by="ann")
    assert (run.status, sent, run.calls[-1].outcome) == ("done", list("abc"), "repeated")
