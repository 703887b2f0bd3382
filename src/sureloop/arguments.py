"""Checks of what callers pass to the public API. Each failure is a `UsageError`."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from datetime import datetime
from types import NoneType
from typing import Any, get_args

from pydantic import BaseModel

from sureloop.errors import UsageError
from sureloop.limits import MAX_NESTING, MAX_TEXT_CHARS
from sureloop.text import MASK, as_text, clean, dumps, require_id
from sureloop.values import values_of

Time = datetime | float


def check_types(**given: tuple[object, Any]) -> None:
    """Check each argument against a class or a union, as in `limit=(limit, int | None)`."""
    for name, (value, kind) in given.items():
        kinds = get_args(kind) or (kind,)
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
            wanted = " or ".join("None" if each is NoneType else each.__name__ for each in kinds)
            raise UsageError(f"{name} must be {wanted}, not {type(value).__name__}.")


def flags(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be True or False.")


def optional_ids(**values: object) -> None:
    for name, value in values.items():
        if value is not None:
            require_id(name, value)


def strings(**values: object) -> None:
    """Check values that are only looked up, so that any text is harmless."""
    for name, value in values.items():
        if not isinstance(value, str | None):
            raise UsageError(f"{name} must be a string, not {type(value).__name__}.")


def count(name: str, value: object) -> None:
    if type(value) is not int or value < 0:
        raise UsageError(f"{name} must be a whole number, 0 or more.")


def page(limit: object, offset: object) -> None:
    count("limit", 0 if limit is None else limit)
    count("offset", offset)


def one_of(name: str, value: object, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise UsageError(f"{name} is one of: {', '.join(get_args(choices))}.")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value


def unix_time(name: str, value: Time | None) -> float | None:
    """A datetime without a zone is in local time, as everywhere in Python."""
    if value is None:
        return None
    try:
        if isinstance(value, datetime):
            return value.timestamp()
        if is_number(value):
            return float(value)
    except (OverflowError, ValueError):
        raise UsageError(f"{name} is out of range. Give a time after the year 1.") from None
    raise UsageError(f"{name} must be a datetime or a Unix time, not {type(value).__name__}.")


def text(name: str, value: object, *, required: bool = False) -> str:
    if not isinstance(value, str) or (required and not value.strip()):
        raise UsageError(f"{name} is empty or is not text. Give a string with words in it.")
    if len(value) > MAX_TEXT_CHARS:
        raise UsageError(f"{name} is longer than {MAX_TEXT_CHARS:,} characters. Shorten it.")
    return clean(value)


def plain_json(name: str, value: object, max_chars: int = MAX_TEXT_CHARS) -> Any:
    """The value as it will read back from the store."""
    if value is None:
        return None
    try:
        encoded = dumps(value, inf_nan_mode="constants").decode()
        if len(encoded) > max_chars:
            raise UsageError(f"{name} is longer than {max_chars:,} characters as JSON. Shorten it.")
        data = json.loads(encoded, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (TypeError, ValueError, RecursionError):
        raise UsageError(
            f"{name} must be plain JSON with finite numbers. Live objects go in deps."
        ) from None
    if nesting(data) > MAX_NESTING:
        raise UsageError(f"{name} is nested more than {MAX_NESTING} deep. Flatten it.")
    return data


def call_args(args: object) -> Any:
    """A call's arguments, or an edit of them, as JSON."""
    data = plain_json("args", args)
    if MASK in as_text(data) and _may_hold_secret(args):  # The tool would get only the mask.
        raise UsageError(
            "args holds a secret value. Give its get_secret_value(), which the journal will store."
        )
    return data


def _may_hold_secret(value: Any) -> bool:
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = values_of(value)
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        return any(map(_may_hold_secret, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Iterator) or hasattr(value, "get_secret_value")


def nesting(data: Any) -> int:
    depth, level = 0, [data]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth
