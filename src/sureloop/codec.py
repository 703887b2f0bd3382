"""Sureloop's own dataclasses as the JSON that is stored, and back.

Pydantic does the work, from a schema that describes only the nesting. `TypeAdapter` would also
check each value, which stored ones do not need, and would make a program's start noticeably slower.
"""

from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from pydantic_core import (
    CoreSchema,
    PydanticSerializationError,
    SchemaSerializer,
    SchemaValidator,
    ValidationError,
    core_schema,
)

from sureloop.text import dumps
from sureloop.values import slot_of, values_of

T = TypeVar("T")


class UnknownName(ValueError):
    """The JSON has a type or a field that this release does not know, and so cannot honour."""


def to_stored(value: Any, omit: tuple[str, ...] = (), *, keep_none: bool = False) -> str:
    """A JSON object of the value's fields, without those that are None or are named in `omit`."""
    try:
        serializer = _serializer(value.__class__, omit)
        return serializer.to_json(value, exclude_none=not keep_none, warnings=False).decode()
    except (PydanticSerializationError, UnicodeError):  # A lone surrogate, which `dumps` replaces.
        kept = {name: item for name, item in values_of(value).items() if name not in omit}
        return dumps({k: v for k, v in kept.items() if keep_none or v is not None}).decode()


def from_stored(kind: type[T], data: dict[str, Any]) -> T:
    """Make a dataclass of its JSON, with the tuples and dataclasses inside it."""
    try:
        value: T = _validator(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] == "unexpected_keyword_argument":
                raise UnknownName(f"the field {problem['loc'][-1]!r:.40}") from None
        raise
    return value


@cache
def _serializer(kind: type, omit: tuple[str, ...]) -> SchemaSerializer:
    return SchemaSerializer(_schema(kind, omit))


@cache
def _validator(kind: type) -> SchemaValidator:
    return SchemaValidator(_schema(kind))


def _schema(kind: Any, omit: tuple[str, ...] = ()) -> CoreSchema:
    if isinstance(kind, UnionType):
        (present,) = [each for each in get_args(kind) if each is not NoneType]
        return core_schema.nullable_schema(_schema(present))
    if get_origin(kind) is tuple:
        return core_schema.tuple_variable_schema(_schema(get_args(kind)[0]))
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return core_schema.any_schema()
    parts = [_field(kind, each) for each in fields(kind) if each.name not in omit]
    arguments = core_schema.dataclass_args_schema(kind.__name__, parts, extra_behavior="forbid")
    slots = [part["name"] for part in parts]
    config = core_schema.CoreConfig(serialize_by_alias=True)
    return core_schema.dataclass_schema(kind, arguments, slots, slots=True, config=config)


def _field(kind: type, field: Field[Any]) -> core_schema.DataclassField:
    schema, name = _schema(field.type), field.name
    if field.default is not MISSING:
        schema = core_schema.with_default_schema(schema, default=field.default)
    elif field.default_factory is not MISSING:
        schema = core_schema.with_default_schema(schema, default_factory=field.default_factory)
    return core_schema.dataclass_field(
        slot_of(kind, name), schema, validation_alias=name, serialization_alias=name
    )
