"""Events as the JSON that is stored: one row each, without the fields that are None."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, get_args, get_origin

from pydantic_core import PydanticSerializationError, SchemaSerializer, core_schema

from sureloop import events as ev
from sureloop.messages import Reply, ToolCall, Usage
from sureloop.text import dumps, loads

_POSITION = ("run_id", "seq")  # The store keeps these.
STORED: dict[str, type[ev.Event]] = {
    name: kind
    for name, kind in vars(ev).items()
    if isinstance(kind, type)
    and issubclass(kind, ev.Event)
    and kind not in (ev.Event, ev.CallEvent, ev.TextDelta, ev.TextDiscarded)
}


def encode(event: ev.Event) -> str:
    try:
        row = _serializer(event.type).to_json(event, exclude_none=True, warnings=False)
    except PydanticSerializationError:  # A lone surrogate, which `dumps` replaces.
        row = dumps({k: v for k, v in event.to_dict().items() if k not in ("type", *_POSITION)})
    return f'{{"type":"{event.type}",{row[1:].decode()}'


@cache
def _serializer(name: str) -> SchemaSerializer:
    """A TypeAdapter would do the same, but is slow to make, and a first run would wait for it."""
    return SchemaSerializer(_schema(STORED[name]))


def _schema(kind: Any) -> core_schema.CoreSchema:
    if get_origin(kind) is tuple:
        return core_schema.tuple_schema([_schema(get_args(kind)[0])], variadic_item_index=0)
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return core_schema.any_schema()
    left_out = _POSITION if issubclass(kind, ev.Event) else ()
    kept = [each for each in fields(kind) if each.name not in left_out]
    parts = [core_schema.dataclass_field(each.name, _schema(each.type)) for each in kept]
    arguments = core_schema.dataclass_args_schema(kind.__name__, parts)
    return core_schema.dataclass_schema(kind, arguments, [each.name for each in kept])


def decode(row: str, run_id: str, seq: int) -> ev.Event:
    data = loads(row)
    data["run_id"], data["seq"] = run_id, seq
    return _build(data)


def from_dict(data: dict[str, Any]) -> ev.Event:
    """Read what `Event.to_dict` made. Anything else is a KeyError or a TypeError."""
    return _build(dict(data))


def _build(data: dict[str, Any]) -> ev.Event:
    kind = STORED[data.pop("type")]
    if kind is ev.Replied:
        reply = data["reply"]
        calls = tuple(ToolCall(**call) for call in reply["calls"])
        data["reply"] = Reply(**{**reply, "calls": calls, "usage": Usage(**reply["usage"])})
    elif kind is ev.Delegated:
        data["pending"] = tuple(ev.Pending(**item) for item in data["pending"])
        data["usage"] = Usage(**data["usage"])
    return kind(**data)
