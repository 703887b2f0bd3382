"""One run's events in a store, and their fold, kept in step.

Anyone may append. Each append names the position that it expects, so of two writers one loses,
reads what it missed, and decides again.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from sureloop import clock, rows
from sureloop import events as ev
from sureloop.calls import CallState
from sureloop.errors import RunBusy, StoreError, UnknownRun, log
from sureloop.observers import Observer, publish
from sureloop.run import Run
from sureloop.state import State
from sureloop.stores import Claim, Store, Summary
from sureloop.text import is_id


class Journal:
    def __init__(self, store: Store, run_id: str, observers: Sequence[Observer] = ()) -> None:
        self.store = store
        self.run_id = run_id
        self.observers = observers
        self.state = State()
        self.claim: Claim | None = None  # Set while this is the driver's journal.
        self.usurped = False
        self.staged: list[str] = []  # The rows of events that are folded and not yet committed,
        self._closed: list[CallState] = []  # and the calls that they closed.
        self._indexed: object = None  # What the store's summary says of the run.
        self._turn = asyncio.Lock()

    async def load(self) -> "Journal":
        """Read a run that must exist."""
        if is_id(self.run_id):
            await self.refresh()
        if not self.state.events:
            raise self._unknown()
        return self

    def _unknown(self) -> UnknownRun:
        return UnknownRun(
            f"There is no run {self.run_id!r} in {self.store.place}. Check the id and the store."
        )

    async def refresh(self) -> bool:
        """Fold in what others have appended, and say whether there was any."""
        async with self._turn:
            return await self._catch_up()

    async def _catch_up(self) -> bool:
        known = len(self.state.events)
        missed = await self.store.read(self.run_id, known)
        if self.staged:  # Since the read began. Their commit will meet whatever was missed.
            return False
        for seq, row in enumerate(missed, known + 1):
            try:
                event = rows.decode(row, self.run_id, seq)
                self.state.apply(event)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise StoreError(
                    f"Event {seq} of run {self.run_id} in {self.store.place} is damaged. "
                    "Restore the store from a backup."
                ) from None
            self.usurped |= isinstance(event, ev.Resumed)
        if missed:
            self._indexed = self.state.status, self.state.pending
        return bool(missed)

    @property
    def lost(self) -> bool:
        """Whether another driver may have taken the run over."""
        return self.claim is not None and (self.usurped or not self.claim.held())

    def check_claim(self) -> None:
        if self.lost:
            raise RunBusy(f"This process lost its hold on run {self.run_id}, and has stopped.")

    def stage(self, event: ev.Event) -> None:
        """Fold an event in now, and leave it to share the next commit.

        This is for the driver's own bookkeeping, which only a cancel can overtake.
        """
        state = self.state
        object.__setattr__(event, "run_id", self.run_id)
        object.__setattr__(event, "seq", len(state.events) + 1)
        object.__setattr__(event, "at", clock.now())
        self.staged.append(rows.encode(event))
        self._closed += state.apply(event)

    async def append(self, *events: ev.Event, when: Callable[[], object]) -> bool:
        """Commit what is staged, and `events` too if `when()` holds of the run right up to them."""
        state = self.state
        async with self._turn:
            while True:
                known, own = len(state.events) - len(self.staged), len(self.staged)
                try:
                    self.check_claim()
                    holds = bool(when())
                    for event in events if holds else ():
                        self.stage(event)
                    batch, closed = state.events[known:], self._closed
                    if not batch or await self._commit(known, batch):
                        break
                except BaseException:
                    self._rewind(known)
                    raise
                self._rewind(known)
                if not await self._catch_up():
                    raise self._unknown()
                for event in () if state.ended else batch[:own]:
                    self.stage(event)
            self.staged, self._closed = [], []
            self._indexed = state.status, state.pending
        if closed and log.isEnabledFor(logging.INFO):
            for call in closed:
                _log_call(self.run_id, call)
        for event in batch if self.observers else ():
            await publish(self.observers, event, state)
        return holds

    def _commit(self, known: int, batch: list[ev.Event]) -> Awaitable[bool]:
        state = self.state
        running = state.status == "running"
        unchanged = running and self._indexed == ("running", state.pending)
        return self.store.append(
            self.run_id,
            known + 1,
            self.staged,
            summary=None if unchanged else summarize(state),
            durable=not (running and self.claim) or _must_outlast_power_loss(batch),
            claim=self.claim,
        )

    def _rewind(self, known: int) -> None:
        self.staged, self._closed = [], []
        if known < len(self.state.events):
            self.state.refold(self.state.events[:known])

    async def follow(self, since: int) -> AsyncIterator[ev.Event]:
        """Each event after `since`, as it comes, for as long as the run runs or waits."""
        pause = 0.0
        while True:
            for event in self.state.events[max(since, 0) :]:
                since, pause = event.seq, 0
                yield event
            if self.state.status not in ("running", "waiting"):
                return
            pause = min(pause * 2 + 0.01, 0.25)
            await asyncio.sleep(pause)
            last = len(self.state.events) - 1
            if not await self.refresh() and not await self.store.read(self.run_id, last):
                return  # It was cancelled and deleted between two looks.

    async def root(self) -> "Journal":
        """The run at the top of this one's tree."""
        parent = self.state.started.parent
        return await (await Journal(self.store, parent).load()).root() if parent else self

    async def children(self) -> list["Journal"]:
        """The child runs that have been started."""
        children = [Journal(self.store, call.child or "") for call in self.state.delegations]
        return [child for child in children if await child.refresh()]

    async def tree(self) -> list["Journal"]:
        """This run and all below it, parents first."""
        tree = [self]
        for member in tree:
            tree += await member.children()
        return tree

    async def snapshot(self) -> Run[Any]:
        """The run with its children. A typed output is plain JSON here."""
        run = self.state.freeze()
        if self.state.delegations:
            run = replace(run, children=tuple([await c.snapshot() for c in await self.children()]))
        return run


