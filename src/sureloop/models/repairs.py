"""Repairs for replies whose wrapping is damaged, but which have only one possible reading.

A repair removes wrapping and never guesses at a value. Cut-off JSON stays cut off, and "5" stays
a string, so that validation refuses them as it would have without this module.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sureloop.limits import MAX_TEXT_CHARS
from sureloop.messages import Reply, ToolCall, ToolSpec
from sureloop.models.base import Request
from sureloop.models.exact_json import NOT_JSON, read, read_start, write
from sureloop.models.schemas import resolve

CALL_AS_TEXT = (
    "Your reply holds a tool call written as text, so nothing was run. "
    "Text is only for the answer. A tool runs only through tool calling."
)

# Chat templates put tools in a namespace, and special tokens can leak in after the name.
_WRAPPED_NAME = re.compile(
    r"\s*(?:(?:functions?|tools?|default_api)[./:])*([^\s<:(]+)(?::\d+|\(\)|<\|.*)?\s*", re.DOTALL
)
_MAYBE_WRAPPED = re.compile(r'"(?:\s|\\[nrt])*+[{\[]|\}\s*+\{|"(?:arguments|parameters)"')
_EMPTY_OBJECTS = re.compile(r"(?:\s*+\{\s*+\})*+\s*+")
_LANGUAGE = re.compile(r"\A(?:json\w*|\w+(?=[ \t]*\r?\n.*?\S))", re.IGNORECASE | re.DOTALL)
_THINK_TAG = re.compile(r"<(/?)think(?:ing)?>(\s*)")
_CALL_MARKUP = re.compile(
    r"<[|\uff5c]?(?:\w+:|DSML\uff5c)?(?:tool[_\u2581]?(?:call|use|code)|function[_=\s>]|invoke\s"
    r"|python_tag)|\[TOOL_(?:CALLS?|REQUEST)\]|\bto=functions\.",
    re.IGNORECASE,
)
_CALL_SYNTAX = re.compile(r"\[?\s*(?:print\()?([\w.-]+)\((?:\w+\s*=.*|[\"'{\d].*)?\)\s*\]?", re.S)
_NAME_KEYS = ("name", "tool", "tool_name", "function", "action", "recipient_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "tool_input", "action_input")


def repair(reply: Reply, request: Request) -> Reply:
    """The reply as it was meant. One that needs no repair is returned as it is."""
    if reply.refusal or reply.problem or len(reply.text) > MAX_TEXT_CHARS:
        return reply
    text, problem = _without_reasoning(reply.text), None
    calls = tuple(_repair_call(call, request.tools) for call in reply.calls)
    if not calls:
        if request.output_schema is not None:
            text = _unfenced(text)
        if request.tools and _is_call(text, request):
            problem = CALL_AS_TEXT
    if (text, calls, problem) == (reply.text, reply.calls, None):
        return reply
    return replace(reply, text=text, calls=calls, problem=problem)


# Calls.


def _tool_named(name: str, tools: Sequence[ToolSpec]) -> ToolSpec | None:
    for tool in tools:
        if tool.name == name:
            return tool
    bare = _WRAPPED_NAME.fullmatch(name[:200])
    return next((tool for tool in tools if bare and tool.name == bare[1]), None)


def _repair_call(call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
    tool, arguments = _tool_named(call.tool, tools), call.arguments
    if tool is None or len(arguments) > MAX_TEXT_CHARS:
        return call
    if not arguments.startswith("{") or _MAYBE_WRAPPED.search(arguments):
        try:
            arguments = _repair_arguments(arguments, tool)
        except RecursionError:
            arguments = call.arguments
    if (tool.name, arguments) == (call.tool, call.arguments):
        return call
    return replace(call, tool=tool.name, arguments=arguments)


def _repair_arguments(text: str, tool: ToolSpec) -> str:
    value, schema = _unwrap(text), tool.parameters
    while _is_envelope(value, tool.name, schema):
        inner = value.get("arguments", value.get("parameters"))
        value = _unwrap(write(inner))
    if not isinstance(value, dict):
        return text
    repaired, original = write(_decode_strings(value, [schema], schema)), read(text)
    return text if isinstance(original, dict) and repaired == write(original) else repaired


def _unwrap(text: str) -> Any:
    """The one value among empty objects, inside a code fence or inside layers of quoting."""
    while True:
        text = text.strip()
        if text.startswith("```") and text.endswith("```"):
            text = _unfenced(text)
        empty = _EMPTY_OBJECTS.match(text)
        text = text[empty.end() :] if empty else text
        if text in ("", "null"):
            return {}
        value, rest = read_start(text)
        if not _EMPTY_OBJECTS.fullmatch(rest):
            return NOT_JSON
        if not isinstance(value, str):
            return value
        text = value


def _is_envelope(value: Any, name: str, schema: dict[str, Any]) -> bool:
    """Whether the whole call was put in the place of its arguments."""
    return (
        isinstance(value, dict)
        and value.keys() - {"name"} in ({"arguments"}, {"parameters"})
        and value.get("name", name) == name
        and schema.get("additionalProperties") is False
        and not value.keys() & schema.get("properties", ())
    )


def _decode_strings(value: Any, schemas: list[Any], root: dict[str, Any]) -> Any:
    """Decode each object or array that was sent as a string where no string is allowed."""
    if not isinstance(value, str | dict | list):
        return value
    choices = [choice for schema in schemas for choice in _choices(schema, root, set())]
    if not choices or not all("type" in choice for choice in choices):
        return value

    def allowing(kind: str) -> list[dict[str, Any]]:
        return [choice for choice in choices if kind in choice["type"]]

    if isinstance(value, str) and not allowing("string"):
        inner = read(value)
        if isinstance(inner, dict | list) and allowing(
            "object" if type(inner) is dict else "array"
        ):
            value = inner
    if isinstance(value, dict):
        objects = allowing("object")
        return {k: _decode_strings(v, _of_field(k, objects), root) for k, v in value.items()}
    if isinstance(value, list):
        arrays = allowing("array")
        return [_decode_strings(v, _of_item(n, arrays), root) for n, v in enumerate(value)]
    return value


def _of_field(name: str, objects: list[dict[str, Any]]) -> list[Any]:
    declared = [each["properties"][name] for each in objects if name in each.get("properties", ())]
    return declared or [each.get("additionalProperties", True) for each in objects]


def _of_item(position: int, arrays: list[dict[str, Any]]) -> list[Any]:
    def schema(array: dict[str, Any]) -> Any:
        first = array.get("prefixItems", ())
        return first[position] if position < len(first) else array.get("items", True)

    return [schema(array) for array in arrays]


def _choices(schema: Any, root: dict[str, Any], seen: set[str]) -> Iterator[dict[str, Any]]:
    """The alternatives that a schema offers. One with no "type" allows anything."""
    if not isinstance(schema, dict):
        yield from [{}] if schema else []
    elif "type" in schema:
        yield schema
    elif isinstance(reference := schema.get("$ref"), str):
        if reference not in seen:
            seen.add(reference)
            yield from _choices(resolve(reference, root), root, seen)
    elif parts := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        for part in parts:
            yield from _choices(part, root, seen)
    else:
        yield {}


# Text.


def _without_reasoning(text: str) -> str:
    """Some chat templates open the <think> tag themselves, so the reply only closes it."""
    if "</think" not in text or read(text) is not NOT_JSON:
        return text
    start, opened, stripped = 0, False, text.lstrip()
    for tag in _THINK_TAG.finditer(stripped):
        leading, end = tag.start() == start, tag.start(2)
        around = stripped[tag.start() - 1 : tag.start()], stripped[end : end + 1]
        mentioned = around[0] in "`\"' " and around[1] in "`\"' .,"
        if not tag[1] and not (opened or leading):
            break  # A tag that opens in the middle of the answer is part of the answer.
        if not tag[1]:
            opened = True
        elif opened or leading or not mentioned:
            start, opened = tag.end(), False
    return stripped[start:] if start else text


def _unfenced(text: str) -> str:
    """The JSON in the text's code fence, if exactly one fence holds any."""
    parts = text.split("```")
    if len(parts) < 3 or read(text) is not NOT_JSON:
        return text
    for blocks in (["```".join(parts[1:-1])], parts[1:-1:2]):  # A JSON string may hold a fence.
        contents = {_LANGUAGE.sub("", block).strip() for block in blocks}
        found = [content for content in contents if read(content) is not NOT_JSON]
        if len(found) == 1:
            return found[0]
    return text


