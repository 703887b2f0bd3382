"""Printing. All text is escaped here, so no control character reaches a terminal."""

import functools
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from sureloop.text import dumps, visible

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Part = str | tuple[str, str]  # Text, perhaps with a rich style. It is never read as markup.

_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@functools.cache
def console(file: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=file, markup=False, emoji=False, highlight=False)


def styled(*parts: Part) -> "Text":
    from rich.text import Text

    return Text.assemble(*((visible(text), style) for text, style in map(_pair, parts)))


def say(*parts: Part, file: TextIO | None = None, end: str = "\n") -> None:
    """Print a line, by default to standard output. Styles apply only on a terminal."""
    file = file or sys.stdout
    if file.isatty():
        console(file).print(styled(*parts), end=end, soft_wrap=True)
    else:
        print(visible(_plain(parts)), file=file, end=end, flush=True)


def note(*parts: Part) -> None:
    """Print a line that is not the command's result, to standard error."""
    say(*parts, file=sys.stderr)


def prose(text: str) -> str:
    """Spell out only what steers a terminal. An answer needs its joiners and no-break spaces."""
    return _STEERING.sub(lambda match: visible(match[0]), text.replace("\r\n", "\n"))


def say_answer(text: str) -> None:
    print(prose(text), flush=True)


def say_wrapped(label: Part, text: Part, file: TextIO | None = None, *, margin: Part = "") -> None:
    """Print one whole line of text after a label. On a terminal it wraps under itself."""
    file = file or sys.stdout
    (label, label_style), (text, style) = _pair(label), _pair(text)
    used = len(_plain([margin, label]))
    for piece in wrap(
        one_line(text), max(console(file).width - used, 20) if file.isatty() else None
    ):
        say(margin, (label, label_style), (piece, style), file=file)
        label = " " * len(label)


def say_error(problem: object) -> None:
    note(("Error: ", "bold red"), str(problem))


def say_json(value: Any, *, indent: int | None = 2) -> None:
    """Print JSON, in ASCII so that it is exact and safe on a terminal. Dataclasses are objects."""
    print(json.dumps(json.loads(dumps(value)), indent=indent), flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Print aligned columns, one line a row. On a terminal, the last is cut off at the edge."""
    table: list[Sequence[Part]] = [[(title, "bold") for title in header], *rows]
    cells = [[(one_line(text), style) for text, style in map(_pair, row)] for row in table]
    widths = [max(len(text) for text, _ in column) + 2 for column in zip(*cells, strict=True)]
    widths[-1] = 0
    for row in cells:
        line = [
            (text.ljust(width), style) for (text, style), width in zip(row, widths, strict=True)
        ]
        if sys.stdout.isatty():
            console(sys.stdout).print(styled(*line), no_wrap=True, overflow="ellipsis")
        else:
            print(_plain(line))


def one_line(text: str, limit: int | None = None) -> str:
    """Text that cannot pass itself off as further lines of ours."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def wrap(line: str, width: int | None) -> list[str]:
    """Break a line after spaces where there are any. The pieces join up to exactly the line."""
    if width is None or len(line) <= width:
        return [line]
    return re.findall(rf".{{1,{width}}}$|.{{1,{width - 1}}} |.{{{width}}}", line)


def _pair(part: Part) -> tuple[str, str]:
    return (part, "") if isinstance(part, str) else part


def _plain(parts: Iterable[Part]) -> str:
    return "".join(_pair(part)[0] for part in parts)
