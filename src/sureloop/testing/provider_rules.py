"""Why a real provider would refuse a request: its history, its tools or its answer's schema.

The rules come from providers' documentation and from public reports of their errors. They share
no code with the part of Sureloop that writes requests, so that they can catch its mistakes.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

TOKENS_PER_FILE = 1000
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_GEMINI_KEYWORDS = {
    *("type", "format", "title", "description", "nullable", "enum", "default", "example", "anyOf"),
    *("items", "minItems", "maxItems", "properties", "required", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "pattern", "minimum", "maximum", "propertyOrdering"),
}
_BASE64 = re.compile(r'(?:;base64,|"data": "|"images": \[")[A-Za-z0-9+/=]*')


def tokens_in(body: Json) -> int:
    """A request's size as the stand-in counts it: a token for four characters of its JSON."""
    prompt = [body.get(name) for name in ("system", "instructions", "tools", "messages", "input")]
    text, files = _BASE64.subn("", json.dumps([*filter(None, prompt)], ensure_ascii=False))
    return len(text) // 4 + files * TOKENS_PER_FILE


def refusal(body: Json, protocol: str, provider: str | None) -> str | None:
    """The first rule that the request breaks. With no provider, the protocol's owner decides."""
    rules = provider or {"anthropic": "anthropic", "ollama": "ollama"}.get(protocol, "openai")
    if protocol == "anthropic" and rules != "ollama":
        rules = "anthropic"
    elif rules == "vertex":
        rules = "gemini"
    for number, tool in enumerate(body.get("tools") or ()):
        if "name" in (tool := tool.get("function", tool)):
            for problem in _tool_problems(tool, rules):
                return f"Invalid schema for tools.{number}, {tool['name']!r}: {problem}."
    for problem in _format_problems(body, rules):
        return f"Invalid schema for response_format: {problem}."
    return _history_problem(body)


def _nodes(schema: Any) -> Iterator[Json]:
    if isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "$defs", "definitions", "patternProperties"):
            yield from _nodes(list((schema.get(keyword) or {}).values()))
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _nodes(schema.get(keyword))
    elif isinstance(schema, list):
        for part in schema:
            yield from _nodes(part)


def _tool_problems(tool: Json, rules: str) -> Iterator[str]:
    schema = tool.get("parameters") or tool.get("input_schema")
    if not _TOOL_NAME.fullmatch(tool["name"]):
        yield f"the name must match {_TOOL_NAME.pattern}"
    if rules == "gemini" and not re.match("[a-zA-Z_]", tool["name"]):
        yield "the name must start with a letter or an underscore"
    if schema is None:
        return
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}:
        yield "the top level must be an object, with no anyOf, oneOf, allOf, enum or not"
    if rules != "anthropic" and "properties" not in schema:
        yield "object schema missing properties"
    allowed = {"anthropic": r"[a-zA-Z0-9_.-]{1,64}", "gemini": r"[a-zA-Z_][a-zA-Z0-9_]{0,63}"}
    for name in schema.get("properties", ()):
        if rules in allowed and not re.fullmatch(allowed[rules], name):
            yield f"property keys should match {allowed[rules]}"
    if tool.get("strict"):
        yield from _strict_problems(schema, rules)
    for node in _nodes(schema):
        yield from _node_problems(node, rules)


def _node_problems(node: Json, rules: str) -> Iterator[str]:
    if not isinstance(node.get("required", []), list) or isinstance(node.get("items"), list):
        yield "it must match JSON Schema draft 2020-12"
    if rules != "anthropic" and node.get("type") == "array" and "items" not in node:
        yield "array schema missing items"
    if re.search(r"\\[pP]\{|\(\?<[a-zA-Z]", str(node.get("pattern"))):
        yield f"{node['pattern']!r} is not a 'regex'"
    if rules == "ollama" and (lost := node.keys() & {"$ref", "oneOf", "allOf", "const"}):
        yield f"Ollama would drop {min(lost)} without saying so"
    if rules == "gemini":
        if unknown := node.keys() - _GEMINI_KEYWORDS:
            yield f"unknown name {min(unknown)!r}"
        if not isinstance(node.get("type", ""), str):
            yield "type is not a repeated field"
        if not all(isinstance(choice, str) for choice in node.get("enum", ())):
            yield "enum is only allowed for strings"
        if set(node.get("required", ())) - set(node.get("properties", ())):
            yield "a required property is not defined"


def _format_problems(body: Json, rules: str) -> Iterator[str]:
    holder = body.get("text") or body.get("output_config") or {}
    wanted = (body.get("response_format") or {}).get("json_schema") or holder.get("format") or {}
    if not (schema := wanted.get("schema")):
        return
    if rules == "deepseek":
        yield "this type is unavailable now"
    if rules in ("groq", "gemini") and body.get("tools"):
        yield "it cannot be combined with tools"
    if rules == "anthropic" or wanted.get("strict"):
        yield from _strict_problems(schema, rules)


def _strict_problems(schema: Json, rules: str) -> Iterator[str]:
    refused = {"oneOf", "minLength", "maxLength", "uniqueItems", "patternProperties"}
    if rules == "anthropic":
        refused |= {"minimum", "maximum", "multipleOf", "maxItems"}
        if any(_is_recursive(schema, part) for part in ("#", *schema.get("$defs", ()))):
            yield "recursion is not supported"
    elif rules in ("openai", "azure") and schema.get("type") != "object":
        yield "the top level must be an object"
    for node in _nodes(schema):
        if found := node.keys() & refused:
            yield f"{min(found)!r} is not permitted"
        if not node.keys() & {"type", "anyOf", "enum", "const", "$ref"}:
            yield "each schema must have a type"
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            yield "'additionalProperties' must be false"
        optional = set(node.get("properties", ())) - set(node.get("required", ()))
        if rules != "anthropic" and optional:
            yield "'required' must include every key in properties"


def _is_recursive(schema: Json, name: str) -> bool:
    reached: set[str] = set()
    parts = {"#": schema, **schema.get("$defs", {})}
    waiting = [name]
    while waiting:
        targets = {
            n["$ref"].split("/")[-1] for n in _nodes(parts.get(waiting.pop())) if "$ref" in n
        }
        waiting += targets - reached
        reached |= targets
    return name in reached


def _history_problem(body: dict[str, Any]) -> str | None:
    """Each call needs an id of its own, and its result before the next message."""
    used: set[str] = set()
    unanswered: set[str] = set()
    for message in body.get("messages") or body.get("input") or ():
        if not isinstance(message, dict):
            continue
        blocks = message["content"] if isinstance(message.get("content"), list) else []
        parts = [message, *blocks, *(message.get("tool_calls") or ())]
        results = [
            part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id")
            for part in parts
            if part.get("role") == "tool"
            or part.get("type") in ("tool_result", "function_call_output")
        ]
        for result in results:
            if result not in unanswered:
                return f"The result for {result!r} follows no open call."
            unanswered.remove(result)
        if unanswered and "messages" in body and message.get("role") != "tool":
            break
        if unanswered and message.get("role") == "user":
            break
        for part in parts:
            if "function" in part or part.get("type") in ("function_call", "tool_use"):
                call_id = part.get("call_id") or part.get("id")
                if not call_id or call_id in used:
                    return f"The call id {call_id!r} is empty or repeated."
                used.add(call_id)
                unanswered.add(call_id)
    return f"The call {min(unanswered)!r} has no result." if unanswered else None
