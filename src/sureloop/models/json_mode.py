"""Tool calling for models that have none.

The tools are described in the prompt, and each reply is held to a JSON Schema of "some of these
calls, or the answer". The prompt depends only on the instructions and the tools, and only the
end of the history is reworded, so a server can reuse its work on all that comes before.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sureloop.messages import Message, Reply, Results, ToolCall, ToolSpec, UserMessage
from sureloop.models import exact_json
from sureloop.models.base import Request
from sureloop.models.nudges import MAX_REPEATED_CHARS, Nudge, nudge, results_text
from sureloop.models.wire import arguments_text, past_arguments
from sureloop.text import dumps

# Small models do far better with the shapes and words of the common function-calling data sets.
INTRO = """\
You are an expert in composing functions. You are given a request and a set of possible \
functions. Make one function call for each thing that the request asks for, and no others."""
EXAMPLES = """\
Examples, with other functions:
Move B-31 and B-7 to art
{"calls": [{"name": "move_book", "arguments": {"code": "B-31", "shelf": "art"}}, \
{"name": "move_book", "arguments": {"code": "B-7", "shelf": "art"}}]}
Which shelf is Winter Songs on?
{"calls": [{"name": "find_books", "arguments": {"shelf": null, "title": "Winter Songs"}}]}
Is my book late?
{"answer": "Which book do you mean? Please give its code."}
List all poetry books
{"calls": [{"name": "find_books", "arguments": {"shelf": "poetry", "title": null}}]}"""
# A small model acts before it has checked a condition. Asked whether there is one, it guesses, but
# it can point to one in a request that it has just copied.
EXAMPLES_WITH_CONDITIONS = """\
Examples, with other functions:
Move B-31 and B-7 to art
{"request": "Move B-31 and B-7 to art", "condition": "none", "calls": [\
{"name": "move_book", "arguments": {"code": "B-31", "shelf": "art"}}, \
{"name": "move_book", "arguments": {"code": "B-7", "shelf": "art"}}]}
Recall B-4 if it is late
{"request": "Recall B-4 if it is late", "condition": "if it is late", "calls": [\
{"name": "get_book", "arguments": {"code": "B-4"}}]}
Which shelf is Winter Songs on?
{"request": "Which shelf is Winter Songs on?", "condition": "none", "calls": [\
{"name": "find_books", "arguments": {"shelf": null, "title": "Winter Songs"}}]}
Unless B-9 is lent, move it to art
{"request": "Unless B-9 is lent, move it to art", "condition": "Unless B-9 is lent", "calls": [\
{"name": "get_book", "arguments": {"code": "B-9"}}]}
Good morning
{"request": "Good morning", "condition": "none", "answer": "Good morning. How can I help?"}
List all poetry books
{"request": "List all poetry books", "condition": "none", "calls": [\
{"name": "find_books", "arguments": {"shelf": "poetry", "title": null}}]}
Recall B-2 and tell its reader
{"request": "Recall B-2 and tell its reader", "condition": "none", "calls": [\
{"name": "recall_book", "arguments": {"code": "B-2"}}, \
{"name": "tell_reader", "arguments": {"code": "B-2", "text": "Please return your book."}}]}"""
CALL_FORMAT = (
    "Give null for each optional argument that the request does not give.\n"
    'To make calls, reply: {"calls": [{"name": "func_name1", "arguments": {"argument1": "value1"}},'
    " ... (more calls as required)]}"
)
ANSWER_FORMAT = 'To answer, reply: {"answer": "what you found or did"}'
TYPED_FORMAT = 'To answer, reply: {"answer": {...}}'

# A grammar would cut a text off at its limit, and a large limit crashes llama.cpp. It would turn
# a malformed id into a made-up one that fits. The gates check these anyway, and say what is wrong.
_LEFT_TO_THE_GATES = ("minLength", "maxLength", "minItems", "maxItems", "pattern")
_MAX_CALLS = 16  # In one reply. A small model can repeat one for ever.
_NULL = {"type": "null"}

_WORD = re.compile(r'[^\s"\\\x00-\x1f]+')
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_ANSWER_START = re.compile(
    r'\s*\{(?:\s*"(?:request|condition)"\s*:\s*"[^"]*"\s*,)*\s*"answer"\s*:\s*"'
)
# Whole characters of a JSON string. Half of a surrogate pair waits for the other.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?!d[89ab])[0-9a-f]{4}|(?:\\u[0-9a-f]{4}){2})*+', re.IGNORECASE
)


def applies(request: Request) -> bool:
    """With no tool and no typed answer, plain text will do."""
    return bool(request.tools) or request.output_schema is not None


def _instructions(request: Request) -> str:
    parts = [request.instructions, _format(request)]
    if request.tools:
        tools = b", ".join(tool.encoded("json_mode", _describe) for tool in request.tools).decode()
        listed = f"You have access to the following tools:\n<tools>[{tools}]</tools>"
        examples = EXAMPLES_WITH_CONDITIONS if _reads_and_writes(request) else EXAMPLES
        parts = [INTRO, request.instructions, listed, examples, _format(request)]
    return "\n\n".join(filter(None, parts))


def _reads_and_writes(request: Request) -> bool:
    return {tool.read_only for tool in request.tools} == {True, False}


def _format(request: Request) -> str:
    answer = ANSWER_FORMAT if request.output_schema is None else TYPED_FORMAT
    return f"{CALL_FORMAT}\n{answer}" if request.tools else answer


def _describe(tool: ToolSpec) -> bytes:
    required = tool.parameters.get("required", ())
    parameters = {name: _brief(part, name in required) for name, part in _ordered(tool).items()}
    # Anything unusual, such as definitions to refer to, is shown as it is.
    usual = ("type", "properties", "required", "additionalProperties", "title", "description")
    rest = {key: value for key, value in tool.parameters.items() if key not in usual}
    about = {"name": tool.name, "description": " ".join(tool.description.split())}
    return json.dumps(about | {"parameters": parameters} | rest, ensure_ascii=False).encode()


def _ordered(tool: ToolSpec) -> dict[str, Any]:
    """Optional free text goes last: a model fills the first field with whatever it has."""
    required = tool.parameters.get("required", ())

    def rank(item: tuple[str, Any]) -> int:
        return 0 if item[0] in required else 1 + (_brief(item[1], True).get("type") == "string")

    return dict(sorted(tool.parameters.get("properties", {}).items(), key=rank))


def _brief(part: Any, required: bool) -> dict[str, Any]:
    brief = dict(part) if isinstance(part, dict) else {}
    choices = [choice for choice in brief.get("anyOf", ()) if choice != _NULL]
    if len(choices) == 1 and isinstance(choices[0], dict) and not required:
        del brief["anyOf"]
        brief = choices[0] | brief
    for needless in ("title", "type") if "enum" in brief else ("title",):
        brief.pop(needless, None)
    if not required and brief.get("default", "") == "":
        brief["default"] = None
    return brief


def prepare(request: Request) -> tuple[str, Sequence[Message], dict[str, Any]]:
    """The system prompt, the history, and the JSON Schema of a reply."""
    hint, messages = nudge(request), request.messages
    if hint.replaces:
        messages = [*messages[: -hint.replaces], UserMessage(hint.text)]
    return _instructions(request), messages, _schema(request, hint)


def _schema(request: Request, hint: Nudge) -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    offered = [tool for tool in request.tools if hint.tools is None or tool.name in hint.tools]
    forms = {
        tool.name: _closed(
            name={"const": tool.name}, arguments=_embed(_lax(tool), f"t{n}", definitions)
        )
        for n, tool in enumerate(offered)
    }

    def calls_of(tools: list[ToolSpec], most: int) -> dict[str, Any]:
        items = {"anyOf": [forms[tool.name] for tool in tools]}
        return {"type": "array", "items": items, "minItems": 1, "maxItems": most}

    most = hint.most_calls or _MAX_CALLS
    choices = [_closed(calls=calls_of(offered, most))] if offered else []
    opening: dict[str, Any] = {}
    if not request.calls and _reads_and_writes(request) and (words := _words(request)):
        # The answer opens in the same way, or the model would choose it only to avoid the copy.
        opening = {"request": {"const": " ".join(words)}, "condition": {"const": "none"}}
        choices = [_closed(**opening, calls=calls_of(offered, most))]
        if starts := _possible_conditions(words, request):
            # With room for more, the model puts a needless read where the write would have gone.
            read = calls_of([tool for tool in offered if tool.read_only], 1)
            choices.append(_closed(**opening | {"condition": {"enum": starts}}, calls=read))
    answer = {"type": "string"} if request.output_schema is None else request.output_schema
    fields = opening | {"answer": _embed(answer, "answer", definitions)}
    if numbers := _citable(request):
        items, most = {"enum": numbers}, min(len(numbers), _MAX_CALLS)
        fields["sources"] = {"type": "array", "items": items, "minItems": 1, "maxItems": most}
    return {"anyOf": [*choices, _closed(**fields)]} | (
        {"$defs": definitions} if definitions else {}
    )


def _words(request: Request) -> list[str]:
    """The words of a request that is short enough to copy. None needs an escape in JSON."""
    return _WORD.findall(request.text) if len(request.text) <= MAX_REPEATED_CHARS else []


def _possible_conditions(words: list[str], request: Request) -> list[str]:
    """Each run of three or four words, unless it starts with a word that names a write.

    Offered such a word, the model takes the action itself for the condition.
    """
    actions = set()
    for tool in request.tools:
        if not tool.read_only:
            options = [_brief(part, False).get("enum", ()) for part in _ordered(tool).values()]
            actions.update(re.findall(r"[^\W_]+", f"{tool.name} {options}".casefold()))
    runs = (words[n : n + 4] for n in range(max(1, len(words) - 2)))
    return list(dict.fromkeys(" ".join(run) for run in runs if run[0].casefold() not in actions))


def _citable(request: Request) -> list[int]:
    """The numbers of the results that a text answer may cite, if results have labels.

    A small model leaves labels out of its text, so the schema makes it choose among them.
    """
    calls = request.calls
    last = next((m for m in reversed(request.messages) if isinstance(m, Results)), None)
    if request.output_schema is not None or not calls or last is None:
        return []
    if not last.results[-1].text.startswith(f"[{len(calls)} {calls[-1].outcome}] "):
        return []
    unusable = (None, "invalid", "unknown_tool")
    return [n for n, call in enumerate(calls, 1) if call.outcome not in unusable]


def _labels(said: dict[str, Any], request: Request) -> str:
    """The answer's sources, as the labels that follow its text."""
    sources, text = said.get("sources"), arguments_text(said.get("answer"))
    numbers = [n for n in _citable(request) if n in sources] if isinstance(sources, list) else []
    labels = (f"[{n} {request.calls[n - 1].outcome}]" for n in numbers)
    return "".join(f" {label}" for label in labels if label not in text)


