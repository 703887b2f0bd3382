"""Events as the JSON that is stored: one row each, without the fields that are None.

Stored rows are never rewritten. A row of an older format is upgraded each time it is read.
"""

from typing import Any

from sureloop import events as ev
from sureloop.codec import UnknownName, from_stored, to_stored
from sureloop.text import loads

STORED: dict[str, type[ev.Event]] = {
    name: kind
    for name, kind in vars(ev).items()
    if isinstance(kind, type)
    and issubclass(kind, ev.Event)
    and kind not in (ev.Event, ev.CallEvent, ev.TextDelta, ev.TextDiscarded)
}
_RENAMED_IN_FORMAT_2 = {"marks": "fingerprints", "landed": "took_effect"}


def encode(event: ev.Event) -> str:
    fields = to_stored(event, omit=("run_id", "seq"))  # The store itself knows those two.
    return f'{{"type":"{event.type}",{fields[1:]}'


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
        raise UnknownName(f"the type {name!r:.40}")
    return from_stored(STORED[name], data)
