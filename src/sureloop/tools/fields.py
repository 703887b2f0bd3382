"""The fields of models, dataclasses and TypedDicts, read in one way."""

import copy
import dataclasses
import functools
import itertools
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from typing_extensions import TypedDict, is_typeddict

ABSENT: Any = PydanticUndefined  # No value was given, or there is no default.


class Field(NamedTuple):
    """One field: the names under which it may be given, and its default."""

    names: tuple[str, ...]
    default: Any
    factory: Callable[..., Any] | None

    @property
    def key(self) -> str:
        """The name under which it is recorded."""
        return self.names[0]

    def given_in(self, given: Any) -> Any:
        if isinstance(given, dict):
            for name in self.names:
                if name in given:
                    return given[name]
        return ABSENT


def has_fields(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def fields_of(cls: Any) -> dict[str, Field]:
    """The fields of a model, a dataclass or a TypedDict, by attribute."""
    return _read_fields(cls)


@functools.lru_cache(maxsize=1024)
def _read_fields(cls: Any) -> dict[str, Field]:
    infos = getattr(cls, "__pydantic_fields__", None)
    if is_typeddict(cls):
        infos = {name: FieldInfo.from_annotation(h) for name, h in cls.__annotations__.items()}
    elif infos is None:
        read: Any = FieldInfo.from_annotated_attribute
        infos = {field.name: read(Any, field) for field in dataclasses.fields(cls)}
    fields = {}
    for name, info in infos.items():
        alias = info.validation_alias
        aliases = alias.choices if isinstance(alias, AliasChoices) else [alias] if alias else []
        by_alias = aliases and isinstance(aliases[0], str) and not is_typeddict(cls)
        names = [str(each.path[0]) if isinstance(each, AliasPath) else each for each in aliases]
        names = [*names, name] if by_alias else [name, *names]
        fields[name] = Field(tuple(names), info.default, info.default_factory)
    return fields


def private_state(value: Any) -> dict[str, Any]:
    """What a model or a dataclass holds beside its fields, except for unchanged defaults."""
    fields, declared = fields_of(type(value)), getattr(value, "__private_attributes__", {})
    state = getattr(value, "__dict__", {}) | (getattr(value, "__pydantic_private__", None) or {})
    return {
        name: item
        for name, item in state.items()
        if name not in fields
        and not name.startswith("__")
        and not (name in declared and _is_equal(item, declared[name].default))
    }


def _is_equal(value: Any, default: Any) -> bool:
    return type(value) is type(default) and (value == default) is True


def items_given(items: Any, given: Any) -> Iterable[Any]:
    """What was given for each of these items, if that can be told."""
    matches = isinstance(given, list) and len(given) == len(items)
    return given if matches else itertools.repeat(ABSENT, len(items))


def copy_defaults(value: Any, given: Any, fields: dict[str, Field] | None = None) -> None:
    """Give `value` its own copy of each mutable default. Pydantic copies only some of them.

    What a validator returned is not copied: it may be the very object that the tool must change.
    """
    if isinstance(value, RootModel):
        copy_defaults(value.root, given)
    elif isinstance(value, list | tuple) and isinstance(given, list):
        for item, source in zip(value, given, strict=False):
            copy_defaults(item, source)
    elif isinstance(given, dict) and has_fields(value):
        copy_defaults(getattr(value, "__dict__", None), given, fields_of(type(value)))
    elif isinstance(given, dict) and isinstance(value, dict):
        for name, item in value.items():
            field = fields.get(name) if fields else None
            source = field.given_in(given) if field else given.get(name, ABSENT)
            if source is not ABSENT:
                copy_defaults(item, source)
            elif field and (field.factory or item is field.default) and _has_state(item):
                with suppress(TypeError, copy.Error):  # A lock or a connection cannot be copied.
                    value[name] = copy.deepcopy(item)


def _has_state(value: Any) -> bool:
    """False for a sentinel, which is compared by identity and so must not be copied."""
    containers = (list, dict, set, tuple, bytearray)
    return isinstance(value, containers) or has_fields(value) or bool(getattr(value, "__dict__", 0))


def schema_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Every part of a Pydantic core schema."""
    if isinstance(node, list | tuple):
        for item in node:
            yield from schema_nodes(item)
    elif isinstance(node, dict):
        is_schema = isinstance(node.get("type"), str)  # Otherwise it maps names to schemas.
        if is_schema:
            yield node
        for key, item in node.items():
            if not (is_schema and key in ("default", "metadata", "serialization")):
                yield from schema_nodes(item)


def accept_typed_dicts(hint: Any, seen: set[int] | None = None) -> None:
    """Let Pydantic read each `typing.TypedDict` in a type, which it refuses before Python 3.12."""
    seen = set() if seen is None else seen
    if sys.version_info >= (3, 12) or id(hint) in seen:
        return
    cls, inner = get_origin(hint) or hint, list(get_args(hint))
    if isinstance(cls, type) and (is_typeddict(cls) or dataclasses.is_dataclass(cls)):
        seen.add(id(hint))
        with suppress(NameError):  # Pydantic reports the name that is missing.
            hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
            inner += hints.values()
            if typing.is_typeddict(cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
                _add_schema(cls, hints)
    for each in inner:
        accept_typed_dicts(each, seen)


def _add_schema(cls: Any, hints: dict[str, Any]) -> None:
    for name, hint in hints.items():
        if name in cls.__optional_keys__ and get_origin(hint) is not typing.Required:
            hints[name] = typing.NotRequired[hint]
    accepted: Any = TypedDict(cls.__name__, hints)  # type: ignore[misc]
    accepted.__doc__, accepted.__module__ = cls.__doc__, cls.__module__
    cls.__get_pydantic_core_schema__ = lambda _, handler: handler.generate_schema(accepted)
