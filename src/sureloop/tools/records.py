"""Validated values as the plain JSON that is recorded, shown to a person and compared."""

import dataclasses
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic_core import to_jsonable_python

from sureloop.text import dumps


def record_of(
    value: Any, *, comparable: bool = False, on_infinite: Callable[[], None] | None = None
) -> Any:
    """Every field as it is. The user's serializers play no part, since they could hide one.

    If `comparable`, equal amounts are spelled alike and secrets are not masked.
    """

    def plain(value: Any) -> Any:
        if type(value) in (str, int, bool) or value is None:
            return value
        if isinstance(value, float) and not math.isfinite(value):
            if on_infinite:
                on_infinite()
            return str(value)
        if isinstance(value, dict):
            return {_key(plain(key)): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, set | frozenset):  # Its order differs between processes.
            return sorted(map(plain, value), key=dumps)
        if isinstance(value, RootModel):
            return plain(value.root)
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            return {key: plain(getattr(value, name)) for name, key in _fields(value).items()}
        if comparable and isinstance(value, Decimal):
            return str(value.normalize())
        if comparable and hasattr(value, "get_secret_value"):
            return plain(value.get_secret_value())
        return to_jsonable_python(value, fallback=str)

    return plain(value)


def _key(key: Any) -> str:
    return key if isinstance(key, str) else dumps(key).decode()


def _fields(instance: Any) -> dict[str, str]:
    """Each attribute, with the name under which a model gives it."""
    if (fields := getattr(type(instance), "__pydantic_fields__", None)) is None:
        return {field.name: field.name for field in dataclasses.fields(instance)}
    names = {}
    for name, field in fields.items():
        alias = field.validation_alias
        alias = alias.choices[0] if isinstance(alias, AliasChoices) else alias
        names[name] = alias if isinstance(alias, str) else name
    return names


def pin(given: Any, again: Any, record: Any) -> Any:
    """`given`, with those defaults of `record` spelled out that have come out otherwise `again`."""
    if all(isinstance(part, dict) for part in (given, again, record)):
        moved = [key for key in record if again.get(key) != record[key]]
        return given | {
            key: pin(given[key], again.get(key), record[key]) if key in given else record[key]
            for key in moved
        }
    if all(isinstance(part, list) and len(part) == len(given) for part in (given, again, record)):
        return list(map(pin, given, again, record))
    return given


def common(one: Any, other: Any) -> Any:
    """What two records of the same arguments agree on, which leaves out a fresh id."""
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: common(item, other.get(key)) for key, item in one.items()}
    if isinstance(one, list) and isinstance(other, list):
        return list(map(common, one, other))
    return one if one == other else None
