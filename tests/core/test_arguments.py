"""Guarantee 1: only listed tools run, with valid arguments, and results are checked."""

import dataclasses
import datetime as dt
import enum
import functools
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from core.kit import outcomes, told
from pydantic import BaseModel, BeforeValidator, Field

from sureloop import Agent, Context, Tool, UsageError, tool
from sureloop.models import Reply, ToolCall
from sureloop.testing import Scripted, call


class Colour(enum.Enum):
    RED = "red"


class Node(BaseModel):
    name: str
    children: list["Node"] = []


class Status(BaseModel):
    state: Literal["shipped", "lost"]
    note: str


@tool(effect="read")
def echo(
    count: int = 0,
    label: str = "",
    ratio: float = 0,
    tree: Node | None = None,
    day: dt.date | None = None,
    amount: Decimal | None = None,
    colour: Colour | None = None,
    sizes: list[Literal[1, 2]] | None = None,
    sure: Literal[True] = True,
    moment: dt.datetime | None = None,
) -> str:
    return repr((count, label, day, amount, colour))


async def attempt(tool, arguments):
    agent = Agent("a", model=Scripted(ToolCall(tool.name, arguments), "end"), tools=[tool])
    return (await agent.run("go")).calls[0], told(agent)[0]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ('{"count": "5"}', "count: Input should be a valid integer"),
        ('{"count": true}', "count: Input should be a valid integer"),
        ('{"count": 5.5}', "count: Input should be a valid integer"),
        ('{"count": 5.0000000000000000001}', "count: Input should be a valid integer"),
        ('{"count": 1e-400}', "count: Input should be a valid integer"),
        ('{"amount": 1e-400}', "amount: this many digits could be rounded"),
        ('{"ratio": 1e-99999999999999999999999}', "too close to zero"),
        ('{"label": 5}', "label: Input should be a valid string"),
        ('{"ratio": NaN}', "not a finite number"),
        ('{"ratio": 1e999}', "not a finite number"),
        ('{"amount": "NaN"}', "amount: Input should be a finite number"),
        ('{"approved": true}', "approved: there is no such field"),
        ('{"tree": {"name": "a", "children": [{"name": "b", "x": 1}]}}', "tree.children.0.x"),
        ('{"tree": {}}', "tree.name: this field is required"),
        ('{"colour": "blue"}', "'red'"),
        ('{"sizes": [2, true]}', "sizes.1: give 1 if you mean that"),
        ('{"sure": 1}', "sure: give true if you mean that"),
        ('{"moment": "20270303"}', "moment: write the date as in"),
        ('{"amount": 12345678901234567.89}', "amount: this many digits could be rounded"),
        ('{"count": 1, "count": 2}', "given twice"),
        ('{"label": "cut o', "not valid JSON"),
        ('{"label": "\\ud800"}', "surrogate"),
        ("[1]", "must be a JSON object"),
    ],
)
async def test_an_unusable_call_goes_back_with_the_field_and_the_fix(arguments, fix):
    made, said = await attempt(echo, arguments)
    assert (made.outcome, made.attempts) == ("invalid", 0)
    assert said.startswith("invalid: ")
    assert fix in said


@pytest.mark.parametrize("label", ["true", "007", "null", '{\\"a\\": 1}'])
async def test_what_json_cannot_spell_converts_and_strings_stay(label):
    values = '"count": 5.0, "day": "2027-03-03", "amount": "12.50", "colour": "red"'
    made, _ = await attempt(echo, f'{{{values}, "label": "{label}"}}')
    label = label.replace("\\", "")
    assert made.result == repr((5, label, dt.date(2027, 3, 3), Decimal("12.50"), Colour.RED))
    assert made.args["amount"] == "12.50"


async def test_long_numbers_pass_where_no_digit_that_matters_is_lost():
    values = '"ratio": 0.12345678901234567890123, "amount": 12.500000000000000000, "sizes": [1.0]'
    made, _ = await attempt(echo, f"{{{values}}}")
    assert (made.outcome, made.args["amount"], made.args["sizes"]) == ("ok", "12.5", [1])
    made, _ = await attempt(echo, '{"amount": "12345678901234567.89"}')
    assert made.args["amount"] == "12345678901234567.89"


