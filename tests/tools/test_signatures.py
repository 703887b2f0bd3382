"""Signatures as people write them."""

import dataclasses
from typing import Annotated, Any, NotRequired, Optional, TypedDict

import pytest
from pydantic import AfterValidator, Field

from sureloop import Agent, Context, Tool, UsageError, tool
from sureloop.testing import Scripted, call


def attempt(function, /, **arguments):
    declared = function if isinstance(function, Tool) else tool(effect="read")(function)
    model = Scripted(call(declared.name, **arguments), "end")
    return Agent("a", model=model, tools=[declared]).run_sync("go", user="ann").calls[0]


def define(source, **names):
    exec(source, names)
    return names["find"]


@pytest.mark.parametrize("imported", [{}, {"Context": Context}])
@pytest.mark.parametrize(
    "hint",
    [
        "'Context'",
        "'Context[Deps]'",
        "'Context[db.Pool[int] | None] | None'",
        "'sureloop.Context'",
        "Optional['Context']",
    ],
)
def test_context_may_be_imported_for_type_checking_only(hint, imported):
    find = define(f"def find(ctx: {hint}) -> str: return ctx.user", Optional=Optional, **imported)
    assert attempt(find).result == "ann"


@pytest.mark.parametrize("hint", [Context[int], Context | None, Context["Books"] | None])
def test_context_may_be_generic_or_optional(hint):
    def find(ctx: hint = None) -> str:
        return ctx.user

    assert attempt(find).result == "ann"


def test_a_method_is_a_tool_of_each_instance():
    class Shop:
        def __init__(self, city):
            self.city = city

        @tool(effect="read")
        def find(self, order: str, ctx: "Context") -> str:
            return f"{order} of {ctx.user} in {self.city}"

    oslo, rome = Shop("Oslo"), Shop("Rome")
    assert list(oslo.find.spec.parameters["properties"]) == ["order"]
    results = [attempt(shop.find, order="A").result for shop in (oslo, rome)]
    assert results == ["A of ann in Oslo", "A of ann in Rome"]


def test_text_in_annotated_describes_the_parameter():
    @tool(effect="read")
    def pay(cents: Annotated[int, "In cents"], tip: Annotated[int, "Extra"] | None = None): ...

    properties = pay.spec.parameters["properties"]
    assert [each["description"] for each in properties.values()] == ["In cents", "Extra"]


def test_a_default_of_none_allows_null():
    def find(
        region: str = None,  # noqa: RUF013
        code: Annotated[str, AfterValidator(str.upper), Field(max_length=2)] = None,  # noqa: RUF013
        page: int = Field(None, gt=0),
    ) -> list:
        return [region, code, page]

    assert attempt(find, region=None, code=None, page=None).result == [None] * 3
    assert attempt(find, code="no").result == [None, "NO", None]
    for wrong in ({"region": 5}, {"code": "nor"}, {"page": 0}):
        assert attempt(find, **wrong).outcome == "invalid"


class Folder(TypedDict):
    name: str
    inside: NotRequired[list["Folder"]]


class Options(TypedDict, total=False):
    deep: bool


@dataclasses.dataclass
class Search:
    options: Options


def test_the_standard_typed_dict_works_at_any_depth():
    def find(root: Folder, search: Search) -> Folder:
        return root

    root = {"name": "a", "inside": [{"name": "b"}]}
    assert attempt(find, root=root, search={"options": {}}).result == root
    assert attempt(find, root={"inside": []}, search={"options": {}}).outcome == "invalid"
    assert attempt(find, root=root, search={"options": {"x": 1}}).outcome == "invalid"


@pytest.mark.parametrize(
    "hint", ["'Missing'", "'list[db.Row]'", "Scripted", "'not a type'", "Lookahead"]
)
def test_what_cannot_work_names_the_parameter(hint):
    names = {"Scripted": Scripted, "Lookahead": Annotated[str, Field(pattern="(?=a)")]}
    find = define(f"def find(fine: int, order: {hint}): ...", **names)
    with pytest.raises(UsageError, match="Tool find, parameter order: "):
        tool(effect="read")(find)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Zoë", "R2"),
        (r"^\d+$", "12", "12\n"),
        (r"^\d+$", "12", "١٢"),
        (r"^(?<x>a)\k<x>\_$", "aa_", "ab_"),
        (r"\A(?P<x>a)\Z", "a", "AaZ"),
    ],
)
def test_patterns_in_a_raw_schema_are_read_as_json_schema_defines_them(pattern, good, bad):
    keyed: dict[str, Any] = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    schema = {"properties": {"text": {"pattern": pattern}, "keyed": keyed}}
    raw = Tool("raw", "", schema, lambda args: "", effect="read")
    assert attempt(raw, text=good, keyed={good: 1}).outcome == "ok"
    assert attempt(raw, text=bad).outcome == attempt(raw, keyed={bad: 1}).outcome == "invalid"


def test_a_function_with_no_signature_is_refused_clearly():
    with pytest.raises(UsageError, match=r"Tool max: .* parameters cannot be read"):
        tool(effect="read")(max)
    with pytest.raises(UsageError, match=r"Tool most: .* parameters cannot be read"):
        Tool("most", "", {"type": "object"}, max, effect="read")


def test_declaring_a_tool_twice_is_refused_clearly():
    @tool(effect="read")
    def find(name: str) -> str:
        return name

    with pytest.raises(UsageError, match="find is a tool already"):
        tool(effect="write")(find)
