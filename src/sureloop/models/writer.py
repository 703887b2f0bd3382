"""Writing a request from parts that are each encoded once, whatever the protocol."""

import base64
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from sureloop.files import File
from sureloop.messages import Message, Reply, Results, ToolSpec, UserMessage
from sureloop.models import json_mode, schemas
from sureloop.models.base import Request
from sureloop.models.providers import Provider
from sureloop.models.wire import EMPTY, Body, CallIds, items
from sureloop.text import dumps


class Style(NamedTuple):
    """How requests are written. Each part has a plainer form, for a server that refuses it."""

    as_json: bool  # Tools are described in the prompt.
    dialect: schemas.Dialect
    constrained: bool  # The server is asked to hold the reply to a schema.


def files_of(message: Message) -> tuple[File, ...]:
    if isinstance(message, Results):
        return tuple([file for result in message.results for file in result.files])
    return message.files if isinstance(message, UserMessage) else ()


def media_of(messages: Sequence[Message]) -> list[File]:
    """The images and PDFs in a history."""
    return [file for message in messages for file in files_of(message) if not file.is_text]


def as_base64(file: File) -> str:
    return file.encoded("base64", lambda file: base64.b64encode(file.data)).decode()


def as_data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{as_base64(file)}"


def _with_text_files(text: str, files: Sequence[File]) -> tuple[str, tuple[File, ...]]:
    """The text with the content of each text file added, and the files that are left."""
    texts = [f"<file name={dumps(f.name).decode()}>\n{f.text}\n</file>" for f in files if f.is_text]
    return "\n\n".join(filter(None, [text, *texts])), tuple(f for f in files if not f.is_text)


class RequestWriter(ABC):
    """The half of a hosted model that turns a Request into bytes."""

    protocol: ClassVar[str]
    _history_field: ClassVar[bytes] = b"messages"

    model: str
    name: str
    _provider: Provider

    def _configure(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        dumps(self._fields(streamed=True))  # Refuses a value that is not JSON.
        self._last_opening: tuple[object, bytes] = None, b""

    def _fields(self, streamed: bool) -> dict[str, Any]:
        """The fields that every request has."""
        fields = {"model": self.model} | {k: v for k, v in self._settings.items() if v is not None}
        if streamed:
            return {"stream": True} | fields
        fields.pop("stream_options", None)
        return fields

    @abstractmethod
    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        """Add the instructions to a request's fields, or else to its messages."""

    @abstractmethod
    def _encode_tool(self, tool: ToolSpec) -> bytes: ...

    @abstractmethod
    def _encode_user(self, text: str, files: Sequence[File]) -> bytes: ...

    @abstractmethod
    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes: ...

    @abstractmethod
    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes: ...

    @abstractmethod
    def _constrain(self, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
        """The fields that hold a reply to a JSON Schema, or none if the server cannot."""

    def _constrains_with_tools(self) -> bool:
        """Whether the model can still call tools while its answer is held to a schema."""
        return True

    def _body(self, request: Request, style: Style) -> Body:
        streamed = self._settings.get("stream")
        streamed = request.stream is not None if streamed is None else bool(streamed)
        instructions, messages, tools = request.instructions, request.messages, tuple(request.tools)
        schema, enveloped = request.output_schema, style.as_json and json_mode.applies(request)
        if enveloped:
            instructions, messages, schema = json_mode.prepare(request)
            tools, last = (), request.messages[-1]
            if messages[-1] is not last and isinstance(messages[-1], UserMessage):
                messages = [*messages[:-1], replace(messages[-1], files=files_of(last))]
        parts = streamed, instructions, tools, schema, enveloped, style
        made_of, opening = self._last_opening
        if made_of != parts:
            fields = self._fields(streamed)
            if enveloped and self._provider.name == "ollama":
                self._prefer_likeliest(fields)
            if schema is not None and style.constrained:
                fields |= self._constraint(schema, bool(tools), enveloped, style.dialect)
            opening = self._opening(fields, instructions, tools, style.dialect)
            self._last_opening = parts, opening
        return Body(opening, self._history(messages, style), streamed)

    def _prefer_likeliest(self, fields: dict[str, Any]) -> None:
        """At their default temperature, small models wander."""
        if "temperature" not in self._settings:
            fields["temperature"] = 0

    def _constraint(
        self, schema: dict[str, Any], has_tools: bool, enveloped: bool, dialect: schemas.Dialect
    ) -> dict[str, Any]:
        if not self._provider.structured_output or (
            has_tools and not self._constrains_with_tools()
        ):
            return {}
        if enveloped and self.protocol != "anthropic":  # JSON mode has made its own schema fit.
            return self._constrain(schema, False)
        schema, strict = schemas.for_answer(schema, dialect)
        if dialect is schemas.OPENAI and schema.get("type") != "object":
            return {}
        return self._constrain(schema, strict)

    def _opening(
        self,
        settings: dict[str, Any],
        instructions: str,
        tools: Sequence[ToolSpec],
        dialect: schemas.Dialect,
    ) -> bytes:
        """All that comes before the history."""

        def encode(tool: ToolSpec) -> bytes:
            return self._encode_tool(schemas.for_tool(tool, dialect))

        fields: list[bytes] = [b"{" + items(settings)]
        messages: list[bytes] = []
        if tools:
            specs = [tool.encoded(f"{self.protocol} {dialect.name}", encode) for tool in tools]
            fields.append(b'"tools":[%b]' % b",".join(specs))
        if instructions.strip():
            self._add_instructions(instructions, fields, messages)
        fields.append(b'"%b":[%b' % (self._history_field, b",".join([*messages, b""])))
        return b",".join(fields)

    def _history(self, messages: Sequence[Message], style: Style) -> list[bytes]:
        key = sys.intern(f"{self.protocol} {style.as_json} {style.dialect.name} {self.name}")
        parts = [vars(message).get(key, b"") for message in messages]
        ids = CallIds(messages, self.name)

        def encode(message: Message) -> bytes:
            files = files_of(message)
            if style.as_json:
                message = json_mode.as_plain(message)
            if isinstance(message, Results):
                return self._encode_results(_sendable(message), ids.at(position - 1))
            if isinstance(message, Reply):
                native = message.native if message.model == self.name else None
                native = native.get(self.protocol) if isinstance(native, dict) else None
                if not message.calls:
                    return self._encode_reply(message, (), native)
                return self._encode_reply(_as_sent(message, style), ids.at(position), native)
            text, files = _with_text_files(message.text, files) if files else (message.text, ())
            return self._encode_user(text if text.strip() else EMPTY, files)

        position = 0
        for _ in range(parts.count(b"")):  # Usually just the last two.
            position = parts.index(b"", position)
            parts[position] = messages[position].encoded(key, encode)
        return parts


def _as_sent(reply: Reply, style: Style) -> Reply:
    calls = tuple([schemas.as_sent(call, style.dialect) for call in reply.calls])
    return reply if calls == reply.calls else Reply(reply.text, calls)


def _sendable(message: Results) -> Results:
    if not files_of(message):
        return message
    contents = (
        (result, *_with_text_files(result.text, result.files)) for result in message.results
    )
    return Results(tuple(replace(r, text=text, files=files) for r, text, files in contents))
