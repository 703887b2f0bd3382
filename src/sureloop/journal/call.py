"""One call's progress, computed from its events.

A call is always at one stage. Each of its events is a move, and `MOVES` lists the stages from
which that move may be made. The journal refuses to append an event whose move is not allowed.

This is why a write cannot run twice. A tool starts only after an `Attempted` event has been
committed. For a "write" that event is the move "start", which is allowed only from "ready", and no
move leads from a later stage back to "ready". If the process dies, the call is still at "started",
and all that the next process can do is to record that its outcome is unknown.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

from pydantic_core import from_json

from sureloop import events as ev
from sureloop.calls import Call
from sureloop.events import Effect, Outcome, Pending, Wait
from sureloop.files import Attachment
from sureloop.messages import ToolCall
from sureloop.stores import Reservation
from sureloop.text import dumps

Stage = Literal[
    "proposed",  # Nothing has been checked.
    "approval",  # It passed the checks, and waits for people to approve.
    "ready",  # It may start when its turn comes, if it passes the checks again.
    "started",  # The intent is recorded, so the tool may be running or may have run.
    "delegated",  # A child run is carrying it out.
    "handoff",  # The tool changed nothing, and waits for a person's answer.
    "external",  # The tool accepted the work, and its result comes later.
    "timer",  # It waits for a time.
    "unknown_outcome",  # The write may or may not have happened.
    "closed",  # It has an outcome, and is not known to have changed anything.
    "disputed",  # It took effect after being reported as not done, so a person must be told.
    "took_effect",
]
WAITS: frozenset[str] = frozenset(get_args(Wait))
UNSTARTED: set[Stage] = {"proposed", "approval", "ready"}
UNDER_WAY: set[Stage] = {"started", "delegated", "external", "unknown_outcome"}
OPEN: set[Stage] = {*UNSTARTED, *UNDER_WAY, "handoff", "timer"}

# For each move: the stages from which it is allowed, and the stage to which it leads.
MOVES: dict[str, tuple[set[Stage], Stage]] = {
    "admit": ({"proposed", "ready"}, "ready"),
    "ask": ({"proposed", "ready"}, "approval"),
    "edit": ({"approval"}, "proposed"),
    "approve in part": ({"approval"}, "approval"),
    "approve": ({"approval"}, "ready"),
    "start": ({"ready"}, "started"),
    "retry": ({"started"}, "started"),  # Of a read, or of an idempotent call with the same key.
    "retry a write": (set(), "started"),
    "delegate": ({"ready"}, "delegated"),
    "hand off": ({"started"}, "handoff"),
    "defer": ({"started"}, "external"),
    "sleep": ({"started"}, "timer"),
    "doubt": (UNDER_WAY, "unknown_outcome"),
    "close": (OPEN, "closed"),
    "take effect": ({*UNDER_WAY, "handoff"}, "took_effect"),
    "take effect after all": ({"closed"}, "disputed"),
    "confirm": ({"unknown_outcome", "disputed"}, "took_effect"),
}

# The group of an independent tool is its name. These two groups are no tool's name.
CHILDREN = "child agents"  # Independent children, which run at the same time.
TIMERS = "timer waits"  # Calls of `wait`, the one read that holds the reads after it.

IN_DOUBT = "It was interrupted, and may or may not have taken effect."
DISPUTED = (
    "This was reported as not done, but it then took effect. What the run did or said after that "
    "report may be wrong. Settle it as having happened once you have checked."
)


@dataclass(eq=False, slots=True)
class CallState:
    """A call as the gate sees it. Only events change it."""

    proposal: ToolCall  # As it was first made.
    started: ev.Started  # Of its run.
    step: int
    position: int  # Among the calls of its run, from 0.
    at: float
    problem: str | None = None  # Why the reply that proposed it is unusable.
    stage: Stage = "proposed"
    changed: int = 0  # The position of the last event that changed it.
    since: float = 0  # When its present wait began.
    edit: ev.Proposed | None = None
    proposed_args: dict[str, Any] | None = None
    admitted: ev.Admitted | None = None
    effect: Effect | None = None
    group: str | None = None
    approved_by: tuple[str, ...] = ()  # Of the present values.
    decisions: tuple[ev.Decided, ...] = ()
    first_attempt: ev.Attempted | None = None
    attempts: int = 0
    failures: int = 0  # Attempts that were followed by a retry.
    uncertain_attempts: int = 0  # Attempts that may have taken effect, or may yet.
    running_until: float = 0  # When the attempt that is under way times out.
    question: str | None = None
    suspended: ev.Suspended | None = None
    outcome: Outcome | None = None
    result: Any = None
    files: tuple[Attachment, ...] = ()
    seconds: float = 0
    blocks: bool = False  # Later writes of its reply are skipped.
    partial: bool = False
    via: str | None = None
    detail: str | None = None
    delegated: ev.Delegated | None = None
    withdrawn: ev.Steered | None = None  # Its child run is to start nothing more.
    items: dict[str, Pending] = field(default_factory=dict)  # What it waits for, or its child does.
    item_changed: dict[str, int] = field(default_factory=dict)  # The same as `changed`, by item.
    reserved: dict[str, Reservation] = field(default_factory=dict)
    id: str = field(init=False)
    tool: str = field(init=False)
    _view: Call | None = None

    def __post_init__(self) -> None:
        self.id, self.tool = self.proposal.id, self.proposal.tool

    @property
    def arguments(self) -> str:
        return self.edit.arguments if self.edit else self.proposal.arguments

    @property
    def item(self) -> str:
        """The id that a decision must name."""
        return (self.admitted and self.admitted.item) or self.id

    @property
    def child(self) -> str | None:
        return self.admitted.child if self.admitted else None

    @property
    def open(self) -> bool:
        return self.stage in OPEN

    @property
    def waiting(self) -> Wait | None:
        if self.stage == "disputed":
            return "unknown_outcome"
        return cast(Wait, self.stage) if self.stage in WAITS else None

    @property
    def runnable(self) -> bool:
        """Whether it waits for nothing but its turn."""
        if self.stage == "delegated":
            return not self.items or (self.delegated and self.delegated.status) == "running"
        return self.stage in ("ready", "started")

    @property
    def withdrawable(self) -> bool:
        """Whether it can be given up, since its tool is not running and has changed nothing."""
        awaits_a_read = self.stage == "external" and self.effect == "read"
        return awaits_a_read or (self.open and self.stage not in UNDER_WAY)

    @property
    def took_effect(self) -> bool:
        return self.stage in ("took_effect", "disputed")

    @property
    def in_doubt(self) -> bool:
        started_write = self.stage == "started" and self.effect != "read"
        return self.stage == "unknown_outcome" or (started_write and self.uncertain_attempts > 0)

    @property
    def may_take_effect(self) -> bool:
        """False once it is known that the call changed nothing."""
        return self.stage != "closed" or self.partial

    @property
    def expires_at(self) -> float | None:
        """When its approval, granted or not, or its wait for a result or a time runs out."""
        if self.suspended and self.stage in ("external", "timer"):
            return self.suspended.until
        return self.admitted.expires_at if self.admitted and self.stage in UNSTARTED else None

    def expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at

    def allows(self, event: ev.CallEvent) -> bool:
        move = self._move(event)
        return move is None or self.stage in MOVES[move][0]

    def _move(self, event: ev.CallEvent) -> str | None:
        """The move that an event makes. None if it only adds information."""
        match event:
            case ev.Admitted():
                return "admit" if event.expires_at is None else "ask"
            case ev.Attempted() if not self.attempts:
                return "delegate" if self.child else "start"
            case ev.Attempted():
                return "retry a write" if "write" in (event.effect, self.effect) else "retry"
            case ev.Finished(took_effect=True):
                return "take effect after all" if self.stage == "closed" else "take effect"
            case ev.Finished():
                return "doubt" if event.outcome == "unknown" else "close"
            case ev.Decided(decision="approved"):
                quorum = (self.admitted and self.admitted.quorum) or 1
                enough = len({person(by) for by in (*self.approved_by, event.by)}) >= quorum
                return "approve" if enough else "approve in part"
            case ev.Decided():
                return "confirm" if event.decision == "happened" else "close"
            case ev.Proposed():
                return "edit"
            case ev.Retrying():
                return "retry"
            case ev.HandedOff():
                return "hand off"
            case ev.Suspended() if self.stage == "started":  # Or else its result came first.
                return "defer" if event.kind == "external" else "sleep"
        return None

    def apply(self, event: ev.CallEvent) -> None:
        move = self._move(event)
        match event:
            case ev.Admitted():
                if event.item and event.item != self.item:
                    self.approved_by = ()
                self.admitted, self.effect, self.group = event, event.effect, event.group
            case ev.Attempted():
                if not self.first_attempt:
                    self.first_attempt, self.at = event, event.at
                self.attempts, self.effect = event.attempt, event.effect
                if not self.child:  # A child keeps track of its own writes.
                    self.uncertain_attempts += 1
                    self.running_until = event.at + (event.timeout or 0)
            case ev.Finished():
                self.outcome, self.result = event.outcome, event.result
                self.files = event.files or ()
                self.blocks, self.partial = bool(event.blocks), bool(event.partial)
                self.effect, self.group = event.effect or self.effect, event.group or self.group
                self.via, self.detail, self.running_until = event.via, event.detail, 0
                self.seconds = event.at - self.at if self.attempts else 0
            case ev.Decided():
                self._decide(event)
            case ev.Proposed():
                self.proposed_args = self.proposed_args or self.view().args
                self.edit, self.approved_by = event, ()
            case ev.Retrying():
                self.failures, self.running_until = self.failures + 1, 0
                if event.answered:
                    self.uncertain_attempts -= 1
            case ev.HandedOff():
                self.question, self.uncertain_attempts, self.running_until = event.text, 0, 0
            case ev.Suspended():
                self.suspended, self.running_until = event, 0
            case ev.Delegated():
                self._hear_of_child(event)
        self._enter(MOVES[move][1] if move else self.stage, event)

    def end(self, outcome: Outcome, text: str, cause: ev.Event) -> None:
        """Give the call an outcome because of an event about its whole run, such as a cancel."""
        self.outcome, self.result = outcome, text
        self._enter("unknown_outcome" if outcome == "unknown" else "closed", cause)

    def _decide(self, event: ev.Decided) -> None:
        self.decisions += (event,)
        write = self.effect != "read"
        because = f" {event.value}" if event.value else ""
        match event.decision:
            case "approved":
                self.approved_by += (event.by,)
            case "rejected":
                self.outcome, self.result = "rejected", f"A person refused this call.{because}"
                self.blocks = write
            case "happened" if self.stage != "disputed":
                self.outcome, self.result, self.via = "ok", event.value, "settle"
            case "did_not_happen":
                self.outcome, self.via, self.blocks = "error", "settle", True
                self.result = f"A person found that it did not happen.{because}"
            case "answered":
                self.outcome, self.result, self.via = "ok", event.value, "answer"
                self.blocks = write

    def _hear_of_child(self, event: ev.Delegated) -> None:
        # Drivers and deciders both report on a child, and may overtake each other.
        if self.delegated and event.child_seq < self.delegated.child_seq:
            return
        self.delegated = event
        for item_id in list(self.items) if event.removed is None else event.removed:
            self.items.pop(item_id, None)
        for item in event.pending:
            self.items[item.id], self.item_changed[item.id] = item, event.seq

    def _enter(self, stage: Stage, cause: ev.Event) -> None:
        if stage != self.stage:
            self.stage, self.since = stage, cause.at
        self.changed, self._view = cause.seq, None
        if self.delegated and not self.open:  # Only the child's doubts still matter.
            self.items = {k: p for k, p in self.items.items() if p.kind == "unknown_outcome"}
        elif not self.delegated and (self.items or self.waiting):
            self.items = {self.item: self._pending(self.waiting)} if self.waiting else {}

    def _pending(self, kind: Wait) -> Pending:
        admitted = self.admitted
        assert admitted is not None
        asked = kind == "approval"
        return Pending(
            id=self.item,
            run_id=self.started.run_id,
            kind=kind,
            tool=self.tool,
            args=admitted.args,
            expires_at=self.expires_at,
            text=DISPUTED if self.stage == "disputed" else self.result or self.question,
            duplicate_of=admitted.duplicate_of,
            duplicate_run=admitted.duplicate_run,
            duplicate_at=admitted.duplicate_at,
            call=self.id,
            step=self.step,
            since=self.since,
            summary=admitted.summary,
            quorum=admitted.quorum or 1,
            approved_by=self.approved_by,
            editable=(asked and admitted.editable) or (),
            standing=asked and bool(admitted.standing),
            untrusted=bool(admitted.untrusted),
            sources=admitted.sources or {},
            ref=self.suspended.ref if self.suspended else None,
        )

    def view(self) -> Call:
        self._view = self._view or self._make_view()
        return self._view

    def _make_view(self) -> Call:
        args: Any = self.admitted.args if self.admitted else None
        if args is None:
            with contextlib.suppress(ValueError):  # JSON has no infinity, so 1e999 becomes null.
                args = from_json(dumps(from_json(self.arguments, allow_inf_nan=False)))
        ended_after_a_change = bool(not self.open and self.delegated and self.delegated.took_effect)
        return Call(
            id=self.id,
            step=self.step,
            tool=self.tool,
            args=args if isinstance(args, dict) else {},
            outcome=self.outcome,
            result=self.result,
            attempts=self.attempts,
            seconds=self.seconds,
            effect=self.effect,
            took_effect=self.took_effect or ended_after_a_change,
            via=self.via,
            detail=self.detail,
            decisions=self.decisions,
            child=self.child,
            in_doubt=self.in_doubt,
            partial=self.partial,
            waiting=self.waiting,
            run_id=self.started.run_id,
            user=self.started.user,
            at=self.at,
            proposed_args=self.proposed_args,
            approved_by=self.approved_by,
            standing_by=self.admitted.standing_by if self.admitted else None,
            group=self.group,
            files=self.files,
        )


def are_independent(one: CallState | Call, other: CallState | Call) -> bool:
    """Whether two calls of one reply need not wait for each other."""
    if TIMERS in (one.group, other.group):
        return False
    return one.effect == other.effect == "read" or bool(one.group and one.group == other.group)


def person(by: str) -> str:
    """The form in which names are compared, so that "Bob" and "bob" do not make a quorum of two."""
    return by.strip().casefold()


def has_approved(by: str, call: CallState | Pending) -> bool:
    """Whether this person has approved the call's present values."""
    return person(by) in map(person, call.approved_by)
