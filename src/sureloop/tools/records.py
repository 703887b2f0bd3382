"""Validated values as the plain JSON that is recorded and shown to a person."""

import base64
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import RootModel
from pydantic_core import to_jsonable_python

from sureloop.text import MASK, dumps
from sureloop.tools.fields import ABSENT, fields_of, has_fields, items_given, private_state
from sureloop.values import copy_json

AS_GIVEN = "(as given)"
SET_LATER = "(set when it runs)"


def record_of(
    value: Any,
    given: Any,
    is_evident: Callable[[type], bool],
    on_infinite: Callable[[], None] | None = None,
) -> Any:
    """Every field as it is. The user's serializers play no part, since they could hide one.

    An object that JSON cannot hold is shown as the JSON from which it was made. Its own text
    might be the same for two objects, or hold an address that differs on every validation.
    Where fields hide something, or their class is not evident, what was given is shown beside them.
    """
    return _Recorder(is_evident, on_infinite).plain(value, given)


@dataclass
class _Recorder:
    is_evident: Callable[[type], bool]
    on_infinite: Callable[[], None] | None
    hidden: int = 0  # Values that could not be shown, and are not yet explained by what was given.

    def plain(self, value: Any, given: Any = ABSENT) -> Any:
        if type(value) in (str, int, bool) or value is None:
            return value
        if isinstance(value, float) and not math.isfinite(value):
            if self.on_infinite:
                self.on_infinite()
            return str(value)
        if isinstance(value, RootModel):
            return self.plain(value.root, given)
        before = self.hidden
        record: Any
        if isinstance(value, dict):
            source = given if isinstance(given, dict) else {}
            named = ((key_text(self.plain(key)), item) for key, item in value.items())
            record = {key: self.plain(item, source.get(key, ABSENT)) for key, item in named}
        elif isinstance(value, list | tuple | deque):
            record = list(map(self.plain, value, items_given(value, given)))
        elif isinstance(value, set | frozenset):  # Its order differs between processes.
            record = sorted(map(self.plain, value), key=dumps)
        elif has_fields(value):
            record = {
                field.key: self.plain(getattr(value, name, None), field.given_in(given))
                for name, field in fields_of(type(value)).items()
            }
            self.hidden += not self.is_evident(type(value)) or bool(private_state(value))
        elif isinstance(value, Enum):
            record = self.plain(value.value, given)
        elif hasattr(value, "get_secret_value"):
            record = "" if value.get_secret_value() in ("", b"") else MASK
        elif (record := scalar_of(value)) is ABSENT:
            record = f"<{type(value).__name__}>"
            self.hidden += 1
        if self.hidden == before or given is ABSENT:
            return record
        self.hidden = before
        if not isinstance(record, dict):
            return copy_json(given)
        if not isinstance(given, dict):
            return record | {AS_GIVEN: copy_json(given)}
        changed = {
            key: copy_json(item)
            for key, item in given.items()
            if record.get(key) != item and MASK not in str(record.get(key))
        }
        return record | {AS_GIVEN: changed} if changed else record


def scalar_of(value: Any) -> Any:
    """The JSON for a date, a path or the like. `ABSENT` if Pydantic does not know the type."""
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, ZoneInfo):
        return str(value)
    if isinstance(value, Iterator):  # Reading it would leave nothing for the tool.
        return ABSENT
    try:
        return to_jsonable_python(value)
    except ValueError:
        return ABSENT


def key_text(key: Any) -> str:
    return key if isinstance(key, str) else dumps(key).decode()


def pin(given: Any, again: Any, record: Any, *, replace: bool = False) -> Any:
    """`given`, with the recorded value spelled out for each default that differs in `again`.

    With `replace`, a given value that now comes out differently is replaced in the same way.
    """
    if again == record:
        return given
    if all(isinstance(part, dict) for part in (given, again, record)):
        return given | {
            key: pin(given[key], again.get(key), item, replace=replace) if key in given else item
            for key, item in record.items()
            if again.get(key) != item and item != SET_LATER and key != AS_GIVEN
        }
    if _same_length(given, again, record):
        return [pin(*each, replace=replace) for each in zip(given, again, record, strict=True)]
    return record if replace else given


def without_notes(record: Any) -> Any:
    """A record without its notes of what was given, which older runs do not have."""
    if isinstance(record, dict):
        return {key: without_notes(item) for key, item in record.items() if key != AS_GIVEN}
    return list(map(without_notes, record)) if isinstance(record, list) else record


def repeatable_part(record: Any, again: Any, given: Any) -> Any:
    """`record`, with what was given in place of each value that a validator makes anew."""
    if record == again:
        return record
    if all(isinstance(part, dict) for part in (given, again, record)) and (
        record.keys() == again.keys()
    ):
        return {
            key: repeatable_part(item, again[key], given.get(key, ABSENT))
            for key, item in record.items()
        }
    if _same_length(given, again, record):
        return list(map(repeatable_part, record, again, given))
    return SET_LATER if given is ABSENT else copy_json(given)


def _same_length(*parts: Any) -> bool:
    return all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