def _lax(tool: ToolSpec) -> dict[str, Any]:
    """A model that has written an optional field's name needs a way not to make up its value."""
    unset = _null_is_unset(tool)
    fields = {k: {"anyOf": [v, _NULL]} if k in unset else v for k, v in _ordered(tool).items()}
    return tool.parameters | {"properties": fields} if fields else tool.parameters


def _null_is_unset(tool: ToolSpec) -> set[str]:
    """The optional parameters for which null cannot be a value."""
    return {
        name
        for name, part in tool.parameters.get("properties", {}).items()
        if name not in tool.parameters.get("required", ())
        and isinstance(part, dict)
        and (part.keys() & {"type", "$ref"})
        and "null" not in part.get("type", ())
    }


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
        moved = {
            name: move(value)
            for name, value in node.items()
            if not (name in _LEFT_TO_THE_GATES and isinstance(value, int | str))
        }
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
        return UserMessage(results_text(message))
    if isinstance(message, UserMessage):
        return message
    if message.calls:
        calls = ", ".join(
            f'{{"name": {dumps(call.tool).decode()}, "arguments": {past_arguments(call)}}}'
            for call in message.calls
        )
        return Reply(f'{{"calls": [{calls}]}}')
    if message.problem:
        return Reply(message.text)
    answer = message.text if _parse(message.text) else dumps(message.text).decode()
    return Reply(f'{{"answer": {answer}}}')


