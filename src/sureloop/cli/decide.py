"""Commands that continue or end a recorded run."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from sureloop import DecisionError, Pending, Run, UsageError
from sureloop.cli import options as o
from sureloop.cli.loading import agent_for, existing_store, look_up, store_for, traced
from sureloop.cli.output import say_json
from sureloop.cli.session import Session, Verb
from sureloop.cli.status import Commands, batch_of, run_json, say_status, status_of
from sureloop.errors import InvalidResult, UnknownRef
from sureloop.events import Admitted, Wait
from sureloop.lowlevel import ref_key, run_sync

CallArg = Annotated[
    str | None,
    Argument(metavar="CALL", help="The call's id, or a unique prefix. Needed if several wait."),
]
NoDriveOpt = Annotated[
    bool, Option("--no-drive", help="Only record the decision, for a worker or server to act on.")
]

WOKEN = "A person ended the wait early."
_WHAT = {
    "approval": "approval to decide",
    "unknown_outcome": "write in doubt to settle",
    "handoff": "hand-off to answer",
    "timer": "timer to wake",
}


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

    def waiting(self, kind: Wait) -> list[Pending]:
        if items := [item for item in self.named.pending if item.kind == kind]:
            return items
        raise DecisionError(
            f"Run {self.named.id} has no {_WHAT[kind]}: it is {status_of(self.named)[0]}. "
            f"See: {self.commands.line('show', self.named.id)}"
        )

    def item_id(self, kind: Wait, prefix: str | None) -> str:
        """The id that the person named, or else that of the only item that they can mean."""
        run = self.named
        if prefix is None:
            if (items := self.waiting(kind))[1:]:
                self.refuse(f"{len(items)} calls are waiting")
            return items[0].id
        # An item gets a new id when it is edited, and the old one must still get its own error.
        ids = {call.id for member in run.tree() for call in member.calls}
        events = (event for member in run.tree() for event in member.events)
        ids |= {event.item for event in events if isinstance(event, Admitted) and event.item}
        matches = [each for each in ids if prefix and each.startswith(prefix)]
        if matches[1:]:
            raise UsageError(f"Several calls start with {prefix!r}. Give more of the id.")
        if not matches:
            waiting = ", ".join(item.id for item in run.pending) or "none"
            raise UsageError(f"Run {run.id} has no call {prefix!r}. Waiting: {waiting}.")
        return matches[0]

    def refuse(self, why: str) -> NoReturn:
        self.show(self.named)
        raise UsageError(f"Nothing was decided, because {why}. Give the call's id after the run's.")

    def finish(self, verb: Verb) -> NoReturn:
        self.exit_with(self.decide_pending(self.wait_for(self.root.id, verb)))


def approve(
    run: o.RunArg,
    call: CallArg = None,
    edits: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=VALUE", help="Change an editable value. May be repeated."),
    ] = None,
    every: Annotated[
        bool, Option("--all", help="Approve every waiting call, except duplicates.")
    ] = False,
    always: Annotated[
        bool, Option("--always", help="Also approve this tool's later calls in the conversation.")
    ] = False,
    yes: o.ConfirmedOpt = False,
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Approve a waiting call, and continue the run."""
    if every and (call is not None or edits):
        raise UsageError("--all takes no CALL and no --set. Approve that call on its own first.")
    s = RecordedSession(run, given, drive=not no_drive)
    items = [] if call is not None else [p for p in s.waiting("approval") if not p.expired]
    must_ask = items and s.interactive and not yes
    if must_ask and not (edits or every or always):
        s.exit_with(s.decide_pending(s.root))
    if every and items:
        items = batch_of(s.named) or s.refuse("only duplicates are waiting")
    ids = [item.id for item in items] if every and items else [s.item_id("approval", call)]
    if items and items[0].duplicate_of and not must_ask:
        s.refuse("the waiting call is a duplicate")
    args = _parse_edits(edits, s.named, ids[0]) if edits else None
    if args:  # The summary and the sources are about the values that are being replaced.
        items = [replace(p, args=p.args | args, summary=None, sources={}) for p in items]
    if must_ask and not s.confirm(s.root, items, len(items)):
        s.exit_with(s.root)
    chosen = ids if every else ids[0]
    s.finish(s.agent.approve(s.root.id, chosen, args=args, always=always, **s.deciding))


