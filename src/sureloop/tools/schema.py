"""Strict validation of the JSON that a model writes, with errors that it can act on."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails, SchemaError, SchemaValidator, core_schema
from typing_extensions import TypedDict, is_typeddict

from sureloop.errors import UsageError
from sureloop.text import MASK, as_text, dumps, shorten
from sureloop.tools.fields import Field, accept_typed_dicts, copy_defaults, fields_of, schema_nodes
from sureloop.tools.parsing import Invalid, Rounded, parse
from sureloop.tools.records import pin, record_of, repeatable_part, without_notes

_MAX_PROBLEMS = 8
_UNUSABLE_TYPE = (PydanticUserError, PydanticUndefinedAnnotation, SchemaError, TypeError)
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
    has_validators = False  # The user's code can change a value.
    has_factories = False  # A default can differ between validations.
    mixes_decimals = False  # One value can be a Decimal or something else.
    fields: dict[str, Field] | None = None  # If the values are a TypedDict.
    classes: frozenset[type] = frozenset()  # The declared models, dataclasses and enums.
    lookalikes: frozenset[type] = frozenset()  # Those that their values do not tell apart.

    @abstractmethod
    def _validate(self, data: Any) -> tuple[Any, Any]: ...

    def _validate_once(self, data: Any) -> tuple[Any, Any]:
        try:
            return self._validate(data)
        except Invalid:
            raise
        except Exception as error:  # From the user's own validator, so its text may be secret.
            raise Invalid(f"Checking the values raised {type(error).__name__}.") from None

    def values(self, data: Any) -> Any:
        """The values alone."""
        return self._validate_once(data)[0]

    def validate(self, data: Any) -> tuple[Any, Any]:
        """The values, and their record: every default is filled in, and `restore` can repeat it."""
        values, record = self._validate_once(data)
        if self.has_validators and record != data:
            _, again = self._validate_once(data)
            if again != record:
                with suppress(Invalid):  # Not every field that a validator sets can be given.
                    _, again = self._validate_once(pin(data, again, record))
                record = repeatable_part(record, again, data)
        return values, record

    def without_secrets(self, given: dict[str, Any]) -> dict[str, Any]:
        """Arguments as they were given, or as they are recorded if that masks a secret."""
        with suppress(Invalid):
            record: dict[str, Any] = self._validate_once(parse(as_text(given)))[1]
            if MASK in as_text(record):
                return record
        return given

    def restore(self, given: Any, record: Any, *, exact: bool = True) -> Any:
        """New values that match a record. If there are none and `exact` is set, raises `Invalid`.

        They are made from what the model gave, because a validator may change a value each time
        that it passes. The record supplies the defaults that would now come out differently.
        """
        values, first = self._validate_once(given)
        if first == record:
            return values
        values, again = self.validate(given) if self.has_validators else (values, first)
        with suppress(Invalid):
            if again != record:
                values, again = self.validate(pin(given, again, record))
        with suppress(Invalid):
            if again != record:  # A given value such as "tomorrow" may mean something else by now.
                other, repeated = self._validate_once(pin(given, first, record, replace=True))
                if repeated == record:
                    return other
        if exact and without_notes(again) != without_notes(record):
            raise Invalid("The tool's schema or a validator no longer gives the recorded values.")
        return values


class _Closed(GenerateJsonSchema):
    """Schemas without titles, which cost tokens, and that say that unknown fields are refused."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generator_schema(self, schema: Any) -> dict[str, Any]:
        raise PydanticUserError("An iterator can be read only once, unlike a list", code=None)

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _close(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _close(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _close(super().typed_dict_schema(schema))


def _close(json_schema: dict[str, Any]) -> dict[str, Any]:
    if "properties" in json_schema:
        json_schema["additionalProperties"] = False
        json_schema.pop("title", None)
    return json_schema


def _compile(kind: Any) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    adapter = TypeAdapter(kind)
    return adapter, adapter.json_schema(schema_generator=_Closed)


def _explain_unusable(kind: Any, error: Exception) -> str:
    """Why a type cannot be used, with the name of the parameter that is at fault."""
    where = ""
    for name, hint in kind.__annotations__.items() if is_typeddict(kind) else ():
        try:
            _compile(TypedDict("Arguments", {name: hint}))  # type: ignore[operator]
        except _UNUSABLE_TYPE as own_error:
            where, error = f", parameter {name}", own_error
            break
    if isinstance(error, SchemaError):  # Such as a pattern that does not compile.
        return f"{where}: {str(error).splitlines()[-1].strip()}. Change that constraint."
    why = re.split(r"\. |\n", str(error))[0]
    return f"{where}: {why}. Use types that JSON can express."


class TypedSchema(Schema):
    """A schema made from Python types."""

    def __init__(self, kind: Any, owner: str, *, strict: bool = True) -> None:
        if isinstance(kind, str | Mapping):  # Pydantic would read these in ways of its own.
            raise UsageError(f"{owner}: give a type, such as a Pydantic model, not {kind!r:.60}.")
        accept_typed_dicts(kind)
        try:
            self._adapter, schema = _compile(kind)
        except _UNUSABLE_TYPE as error:
            raise UsageError(owner + _explain_unusable(kind, error)) from None
        if root := schema.pop("$ref", None):  # Recursive. Providers want an object at the top.
            schema = {**schema["$defs"][root.rpartition("/")[2]], **schema}
        self.json_schema = schema
        self._strict = strict or None
        self.fields = fields_of(kind) if is_typeddict(kind) else None
        self._survey(list(schema_nodes(self._adapter.core_schema)))

    def _survey(self, nodes: list[dict[str, Any]]) -> None:
        """Note once which features the type uses, so that plain types skip the work for them."""
        self._kinds = {node["type"] for node in nodes}
        self._may_misread = bool(self._kinds & {"literal", "enum", "decimal", "date", "datetime"})
        self.has_factories = any("default_factory" in node for node in nodes)
        self.has_validators = any(
            node["type"].startswith("function-") or node.get("post_init") or node.get("custom_init")
            for node in nodes
        )
        self._shares_defaults = self.has_factories or any(
            not isinstance(node.get("default"), str | int | float | None) for node in nodes
        )
        self.classes = frozenset(node["cls"] for node in nodes if "cls" in node)
        self.mixes_decimals = any(
            inner["type"] == "decimal"
            for node in nodes
            if node["type"] == "union"
            for inner in schema_nodes(node)
        )
        if self.has_validators or self._kinds & {"union", "tagged-union"}:
            self.lookalikes = _lookalikes(nodes)

    def _validate(self, data: Any) -> tuple[Any, Any]:
        try:
            values = self._values(data)
        except ValidationError as error:
            raise invalid(map(self._problem, error.errors(include_url=False))) from None
        if self._shares_defaults:
            copy_defaults(values, data, self.fields)
        record = record_of(
            values, data, self._is_evident, None if self._strict else _refuse_infinite
        )
        if self._may_misread and (problems := list(_misread(data, record, bool(self._strict)))):
            raise invalid(problems)
        return values, record

    def _is_evident(self, cls: type) -> bool:
        """Whether a reader who sees an object's fields can tell that it is of this class."""
        return not self.has_validators or (cls in self.classes and cls not in self.lookalikes)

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
        if not self._kinds & {"function-before", "function-wrap"}:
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


def _lookalikes(nodes: list[dict[str, Any]]) -> frozenset[type]:
    """The classes that have the same field names and literal values as another one."""
    shapes = {}
    for node in nodes:
        if node["type"] in ("model", "dataclass"):
            inner = (each for each in schema_nodes(node) if each["type"] == "literal")
            literals = frozenset(repr(each["expected"]) for each in inner)
            keys = frozenset(field.key for field in fields_of(node["cls"]).values())
            shapes[node["cls"]] = keys, literals
    counts = Counter(shapes.values())
    return frozenset(cls for cls, shape in shapes.items() if counts[shape] > 1)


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
        yield path, "this many digits could be rounded, so send the number as a string"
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
