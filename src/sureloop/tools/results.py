"""Checking what a tool returned against its return annotation, and turning it into JSON."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, from_json, to_json

from sureloop.errors import UsageError
from sureloop.files import File
from sureloop.limits import MAX_TEXT_CHARS
from sureloop.text import clean, dumps, shorten, shorten_middle
from sureloop.tools.fields import accept_typed_dicts, schema_nodes
from sureloop.tools.result_values import Excerpt, is_convertible, to_plain

_CONFIG = ConfigDict(ser_json_inf_nan="strings")


class BadOutput(Exception):
    """The text says where a result is wrong, and quotes none of it."""


class ResultType:
    """A tool's return type."""

    def __init__(self, kind: Any, owner: str) -> None:
        accept_typed_dicts(kind)
        self._takes_text = kind is str or kind is Any
        self._validators: dict[bool, Any] = {}
        wrapped: Any = tuple[kind]  # Pydantic takes no config for a bare model.
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(wrapped, config=_CONFIG)
        except PydanticUserError:
            try:
                config = _CONFIG | ConfigDict(arbitrary_types_allowed=True)
                self._adapter = TypeAdapter(wrapped, config=config)
                self._adapter.json_schema(mode="serialization", schema_generator=_Results)
            except PydanticUserError:
                why = "its return type must be one that JSON can hold."
                raise UsageError(f"{owner}: {why}") from None

    def as_json(self, value: Any, files: list[File]) -> Any:
        """The value to record, or else `BadOutput`. Each `File` in it is appended to `files`."""
        if type(value) is str and self._takes_text:
            return shorten_middle(clean(value), MAX_TEXT_CHARS)
        excerpt = Excerpt(value)
        try:
            result = self._shortened(excerpt)
        except BadOutput:
            raise
        except ValidationError as error:
            first = error.errors()[0]
            raise _bad(first["loc"][1:], first["type"]) from None
        except Exception as error:
            raise _bad((), type(error).__name__) from None
        files += excerpt.files.values()
        return result

    def _shortened(self, excerpt: Excerpt) -> Any:
        """The whole result if it fits, and otherwise its two ends. The middle is never read."""
        size, half = MAX_TEXT_CHARS, MAX_TEXT_CHARS // 2
        while True:
            result, text = self._checked(excerpt.take(size), excerpt)
            if not excerpt.is_partial:
                fits = len(text) <= MAX_TEXT_CHARS
                return result if fits else shorten_middle(text, MAX_TEXT_CHARS)
            if len(text) > MAX_TEXT_CHARS:
                break
            size *= 4  # The return type left fields out, so the whole may still fit.
        _, tail = self._checked(excerpt.take(size, from_end=True), excerpt)
        note = f"[shortened: the two ends of a result with {excerpt.longest:,} items]"
        return f"{text[:half]}… {note} …{tail[-half:]}"

    def _checked(self, value: Any, excerpt: Excerpt) -> tuple[Any, str]:
        """A value as JSON, and as text."""
        valid = self._adapter.validate_python((value,))
        if type(valid[0]) is str:
            return (text := clean(valid[0])), text
        by_alias = not (self._declines_aliases or excerpt.declines_aliases)
        plain = self._dump(valid, by_alias, lambda item: to_plain(item, whole=item is value))
        try:
            data = to_json(plain, inf_nan_mode="strings")
        except PydanticSerializationError:  # A lone surrogate, which `dumps` replaces.
            data = dumps(plain)
        result = from_json(data)
        # Pydantic trusts an instance, though it may never have been checked, or have changed.
        if excerpt.has_instances and len(data) <= MAX_TEXT_CHARS:
            for fault in self._validator(by_alias).iter_errors(result):
                raise _bad(fault.absolute_path, fault.validator)
        if excerpt.has_files:
            result = excerpt.describe_files(result)
            data = dumps(result)
        return result, data.decode()

    def _dump(self, valid: Any, by_alias: bool, fallback: Callable[[Any], Any]) -> Any:
        options: dict[str, Any] = {"by_alias": by_alias or None, "fallback": fallback}
        try:
            return self._adapter.dump_python(valid, mode="json", warnings="error", **options)[0]
        except UnicodeError:  # A lone surrogate.
            return self._adapter.dump_python(valid, warnings="error", **options)[0]

    @cached_property
    def _declines_aliases(self) -> bool:
        """Results go by their aliases, unless a model sets `serialize_by_alias=False`."""
        configs = (node.get("config", {}) for node in schema_nodes(self._adapter.core_schema))
        return any(config.get("serialize_by_alias") is False for config in configs)

    @property
    def schema(self) -> Any:
        """A JSON Schema validator for recorded results."""
        return self._validator(not self._declines_aliases)

    def _validator(self, by_alias: bool) -> Any:
        from jsonschema import Draft202012Validator

        if by_alias not in self._validators:
            generator = _Results if by_alias else _ResultsByConfig
            try:
                whole = self._adapter.json_schema(mode="serialization", schema_generator=generator)
                schema = whole["prefixItems"][0] | {"$defs": whole.get("$defs", {})}
            except PydanticUserError:  # A type of the user's own that describes no schema.
                schema = {}
            self._validators[by_alias] = Draft202012Validator(schema)
        return self._validators[by_alias]


class _Results(GenerateJsonSchema):
    """The schema of results as they are recorded."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        return {} if is_convertible(schema["cls"]) else super().is_instance_schema(schema)

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "object"} if schema["cls"] is File else super().dataclass_schema(schema)

    def float_schema(self, schema: Any) -> dict[str, Any]:
        spelled_out = {"enum": ["NaN", "Infinity", "-Infinity"]}
        return {"if": spelled_out, "else": super().float_schema(schema)}


class _ResultsByConfig(_Results):
    """The same, where each model decides whether its aliases are used."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        outer = self.by_alias
        self.by_alias = bool(schema["cls"].model_config.get("serialize_by_alias"))
        try:
            return super().model_schema(schema)
        finally:
            self.by_alias = outer


def _bad(path: Any, rule: object) -> BadOutput:
    return BadOutput(shorten(f"result{''.join(f'.{step}' for step in path)}: {rule}", 200))
