"""The events of a run. Their fields are the stored format, so a change here needs a migration."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from sureloop import clock
from sureloop.messages import Outcome as Outcome
from sureloop.messages import Reply, Usage
from sureloop.text import dumps
from sureloop.values import Final, values_of

FORMAT = 1

Effect = Literal["read", "idempotent", "write"]
Status = Literal["running", "waiting", "stopped", "failed", "done", "cancelled"]
Wait = Literal["approval", "unknown_outcome", "handoff"]
Decision = Literal["approved", "rejected", "happened", "did_not_happen", "answered"]
E = TypeVar("E", bound="Event")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _event(cls: type[E]) -> type[E]:
    cls.type = cls.__name__
    return dataclass(frozen=True, slots=True, kw_only=True)(cls)


@dataclass(frozen=True, slots=True)
class Pending(Final):
    """Something that a person must decide."""

    id: str  # The call's.
    run_id: str  # A child's, if the call was made there.
    kind: Wait
    tool: str
    args: dict[str, Any]
    expires_at: float | None = None  # Unix time. Only approvals expire.
    text: str | None = None  # What a hand-off asks, or why a write is in doubt.
    duplicate_of: str | None = None  # An identical call that has already taken effect.

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()


@_event
class Event(Final):
    """The journal fills in these fields as it appends an event."""

    type: ClassVar[str]

    run_id: str = ""
    seq: int = 0  # From 1, without gaps.
    at: float = 0  # Unix time.
    elapsed: float | None = None  # Driving time so far. Only the driver's events have it.

    def to_dict(self) -> dict[str, Any]:
        """The event as plain JSON."""
        data: dict[str, Any] = json.loads(dumps({"type": self.type, **values_of(self)}))
        return data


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


@_event
class Resumed(Event):
    """A driver took the run over, which tells any earlier driver to stop."""

    limits: dict[str, Any]  # Only those that change.


@_event
class Configured(Event):
    """What the model is told from here on. None means unchanged."""

    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    labels: bool | None = None  # Whether each result starts with a label to cite.


@_event
class Shortened(Event):
    """Less history is sent from here on. Positions count exchanges in the conversation."""

    blanked: int = 0  # Results before this position are left out.
    dropped: int = 0  # Whole exchanges before this one are, apart from the run's request.
    cap: int | None = None  # Characters kept of each remaining result.


@_event
class Replied(Event):
    """The model took a step."""

    reply: Reply
    seconds: float


@_event
class Corrected(Event):
    """The answer was unusable, and `text` tells the model why."""

    text: str


@_event
class Answered(Event):
    """The answer passed its checks, and the run is done."""

    output: Any = None


@_event
class Halted(Event):
    """The run reached a limit or the model failed. It can be resumed."""

    status: Literal["stopped", "failed"]
    reason: str
    detail: str | None = None


@_event
class Cancelled(Event):
    """A person ended the run."""

    by: str


@_event
class CallEvent(Event):
    """An event about one call."""

    call: str
    tool: str


@_event
class Admitted(CallEvent):
    """The call passed the allow-list, validation and `permit`. Exactly `args` will run."""

    args: dict[str, Any]
    effect: Effect
    key: str
    marks: list[str] | None = None  # Two writes that share a mark are identical.
    expires_at: float | None = None  # Set if a person must approve.
    duplicate_of: str | None = None
    guarded: bool | None = None  # The tool has an `approver`.
    child: str | None = None  # The id of the run that carries the call out.


@_event
class Decided(CallEvent):
    """A person decided on a waiting call."""

    decision: Decision
    by: str
    value: Any = None  # The reason, the settled result or the answer.


@_event
class Attempted(CallEvent):
    """The intent, recorded before the tool starts."""

    attempt: int
    effect: Effect


@_event
class Retrying(CallEvent):
    """An attempt failed, and another follows after `delay` seconds."""

    outcome: Outcome
    delay: float
    answered: bool  # The tool itself said that the attempt changed nothing.
    detail: str | None = None


@_event
class Finished(CallEvent):
    """The call has an outcome. Only "unknown" leaves it open."""

    outcome: Outcome
    result: Any = None  # The tool's value if "ok", else what the model is told.
    effect: Effect | None = None  # None for an unknown tool.
    landed: bool | None = None  # A write took effect.
    blocks: bool | None = None  # Later writes of the same reply are skipped.
    via: Literal["fallback", "reconcile", "late"] | None = None
    detail: str | None = None  # For the developer, never the model.


@_event
class HandedOff(CallEvent):
    """The tool changed nothing, and asks for a person."""

    text: str


@_event
class Delegated(CallEvent):
    """How the call's child run stands, as of its event `child_seq`."""

    child_seq: int
    status: Status
    pending: tuple[Pending, ...]
    usage: Usage


@_event
class TextDelta(Event):
    """More of the reply's text. Streamed, and never stored."""

    text: str


@_event
class TextDiscarded(Event):
    """The reply's text so far is void. Streamed, and never stored."""
