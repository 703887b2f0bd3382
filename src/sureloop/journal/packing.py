"""Keeping a run's calls and events as text until they are read.

Python's garbage collector stops the whole program for as long as it takes to visit every object,
which is over a second for a list of 100,000 whole runs. It does not visit text.
"""

from typing import TYPE_CHECKING, Any

from sureloop.calls import Call
from sureloop.codec import from_stored, to_stored
from sureloop.events import Event
from sureloop.journal.format import decode, encode
from sureloop.text import loads


class Packable:
    """The base of `Run`. A packed run gives the same values as any other."""

    __slots__ = ("__weakref__", "_call_rows", "_event_rows")

    if not TYPE_CHECKING:  # Type checkers would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            """Python calls this only for an attribute that is not set."""
            if name == "calls":
                value = _calls_of(self._call_rows)
            elif name == "events":
                value = _events_of(self._event_rows, self.id)
            else:
                return object.__getattribute__(self, name)  # It raises the usual error.
            object.__setattr__(self, name, value)
            return value


def pack(run: Any) -> None:
    """Pack a run and its children, before anybody else has seen them."""
    object.__setattr__(run, "_call_rows", tuple(map(to_stored, run.calls)))
    object.__setattr__(run, "_event_rows", tuple(map(encode, run.events)))
    object.__delattr__(run, "calls")
    object.__delattr__(run, "events")
    for child in run.children:
        pack(child)


def _calls_of(rows: tuple[str, ...]) -> tuple[Call, ...]:
    return tuple(from_stored(Call, loads(row)) for row in rows)


def _events_of(rows: tuple[str, ...], run_id: str) -> tuple[Event, ...]:
    return tuple(decode(row, run_id, seq) for seq, row in enumerate(rows, 1))
