"""A run and its children as rows of bars on one time axis. There is no I/O here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from sureloop import Call, Run
from sureloop import events as ev

WAIT_SHARE = 0.25  # The most that one wait is drawn as, against all the time spent working.
# The events that are shown as a line of text.
_NOTES = ev.Corrected | ev.Shortened | ev.Summarized | ev.Steered | ev.Halted | ev.Cancelled
_WAITS = {"external": "Wait for the result", "timer": "Timer"}


@dataclass
class Bar:
    kind: Literal["model", "attempt", "failed", "wait", "child"]
    label: str
    start: float
    end: float
    live: bool = False  # It has not ended yet.
    cause: str | None = None  # Why it failed. Only those who see everything are shown this.
    left: float = 0  # Percentages of the axis.
    width: float = 0

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0)


@dataclass
class Row:
    """A model's reply, a call, or another event that is worth a line."""

    run: Run[Any]
    depth: int
    event: ev.Event | None  # None for a request to the model that is still open.
    step: int
    call: Call | None = None
    bars: list[Bar] = field(default_factory=list)
    number: int = 0  # The call's position in its run, from 1, by which an answer cites it.


def timeline(run: Run[Any], now: float, steps: range) -> list[Row]:
    """The rows of these steps of the run, with all that its children did in them."""
    rows = list(_rows(run, 0, now, steps))
    _place([bar for row in rows for bar in row.bars])
    return rows


def _rows(run: Run[Any], depth: int, now: float, steps: range | None = None) -> Iterator[Row]:
    calls = {call.id: (number, call) for number, call in enumerate(run.calls, 1)}
    children = {child.id: child for child in run.children}
    events, step = _events_of(run, steps)
    bars = _call_bars(run, events, now)
    retries: list[Bar] = []
    since, halted = events[0].at, False  # A request to the model begins after the event before it.

    def call_rows(event: ev.Event, call_id: str) -> Iterator[Row]:
        number, call = calls.pop(call_id, (0, None))
        if call:
            yield Row(run, depth, event, step, call, bars.get(call.id, []), number)
            if call.child in children:
                yield from _rows(children[call.child], depth + 1, now)

    for before, event in zip((events[0], *events), events, strict=False):
        if isinstance(event, ev.Retried):
            label = f"Attempt {len(retries) // 2 + 1}"
            retries += [
                Bar("failed", f"{label}: failed", since, event.at, cause=event.cause),
                Bar("wait", "Pause before a retry", event.at, event.at + event.delay),
            ]
            since = event.at + event.delay
            continue
        if isinstance(event, ev.Replied):
            step += 1
            start = min(since, event.at) if retries else event.at - event.seconds
            yield Row(run, depth, event, step, bars=_request("model", retries, start, event.at))
            retries = []
            for proposal in event.reply.calls:
                yield from call_rows(event, proposal.id)
        elif isinstance(event, ev.Proposed) and event.by is None:
            yield from call_rows(event, event.call)
        elif _is_note(event, depth, halted):
            row = Row(run, depth, event, step)
            failed = isinstance(event, ev.Halted) and event.status == "failed"
            if failed and not isinstance(before, ev.Replied | ev.Delegated):
                row.bars = _request("failed", retries, min(since, event.at), event.at)
            elif isinstance(event, ev.Halted | ev.Cancelled):
                row.bars = retries
            yield row
            if isinstance(event, ev.Halted | ev.Cancelled | ev.Resumed):
                halted, retries = isinstance(event, ev.Halted), []
        since = event.at
    asking = not run.direct and all(call.outcome for call in run.calls)
    if run.status == "running" and asking and events[-1] is run.events[-1]:
        row = Row(run, depth, None, step + 1, bars=_request("model", retries, min(since, now), now))
        row.bars[-1].live = True
        yield row


def _events_of(run: Run[Any], steps: range | None) -> tuple[Sequence[ev.Event], int]:
    """The events of those steps, and the number of steps before them."""
    if steps is None:
        return run.events, 0
    # A step begins with the first attempt to get its reply.
    starts, retrying = [], False
    for at, event in enumerate(run.events):
        if isinstance(event, ev.Retried | ev.Replied):
            starts += [] if retrying else [at]
            retrying = isinstance(event, ev.Retried)
    start = starts[steps.start - 1] if steps.start > 1 else 0
    end = starts[steps.stop - 1] if steps.stop <= run.steps else None
    return run.events[start:end], steps.start - 1


