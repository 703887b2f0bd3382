"""Text that is safe to store, send and show."""

import contextlib
import json
import re
from dataclasses import is_dataclass
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from sureloop.errors import UsageError
from sureloop.limits import MAX_ID_CHARS, MAX_SHOWN_CHARS
from sureloop.values import values_of

_NOT_PLAIN = re.compile(r"[^\n\t -~]")
# Unicode counts these as printable, but they draw nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0e\uffa0"
    "\U000e0100-\U000e01ef]"
)


def clean(text: str) -> str:
    """Replace lone surrogates, which no store or provider accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def dumps(value: Any) -> bytes:
    """Encode compact JSON, replacing lone surrogates as `clean` does."""
    try:
        return to_json(value, inf_nan_mode="null")
    except (PydanticSerializationError, UnicodeError):
        text = json.dumps(value, ensure_ascii=False, default=_plain)
        return text.encode(errors="replace")


def loads(data: str | bytes) -> Any:
    """Decode JSON. The slower parser also takes a lone surrogate, which a model may send."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        return json.loads(data)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return values_of(value)
    return to_jsonable_python(value)


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else dumps(value).decode()


def shorten(text: str, limit: int) -> str:
    """Keep the first `limit` characters, and say so if that is not all."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]}… [shortened: {limit:,} of {len(text):,} characters]"


def text_of(error: BaseException) -> str:
    """What an exception that is meant for the model says, even if it cannot be printed."""
    with contextlib.suppress(Exception):
        if text := str(error):
            return clean(shorten(text, MAX_SHOWN_CHARS))
    return type(error).__name__


def visible(text: str) -> str:
    """Spell out control, invisible and direction-changing characters. Tabs and newlines stay."""

    def spell(match: re.Match[str]) -> str:
        char = match[0]
        shows = char.isprintable() and not _BLANK.match(char)
        return char if shows else char.encode("unicode_escape").decode()

    return _NOT_PLAIN.sub(spell, text)


def is_id(value: object) -> bool:
    """Whether a value may name a run, a user or the like, in a store, a log or a URL."""
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable()


def require_id(name: str, value: object) -> None:
    if not is_id(value):
        raise UsageError(f"{name} must be a string of 1 to {MAX_ID_CHARS} printable characters.")
