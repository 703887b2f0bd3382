"""Driving a run from the command line: showing its progress, and asking about what waits."""

import contextlib
import signal
import sys
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any, TextIO

import typer

from sureloop import Agent, DecisionError, Pending, Run, UnknownRun
from sureloop import events as ev
from sureloop.cli.loading import demo_of, user_of
from sureloop.cli.options import Exit, login
from sureloop.cli.output import (
    Part,
    ask,
    can_ask,
    choose,
    console,
    one_line,
    safe_answer,
    say,
    say_answer,
    say_error,
    say_json,
    styled,
    wrap,
)
from sureloop.cli.status import Commands, answer_text, run_json, say_pending, say_status
from sureloop.lowlevel import CallState, Observer, State, keywords, new_run_id, run_sync
from sureloop.text import as_text

if TYPE_CHECKING:
    from rich.console import RenderableType

RESULT_LINES = 4
LINE_CHARS = 200  # The width when there is no terminal.

Verb = Coroutine[Any, Any, Run[Any]]


class Interrupted(typer.Exit):
    """Ctrl-C, after the person has been told how to continue."""

    def __init__(self) -> None:
        super().__init__(Exit.INTERRUPTED)


class Session:
    """The result goes to standard output. Progress and questions go to `file`."""

    json_indent: int | None = 2

    def __init__(
        self,
        agent: Agent[Any],
        commands: Commands,
        *,
        by: str | None = None,
        yes: bool = False,
        as_json: bool = False,
        drive: bool = True,
        file: TextIO | None = None,
    ) -> None:
        self.commands, self.yes, self.as_json, self.drive = commands, yes, as_json, drive
        self.by = login() if by is None else by
        self.file = file or sys.stderr
        self.interactive = can_ask() and self.file.isatty() and not as_json
        self.demo = demo_of(agent)
        self.progress = Progress(self.file, steps=not as_json and (not self.demo or self.demo.live))
        self.agent = agent.using(on_event=[*agent.observers, self.progress])

    def start(
        self, text: str, user: str | None, run_id: str | None = None, **options: Any
    ) -> Run[Any]:
        """Start a run, and take it as far as it goes here."""
        run_id = new_run_id() if run_id is None else run_id
        verb = self.agent.run(text, user=user_of(self.agent, user), run_id=run_id, **options)
        return self.decide_pending(self.wait_for(run_id, verb))

    def wait_for(self, run_id: str, verb: Verb) -> Run[Any]:
        """Wait for one verb of `self.agent`, and show its progress."""
        with self._interruptible(run_id), self.progress.shown():
            return run_sync(verb)

    def decide_pending(self, run: Run[Any]) -> Run[Any]:
        """Take each decision that can be taken here, in order."""
        tried: list[Pending] = []
        while run.status == "waiting":
            item = next((item for item in run.pending if item not in tried), None)
            if item is None:
                break
            tried.append(item)
            with self._interruptible(run.id):
                verb = None if item.expired else self.decision(run, item)
            if verb:
                try:
                    run = self.wait_for(run.id, verb)
                except DecisionError as error:  # Too late, or this person may not decide.
                    say_error(error)
                    run = self.agent.get_sync(run.id)
            if item in run.pending and item.expired and self.drive:
                run = self.wait_for(run.id, self.agent.resume(run.id))
            elif self.interactive and not verb:
                break
        return run

    def decision(self, run: Run[Any], item: Pending) -> Verb | None:
        """What to do about a waiting call, or None to leave it."""
        agent, ids = self.agent, (run.id, item.id)
        how: dict[str, Any] = {"by": self.by, "drive": self.drive}
        # A duplicate always needs a person who has seen the warning.
        if self.yes and item.kind == "approval" and not item.duplicate_of:
            return agent.approve(*ids, **how)
        if not self.interactive:
            return None
        say_pending(run, item, self.file)
        if item.kind == "handoff":
            text = ask("  └ Your answer (Enter to answer later): ")
            return agent.answer(*ids, text, **how) if text else None
        more = f" ({len(run.pending) - 1} more after this)" if run.pending[1:] else ""
        if item.kind == "unknown_outcome":
            choice = choose(f"  └ Look it up. Did it happen{more}?", "yes", "no", "later")
            happened = choice == "yes"
            return None if choice == "later" else agent.settle(*ids, happened=happened, **how)
        choice = choose(f"  └ Approve{more}?", "yes", "no", "later")
        if choice == "no":
            return agent.reject(*ids, reason=ask("    Reason (optional): ") or "", **how)
        return agent.approve(*ids, **how) if choice == "yes" else None

    def show(self, run: Run[Any]) -> None:
        """Print the answer, or else the run's status."""
        if self.as_json:
            say_json(run_json(run), indent=self.json_indent)
            return
        if self.file.isatty() or self.file is sys.stdout:
            say(file=self.file)
        text = self.demo.present(run) if self.demo else None
        if text or run.status == "done":
            say_answer(text or answer_text(run))
        if run.status != "done":
            say_status(run, self.commands, sys.stdout)

    @contextlib.contextmanager
    def _interruptible(self, run_id: str) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            self.progress.interrupted = True
            raise KeyboardInterrupt

        before = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except KeyboardInterrupt:
            say("\nInterrupted.", file=self.file)
            with contextlib.suppress(UnknownRun):  # It had not started.
                self.show(self.agent.get_sync(run_id))
            raise Interrupted from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Progress(Observer):
    """Prints a line for each step. A terminal also gets a spinner and the reply so far.

    A pipe gets no streamed text, because a reply may still be withdrawn or sent back.
    """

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
        # The state may be ahead of the event, so take a call's step from the call itself.
        step = state.calls[event.call].step if isinstance(event, ev.CallEvent) else state.steps
        child = f"{state.started.agent} " if state.started.depth else ""
        lead = f"{'  ' * (state.started.depth + 1)}{child}{step} "

        def line(symbol: str, colour: str, name: str, verdict: str = "", args: str = "") -> None:
            name, verdict = one_line(name, 80), f"  {verdict}" if verdict else ""
            room = max(self._width() - len(lead + name + verdict) - 2, 20)
            parts: list[Part] = [(lead, "dim"), (f"{symbol} ", colour), (name, "bold")]
            say(*parts, one_line(args, room), (verdict, colour), file=self.file)

        detail: object = None
        match event:
            case ev.Finished():
                call = state.calls[event.call]
                outcome = "" if event.outcome == "ok" else event.outcome
                verdict = f"{outcome} {event.via} result".strip() if event.via else outcome
                symbol, colour = _SYMBOLS.get(event.outcome, ("✗", "red"))
                line(symbol, colour, call.tool, verdict, f"({_arguments(call)})")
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
            tail = safe_answer("".join(self._text)[-width * height :])
            lines = [piece for line in tail.split("\n") for piece in wrap(line, width)]
            return "\n".join(["", *lines[-max(height - 4, 1) :]])
        doing = ", ".join(attempt.tool for attempt in active) or "thinking"
        if self.interrupted and any(attempt.effect != "read" for attempt in active):
            doing = f"letting {doing} finish. Ctrl-C again leaves it in doubt."
        self._spinner.text = styled((one_line(doing, self._width() - 4), "dim"))
        return self._spinner


_SYMBOLS = {"ok": ("✓", "green"), "unknown": ("?", "yellow")}


def _arguments(call: CallState) -> str:
    args = call.view().args
    if not args and call.proposal.arguments.strip() != "{}":  # They were not a JSON object.
        return call.proposal.arguments
    return keywords(args)
