"""The earlier runs of a conversation, back to its latest summary."""

import threading
import weakref
from dataclasses import dataclass, field

from sureloop.concurrency import per_process
from sureloop.errors import UsageError
from sureloop.events import Imported, Shortened, Started, Summarized
from sureloop.journal.journal import Journal
from sureloop.journal.report import describe_write
from sureloop.journal.state import State
from sureloop.runtime.exchanges import (
    Exchange,
    exchange_of,
    pause,
    request_of,
    steers_as_messages,
    with_steers,
)
from sureloop.runtime.imports import imported_exchanges
from sureloop.stores import Position, Query, Store

# Of text. With its encoded form and its objects it takes a few times that.
CACHE_BYTES = 64 * 2**20
_BYTES_PER_RUN = 200


@dataclass(eq=False, slots=True)
class Earlier:
    """What a later turn needs of an earlier run."""

    id: str
    seq: int
    exchanges: list[Exchange]
    memory: int  # About how many bytes it holds.
    writes: list[str]  # In words, from the journal.
    waits: bool
    summary: Summarized | None
    shortened: Shortened | None


async def check_owner(store: Store, started: Started) -> None:
    if started.conversation is None:
        return
    query = Query(conversation=started.conversation, limit=1, any_sandbox=True)
    for run in await store.find(query):
        if (run.agent, run.user) != (started.agent, started.user):
            raise UsageError(
                f"Conversation {started.conversation!r} belongs to another agent or user. "
                "Choose another id."
            )


async def earlier_runs(store: Store, state: State) -> list[Earlier]:
    """The runs before this one that the model is still sent, as they stand now."""
    started = state.started
    if started.conversation is None:
        return []
    about = started.conversation, started.agent, started.user
    key = weakref.ref(store), *about  # The cache must not keep a store's files open.
    cached = _cache().take(key)
    # The runs before the oldest that was needed last time are rarely needed now.
    for start in dict.fromkeys([next(iter(cached), None), None]):
        positions = await store.conversation(*about, start)
        runs, whole = await _back_to_summary(store, state, positions, cached)
        if whole:
            break
    _cache().keep(key, runs)
    return runs


async def _back_to_summary(
    store: Store, state: State, positions: list[Position], cached: dict[str, Earlier]
) -> tuple[list[Earlier], bool]:
    """The runs, and whether `positions` is known to have reached back far enough."""
    ids = [position.id for position in positions]
    if state.started.run_id not in ids:
        return [], False
    wanted = set(state.summary.runs_kept) if state.summary else None
    runs = []
    for position in reversed(positions[: ids.index(state.started.run_id)]):
        if wanted is not None and position.id not in wanted:
            continue
        run = cached.get(position.id)
        if not (run and run.seq == position.seq):
            journal = Journal(store, position.id)
            if not await journal.refresh():
                continue  # It has just been deleted.
            run = cached[position.id] = await as_earlier(journal)
        runs.append(run)
        if wanted is None and run.summary:
            wanted = set(run.summary.runs_kept)
    return runs[::-1], wanted is not None and wanted <= set(ids)


async def as_earlier(journal: Journal) -> Earlier:
    store, state = journal.store, journal.state
    dropped = state.summary.turns_dropped if state.summary else 0
    if len(state.events) > 1 and isinstance(imported := state.events[1], Imported):
        exchanges = await imported_exchanges(store, imported)
    else:
        exchanges = [with_steers(await request_of(store, state), state.turns[:dropped])]
        pairs = list(zip(state.turns, [None, *state.turns], strict=False))[dropped:]
        stopped = state.status in ("stopped", "failed")
        for turn, before in pairs:
            exchanges.append(await exchange_of(store, turn, before, labels=False, stopped=stopped))
        ending = steers_as_messages(state.unread, state.turns[-1] if state.turns else None)
        if state.status != "done" or state.started.direct:
            reason = f": {state.reason}" if state.reason else ""
            lines = [f"This request is {state.status}{reason}.", *await _unreported_writes(journal)]
            ending.append(pause("\n".join(lines)))
        exchanges += [Exchange(tuple(ending))] if ending else []
    return Earlier(
        id=journal.run_id,
        seq=len(state.events),
        exchanges=exchanges,
        memory=_BYTES_PER_RUN + sum(each.size + each.file_bytes for each in exchanges),
        writes=await writes_in_words(journal, dropped, len(state.turns)),
        waits=state.status == "waiting",
        summary=state.summary,
        shortened=state.shortened,
    )


async def _unreported_writes(journal: Journal) -> list[str]:
    """The writes of child runs that are still open or were cut short, and so gave no result."""
    lines = []
    for call in journal.state.delegations:
        if call.outcome in (None, "cancelled"):
            await (child := journal.child(call)).refresh()
            lines += await writes_in_words(child, 0, len(child.state.turns))
    return ["The writes of the agents that it asked, from the record:", *lines] if lines else []


async def writes_in_words(journal: Journal, first_turn: int, end_turn: int) -> list[str]:
    """A line for each write of these turns, those of their child runs included."""
    lines = []
    for turn in journal.state.turns[first_turn:end_turn]:
        for call in turn.calls:
            if call.child:
                await (child := journal.child(call)).refresh()
                lines += await writes_in_words(child, 0, len(child.state.turns))
            elif call.admitted and call.effect != "read":
                # A summary is never rewritten, and the run may go on after it.
                since = " (This may have changed since.)" if call.open else ""
                lines.append(describe_write(call.view())[1] + since)
    return lines


@dataclass
class _Cache:
    """The latest conversations, so that a turn need not read and encode its whole history anew."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    entries: dict[object, tuple[list[Earlier], int]] = field(default_factory=dict)
    size: int = 0

    def take(self, key: object) -> dict[str, Earlier]:
        with self.lock:
            return {run.id: run for run in self._remove(key)}

    def keep(self, key: object, runs: list[Earlier]) -> None:
        size = sum([run.memory for run in runs])
        with self.lock:
            self._remove(key)
            if runs:
                self.entries[key], self.size = (runs, size), self.size + size
            while self.size > CACHE_BYTES:
                self._remove(next(iter(self.entries)))

    def _remove(self, key: object) -> list[Earlier]:
        runs, size = self.entries.pop(key, ([], 0))
        self.size -= size
        return runs


_cache = per_process(_Cache)
