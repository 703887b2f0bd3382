"""Tool calling for models that have none.

The tools are described in the prompt, and each reply is held to a JSON Schema of "one of these
calls, or the answer". The prompt depends only on the instructions and the tools, and history only
grows, so a server can reuse its work on everything that it has already seen.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sureloop.models.base import Message, Reply, Request, Results, ToolCall, ToolSpec, UserMessage
from sureloop.models.wire import arguments_text, past_arguments
from sureloop.text import dumps

CALL_FORMAT = 'To use a tool: {"tool": "NAME", "arguments": {...}}'
ANSWER_FORMAT = 'To give your final answer: {"answer": ...}'
FORMAT = f"Reply with one JSON object.\n{CALL_FORMAT}\n{ANSWER_FORMAT}"

_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_ANSWER_START = re.compile(r'\s*\{\s*"answer"\s*:\s*"')
# Whole characters of a JSON string. Half of a surrogate pair waits for the other.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?!d[89ab])[0-9a-f]{4}|(?:\\u[0-9a-f]{4}){2})*+', re.IGNORECASE
)


def applies(request: Request) -> bool:
    """With no tool and no typed answer, plain text will do."""
    return bool(request.tools) or request.output_schema is not None


def instructions(request: Request) -> str:
    """The system prompt."""
    if not request.tools:
        return f"{request.instructions}\n\nReply with one JSON object.\n{ANSWER_FORMAT}".lstrip()
    tools = b"\n".join(tool.encoded("json_mode", _describe) for tool in request.tools).decode()
    return f"{request.instructions}\n\nTools:\n{tools}\n\n{FORMAT}".lstrip()


def _describe(tool: ToolSpec) -> bytes:
    return f"- {tool.name}: {tool.description}\n  arguments: ".encode() + dumps(tool.parameters)


def schema(request: Request) -> dict[str, Any]:
    """The JSON Schema of a reply."""
    definitions: dict[str, Any] = {}
    choices = [
        _closed(tool={"const": tool.name}, arguments=_embed(tool.parameters, f"t{n}", definitions))
        for n, tool in enumerate(request.tools)
    ]
    answer = {"type": "string"} if request.output_schema is None else request.output_schema
    choices.append(_closed(answer=_embed(answer, "answer", definitions)))
    return {"anyOf": choices} | ({"$defs": definitions} if definitions else {})


def _closed(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _embed(inner: dict[str, Any], prefix: str, definitions: dict[str, Any]) -> dict[str, Any]:
    """Fit a schema inside another, by moving what it refers to into the outer `definitions`."""
    refers_to_root = False

    def move(node: Any) -> Any:
        nonlocal refers_to_root
        if isinstance(node, list):
            return [move(item) for item in node]
        if not isinstance(node, dict):
            return node
        moved = {name: move(value) for name, value in node.items()}
        target = node.get("$ref")
        if isinstance(target, str) and target.startswith("#/$defs/"):
            moved["$ref"] = f"#/$defs/{prefix}_{target.removeprefix('#/$defs/')}"
        elif isinstance(target, str) and target.startswith("#"):
            refers_to_root = True
            moved["$ref"] = f"#/$defs/{prefix}{target[1:]}"
        return moved

    embedded: dict[str, Any] = move(inner)
    definitions |= {f"{prefix}_{name}": part for name, part in embedded.pop("$defs", {}).items()}
    if refers_to_root:
        definitions[prefix] = embedded
    return embedded


def as_plain(message: Message) -> UserMessage | Reply:
    """A past message as text alone, in the form that the model is asked to write."""
    if isinstance(message, Results):
        lines = (f"Result of {result.call.tool}: {result.text}" for result in message.results)
        return UserMessage("\n".join(lines))
    if isinstance(message, UserMessage):
        return message
    calls = [
        f'{{"tool": {dumps(call.tool).decode()}, "arguments": {past_arguments(call)}}}'
        for call in message.calls
    ]
    if calls or message.problem:
        return Reply("\n".join(calls) or message.text)
    answer = message.text if _parse(message.text) else dumps(message.text).decode()
    return Reply(f'{{"answer": {answer}}}')


def _parse(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read(reply: Reply, request: Request) -> Reply:
    """Turn the JSON that the model wrote into a call or the answer."""
    if reply.problem or reply.refusal or reply.calls:
        return reply
    reply = replace(reply, native=None)
    said = _parse(_FENCE.sub("", reply.text.strip()))
    if isinstance(said.get("tool"), str) and said.keys() <= {"tool", "arguments"}:
        call = ToolCall(said["tool"], arguments_text(said.get("arguments")) or "{}")
        return replace(reply, text="", calls=(call,))
    if said.keys() != {"answer"}:
        return replace(reply, problem=f"That reply was not in the required form. {FORMAT}")
    if request.output_schema is None:
        return replace(reply, text=arguments_text(said["answer"]))
    return replace(reply, text=json.dumps(said["answer"], ensure_ascii=False))


def listen(write: Callable[[str], None], request: Request) -> Callable[[str], None] | None:
    """Pass on the text of an answer as its JSON arrives. A typed answer is passed on whole."""
    held, started, ended = "", False, False

    def take(delta: str) -> None:
        nonlocal held, started, ended
        if ended:
            return
        held += delta
        if not started:
            if not (start := _ANSWER_START.match(held)):
                ended = len(held) > 100  # This is a call.
                return
            held, started = held[start.end() :], True
        whole = _CHARACTERS.match(held)
        if whole and whole[0]:
            write(_parse(f'{{"text": "{whole[0]}"}}').get("text", ""))
            held = held[whole.end() :]
        ended = held.startswith('"') or len(held) > len(r"\ud83d\ude00")

    return take if request.output_schema is None else None
