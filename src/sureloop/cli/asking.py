"""Questions for the person at the terminal."""

import os
import select
import sys
import termios

from sureloop.cli.output import note, say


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
    # Python would miss a Ctrl-C that lands just before it blocks, so it blocks only briefly.
    while not ended and not select.select([0], [], [], 0.1)[0]:
        pass
    if not ended and (line := sys.stdin.buffer.readline()):
        return line.decode(sys.stdin.encoding, errors="replace").strip()
    note()
    return None


def choose(question: str, *choices: str) -> str:
    """Ask until one is chosen, by name or first letter. Ctrl-D is the last, so put a safe one."""
    menu = " / ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
    while (typed := ask(f"{question} {menu}: ")) is not None:
        for choice in choices:
            if typed.lower() in (choice, choice[0]):
                return choice
    return choices[-1]
