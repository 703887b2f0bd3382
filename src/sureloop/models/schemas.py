"""Rewrites tools and answer schemas into the part of JSON Schema that a provider accepts.

A rule that a provider cannot take moves into the description, where the model still reads it.
Arguments and answers are always validated against the original schema, never against these.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from sureloop.limits import MAX_NESTING
from sureloop.messages import ToolCall, ToolSpec
from sureloop.models import exact_json
from sureloop.models.wire import past_arguments
from sureloop.text import dumps

Schema = dict[str, Any]

_MAX_INLINED_PARTS = 2000  # Definitions that refer to one another can expand exponentially.
_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_BOUNDS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
_EXACT_BOUNDS = ("exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SHAPE = frozenset({"type", "description", "properties", "required", "items", "enum", "anyOf"})
# These mean nothing to a model, or nothing once references are inlined.
_DROPPED = re.compile(r"\$.*|x-.*|definitions|discriminator|title|additionalProperties")
# Regular expression engines differ on Unicode classes, lookaround, flags and named groups.
_UNPORTABLE_PATTERN = re.compile(r"\\[^dDwWsSbBnrt\W]|\(\?[^:]|\[:|[*+?}]\+")
_PORTABLE_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_RENAMED = re.compile(r'_[0-9a-f]{6}(?:"|\Z)')


@dataclass(frozen=True)
class Dialect:
    """What one family of providers accepts in a tool."""

    name: str
    keywords: frozenset[str]
    tool_name: re.Pattern[str] = _PORTABLE_NAME
    parameter_name: re.Pattern[str] | None = None  # None if any name will do.
    description_chars: int | None = None
    openapi: bool = False  # One type in each schema, a flag in place of null, and enums of text.


PORTABLE = Dialect(
    "portable",
    _SHAPE
    | {*_BOUNDS, *_EXACT_BOUNDS, "additionalProperties", "const", "default", "format", "pattern"}
    | {"title", "prefixItems", "uniqueItems"},
)
OPENAI = Dialect("openai", PORTABLE.keywords | {"$ref"})
ANTHROPIC = Dialect(
    "anthropic", OPENAI.keywords, parameter_name=re.compile(r"[a-zA-Z0-9_.-]{1,64}")
)
GEMINI = Dialect(
    "gemini",
    _SHAPE | {*_BOUNDS, "default", "nullable", "pattern"},
    tool_name=re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}"),
    parameter_name=re.compile(r"[a-zA-Z_][a-zA-Z0-9_]{0,63}"),
    openapi=True,
)
OLLAMA = Dialect("ollama", _SHAPE)
# The last resort, for a server that has refused a schema in its usual dialect.
MINIMAL = replace(GEMINI, name="minimal", keywords=_SHAPE, description_chars=1024)


def dialect_of(provider: str, protocol: str, model: str) -> Dialect:
    """A gateway passes schemas on, so the model's name counts as well as the provider's."""
    if provider == "ollama":
        return OLLAMA
    if provider == "gemini" or "gemini" in model:
        return GEMINI
    if protocol == "anthropic" or "claude" in model:
        return ANTHROPIC
    return OPENAI if provider in ("openai", "azure") else PORTABLE


def for_tool(tool: ToolSpec, dialect: Dialect) -> ToolSpec:
    """The tool as it is sent."""
    schema = _Rewriter(tool.parameters, dialect).parameters()
    if allowed := dialect.parameter_name:
        schema["properties"] = {_name(k, allowed): v for k, v in schema["properties"].items()}
        if "required" in schema:
            schema["required"] = [_name(name, allowed) for name in schema["required"]]
    description = tool.description[: dialect.description_chars]
    return ToolSpec(_name(tool.name, dialect.tool_name), description, schema)


def for_answer(schema: Schema, dialect: Dialect) -> tuple[Schema, bool]:
    """The schema that constrains an answer, and whether it qualifies for strict mode.

    Limits go into descriptions, because a server that enforces one cuts the value off there.
    """
    keywords = _SHAPE | {"additionalProperties"} | ({"$ref"} if dialect is OPENAI else set())
    answers, like_openai = Dialect("answer", keywords), dialect is not ANTHROPIC
    strict = _Rewriter(schema, answers, strict=True, all_required=like_openai)
    closed = strict.whole()
    if strict.qualifies and (closed.get("type") == "object" or not like_openai):
        return closed, True
    return _Rewriter(schema, answers).whole(), False


# Names.


def _name(name: str, allowed: re.Pattern[str]) -> str:
    """The checksum keeps two names apart that differ only in what was replaced."""
    if allowed.fullmatch(name):
        return name
    plain = re.sub(r"\W|\A(?=\d)", "_", name[:56], flags=re.ASCII)
    return f"{plain}_{zlib.crc32(name.encode(errors='replace')) % 2**24:06x}"


def as_sent(call: ToolCall, dialect: Dialect) -> ToolCall:
    """A past call under the names that the provider knows. It refuses history with others."""
    name, arguments = _name(call.tool, dialect.tool_name), past_arguments(call)
    if allowed := dialect.parameter_name:
        arguments = _rename_fields(arguments, lambda name: _name(name, allowed))
    return call if (name, arguments) == (call.tool, call.arguments) else ToolCall(name, arguments)


def as_declared(call: ToolCall, tools: Sequence[ToolSpec], dialect: Dialect) -> ToolCall:
    """A new call under the names that its tool declares."""
    if not (_RENAMED.search(call.tool) or _RENAMED.search(call.arguments)):
        return call
    tool = next((t for t in tools if _name(t.name, dialect.tool_name) == call.tool), None)
    if tool is None:
        return call
    arguments = call.arguments
    if allowed := dialect.parameter_name:
        declared = _Rewriter(tool.parameters, dialect).parameters()["properties"]
        originals = {_name(name, allowed): name for name in declared}
        arguments = _rename_fields(arguments, lambda name: originals.get(name, name))
    return replace(call, tool=tool.name, arguments=arguments)


def _rename_fields(arguments: str, rename: Callable[[str], str]) -> str:
    fields = exact_json.read(arguments)
    if not isinstance(fields, dict):
        return arguments
    renamed = {rename(name): value for name, value in fields.items()}
    if len(renamed) < len(fields) or renamed.keys() == fields.keys():
        return arguments
    try:
        return exact_json.write(renamed)
    except RecursionError:
        return arguments


# Keywords.


def resolve(reference: str, root: Schema) -> Any:
    """The part of `root` that a `$ref` names, or True, which allows anything, if there is none."""
    start, *steps = unquote(reference).split("/")
    node: Any = root
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return True
    return node if start == "#" else True


class _Rewriter:
    """Rewrites one schema, so that it uses only a dialect's keywords."""

    def __init__(
        self,
        root: Schema,
        dialect: Dialect,
        *,
        strict: bool = False,
        all_required: bool = False,
    ) -> None:
        self._root, self._keywords, self._openapi = root, dialect.keywords, dialect.openapi
        self._strict, self._all_required = strict, all_required
        self._parts = 0
        self._references: list[str] = []  # Those that are kept, by their number in `$defs`.
        self.qualifies = True  # Whether making it strict still lets the model give any answer.

    def whole(self) -> Schema:
        return self._with_definitions(self._rewrite(self._root, ("#",), 0))

    def parameters(self) -> Schema:
        """Every provider wants a plain object here, so alternatives are merged into one."""
        schema = self._rewrite(self._root, ("#",), 0)
        if choices := schema.pop("anyOf", None):
            schema = _merged([schema, _any_of_as_one(choices)])
            needs = [choice["required"] for choice in choices if choice.get("required")]
            if len(needs) == len(choices):
                _note(schema, f"Give the fields of one of these sets: {dumps(needs).decode()}")
        for keyword in ("enum", "const", "nullable"):
            schema.pop(keyword, None)
        schema |= {"type": "object", "properties": schema.get("properties", {})}
        return self._with_definitions(schema)

    def _with_definitions(self, schema: Schema) -> Schema:
        for number, reference in enumerate(self._references):  # The list grows meanwhile.
            definition = self._rewrite(resolve(reference, self._root), (reference,), 0)
            schema.setdefault("$defs", {})[f"d{number}"] = definition
        return schema

    def _rewrite(self, node: Any, inside: tuple[str, ...], depth: int) -> Schema:
        """`inside` holds the references that are being inlined, which shows recursion."""
        self._parts += 1
        node = _modern(node) if depth < MAX_NESTING else {}
        while isinstance(reference := node.pop("$ref", None), str):
            target = resolve(reference, self._root)
            if reference in inside or self._parts > _MAX_INLINED_PARTS:
                return self._refer_to(reference, _modern(target)) if depth else {}
            node, inside = _modern(target) | node, (*inside, reference)

        def rewrite(part: Any) -> Schema:
            return self._rewrite(part, inside, depth + 1)

        schema: Schema = {}
        parts = [rewrite(part) for part in node.pop("allOf", ())]
        self._translate(node)
        notes = {}
        for keyword, value in node.items():
            if not self._accepts(keyword, value):
                open_ended = keyword == "additionalProperties" and isinstance(value, dict)
                if open_ended or not (_DROPPED.fullmatch(keyword) or value is None):
                    notes[keyword] = rewrite(value) if open_ended else value
            elif keyword == "properties":
                schema[keyword] = {name: rewrite(part) for name, part in value.items()}
            elif keyword in ("anyOf", "prefixItems"):
                schema[keyword] = [rewrite(part) for part in value]
            elif keyword == "items" or (keyword == "additionalProperties" and type(value) is dict):
                schema[keyword] = rewrite(value)
            else:
                schema[keyword] = value
        schema = _merged([*parts, schema]) if parts else schema
        if notes:
            _note(schema, dumps(notes).decode())
        for name in schema.get("required", ()):
            schema.setdefault("properties", {}).setdefault(name, {})
        if self._strict:
            self._close(schema, node)
        return schema

    def _refer_to(self, reference: str, target: Schema) -> Schema:
        if "$ref" in self._keywords:
            if reference not in self._references:
                self._references.append(reference)
            return {"$ref": f"#/$defs/d{self._references.index(reference)}"}
        self.qualifies = False
        fields = ", ".join(target.get("properties", ()))
        about = f"Nested again, with the fields {fields}." if fields else "Nested again."
        return {"description": about} | ({"type": "object"} if fields else {})

    def _translate(self, node: Schema) -> None:
        """Say with an accepted keyword what would otherwise be left to the description."""
        if "const" in node and "const" not in self._keywords:
            node["enum"] = [node.pop("const")]
        if "type" not in node and all(isinstance(v, str) for v in node.get("enum") or [None]):
            node["type"] = "string"
        if "array" in node.get("type", ()) and "items" not in node:
            positions = node.get("prefixItems")
            node["items"] = {"anyOf": positions} if positions else {}
        if not self._openapi:
            return
        if isinstance(node.get("type"), list):
            own: Schema = {k: node.pop(k) for k in ("properties", "required", "items") if k in node}
            kinds = node.pop("type")
            node.setdefault("anyOf", [{"type": k} | _fields_of(k, own) for k in kinds])
        others = [part for part in node.get("anyOf", ()) if _modern(part).get("type") != "null"]
        if others and len(others) < len(node["anyOf"]):
            node |= {"anyOf": others, "nullable": True}

    def _accepts(self, keyword: str, value: Any) -> bool:
        if keyword not in self._keywords:
            return False
        if keyword == "pattern":
            return isinstance(value, str) and not _UNPORTABLE_PATTERN.search(value)
        if keyword == "enum" and self._openapi:
            return all(isinstance(choice, str) and choice for choice in value)
        return True

    def _close(self, schema: Schema, original: Schema) -> None:
        """Strict mode wants every value typed and every object closed."""
        if not schema.keys() & {"type", "anyOf", "enum"}:
            self.qualifies = False
        if "object" not in schema.get("type", ()):
            return
        fields, more = schema.setdefault("properties", {}), schema.get("additionalProperties")
        if more or (more is None and not fields):
            self.qualifies = False
        schema["additionalProperties"] = False
        if self._all_required:
            # A field with a default can always be given. Any other would have to be made up.
            for name in fields.keys() - schema.get("required", ()):
                declared = _modern(original.get("properties", {}).get(name))
                if "default" not in declared and declared.get("type") != "array":
                    self.qualifies = False
            schema["required"] = list(fields)


