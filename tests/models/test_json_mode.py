"""Tool calling for models that have none."""

import asyncio
import json
from dataclasses import replace
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.support import PROTOCOLS, WEATHER, Listener, answered, ask, play
from pydantic import BaseModel, Field

from sureloop import Agent, tool
from sureloop.checks import cited
from sureloop.models import ModelError, ToolSpec, from_string, json_mode
from sureloop.testing.provider import StandIn, Turn, error

CALL = '{"calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}'
OPENING = {"request": "Good morning. " * 28, "condition": "none"}
NO_TOOLS = error(400, "library/small:latest does not support tools")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_call_and_then_a_streamed_answer(protocol):
    listener = Listener()
    with StandIn(CALL, '{"answer": "It is \\"sunny\\" in Oslo."}') as provider:
        model = provider.model(protocol, tool_mode="json")
        first = await model.reply(ask(stream=listener))
        assert listener.deltas == []
        second = await model.reply(ask(*answered(first), stream=listener))
    assert [(c.tool, json.loads(c.arguments)) for c in first.calls] == [
        ("weather", {"city": "Oslo"})
    ]
    assert second.text == listener.text == 'It is "sunny" in Oslo.'
    assert len(listener.deltas) > 1
    sent = json.dumps(provider.requests[1].body)
    assert "tools" not in provider.requests[1].body
    assert "json_schema" in sent and WEATHER.description in sent and "Sunny" in sent


async def test_each_request_extends_the_one_before():
    with StandIn(then=CALL) as provider:
        model = provider.model(tool_mode="json")
        await model.reply(ask(*answered(await model.reply(ask()))))
    first, second = (request.body["messages"] for request in provider.requests)
    assert second[: len(first)] == first


async def test_switches_once_when_the_server_has_no_tools():
    with StandIn(then=lambda got: NO_TOOLS if "tools" in got.body else CALL) as provider:
        model = provider.model(retries=0)
        replies = await asyncio.gather(*(model.reply(ask()) for _ in range(5)))
        provider.requests.clear()
        replies.append(await model.reply(ask()))
    assert all(reply.calls for reply in replies)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("mode", ["native", "auto"])
async def test_a_server_that_keeps_refusing_fails_the_run(mode):
    with pytest.raises(ModelError, match="cannot call tools"):
        await play("chat", NO_TOOLS, NO_TOOLS, tool_mode=mode)


@pytest.mark.parametrize(
    "reply",
    ["I will look.", "[]", CALL[:-1], '{"name": 5}', '{"calls": []}', Turn(CALL, cut_off=True)],
)
async def test_anything_else_is_a_problem(reply):
    reply = await play("chat", reply, tool_mode="json")
    assert reply.problem and not reply.calls


class Place(BaseModel):
    name: str
    within: "Place | None" = None


async def test_a_typed_answer_with_schemas_that_refer_to_themselves():
    nested = {"properties": {"n": {"type": "integer"}, "next": {"$ref": "#"}}, "type": "object"}
    tools = [ToolSpec("go", "", Place.model_json_schema()), ToolSpec("count", "", nested)]
    place, listener = {"name": "Oslo", "within": {"name": "Norway"}}, Listener()
    with StandIn(json.dumps({"answer": place})) as provider:
        request = ask(tools=tools, output_schema=Place.model_json_schema(), stream=listener)
        reply = await provider.model(tool_mode="json").reply(request)
    assert json.loads(reply.text) == json.loads(listener.text) == place

    schema = provider.requests[0].body["response_format"]["json_schema"]["schema"]
    allowed = jsonschema.Draft202012Validator(schema).is_valid
    assert allowed({"answer": place})
    assert allowed({"calls": [{"name": "go", "arguments": place}]})
    assert allowed({"calls": [{"name": "count", "arguments": {"next": {"n": 1}}}]})
    assert not allowed({"calls": [{"name": "count", "arguments": {"next": {"n": "one"}}}]})
    assert not allowed({"calls": [{"name": "other", "arguments": {}}]})
    assert not allowed({"answer": {"name": "Oslo", "within": {}}})


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), st.integers(1, 9), st.booleans(), st.sampled_from([{}, OPENING]))
def test_an_answer_streams_exactly_however_it_is_split(answer, size, escaped, opening):
    heard, written = [], json.dumps(opening | {"answer": answer}, ensure_ascii=escaped)
    take = json_mode.listen(heard.append, ask())
    for at in range(0, len(written), size):
        take(written[at : at + size])
    assert "".join(heard) == answer


async def test_every_call_of_a_reply_is_kept():
    cities = [("weather", "Oslo"), ("weather", "Oslo"), ("weather", "Rome"), ("fly", "Rome")]
    calls = [{"name": name, "arguments": {"city": city}} for name, city in cities]
    reply = await play("chat", json.dumps({"calls": calls}), tool_mode="json")
    assert [(call.tool, json.loads(call.arguments)["city"]) for call in reply.calls] == cities


