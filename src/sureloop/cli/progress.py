"""A run as it happens: a line for each step, and on a terminal a spinner and the reply so far."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from sureloop import events as ev
from sureloop.cli.output import Part, console, one_line, prose, say, styled, wrap
from sureloop.lowlevel import CallState, Observer, State, keywords
from sureloop.text import as_text

if TYPE_CHECKING:
    from rich.console import RenderableType

RESULT_LINES = 4
LINE_CHARS = 200  # Where no terminal sets the width.


class Progress(Observer):
    """Only a terminal gets streamed text, since a reply may yet be withdrawn or sent back."""

    def __init__(self, file: TextIO, *, steps: bool) -> None:
        self.file, self.steps = file, steps
        self.wants_text = steps and file.isatty()
        self.interrupted = False
        self._text: list[str] = []
        self._active: dict[str, ev.Attempted] = {}

    def observe(self, event: ev.Event, state: State) -> None:
        match event:
            case ev.TextDelta():
                self._text.append(event.text)
            case ev.TextDiscarded() | ev.Answered():
                self._text = []
            case ev.Attempted() if not state.calls[event.call].child:
                self._active = self._active | {event.call: event}  # Another thread draws it.
            case ev.CallEvent():
                self._active = {k: v for k, v in self._active.items() if k != event.call}
            case ev.Replied() if event.reply.calls:
                self._text = []
        if self.steps and event.seq:
            self._describe(event, state)

    def _describe(self, event: ev.Event, state: State) -> None:
        # The state may be ahead of the event, so a call says for itself which step it is of.
        step = state.calls[event.call].step if isinstance(event, ev.CallEvent) else state.steps
        child = f"{state.started.agent} " if state.started.depth else ""
        lead = f"{'  ' * (state.started.depth + 1)}{child}{step} "

        def line(mark: str, colour: str, name: str, verdict: str = "", args: str = "") -> None:
            name, verdict = one_line(name, 80), f"  {verdict}" if verdict else ""
            room = max(self._width() - len(lead + name + verdict) - 2, 20)
            parts: list[Part] = [(lead, "dim"), (f"{mark} ", colour), (name, "bold")]
            say(*parts, one_line(args, room), (verdict, colour), file=self.file)

        detail: object = None
        match event:
            case ev.Finished():
                call = state.calls[event.call]
                outcome = "" if event.outcome == "ok" else event.outcome
                verdict = f"{outcome} {event.via} result".strip() if event.via else outcome
                mark, colour = _MARKS.get(event.outcome, ("✗", "red"))
                line(mark, colour, call.tool, verdict, f"({_arguments(call)})")
                detail = event.result
                if event.detail and event.outcome != "ok":
                    detail = f"{as_text(detail)} [{event.detail}]"
            case ev.Retrying():
                line("↻", "yellow", event.tool, f"{event.outcome}, again in {event.delay:.1f} s")
            case ev.Decided():
                line("•", "cyan", event.tool, f"{event.decision.replace('_', ' ')}, by {event.by}")
                detail = event.value or None
            case ev.Corrected():
                line("✗", "red", "answer", "sent back")
                detail = event.text
            case ev.Replied() if event.reply.calls and event.reply.text.strip():
                line("·", "dim", "", args=event.reply.text.strip())
            case ev.Shortened():
                line("·", "dim", "", args="The history was shortened to fit the model.")
        self._detail(" " * (len(lead) + 2), detail)

    def _detail(self, indent: str, detail: object) -> None:
        lines = [] if detail is None else as_text(detail).strip().split("\n")
        shown = lines if len(lines) <= RESULT_LINES else lines[: RESULT_LINES - 1]
        if len(shown) < len(lines):
            shown.append(f"… {len(lines) - len(shown):,} more lines")
        for text in shown:
            say((indent + one_line(text, self._width() - len(indent)), "dim"), file=self.file)

    def _width(self) -> int:
        return max(console(self.file).width, 40) if self.file.isatty() else LINE_CHARS

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Wrap the driving. What a tool prints goes with the progress, never with the answer."""
        self._text, self._active, self.interrupted = [], {}, False
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            if self.file.isatty():
                from rich.live import Live
                from rich.spinner import Spinner

                self._spinner = Spinner("dots", style="cyan")
                live = Live(
                    console=console(self.file),
                    get_renderable=self._render,
                    refresh_per_second=12,
                    transient=True,
                )
                stack.enter_context(live)
            yield

    def _render(self) -> "RenderableType":
        active = list(self._active.values())
        if self._text and not active:
            width, height = console(self.file).size
            tail = prose("".join(self._text)[-width * height :])
            lines = [piece for line in tail.split("\n") for piece in wrap(line, width)]
            return "\n".join(["", *lines[-max(height - 4, 1) :]])
        doing = ", ".join(attempt.tool for attempt in active) or "thinking"
        if self.interrupted and any(attempt.effect != "read" for attempt in active):
            doing = f"letting {doing} finish. Ctrl-C again leaves it in doubt."
        self._spinner.text = styled((one_line(doing, self._width() - 4), "dim"))
        return self._spinner


_MARKS = {"ok": ("✓", "green"), "unknown": ("?", "yellow")}


def _arguments(call: CallState) -> str:
    args = call.freeze().args
    if not args and call.proposal.arguments.strip() != "{}":  # They were not a JSON object.
        return call.proposal.arguments
    return keywords(args)
