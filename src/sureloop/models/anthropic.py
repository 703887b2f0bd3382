"""Anthropic's Messages protocol."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import from_json

from sureloop.files import File
from sureloop.messages import Reply, Results, ToolSpec, Usage
from sureloop.models.faults import Fault, from_error
from sureloop.models.hosted import Hosted
from sureloop.models.wire import (
    CUT_OFF,
    EMPTY,
    UNFINISHED,
    ReplyReader,
    count,
    items,
    string,
    weave,
    with_format,
)
from sureloop.models.writer import as_base64
from sureloop.text import dumps

VERSION = "2026-10-21"
MAX_UNSTREAMED_TOKENS = 21_333  # A longer reply may outlast an idle connection.
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
_COUNTED_ITERATIONS = ("message", "fallback_message")
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class _Reader(ReplyReader):
    def __init__(self, write: Callable[[str], None] | None) -> None:
        super().__init__(write)
        self._counts: dict[str, Any] = {}
        self._stop: dict[str, Any] = {}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._deltas: dict[tuple[int, str], list[str]] = {}

    def whole(self, body: Any) -> None:
        if body.get("error"):
            raise from_error(body)
        self._count(body)
        self._close(body["content"], body)

    def event(self, event: Any) -> None:
        match event.get("type"):
            case "content_block_delta":
                if name := _DELTA_FIELDS.get(event["delta"]["type"]):
                    piece = self.measured(event["delta"].get(name))
                    self._deltas.setdefault((event["index"], name), []).append(piece)
                    if name == "text" and piece and self.write:
                        self.write(piece)
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                self.measured(block.get("thinking"))
                if (text := self.measured(block.get("text"))) and self.write:
                    self.write(text)
            case "message_start":
                message = event["message"]  # It may hold the whole reply already.
                self._count(message)
                self._blocks |= enumerate(message.get("content") or ())
                self._stop |= {name: message.get(name) for name in ("stop_reason", "stop_details")}
            case "message_delta":
                self._count(event)
                self._stop |= {name: value for name, value in event["delta"].items() if value}
            case "message_stop":
                self.ended = True
                for (index, name), pieces in self._deltas.items():
                    block = self._blocks[index]
                    block[name] = string(block.get(name)) + "".join(pieces)
                self._close(list(self._blocks.values()), self._stop)
            case _ if event.get("error"):
                raise from_error(event)

    def _count(self, holder: Any) -> None:
        """Counts are running totals, and a later event may leave some out."""
        self._counts |= {k: v for k, v in (holder.get("usage") or {}).items() if v is not None}
        # The totals leave out what the server did on its own, such as compacting the history.
        steps = self._counts.get("iterations") or ()
        parts = [self._counts, *(s for s in steps if s.get("type") not in _COUNTED_ITERATIONS)]
        fresh, output, read, written = (sum(count(p, name) for p in parts) for name in _COUNTS)
        self.usage = Usage(fresh + read + written, output, None, read, written)
        kept = (count(part.get("cache_creation"), "ephemeral_1h_input_tokens") for part in parts)
        self.hour_cache_tokens = sum(kept)

    def _close(self, blocks: list[Any], stop: Any) -> None:
        layout: list[dict[str, Any]] = []
        for block in blocks:
            if block["type"] == "text":
                self.text.append(string(block["text"]))
                layout.append({"chars": len(self.text[-1])})
            elif block["type"] == "tool_use":
                arguments = block.get("partial_json") or block.get("input")
                self.add_call(block.get("name"), arguments, block.get("id"))
                layout.append({"call": True})
            else:
                layout.append(block)
        if any("type" in part for part in layout):
            self.native = layout
        match stop.get("stop_reason"):
            case "end_turn" | "tool_use" | "stop_sequence" | None:
                pass
            case "max_tokens":
                self.problem = CUT_OFF
            case "model_context_window_exceeded":
                raise Fault("overflow", "the reply filled the context window")
            case "refusal":
                self.refusal = True
                explanation = string((stop.get("stop_details") or {}).get("explanation"))
                self.text = [explanation] if explanation else self.text
            case reason:  # New reasons appear, and none of them can be taken for a whole reply.
                self.problem = UNFINISHED.format(reason)


def _content(text: str, files: Sequence[File]) -> str | list[dict[str, Any]]:
    def block(file: File) -> dict[str, Any]:
        source = {"type": "base64", "media_type": file.media_type, "data": as_base64(file)}
        if file.is_image:
            return {"type": "image", "source": source}
        return {"type": "document", "source": source, "title": file.name or "file"}

    return [*map(block, files), {"type": "text", "text": text}] if files else text


class Anthropic(Hosted):
    """A model that speaks Anthropic's Messages protocol. `Hosted` lists the options."""

    protocol = "anthropic"
    _reader = _Reader
    _default_provider = "anthropic"
    _default_headers = {"anthropic-version": VERSION}  # noqa: RUF012

    def _defaults(self) -> dict[str, Any]:
        return {"max_tokens": 16_000, "cache_control": {"type": "ephemeral"}}

    def _fields(self, streamed: bool) -> dict[str, Any]:
        fields = super()._fields(streamed)
        if self._provider.name == "vertex":  # It takes the model in the path.
            del fields["model"]
            fields.setdefault("anthropic_version", VERSION)
        return fields

    def _configure(self, settings: dict[str, Any]) -> None:
        longest = settings["max_tokens"]
        if isinstance(longest, int) and longest > MAX_UNSTREAMED_TOKENS:
            settings.setdefault("stream", True)
        super()._configure(settings)

    def _adapt(self, fault: Fault, sent: bytes) -> bool:
        """Thinking is bound to all that came before it, which shortening or a new tool changes.

        The provider then has to be told, in every later request, to drop what no longer fits.
        """
        if "bound to a different conversation" not in fault.detail or b'"block_binding":' in sent:
            return False
        thinking = self._settings.get("thinking") or {"type": "adaptive"}
        binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        self._configure(self._settings | {"thinking": thinking | binding})
        betas = self._extra_headers.get("anthropic-beta", "").split(",")
        self._extra_headers["anthropic-beta"] = ",".join(sorted({*betas, _BINDING_BETA} - {""}))
        self._headers = {}
        return True

    def _path(self, base: str, streamed: bool) -> str:
        if self._provider.name == "vertex":
            return f"{base}/models/{self.model}:{'streamRawPredict' if streamed else 'rawPredict'}"
        return f"{base.removesuffix('/v1')}/v1/messages"

    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        system: dict[str, Any] = {"type": "text", "text": text}
        if cache := self._settings.get("cache_control"):  # Lets runs share the cached instructions.
            system["cache_control"] = cache
        fields.append(items({"system": [system]}))

    def _encode_tool(self, tool: ToolSpec) -> bytes:
        about = {"name": tool.name, "description": tool.description}
        return dumps(about | {"input_schema": tool.parameters})

    def _encode_user(self, text: str, files: Sequence[File]) -> bytes:
        return dumps({"role": "user", "content": _content(text, files)})

    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes:
        blocks = []
        for block, part in weave(native or (), reply, ids):
            if isinstance(part, tuple):
                call, call_id = part
                block = {"type": "tool_use", "id": call_id, "name": call.tool}
                blocks.append(block | {"input": from_json(call.arguments)})
            elif part is None:
                blocks.append(block)
            elif part.strip():
                blocks.append({"type": "text", "text": part})
        return dumps({"role": "assistant", "content": blocks or EMPTY})

    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": _content(result.text or EMPTY, result.files),
                "is_error": result.outcome not in ("ok", None),
            }
            for result, call_id in zip(results.results, ids, strict=True)
        ]
        return dumps({"role": "user", "content": blocks})

    def _constrain(self, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
        if not strict:  # There is no other mode.
            return {}
        constraint = {"type": "json_schema", "schema": schema}
        return {"output_config": with_format(constraint, self._settings.get("output_config"))}