class Search(BaseModel):
    words: str = Field("", max_length=10_000)
    maxLength: int = 5
    owner: str | None = "me"
    page: int


async def test_null_leaves_an_optional_argument_out_and_lengths_are_left_to_the_gates():
    given = {"name": "search", "arguments": {"page": None, "words": None, "owner": None}}
    with StandIn(json.dumps({"calls": [given]})) as provider:
        request = ask(tools=[ToolSpec("search", "", Search.model_json_schema())])
        reply = await provider.model(tool_mode="json").reply(request)
    assert json.loads(reply.calls[0].arguments) == {"page": None, "owner": None}
    schema = provider.requests[0].body["response_format"]["json_schema"]["schema"]
    call = schema["anyOf"][0]["properties"]["calls"]["items"]["anyOf"][0]
    fields = call["properties"]["arguments"]["properties"]
    assert list(fields)[:2] == ["page", "maxLength"]
    assert "10000" not in json.dumps(schema) and {"type": "null"} in fields["words"]["anyOf"]


async def test_a_malformed_id_is_left_to_the_gates_and_not_forced_to_fit():
    fields = {"pattern": {"type": "string", "pattern": "^A-[0-9]{3}$"}}
    spec = ToolSpec("get", "", {"type": "object", "properties": fields, "required": ["pattern"]})
    with StandIn('{"answer": "No"}') as provider:
        await provider.model(tool_mode="json").reply(ask(tools=[spec]))
    schema = provider.requests[0].body["response_format"]["json_schema"]["schema"]
    allowed = jsonschema.Draft202012Validator(schema).is_valid
    assert allowed({"calls": [{"name": "get", "arguments": {"pattern": "12X45"}}]})
    assert not allowed({"calls": [{"name": "get", "arguments": {"pattern": 12}}]})


@pytest.mark.parametrize(("chosen", "sent"), [({}, 0), ({"temperature": 0.7}, 0.7)])
async def test_ollama_is_asked_for_its_likeliest_reply(monkeypatch, chosen, sent):
    with StandIn(CALL) as provider:
        monkeypatch.setenv("OLLAMA_HOST", provider.url)
        await from_string("ollama:small", tool_mode="json", settings=chosen).reply(ask())
    assert provider.requests[0].body["temperature"] == sent


@tool(effect="read")
def weather(city: str) -> str:
    """Get the weather."""
    return "Sunny"


@pytest.mark.parametrize("checks", [[], [cited]])
async def test_an_answer_must_choose_its_sources_only_when_results_have_labels(checks):
    with StandIn(CALL, '{"answer": "Sunny.", "sources": [1, 1]}') as provider:
        model = provider.model(tool_mode="json")
        run = await Agent("a", model=model, tools=[weather], checks=checks).run("Oslo?")
    assert run.result() == ("Sunny. [1 ok]" if checks else "Sunny.")
    schema = provider.requests[1].body["response_format"]["json_schema"]["schema"]
    allowed = jsonschema.Draft202012Validator(schema).is_valid
    assert allowed({"answer": "Sunny."}) != bool(checks)
    assert allowed({"answer": "Sunny.", "sources": [1]}) == bool(checks)
    assert not allowed({"answer": "Sunny.", "sources": [2]})


async def test_the_labels_of_the_sources_are_streamed_after_the_answer():
    listener = Listener()
    with StandIn(CALL, '{"answer": "It is {sunny} in Oslo.", "sources": [1]}') as provider:
        hosted = provider.model(tool_mode="json")

        class Streamed:
            async def reply(self, request):
                return await hosted.reply(replace(request, stream=listener))

        run = await Agent("a", model=Streamed(), tools=[weather], checks=[cited]).run("Oslo?")
    assert listener.text == run.result() == "It is {sunny} in Oslo. [1 ok]"


@pytest.mark.parametrize(
    "arguments",
    [
        '{"amount": 12345678901234567.89}',
        '{"amount": 1, "amount": 2}',
        '{"amount": ' + "[" * 700 + "]" * 700 + "}",
    ],
    ids=["more digits than a float holds", "a field twice", "nested deep"],
)
async def test_a_call_never_runs_with_values_that_reading_it_changed(arguments):
    paid = []

    @tool(effect="write", approval=False)
    def pay(amount: Decimal) -> None:
        paid.append(amount)

    calls = [f'{{"name": "pay", "arguments": {each}}}' for each in (arguments, '{"amount": 9.5}')]
    with StandIn(*calls, '{"answer": "Paid."}') as provider:
        run = await Agent("a", model=provider.model(tool_mode="json"), tools=[pay]).run("Pay")
    assert (run.output, paid) == ("Paid.", [Decimal("9.5")])


async def test_a_typed_answer_keeps_every_digit():
    answer = '{"totals": [12345678901234567.89, 2], "note": "Åse"}'
    with StandIn(f'{{"answer": {answer}}}') as provider:
        reply = await provider.model(tool_mode="json").reply(ask(output_schema={"type": "object"}))
    assert reply.text == answer
