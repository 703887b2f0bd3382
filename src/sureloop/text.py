"""Text that is safe to store, send and show."""

import contextlib
import hashlib
import json
import re
from dataclasses import is_dataclass
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from sureloop.errors import UsageError
from sureloop.limits import MAX_ID_CHARS, MAX_SHOWN_CHARS
from sureloop.values import values_of

_NOT_PLAIN = re.compile(r"[^\n\t -~]+")
# Python counts these as printable, but they draw nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
RIGHT_TO_LEFT = r"[\u05d0-\u05f2\u0620-\u064a\u066e-\u06d3\u0710-\u08c9\ufb1d-\ufdff\ufe70-\ufefc]"
_JOINING = r"[\u0620-\u0dff\u1000-\u109f\u1820-\u18aa]"  # Arabic, Indic and similar scripts.
_UNSPACED = r"[\u0e01-\u0eff\u1000-\u109f\u1780-\u17b3\u17b6-\u17dd]"  # Thai, Lao, Burmese, Khmer.
_EMOJI = r"[\xa9\xae\u203c\u2049\u2122-\u27ff\u2900-\u2bff\u3030-\u3299\U0001f000-\U0001faff]"
# Where ordinary writing needs a character that would be suspect anywhere else.
_ORDINARY = "|".join(
    [
        r"[\xa0\u1680\u2000-\u2009\u202f\u205f\u3000]",  # Spaces that are wide enough to see.
        r"[\u0600-\u0605\u06dd\U0001f000-\U0001faff]",  # Arabic signs, and the newest emoji.
        rf"(?<={_JOINING})[\u200c\u200d]|\u200c(?={_JOINING})",
        rf"(?<={_UNSPACED})\u200b",
        rf"(?<={_EMOJI})[\ufe0e\ufe0f]|(?<=[0-9#*])\ufe0f(?=\u20e3)",
        rf"(?:(?<={_EMOJI})|(?<={_EMOJI}\ufe0f))\u200d(?={_EMOJI})",
        r"(?<=[\u3400-\u9fff])[\ufe00-\ufe02\U000e0100-\U000e011f]",  # A kanji's variant forms.
        r"(?<=[\u1820-\u18aa])[\u180b-\u180f]",  # And a Mongolian letter's.
    ]
)
_DIRECTION_MARKS = "\u200e\u200f\u061c"
# The flags of England, Scotland and Wales are spelled in invisible letters.
_FLAGS = "|".join(
    "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in f"gb{part}\x7f")
    for part in ("eng", "sct", "wls")
)

MASK = "**********"  # How Pydantic prints a secret.


def clean(text: str) -> str:
    """Replace lone surrogates, which no store or provider accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def dumps(value: Any, inf_nan_mode: Literal["null", "constants"] = "null") -> bytes:
    """Encode compact JSON, replacing lone surrogates as `clean` does."""
    try:
        return to_json(value, inf_nan_mode=inf_nan_mode)
    except (PydanticSerializationError, UnicodeError):
        text = json.dumps(value, ensure_ascii=False, default=_plain)
        return text.encode(errors="replace")


def loads(data: str | bytes) -> Any:
    """Decode JSON. The slower parser also takes a lone surrogate, which a model may send."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        return json.loads(data)


def digest(*parts: Any) -> str:
    """A key that stands for these values, and holds none of their text."""
    return hashlib.blake2b(dumps(parts), digest_size=16).hexdigest()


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


def shorten_middle(text: str, limit: int) -> str:
    """Keep `limit` characters, half from each end, and say so in between if that is not all."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit - limit // 2], text[len(text) - limit // 2 :]
    return f"{head}… [shortened: {limit:,} of {len(text):,} characters] …{tail}"


def text_of(error: BaseException) -> str:
    """What an exception that is meant for the model says, even if it cannot be printed."""
    with contextlib.suppress(Exception):
        if text := str(error):
            return clean(shorten(text, MAX_SHOWN_CHARS))
    return type(error).__name__


def deceptive(text: str) -> list[int]:
    """The positions of the characters that can hide or reorder text, or control a terminal.

    A joiner, space or direction mark is not among them where a language or an emoji needs it.
    """
    found = [
        at
        for part in _NOT_PLAIN.finditer(text)
        if not part[0].isprintable() or _BLANK.search(part[0])
        for at, char in enumerate(part[0], part.start())
        if not char.isprintable() or _BLANK.match(char)
    ]
    if not found:
        return found
    ordinary = re.compile(_ORDINARY)  # Compiled on first use, to keep the import quick.
    in_flags = {at for flag in re.finditer(_FLAGS, text) for at in range(*flag.span())}
    marks = _DIRECTION_MARKS if re.search(RIGHT_TO_LEFT, text) else ""
    return [
        at
        for at in found
        if not (ordinary.match(text, at) or at in in_flags or _is_lone(text, at, marks))
    ]


def _is_lone(text: str, at: int, marks: str) -> bool:
    """Whether this is one of `marks` and follows no other. A row of them could encode text."""
    return text[at] in marks and (at == 0 or text[at - 1] not in marks)


def visible(text: str) -> str:
    """Spell out each `deceptive` character, as in \\u202e. Tabs and newlines stay."""
    positions = deceptive(text)
    if not positions:
        return text
    chars = list(text)
    for at in positions:
        chars[at] = chars[at].encode("unicode_escape").decode()
    return "".join(chars)


def is_id(value: object) -> bool:
    """Whether a value may name a run, a user or the like, in a store, a log or a URL."""
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable()


def require_id(name: str, value: object) -> None:
    if not is_id(value):
        raise UsageError(f"{name} must be a string of 1 to {MAX_ID_CHARS} printable characters.")
