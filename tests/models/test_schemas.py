"""Each provider is sent the schemas that it accepts, for tools and for typed answers."""

import json
from typing import Literal

import jsonschema
import pytest
from models.oracle import PARAMS, fits
from models.support import PROTOCOLS, answered, ask
from pydantic import BaseModel, Field, TypeAdapter

from sureloop.models import ModelError, ToolCall, ToolSpec
from sureloop.testing.provider import StandIn, error
from sureloop.testing.provider_rules import refusal

PROVIDERS = [
    ("openai", "responses"),
    ("azure", "chat"),
    ("anthropic", "anthropic"),
    ("gemini", "chat"),
    ("groq", "chat"),
    ("deepseek", "chat"),
    ("ollama", "ollama"),
    (None, "chat"),
]
each_provider = pytest.mark.parametrize(("name", "protocol"), PROVIDERS)


class Card(BaseModel):
    kind: Literal["card"]
    holder: str = Field(pattern=r"^\p{L}+$", max_length=20)


class Cash(BaseModel):
    kind: Literal["cash"]
    coins: tuple[int, str]


class Tree(BaseModel):
    label: str
    children: "list[Tree]" = []


class Order(BaseModel):
    payment: Card | Cash = Field(discriminator="kind", description="How to pay")
    cents: int = Field(gt=0)
    size: Literal[1, 2] | None = None
    tags: set[str] = set()
    counts: dict[str, int] = {}


CARD = {"kind": "card", "holder": "Åse"}
OLD = {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "properties": {
        "n": {
            "type": ["integer", "null"],
            "minimum": 0,
            "exclusiveMinimum": True,
            "required": True,
        },
        "pair": {"type": "array", "items": [{"type": "string"}, {"$ref": "#/definitions/n"}]},
        "list": {"type": ["array", "null"]},
        "any": True,
        "lost": {"$ref": "https://example.invalid/schema"},
        "pattern": {"type": "any"},
    },
    "required": ["n", "undeclared"],
    "definitions": {"n": {"type": "integer"}},
}
DOUBLING = {
    "properties": {"a": {"$ref": "#/$defs/0"}},
    "$defs": {
        str(n): {"type": "object", "properties": {k: {"$ref": f"#/$defs/{n + 1}"} for k in "ab"}}
        for n in range(40)
    },
}
# Each with arguments that it allows, and that what is sent must therefore allow too.
SCHEMAS = {
    "nothing": ({}, {}),
    "no properties": ({"type": "object"}, {}),
    "nested": (Order.model_json_schema(), {"payment": CARD, "cents": 5, "counts": {"a": 1}}),
    "union": (TypeAdapter(Card | Cash).json_schema(), {"kind": "cash", "coins": [1, "a"]}),
    "recursive": (Tree.model_json_schema(), {"label": "a", "children": [{"label": "b"}]}),
    "all of": ({"allOf": [Card.model_json_schema(), {"required": ["n"]}]}, CARD | {"n": 1}),
    "old draft": (OLD, {"n": 1, "undeclared": 2, "pair": ["a", 1]}),
    "refers to itself": ({"$ref": "#"}, {}),
    "exponential": (DOUBLING, {"a": {"b": {}}}),
}


def sent_tool(body):
    [tool] = body["tools"]
    tool = tool.get("function", tool)
    return tool["name"], tool.get("parameters") or tool["input_schema"]


def sent_format(body):
    holder = body.get("text") or body.get("output_config") or {}
    own = {"schema": body["format"]} if "format" in body else None
    return body.get("response_format", {}).get("json_schema") or holder.get("format") or own


@each_provider
async def test_awkward_schemas_are_accepted_and_allow_what_the_original_does(name, protocol):
    with StandIn(then="Hi", provider=name) as provider:
        model = provider.model(protocol)
        for kind, (schema, arguments) in SCHEMAS.items():
            await model.reply(ask(tools=[ToolSpec("pay", "Pay.", schema)]))
            _, sent = sent_tool(provider.requests[-1].body)
            jsonschema.validate(arguments, sent, jsonschema.Draft202012Validator)
            assert sent["properties"].keys() >= arguments.keys(), kind
            assert len(json.dumps(sent)) < 300_000
    assert not provider.refused


@each_provider
async def test_a_rule_that_is_not_sent_as_one_is_still_described(name, protocol):
    with StandIn("Hi", provider=name) as provider:
        await provider.model(protocol).reply(ask(tools=[ToolSpec("a", "", SCHEMAS["nested"][0])]))
    fields = sent_tool(provider.requests[0].body)[1]["properties"]
    holder = fields["payment"]["anyOf"][0]["properties"]["holder"]
    assert "p{L}" in holder["description"] and "pattern" not in holder
    assert fields["payment"]["description"] == "How to pay"
    assert "exclusiveMinimum" in json.dumps(fields["cents"])
    assert "integer" in json.dumps(fields["counts"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai", "no properties"),
        ("openai", "nested"),
        ("anthropic", "union"),
        ("gemini", "recursive"),
        ("ollama", "recursive"),
    ],
)
def test_the_stand_in_refuses_the_originals(name, kind):
    tool = {"name": "pay", "parameters": SCHEMAS[kind][0]}
    assert "Invalid schema" in refusal({"tools": [tool]}, "chat", name)


