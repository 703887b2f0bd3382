"""A run as its user sees it: a frozen value, made from the journal."""

from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from sureloop.calls import Call
from sureloop.errors import UsageError
from sureloop.events import Event, Pending, Status
from sureloop.files import Attachment
from sureloop.journal.call import are_independent
from sureloop.journal.packing import Packable
from sureloop.journal.report import next_step, report
from sureloop.limits import Limits
from sureloop.messages import Usage

OutputT = TypeVar("OutputT", covariant=True, default=str)


@dataclass(frozen=True, repr=False, slots=True)
class Run(Packable, Generic[OutputT]):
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
    files: tuple[Attachment, ...] = ()  # Those that came with the request.
    direct: bool = False  # It is one call from `Agent.call`, with no model.
    # Only checks get this: what the user added, and the requests and results of earlier runs.
    earlier: tuple[str, ...] = field(default=(), compare=False)

    def result(self) -> OutputT:
        """The output of a run that is done."""
        if self.status != "done":
            raise UsageError(f"Run {self.id} has no result: it is {self._situation()}")
        if self.direct and (call := self.calls[0]).outcome != "ok":
            raise UsageError(f"Run {self.id} has no result: {call.outcome}. {call.result}")
        return cast(OutputT, self.output)

    def tree(self) -> list["Run[Any]"]:
        """This run and all below it."""
        return [self, *(below for child in self.children for below in child.tree())]

    def writes(self) -> list[Call]:
        """The calls, here or in a child, that were meant to change something."""
        calls = (call for run in self.tree() for call in run.calls)
        return [call for call in calls if call.effect not in (None, "read") and not call.child]

    def held_by(self, item: Pending) -> Call | None:
        """The earlier call of the same reply that must end before this item's call can start."""
        earlier, call, _ = self._reply_around(item)
        return next((each for each in earlier if _comes_first(each, call)), None)

    def skipped_if_rejected(self, item: Pending) -> list[Call]:
        """The later writes that will not run if this item's call is rejected."""
        _, call, later = self._reply_around(item)
        if call.effect == "read":
            return []
        skipped = [each for each in later if each.effect != "read" and _comes_first(call, each)]
        owner = next(run for run in self.tree() if run.id == item.run_id)
        while owner is not self:  # A child that was refused counts as a write that was not done.
            parent = next(run for run in self.tree() if run.id == owner.parent)
            at, call = next((n, c) for n, c in enumerate(parent.calls) if c.child == owner.id)
            skipped += [
                c for c in parent.calls[at + 1 :] if c.effect != "read" and _comes_first(call, c)
            ]
            owner = parent
        return skipped

    def _reply_around(self, item: Pending) -> tuple[list[Call], Call, list[Call]]:
        for run in self.tree() if isinstance(item, Pending) else ():
            for at, call in enumerate(run.calls if run.id == item.run_id else ()):
                if call.id == (item.call or item.id):
                    return list(run.calls[:at]), call, list(run.calls[at + 1 :])
        raise UsageError(f"That is no item of run {self.id}. Give one from run.pending.")

    def report(self) -> str:
        """An account of every step, and of what really was and was not done."""
        return report(self)

    def _situation(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.status}{reason}. {next_step(self)}"

    def __repr__(self) -> str:
        return f"<Run {self.id} {self._situation()}>"


def _comes_first(earlier: Call, later: Call) -> bool:
    """Whether both calls are open, and the later one depends on the earlier."""
    both_open = {earlier.outcome, later.outcome} <= {None, "unknown"}
    return both_open and not are_independent(earlier, later)
