"""A run's events, applied in order, say how it stands and what comes next. There is no I/O here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter
from typing import Any

from sureloop import clock
from sureloop import events as ev
from sureloop.calls import Call
from sureloop.events import Pending, Status
from sureloop.journal.call import CHILDREN, IN_DOUBT, TIMERS, UNDER_WAY, CallState, are_independent
from sureloop.journal.run import Run
from sureloop.limits import Limits
from sureloop.messages import Reply, ToolCall, Usage
from sureloop.text import dumps
from sureloop.values import uncopied

WITHDRAWN = "Not run, because the user added a message first."
STILL_FINISHING = "Still finishing when the run was cancelled. It may or may not take effect."
RESTORED = "The store was restored from a backup, so this may or may not have taken effect since."

_limits = lru_cache(maxsize=64, typed=True)(Limits.model_construct)  # Most runs have the same.


@dataclass(eq=False, slots=True)
class Turn:
    """One reply, and what came of it."""

    reply: Reply
    seq: int
    calls: list[CallState]
    steers: list[ev.Steered]  # What the user added just before it.
    labels: bool = False
    correction: str | None = None
    rendered: Any = None  # The runtime keeps the turn's messages here, to encode them only once.

    @property
    def unusable(self) -> bool:
        if self.calls:
            return all(call.outcome in ("invalid", "unknown_tool") for call in self.calls)
        return self.correction is not None


class State:
    """All that is known of a run."""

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
        self.open_calls: dict[str, CallState] = {}  # In order, and always of the last turn.
        self.delegations: list[CallState] = []
        self.writes: dict[str, list[CallState]] = {}  # By fingerprint.
        self.last_write: CallState | None = None  # The last to take effect, while it is recent.
        self.items: dict[str, CallState] = {}  # By every id that has stood for a call.
        self.limits = _limits()
        self.instructions: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.labels = False
        self.unread: list[ev.Steered] = []  # What the user added and the model has not seen.
        self.summary: ev.Summarized | None = None
        self.shortened: ev.Shortened | None = None
        self.resumed = 0  # The position of the last `Resumed`.
        self.restored = False
        self.untrusted_after: int | None = None  # Later steps have seen a stranger's text.
        self.notified: set[str] = set()
        self.failed_notices: list[ev.Notified] = []  # Since the last that fully succeeded.
        self.halted: ev.Halted | None = None
        self.ended: ev.Answered | ev.Cancelled | None = None
        self.steps = 0
        self.seconds = 0.0
        self.own_usage = Usage()
        self.outcomes: dict[str, dict[str, int]] = {}  # Calls counted by tool, then by outcome.
        self.changed_something = False
        self.has_files = False
        self.derived: dict[str, Any] = {}  # What other layers have worked out from these events.
        self._proposed: dict[str, CallState] = {}
        self._runnable: set[CallState] = set()
        self._blocking: list[CallState] = []
        self._with_items: set[CallState] = set()
        self._views: list[Call] = []
        self._stale_views: dict[int, CallState] = {}
        self._unusable_before = 0
        self._last_alike: dict[bytes, CallState] = {}  # By tool and arguments.
        self._repeats: dict[bytes, int] = {}
        self._pending: tuple[Pending, ...] | None = ()
        self._status: Status | None = None
        for event in events:
            self.apply(event)
        for call in self._former_calls.values():
            call.stage = "closed"  # Its reply was not committed, unless it is applied again.

    def allows(self, event: ev.Event) -> bool:
        """Whether this event may come next."""
        match event:
            case ev.CallEvent() if event.call in self.calls:
                return self.calls[event.call].allows(event)
            case ev.CallEvent():
                return isinstance(event, ev.Proposed) and not self.ended
            case ev.Started():
                return not self.events
            case ev.Notified():
                return True
            case ev.Answered() if self.unread:
                return False
        return bool(self.events) and not self.ended

    def apply(self, event: ev.Event) -> list[CallState]:
        """Fold in one event, and return the calls that it changed."""
        self.events.append(event)
        self.seconds = event.elapsed or self.seconds
        self._status = None
        if isinstance(event, ev.CallEvent) and (call := self.calls.get(event.call)):
            before = call.outcome
            self._note_facts(call, event)
            call.apply(event)
            if self.unread and call.withdrawable:
                call.end("skipped", WITHDRAWN, event)  # The message came while its tool ran.
            self._track(call, before)
            return [call]
        calls = self._apply_to_run(event)
        for call in calls:
            self._track(call, None)
        return calls

    def _apply_to_run(self, event: ev.Event) -> list[CallState]:
        match event:
            case ev.Replied():
                return self._take_step(event)
            case ev.Proposed():
                proposal = ToolCall(event.tool, event.arguments, id=event.call)
                return self._add_turn(Reply(calls=(proposal,)), event, [])
            case ev.Started():
                self.started, self.limits = event, _limits(**event.limits)
                self.untrusted_after = -1 if event.untrusted else None
                self.has_files = bool(event.files)
            case ev.Resumed():
                self.halted, self.resumed = None, event.seq
                if changes := event.limits:
                    self.limits = _limits(**vars(self.limits) | changes)
            case ev.Configured():
                for name in ("instructions", "tools", "labels"):
                    if (value := uncopied(event, name)) is not None:
                        setattr(self, name, value)
            case ev.Steered():
                self.unread.append(event)
                self.last_write, self._repeats = None, {}  # The user may want it done again.
                return self._withdraw(event)
            case ev.Summarized():
                self.summary, self.shortened = event, None
                self.own_usage += event.usage
            case ev.Shortened():
                self.shortened = event
            case ev.Corrected():
                self.turns[-1].correction, self.turns[-1].rendered = event.text, None
            case ev.Answered():
                self.ended = event
            case ev.Notified():
                self.notified.update(event.items)
                self.failed_notices = [*self.failed_notices, event] if event.error else []
            case ev.Halted():
                self.halted = event
                return _end(
                    [c for c in self._undecided() if c.in_doubt], "unknown", IN_DOUBT, event
                )
            case ev.Cancelled():
                self.ended = event
                return self._cancel(event)
            case ev.Restored():
                self.restored = True
                self.halted = ev.Halted(status="stopped", reason="interrupted")
                writes = [c for c in self._undecided() if c.effect not in (None, "read")]
                return _end([c for c in writes if not c.child], "unknown", RESTORED, event)
            case ev.CallEvent():
                raise LookupError(event.call)
        return []

    def _take_step(self, event: ev.Replied) -> list[CallState]:
        self.steps += 1
        self.own_usage += event.reply.usage
        if event.reply.refusal:
            return []
        self._unusable_before = self._unusable_in_a_row()
        seen = event.steers or 0
        steers, self.unread = self.unread[:seen], self.unread[seen:]
        calls = self._add_turn(event.reply, event, steers)
        # The user may have added words while the model was writing this reply.
        return _end(calls, "skipped", WITHDRAWN, event) if self.unread else calls

    def _add_turn(self, reply: Reply, event: ev.Event, steers: list[ev.Steered]) -> list[CallState]:
        calls = []
        for proposal in reply.calls:
            call = self._former_calls.pop(proposal.id, None) or CallState.__new__(CallState)
            position = len(self.calls)
            CallState.__init__(
                call, proposal, self.started, self.steps, position, event.at, reply.problem
            )
            self.calls[proposal.id] = self.items[proposal.id] = call
            calls.append(call)
        self.open_calls, self._blocking = {call.id: call for call in calls}, []
        self.turns.append(Turn(reply, event.seq, calls, steers, self.labels))
        return calls

    def _undecided(self) -> list[CallState]:
        return [call for call in self.open_calls.values() if call.outcome is None]

    def _withdraw(self, event: ev.Steered) -> list[CallState]:
        calls = self._undecided()
        delegated = [call for call in calls if call.stage == "delegated"]
        for call in delegated:
            call.withdrawn = event
            call.items = {k: p for k, p in call.items.items() if p.kind in UNDER_WAY}
        idle = [call for call in calls if call.withdrawable]
        return delegated + _end(idle, "skipped", WITHDRAWN, event)

    def _cancel(self, event: ev.Cancelled) -> list[CallState]:
        calls = self._undecided()
        for call in calls:
            if call.in_doubt or (call.stage == "external" and call.effect != "read"):
                call.end("unknown", STILL_FINISHING, event)
            else:
                call.end("cancelled", "The run was cancelled.", event)
        return calls

    def _note_facts(self, call: CallState, event: ev.CallEvent) -> None:
        """Keep what a call's event means for the run as a whole."""
        if isinstance(event, ev.Admitted):
            old = (call.admitted and call.admitted.fingerprints) or ()
            if old != (event.fingerprints or ()):
                for fingerprint in old:
                    self.writes[fingerprint].remove(call)
                for fingerprint in event.fingerprints or ():
                    self.writes.setdefault(fingerprint, []).append(call)
            if event.child and not call.admitted:
                self.delegations.append(call)
            if event.item:
                self.items[event.item] = call
        elif isinstance(event, ev.Attempted) and event.untrusted and self.untrusted_after is None:
            self.untrusted_after = call.step
        elif isinstance(event, ev.Finished) and event.files:
            self.has_files = True
        elif isinstance(event, ev.Delegated) and event.took_effect:
            self.changed_something = True

    def _track(self, call: CallState, outcome_before: str | None) -> None:
        """File a call that has changed under its new stage."""
        self._stale_views[call.position] = call
        if call.items:
            self._with_items.add(call)
            self._pending = None
        elif call in self._with_items:
            self._with_items.remove(call)
            self._pending = None
        if call.runnable:
            self._runnable.add(call)
        else:
            self._runnable.discard(call)
        if call.stage == "proposed":
            self._proposed[call.id] = call
        else:
            self._proposed.pop(call.id, None)
        if call.outcome is None or call.outcome == outcome_before:
            return
        if not call.open and call.id in self.open_calls:
            del self.open_calls[call.id]
            self._blocking += [call] if call.blocks else []
        counts = self.outcomes.setdefault(call.tool[:64], {})
        counts[call.outcome] = counts.get(call.outcome, 0) + 1
        if outcome_before:
            counts[outcome_before] -= 1
            if not counts[outcome_before]:
                del counts[outcome_before]
            for turn in self.turns:  # The model was perhaps told the old outcome.
                if call in turn.calls:
                    turn.rendered = None
        if call.took_effect:
            self.last_write, self.changed_something = call, True
        elif call.group == TIMERS or call.via == "answer":
            self.last_write = None  # The time or the person's words may call for it again.
        self._count_repeat(call)

    def _count_repeat(self, call: CallState) -> None:
        admitted = call.admitted
        if call.suspended:  # Time has passed, so it is fair to look at the same things again.
            self._repeats = {}
        elif not (admitted and admitted.repeatable and call.effect == "read"):
            key = dumps((call.tool, admitted.args if admitted else call.arguments))
            last = self._last_alike.get(key, call)
            if last is call or (last.outcome, last.result) != (call.outcome, call.result):
                self._last_alike[key] = call
                self._repeats = {}
            self._repeats[key] = self._repeats.get(key, 0) + 1

    # How the run stands.

    @property
    def pending(self) -> tuple[Pending, ...]:
        if self._pending is None:
            calls = sorted(self._with_items, key=attrgetter("position"))
            self._pending = tuple([item for call in calls for item in call.items.values()])
        return self._pending

    def pending_since(self, seq: int) -> list[Pending]:
        """The pending items that are new or have changed after the event at `seq`."""
        changed = [call for call in self._with_items if call.changed > seq]
        return [
            item
            for call in sorted(changed, key=attrgetter("position"))
            for item in call.items.values()
            if call.item_changed.get(item.id, call.changed) > seq
        ]

    @property
    def status(self) -> Status:
        if not self._status:
            self._status = self._work_out_status()
        return self._status

    def _work_out_status(self) -> Status:
        if self.ended:
            return "done" if isinstance(self.ended, ev.Answered) else "cancelled"
        waits = self._with_items and self._first_wait()
        if self.halted:
            return "waiting" if waits else self.halted.status
        return "waiting" if waits and not self._proposed and not self.ready() else "running"

    def _first_wait(self) -> Pending | None:
        for call in self.open_calls.values():
            for item in call.items.values():
                return item
        return None

    @property
    def reason(self) -> str | None:
        if self.status == "waiting" and (item := self._first_wait()):
            return item.kind
        return self.halted.reason if self.halted and not self.ended else None

    @property
    def interrupted(self) -> bool:
        """Whether the run goes on only when somebody explicitly resumes it."""
        return bool(self.halted and self.halted.reason == "interrupted" and not self.ended)

    @property
    def usage(self) -> Usage:
        return sum([c.delegated.usage for c in self.delegations if c.delegated], self.own_usage)

    def offered(self, tool: str) -> dict[str, Any] | None:
        """The tool as it was when the run's open calls were proposed."""
        return next((each for each in self.tools or () if each["name"] == tool), None)

    # What comes next.

    def unchecked(self) -> CallState | None:
        """The first call that has not been through the checks."""
        return next(iter(self._proposed.values()), None)

    def ready(self) -> list[CallState]:
        """The calls whose turn it is: one write, or reads or independent children together."""
        if not (self._runnable or self._blocking):
            return []
        calls = iter(self.open_calls.values())
        first = next(calls, None)
        if first is None:
            return []
        together = [first, *takewhile(lambda call: are_independent(first, call), calls)]
        if first.effect == "read":
            return [call for call in together if call.runnable]
        # Nobody need decide on a write that can only be skipped.
        writes = [c for c in together if c.runnable or (c.stage == "approval" and self.blocked(c))]
        return writes if first.group == CHILDREN else writes[:1]

    def blocked(self, write: CallState, group: str | None = None) -> bool:
        """Whether an earlier write of the same reply, on which this one depends, was not done."""
        group = group or write.group
        return any(
            call.blocks and call.position < write.position and not (group and call.group == group)
            for call in self._blocking
        )

    def movable_calls(self) -> list[CallState]:
        """The open calls that wait for nobody, whether or not it is their turn."""
        return [*self._proposed.values(), *self._runnable]

    def waits_to_review(self) -> list[CallState]:
        """The calls with a wait that has run out, or with a doubt, here or in their child."""
        if not self._with_items:
            return []
        now = clock.now()
        calls = {
            self.items[item.id] if item.run_id == self.started.run_id else self._holder_of(item)
            for item in self.pending
            if item.kind == "unknown_outcome" or (item.expires_at or math.inf) <= now
        }
        return sorted((call for call in calls if call.open), key=attrgetter("position"))

    def _holder_of(self, item: Pending) -> CallState:
        return next(call for call in self._with_items if item.id in call.items)

    def unjudged(self) -> Reply | None:
        """An answer that has not been through the answer checks."""
        turn = self.turns[-1] if self.turns and not self.unread else None
        return turn.reply if turn and not turn.calls and turn.correction is None else None

    def _unusable_in_a_row(self) -> int:
        return self._unusable_before + 1 if self.turns and self.turns[-1].unusable else 0

    def limit_reached(self) -> str | None:
        """The run's own limit that forbids another step. The driver watches time and spending."""
        if self._unusable_in_a_row() >= self.limits.invalid_replies:
            return "invalid_replies"
        if max(self._repeats.values(), default=0) >= self.limits.repeats:
            return "repeats"
        return "steps" if self.steps >= self.limits.steps else None

    # What users get.

    def call_views(self) -> tuple[Call, ...]:
        for position, call in self._stale_views.items():
            self._views[position : position + 1] = [call.view()]
        self._stale_views.clear()
        return tuple(self._views)

    def view(self, children: tuple[Run[Any], ...] = ()) -> Run[Any]:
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
            calls=self.call_views(),
            pending=self.pending,
            usage=self.usage,
            limits=self.limits,
            events=tuple(self.events),
            children=children,
            files=started.files or (),
            direct=bool(started.direct),
        )


def _end(
    calls: list[CallState], outcome: ev.Outcome, text: str, cause: ev.Event
) -> list[CallState]:
    for call in calls:
        call.end(outcome, text, cause)
    return calls
