"""Values as a page shows them: the templates' filters. Nothing invisible stays so."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup, escape

from sureloop.text import as_text, shorten, visible


def exact(value: Any) -> Markup:
    """A value in full, with each character that would hide or reorder text spelled out."""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    marks = {ord(char): f'<mark class="unseen">{visible(char)}</mark>' for char in unseen(text)}
    return Markup(str(escape(text)).translate(marks))


def unseen(value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [char for char in set(text) if visible(char) != char]


def excerpt(value: Any, limit: int = 20_000) -> Markup:
    text = as_text(value)
    return exact(value if len(text) <= limit else shorten(text, limit))


def brief(args: dict[str, Any]) -> str:
    text = ", ".join(as_text(value) for value in args.values() if value not in (None, ""))
    return text if len(text) <= 120 else text[:120] + "…"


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


FILTERS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (exact, unseen, excerpt, brief, duration, money, moment)},
    "count": "{:,.0f}".format,
    "percent": "{:.0%}".format,
    "words": lambda name: name.replace("_", " "),
}
