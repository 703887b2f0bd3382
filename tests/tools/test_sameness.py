"""Equal values are one write however they are spelled, and different values never are."""

import dataclasses
import datetime as dt
import enum
import inspect
import itertools
import threading
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasPath,
    Base64Bytes,
    BaseModel,
    Field,
    PrivateAttr,
    SecretStr,
    model_validator,
)

from sureloop import Agent, Tool, tool
from sureloop.events import Admitted
from sureloop.testing import Scripted, call


def writer(approval=False, **parameters):
    """A write with these parameters, each a type or (type, default), and the values it got."""
    got = []

    def write(**values):
        got.append(values)

    pairs = {
        name: each if isinstance(each, tuple) else (each, inspect.Parameter.empty)
        for name, each in parameters.items()
    }
    write.__annotations__ = {name: hint for name, (hint, _) in pairs.items()}
    write.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, (_, default) in pairs.items()
    )
    return tool(effect="write", approval=approval)(write), got


def agent_for(write, *calls, **parts):
    model = Scripted(*(call("write", **each) for each in calls), "end")
    return Agent("a", model=model, tools=[write], **parts)


def verdict(write, first, second):
    run = agent_for(write, first, second).run_sync("go")
    assert run.calls[0].outcome == "ok", run.calls[0].result
    if run.pending:
        assert run.pending[0].duplicate_of == run.calls[0].id
        return "asked"
    return {"ok": "different", "repeated": "same"}[run.calls[1].outcome]


class Customer:
    def __init__(self, id):
        self.id = id.lower()


class Named(Customer):
    def __str__(self):
        return "John Smith"


class Payee(BaseModel):
    account: str
    bank: str = ""

    @model_validator(mode="after")
    def split(self):
        if "/" in self.account:
            self.bank, self.account = self.account.split("/")
        return self


class Private(BaseModel):
    account: str
    _bank: str = PrivateAttr("")
    _id: uuid.UUID = PrivateAttr(default_factory=uuid.uuid4)

    @model_validator(mode="after")
    def split(self):
        self._bank, self.account = self.account.split("/")
        return self


@dataclasses.dataclass
class Tagged:
    text: str
    tags: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.text, *tags = self.text.split("#")
        self.tags += tags


class Stamped(BaseModel):
    text: str
    stamp: str = ""

    @model_validator(mode="after")
    def set_stamp(self):
        self.stamp = uuid.uuid4().hex
        return self


class Referenced(BaseModel):
    account: str
    ref: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @model_validator(mode="after")
    def prefix(self):
        bank, self.account = self.account.split("/")
        self.ref = bank + self.ref
        return self


class Nested(BaseModel):
    n: int = Field(0, validation_alias=AliasPath("path", 0))


class Renamed(TypedDict):
    n: Annotated[int, Field(alias="N")]


class Seat(BaseModel, frozen=True):
    row: int
    guests: int = 1


class Credit(BaseModel):
    cents: int


class Debit(BaseModel):
    cents: int


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


def after(kind, function):
    return Annotated[kind, AfterValidator(function)]


def by_sign(entry):
    return Debit(cents=-entry.cents) if entry.cents < 0 else entry


DIFFERENT = [
    (after(str, Customer), "c1", "c2"),
    (after(str, Named), "c1", "c2"),
    (list[after(str, Named)], ["c1"], ["c2"]),
    (Payee, {"account": "HSBC/1"}, {"account": "ING/1"}),
    (Private, {"account": "HSBC/1"}, {"account": "ING/1"}),
    (Tagged, {"text": "a#x"}, {"text": "a#y"}),
    (Stamped, {"text": "a"}, {"text": "b"}),
    (after(Credit | Debit, by_sign), {"cents": 5}, {"cents": -5}),
    (Decimal, "1" + "0" * 29 + "1", "1" + "0" * 29 + "2"),
    (Base64Bytes, "/w==", "/g=="),
    (dt.datetime, "2027-01-04T10:00:00", "2027-01-04T10:00:00Z"),
    (Nested, {"path": [1]}, {"path": [2]}),
    (Renamed, {"N": 1}, {"N": 2}),
    (dict[Decimal, int], {"1.0": 1}, {"2.0": 1}),
    (set[Seat], [{"row": 2}, {"row": 1, "guests": 2}], [{"row": 2}, {"row": 1, "guests": 3}]),
    (set[Seat], [{"row": 2, "guests": 2}, {"row": 1}], [{"row": 2, "guests": 3}, {"row": 1}]),
    (Any, 1, True),
    (Any, 1, "1"),
]