def _is_call(text: str, request: Request) -> bool:
    """Whether the text is a call. An answer that mentions a tool or quotes a call is not one."""
    text, tools = text.strip(), request.tools
    if text.startswith(("{", "[", '"')) and (value := read(text)) is not NOT_JSON:
        return _is_json_call(value, request)
    if "<" in text or "[TOOL" in text or "to=" in text:
        for markup in _CALL_MARKUP.finditer(text):
            following = text[markup.end() : markup.end() + 200]
            named = any(tool.name in following for tool in tools)
            if markup.start() == 0 or (named and text[markup.start() - 1] != "`"):
                return True
    if not text.endswith(("}", "]", ")", "```")):
        return text.startswith("{") and _is_json_call(read_start(text)[0], request)
    # A model that means to call a tool stops there, so the call is the last thing that it wrote.
    fenced = text.endswith("```")
    last = _LANGUAGE.sub("", text[:-3].rpartition("```")[2]).strip() if fenced else text
    for candidate in (last, last.rpartition("\n")[2]):
        syntax = _CALL_SYNTAX.fullmatch(candidate)
        if syntax and _tool_named(syntax[1], tools) and (candidate is text or text[0] == "`"):
            return True
        start = re.search(r"\[?\s?\{", candidate)
        if start and _is_json_call(read(candidate[start.start() :]), request):
            return True
    return False


def _is_json_call(value: Any, request: Request) -> bool:
    while isinstance(value, list | dict) and value:
        if isinstance(value, list):
            value = value[0]
            continue
        if request.output_schema is not None:
            fields = json.dumps(request.output_schema)
            if all(json.dumps(key) in fields for key in value):
                return False  # The typed answer has this shape itself.
        names = [value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)]
        if value.keys() & _ARGUMENT_KEYS and any(_tool_named(n, request.tools) for n in names):
            return True
        inner = ("tool_calls", "calls", "tool_call", "function", "function_call")
        value = next((value[key] for key in inner if key in value), None)
    return False
