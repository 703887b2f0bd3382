"""Strict validation of the JSON that a model writes, with errors that it can act on."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from sureloop.errors import UsageError
from sureloop.limits import MAX_NESTING, MAX_TEXT_CHARS
from sureloop.text import dumps, shorten
from sureloop.tools.records import common, pin, record_of

_MAX_PROBLEMS = 8


class Invalid(Exception):
    """The text names each field that is wrong, and the mend."""


class Args(dict[str, Any]):
    """Validated values, as attributes and as keys."""

    def __getattribute__(self, name: str) -> Any:
        # Values come first, so that a parameter may be called `items` or `values`.
        if name in self and not name.startswith("__"):
            return self[name]
        return super().__getattribute__(name)


class Schema(ABC):
    """Turns JSON into values, and values into the plain JSON that is recorded and shown."""

    json_schema: dict[str, Any]

    @abstractmethod
    def _validate(self, data: Any) -> tuple[Any, Any]: ...

    def validate(self, data: Any) -> tuple[Any, Any]:
        """The values, and their record with every default filled in."""
        try:
            return self._validate(data)
        except Invalid:
            raise
        except Exception as error:  # From the user's own validator, so its text may be secret.
            raise Invalid(f"Checking the values raised {type(error).__name__}.") from None

    def identity(self, given: Any, values: Any) -> Any:
        """A record that is equal for equal arguments, whatever defaults were made afresh."""
        again, _ = self.validate(given)
        return common(record_of(values, comparable=True), record_of(again, comparable=True))

    def restore(self, given: Any, record: Any, *, exact: bool = True) -> Any:
        """The values behind a record: if `exact`, those or else `Invalid`.

        They are made from what the model gave, because a validator may change a value each time
        that it passes. The record supplies the defaults that would now come out differently.
        """
        values, again = self.validate(given)
        if again != record:
            values, again = self.validate(pin(given, again, record))
        if exact and again != record:
            raise Invalid("The tool's schema or a validator no longer gives the recorded values.")
        return values


class _Closed(GenerateJsonSchema):
    """Schemas without titles, which cost tokens, and that say that unknown fields are refused."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generator_schema(self, schema: Any) -> dict[str, Any]:
        raise PydanticUserError("An iterator can be read only once, unlike a list", code=None)

    def _update_class_schema(self, json_schema: dict[str, Any], cls: Any, config: Any) -> None:
        super()._update_class_schema(json_schema, cls, config)
        if "properties" in json_schema:
            json_schema["additionalProperties"] = False
            json_schema.pop("title", None)


class TypedSchema(Schema):
    """A schema made from Python types."""

    def __init__(self, kind: Any, owner: str, *, strict: bool = True) -> None:
        try:
            self._adapter = TypeAdapter(kind)
            schema = self._adapter.json_schema(schema_generator=_Closed)
        except PydanticUserError as error:
            why = re.split(r"\. |\n", error.message)[0]
            raise UsageError(f"{owner}: {why}. Use types that JSON can express.") from None
        if root := schema.pop("$ref", None):  # Recursive. Providers want an object at the top.
            schema = {**schema["$defs"][root.rpartition("/")[2]], **schema}
        self.json_schema = schema
        self._strict = strict or None

    def _validate(self, data: Any) -> tuple[Any, Any]:
        try:
            values = self._values(data)
        except ValidationError as error:
            raise invalid(map(self._problem, error.errors(include_url=False))) from None
        return values, record_of(values, on_infinite=None if self._strict else _refuse_infinite)

    def _values(self, data: Any) -> Any:
        try:
            return self._adapter.validate_json(dumps(data), strict=self._strict, extra="forbid")
        except ValidationError:
            # Behind a "before" validator Pydantic no longer sees JSON, and would refuse any date
            # or set. There the JSON Schema keeps the types strict instead.
            if not (self._second_opinion and self._second_opinion.is_valid(data)):
                raise
        return self._adapter.validate_json(dumps(data), strict=False, extra="forbid")

    @cached_property
    def _second_opinion(self) -> Any:
        if not re.search("'function-(before|wrap)'", str(self._adapter.core_schema)):
            return None
        from jsonschema import Draft202012Validator

        return Draft202012Validator(self.json_schema)

    def _problem(self, error: ErrorDetails) -> tuple[Sequence[object], str]:
        if error["type"] == "extra_forbidden":
            fields = ", ".join(self.json_schema.get("properties", ())) or "none"
            known = f" (the fields are: {fields})" if len(error["loc"]) == 1 else ""
            return error["loc"], f"there is no such field, so leave it out{known}"
        if error["type"] == "missing":
            return error["loc"], "this field is required, so add it"
        return error["loc"], f"{error['msg']} (got {shorten(dumps(error['input']).decode(), 100)})"


def invalid(problems: Iterable[tuple[Sequence[object], str]]) -> Invalid:
    """One error from the (path, problem) pairs."""
    lines = [
        f"{shorten('.'.join(map(str, path)), 100) or 'value'}: {shorten(problem, 400)}"
        for _, (path, problem) in zip(range(_MAX_PROBLEMS), problems, strict=False)
    ]
    return Invalid("; ".join(lines) + ".")


def parse(text: str) -> Any:
    """Read whole, plain JSON of bounded size. Nothing is repaired or completed."""
    if len(text) > MAX_TEXT_CHARS:
        raise Invalid(f"The JSON is longer than {MAX_TEXT_CHARS:,} characters. Send less.")
    too_deep = f"The JSON is nested more than {MAX_NESTING} deep. Flatten it."
    try:
        data = _DECODER.decode(text)
    except RecursionError:
        raise Invalid(too_deep) from None
    except ValueError as error:
        raise Invalid(f"That is not valid JSON ({error}). Send it again, whole.") from None
    if text.count("{") + text.count("[") > MAX_NESTING and _depth(data) > MAX_NESTING:
        raise Invalid(too_deep)
    if "\\u" in text:
        try:
            json.dumps(data, ensure_ascii=False).encode()
        except UnicodeError:
            raise Invalid("A string holds half of a surrogate pair. Leave that out.") from None
    return data


def parse_arguments(text: str) -> dict[str, Any]:
    data = parse(text.strip() or "{}")
    if not isinstance(data, dict):
        raise Invalid("The arguments must be a JSON object, with one field for each parameter.")
    return data


def parse_answer(text: str) -> Any:
    """Models like to put JSON in a code fence."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    return parse(text)


def _number(text: str) -> float | int:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{shorten(text, 20)} is not a finite number")
    whole = abs(number) < 2**53 and number.is_integer() and Decimal(text) == number
    return int(number) if whole else number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a field is given twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_number, object_pairs_hook=_object)


def _refuse_infinite() -> None:
    raise Invalid("Numbers must be finite.")  # Without strictness, "nan" converts.


def _inside(data: Any) -> Iterable[Any]:
    return data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()


def _depth(data: Any) -> int:
    depth, level = 0, [data]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth, level = depth + 1, [inner for item in level for inner in _inside(item)]
    return depth
