"""Validation against a JSON Schema that came as data, such as an MCP server's."""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import regress
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry

from sureloop.errors import UsageError
from sureloop.tools.schema import Schema, invalid
from sureloop.values import copy_json

_IN_PLACE = ("allOf", "anyOf", "oneOf", "then", "else")  # These describe their own value.
_INNER = ("items", "prefixItems", "additionalProperties")  # These describe values inside it.
_UNEVALUATED = "unevaluatedProperties"


class RawSchema(Schema):
    """Refuses unknown fields wherever the schema lists fields and does not allow more."""

    def __init__(self, schema: dict[str, Any], owner: str) -> None:
        self.json_schema = {"type": "object", **schema}
        self._root, self._owner = copy.deepcopy(self.json_schema), owner
        dialect: Any = validators.validator_for(self._root, default=Draft202012Validator)
        formats = FormatChecker(())
        formats.checkers = dict(dialect.FORMAT_CHECKER.checkers)
        formats.checks("regex", re.error)(
            lambda text: not isinstance(text, str) or bool(_finder(text))
        )
        try:
            dialect.check_schema(self._root, format_checker=formats)
        except SchemaError as error:
            raise UsageError(f"{owner}: its JSON Schema is not valid: {error.message}") from None
        self._root.pop("$schema", None)  # Otherwise a $ref to the root loses our keywords.
        self._close(self._root, set())
        keywords = {
            _UNEVALUATED: Draft202012Validator.VALIDATORS[_UNEVALUATED],
            "pattern": _pattern,
            "patternProperties": _pattern_properties,
            "additionalProperties": _additional_properties,
        }
        extended = validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
        # An empty registry, so that no reference is ever fetched.
        self._validator = extended(self._root, registry=Registry(), format_checker=formats)

    def _validate(self, data: Any) -> tuple[Any, Any]:
        if errors := list(self._validator.iter_errors(data)):
            raise invalid((error.absolute_path, error.message) for error in errors)
        record = copy_json(data)
        self._fill_defaults(record, self._root)
        # A default that its own schema refuses is better left to the service.
        record = record if record == data or self._validator.is_valid(record) else data
        return copy_json(record), copy_json(record)

    def _parts(self, node: Any, keys: tuple[str, ...] = _IN_PLACE) -> list[dict[str, Any]]:
        """A schema and all the others that apply to the same value."""
        parts = [node] if isinstance(node, dict) else []
        for part in parts:
            more = _under(part, keys)
            if "$ref" in part:
                more += _under({"": self._follow(part["$ref"])}, ("",))
            parts += [other for other in more if not any(other is seen for seen in parts)]
        return parts

    def _follow(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        try:
            node = {"#": self._root}[start]
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, ValueError, TypeError):
            raise UsageError(
                f"{self._owner}: its schema refers to {reference!r}, which is not inside it. "
                "Move that definition into $defs."
            ) from None
        return node

    def _close(self, node: dict[str, Any], seen: set[int]) -> None:
        if id(node) in seen:
            return
        seen.add(id(node))
        parts = self._parts(node)
        for part in parts:
            for inner in [*_under(part, _INNER), *part.get("properties", {}).values()]:
                if isinstance(inner, dict):
                    self._close(inner, seen)
        if len(parts) == 1 and "properties" in node and _UNEVALUATED not in node:
            node.setdefault("additionalProperties", False)
        elif any("properties" in part for part in parts):
            node.setdefault(_UNEVALUATED, False)

    def _fill_defaults(self, value: Any, node: Any) -> None:
        for part in self._parts(node, ("allOf",)):
            if isinstance(value, list):
                for item in value:
                    self._fill_defaults(item, part.get("items"))
            elif isinstance(value, dict):
                for name, inner in part.get("properties", {}).items():
                    if name in value:
                        self._fill_defaults(value[name], inner)
                    elif isinstance(inner, dict) and inner.get("default") is not None:
                        value[name] = copy.deepcopy(inner["default"])


@functools.lru_cache(maxsize=1024)
def _finder(pattern: str) -> Callable[[str], object]:
    """JSON Schema's patterns are ECMAScript's, but servers written in Python also send Python's."""
    with suppress(regress.RegressError):
        return regress.Regex(pattern, "u").find
    if not re.search(r"\\[AZ]", pattern):  # Without "u", these anchors would be read as letters.
        with suppress(regress.RegressError):
            return regress.Regex(pattern).find
    return re.compile(pattern).search


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _finder(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if _finder(pattern)(key):
                yield from validator.descend(value[key], inner, path=key)


def _additional_properties(validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
    """The standard check, which would use Python's patterns, on the keys that match none."""
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {k: v for k, v in value.items() if not any(_finder(p)(k) for p in patterns)}
    check = Draft202012Validator.VALIDATORS["additionalProperties"]
    return check(validator, allowed, value, {"properties": schema.get("properties", {})})


def _under(node: dict[str, Any], keys: tuple[str, ...]) -> list[dict[str, Any]]:
    found = [node.get(key) for key in keys]
    flat = [item for entry in found for item in (entry if isinstance(entry, list) else [entry])]
    return [item for item in flat if isinstance(item, dict)]
