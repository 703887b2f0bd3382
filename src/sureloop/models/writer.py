"""Writing a request from parts that are each encoded once, whatever the protocol."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from sureloop.messages import Message, Reply, Results, ToolSpec
from sureloop.models import json_mode
from sureloop.models.base import Request
from sureloop.models.providers import Provider
from sureloop.models.wire import EMPTY, Body, CallIds, items
from sureloop.text import dumps


class RequestWriter(ABC):
    """The half of a hosted model that turns a Request into bytes."""

    protocol: ClassVar[str]
    _history_field: ClassVar[bytes] = b"messages"

    model: str
    name: str
    _provider: Provider

    def _configure(self, settings: dict[str, Any]) -> None:
        """Encode the fields that every request starts with, streamed and not."""
        self._settings = settings
        fields = {"model": self.model} | {k: v for k, v in settings.items() if v is not None}
        self._streamed_start = b"{" + items({"stream": True} | fields)
        fields.pop("stream_options", None)
        self._whole_start = b"{" + items(fields)
        self._last_opening: tuple[object, bytes] = None, b""
        self._keys = [sys.intern(f"{self.protocol} {mode} {self.name}") for mode in (0, 1)]

    @abstractmethod
    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        """Add the instructions to a request's fields, or else to its messages."""

    @abstractmethod
    def _encode_tool(self, tool: ToolSpec) -> bytes: ...

    @abstractmethod
    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes: ...

    @abstractmethod
    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes: ...

    @abstractmethod
    def _constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The fields that hold a reply to a JSON Schema."""

    def _body(self, request: Request, as_json: bool) -> Body:
        streamed = self._settings.get("stream", request.stream is not None)
        start = self._streamed_start if streamed else self._whole_start
        instructions, messages, tools = request.instructions, request.messages, tuple(request.tools)
        if as_json and json_mode.applies(request):
            instructions, messages, schema = json_mode.prepare(request)
            start, tools = start + b"," + items(self._constrain(schema)), ()
            if self._provider.name == "ollama" and "temperature" not in self._settings:
                start += b',"temperature":0'  # At its default of 1, small models wander.
        made_of, opening = self._last_opening
        if made_of != (start, instructions, tools):
            opening = self._opening(start, instructions, tools)
            self._last_opening = (start, instructions, tools), opening
        return Body(opening, self._history(messages, as_json))

    def _opening(self, start: bytes, instructions: str, tools: Sequence[ToolSpec]) -> bytes:
        """All that comes before the history."""
        fields: list[bytes] = [start]
        messages: list[bytes] = []
        if tools:
            specs = [tool.encoded(self.protocol, self._encode_tool) for tool in tools]
            fields.append(b'"tools":[%b]' % b",".join(specs))
        if instructions.strip():
            self._add_instructions(instructions, fields, messages)
        fields.append(b'"%b":[%b' % (self._history_field, b",".join([*messages, b""])))
        return b",".join(fields)

    def _history(self, messages: Sequence[Message], as_json: bool) -> list[bytes]:
        key = self._keys[as_json]
        parts = [vars(message).get(key, b"") for message in messages]
        ids = CallIds(messages, self.name)

        def encode(message: Message) -> bytes:
            if as_json:
                message = json_mode.as_plain(message)
            if isinstance(message, Results):
                return self._encode_results(message, ids.at(position - 1))
            if isinstance(message, Reply):
                own = message.model == self.name and isinstance(message.native, dict)
                native = message.native.get(self.protocol) if own else None
                return self._encode_reply(
                    message, ids.at(position) if message.calls else (), native
                )
            return dumps(
                {"role": "user", "content": message.text if message.text.strip() else EMPTY}
            )

        position = 0
        for _ in range(parts.count(b"")):  # Usually just the last two.
            position = parts.index(b"", position)
            parts[position] = messages[position].encoded(key, encode)
        return parts
