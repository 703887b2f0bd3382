"""The fold: a run's events, applied in order, say what stands and what comes next. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from sureloop import events as ev
from sureloop.calls import IN_DOUBT, CallState
from sureloop.events import Pending, Status
from sureloop.limits import Limits
from sureloop.messages import Reply, Usage
from sureloop.run import Call, Run
from sureloop.text import dumps

if TYPE_CHECKING:
    from sureloop.history import Exchange

_limits = lru_cache(maxsize=64, typed=True)(Limits.model_construct)  # Most runs have the same.


@dataclass(eq=False, slots=True)
class Turn:
    """One reply, and what came of it."""

    reply: Reply
    calls: list[CallState]
    labels: bool = False
    correction: str | None = None
    exchange: "Exchange | None" = None  # Its messages, kept so that they are encoded once.

    @property
    def unusable(self) -> bool:
        for call in self.calls:
            if call.outcome not in ("invalid", "unknown_tool"):
                return False
        return bool(self.calls) or self.correction is not None


class State:
    """All that the loop knows of a run."""

    started: ev.Started

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.calls: dict[str, CallState] = {}
        self._former_calls: dict[str, CallState] = {}
        self.refold(events)

    def refold(self, events: Iterable[ev.Event]) -> None:
        """Start again from these events. Whoever holds a CallState sees it change in place."""
        self._former_calls, self.calls = self._former_calls | self.calls, {}
        self.events: list[ev.Event] = []
        self.turns: list[Turn] = []
        self.open_calls: list[CallState] = []  # Always of the last turn.
        self.delegations: list[CallState] = []
        self.writes: dict[str, list[CallState]] = {}  # By mark.
        self.last_write: CallState | None = None  # The last that took effect.
        self.limits = _limits()
        self.instructions: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.labels = False
        self.shortened: ev.Shortened | None = None
        self.halted: ev.Halted | None = None
        self.ended: ev.Answered | ev.Cancelled | None = None
        self.steps = 0
        self.seconds = 0.0
        self.own_usage = Usage()
        self.history: list[Exchange] | None = None  # Kept once the run has ended.
        self._frozen_calls: tuple[Call, ...] = ()
        self._has_waited = False  # Until a call has, nothing can be pending.
        self._pending: tuple[Pending, ...] | None = ()
        self._unusable_before = 0
        self._last_alike: dict[bytes, CallState] = {}  # By tool and arguments.
        self._repeats: dict[bytes, int] = {}
        for event in events:
            self.apply(event)
        for call in self._former_calls.values():
            # Its reply was not committed, unless it is applied again.
            call.close("cancelled", None)

    def apply(self, event: ev.Event) -> list[CallState]:
        """Fold in one event, and return the calls that it gave an outcome."""
        self.events.append(event)
        self.seconds = event.elapsed or self.seconds
        closed: list[CallState] = []
        match event:
            case ev.CallEvent():
                closed = self._apply_to_call(self.calls[event.call], event)
            case ev.Replied():
                self._take_step(event.reply)
            case ev.Started():
                self.started = event
                self.limits = _limits(**event.limits)
            case ev.Resumed():
                self.halted = None
                self.limits = _limits(**vars(self.limits) | event.limits)
                for call in self.open_calls:
                    call.child_waits = False  # Its approvals may have expired since.
            case ev.Configured():
                for name in ("instructions", "tools", "labels"):
                    if getattr(event, name) is not None:
                        setattr(self, name, getattr(event, name))
            case ev.Shortened():
                self.shortened = event
            case ev.Corrected():
                self.turns[-1].correction = event.text
            case ev.Answered():
                self.ended = event
            case ev.Halted():
                self.halted = event
                closed = self._interrupt(cancel=False)
            case ev.Cancelled():
                self.ended = event
                closed = self._interrupt(cancel=True)
        for call in closed:
            if not call.open and call in self.open_calls:
                self.open_calls = self.open_calls.copy()  # The turn, or a loop, may hold this one.
                self.open_calls.remove(call)
        self._pending = None if self._has_waited else ()
        return closed

    def _take_step(self, reply: Reply) -> None:
        self.steps += 1
        self.own_usage += reply.usage
        if reply.refusal:
            return
        self._unusable_before = self._unusable_in_a_row()
        self.open_calls = []
        for proposal in reply.calls:
            call = self._former_calls.pop(proposal.id, None) or CallState.__new__(CallState)
            CallState.__init__(call, proposal.id, proposal.tool, proposal, self.steps)
            self.calls[proposal.id] = call
            self.open_calls.append(call)
        self.turns.append(Turn(reply, self.open_calls, self.labels))

    def _apply_to_call(self, call: CallState, event: ev.CallEvent) -> list[CallState]:
        before = call.outcome
        if isinstance(event, ev.Admitted) and not call.admitted:
            for mark in event.marks or ():
                self.writes.setdefault(mark, []).append(call)
            if event.child:
                self.delegations.append(call)
        call.apply(event)
        if call.waiting or call.delegated:
            self._has_waited = True
        if call.outcome == before:
            return []
        if before is not None:  # Hindsight: what was made from the old outcome is stale.
            self._frozen_calls, self.history = (), None
            for turn in self.turns:
                if call in turn.calls:
                    turn.exchange = None
        if call.landed:
            self.last_write = call
        self._count_repeat(call)
        return [call]

    def _interrupt(self, *, cancel: bool) -> list[CallState]:
        closed = [c for c in self.open_calls if c.outcome is None and (cancel or c.in_doubt)]
        for call in closed:
            if call.in_doubt:
                call.close("unknown", IN_DOUBT)
                self._has_waited = True
            else:
                call.close("cancelled", "The run was cancelled.")
        return closed

    def _count_repeat(self, call: CallState) -> None:
        key = dumps((call.tool, call.admitted.args if call.admitted else call.proposal.arguments))
        last = self._last_alike.get(key, call)
        if last is call or (last.outcome, last.result) != (call.outcome, call.result):
            self._last_alike[key] = call
            self._repeats = {}
        self._repeats[key] = self._repeats.get(key, 0) + 1

    @property
    def pending(self) -> tuple[Pending, ...]:
        if self._pending is None:
            calls = self.turns[-1].calls if self.turns else ()
            waits = [call for call in calls if call.waiting or call.delegated]
            self._pending = tuple(p for call in waits for p in call.pending(self.started.run_id))
        return self._pending

    @property
    def status(self) -> Status:
        if self.ended:
            return "done" if isinstance(self.ended, ev.Answered) else "cancelled"
        if self.halted:
            return "waiting" if self.pending else self.halted.status
        waits = self._has_waited and not self.ungated() and self.pending and not self.ready()
        return "waiting" if waits else "running"

    def ungated(self) -> CallState | None:
        """The first call that has not been through the gates."""
        for call in self.open_calls:
            if not call.admitted:
                return call
        return None

    def ready(self) -> list[CallState]:
        """What may go ahead now: the first write alone, or the reads before it together."""
        reads = []
        for call in self.open_calls:
            if call.effect != "read":
                # Nobody need decide on a write that can only be skipped.
                moot = call.waiting == "approval" and self.blocked(call)
                if call is self.open_calls[0] and (call.runnable or moot):
                    return [call]
                break
            if call.runnable:
                reads.append(call)
        return reads

    def blocked(self, write: CallState) -> bool:
        """Whether an earlier write of the same reply failed to take effect."""
        calls = self.turns[-1].calls
        return any(call.blocks for call in calls[: calls.index(write)])

    def unjudged(self) -> Reply | None:
        """An answer that has not been through the checks."""
        turn = self.turns[-1] if self.turns else None
        return turn.reply if turn and not turn.calls and turn.correction is None else None

    def _unusable_in_a_row(self) -> int:
        return self._unusable_before + 1 if self.turns and self.turns[-1].unusable else 0

    def limit_reached(self) -> str | None:
        """The limit that forbids another step. The driver watches `seconds`."""
        if self._unusable_in_a_row() >= self.limits.invalid_replies:
            return "invalid_replies"
        if max(self._repeats.values(), default=0) >= self.limits.repeats:
            return "repeats"
        if self.steps >= self.limits.steps:
            return "steps"
        return self.budget_spent()

    def budget_spent(self) -> str | None:
        """The limit, of those that child runs share, that has been reached."""
        tokens, cost_usd = self.limits.tokens, self.limits.cost_usd
        if tokens is not None and self.usage.tokens >= tokens:
            return "tokens"
        if cost_usd is not None and (self.usage.cost_usd or 0) >= cost_usd:
            return "cost_usd"
        return None

    @property
    def usage(self) -> Usage:
        return sum((c.delegated.usage for c in self.delegations if c.delegated), self.own_usage)

    @property
    def reason(self) -> str | None:
        if self.status == "waiting":
            return self.pending[0].kind
        return self.halted.reason if self.halted and not self.ended else None

    def frozen_calls(self) -> tuple[Call, ...]:
        """Every call so far. Those that have closed are frozen only once."""
        new = islice(reversed(self.calls.values()), len(self.calls) - len(self._frozen_calls))
        calls = (*self._frozen_calls, *map(CallState.freeze, reversed(list(new))))
        if not self.open_calls:
            self._frozen_calls = calls
        return calls

    def freeze(self) -> Run[Any]:
        started = self.started
        return Run(
            id=started.run_id,
            agent=started.agent,
            text=started.text,
            user=started.user,
            conversation=started.conversation,
            metadata=started.metadata or {},
            parent=started.parent,
            status=self.status,
            reason=self.reason,
            detail=self.halted.detail if self.halted and not self.ended else None,
            output=self.ended.output if isinstance(self.ended, ev.Answered) else None,
            steps=self.steps,
            seconds=self.seconds,
            calls=self.frozen_calls(),
            pending=self.pending,
            usage=self.usage,
            limits=self.limits,
            events=tuple(self.events),
        )
