"""A run as its user sees it: a frozen value, made from the journal."""

from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from sureloop.errors import UsageError
from sureloop.events import Decided, Effect, Event, Outcome, Pending, Status
from sureloop.limits import Limits
from sureloop.messages import Usage
from sureloop.report import next_step, report
from sureloop.values import Final

OutputT = TypeVar("OutputT", covariant=True, default=str)


@dataclass(frozen=True, slots=True)
class Call(Final):
    """One call that the model proposed, and what became of it."""

    id: str
    step: int
    tool: str
    args: dict[str, Any]
    outcome: Outcome | None = None
    result: Any = None  # The tool's value as JSON if "ok", else what the model was told.
    attempts: int = 0
    seconds: float = 0
    effect: Effect | None = None
    took_effect: bool = False  # True only of a write that is known to have happened.
    via: str | None = None  # "fallback", "reconcile", "late", "settle" or "answer".
    detail: str | None = None  # An unexpected exception's type and place.
    decisions: tuple[Decided, ...] = ()
    child: str | None = None  # The id of the run that it was delegated to.

    @property
    def in_doubt(self) -> bool:
        """Whether this is a write that has started, and is not known to have happened or not."""
        return self.effect != "read" and self.attempts > 0 and self.outcome in (None, "unknown")


@dataclass(frozen=True, repr=False)
class Run(Generic[OutputT]):
    """A run as it stood when it was read."""

    id: str
    agent: str
    text: str
    user: str | None
    conversation: str | None
    metadata: Any
    parent: str | None
    status: Status
    reason: str | None
    detail: str | None  # What the model's failure was.
    output: OutputT | None
    steps: int
    seconds: float
    calls: tuple[Call, ...]
    pending: tuple[Pending, ...]
    usage: Usage
    limits: Limits
    events: tuple[Event, ...]
    children: tuple["Run[Any]", ...] = ()
    # Only checks get this: the requests and results of the conversation's earlier runs.
    earlier: tuple[str, ...] = field(default=(), compare=False)

    def result(self) -> OutputT:
        """The output of a run that is done."""
        if self.status != "done":
            raise UsageError(f"Run {self.id} has no result: it is {self._standing()}")
        return cast(OutputT, self.output)

    def tree(self) -> list["Run[Any]"]:
        """This run and all below it."""
        return [self, *(below for child in self.children for below in child.tree())]

    def writes(self) -> list[Call]:
        """The calls, here or in a child, that were meant to change something."""
        calls = (call for run in self.tree() for call in run.calls)
        return [call for call in calls if call.effect not in (None, "read") and not call.child]

    def report(self) -> str:
        """An account of every step, and of what really was and was not done."""
        return report(self)

    def _standing(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.status}{reason}. {next_step(self)}"

    def __repr__(self) -> str:
        return f"<Run {self.id} {self._standing()}>"