def _parse(text: str) -> dict[str, Any]:
    value = exact_json.read_leniently(text)
    return value if isinstance(value, dict) else {}


def read(reply: Reply, request: Request) -> Reply:
    """Turn the JSON that the model wrote into calls or the answer."""
    if reply.problem or reply.refusal or reply.calls:
        return reply
    reply = replace(reply, native=None)
    said = _parse(_FENCE.sub("", reply.text.strip()))
    said = {key: value for key, value in said.items() if key not in ("request", "condition")}
    calls = said["calls"] if said.keys() == {"calls"} else [said]
    with suppress(RecursionError):  # JSON can be nested too deep to be written out again.
        if isinstance(calls, list) and calls and all(map(_is_call, calls)):
            return replace(reply, text="", calls=tuple(_call(call, request) for call in calls))
        if said.keys() - {"sources"} == {"answer"}:
            if request.output_schema is None:
                return replace(reply, text=arguments_text(said["answer"]) + _labels(said, request))
            return replace(reply, text=exact_json.write(said["answer"], space=" "))
    return replace(reply, problem=f"That reply was not in the required form.\n{_format(request)}")


def _is_call(said: Any) -> bool:
    named = isinstance(said, dict) and isinstance(said.get("name"), str)
    return named and said.keys() <= {"name", "arguments"}


def _call(said: dict[str, Any], request: Request) -> ToolCall:
    arguments = said.get("arguments")
    tool = next((tool for tool in request.tools if tool.name == said["name"]), None)
    if tool and isinstance(arguments, dict):
        unset = _null_is_unset(tool)
        arguments = {k: v for k, v in arguments.items() if v is not None or k not in unset}
    return ToolCall(said["name"], arguments_text(arguments) or "{}")


def listen(write: Callable[[str], None], request: Request) -> Callable[[str], None] | None:
    """Pass on the text of an answer as its JSON arrives. A typed answer is passed on whole."""
    held, started, ended = "", False, False
    deltas: list[str] = []

    def take(delta: str) -> None:
        nonlocal held, started, ended
        if ended:
            return
        held += delta
        if not started:
            if not (start := _ANSWER_START.match(held)):
                ended = len(held) > 100 + 2 * MAX_REPEATED_CHARS  # This is a call.
                return
            held, started = held[start.end() :], True
        whole = _CHARACTERS.match(held)
        if whole and whole[0]:
            write(_parse(f'{{"text": "{whole[0]}"}}').get("text", ""))
            held = held[whole.end() :]
        ended = held.startswith('"') or len(held) > len(r"\ud83d\ude00")

    def take_with_labels(delta: str) -> None:
        take(delta)
        deltas.append(delta)
        if started and ended and "}" in delta and (said := _parse("".join(deltas))):
            write(_labels(said, request))

    if _citable(request):
        return take_with_labels
    return take if request.output_schema is None else None
