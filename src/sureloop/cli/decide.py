"""Commands that continue or end a recorded run."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from sureloop import DecisionError, Run, UsageError
from sureloop.cli import options as o
from sureloop.cli.loading import agent_for, existing_store, look_up, store_for, traced
from sureloop.cli.output import say_json
from sureloop.cli.session import Session, Verb
from sureloop.cli.status import Commands, exit_code, run_json, say_status, status_of
from sureloop.events import Wait

CallArg = Annotated[
    str | None,
    Argument(metavar="CALL", help="The call's id, or a unique prefix. Needed if several wait."),
]
NoDriveOpt = Annotated[
    bool, Option("--no-drive", help="Only record the decision, for a worker or server to act on.")
]

_WHAT = {"approval": "approval", "unknown_outcome": "write in doubt", "handoff": "hand-off"}


@dataclass
class DecideOptions:
    """The options of the commands that continue a run."""

    by: o.ByOpt = None
    spec: o.AgentOpt = None
    model: o.ModelOpt = None
    store: o.StoreOpt = None
    as_json: o.JsonOpt = False
    trace: o.TraceOpt = None
    trace_content: o.TraceContentOpt = False


class RecordedSession(Session):
    """A session on a recorded run."""

    def __init__(
        self, prefix: str, given: DecideOptions, *, yes: bool = False, drive: bool = True
    ) -> None:
        found = look_up(store_for(given.store, given.spec), prefix)
        self.named, self.root = found.run, found.root
        changes = {name: getattr(given, name) for name in ("model", "trace", "trace_content")}
        agent = agent_for(found.origin, found.store, given.spec, **changes)
        commands = Commands(found.store, o.flags(agent=given.spec, **changes))
        super().__init__(agent, commands, by=given.by, as_json=given.as_json, yes=yes, drive=drive)

    def call(self, kind: Wait, prefix: str | None) -> str:
        """The id of the call that the person named, or else of the only one that they can mean."""
        run = self.named
        if prefix is not None:
            ids = [call.id for member in run.tree() for call in member.calls]
            matches = [call_id for call_id in ids if prefix and call_id.startswith(prefix)]
            if matches[1:]:
                raise UsageError(f"Several calls start with {prefix!r}. Give more of the id.")
            if not matches:
                waiting = ", ".join(item.id for item in run.pending) or "none"
                raise UsageError(f"Run {run.id} has no call {prefix!r}. Waiting: {waiting}.")
            return matches[0]
        items = [item for item in run.pending if item.kind == kind]
        if not items:
            raise DecisionError(
                f"Run {run.id} has no {_WHAT[kind]} to decide: it is {status_of(run)[0]}. "
                f"See: {self.commands.line('show', run.id)}"
            )
        if items[1:]:
            self.refuse(f"{len(items)} calls are waiting")
        return items[0].id

    def refuse(self, why: str) -> NoReturn:
        self.show(self.named)
        raise UsageError(f"Nothing was decided, because {why}. Give the call's id after the run's.")

    def finish(self, verb: Verb) -> NoReturn:
        self.leave(self.wait_for(self.root.id, verb))

    def leave(self, run: Run[Any]) -> NoReturn:
        run = self.decide_pending(run)
        self.show(run)
        raise typer.Exit(exit_code(run))


def approve(
    run: o.RunArg,
    call: CallArg = None,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Do not ask first. This approves no further call.")
    ] = False,
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Approve a waiting call, and continue the run."""
    s = RecordedSession(run, given, drive=not no_drive)
    open_now = [p for p in s.named.pending if p.kind == "approval" and not p.expired]
    if call is None and open_now and s.interactive and not yes:
        s.leave(s.root)
    call_id = s.call("approval", call)
    if call is None and open_now and open_now[0].duplicate_of:
        s.refuse("the waiting call is a duplicate")
    s.finish(s.agent.approve(s.root.id, call_id, by=s.by, drive=s.drive))


def reject(
    run: o.RunArg,
    call: CallArg = None,
    reason: Annotated[str, Option(metavar="TEXT", help="What the model is told.")] = "",
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Refuse a waiting call, and continue the run."""
    s = RecordedSession(run, given, drive=not no_drive)
    call_id = s.call("approval", call)
    s.finish(s.agent.reject(s.root.id, call_id, by=s.by, reason=reason, drive=s.drive))


def settle(
    run: o.RunArg,
    call: CallArg = None,
    happened: Annotated[bool, Option("--happened", help="The write took effect.")] = False,
    did_not_happen: Annotated[bool, Option("--did-not-happen", help="It did not.")] = False,
    result: Annotated[
        str | None, Option(metavar="VALUE", help="What the model is told, as JSON or text.")
    ] = None,
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Say whether a write in doubt happened, and continue the run."""
    if happened == did_not_happen:
        raise UsageError("Look the write up, then give either --happened or --did-not-happen.")
    value: Any = result
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(result or "")
    s = RecordedSession(run, given, drive=not no_drive)
    ids = s.root.id, s.call("unknown_outcome", call)
    s.finish(s.agent.settle(*ids, happened=happened, result=value, by=s.by, drive=s.drive))


def answer(
    run: o.RunArg,
    call: CallArg = None,
    text: Annotated[str | None, Argument(metavar="TEXT", help="The answer.")] = None,
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Answer a hand-off, and continue the run."""
    s = RecordedSession(run, given, drive=not no_drive)
    if text is None:
        call, text = None, call
    if text is None or text in (item.id for item in s.named.pending):
        raise UsageError('Give the answer last, in quotes: sureloop answer RUN [CALL] "TEXT".')
    call_id = s.call("handoff", call)
    s.finish(s.agent.answer(s.root.id, call_id, text, by=s.by, drive=s.drive))


def resume(
    run: o.RunArg, limit: o.LimitOpt = None, yes: o.YesOpt = False, *, given: DecideOptions
) -> None:
    """Continue a run after a crash, Ctrl-C, a model failure or a limit."""
    limits = o.parse_limits(limit)
    s = RecordedSession(run, given, yes=yes)
    s.finish(s.agent.resume(s.root.id, limits=limits))


def cancel(
    run: o.RunArg,
    by: o.ByOpt = None,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
) -> None:
    """End a run. A write that has started finishes."""
    found = look_up(existing_store(store), run)
    agent = traced(found.bare_agent(), trace, trace_content)
    result = agent.cancel_sync(found.run.id, by=o.login() if by is None else by)
    if result.status == "done":
        raise UsageError(f"Run {result.id} is already done, so there is nothing to cancel.")
    if as_json:
        say_json(run_json(result))
    else:
        say_status(result, found.commands(), sys.stdout)
