"""Helpers for the frozen dataclasses that Sureloop records and hands to users' code."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Self, TypeVar

T = TypeVar("T")

_CONTAINERS = (dict, list)
_ORIGINAL = "_original_"  # Under this prefix, a field that is copied on reading gives no copy.


def copy_json(value: Any) -> Any:
    """A copy that shares no dict or list with `value`."""
    if type(value) is dict:
        return {k: copy_json(v) if type(v) in _CONTAINERS else v for k, v in value.items()}
    if type(value) is list:
        return [copy_json(item) if type(item) in _CONTAINERS else item for item in value]
    return value


def copied_on_read(*names: str) -> Callable[[type[T]], type[T]]:
    """Make these fields of a dataclass with slots return a new copy each time they are read.

    A frozen dataclass can still be changed through a dict or a list that it holds. With this it
    cannot, so one recorded value can be shared with any number of users' functions.
    """

    def guard(slot: Any) -> property:
        return property(lambda self: copy_json(slot.__get__(self)), slot.__set__)

    def decorate(cls: type[T]) -> type[T]:
        for name in names:
            setattr(cls, _ORIGINAL + name, slot := getattr(cls, name))
            setattr(cls, name, guard(slot))
        return cls

    return decorate


def slot_of(cls: type, name: str) -> str:
    """The attribute that gives a field's own value, and no copy of it."""
    return _ORIGINAL + name if hasattr(cls, _ORIGINAL + name) else name


def uncopied(value: Any, name: str) -> Any:
    """A field's own value, for a caller that changes nothing in it."""
    return getattr(value, slot_of(type(value), name))


def values_of(value: Any) -> dict[str, Any]:
    """The fields of a dataclass by name, for encoding. They are no copies, so change none."""
    return {each.name: uncopied(value, each.name) for each in fields(value)}


class Encodable:
    """A frozen value that remembers its encoded forms, so that a long run encodes it only once."""

    def encoded(self, key: str, encode: Callable[[Self], bytes]) -> bytes:
        forms: dict[str, bytes] = vars(self)
        if key not in forms:
            forms[key] = encode(self)
        return forms[key]


class Final:
    """A base for values that are stored, since a subclass would not read back as itself."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("sureloop."):
            raise TypeError(f"{cls.__name__} subclasses a final class. Hold one in a field.")
