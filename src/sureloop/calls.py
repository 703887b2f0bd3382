"""The fold of one call's events: how far the call has come."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from sureloop import events as ev
from sureloop.events import Effect, Outcome, Pending, Wait
from sureloop.messages import ToolCall
from sureloop.run import Call

IN_DOUBT = "It was interrupted, and may or may not have taken effect."


@dataclass(eq=False, slots=True)
class CallState:
    """A call as the loop sees it. Only events change it."""

    id: str
    tool: str
    proposal: ToolCall
    step: int
    admitted: ev.Admitted | None = None
    effect: Effect | None = None
    waiting: Wait | None = None
    decisions: tuple[ev.Decided, ...] = ()
    attempts: int = 0
    failures: int = 0  # Attempts that were followed by a retry.
    unanswered: int = 0  # Attempts that may have taken effect, or may yet.
    first_attempt_at: float = 0
    seconds: float = 0
    outcome: Outcome | None = None
    result: Any = None
    question: str | None = None
    landed: bool = False
    blocks: bool = False
    via: str | None = None
    detail: str | None = None
    delegated: ev.Delegated | None = None
    child_waits: bool = False

    @property
    def child(self) -> str | None:
        return self.admitted.child if self.admitted else None

    @property
    def open(self) -> bool:
        return self.outcome is None or self.outcome == "unknown"

    @property
    def runnable(self) -> bool:
        return self.outcome is None and not self.waiting and not self.child_waits

    @property
    def in_doubt(self) -> bool:
        return self.unanswered > 0 and self.effect != "read"

    def expired(self, now: float) -> bool:
        expires_at = self.admitted.expires_at if self.admitted else None
        return expires_at is not None and now >= expires_at and not self.attempts

    def apply(self, event: ev.CallEvent) -> None:
        match event:
            case ev.Admitted():
                self.admitted, self.effect = event, event.effect
                self.waiting = None if event.expires_at is None else "approval"
            case ev.Attempted():
                self.attempts, self.effect = event.attempt, event.effect
                self.first_attempt_at = self.first_attempt_at or event.at
                self.unanswered += not self.child  # A child keeps track of its own writes.
            case ev.Finished():
                self.close(event.outcome, event.result, event.landed, event.blocks)
                self.effect = event.effect or self.effect
                self.via, self.detail = event.via, event.detail
                self.seconds = event.at - self.first_attempt_at if self.attempts else 0
            case ev.Retrying():
                self.failures += 1
                self.unanswered -= event.answered
            case ev.HandedOff():
                self.waiting, self.question = "handoff", event.text
                self.unanswered = 0
            case ev.Decided():
                self._decide(event)
            case ev.Delegated():
                # Drivers and deciders both report on a child, and may overtake each other.
                if not self.delegated or event.child_seq >= self.delegated.child_seq:
                    self.delegated, self.child_waits = event, event.status == "waiting"

    def _decide(self, event: ev.Decided) -> None:
        self.decisions += (event,)
        self.waiting = None
        write = self.effect != "read"
        because = f" {event.value}" if event.value else ""
        match event.decision:
            case "rejected":
                self.close("rejected", f"A person refused this call.{because}", blocks=write)
            case "happened":
                self.close("ok", event.value, landed=True)
                self.via = "settle"
            case "did_not_happen":
                self.close("error", f"A person found that it did not happen.{because}", blocks=True)
                self.via = "settle"
            case "answered":
                self.close("ok", event.value, blocks=write)
                self.via = "answer"

    def close(
        self, outcome: Outcome, result: Any, landed: bool | None = None, blocks: bool | None = None
    ) -> None:
        self.outcome, self.result = outcome, result
        self.landed, self.blocks = bool(landed), bool(blocks)
        self.waiting = "unknown_outcome" if outcome == "unknown" else None

    def pending(self, run_id: str) -> Sequence[Pending]:
        if self.delegated:  # Once the call has closed, only its child's doubts still matter.
            return [p for p in self.delegated.pending if self.open or p.kind == "unknown_outcome"]
        if not (self.waiting and self.admitted):
            return ()
        admitted = self.admitted
        expires_at = admitted.expires_at if self.waiting == "approval" else None
        text = self.question or self.result
        about = (self.id, run_id, self.waiting, self.tool, admitted.args)
        return [Pending(*about, expires_at, text, admitted.duplicate_of)]

    def freeze(self) -> Call:
        args: Any = self.admitted.args if self.admitted else None
        if args is None:
            with contextlib.suppress(ValueError):
                args = from_json(self.proposal.arguments, allow_inf_nan=False)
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
            took_effect=self.landed,
            via=self.via,
            detail=self.detail,
            decisions=self.decisions,
            child=self.child,
        )
