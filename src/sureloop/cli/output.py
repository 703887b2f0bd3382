"""Printing, and asking at the terminal. All text is escaped here before it is printed."""

import csv
import functools
import json
import os
import re
import select
import sys
import termios
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from sureloop.text import as_text, dumps, visible

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Part = str | tuple[str, str]  # Text, perhaps with a rich style. It is never read as markup.

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SPREADSHEET_VALUE = re.compile(r"\s*([-=+@\uff1d\uff0b\uff0d\uff20]|[\d.,/-]+([eE]\d+)?\s*$)")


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


def safe_answer(text: str) -> str:
    """Escape only what controls a terminal. An answer needs its joiners and no-break spaces."""
    return _CONTROL.sub(lambda match: visible(match[0]), text.replace("\r\n", "\n"))


def say_answer(text: str) -> None:
    print(safe_answer(text), flush=True)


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
    """Print aligned columns. On a terminal, the last column is cut off at the edge."""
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


def say_csv(rows: Iterable[Sequence[object]]) -> None:
    """Print UTF-8 CSV in which a spreadsheet takes no text for a formula or a number."""

    def cell(value: object) -> object:
        if type(value) in (int, float):
            return value
        text = "" if value is None else one_line(as_text(value))
        return f"'{text}" if _SPREADSHEET_VALUE.match(text) else text

    with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def one_line(text: str, limit: int | None = None) -> str:
    """Escape line breaks too, so that the text cannot imitate lines of our output."""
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


def can_ask() -> bool:
    """Whether somebody is there to see a question, and to type."""
    return os.isatty(0) and sys.stderr.isatty()


def ask(prompt: str) -> str | None:
    """Read a line at the terminal, or None at Ctrl-D."""
    # A stray "y" must not answer a question that had not yet been shown.
    ended = False
    while not ended and select.select([0], [], [], 0)[0]:
        ended = not os.read(0, 4096)
    termios.tcflush(0, termios.TCIFLUSH)
    say(prompt, file=sys.stderr, end="")
    # Python would miss a Ctrl-C that arrives just before it blocks, so it blocks only briefly.
    while not ended and not select.select([0], [], [], 0.1)[0]:
        pass
    if not ended and (line := sys.stdin.buffer.readline()):
        return line.decode(sys.stdin.encoding, errors="replace").strip()
    note()
    return None


def choose(question: str, *choices: str, more: Iterable[str] = (), free_text: bool = False) -> str:
    """Ask until one is chosen, by name or by its letter. Ctrl-D picks the last of `choices`.

    `more` are choices that the caller has explained. With `free_text`, anything else is returned
    as typed, unless it looks like a mistyped choice.
    """
    menu = " / ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
    letters = {choice: "w" if choice == "always" else choice[0] for choice in (*choices, *more)}
    while (typed := ask(f"{question} {menu}: ")) is not None:
        for choice, letter in letters.items():
            if typed.lower() in (choice, letter):
                return choice
        if free_text and not re.fullmatch("[A-Za-z]*[.!]?", typed):
            return typed
    return choices[-1]


def confirm(question: str) -> bool:
    return choose(question, "yes", "no") == "yes"
