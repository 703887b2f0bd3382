"""What the protocols share in reading a reply and in writing history."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from sureloop.arguments import is_number
from sureloop.errors import UsageError
from sureloop.messages import NO_USAGE, Message, Reply, ToolCall
from sureloop.models import exact_json
from sureloop.models.base import TextSink
from sureloop.models.faults import Fault
from sureloop.text import dumps

CUT_OFF = "Your reply hit the output limit, so none of it was used. Reply more briefly."
UNFINISHED = "The provider ended your reply early ({}), so none of it was used. Try again."
EMPTY = "(empty)"  # Providers refuse a message with nothing in it.
MAX_STREAMED_CHARS = 2_000_000  # Of text, reasoning and arguments together.
MAX_BLANK_CHARS = 10_000  # In a row. A model that is held to JSON can write whitespace for ever.


class ReplyReader(ABC):
    """Collects one reply. A subclass fills in these fields from its protocol."""

    def __init__(self, write: Callable[[str], None] | None) -> None:
        self.write = write  # Takes streamed text, if anyone listens.
        self.ended = False  # The stream has said that it is over.
        self.text: list[str] = []
        self.calls: list[ToolCall] = []
        self.usage = NO_USAGE
        self.native: Any = None
        self.problem: str | None = None
        self.refusal = False
        self.hour_cache_tokens = 0  # The cache writes that are kept for an hour, and cost more.
        self._chars = self._blank_chars = 0

    @abstractmethod
    def whole(self, body: Any) -> None: ...

    @abstractmethod
    def event(self, event: Any) -> None: ...

    def end_of_stream(self, done: bool) -> None:
        """Raise a Fault unless the reply is complete. `done` says that `[DONE]` arrived."""
        if not self.ended:
            raise Fault("temporary", "the stream ended before the reply did")

    def measured(self, piece: Any) -> str:
        """Count one piece of the reply towards the limits, and return it as text."""
        text = string(piece)
        self._chars += len(text)
        if self._chars > MAX_STREAMED_CHARS:
            raise Fault("too_large", f"over {MAX_STREAMED_CHARS:,} characters")
        if text:
            self._blank_chars = self._blank_chars + len(text) if text.isspace() else 0
            if self._blank_chars > MAX_BLANK_CHARS:
                raise Fault("too_large", f"over {MAX_BLANK_CHARS:,} blank characters in a row")
        return text

    def add_text(self, text: str) -> None:
        self.text.append(string(text))
        if self.write and text:
            self.write(text)

    def add_call(self, name: Any, arguments: Any, provider_id: Any) -> None:
        self.calls.append(
            ToolCall(
                string(name), arguments_text(arguments).strip() or "{}", str(provider_id or "")
            )
        )


def string(value: Any) -> str:
    """A field that must be text, if it is there at all."""
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError


def count(fields: Any, name: str) -> int:
    number = fields.get(name) if fields else None
    return max(int(number), 0) if number else 0


def reported_cost(usage: Any) -> float | None:
    """What a gateway such as OpenRouter charged, with what it passed on to the user's own key."""
    amounts = [usage.get("cost")]
    if usage.get("is_byok"):
        amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    if all(is_number(amount) and 0 <= amount < 1e9 for amount in amounts):
        return float(sum(amounts))
    return None


def arguments_text(arguments: Any) -> str:
    """Arguments as JSON text. A NaN stays one, for validation to refuse."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return exact_json.write(arguments)


def past_arguments(call: ToolCall) -> str:
    """A past call's arguments. Providers refuse history in which they are no JSON object."""
    return call.arguments if is_object(call.arguments) else "{}"


def is_object(text: str) -> bool:
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except (ValueError, TypeError):
        return False


def weave(
    layout: Sequence[dict[str, Any]], reply: Reply, ids: Sequence[str]
) -> Iterator[tuple[dict[str, Any], str | tuple[ToolCall, str] | None]]:
    """Go through a reply's parts in the provider's order, each with its text or its call and id.

    A layout holds reasoning in full. It only marks the place of text, as `{"chars": 12}`, and
    of a call, as `{"call": true}`, since the journal has those already.
    """
    at, calls = 0, zip(reply.calls, ids, strict=True)
    for part in layout:
        fields = {name: value for name, value in part.items() if name not in ("chars", "call")}
        if "chars" in part:
            yield fields, reply.text[at : at + part["chars"]]
            at += part["chars"]
        elif "call" not in part:
            yield fields, None
        elif call := next(calls, None):
            yield fields, call
    if reply.text[at:].strip():
        yield {}, reply.text[at:]
    for call in calls:
        yield {}, call


def with_format(constraint: dict[str, Any], given: dict[str, Any] | None) -> dict[str, Any]:
    """A setting with our `format` added, unless the user has given one or has removed it."""
    fields = {"format": constraint} | (given or {})
    return {name: value for name, value in fields.items() if value is not None}


def items(values: list[Any] | dict[str, Any]) -> bytes:
    """JSON without its outer brackets, ready to be joined to more."""
    return dumps(values)[1:-1]


class Body(NamedTuple):
    """A request's JSON, in parts that outlive it anyway."""

    opening: bytes  # Every field, up to the place of the first message.
    messages: list[bytes]
    streamed: bool

    def size(self) -> int:
        return len(self.opening) + sum(map(len, self.messages)) + max(len(self.messages), 1) + 1

    def joined(self) -> bytes:
        parts = [*self.messages] or [b""]
        parts[0] = self.opening + parts[0]
        parts[-1] += b"]}"
        return b",".join(parts)


class CallIds:
    """The ids under which past calls and their results are sent.

    A model gets its own ids back, since signed reasoning may refer to them. Where they are
    missing or repeated, or another model's, the runtime's ids take their place.
    """

    def __init__(self, messages: Sequence[Message], model: str) -> None:
        self._messages = messages
        self._model = model
        self._used: set[str] = set()
        self._scanned = 0

    def at(self, position: int) -> list[str]:
        def choose(reply: Reply) -> bytes:
            since = self._messages[self._scanned : position]
            self._used |= {c.provider_id for m in since if type(m) is Reply for c in m.calls}
            self._scanned = position
            fresh = {call.provider_id for call in reply.calls if call.provider_id} - self._used
            return b"own" if len(fresh) == len(reply.calls) else b""

        reply = self._messages[position]
        assert isinstance(reply, Reply), "results must follow their reply"
        # The choice is kept with the reply, so that its results agree however history is cut.
        own = reply.model == self._model and reply.encoded("ids", choose)
        return [call.provider_id if own else call.id for call in reply.calls]


class Watched:
    """A sink that remembers what it has been given, so that it can withdraw or correct it."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self._written: list[str] = []

    def write(self, text: str) -> None:
        self._written.append(text)
        self._sink.write(text)

    def discard(self) -> None:
        if self._written:
            self._written.clear()
            self._sink.discard()

    def replace(self, text: str) -> None:
        """Leave the listener with exactly this text."""
        if "".join(self._written) != text:
            self.discard()
            if text:
                self.write(text)


def require_context_tokens(tokens: int | None) -> int | None:
    if tokens is not None and not (type(tokens) is int and tokens > 0):
        raise UsageError("context_tokens is a whole number above 0, or None.")
    return tokens
