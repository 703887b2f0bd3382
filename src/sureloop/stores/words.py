"""How text is split into the words that search finds."""

import unicodedata
from collections.abc import Iterator
from typing import Any

from sureloop.text import loads

_LONGEST_WORD = 100  # The rest of a longer word is ignored, since an index limits its entries.
_UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class _Characters(dict[int, str]):
    """A table for `str.translate` that leaves only words and spaces."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        wide = unicodedata.east_asian_width(char) == "W"
        if not unicodedata.category(char).startswith(("L", "M", "N", "So")):
            char = " "
        elif wide or unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS):
            char = f" {char} "  # These scripts put no spaces between words, so each one counts.
        self[code] = char
        return char


_CHARACTERS = _Characters()


def _words(text: str) -> str:
    plain = unicodedata.normalize("NFKC", text).casefold().translate(_CHARACTERS)
    return " ".join([word[:_LONGEST_WORD] for word in plain.split()])


def words_of(data: str) -> str:
    """The words in a call's arguments and result, with a space before and after each."""
    call = loads(data)
    return f" {' | '.join(map(_words, _values([call.get('args'), call.get('result')])))} "


def _values(values: list[Any]) -> Iterator[str]:
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif value is not None:
            yield str(value)


def phrases_of(query: str) -> list[str]:
    """What `words_of` must contain to match. A term such as I-7 is a phrase of two words."""
    return [f" {words} " for term in query.split() if (words := _words(term))]


def labels(**fields: str | None) -> list[str]:
    """Index entries for the fields that calls are filtered by. No word looks like one."""
    return [
        f"{name}={value[:_LONGEST_WORD].replace(' ', '_')}"
        for name, value in fields.items()
        if value is not None
    ]