def _modern(node: Any) -> Schema:
    """A copy in the current draft's spelling, without keywords whose value is malformed."""
    if not isinstance(node, dict):
        return {}
    node = dict(node)
    if "anyOf" not in node and "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(exclusive) is True and bound in node:
            node[exclusive] = node.pop(bound)
    return {keyword: value for keyword, value in node.items() if _is_well_formed(keyword, value)}


def _is_well_formed(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return all(kind in _TYPES for kind in (value if value and type(value) is list else [value]))
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if keyword in ("anyOf", "allOf", "prefixItems", "enum"):
        return isinstance(value, list) and bool(value)
    if keyword in (*_BOUNDS, *_EXACT_BOUNDS):
        return type(value) in (int, float)
    if keyword in ("description", "title", "format"):
        return isinstance(value, str)
    return keyword != "properties" or isinstance(value, dict)


def _fields_of(kind: str, keywords: Schema) -> Schema:
    own = {"object": ("properties", "required"), "array": ("items",)}.get(kind, ())
    return {keyword: keywords[keyword] for keyword in own if keyword in keywords}


def _note(schema: Schema, text: str) -> None:
    schema["description"] = f"{schema.get('description', '')} {text}".strip()


def _merged(parts: list[Schema]) -> Schema:
    """One schema with the fields of all the parts."""
    merged: Schema = {}
    for part in parts:
        fields = merged.get("properties", {})
        fields = fields | {k: fields.get(k, {}) | v for k, v in part.get("properties", {}).items()}
        required = list(dict.fromkeys([*merged.get("required", ()), *part.get("required", ())]))
        merged |= part | {k: v for k, v in (("properties", fields), ("required", required)) if v}
    return merged


def _any_of_as_one(choices: list[Schema]) -> Schema:
    """An object with every alternative's fields, which requires those that they all require."""
    choices = [_any_of_as_one(c["anyOf"]) if "anyOf" in c else c for c in choices]
    forms: dict[str, list[Schema]] = {}
    for choice in choices:
        for name, part in choice.get("properties", {}).items():
            if part not in forms.setdefault(name, []):
                forms[name].append(part)
    return {
        "properties": {k: v[0] if len(v) == 1 else {"anyOf": v} for k, v in forms.items()},
        "required": [k for k in forms if all(k in c.get("required", ()) for c in choices)],
    }
