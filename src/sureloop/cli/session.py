"""Driving a run from the command line, with a person at hand or without."""

import contextlib
import signal
import sys
from collections.abc import Coroutine, Iterator
from typing import Any, TextIO

import typer

from sureloop import Agent, DecisionError, Pending, Run, UnknownRun
from sureloop.cli.agents import demo_of, user_of
from sureloop.cli.asking import ask, can_ask, choose
from sureloop.cli.options import Exit, login
from sureloop.cli.output import say, say_answer, say_error, say_json
from sureloop.cli.progress import Progress
from sureloop.cli.standing import Commands, answer_text, run_json, say_pending, say_standing
from sureloop.lowlevel import new_run_id, run_sync

Verb = Coroutine[Any, Any, Run[Any]]


class Interrupted(typer.Exit):
    """Ctrl-C, once the person has been told how to go on."""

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
        self.attended = can_ask() and self.file.isatty() and not as_json
        self.demo = demo_of(agent)
        self.progress = Progress(self.file, steps=not as_json and (not self.demo or self.demo.live))
        self.agent = agent.using(on_event=[*agent.observers, self.progress])

    def start(
        self, text: str, user: str | None, run_id: str | None = None, **options: Any
    ) -> Run[Any]:
        """Start a run, and take it as far as it goes here."""
        run_id = new_run_id() if run_id is None else run_id
        verb = self.agent.run(text, user=user_of(self.agent, user), run_id=run_id, **options)
        return self.attend(self.do(run_id, verb))

    def do(self, run_id: str, verb: Verb) -> Run[Any]:
        """Wait for one verb of `self.agent`, and show its progress."""
        with self._interruptible(run_id), self.progress.shown():
            return run_sync(verb)

    def attend(self, run: Run[Any]) -> Run[Any]:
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
                    run = self.do(run.id, verb)
                except DecisionError as error:  # Too late, or this person may not decide.
                    say_error(error)
                    run = self.agent.get_sync(run.id)
            if item in run.pending and item.expired and self.drive:
                run = self.do(run.id, self.agent.resume(run.id))
            elif self.attended and not verb:
                break
        return run

    def decision(self, run: Run[Any], item: Pending) -> Verb | None:
        """What to do about a waiting call, or None to leave it."""
        agent, ids = self.agent, (run.id, item.id)
        how: dict[str, Any] = {"by": self.by, "drive": self.drive}
        # Doing something a second time always takes a person who has seen that it is one.
        if self.yes and item.kind == "approval" and not item.duplicate_of:
            return agent.approve(*ids, **how)
        if not self.attended:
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
        """Print the answer, or else how the run stands."""
        if self.as_json:
            say_json(run_json(run), indent=self.json_indent)
            return
        if self.file.isatty() or self.file is sys.stdout:
            say(file=self.file)
        text = self.demo.present(run) if self.demo else None
        if text or run.status == "done":
            say_answer(text or answer_text(run))
        if run.status != "done":
            say_standing(run, self.commands, sys.stdout)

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