def _is_note(event: ev.Event, depth: int, halted: bool) -> bool:
    match event:
        case ev.Started():
            return depth > 0
        case ev.Resumed():
            return halted
        case ev.Notified():
            return event.error is not None
    return isinstance(event, _NOTES | ev.Restored)


def _request(
    kind: Literal["model", "failed"], retries: list[Bar], start: float, end: float
) -> list[Bar]:
    """The bars of a request to the model, whose last attempt is from `start` to `end`."""
    if not retries:
        return [Bar(kind, "Model request", start, end)]
    return [*retries, Bar(kind, f"Attempt {len(retries) // 2 + 1}", start, end)]


def _call_bars(run: Run[Any], events: Sequence[ev.Event], now: float) -> dict[str, list[Bar]]:
    """Each event of a call ends its last bar, and may begin the next."""
    bars: dict[str, list[Bar]] = {}
    live: dict[str, Bar] = {}
    delegating = {call.id for call in run.calls if call.child}
    doubted = {item.call for item in run.pending if item.kind == "unknown_outcome"}
    partial_approvals = {
        decided.seq
        for call in run.calls
        for decided, later in pairwise([*call.decisions, None])
        if decided
        and decided.decision == "approved"
        and (later.decision in ("approved", "rejected") if later else call.waiting == "approval")
    }
    outcomes = {call.id: call.outcome for call in run.calls}
    for event in events:
        if isinstance(event, ev.Steered):  # It ends the waits of the calls that it withdraws.
            for call in [call for call in live if outcomes[call] == "skipped"]:
                _end(live.pop(call), event)
        if isinstance(event, ev.Halted | ev.Cancelled):
            for call in [call for call in live if call not in doubted]:
                if isinstance(event, ev.Cancelled) or live[call].kind == "attempt":
                    _end(live.pop(call), event)
        if not isinstance(event, ev.CallEvent) or isinstance(event, ev.Delegated):
            continue
        if isinstance(event, ev.Decided) and event.seq in partial_approvals:
            continue
        if event.call in live:
            _end(live.pop(event.call), event)
        if begun := _begun(event, event.call in delegating):
            live[event.call] = Bar(*begun, event.at, now, live=True)
            bars.setdefault(event.call, []).append(live[event.call])
    return bars


def _begun(
    event: ev.CallEvent, delegating: bool
) -> tuple[Literal["attempt", "wait", "child"], str] | None:
    match event:
        case ev.Admitted() if event.expires_at:
            return "wait", "Wait for approval"
        case ev.Attempted():
            return ("child", "Child run") if delegating else ("attempt", f"Attempt {event.attempt}")
        case ev.Retrying():
            return "wait", "Pause before a retry"
        case ev.HandedOff():
            return "wait", "Wait for an answer"
        case ev.Suspended():
            return "wait", _WAITS[event.kind]
        case ev.Finished(outcome="unknown"):
            return "wait", "Wait to be settled"
    return None


def _end(bar: Bar, event: ev.Event) -> None:
    bar.end, bar.live = event.at, False
    if bar.kind != "attempt" or isinstance(event, ev.Suspended):
        return
    outcome = getattr(event, "outcome", "interrupted")
    if isinstance(event, ev.HandedOff):
        bar.label += ": handed off"
    elif outcome != "ok":
        bar.kind, bar.cause = "failed", getattr(event, "detail", None)
        bar.label += f": {outcome}".replace("_", " ")


def _place(bars: list[Bar]) -> None:
    """Work is drawn to scale. Idle time is cut short, or a day's wait would hide the rest."""
    change: Counter[float] = Counter()
    for bar in bars:
        works = bar.kind not in ("wait", "child") and bar.end > bar.start
        change[bar.start] += works
        change[bar.end] -= works
    times, spans, working = sorted(change), [], 0
    for start, end in pairwise(times):
        working += change[start]
        spans.append((end, end - start, working > 0))
    longest_idle = WAIT_SHARE * sum(seconds for _, seconds, busy in spans if busy) or 1
    position, total = dict.fromkeys(times[:1], 0.0), 0.0
    for end, seconds, busy in spans:
        position[end] = total = total + (seconds if busy else min(seconds, longest_idle))
    for bar in bars:
        bar.left = min(100 * position[bar.start] / (total or 1), 99)
        bar.width = max(100 * position[bar.end] / (total or 1) - bar.left, 1)
