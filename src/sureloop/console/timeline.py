"""A run and its children as rows of bars on one axis. No I/O."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from sureloop import Call, Run
from sureloop import events as ev

WAIT_SHARE = 0.25  # The most that one wait is drawn as, against all the time spent working.


@dataclass
class Bar:
    kind: Literal["model", "attempt", "failed", "wait", "child"]
    label: str
    start: float
    end: float
    live: bool = False  # It has not ended yet.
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
    event: ev.Event
    step: int
    call: Call | None = None
    bars: list[Bar] = field(default_factory=list)


def timeline(run: Run[Any], now: float) -> list[Row]:
    rows = list(_rows(run, 0, now))
    _place([bar for row in rows for bar in row.bars])
    return rows


def _rows(run: Run[Any], depth: int, now: float) -> Iterator[Row]:
    calls = {call.id: call for call in run.calls}
    children = {child.id: child for child in run.children}
    bars = _call_bars(run, now)
    step, halted = 0, False
    for before, event in zip((run.events[0], *run.events), run.events, strict=False):
        if isinstance(event, ev.Replied):
            step += 1
            asking = Bar("model", "Model request", event.at - event.seconds, event.at)
            yield Row(run, depth, event, step, bars=[asking])
            for call in (calls[c.id] for c in event.reply.calls if c.id in calls):
                yield Row(run, depth, event, step, call, bars.get(call.id, []))
                if call.child in children:
                    yield from _rows(children[call.child], depth + 1, now)
        elif (
            isinstance(event, ev.Corrected | ev.Shortened | ev.Halted | ev.Cancelled)
            or (isinstance(event, ev.Started) and depth)
            or (isinstance(event, ev.Resumed) and halted)
        ):
            row = Row(run, depth, event, step)
            failed = isinstance(event, ev.Halted) and event.status == "failed"
            if failed and not isinstance(before, ev.Replied | ev.Delegated):
                row.bars.append(Bar("failed", "Model request", before.at, event.at))
            yield row
            halted = isinstance(event, ev.Halted)


def _call_bars(run: Run[Any], now: float) -> dict[str, list[Bar]]:
    """Each event of a call ends its last bar, and may begin the next."""
    bars: dict[str, list[Bar]] = {}
    live: dict[str, Bar] = {}
    delegating = {call.id for call in run.calls if call.child}
    doubted = {item.id for item in run.pending if item.kind == "unknown_outcome"}
    for event in run.events:
        if isinstance(event, ev.Halted | ev.Cancelled):
            for call in [call for call in live if call not in doubted]:
                if isinstance(event, ev.Cancelled) or live[call].kind == "attempt":
                    _end(live.pop(call), event)
        if not isinstance(event, ev.CallEvent) or isinstance(event, ev.Delegated):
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
        case ev.Finished(outcome="unknown"):
            return "wait", "Wait to be settled"
    return None


def _end(bar: Bar, event: ev.Event) -> None:
    bar.end, bar.live = event.at, False
    outcome = getattr(event, "outcome", "handed off" if isinstance(event, ev.HandedOff) else None)
    if bar.kind == "attempt" and outcome != "ok":
        bar.kind = "attempt" if isinstance(event, ev.HandedOff) else "failed"
        bar.label += f": {outcome or 'interrupted'}".replace("_", " ")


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