def _parse_edits(edits: list[str], run: Run[Any], item_id: str) -> dict[str, Any]:
    values = {call.id: call.args for member in run.tree() for call in member.calls}
    current = (values | {item.id: item.args for item in run.pending}).get(item_id, {})
    if not all("=" in edit for edit in edits):
        raise UsageError("--set takes FIELD=VALUE, as in --set cents=800.")
    pairs = (edit.split("=", 1) for edit in edits)
    return {name: o.field_value(text, current.get(name)) for name, text in pairs}


def reject(
    run: o.RunArg,
    call: CallArg = None,
    reason: Annotated[str, Option(metavar="TEXT", help="What the model is told.")] = "",
    every: Annotated[bool, Option("--all", help="Reject every waiting call.")] = False,
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Refuse a waiting call, and continue the run."""
    if every and call is not None:
        raise UsageError("Give either a CALL or --all.")
    s = RecordedSession(run, given, drive=not no_drive)
    items = s.waiting("approval") if every else []
    items = [item for item in items if not item.expired] or items  # Then the error says why.
    ids = [item.id for item in items] or s.item_id("approval", call)
    s.finish(s.agent.reject(s.root.id, ids, reason=reason, **s.deciding))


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
    s = RecordedSession(run, given, drive=not no_drive)
    ids = s.root.id, s.item_id("unknown_outcome", call)
    s.finish(s.agent.settle(*ids, happened=happened, result=o.json_or_text(result), **s.deciding))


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
    call_id = s.item_id("handoff", call)
    s.finish(s.agent.answer(s.root.id, call_id, text, **s.deciding))


def complete(
    ref: Annotated[str, Argument(metavar="REF", help="The deferred call's reference, or its key.")],
    result: Annotated[
        str | None, Argument(metavar="RESULT", help="The call's result, as JSON or text.")
    ] = None,
    error: Annotated[
        str | None, Option(metavar="TEXT", help="Say that it failed and changed nothing, and why.")
    ] = None,
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Give a deferred call its result, and continue the run."""
    store = store_for(given.store, given.spec)
    found = run_sync(store.calls_with([ref_key(None, ref)], 1))
    if not (calls := [json.loads(data) for rows in found.values() for data in rows]):
        raise UnknownRef(
            f"No call in {store.place} has the reference {ref!r}. See `sureloop show`."
        )
    s = RecordedSession(calls[0]["run_id"], given, drive=not no_drive)

    async def deliver() -> Run[Any]:
        try:
            return await s.agent.complete(ref, o.json_or_text(result), error=error, drive=s.drive)
        except InvalidResult as as_json:
            # A receipt such as 1042 reads as a JSON number, though the tool may return text.
            with suppress(InvalidResult):
                return await s.agent.complete(ref, result, drive=s.drive)
            raise as_json

    s.finish(deliver())


def wake(
    run: o.RunArg, call: CallArg = None, no_drive: NoDriveOpt = False, *, given: DecideOptions
) -> None:
    """End a run's timer early, and continue the run."""
    s = RecordedSession(run, given, drive=not no_drive)
    s.finish(s.agent.answer(s.root.id, s.item_id("timer", call), WOKEN, **s.deciding))


def steer(
    run: o.RunArg,
    text: Annotated[str, Argument(metavar="TEXT", help="What to add to the request.")],
    no_drive: NoDriveOpt = False,
    *,
    given: DecideOptions,
) -> None:
    """Correct a request. Calls that have not started are withdrawn."""
    s = RecordedSession(run, given, drive=not no_drive)
    s.finish(s.agent.steer(s.root.id, text, **s.deciding))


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
