"""Conversations that began elsewhere, read from Chat Completions messages."""

import base64
from typing import Any

from sureloop.arguments import plain_json
from sureloop.errors import UsageError
from sureloop.events import Imported
from sureloop.files import File
from sureloop.messages import Message, Reply, Result, Results, ToolCall, UserMessage
from sureloop.runtime.exchanges import Exchange, load_files, pause
from sureloop.stores import Store
from sureloop.text import as_text, digest

MAX_HISTORY_CHARS = 100_000_000
NO_RESULT = "unknown: No result was recorded, so it may or may not have run."


def read_history(messages: Any) -> tuple[list[dict[str, Any]], list[File]]:
    """What `Imported` records of the messages, and the files inside them.

    System messages are left out, since the agent has instructions of its own.
    """
    if not isinstance(messages, list | tuple):
        raise UsageError('messages is a list, as in [{"role": "user", "content": "Hello"}].')
    turns: list[dict[str, Any]] = []
    files: list[File] = []
    for number, message in enumerate(plain_json("messages", messages, MAX_HISTORY_CHARS), 1):
        try:
            _read(message, turns, files)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise UsageError(
                f"Message {number} is not a Chat Completions message with a role and content."
            ) from None
        except UsageError as error:
            raise UsageError(f"Message {number}: {error}") from None
    if not turns:
        raise UsageError("messages holds nothing from the user or the assistant.")
    return turns, files


def _read(message: dict[str, Any], turns: list[dict[str, Any]], files: list[File]) -> None:
    role, first_file = message["role"], len(files)
    if role in ("system", "developer"):
        return
    text = _text_of(message.get("content") or message.get("refusal") or "", files)
    positions = list(range(first_file, len(files)))
    if role == "user":
        turns.append({"role": role, "text": text, "files": positions})
    elif role == "assistant":
        calls = list(map(_call_of, message.get("tool_calls") or ()))
        if legacy := message.get("function_call"):
            calls.append(_call_of({"id": legacy["name"], "function": legacy}))
        for position, call in enumerate(calls):  # Providers' ids repeat, so each gets its own.
            call["id"] = digest(len(turns), position)[:9]
        if calls or text.strip():
            turns.append({"role": role, "text": text, "calls": calls})
    elif role in ("tool", "function"):
        wanted = message["tool_call_id" if role == "tool" else "name"]
        made = (each for turn in reversed(turns) for each in turn.get("calls", ()))
        asked = next((c for c in made if c["provider_id"] == wanted and "result" not in c), None)
        if asked is None:
            raise UsageError("it is the result of a call that no earlier message makes. Remove it.")
        asked["result"], asked["files"] = text, positions
    else:
        raise ValueError(role)


def _call_of(call: dict[str, Any]) -> dict[str, Any]:
    if custom := call.get("custom"):
        name, arguments = custom["name"], {"input": custom["input"]}
    else:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    return {
        "provider_id": str(call.get("id") or ""),
        "tool": str(name),
        "arguments": as_text(arguments),
    }


def _text_of(content: Any, files: list[File]) -> str:
    """The text of a message. Its files are added to `files`."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UsageError("its content is neither text nor a list of parts. Give JSON as text.")
    texts = []
    for part in content:
        kind = "text" if isinstance(part, str) else part["type"]
        if kind in ("text", "refusal"):
            texts.append(part if isinstance(part, str) else part[kind])
        elif kind in ("image_url", "file"):
            inner = part[kind] if isinstance(part[kind], dict) else {"url": part[kind]}
            header, _, data = (inner.get("url") or inner.get("file_data") or "").partition(",")
            if header.startswith("data:") and header.endswith(";base64"):
                name = inner.get("filename") or "file"
                files.append(File(base64.b64decode(data), header.removeprefix("data:"), name))
            else:  # No address is ever fetched.
                texts.append("(A file was attached here, and is not available.)")
        elif kind not in ("thinking", "reasoning", "redacted_thinking"):
            texts.append(f"(A part of type {kind} was here, and is not available.)")
    return "\n".join(texts)


async def imported_exchanges(store: Store, imported: Imported) -> list[Exchange]:
    files = await load_files(store, imported.files)
    exchanges = []
    last: Message | None = None
    for turn in imported.messages:
        messages: list[Message] = []
        if turn["role"] == "user":
            messages += [pause()] if isinstance(last, Results) else []
            messages.append(UserMessage(turn["text"], tuple(files[n] for n in turn["files"])))
        else:
            messages += [UserMessage("(The conversation begins.)")] if last is None else []
            results = [_result_of(call, files) for call in turn["calls"]]
            messages.append(Reply(turn["text"], tuple(result.call for result in results)))
            messages += [Results(tuple(results))] if results else []
        exchanges.append(Exchange(tuple(messages)))
        last = messages[-1]
    return exchanges + ([Exchange((pause(),))] if isinstance(last, Results) else [])


def _result_of(call: dict[str, Any], files: tuple[File, ...]) -> Result:
    proposal = ToolCall(call["tool"], call["arguments"], id=call["id"])
    if "result" not in call:
        return Result(proposal, "unknown", NO_RESULT)
    return Result(proposal, "ok", call["result"] or '""', tuple(files[n] for n in call["files"]))
