"""What the three protocols share in reading a reply and in writing history."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from sureloop.messages import NO_USAGE, Message, Reply, ToolCall
from sureloop.models.base import TextSink
from sureloop.models.faults import Fault
from sureloop.text import dumps

CUT_OFF = "Your reply hit the output limit, so none of it was used. Reply more briefly."
UNFINISHED = "The provider ended your reply early ({}), so none of it was used. Try again."
EMPTY = "(empty)"  # Providers refuse a message with nothing in it.
_ODD = re.compile(r"[^a-zA-Z0-9_-]")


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

    @abstractmethod
    def whole(self, body: Any) -> None: ...

    @abstractmethod
    def event(self, event: Any) -> None: ...

    def end_of_stream(self, done: bool) -> None:
        """Raise a Fault unless the reply is complete. `done` says that `[DONE]` arrived."""
        if not self.ended:
            raise Fault("temporary", "the stream ended before the reply did")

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


def arguments_text(arguments: Any) -> str:
    """Arguments as JSON text. A NaN stays one, for validation to refuse."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


def past_arguments(call: ToolCall) -> str:
    """A past call's arguments. Providers refuse history in which they are no JSON object."""
    return call.arguments if is_object(call.arguments) else "{}"


def is_object(text: str) -> bool:
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except (ValueError, TypeError):
        return False


def past_name(call: ToolCall) -> str:
    """A past call's tool. Providers refuse history with an odd name, even one that they made."""
    return _ODD.sub("_", call.tool[:64]) or "unnamed"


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


def items(values: list[Any] | dict[str, Any]) -> bytes:
    """JSON without its outer brackets, ready to be joined to more."""
    return dumps(values)[1:-1]


class Body(NamedTuple):
    """A request's JSON, in parts that outlive it anyway."""

    opening: bytes  # Every field, up to the place of the first message.
    messages: list[bytes]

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
    """A sink that knows whether it has anything to withdraw."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self.written = False

    def write(self, text: str) -> None:
        self.written = True
        self._sink.write(text)

    def discard(self) -> None:
        if self.written:
            self.written = False
            self._sink.discard()
