"""Driving a run from the command line: showing its progress, and asking about what waits."""

import asyncio
import contextlib
import contextvars
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import typer

from sureloop import Agent, DecisionError, Pending, Run, UnknownRun, clock
from sureloop import events as ev
from sureloop.cli.loading import demo_of, user_of
from sureloop.cli.options import Exit, field_value, login
from sureloop.cli.output import (
    Part,
    ask,
    can_ask,
    choose,
    confirm,
    console,
    note,
    one_line,
    safe_answer,
    say,
    say_answer,
    say_error,
    say_json,
    styled,
    wrap,
)
from sureloop.cli.status import (
    Commands,
    answer_text,
    batch_of,
    duration,
    exit_code,
    has_result,
    run_json,
    say_pending,
    say_status,
)
from sureloop.lowlevel import (
    CallState,
    Observer,
    State,
    cancel_means_stop,
    has_approved,
    keywords,
    new_run_id,
    run_sync,
)
from sureloop.text import as_text

if TYPE_CHECKING:
    from rich.console import RenderableType

SHORT_TIMER_SECONDS = 60  # A person at the terminal would rather wait this long than come back.
RESULT_LINES = 4
LINE_CHARS = 200  # The width when there is no terminal.

Verb = Coroutine[Any, Any, Run[Any]]


class Interrupted(typer.Exit):
    """Ctrl-C, after the person has been told how to continue."""

    def __init__(self) -> None:
        super().__init__(Exit.INTERRUPTED)