@each_provider
async def test_odd_names_are_changed_for_the_provider_alone(name, protocol):
    fields = ["$top", "größe", "a b", "a/b", "plain"]
    tool = ToolSpec("3d.print", "", {"properties": {f: {} for f in fields}, "required": fields})

    def use_it(got):
        sent_name, schema = sent_tool(got.body)
        return ToolCall(sent_name, json.dumps({f: n for n, f in enumerate(schema["required"])}))

    with StandIn(use_it, "Hi", provider=name) as provider:
        model = provider.model(protocol)
        reply = await model.reply(ask(tools=[tool]))
        await model.reply(ask(*answered(reply), tools=[tool]))
    [call] = reply.calls
    assert call.tool == "3d.print"
    assert json.loads(call.arguments) == {field: n for n, field in enumerate(fields)}
    sent = json.dumps(provider.requests[1].body)
    assert "3d.print" not in sent and not provider.refused
    assert ("$top" in sent) == (name not in ("anthropic", "gemini"))


async def test_a_server_with_rules_of_its_own_gets_the_plainest_form_from_then_on():
    tools = [ToolSpec("pay", "Pay.", Order.model_json_schema())]
    with StandIn(then="Hi", provider="gemini") as provider:
        model = provider.model(provider=None, retries=0)
        for _ in range(2):
            assert (await model.reply(ask(tools=tools))).text == "Hi"
    assert (len(provider.requests), len(provider.refused)) == (3, 1)


class Receipt(BaseModel):
    payment: Card
    cents: int = Field(gt=0)
    note: str | None = None


@each_provider
@pytest.mark.parametrize("tools", [{}, {"tools": []}], ids=["tools", "no tools"])
async def test_a_typed_answer_is_constrained_where_the_provider_can(name, protocol, tools):
    with StandIn("{}", provider=name) as provider:
        request = ask(output_schema=Receipt.model_json_schema(), **tools)
        await provider.model(protocol).reply(request)
    [got] = provider.requests
    able = name in ("openai", "azure", "anthropic") or (bool(tools) and name != "deepseek")
    sent = sent_format(got.body)
    assert bool(sent) == able
    if able:
        jsonschema.validate({"payment": CARD, "cents": 5, "note": None}, sent["schema"])
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"payment": CARD, "cents": "5", "note": None}, sent["schema"])
        assert sent.get("strict") or protocol in ("anthropic", "ollama")
    assert protocol == "ollama" or fits(got.body, PARAMS[protocol])


@each_provider
@pytest.mark.parametrize(
    ("shape", "answer"),
    [
        (Order, {"payment": CARD, "cents": 5, "counts": {"a": 1}}),
        (Tree, {"label": "a", "children": [{"label": "b", "children": []}]}),
        (dict[str, int], {"a": 1}),
        (list[Card], [CARD]),
        (Card | None, None),
    ],
)
async def test_no_valid_answer_is_ruled_out(name, protocol, shape, answer):
    with StandIn("{}", provider=name) as provider:
        request = ask(output_schema=TypeAdapter(shape).json_schema(), tools=[])
        await provider.model(protocol).reply(request)
    jsonschema.validate(answer, (sent_format(provider.requests[-1].body) or {}).get("schema", {}))
    assert not provider.refused


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("tool_mode", ["native", "json"])
async def test_a_server_that_refuses_the_constraint_is_not_asked_again(protocol, tool_mode):
    def serve(got):
        return error(400, "Unknown field.") if sent_format(got.body) else '{"answer": {}}'

    request = ask(output_schema=Card.model_json_schema(), tools=[])
    with StandIn(then=serve) as provider:
        model = provider.model(protocol, retries=0, tool_mode=tool_mode)
        assert (await model.reply(request)).text and (await model.reply(request)).text
    assert [bool(sent_format(got.body)) for got in provider.requests] == [True, False, False]


async def test_a_refusal_for_another_cause_does_not_turn_the_constraint_off():
    request = ask(output_schema=Card.model_json_schema(), tools=[])
    with StandIn(*[error(400, "Bad seed")] * 2, "{}") as provider:
        model = provider.model()
        with pytest.raises(ModelError, match="Bad seed"):
            await model.reply(request)
        await model.reply(request)
    assert sent_format(provider.requests[-1].body)


async def test_the_users_own_format_and_settings_are_kept():
    request = ask(output_schema=Card.model_json_schema(), tools=[])
    with StandIn(then="{}") as provider:
        await provider.model(settings={"response_format": {"type": "json_object"}}).reply(request)
        await provider.model(settings={"response_format": None}).reply(request)
        await provider.model("responses", settings={"text": {"verbosity": "low"}}).reply(request)
    own, removed, merged = (got.body for got in provider.requests)
    assert own["response_format"] == {"type": "json_object"} and "response_format" not in removed
    assert merged["text"].keys() == {"verbosity", "format"}


async def test_a_reference_may_be_percent_encoded():
    schema = {
        "properties": {"ids": {"$ref": "#/definitions/List%3Cint%3E"}},
        "definitions": {"List<int>": {"type": "array", "items": {"type": "integer"}}},
    }
    with StandIn("Hi") as provider:
        await provider.model().reply(ask(tools=[ToolSpec("find", "Find.", schema)]))
    _, sent = sent_tool(provider.requests[0].body)
    assert sent["properties"]["ids"] == schema["definitions"]["List<int>"]
