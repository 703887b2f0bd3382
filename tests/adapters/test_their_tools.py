"""Other frameworks' tool objects in `tool(effect=...)`."""

from typing import Annotated

import agents
import pydantic_ai
import pytest
from langchain_core import tools as langchain
from pydantic import AfterValidator, BaseModel

from sureloop import Agent, UsageError, tool


def langchain_tool(function):
    made = langchain.tool(function)
    made.handle_tool_error = True
    return made


WRAPPERS = [langchain_tool, pydantic_ai.Tool, agents.function_tool]


def call(declared, args, approve=False):
    agent = Agent("a", tools=[declared])
    run = agent.call_sync(declared.name, args)
    if approve:
        run = agent.approve_sync(run.id, run.pending[0].id, by="bob")
    return run.calls[0]


class Address(BaseModel):
    city: str


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("is_async", [False, True])
def test_it_keeps_its_name_description_and_types(wrap, is_async):
    def ship(to: Address, boxes: int = 1) -> dict:
        """Ship an order."""
        return {"city": to.city, "boxes": boxes}

    async def ship_later(to: Address, boxes: int = 1) -> dict:
        """Ship an order."""
        return ship(to, boxes)

    function = ship_later if is_async else ship
    declared = tool(effect="write")(wrap(function))
    assert (declared.name, declared.description) == (function.__name__, "Ship an order.")
    made = call(declared, {"to": {"city": "Oslo"}}, approve=True)
    assert made.took_effect and made.result == {"city": "Oslo", "boxes": 1}
    for bad in ({"to": "Oslo"}, {"to": {"city": "Oslo"}, "boxes": "2"}, {}):
        assert call(declared, bad).outcome == "invalid"
    assert tool(effect="read", name="other")(wrap(function)).name == "other"


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_an_error_that_the_framework_would_turn_into_text_is_no_success(wrap):
    def pay(cents: int) -> str:
        """Pay."""
        raise langchain.ToolException("The line dropped.")

    assert call(tool(effect="write")(wrap(pay)), {"cents": 1}, approve=True).outcome == "unknown"
    expecting = tool(effect="write", expected=langchain.ToolException)(wrap(pay))
    assert call(expecting, {"cents": 2}, approve=True).result == "The line dropped."


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_its_validators_apply_and_leave_no_doubt(wrap):
    def even(number):
        assert number % 2 == 0, "must be even"
        return number

    def pay(cents: Annotated[int, AfterValidator(even)]) -> int:
        """Pay."""
        return cents

    declared = tool(effect="write", approval=False)(wrap(pay))
    assert call(declared, {"cents": 2}).result == 2
    refused = call(declared, {"cents": 3})
    assert "must be even" in refused.result and not refused.in_doubt


def look(word: str) -> str:
    """Look a word up."""
    return word


def test_a_read_that_needed_approval_there_needs_it_here():
    for theirs in (
        pydantic_ai.Tool(look, requires_approval=True),
        agents.function_tool(look, needs_approval=True),
    ):
        assert call(tool(effect="read")(theirs), {"word": "a"}).waiting == "approval"
        assert call(tool(effect="read", approval=False)(theirs), {"word": "a"}).result == "a"


def test_a_tool_made_from_a_schema_or_a_class_works():
    class Look(langchain.BaseTool):
        name: str = "look"
        description: str = "Look a word up."

        def _run(self, word: str) -> str:
            return word

    schema = {"type": "object", "properties": {"word": {"type": "string"}}}
    for theirs in (
        Look(),
        langchain.StructuredTool(name="look", description="", func=look, args_schema=schema),
        pydantic_ai.Tool.from_schema(look, "look", None, schema),
    ):
        assert call(tool(effect="read")(theirs), {"word": "a"}).result == "a"


def test_a_tool_that_takes_one_model_or_a_position_works():
    def echo(word: str, /) -> str:
        return word

    assert call(tool(effect="read")(pydantic_ai.Tool(echo)), {"word": "a"}).result == "a"

    def ship(to: Address) -> str:
        return to.city

    assert call(tool(effect="read")(pydantic_ai.Tool(ship)), {"city": "Oslo"}).result == "Oslo"


def test_what_cannot_be_carried_over_is_refused():
    def in_pydantic_ai(ctx: pydantic_ai.RunContext, word: str) -> str: ...

    def in_openai(ctx: agents.RunContextWrapper, word: str) -> str: ...

    def in_langchain(word: str, user: Annotated[str, langchain.InjectedToolArg]) -> str:
        """Look."""

    for theirs, why in [
        (pydantic_ai.Tool(in_pydantic_ai), "sureloop.Context"),
        (agents.function_tool(in_openai), "sureloop.Context"),
        (langchain.tool(in_langchain), "sureloop.Context"),
        (pydantic_ai.Tool(look, args_validator=lambda ctx, word: None), "args_validator"),
        (agents.function_tool(look, is_enabled=False), "is_enabled"),
        (agents.FunctionTool("raw", "", {}, lambda *_: None), "@function_tool"),
    ]:
        with pytest.raises(UsageError, match=why):
            tool(effect="read")(theirs)