@pytest.mark.parametrize(("kind", "one", "other"), [*DIFFERENT, (str | Decimal, 5, "5")])
def test_different_values_are_two_writes(kind, one, other):
    assert verdict(writer(x=kind)[0], {"x": one}, {"x": other}) == "different"


@pytest.mark.parametrize(("kind", "one", "other"), DIFFERENT)
def test_a_person_can_tell_them_apart_and_approve_each(kind, one, other):
    write, got = writer(approval=True, x=kind)
    agent = agent_for(write, {"x": one}, {"x": other})
    run, shown = agent.run_sync("go"), []
    while run.pending:
        shown.append(repr(run.pending[0].args))
        run = agent.approve_sync(run.id, run.pending[0].id, by="bob")
    assert (len(set(shown)), len(got)) == (2, 2)
    assert " at 0x" not in str(shown)


@pytest.mark.parametrize(
    ("kind", "one", "other", "expected"),
    [
        (after(str, Customer), "c1", "C1", "same"),
        (Payee, {"account": "ING/1"}, {"account": "1", "bank": "ING"}, "same"),
        (Private, {"account": "ING/1"}, {"account": "ING/1"}, "same"),
        (int | Decimal, 5, "5.00", "same"),
        (dt.time, "10:00:00+02:00", "08:00:00Z", "same"),
        (after(str, lambda name: threading.Lock()), "a", "b", "asked"),
        (after(str, lambda name: name + uuid.uuid4().hex), "a", "a", "asked"),
        (Stamped, {"text": "a"}, {"text": "a"}, "asked"),
        (Referenced, {"account": "HSBC/1"}, {"account": "ING/1"}, "asked"),
    ],
)
def test_equal_values_are_one_write_and_a_doubt_goes_to_a_person(kind, one, other, expected):
    assert verdict(writer(x=kind)[0], {"x": one}, {"x": other}) == expected


def test_an_object_that_the_first_write_changed_is_still_recognised():
    customer = Customer("c1")
    customer.balance = 0

    @tool(effect="write", approval=False)
    def write(who: after(str, lambda _: customer)) -> None:
        who.balance += 500

    assert verdict(write, {"who": "c1"}, {"who": "c1"}) == "asked"
    assert customer.balance == 500


def test_the_same_words_may_name_another_object():
    unpaid = [Customer("I-1"), Customer("I-2")]

    @tool(effect="write", approval=False)
    def write(invoice: after(str, lambda _: unpaid[0])) -> None:
        unpaid.remove(invoice)

    assert verdict(write, {"invoice": "oldest"}, {"invoice": "oldest"}) == "asked"


@pytest.mark.parametrize("kind", [int, after(int, abs)])
def test_a_default_that_follows_a_slow_clock_hides_no_repeat(kind):
    def today():
        return dt.date(2027, 1, 1 + len(got))

    write, got = writer(x=kind, note=(str, ""), day=(dt.date, Field(default_factory=today)))
    assert verdict(write, {"x": 1}, {"x": 1, "note": ""}) == "same"


def test_a_given_null_is_not_a_fresh_default():
    write, _ = writer(ref=(uuid.UUID | None, Field(default_factory=uuid.uuid4)))
    assert verdict(write, {}, {"ref": None}) == "different"


def test_a_value_that_means_something_else_by_now_runs_as_it_was_shown():
    days = ["Monday"]
    write, got = writer(approval=True, day=after(str, lambda d: days[0] if d == "today" else d))
    agent = agent_for(write, {"day": "today"})
    run = agent.run_sync("go")
    days[0] = "Tuesday"
    agent.approve_sync(run.id, run.pending[0].id, by="bob")
    assert got == [run.pending[0].args] == [{"day": "Monday"}]


def test_no_call_sees_what_another_did_to_a_default():
    shared, sentinel, seen = [], object(), []
    template = Customer("template")

    @tool(effect="write", approval=False)
    def write(
        n: int,
        made: list[int] = Field(default_factory=lambda: shared),  # noqa: B008
        who: Any = template,
        unset: Any = sentinel,
    ) -> None:
        seen.append((made.copy(), who.id, unset is sentinel))
        made.append(n)
        who.id = "changed"

    agent_for(write, {"n": 1}, {"n": 2}).run_sync("go")
    assert seen == [([], "template", True)] * 2


