"""The events of a run.

Their fields are the stored format. A change here needs a new `FORMAT`, and a step in
`journal/format.py` if older events would no longer read as they are.
"""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from sureloop import clock
from sureloop.files import Attachment
from sureloop.messages import Outcome as Outcome
from sureloop.messages import Reply, Usage
from sureloop.text import dumps
from sureloop.values import Final, copied_on_read, values_of

FORMAT = 2

Effect = Literal["read", "idempotent", "write"]
Status = Literal["running", "waiting", "stopped", "failed", "done", "cancelled"]
Wait = Literal["approval", "unknown_outcome", "handoff", "external", "timer"]
Decision = Literal["approved", "rejected", "happened", "did_not_happen", "answered"]

E = TypeVar("E", bound="Event")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _event(cls: type[E]) -> type[E]:
    cls.type = cls.__name__
    return dataclass(frozen=True, slots=True, kw_only=True)(cls)


@copied_on_read("args", "sources")
@dataclass(frozen=True, slots=True)
class Pending(Final):
    """Something that a run waits for."""

    id: str  # Decisions name this. It is the call's id, until an approval is asked for again.
    run_id: str  # A child's, if the call was made there.
    kind: Wait
    tool: str
    args: dict[str, Any]
    expires_at: float | None = None  # When an approval, a deferred result or a timer runs out.
    text: str | None = None  # What a hand-off asks, or why a write is in doubt.
    duplicate_of: str | None = None  # An identical call that is open or has taken effect,
    duplicate_run: str | None = None  # its run,
    duplicate_at: float | None = None  # and its time.
    call: str = ""  # The id of the call.
    step: int = 0  # The calls of one reply have the same step.
    since: float = 0  # When this wait began.
    summary: str | None = None  # From `Approval.describe`.
    quorum: int = 1
    approved_by: tuple[str, ...] = ()
    editable: tuple[str, ...] = ()
    standing: bool = False  # Whether `approve(..., always=True)` is allowed.
    untrusted: bool = False  # The model had read untrusted text when it proposed the call.
    sources: dict[str, str | None] = field(default_factory=dict)
    ref: str | None = None  # What `complete` takes to close an "external" wait.

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()

    @property
    def needs_person(self) -> bool:
        return self.kind not in ("external", "timer")


@_event
class Event(Final):
    """The journal fills in these fields as it appends an event."""

    type: ClassVar[str]

    run_id: str = ""
    seq: int = 0  # From 1, without gaps.
    at: float = 0  # Unix time.
    elapsed: float | None = None  # Working time so far. Only the events of a run's driver have it.

    def to_dict(self) -> dict[str, Any]:
        """The event as plain JSON."""
        data: dict[str, Any] = json.loads(dumps({"type": self.type, **values_of(self)}))
        return data


# Events about the run as a whole.


@copied_on_read("limits", "metadata", "tools", "origin")
@_event
class Started(Event):
    """The first event of every run."""

    agent: str
    text: str
    limits: dict[str, Any]
    user: str | None = None
    conversation: str | None = None
    metadata: Any = None
    tools: list[str] | None = None  # The allow-list, if the caller narrowed it.
    parent: str | None = None  # The run that delegated to this one,
    parent_call: str | None = None  # and its call.
    depth: int = 0
    origin: dict[str, str]  # For finding the code and the trace.
    files: tuple[Attachment, ...] | None = None
    untrusted: bool | None = None  # A stranger wrote the request.
    direct: bool | None = None  # The run is one call from `Agent.call`, and has no model.
    sandbox: str | None = None  # Set for a trial, which shares nothing with runs outside it.


@copied_on_read("limits")
@_event
class Resumed(Event):
    """A process took the run over, which tells any earlier driver to stop."""

    limits: dict[str, Any]  # Only those that change.


@copied_on_read("tools")
@_event
class Configured(Event):
    """What the model is told from here on. None means unchanged."""

    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    labels: bool | None = None  # Whether each result starts with a label to cite.


@copied_on_read("messages")
@_event
class Imported(Event):
    """Earlier messages of the conversation, from another program. Their calls never run."""

    messages: list[dict[str, Any]]
    files: tuple[Attachment, ...] | None = None


@_event
class Steered(Event):
    """The user added words. Calls that have not started are withdrawn."""

    text: str
    by: str


@_event
class Summarized(Event):
    """From here on, a summary is sent in place of the oldest part of the history."""

    text: str  # The model's prose.
    writes: tuple[str, ...]  # The latest writes in that part with their outcomes, from the journal,
    more_writes: int  # and the number of older ones.
    runs_kept: tuple[str, ...]  # The earlier runs of the conversation that are still sent.
    turns_dropped: int  # How many of this run's own turns are no longer sent.
    usage: Usage


@_event
class Shortened(Event):
    """Less history is sent from here on. Positions count exchanges since the last summary."""

    blanked: int = 0  # Results before this position are left out.
    dropped: int = 0  # Whole exchanges before this one are left out, apart from the run's request.
    cap: int | None = None  # Characters kept of each remaining result.


@_event
class Retried(Event):
    """A request to the model failed, and another follows after `delay` seconds."""

    cause: str
    delay: float


