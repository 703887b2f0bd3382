"""Events as the JSON that is stored: one row each, without the fields that are None.

Stored rows are never rewritten. A row of an older format is upgraded each time it is read.
"""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

from sureloop import events as ev
from sureloop.text import dumps, loads
from sureloop.values import values_of

T = TypeVar("T")

STORED: dict[str, type[ev.Event]] = {
    name: kind
    for name, kind in vars(ev).items()
    if isinstance(kind, type)
    and issubclass(kind, ev.Event)
    and kind not in (ev.Event, ev.CallEvent, ev.TextDelta, ev.TextDiscarded)
}
_RENAMED_IN_FORMAT_2 = {"marks": "fingerprints", "landed": "took_effect"}


class UnknownEvent(ValueError):
    """The row has a type or a field that this release does not know, and so cannot honour."""


def encode(event: ev.Event) -> str:
    row = {name: value for name, value in values_of(event).items() if value is not None}
    del row["run_id"], row["seq"]  # The store itself knows these.
    return dumps({"type": event.type, **row}).decode()


def decode(row: str, run_id: str, seq: int) -> ev.Event:
    data = loads(row)
    data["run_id"], data["seq"] = run_id, seq
    return _event_of(data)


def from_dict(data: dict[str, Any]) -> ev.Event:
    """Read what `Event.to_dict` made, in this format or an older one."""
    return _event_of(dict(data))


def _event_of(data: dict[str, Any]) -> ev.Event:
    for old, new in _RENAMED_IN_FORMAT_2.items():
        if old in data:
            data[new] = data.pop(old)
    name = data.pop("type")
    if name not in STORED:
        raise UnknownEvent(f"the type {name!r:.40}")
    return build(STORED[name], data)


def build(kind: type[T], data: dict[str, Any]) -> T:
    """Make a dataclass of its JSON, with the tuples and dataclasses inside it."""
    names, readers = _layout(cast(Hashable, kind))
    if not data.keys() <= names:
        raise UnknownEvent(f"the field {min(data.keys() - names)!r:.40}")
    for name, read in readers.items():
        if data.get(name) is not None:
            data = {**data, name: read(data[name])}
    return kind(**data)


@cache
def _layout(kind: Any) -> tuple[set[str], dict[str, Callable[[Any], Any]]]:
    readers = {each.name: reader for each in fields(kind) if (reader := _reader(each.type))}
    return {each.name for each in fields(kind)}, readers


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    """How to make a value of this type from JSON, unless JSON gives that type already."""
    if isinstance(kind, UnionType):
        return _reader(next(option for option in get_args(kind) if option is not NoneType))
    if get_origin(kind) is tuple:
        item = _reader(get_args(kind)[0])
        return (lambda items: tuple(map(item, items))) if item else tuple
    if isinstance(kind, type) and is_dataclass(kind):
        return lambda data: build(kind, data)
    return None
