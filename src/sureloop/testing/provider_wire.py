"""One model turn as each protocol writes it, whole and as events, for the stand-in provider."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from sureloop.models import ToolCall, Usage
from sureloop.text import dumps

Json = dict[str, Any]

USUAL_USAGE = Usage(input_tokens=10, output_tokens=5)


@dataclass(frozen=True)
class Turn:
    """A reply of the stand-in, with everything that a provider can add to it or do to it."""

    text: str = ""  # Streamed word by word.
    calls: Sequence[ToolCall] = ()
    reasoning: str = ""  # Sent with `signature`.
    usage: Usage = USUAL_USAGE
    cut_off: bool = False  # The reply hit the output limit.
    refusal: bool = False
    broken: bool = False  # The connection drops before the reply ends.
    delay: float = 0  # Seconds before each event, or before a reply that is not streamed.

    @property
    def signature(self) -> str:
        return hashlib.sha256(self.reasoning.encode()).hexdigest()


def _pieces(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _calls(turn: Turn, number: int) -> list[tuple[str, ToolCall]]:
    return [(c.provider_id or f"call_{number}_{n}", c) for n, c in enumerate(turn.calls)]


def _arguments(call: ToolCall) -> Json:
    """For the protocols that carry arguments as an object, and so cannot carry broken ones."""
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(value := from_json(call.arguments, allow_inf_nan=False), dict):
            return value
    return {}


def _stream(turn: Turn, events: list[Json], ending: list[Json]) -> list[bytes]:
    return [
        (b"event: %b\n" % event["type"].encode() if "type" in event else b"")
        + b"data: %b\n\n" % dumps(event)
        for event in events + ([] if turn.broken else ending)
    ]


def _chat(turn: Turn, number: int) -> tuple[Json, list[bytes]]:
    message: Json = {"role": "assistant", "content": None}
    deltas: list[Json] = [{"role": "assistant"}]
    if turn.reasoning:
        detail = {"type": "reasoning.text", "text": turn.reasoning, "signature": turn.signature}
        message["reasoning_details"] = [detail]
        deltas.append({"reasoning_details": [detail]})
    if turn.text:
        message["content"] = turn.text
        deltas += [{"content": piece} for piece in _pieces(turn.text)]
    for index, (call_id, call) in enumerate(_calls(turn, number)):
        function = {"name": call.tool, "arguments": call.arguments}
        entry = {"id": call_id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
        first, second = _halves(call.arguments)
        opening = entry | {"index": index, "function": function | {"arguments": first}}
        deltas.append({"tool_calls": [opening]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    usual = "tool_calls" if turn.calls else "stop"
    reason = "content_filter" if turn.refusal else "length" if turn.cut_off else usual
    usage = _openai_usage(turn.usage, "prompt", "completion")
    head = {"id": f"chatcmpl-{number}", "created": 0, "model": "stand-in"}
    chunk = head | {"object": "chat.completion.chunk"}
    last = {"index": 0, "finish_reason": reason}
    events = _stream(
        turn,
        [chunk | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas],
        [chunk | {"choices": [last | {"delta": {}}]}, chunk | {"choices": [], "usage": usage}],
    )
    whole = {"object": "chat.completion", "choices": [last | {"message": message}], "usage": usage}
    return head | whole, events + ([] if turn.broken else [b"data: [DONE]\n\n"])


def _openai_usage(usage: Usage, given: str, made: str) -> Json:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return {
        f"{given}_tokens": usage.input_tokens,
        f"{made}_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
        f"{given}_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
    }


def _responses(turn: Turn, number: int) -> tuple[Json, list[bytes]]:
    output: list[Json] = []
    if turn.reasoning:
        item: Json = {
            "type": "reasoning",
            "id": f"rs_{number}",
            "encrypted_content": turn.signature,
        }
        output.append(item | {"summary": [{"type": "summary_text", "text": turn.reasoning}]})
    text: Json = {"type": "output_text", "text": turn.text, "annotations": []}
    if turn.text:
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [text]}
        output.append(item | {"status": "completed"})
    for call_id, call in _calls(turn, number):
        item = {"type": "function_call", "id": f"fc_{number}_{len(output)}", "call_id": call_id}
        output.append(item | {"name": call.tool, "arguments": call.arguments})
    reason = "content_filter" if turn.refusal else "max_output_tokens" if turn.cut_off else None
    head = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": "stand-in"}
    whole = head | {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": _openai_usage(turn.usage, "input", "output"),
    }
    events: list[Json] = [{"type": "response.created", "response": head | {"output": []}}]
    for index, item in enumerate(output):
        at = {"output_index": index}
        opening = item | {"content": []} if item["type"] == "message" else item
        events.append({"type": "response.output_item.added", "item": opening} | at)
        if item["type"] == "message":
            part = at | {"item_id": item["id"], "content_index": 0}
            events.append(
                {"type": "response.content_part.added", "part": text | {"text": ""}} | part
            )
            delta = {"type": "response.output_text.delta", "logprobs": []} | part
            events += [delta | {"delta": piece} for piece in _pieces(turn.text)]
        events.append({"type": "response.output_item.done", "item": item} | at)
    return whole, _stream(
        turn, events, [{"type": f"response.{whole['status']}", "response": whole}]
    )


def _anthropic(turn: Turn, number: int) -> tuple[Json, list[bytes]]:
    blocks: list[Json] = []
    events: list[Json] = []

    def add(block: Json, opening: Json, deltas: list[Json]) -> None:
        at = {"index": len(blocks)}
        blocks.append(block)
        events.append({"type": "content_block_start", "content_block": block | opening} | at)
        events.extend({"type": "content_block_delta", "delta": delta} | at for delta in deltas)
        events.append({"type": "content_block_stop"} | at)

    if turn.reasoning:
        thinking, signature = {"thinking": turn.reasoning}, {"signature": turn.signature}
        deltas = [{"type": "thinking_delta"} | thinking, {"type": "signature_delta"} | signature]
        add({"type": "thinking"} | thinking | signature, {"thinking": "", "signature": ""}, deltas)
    if turn.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(turn.text)]
        add({"type": "text", "text": turn.text}, {"text": ""}, deltas)
    for call_id, call in _calls(turn, number):
        deltas = [{"type": "input_json_delta", "partial_json": h} for h in _halves(call.arguments)]
        block = {"type": "tool_use", "id": call_id, "name": call.tool}
        add(block | {"input": _arguments(call)}, {"input": {}}, deltas)
    usual = "tool_use" if turn.calls else "end_turn"
    stop = {"stop_reason": "refusal" if turn.refusal else "max_tokens" if turn.cut_off else usual}
    used = turn.usage
    prompt = {
        "input_tokens": used.input_tokens - used.cache_read_tokens - used.cache_write_tokens,
        "cache_read_input_tokens": used.cache_read_tokens,
        "cache_creation_input_tokens": used.cache_write_tokens,
    }
    output = {"output_tokens": used.output_tokens}
    head: Json = {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": "stand-in",
    }
    start = head | {"content": [], "usage": prompt | {"output_tokens": 0}}
    return head | stop | {"content": blocks, "usage": prompt | output}, _stream(
        turn,
        [{"type": "message_start", "message": start}, *events],
        [{"type": "message_delta", "delta": stop, "usage": output}, {"type": "message_stop"}],
    )


def _ollama(turn: Turn, number: int) -> tuple[Json, list[bytes]]:
    calls = [
        {"id": call_id, "function": {"name": call.tool, "arguments": _arguments(call)}}
        for call_id, call in _calls(turn, number)
    ]
    ending = {
        "done": True,
        "done_reason": "length" if turn.cut_off else "stop",
        "prompt_eval_count": turn.usage.input_tokens,
        "eval_count": turn.usage.output_tokens,
    }

    def line(**message: Any) -> Json:
        return {"message": {"role": "assistant", "content": ""} | message, "done": False}

    events = [line(thinking=turn.reasoning), *(line(content=p) for p in _pieces(turn.text))]
    events += [line(tool_calls=[call]) for call in calls]
    events += [] if turn.broken else [line() | ending]
    whole = line(content=turn.text, thinking=turn.reasoning, tool_calls=calls) | ending
    return whole, [dumps(event) + b"\n" for event in events]


WIRES: dict[str, Callable[[Turn, int], tuple[Json, list[bytes]]]] = {
    "chat": _chat,
    "responses": _responses,
    "anthropic": _anthropic,
    "ollama": _ollama,
}