@_event
class Replied(Event):
    """The model took a step."""

    reply: Reply
    seconds: float
    steers: int | None = None  # How many `Steered` messages were new in its request.


@_event
class Corrected(Event):
    """The answer was unusable, and `text` tells the model why."""

    text: str


@copied_on_read("output")
@_event
class Answered(Event):
    """The answer passed its checks, and the run is done."""

    output: Any = None


@_event
class Halted(Event):
    """The run reached a limit, was interrupted, or its model failed. It can be resumed."""

    status: Literal["stopped", "failed"]
    reason: str
    detail: str | None = None


@_event
class Cancelled(Event):
    """A person ended the run."""

    by: str


@_event
class Restored(Event):
    """This is a backup's copy of the run, and the original may have gone on since."""


@_event
class Notified(Event):
    """`on_pending` was called for these items. If there is an `error`, it is called again.

    An adapter or the gateway also records in one of these that its host was given the outcome.
    """

    items: tuple[str, ...]
    error: str | None = None


# Events about one call.


@_event
class CallEvent(Event):
    """An event about one call."""

    call: str
    tool: str


@_event
class Proposed(CallEvent):
    """A call that no model proposed, or a person's edit of one. Nothing has been checked yet."""

    arguments: str
    by: str | None = None  # Who edited it.


@dataclass(frozen=True, slots=True)
class Charge(Final):
    """What a call takes from a budget."""

    key: str
    amount: str  # This and the limit are decimal numbers.
    limit: str
    seconds: float


@copied_on_read("args", "sources")
@_event
class Admitted(CallEvent):
    """The call passed the checks. Exactly `args` will run, once it has any approval it needs."""

    args: dict[str, Any]
    effect: Effect
    key: str
    fingerprints: tuple[str, ...] | None = None  # Two writes that share one are identical,
    exact: bool | None = None  # and that is certain if both are exact.
    once: str | None = None  # A hash of the business key.
    guarded: bool | None = None  # The tool has an `approver`.
    guards: tuple[str, ...] | None = None  # Its other checks, which a process needs to run it.
    group: str | None = None  # Calls of one group are independent of each other.
    repeatable: bool | None = None
    child: str | None = None  # The id of the run that carries the call out.
    standing_by: str | None = None  # Whose standing approval covers the call.
    # The rest are set if a person must approve.
    expires_at: float | None = None
    item: str | None = None  # The id to decide on, if it is no longer the call's.
    duplicate_of: str | None = None
    duplicate_run: str | None = None
    duplicate_at: float | None = None
    summary: str | None = None
    quorum: int | None = None
    editable: tuple[str, ...] | None = None
    standing: bool | None = None
    untrusted: bool | None = None
    sources: dict[str, str | None] | None = None


@copied_on_read("value")
@_event
class Decided(CallEvent):
    """A person decided on a waiting call."""

    decision: Decision
    by: str
    value: Any = None  # The reason, the settled result or the answer.
    always: bool | None = None  # The approval also stands for later calls of the tool.


@_event
class Attempted(CallEvent):
    """The intent, which is on disk before the tool starts."""

    attempt: int
    effect: Effect
    timeout: float | None = None
    charges: tuple[Charge, ...] | None = None
    untrusted: bool | None = None  # Strangers write the tool's results.
    keyed: bool | None = None  # The tool is given the call's key, so a callback may name it.


@_event
class Retrying(CallEvent):
    """An attempt failed, and another follows after `delay` seconds."""

    outcome: Outcome
    delay: float
    answered: bool  # The tool itself said that the attempt changed nothing.
    detail: str | None = None


@_event
class HandedOff(CallEvent):
    """The tool changed nothing, and asks for a person."""

    text: str


@_event
class Suspended(CallEvent):
    """The call waits for a result from outside, or for a time."""

    kind: Literal["external", "timer"]
    until: float
    ref: str | None = None


@copied_on_read("result")
@_event
class Finished(CallEvent):
    """The call has an outcome. Only "unknown" leaves it open."""

    outcome: Outcome
    result: Any = None  # The tool's value if "ok", else what the model is told.
    effect: Effect | None = None  # None for an unknown tool.
    took_effect: bool | None = None
    blocks: bool | None = None  # Later writes of the same reply are skipped.
    partial: bool | None = None  # The write was not done, but a part of the tool did run.
    group: str | None = None  # As in `Admitted`, for a call that was not admitted.
    via: Literal["fallback", "reconcile", "late", "complete"] | None = None
    detail: str | None = None  # For the developer, never the model.
    files: tuple[Attachment, ...] | None = None


@_event
class Delegated(CallEvent):
    """How the call's child run stands, as of its event `child_seq`."""

    child_seq: int
    status: Status
    pending: tuple[Pending, ...]  # The child's items that are new or have changed,
    removed: tuple[str, ...] | None = None  # and those that have gone. If None, `pending` is all.
    usage: Usage
    took_effect: bool | None = None  # Whether a write of the child, or below it, has.


# Events that are streamed, and never stored.


@_event
class TextDelta(Event):
    """More of the reply's text."""

    text: str


@_event
class TextDiscarded(Event):
    """The reply's text so far is void."""