async def read_run(store: Store, run_id: str) -> Run[Any]:
    """Read a run without its agent."""
    return await (await Journal(store, run_id).load()).snapshot()


def _must_outlast_power_loss(batch: list[ev.Event]) -> bool:
    for event in batch:
        if isinstance(event, (ev.Attempted, ev.Finished)) and event.effect not in (None, "read"):
            return True
    return False


def summarize(state: State) -> Summary:
    outcomes: dict[str, dict[str, int]] = {}
    for call in state.calls.values():
        if call.outcome:
            counts = outcomes.setdefault(call.tool[:64], {})
            counts[call.outcome] = counts.get(call.outcome, 0) + 1
    expiries = [item.expires_at for item in state.pending if item.expires_at]
    children = [call.delegated.status if call.delegated else None for call in state.delegations]
    half_cancelled = state.status == "cancelled" and not {*children} <= {"done", "cancelled"}
    started = state.started
    return Summary(
        id=started.run_id,
        agent=started.agent,
        user=started.user,
        conversation=started.conversation,
        parent=started.parent,
        text=started.text[:200],
        status=state.status,
        reason=state.reason,
        pending=state.pending,
        created=started.at,
        updated=state.events[-1].at,
        due=0 if state.status == "running" or half_cancelled else min(expiries, default=None),
        seq=len(state.events),
        steps=state.steps,
        seconds=state.seconds,
        usage=state.usage,
        outcomes=outcomes,
    )


def _log_call(run_id: str, call: CallState) -> None:
    tool = call.tool if call.effect else "?"  # An unlisted name is the model's own text.
    line = "run=%s tool=%s outcome=%s seconds=%.3f retries=%d"
    log.info(line, run_id, tool, call.outcome, call.seconds, max(call.attempts - 1, 0))
