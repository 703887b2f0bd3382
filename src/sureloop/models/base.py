"""What the loop and a model say to each other, whatever the protocol."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING, Any, Protocol, Self

from sureloop.frozen import fill_in, frozen
from sureloop.text import dumps

if TYPE_CHECKING:
    from sureloop.events import Outcome
    from sureloop.run import Call


@frozen
class Usage:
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


class Encodable:
    """A frozen value that remembers its wire forms, under keys that name none of its fields."""

    def encoded(self, key: str, encode: Callable[[Self], bytes]) -> bytes:
        wire: bytes | None = getattr(self, key, None)
        if wire is None:
            fill_in(self, key, wire := encode(self))
        return wire


def encoded_already(values: Sequence[Encodable], key: str) -> list[bytes]:
    """Each value's wire form, or b"" where it has none yet."""
    return list(map(getattr, values, repeat(key), repeat(b"")))


@dataclass(frozen=True)
class ToolSpec(Encodable):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]


@frozen
class ToolCall:
    """A call that a model proposes. Nothing in it has been checked."""

    tool: str
    arguments: str = "{}"  # JSON text exactly as the model wrote it, so perhaps broken.
    provider_id: str = ""  # May be empty or repeated.
    id: str = ""  # The runtime's own, set on recording: nine letters and digits, unique.


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """Propose a call, from a planner or a script."""
    return ToolCall(tool, dumps(arguments).decode())


@dataclass(frozen=True)
class UserMessage(Encodable):
    """A request from the user, or the runtime's correction of an unusable reply."""

    text: str


@dataclass(frozen=True)
class Reply(Encodable):
    """One turn of a model: calls, or else the answer."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage = NO_USAGE
    model: str = ""  # "provider:name" of the model that really replied.
    native: Any = None  # JSON that the provider must get back unchanged: reasoning, signatures.
    problem: str | None = None  # Why nothing in the reply may be used, in words for the model.
    refusal: bool = False  # The provider declined, and `text` may say why.


@frozen
class Result:
    """What became of one call. `text` names any outcome other than "ok"."""

    call: ToolCall
    outcome: "Outcome | None"  # None for a call that an earlier run has left open.
    text: str


@dataclass(frozen=True)
class Results(Encodable):
    """Follows each reply that has calls, with one result for each, in the same order."""

    results: tuple[Result, ...]


Message = UserMessage | Reply | Results


class TextSink(Protocol):
    """Takes a reply's text as it arrives."""

    def write(self, text: str) -> None: ...

    def discard(self) -> None:
        """Withdraw all that was written for this reply."""


@frozen
class Request:
    """All that a model needs for its next reply."""

    instructions: str = ""  # Already describes `output_schema`, if there is one.
    messages: Sequence[Message] = ()  # Starts with a UserMessage; no Reply in it is empty.
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None  # The answer's text must be JSON of this schema.
    text: str = ""  # This run's request, which `messages` holds too.
    calls: Sequence["Call"] = ()  # This run's calls so far, with their results as values.
    deadline: float = float("inf")  # By `time.monotonic()`. The loop enforces it.
    stream: TextSink | None = None  # None when nobody listens.
    metered: bool = False  # The run limits tokens or cost, so a reply must give its usage.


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
