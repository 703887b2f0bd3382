"""The Chat Completions protocol, as OpenAI and the many servers that follow it speak it."""

from collections.abc import Callable, Sequence
from typing import Any

from sureloop.messages import Reply, Results, ToolSpec, Usage
from sureloop.models.faults import Fault, from_error
from sureloop.models.hosted import Hosted
from sureloop.models.wire import (
    CUT_OFF,
    EMPTY,
    UNFINISHED,
    ReplyReader,
    arguments_text,
    count,
    is_object,
    items,
    past_arguments,
    past_name,
    string,
)
from sureloop.text import dumps

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_THINK, _END_THINK = "<think>", "</think>"


class _PartialCall:
    def __init__(self, id: Any) -> None:
        self.id, self.name = id, ""
        self.arguments: list[str] = []
        self.signature: Any = None


class _Reader(ReplyReader):
    """Reads a whole reply as a stream of one event."""

    def __init__(self, write: Callable[[str], None] | None) -> None:
        super().__init__(write)
        self.native = {}
        self._finish_reason = ""
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}
        self._by_id: dict[Any, _PartialCall] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._held = ""  # The end of the text so far, while it may be part of a <think> tag.
        self._stage = "opening"

    def whole(self, body: Any) -> None:
        self._read_envelope(body)
        choice = body["choices"][0]
        self._read_choice(choice, choice["message"])
        for call in choice["message"].get("tool_calls") or ():
            self._calls.append(_PartialCall(call.get("id")))
            self._extend(self._calls[-1], call)
        self._close()

    def event(self, event: Any) -> None:
        self._read_envelope(event)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            self._read_choice(choice, delta)
            for call in delta.get("tool_calls") or ():
                self._extend(self._continued(call), call)

    def end_of_stream(self, done: bool) -> None:
        if not (done or self._finish_reason):  # Some servers send only one of the two.
            super().end_of_stream(done)
        self._close()

    def _read_envelope(self, body: Any) -> None:
        if usage := body.get("usage") or ("x_groq" in body and body["x_groq"].get("usage")):
            details, prompt = usage.get("prompt_tokens_details"), count(usage, "prompt_tokens")
            self.usage = Usage(
                prompt,
                # Some servers count thinking in the total alone.
                max(count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt),
                None,
                count(details, "cached_tokens")
                or count(usage, "prompt_cache_hit_tokens")
                or count(usage, "num_cached_tokens"),
                count(details, "cache_write_tokens"),
            )
        if body.get("error"):
            raise from_error(body)

    def _read_choice(self, choice: Any, message: Any) -> None:
        if choice.get("error"):
            raise from_error(choice)
        self._finish_reason = string(choice.get("finish_reason")) or self._finish_reason
        content = message.get("content")
        if isinstance(content, list):
            for part in content:
                if part["type"] == "thinking":
                    self._think("thinking", "".join(p.get("text", "") for p in part["thinking"]))
                elif part["type"] == "text":
                    self._take(string(part["text"]))
        elif content:
            self._take(string(content))
        if message.get("refusal"):
            self.refusal = True
            self.add_text(message["refusal"])
        for name in _REASONING_FIELDS:
            if isinstance(message.get(name), str):
                self._think(name, message[name])
        for detail in message.get("reasoning_details") or ():
            self._add_detail(detail)
        if message.get("extra_content"):
            self.native["extra_content"] = message["extra_content"]

    def _think(self, name: str, text: str) -> None:
        self._reasoning.setdefault(name, []).append(text)

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """Join the fragments of one piece of reasoning, whose signature comes last."""
        last = self._details[-1] if self._details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not last or not same or "data" in detail or last.get("signature"):
            self._details.append(last := {})
        for name, value in detail.items():
            if name in ("text", "summary"):
                last.setdefault(name, []).append(string(value))
            elif value or name not in last:
                last[name] = value

    def _take(self, text: str) -> None:
        """Add text, less the reasoning that some servers put at its start in <think> tags."""
        if self._stage == "opening":
            text, self._held = self._held + text, ""
            if text.lstrip().startswith(_THINK):
                self._stage = "thought"
            elif _THINK.startswith(text.lstrip()):
                self._held = text
            else:
                self._stage = "answer"
        if self._stage == "thought":
            thought, end, text = (self._held + text).partition(_END_THINK)
            self._held = "" if end else thought[-len(_END_THINK) :]
            self._think("inline", thought.removesuffix(self._held) + end)
            self._stage = "gap" if end else "thought"
        if self._stage == "gap":
            self._think("inline", text.removesuffix(text.lstrip()))
            text = text.lstrip()
            self._stage = "answer" if text else "gap"
        if self._stage == "answer":
            self.add_text(text)

    def _continued(self, delta: Any) -> _PartialCall:
        """The call that a delta belongs to. Servers omit, repeat and reuse indexes and ids."""
        index, call_id = delta.get("index"), delta.get("id")
        call = self._by_index.get(index)
        if call is None and index is None and self._calls:
            call = self._calls[-1]
        function = delta.get("function") or {}
        renamed = call and call_id and call.id and call_id != call.id
        if call and renamed and not function.get("name"):
            call = self._by_id.get(call_id, call)
        elif call is None or renamed or _starts_anew(call, function):
            self._calls.append(call := _PartialCall(call_id))
            self._by_id[call_id] = call
        self._by_index[index] = call
        return call

    def _extend(self, call: _PartialCall, delta: Any) -> None:
        function = delta.get("function") or {}
        call.id = call.id or delta.get("id")
        call.name = call.name or string(function.get("name"))
        call.signature = delta.get("extra_content") or call.signature
        if arguments := arguments_text(function.get("arguments")):
            call.arguments.append(arguments)

    def _close(self) -> None:
        if self._stage == "opening":
            self.add_text(self._held)
        elif self._stage == "thought":
            self._think("inline", self._held)
        for call in self._calls:
            self.add_call(call.name, "".join(call.arguments), call.id)
            if call.signature and "calls" not in self.native:
                self.native["calls"] = [each.signature for each in self._calls]
        for name, parts in self._reasoning.items():
            if (text := "".join(parts)) or name == "reasoning_content":
                self.native[name] = text
        if self._details:
            self.native.pop("reasoning", None)  # The details hold the same words.
            self.native["reasoning_details"] = [
                {k: "".join(v) if k in ("text", "summary") else v for k, v in detail.items()}
                for detail in self._details
            ]
        match self._finish_reason.lower():
            case "length" | "model_length" | "max_tokens":
                self.problem = CUT_OFF
            case "error" | "abort" | "insufficient_system_resource":
                raise Fault("temporary", f"the reply ended with {self._finish_reason}")
            case reason if reason.startswith("content_filter") or reason in ("safety", "sensitive"):
                self.refusal = True
            case reason if "malformed" in reason:
                self.problem = UNFINISHED.format("a malformed call")


