"""The Chat Completions protocol, as OpenAI and the many servers that follow it speak it."""

from collections.abc import Callable, Sequence
from typing import Any

from sureloop.files import File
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
    reported_cost,
    string,
)
from sureloop.models.writer import as_data_url, files_of
from sureloop.text import dumps

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_THINK, _END_THINK = "<think>", "</think>"


class _PartialCall:
    def __init__(self, id: Any) -> None:
        self.id, self.name = id, ""
        self.arguments: list[str] = []
        self.signature: Any = None


class ChatReader(ReplyReader):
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
        # A choice that Azure has filtered has a finish reason and no message.
        message = choice.get("message") or {} if choice.get("finish_reason") else choice["message"]
        self._read_choice(choice, message)
        for call in message.get("tool_calls") or ():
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
                reported_cost(usage),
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
                    if part.get("signature"):
                        self.native["thinking_signature"] = part["signature"]
                elif part["type"] == "text":
                    self._take(self.measured(part["text"]))
        elif content:
            self._take(self.measured(content))
        if message.get("refusal"):
            self.refusal = True
            self.add_text(self.measured(message["refusal"]))
        for name in _REASONING_FIELDS:
            if isinstance(message.get(name), str):
                self._think(name, message[name])
        for detail in message.get("reasoning_details") or ():
            self._add_detail(detail)
        if message.get("extra_content"):
            self.native["extra_content"] = message["extra_content"]

    def _think(self, name: str, text: str) -> None:
        # Inline reasoning came as part of the text, so it has been counted already.
        counted = text if name == "inline" else self.measured(text)
        self._reasoning.setdefault(name, []).append(counted)

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """Join the fragments of one piece of reasoning, whose signature comes last."""
        last = self._details[-1] if self._details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not last or not same or "data" in detail or last.get("signature"):
            self._details.append(last := {})
        for name, value in detail.items():
            if name in ("text", "summary"):
                last.setdefault(name, []).append(self.measured(value))
            elif value or name not in last:
                last[name] = self.measured(value) if name == "data" else value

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
        elif call is None or renamed or _starts_anew(call, function, call_id):
            self._calls.append(call := _PartialCall(call_id))
            self._by_id[call_id] = call
        self._by_index[index] = call
        return call

    def _extend(self, call: _PartialCall, delta: Any) -> None:
        function = delta.get("function") or {}
        call.id = call.id or delta.get("id")
        call.name = call.name or string(function.get("name"))
        call.signature = delta.get("extra_content") or call.signature
        if arguments := self.measured(arguments_text(function.get("arguments"))):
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


def _starts_anew(call: _PartialCall, function: Any, call_id: Any) -> bool:
    """Whether a delta names another call, rather than none or this one again."""
    if not (function.get("name") and call.name):
        return False
    if function["name"] != call.name:
        return True
    if not arguments_text(function.get("arguments")).startswith("{") or not call.arguments:
        return False
    if call_id and call.arguments == ["{}"]:
        return False  # Some servers send this placeholder before the same call's arguments.
    return call.arguments[-1].rstrip().endswith("}") and is_object("".join(call.arguments))


class ChatCompletions(Hosted):
    """A model on any server that speaks OpenAI's Chat Completions. `Hosted` lists the options."""

    protocol = "chat"
    _reader = ChatReader

    def _defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {"stream_options": {"include_usage": True}}
        if self._provider.name == "openrouter" and "claude" in self.model:
            defaults["cache_control"] = {"type": "ephemeral"}  # Claude caches only when asked.
        return defaults

    def _fields(self, streamed: bool) -> dict[str, Any]:
        fields = super()._fields(streamed)
        if self._provider.name == "vertex" and self.model.startswith("gemini"):
            fields["model"] = f"google/{self.model}"
        return fields

    def _path(self, base: str, streamed: bool) -> str:
        return f"{base}/chat/completions"

    def _adapt(self, fault: Fault, sent: bytes) -> bool:
        """In this protocol, OpenAI's newer models take tools only with reasoning turned off."""
        refused = "tools with reasoning" in fault.detail and "reasoning_effort" not in self._given
        if not refused or b'"reasoning_effort":' in sent:
            return False
        self._configure(self._settings | {"reasoning_effort": "none"})
        return True

    def _add_instructions(self, text: str, fields: list[bytes], history: list[bytes]) -> None:
        history.insert(0, dumps({"role": "system", "content": text}))

    def _encode_tool(self, tool: ToolSpec) -> bytes:
        spec = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return dumps({"type": "function", "function": spec})

    def _encode_user(self, text: str, files: Sequence[File]) -> bytes:
        parts = [*map(self._file_part, files), {"type": "text", "text": text}]
        return dumps({"role": "user", "content": parts if files else text})

    def _file_part(self, file: File) -> dict[str, Any]:
        url, kind = as_data_url(file), "image_url" if file.is_image else self._provider.pdf_part
        content = {"image_url": {"url": url}, "file": {"filename": file.name, "file_data": url}}
        return {"type": kind, kind: content.get(kind, url)}

    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes:
        message = {**(self._provider.unsigned if reply.calls else {}), **(native or {})}
        text = message.pop("inline", "") + reply.text
        content: Any = text if text.strip() else None if reply.calls else EMPTY
        thinking, signature = message.pop("thinking", ""), message.pop("thinking_signature", None)
        if thinking or signature:
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            thought |= {"signature": signature} if signature else {}
            content = [thought, *([{"type": "text", "text": content}] if content else [])]
        calls: list[dict[str, Any]] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": call.tool, "arguments": call.arguments},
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
        messages = [
            {"role": "tool", "tool_call_id": call_id, "content": result.text or EMPTY}
            for result, call_id in zip(results.results, ids, strict=True)
        ]
        return items(messages) + self._files_after(results)

    def _files_after(self, results: Results) -> bytes:
        """A result can hold only text, so its images and PDFs follow in a user's message."""
        if not (files := files_of(results)):
            return b""
        names = ", ".join(f"{f.name} from {r.call.tool}" for r in results.results for f in r.files)
        message = self._encode_user(f"The tools returned these files: {names}.", files)
        if self._provider.user_may_follow_result:
            return b"," + message
        return b",%b,%b" % (dumps({"role": "assistant", "content": EMPTY}), message)

    def _constrains_with_tools(self) -> bool:
        """Most other servers apply the schema to every reply, so that no tool is ever called."""
        return self._provider.name in ("openai", "azure")

    def _constrain(self, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
        if "response_format" in self._settings:
            return {}
        constraint = {"name": "reply", "schema": schema} | ({"strict": True} if strict else {})
        return {"response_format": {"type": "json_schema", "json_schema": constraint}}