async def test_strict_can_be_turned_off():
    @tool(effect="read", strict=False)
    def double(n: float) -> float:
        return n * 2

    assert (await attempt(double, '{"n": "5"}'))[0].result == 10
    assert (await attempt(double, '{"n": "nan"}'))[0].outcome == "invalid"


async def test_only_listed_tools_run():
    other = tool(effect="read", name="other")(echo.function)
    model = Scripted([call("echo"), call("other"), call("rm")], "end")
    agent = Agent("a", model=model, tools=[echo, other])
    run = await agent.run("go", tools=["other"])
    assert outcomes(run) == ["unknown_tool", "ok", "unknown_tool"]
    assert [spec.name for spec in model.requests[0].tools] == ["other"]
    assert told(agent)[0].endswith("The tools are: other.")
    with pytest.raises(UsageError, match="No tool is named 'rm'"):
        await agent.run("go", tools=["rm"])


async def test_nothing_in_a_cut_off_reply_runs_or_answers():
    cut_call = Reply(calls=(call("echo"),), problem="It was cut off.")
    model = Scripted(cut_call, Reply("Half an ans", problem="It was cut off."), "Whole.")
    run = await Agent("a", model=model, tools=[echo]).run("go")
    assert (outcomes(run), run.calls[0].attempts, run.output) == (["invalid"], 0, "Whole.")


@pytest.mark.parametrize(
    "value",
    [
        {"note": "SECRET"},
        {"state": "SECRET", "note": ""},
        Status.model_construct(note="SECRET"),
        "SECRET",
    ],
)
async def test_the_model_never_sees_a_result_that_fails(value):
    @tool(effect="read")
    def status() -> Status:
        return value

    made, said = await attempt(status, "{}")
    assert made.outcome == "bad_output"
    assert "SECRET" not in said + made.detail


async def test_a_result_has_only_the_declared_fields():
    @tool(effect="read")
    def status() -> Status:
        return {"state": "lost", "note": "", "card": "4242"}

    assert (await attempt(status, ""))[1] == '{"state":"lost","note":""}'


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    order: Its number.",
        "Parameters\n----------\norder : str\n    Its number.",
        ":param order: Its number.",
    ],
)
def test_docstrings_describe_parameters(section):
    def find(order: str, ctx: Context) -> str: ...

    find.__doc__ = f"Find an order.\n\n{section}"
    spec = tool(effect="read")(find).spec
    assert spec.description == "Find an order."
    assert spec.parameters["properties"] == {
        "order": {"type": "string", "description": "Its number."}
    }


def test_schemas_allow_null_for_a_nullable_enum_and_are_finite():
    @tool(effect="read")
    def paint(colour: Colour | None, tree: Node, size: Annotated[int, Field(gt=0)] = 1): ...

    validator = jsonschema.Draft202012Validator(paint.spec.parameters)
    tree = {"name": "a", "children": [{"name": "b"}]}
    assert validator.is_valid({"colour": None, "tree": tree})
    assert not validator.is_valid({"tree": tree})
    assert not validator.is_valid({"colour": None, "tree": tree | {"x": 1}})
    assert not validator.is_valid({"colour": None, "tree": tree, "size": 0})


async def test_a_model_class_serves_as_parameters():
    count = Tool("count", "Count.", Node, lambda args: len(args.children), effect="read")
    assert count.spec.parameters["type"] == "object"
    assert (await attempt(count, '{"name": "a", "children": [{"name": "b"}]}'))[0].result == 1


async def test_parameters_may_have_any_name():
    @tool(effect="read", permit=lambda ctx, args: args.items == [1] and args.keys == "k")
    def odd(items: list[int], keys: str, json: int = 1, _x: int = 2, self: int = 3) -> int:
        return json + _x + self

    assert (await attempt(odd, '{"items": [1], "keys": "k"}'))[0].result == 6