def _starts_anew(call: _PartialCall, function: Any) -> bool:
    """Whether a delta names another call, rather than none or this one again."""
    if not (function.get("name") and call.name):
        return False
    if function["name"] != call.name:
        return True
    if not arguments_text(function.get("arguments")).startswith("{") or not call.arguments:
        return False
    return call.arguments[-1].rstrip().endswith("}") and is_object("".join(call.arguments))


class ChatCompletions(Hosted):
    """A model on any server that speaks OpenAI's Chat Completions. `Hosted` lists the options."""

    protocol = "chat"
    _reader = _Reader
    _default_settings = {"stream_options": {"include_usage": True}}  # noqa: RUF012

    def _path(self, base: str) -> str:
        return f"{base}/chat/completions"

    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        history.insert(0, dumps({"role": "system", "content": text}))

    def _encode_tool(self, tool: ToolSpec) -> bytes:
        spec = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return dumps({"type": "function", "function": spec})

    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes:
        message = {**(self._provider.unsigned if reply.calls else {}), **(native or {})}
        text = message.pop("inline", "") + reply.text
        content: Any = text if text.strip() else None if reply.calls else EMPTY
        if thinking := message.pop("thinking", None):
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            content = [thought, *([{"type": "text", "text": content}] if content else [])]
        calls: list[dict[str, Any]] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": past_name(call), "arguments": past_arguments(call)},
            }
            for call, call_id in zip(reply.calls, ids, strict=True)
        ]
        for call, signature in zip(calls, message.pop("calls", ()), strict=False):
            if signature:
                call["extra_content"] = signature
        if calls:
            message["tool_calls"] = calls
        return dumps({"role": "assistant", "content": content} | message)

    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes:
        return items(
            [
                {"role": "tool", "tool_call_id": call_id, "content": result.text or EMPTY}
                for result, call_id in zip(results.results, ids, strict=True)
            ]
        )

    def _constrain(self, schema: dict[str, Any]) -> dict[str, Any]:
        constraint = {"name": "reply", "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": constraint}}
