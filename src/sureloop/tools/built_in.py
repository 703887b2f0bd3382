"""Tools that an agent can add to let its model ask a person or wait."""

from typing import Annotated

from pydantic import Field

from sureloop.errors import Deferred, Handoff, ToolError
from sureloop.tools.declare import tool

LONGEST_WAIT_DAYS = 366

_Span = Annotated[float, Field(ge=0)]


class _Timer(Deferred):
    kind = "timer"


@tool(effect="read")
async def ask_person(question: str) -> str:
    """Ask a person, and wait for the answer. Use this only when you cannot go on without it."""
    raise Handoff(question)


@tool(effect="read")
async def wait(seconds: _Span = 0, minutes: _Span = 0, hours: _Span = 0, days: _Span = 0) -> str:
    """Pause for this long, and then go on. Use it before you check on something again."""
    total = seconds + 60 * (minutes + 60 * (hours + 24 * days))
    if not 0 < total <= LONGEST_WAIT_DAYS * 86_400:
        raise ToolError(f"Give a time above zero, and of at most {LONGEST_WAIT_DAYS} days.")
    raise _Timer(seconds=total)