class Session:
    """The result goes to standard output. Progress and questions go to `file`."""

    chatting = False  # In a chat, words typed at a question steer the run, and JSON is one line.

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
        self.deciding: dict[str, Any] = {"by": self.by, "drive": drive}
        self.file = file or sys.stderr
        self.interactive = can_ask() and self.file.isatty() and not as_json
        self._signal: int | None = None
        self.demo = demo_of(agent)
        self.progress = Progress(self.file, steps=not as_json and (not self.demo or self.demo.live))
        self.agent = agent.using(on_event=[*agent.observers, self.progress])

    def start(
        self,
        verb: Callable[..., Verb],
        *args: Any,
        user: str | None,
        run_id: str | None = None,
        **options: Any,
    ) -> Run[Any]:
        """Start a run with `self.agent.run` or `.call`, and take it as far as it goes here."""
        run_id = new_run_id() if run_id is None else run_id
        started = verb(*args, user=user_of(self.agent, user), run_id=run_id, **options)
        return self.decide_pending(self.wait_for(run_id, started))

    def exit_with(self, run: Run[Any]) -> NoReturn:
        self.show(run)
        raise typer.Exit(exit_code(run))

    def wait_for(self, run_id: str, verb: Verb) -> Run[Any]:
        """Wait for one verb of `self.agent`, and show its progress."""
        with self._interruptible(run_id), self.progress.shown():
            return run_sync(self._stopped_by_ctrl_c(verb))

    async def _stopped_by_ctrl_c(self, verb: Verb) -> Run[Any]:
        """Ctrl-C stops the run until it is resumed, whereas SIGTERM leaves it to be recovered."""
        # Which of the two it is becomes known only later, so we keep hold of the task's context.
        context, stack = contextvars.copy_context(), contextlib.ExitStack()
        task = asyncio.create_task(verb, context=context)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            context.run(stack.enter_context, cancel_means_stop(self._signal == signal.SIGINT))
            task.cancel()
            await asyncio.wait([task])
            context.run(stack.close)
            raise

    def decide_pending(self, run: Run[Any]) -> Run[Any]:
        """Take each decision that can be taken here, in order."""
        tried: dict[str, list[Pending]] = defaultdict(list)  # An item can change and keep its id.

        def is_untried(item: Pending) -> bool:
            # A quorum needs other people, so nobody is asked twice.
            approved = item.kind == "approval" and has_approved(self.by, item)
            return not approved and item not in tried[item.id]

        while run.status == "waiting" and (item := next(filter(is_untried, run.pending), None)):
            tried[item.id].append(item)
            with self._interruptible(run.id):
                verb = None if item.expired else self.decision(run, item)
            if verb:
                try:
                    run = self.wait_for(run.id, verb)
                except DecisionError as error:  # Too late, a refused edit, or the wrong person.
                    say_error(error)
                    run = self.agent.get_sync(run.id)
                    if self.interactive and not self.yes:
                        tried[item.id].pop()
            if item.expired and self.drive and item in run.pending:
                run = self.wait_for(run.id, self.agent.resume(run.id))
            elif self.interactive and item.needs_person and not verb:
                break
        return run

    def decision(self, run: Run[Any], item: Pending) -> Verb | None:
        """What to do about a waiting call, or None to leave it."""
        agent, ids = self.agent, (run.id, item.id)
        # A duplicate always needs a person who has seen the warning.
        if self.yes and item.kind == "approval" and not item.duplicate_of:
            return agent.approve(*ids, **self.deciding)
        if not (self.interactive and item.needs_person):
            left = (item.expires_at or 0) - clock.now()
            if self.interactive and item.kind == "timer" and left <= SHORT_TIMER_SECONDS:
                note((f"  Waiting {duration(left)}. Ctrl-C leaves the run asleep.", "dim"))
                while not item.expired:
                    time.sleep(0.1)
            return None
        say_pending(run, item, self.file)
        if item.kind == "handoff":
            text = ask("  └ Your answer (Enter to answer later): ")
            return agent.answer(*ids, text, **self.deciding) if text else None
        others = sum(other.needs_person for other in run.pending) - 1
        more = f" ({others} more after this)" if others else ""
        if item.kind == "approval":
            return self._ask_approval(run, item, f"  └ Approve{more}?")
        choice = choose(f"  └ Look it up. Did it happen{more}?", "yes", "no", "later")
        happened = choice == "yes"
        return None if choice == "later" else agent.settle(*ids, happened=happened, **self.deciding)

    def _ask_approval(self, run: Run[Any], item: Pending, question: str) -> Verb | None:
        agent, ids, batch = self.agent, (run.id, item.id), batch_of(run)
        hints = {
            "edit": item.editable and "[e]dit the values",
            "all": item in batch and batch[1:] and f"approve [a]ll {len(batch)}",
            "always": item.standing and "al[w]ays approve this tool",
        }
        more = {choice: hint for choice, hint in hints.items() if hint}
        if more:
            say(("  │ ", "yellow"), f"You can also {', or '.join(more.values())}.", file=self.file)
        while True:
            choice = choose(question, "yes", "no", "later", more=more, free_text=self.chatting)
            match choice:
                case "later":
                    return None
                case "yes" | "always":
                    return agent.approve(*ids, always=choice == "always", **self.deciding)
                case "no":
                    reason = ask("    Reason (optional): ") or ""
                    return agent.reject(*ids, reason=reason, **self.deciding)
                case "edit":
                    if edit := _ask_for_edit(item):
                        return agent.approve(*ids, args=edit, **self.deciding)
                case "all":
                    if self.confirm(run, [other for other in batch if other != item], len(batch)):
                        return agent.approve(run.id, [each.id for each in batch], **self.deciding)
                    say_pending(run, item, self.file)
                case _:
                    return agent.steer(run.id, choice, **self.deciding)

    def confirm(self, run: Run[Any], unseen: Sequence[Pending], total: int) -> bool:
        """Ask once about several approvals, after showing those that have not been shown."""
        for item in unseen:
            say_pending(run, item, self.file)
        return confirm(f"  └ Approve {f'all {total}' if total > 1 else 'it'}?")

    def show(self, run: Run[Any]) -> None:
        """Print the answer, or else the run's status."""
        if self.as_json:
            say_json(run_json(run), indent=None if self.chatting else 2)
            return
        if self.file.isatty() or self.file is sys.stdout:
            say(file=self.file)
        text = self.demo.present(run) if self.demo else None
        if text or has_result(run):
            say_answer(text or answer_text(run))
        if not has_result(run):
            say_status(run, self.commands, sys.stdout)

    @contextlib.contextmanager
    def _interruptible(self, run_id: str) -> Iterator[None]:
        def interrupt(number: int, _: object) -> None:
            self.progress.interrupted, self._signal = True, number
            raise KeyboardInterrupt

        before = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except KeyboardInterrupt:
            say("\nInterrupted.", file=self.file)
            with contextlib.suppress(UnknownRun):  # It had not started.
                self.show(self.agent.get_sync(run_id))
            if self._signal == signal.SIGTERM:  # This ends a chat too.
                raise
            raise Interrupted from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _ask_for_edit(item: Pending) -> dict[str, Any]:
    edit = {}
    for name in item.editable:
        if (text := ask(f"    New {one_line(name)} (Enter keeps it): ")) is None:
            return {}
        if text:
            edit[name] = field_value(text, item.args.get(name))
    return edit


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
        lead = f"{'  ' * (state.started.depth + 1)}{child}{max(step, 1)} "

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
                via = "deferred" if event.via == "complete" else event.via
                verdict = f"{outcome} {via} result".strip() if via else outcome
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
            case ev.Steered():
                line("•", "cyan", "steered", f"by {event.by}")
                detail = event.text
            case ev.Retried():
                line("↻", "yellow", "model", f"again in {event.delay:.1f} s")
                detail = event.cause
            case ev.Shortened() | ev.Summarized():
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
