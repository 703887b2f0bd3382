"""A call as users see it."""

from dataclasses import dataclass
from typing import Any

from sureloop.events import Decided, Effect, Outcome, Wait
from sureloop.files import Attachment
from sureloop.values import Final, copied_on_read


@copied_on_read("args", "result", "proposed_args")
@dataclass(frozen=True, slots=True)
class Call(Final):
    """One call of a tool, and what became of it."""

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
    via: str | None = None  # "fallback", "reconcile", "late", "complete", "settle" or "answer".
    detail: str | None = None  # An unexpected exception's type and place.
    decisions: tuple[Decided, ...] = ()
    child: str | None = None  # The id of the run that it was delegated to.
    in_doubt: bool = False  # A write that has started, and is not known to have happened or not.
    partial: bool = False  # A write that was not done, though a part of its tool ran.
    waiting: Wait | None = None
    run_id: str = ""
    user: str | None = None
    at: float = 0  # When it started, or when it was proposed if it has not.
    proposed_args: dict[str, Any] | None = None  # The values before a person edited them.
    approved_by: tuple[str, ...] = ()  # Who approved these values. An edit ends earlier approvals.
    standing_by: str | None = None  # Whose standing approval covered it.
    group: str | None = None  # Calls of one reply and one group are independent of each other.
    files: tuple[Attachment, ...] = ()
