"""What the loop and a model say to each other, whatever the protocol."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from sureloop.files import File
from sureloop.text import dumps
from sureloop.values import Encodable, Final, copied_on_read

Outcome = Literal[
    "ok",
    "unknown_tool",
    "invalid",
    "denied",
    "rejected",
    "expired",
    "repeated",
    "skipped",
    "not_found",
    "unavailable",
    "timeout",
    "bad_output",
    "error",
    "cancelled",
    "unknown",
]


@dataclass(frozen=True, slots=True)
class Usage(Final):
    """Tokens and money spent. `input_tokens` includes the cache, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None  # None when no price is known.
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        unpriced = self.cost_usd is None and other.cost_usd is None
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if unpriced else (self.cost_usd or 0) + (other.cost_usd or 0),
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


NO_USAGE = Usage()


@copied_on_read("parameters")
@dataclass(frozen=True, slots=True)
class ToolSpec(Encodable):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall(Final):
    """A call that a model proposes. Nothing in it has been checked."""

    tool: str
    arguments: str = "{}"  # JSON text exactly as the model wrote it, so perhaps broken.
    provider_id: str = ""  # May be empty or repeated.
    id: str = ""  # The runtime's own, set on recording: nine letters and digits, unique.


_ID_LETTERS = b"abcdefghijkmnpqrstuvwxyz23456789" * 8  # A letter for each value of a byte.


def new_call_id() -> str:
    """Nine letters and digits, which is the one form that every provider accepts."""
    return os.urandom(9).translate(_ID_LETTERS).decode()


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """Propose a call, from a planner or a script."""
    return ToolCall(tool, dumps(arguments).decode())


@dataclass(frozen=True)
class UserMessage(Encodable):
    """A request from the user, or the runtime's correction of an unusable reply."""

    text: str
    files: tuple[File, ...] = ()


@copied_on_read("native")
@dataclass(frozen=True, slots=True)
class Reply(Encodable):
    """One turn of a model: calls, or else the answer."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage = NO_USAGE
    model: str = ""  # "provider:name" of the model that really replied.
    native: Any = None  # JSON that the provider must get back unchanged: reasoning, signatures.
    problem: str | None = None  # Why nothing in the reply may be used, in words for the model.
    refusal: bool = False  # The provider declined, and `text` may say why.


@dataclass(frozen=True, slots=True)
class Result(Final):
    """What became of one call. `text` names any outcome other than "ok"."""

    call: ToolCall
    outcome: Outcome | None  # None for a call that an earlier run has left open.
    text: str
    files: tuple[File, ...] = ()


@dataclass(frozen=True)
class Results(Encodable):
    """Follows each reply that has calls, with one result for each, in the same order."""

    results: tuple[Result, ...]


Message = UserMessage | Reply | Results
