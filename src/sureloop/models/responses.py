"""OpenAI's Responses protocol, used statelessly: nothing is stored at the provider."""

from collections.abc import Callable, Sequence
from typing import Any

from sureloop.files import File
from sureloop.messages import Reply, Results, ToolSpec, Usage
from sureloop.models.faults import from_error
from sureloop.models.hosted import Hosted
from sureloop.models.wire import (
    CUT_OFF,
    EMPTY,
    UNFINISHED,
    ReplyReader,
    count,
    items,
    reported_cost,
    weave,
    with_format,
)
from sureloop.models.writer import as_data_url
from sureloop.text import dumps

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ONLY_COMMENTARY = "Your reply had commentary but no final answer. Call a tool, or give the answer."


class _Reader(ReplyReader):
    """Deltas serve only the listener. The reply is read from its finished items."""

    def __init__(self, write: Callable[[str], None] | None) -> None:
        super().__init__(write)
        self._items: list[Any] = []
        self._in_commentary = False

    def event(self, event: Any) -> None:
        kind = event.get("type")
        if isinstance(event.get("delta"), str):
            piece = self.measured(event["delta"])
            shown = kind == "response.output_text.delta" and not self._in_commentary
            if self.write and piece and shown:
                self.write(piece)
        elif kind == "response.output_item.added":
            self._in_commentary = event["item"].get("phase") == "commentary"
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _LAST_EVENTS:
            self.ended = True
            self.whole({"status": kind.removeprefix("response.")} | event["response"])
        elif kind == "error" or event.get("error"):
            raise from_error(event)

    def whole(self, body: Any) -> None:
        usage = body.get("usage") or {}
        details, prompt = usage.get("input_tokens_details"), count(usage, "input_tokens")
        self.usage = Usage(
            prompt,
            max(count(usage, "output_tokens"), count(usage, "total_tokens") - prompt),
            reported_cost(usage),
            count(details, "cached_tokens"),
            count(details, "cache_write_tokens"),
        )
        status = body.get("status") or "completed"
        if body.get("error") or status == "failed":
            raise from_error(body.get("error") or {})
        listed = body.get("output") or [] if self.ended else body["output"]
        self._read_items(self._items if len(self._items) >= len(listed) else listed)
        if status != "completed":
            reason = (body.get("incomplete_details") or {}).get("reason") or status
            self.refusal |= reason == "content_filter"
            self.problem = CUT_OFF if reason == "max_output_tokens" else UNFINISHED.format(reason)

    def _read_items(self, output: list[Any]) -> None:
        layout: list[dict[str, Any]] = []
        has_calls = any(item["type"] == "function_call" for item in output)
        commented = False
        for item in output:
            if item["type"] == "message":
                parts = item.get("content") or ()
                self.refusal |= any(part.get("refusal") for part in parts)
                text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
                if item.get("phase") == "commentary" and not has_calls:
                    # It is no part of the answer, but the provider wants it back.
                    layout.append(_message(_pick(item, "id", "phase"), text))
                    commented = True
                else:
                    self.text.append(text)
                    layout.append(_pick(item, "id", "phase") | {"chars": len(text)})
            elif item["type"] == "function_call":
                self.add_call(item.get("name"), item.get("arguments"), item.get("call_id"))
                layout.append(_pick(item, "id") | {"call": True})
                if item.get("status") == "incomplete":
                    self.problem = CUT_OFF
            elif item["type"] == "reasoning" and _pick(item, "encrypted_content", "content"):
                kept = _pick(item, "type", "id", "encrypted_content", "content")
                layout.append(kept | {"summary": item.get("summary") or []})
        if commented and not any(self.text):
            self.problem = _ONLY_COMMENTARY
        while layout and "type" in layout[-1]:  # Reasoning is refused unless an item follows it.
            layout.pop()
        if not any(part.get("type") == "reasoning" for part in layout):
            for part in layout:  # With an id, the provider would look for the item's reasoning.
                if part.pop("id", None) and "content" in part:
                    part["content"] = part["content"][0]["text"]
                    del part["status"]
        if any("type" in part or "phase" in part for part in layout):
            self.native = layout


def _pick(item: Any, *names: str) -> dict[str, Any]:
    return {name: item[name] for name in names if item.get(name)}


def _message(fields: dict[str, Any], text: str) -> dict[str, Any]:
    """An assistant's message. One that has an id must be complete."""
    message = fields | {"type": "message", "role": "assistant", "content": text}
    if "id" not in fields:
        return message
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return message | {"status": "completed", "content": content}


def _content(text: str, files: Sequence[File]) -> str | list[dict[str, Any]]:
    parts = [
        {"type": "input_image", "image_url": as_data_url(file), "detail": "auto"}
        if file.is_image
        else {"type": "input_file", "filename": file.name, "file_data": as_data_url(file)}
        for file in files
    ]
    return [*parts, {"type": "input_text", "text": text or EMPTY}] if files else text


class Responses(Hosted):
    """A model that speaks OpenAI's Responses protocol. `Hosted` lists the options."""

    protocol = "responses"
    _reader = _Reader
    _history_field = b"input"

    def _defaults(self) -> dict[str, Any]:
        return {"store": False}

    def _path(self, base: str, streamed: bool) -> str:
        return f"{base}/responses"

    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        fields.append(items({"instructions": text}))

    def _encode_tool(self, tool: ToolSpec) -> bytes:
        spec = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        # Strict mode accepts only some schemas, and arguments are validated here in any case.
        return dumps({"type": "function", **spec, "strict": False})

    def _encode_user(self, text: str, files: Sequence[File]) -> bytes:
        return dumps({"role": "user", "content": _content(text, files)})

    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes:
        output = []
        for item, part in weave(native or (), reply, ids):
            if isinstance(part, tuple):
                call, call_id = part
                item |= {"type": "function_call", "call_id": call_id, "name": call.tool}
                item["arguments"] = call.arguments
            elif part is not None:
                item = _message(item, part)
            output.append(item)
        return items(output or [{"role": "assistant", "content": EMPTY}])

    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes:
        return items(
            [
                {
                    "type": "function_call_output",
                    "call_id": call_id,
                    "output": _content(result.text, result.files),
                }
                for result, call_id in zip(results.results, ids, strict=True)
            ]
        )

    def _constrains_with_tools(self) -> bool:
        return self._provider.name != "ollama"

    def _constrain(self, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
        constraint = {"type": "json_schema", "name": "reply", "schema": schema, "strict": strict}
        return {"text": with_format(constraint, self._settings.get("text"))}