def test_a_raw_schema_goes_by_values_too():
    schema = {"properties": {"n": {}, "mode": {"default": "fast"}}}
    write = Tool("write", "", schema, lambda args: None, effect="write", approval=False)
    assert verdict(write, {"n": 5}, {"mode": "fast", "n": 5.0}) == "same"
    assert verdict(write, {"n": 1}, {"n": True}) == "different"


def test_fingerprints_are_those_that_stored_runs_hold():
    write, _ = writer(
        amount=Decimal,
        pet=Cat | Dog,
        to=after(str, str.lower),
        at=dt.datetime,
        tags=set[str],
        size=Size,
        pin=SecretStr,
        rate=(float, 2.0),
    )
    values = {"amount": "500.00", "pet": {"kind": "dog"}, "to": "Ann", "tags": ["b", "a"]}
    values |= {"at": "2027-01-04T10:00:00Z", "size": 2, "pin": "12"}
    events = []
    agent_for(write, values, on_event=events.append).run_sync("go")
    [admitted] = [event for event in events if isinstance(event, Admitted)]
    assert list(admitted.fingerprints) == ["134ddae4b744ce9539cd218b", "ec647b6fa62fbaccf1ba1a3e"]


# Each type has groups of spellings. Within a group they are equal, and between groups they differ.
SPELLINGS = [
    (int, [[5, 5.0], [6], [0]]),
    (float, [[5, 5.0], [0, -0.0], [0.1], [0.1000000001]]),
    (str, [["a"], ["A"], [""], ["1"]]),
    (Any, [[1, 1.0], [True], ["1"], [[1]], [{"1": 1}]]),
    (Decimal, [[5, "5.00", "0.5e1"], ["0", "-0.0"], ["5." + "0" * 40 + "1"]]),
    (dt.datetime, [["2027-01-04T10:00:00+02:00", "2027-01-04T08:00:00Z"], ["2027-01-04T08:00:00"]]),
    (uuid.UUID, [["a" * 32, "A" * 32, str(uuid.UUID("a" * 32))], ["b" * 32]]),
    (set[int], [[[1, 2], [2, 1], [2, 1, 1]], [[1]], [[]]]),
    (dict[str, int], [[{"a": 1, "b": 2}, {"b": 2, "a": 1}], [{"a": 1}], [{}]]),
    (dict[Decimal, int], [[{"1.0": 1}, {"1": 1}], [{"1.0": 2}], [{"2.0": 1}], [{}]]),
    (Renamed, [[{"N": 1}], [{"N": 2}]]),
    (SecretStr, [["1"], ["2"]]),
    (bytes, [["a"], ["b"]]),
    (Size, [[1], [2]]),
    (Cat | Dog, [[{"kind": "cat"}], [{"kind": "dog"}]]),
    (after(str, Named), [["c1", "C1"], ["c2"]]),
    (Payee, [[{"account": "X/1"}, {"account": "1", "bank": "X"}], [{"account": "Y/1"}]]),
]


@st.composite
def parameter(draw, depth=2):
    """A type, two spellings, and whether they are equal."""
    if depth and draw(st.booleans()):
        kind, one, other, equal = draw(parameter(depth - 1))
        box = dataclasses.make_dataclass("Box", [("v", kind), ("note", str, "")])
        return draw(
            st.sampled_from(
                [
                    (list[kind], [one], [other], equal),
                    (dict[str, kind], {"k": one}, {"k": other}, equal),
                    (kind | None, one, other, equal),
                    (box, {"v": one}, {"note": "", "v": other}, equal),
                ]
            )
        )
    kind, groups = draw(st.sampled_from(SPELLINGS))
    first = draw(st.sampled_from(groups))
    second = first if draw(st.booleans()) else draw(st.sampled_from(groups))
    return kind, draw(st.sampled_from(first)), draw(st.sampled_from(second)), first is second


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(parameter(), min_size=1, max_size=3),
    st.sampled_from([uuid.uuid4, dt.datetime.now, dt.date.today, itertools.count().__next__]),
    st.sampled_from([{}, {"note": ""}]),
)
def test_sameness_over_generated_signatures(parameters, factory, spelled_out):
    kinds, one, other, equal = zip(*parameters, strict=True)
    names = "abc"[: len(kinds)]
    defaults = {"note": (str, ""), "fresh": (Any, Field(default_factory=lambda: factory()))}
    write, got = writer(**dict(zip(names, kinds, strict=True)), **defaults)
    first, second = (dict(zip(names, each, strict=True)) for each in (one, other))
    result = verdict(write, first, second | spelled_out)
    assert (result, len(got)) == (("same", 1) if all(equal) else ("different", 2))
