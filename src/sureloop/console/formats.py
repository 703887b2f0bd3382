"""The templates' filters, which turn values into what a page shows."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup, escape

from sureloop.text import RIGHT_TO_LEFT, as_text, deceptive

_RIGHT_TO_LEFT = re.compile(RIGHT_TO_LEFT)
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")')
_LINE = re.compile(r"([^\n]+)")
# Ordinary words for the names that the journal uses.
_WORDS = {
    "unknown": "in doubt",
    "unknown_outcome": "in doubt",
    "handoff": "hand-off",
    "cost_usd": "cost",
}


def written(value: Any) -> str:
    """A string with plain line ends, or anything else as indented JSON."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    return json.dumps(value, indent=2, ensure_ascii=False)


def spelled_out(text: str) -> Markup:
    """Escaped text, with each character that could deceive spelled out and highlighted."""
    parts, start = [], 0
    for at in deceptive(text):
        name = text[at].encode("unicode_escape").decode()
        parts += [escape(text[start:at]), f'<mark class="unseen">{name}</mark>']
        start = at + 1
    return Markup("".join([*parts, escape(text[start:])]))


def direction(text: str) -> str:
    """A browser goes by the first letter, which misreads Hebrew that starts with a brand name."""
    words = [word for word in text.split() if any(map(str.isalpha, word))]
    right_to_left = sum(1 for word in words if _RIGHT_TO_LEFT.search(word))
    return "rtl" if 2 * right_to_left > len(words) else "auto"


def exact(value: Any, limit: int | None = None) -> Markup:
    """A value, up to `limit` characters. Each line or JSON string reads in its own direction."""
    text = written(value)
    if limit is not None and len(text) > limit:
        text = text[:limit] + "…"
    if text.isascii() or not _RIGHT_TO_LEFT.search(text):
        return spelled_out(text)
    parts = (_LINE if isinstance(value, str) else _JSON_STRING).split(text)
    isolated = Markup('<bdi dir="{}">{}</bdi>')
    return Markup().join(
        isolated.format(direction(part), spelled_out(part)) if n % 2 else spelled_out(part)
        for n, part in enumerate(parts)
    )


def deceives(value: Any) -> bool:
    """Whether any string in a JSON value holds a character that could deceive."""
    if isinstance(value, dict):
        return deceives([*value, *value.values()])
    if isinstance(value, list):
        return any(map(deceives, value))
    return isinstance(value, str) and bool(deceptive(written(value)))


def brief(args: dict[str, Any]) -> Markup:
    """The first few values, each shortened, for one line."""
    values = [as_text(value) for value in args.values() if value not in (None, "")]
    return Markup(", ").join(exact(value, 80) for value in values[:4])


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours < 48:
        return f"{hours} h {minutes % 60} min" if hours else f"{minutes} min {int(seconds % 60)} s"
    return f"{hours // 24} days"


def money(dollars: float | None) -> str:
    if dollars is None:
        return "\N{EN DASH}"
    return f"${dollars:,.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def moment(at: float) -> Markup:
    """In UTC, until the page's script puts it in the reader's own time."""
    time = datetime.fromtimestamp(at, UTC)
    return Markup(f'<time datetime="{time.isoformat()}">{time:%d %b %Y, %H:%M} UTC</time>')


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def words(name: str) -> str:
    return _WORDS.get(name) or name.replace("_", " ")


FILTERS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (written, exact, deceives, brief, duration, money, moment)},
    "plural": plural,
    "words": words,
    "count": "{:,.0f}".format,
    "percent": "{:.0%}".format,
}