RAW = {
    "type": "object",
    "properties": {
        "n": {"type": "integer"},
        "mode": {"type": "string", "default": "fast"},
        "to": {"anyOf": [{"$ref": "#/$defs/to"}, {"type": "null"}]},
        "both": {"allOf": [{"$ref": "#/$defs/to"}, {"properties": {"cc": {}}}]},
        "free": {"type": "object"},
    },
    "$defs": {"to": {"type": "object", "properties": {"name": {"type": "string"}}}},
}


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [
        ('{"n": 5.0, "to": {"name": "a"}, "free": {"x": 1}}', "ok"),
        ('{"both": {"name": "a", "cc": "b"}}', "ok"),
        ('{"n": "5"}', "invalid"),
        ('{"x": 1}', "invalid"),
        ('{"to": {"x": 1}}', "invalid"),
        ('{"both": {"x": 1}}', "invalid"),
    ],
)
async def test_a_raw_schema_is_as_strict(dialect, arguments, outcome):
    raw = Tool("raw", "", RAW | dialect, lambda args, ctx: args.mode + args["mode"], effect="read")
    made, _ = await attempt(raw, arguments)
    assert made.outcome == outcome
    assert outcome == "invalid" or made.result == "fastfast"


def untyped(order): ...
def starred(*orders: str): ...
def opaque(order: Scripted): ...


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Agent("a", model=Scripted(), tools=[untyped]), '@tool\\(effect="read"\\)'),
        (lambda: tool(untyped), "must say what it does"),
        (lambda: tool(effect="delete")(echo.function), "say what it does"),
        (lambda: tool(effect="read")(untyped), "give order a type"),
        (lambda: tool(effect="read")(starred), "by name"),
        (lambda: tool(effect="read")(opaque), "types that JSON can express"),
        (lambda: tool(effect="read", name="a.b")(echo.function), "letters, digits"),
        (lambda: tool(effect="write", fallback=print)(echo.function), "only a read"),
        (lambda: Tool("t", "", {"$ref": "http://127.0.0.1/x"}, print, effect="read"), "not inside"),
        (lambda: Agent("a", model=untyped), "Planner"),
        (lambda: Agent("a", model=Scripted()).using(colour=1), "no 'colour'"),
    ],
)
def test_a_mistake_in_declaring_says_what_to_write(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake()


def test_a_tool_stays_callable():
    assert echo(count=1).startswith("(1, ")


async def test_a_before_validator_leaves_dates_possible_and_types_strict():
    @tool(effect="read")
    def book(day: Annotated[dt.date, BeforeValidator(str.strip)], seats: int) -> str:
        return f"{day:%A} {seats}"

    assert (await attempt(book, '{"day": "2027-01-04", "seats": 2}'))[1] == "Monday 2"
    assert (await attempt(book, '{"day": "2027-01-04", "seats": "2"}'))[0].outcome == "invalid"


async def test_a_dataclass_result_is_checked_too():
    @dataclasses.dataclass
    class Parcel:
        state: Literal["shipped"]

    @tool(effect="read")
    def parcels(state: str) -> "list[Parcel]":
        return [Parcel(state)]

    assert (await attempt(parcels, '{"state": "shipped"}'))[0].outcome == "ok"
    assert (await attempt(parcels, '{"state": "eaten"}'))[0].outcome == "bad_output"


async def test_what_a_partial_binds_is_hidden_and_fixed():
    def send(text: str, *, key: str) -> str:
        """Send a message."""
        return key

    bound = tool(effect="read")(functools.partial(send, key="SECRET"))
    assert (bound.name, bound.description) == ("send", "Send a message.")
    assert "SECRET" not in str(bound.spec)
    assert (await attempt(bound, '{"text": "", "key": "x"}'))[0].outcome == "invalid"


def test_prose_after_the_parameters_reaches_the_model():
    @tool(effect="read")
    def find(order: str) -> str:
        """Find an order.

        Args:
            order: Its number.

        Returns:
            The order.

        Never guess a number.
        """

    assert find.description == "Find an order.\n\nNever guess a number."
