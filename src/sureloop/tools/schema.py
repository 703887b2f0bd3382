"""Strict validation of the JSON that a model writes, with errors that it can act on."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails, SchemaValidator, core_schema

from sureloop.errors import UsageError
from sureloop.text import dumps, shorten
from sureloop.tools.parsing import Invalid, Rounded
from sureloop.tools.records import common, pin, record_of

_MAX_PROBLEMS = 8
_AS_DATETIME = SchemaValidator(core_schema.datetime_schema())

Problem = tuple[Sequence[object], str]  # Where, and what is wrong there.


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
        record = record_of(values, on_infinite=None if self._strict else _refuse_infinite)
        if self._may_misread and (problems := list(_misread(data, record, bool(self._strict)))):
            raise invalid(problems)
        return values, record

    def _values(self, data: Any) -> Any:
        try:
            return self._adapter.validate_json(dumps(data), strict=self._strict, extra="forbid")
        except ValidationError:
            # Behind a "before" validator Pydantic no longer sees JSON, and would refuse any date
            # or set. There the JSON Schema keeps the types strict instead.
            if not (self._second_opinion and self._second_opinion.is_valid(data)):
                raise
        return self._adapter.validate_json(dumps(data), strict=False, extra="forbid")

    def _uses(self, kinds: str) -> bool:
        return bool(re.search(f"'type': '({kinds})'", str(self._adapter.core_schema)))

    @cached_property
    def _may_misread(self) -> bool:
        return self._uses("literal|enum|decimal|date|datetime")

    @cached_property
    def _second_opinion(self) -> Any:
        if not self._uses("function-before|function-wrap"):
            return None
        from jsonschema import Draft202012Validator

        return Draft202012Validator(self.json_schema)

    def _problem(self, error: ErrorDetails) -> Problem:
        if error["type"] == "extra_forbidden":
            fields = ", ".join(self.json_schema.get("properties", ())) or "none"
            known = f" (the fields are: {fields})" if len(error["loc"]) == 1 else ""
            return error["loc"], f"there is no such field, so leave it out{known}"
        if error["type"] == "missing":
            return error["loc"], "this field is required, so add it"
        return error["loc"], f"{error['msg']} (got {shorten(dumps(error['input']).decode(), 100)})"


def invalid(problems: Iterable[Problem]) -> Invalid:
    lines = [
        f"{shorten('.'.join(map(str, path)), 100) or 'value'}: {shorten(problem, 400)}"
        for _, (path, problem) in zip(range(_MAX_PROBLEMS), problems, strict=False)
    ]
    return Invalid("; ".join(lines) + ".")


def _misread(
    given: Any, record: Any, strict: bool, path: tuple[object, ...] = ()
) -> Iterator[Problem]:
    """Where Pydantic took a value for another one, as it does even when strict."""
    if isinstance(given, dict) and isinstance(record, dict):
        for key in given:
            yield from _misread(given[key], record.get(key), strict, (*path, key))
    elif isinstance(given, list) and isinstance(record, list):
        for at, (item, recorded) in enumerate(zip(given, record, strict=False)):
            yield from _misread(item, recorded, strict, (*path, at))
    elif isinstance(given, Rounded) and isinstance(record, str):  # A Decimal.
        yield path, "this many digits would be rounded, so send the number as a string"
    elif strict and given == record and isinstance(given, bool) != isinstance(record, bool):
        yield path, f"give {dumps(record).decode()} if you mean that (got {dumps(given).decode()})"
    elif strict and _read_as_unix_time(given, record):
        yield path, f"write the date as in 2027-03-31 (got {shorten(given, 100)})"


def _read_as_unix_time(given: Any, record: Any) -> bool:
    if not (isinstance(given, str) and re.fullmatch(r"[-+]?[\d.]+", given) and given != record):
        return False
    try:
        return str(record).startswith(str(_AS_DATETIME.validate_python(given).date()))
    except ValidationError:
        return False


def _refuse_infinite() -> None:
    raise Invalid("Numbers must be finite.")  # Without strictness, "nan" converts.
