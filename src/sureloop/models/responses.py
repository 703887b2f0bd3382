"""OpenAI's Responses protocol, used statelessly: nothing is stored at the provider."""

from collections.abc import Callable, Sequence
from typing import Any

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
    past_arguments,
    past_name,
    string,
    weave,
)
from sureloop.text import dumps

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Reader(ReplyReader):
    """Deltas serve only the listener. The reply is read from its finished items."""

    def __init__(self, write: Callable[[str], None] | None) -> None:
        super().__init__(write)
        self._items: list[Any] = []

    def event(self, event: Any) -> None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            if self.write and event["delta"]:
                self.write(string(event["delta"]))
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
            None,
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
        for item in output:
            if item["type"] == "message":
                parts = item.get("content") or ()
                self.refusal |= any(part.get("refusal") for part in parts)
                text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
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
        while layout and "type" in layout[-1]:  # Reasoning is refused unless an item follows it.
            layout.pop()
        if not any("type" in part for part in layout):  # An id would ask for its reasoning.
            for part in layout:
                part.pop("id", None)
        if any("type" in part or "phase" in part for part in layout):
            self.native = layout


def _pick(item: Any, *names: str) -> dict[str, Any]:
    return {name: item[name] for name in names if item.get(name)}


class Responses(Hosted):
    """A model that speaks OpenAI's Responses protocol. `Hosted` lists the options."""

    protocol = "responses"
    _reader = _Reader
    _history_field = b"input"
    _default_settings = {"store": False}  # noqa: RUF012

    def _path(self, base: str) -> str:
        return f"{base}/responses"

    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        fields.append(items({"instructions": text}))

    def _encode_tool(self, tool: ToolSpec) -> bytes:
        spec = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        # Strict mode accepts only some schemas, and arguments are validated here in any case.
        return dumps({"type": "function", **spec, "strict": False})

    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes:
        output = []
        for item, part in weave(native or (), reply, ids):
            if isinstance(part, tuple):
                call, call_id = part
                item |= {"type": "function_call", "call_id": call_id, "name": past_name(call)}
                item["arguments"] = past_arguments(call)
            elif part is not None and "id" in item:
                item |= {"type": "message", "role": "assistant", "status": "completed"}
                item["content"] = [{"type": "output_text", "text": part, "annotations": []}]
            elif part is not None:
                item |= {"role": "assistant", "content": part}
            output.append(item)
        return items(output or [{"role": "assistant", "content": EMPTY}])

    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes:
        return items(
            [
                {"type": "function_call_output", "call_id": call_id, "output": result.text}
                for result, call_id in zip(results.results, ids, strict=True)
            ]
        )

    def _constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        constraint = {"type": "json_schema", "name": "reply", "schema": schema, "strict": False}
        return {"text": {**(self._settings.get("text") or {}), "format": constraint}}
