"""What a model is given, and what it must offer."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sureloop.calls import Call
from sureloop.messages import Message, Reply, ToolSpec


class TextSink(Protocol):
    """Takes a reply's text as it arrives."""

    def write(self, text: str) -> None: ...

    def discard(self) -> None:
        """Withdraw all that was written for this reply."""


@dataclass(frozen=True, slots=True)
class Request:
    """All that a model needs for its next reply."""

    instructions: str = ""  # Already describes `output_schema`, if there is one.
    messages: Sequence[Message] = ()  # Starts with a UserMessage; no Reply in it is empty.
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None  # The answer's text must be JSON of this schema.
    text: str = ""  # This run's request, which `messages` holds too.
    calls: Sequence[Call] = ()  # This run's calls so far, with their results as values.
    deadline: float = float("inf")  # By `time.monotonic()`. The loop enforces it.
    stream: TextSink | None = None  # None when nobody listens.
    metered: bool = False  # The run limits tokens or cost, so a reply must give its usage.
    on_retry: Callable[[str, float], Awaitable[None]] | None = None  # Takes the cause and the wait.


class Model(Protocol):
    """Any object with this method. It raises `ModelError` to fail the run.

    To allow `Limits.cost_usd`, fill in `usage.cost_usd` and have an attribute `priced = True`.
    """

    def reply(self, request: Request, /) -> Awaitable[Reply] | Reply: ...


def name_of(model: Model) -> str:
    return str(getattr(model, "name", type(model).__name__))


def is_priced(model: Model) -> bool:
    """Whether its replies carry a cost, which `Limits.cost_usd` needs."""
    return bool(getattr(model, "priced", False))


def context_tokens_of(model: Model) -> int | None:
    """How many tokens a request and its reply may hold together, if that is known."""
    tokens: int | None = getattr(model, "context_tokens", None)
    return tokens
