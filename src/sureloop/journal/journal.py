"""One run's events in a store, and its state, kept in step.

Anyone may append. Each append names the position that it expects, so of two writers one loses,
reads what it missed, and decides again. A decision therefore needs no lock, and two decisions on
one call cannot both count.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cached_property
from typing import Any

from sureloop import clock
from sureloop import events as ev
from sureloop.codec import UnknownName
from sureloop.errors import StoreError, UnknownRun, UsageError, log
from sureloop.files import File
from sureloop.journal import index
from sureloop.journal.call import CallState
from sureloop.journal.format import decode, encode
from sureloop.journal.observers import Observer, publish
from sureloop.journal.run import Run
from sureloop.journal.state import State
from sureloop.journal.wakeups import following, wake_followers
from sureloop.stores import Claim, OverLimit, Store, claim_key, lost_claim
from sureloop.text import is_id

LOOK_SECONDS = 0.01, 0.25  # A follower's first and longest pause between two reads of the store.


class Unreadable(StoreError):
    """One run's events cannot be read, though the rest of the store can."""


class Journal:
    def __init__(
        self,
        store: Store,
        run_id: str,
        observers: Sequence[Observer] = (),
        parent: "Journal | None" = None,
    ) -> None:
        self.store, self.run_id, self.observers = store, run_id, observers
        self.parent = parent
        self.children: dict[str, Journal] = {}  # Those that have been read so far.
        self.state = State()
        self.claim: Claim | None = None  # Set while this is the driver's journal.
        self.clock_zero: float | None = None  # When the working time would have been 0.
        self.overtaken = False  # Another driver has resumed the run.
        self.unsynced = False
        self.lock = asyncio.Lock()
        # These events are part of the state already, and go into the next commit.
        self.staged: list[ev.Event] = []
        self._changed_calls: list[CallState] = []
        self._indexer = index.Indexer(self.state)

    @property
    def root(self) -> "Journal":
        """The run at the top of this one's tree."""
        return self.parent.root if self.parent else self

    @cached_property
    def keys(self) -> index.Keys:
        return index.Keys(self.root.state.started)

    @property
    def claim_key(self) -> str:
        return claim_key(self.root.run_id, self.root.state.started.conversation)

    def child(self, call: CallState) -> "Journal":
        """The journal of a call's child run. Refresh it before use."""
        assert call.child is not None
        if call.child not in self.children:
            self.children[call.child] = Journal(self.store, call.child, self.observers, self)
        return self.children[call.child]

    # Reading.

    async def load(self) -> "Journal":
        """Read a run that must exist, and the runs above it."""
        if is_id(self.run_id):
            await self.refresh()
        if not self.state.events:
            raise self._unknown()
        if (parent := self.state.started.parent) and not self.parent:
            self.parent = await Journal(self.store, parent, self.observers).load()
            self.parent.children[self.run_id] = self
        return self

    async def refresh(self) -> bool:
        """Fold in what others have appended, and say whether there was any."""
        async with self.lock:
            return await self._catch_up()

    async def _catch_up(self) -> bool:
        known = len(self.state.events) - len(self.staged)
        # The last known row is read again, since its absence is what shows a deleted run.
        rows = await self.store.read(self.run_id, max(known - 1, 0))
        if known and not rows:
            raise self._unknown()
        if self.staged:  # Their commit will meet whatever was missed.
            return False
        missed = rows[1:] if known else rows
        if not missed:
            return False
        changed: list[CallState] = []
        try:
            for seq, row in enumerate(missed, known + 1):
                event = decode(row, self.run_id, seq)
                changed += self.state.apply(event)
                self.overtaken |= isinstance(event, ev.Resumed)
            self._indexer.count_as_indexed(changed)
        except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
            raise self._unreadable(seq, error) from None
        return True

    async def follow(self, since: int) -> AsyncIterator[list[ev.Event]]:
        """The events after `since`, in batches as they come, while the run runs or waits."""
        idle_looks = 0
        with following(self.run_id) as next_commit:
            while True:
                if batch := self.state.events[since:]:
                    since, idle_looks = batch[-1].seq, 0
                    yield batch
                if self.state.status not in ("running", "waiting"):
                    return
                # Another process's commits can only be found by looking.
                await next_commit(clock.backoff(idle_looks, *LOOK_SECONDS))
                idle_looks += 1
                try:
                    await self.refresh()
                except UnknownRun:  # It was cancelled and deleted between two looks.
                    return

    async def started_children(self) -> list["Journal"]:
        children = []
        for call in self.state.delegations:
            child, noted = self.child(call), call.delegated
            state = child.state
            at_rest = state.ended and not state.pending
            if not (at_rest and noted and noted.child_seq <= len(state.events)):
                await child.refresh()
            if state.events:
                children.append(child)
        return children

    async def tree(self) -> list["Journal"]:
        """This run and all below it, parents first."""
        tree = [self]
        for member in tree:
            tree += await member.started_children()
        return tree

    async def snapshot(self) -> Run[Any]:
        """The run with its children. A typed output is plain JSON here."""
        children = await self.started_children()
        return self.state.view(tuple([await child.snapshot() for child in children]))

    # Writing.

    def check_claim(self) -> None:
        """Raise if another driver may have taken the run over."""
        if self.claim and (self.overtaken or not self.claim.held()):
            raise lost_claim(self.run_id)

    async def stage(self, event: ev.Event) -> None:
        """Fold an event in, if it may come next, and leave it to share the next commit."""
        async with self.lock:  # Another task's commit may be under way, and would not store it.
            self._stage(event)

    def _stage(self, event: ev.Event) -> bool:
        if not self.state.allows(event):
            return False
        fill_in = object.__setattr__  # The event is frozen, but nobody else has seen it yet.
        fill_in(event, "run_id", self.run_id)
        fill_in(event, "seq", len(self.state.events) + 1)
        fill_in(event, "at", clock.now())
        if self.clock_zero is not None:
            fill_in(event, "elapsed", math.ceil((time.monotonic() - self.clock_zero) * 1e4) / 1e4)
        self.staged.append(event)
        self._changed_calls += self.state.apply(event)
        return True

    async def append(
        self,
        *events: ev.Event,
        when: Callable[[], object] | None = None,
        files: Sequence[File] = (),
    ) -> bool:
        """Commit what is staged, and `events` too if they are allowed and `when()` holds."""
        return await self.update(lambda: events if not when or when() else (), files=files)

    async def update(
        self,
        decide: Callable[[], Sequence[ev.Event]],
        files: Sequence[File] = (),
        sync: bool = True,
    ) -> bool:
        """Commit the events that `decide` gives for the present state, and say if there were any.

        If another writer gets in first, `decide` is asked again. A caller that passes `sync=False`
        calls `sync` before it reports success.
        """
        async with self.lock:
            while True:
                earlier = list(self.staged)
                try:
                    self.check_claim()
                    added = list(filter(self._stage, decide()))
                    batch, changed = self.staged, self._changed_calls
                    if not batch or await self._commit(files if added else (), sync):
                        break
                except OverLimit:
                    self._rewind(earlier)
                    if not self.state.events:
                        raise self._deleted() from None
                    raise
                except BaseException:
                    self._rewind([])
                    raise
                self._rewind([])
                if not await self._catch_up():
                    raise self._unknown()
                for event in earlier:
                    self._stage(event)
        if batch:
            wake_followers(self.run_id)
            _log_outcomes(self.run_id, changed)
            await publish(self.observers, batch, self.state)
        return bool(added)

    async def sync(self) -> None:
        """Sync to disk whatever `update` left unsynced, in this run or below it."""
        for child in self.children.values():
            await child.sync()
        if self.unsynced:
            await self.store.append(self.run_id, 0, (), summary=None, durable=True, claim=None)
            self.unsynced = False

    async def _commit(self, files: Sequence[File], sync: bool) -> bool:
        batch = self.staged
        driving_on = self.claim and self.state.status == "running"
        # A driver's other events survive `kill -9` too, and only a power cut can lose them.
        durable = sync and (not driving_on or any(map(_is_about_an_effect, batch)))
        committed = await self.store.append(
            self.run_id,
            batch[0].seq,
            list(map(encode, batch)),
            summary=self._indexer.new_summary(),
            durable=durable,
            claim=self.claim,
            changes=self._indexer.changes(batch, self._changed_calls, files, self.keys),
        )
        if committed:
            self.staged, self._changed_calls = [], []
            self.unsynced = not durable and (self.unsynced or not sync)
        return committed

    def _rewind(self, keep_staged: list[ev.Event]) -> None:
        """Take back the staged events, whose commit has failed."""
        if self.staged:
            self.state.refold(self.state.events[: -len(self.staged)])
            self.staged, self._changed_calls = [], []
            self._indexer = index.Indexer(self.state)
            self._indexer.count_as_indexed(self.state.calls.values())
        for event in keep_staged:
            self._stage(event)

    # Errors.

    def _unknown(self) -> UnknownRun:
        return UnknownRun(
            f"There is no run {self.run_id!r} in {self.store.place}. Check the id and the store."
        )

    def _deleted(self) -> UsageError:
        return UsageError(
            f"Run {self.run_id!r} was deleted, and its id cannot be used again, since that could "
            "repeat its writes. If this is a new request, give it a new run_id."
        )

    def _unreadable(self, seq: int, error: Exception) -> StoreError:
        where = f"Event {seq} of run {self.run_id} in {self.store.place}"
        if isinstance(error, UnknownName):
            return Unreadable(f"{where} has {error}, unknown to this release. Upgrade Sureloop.")
        return Unreadable(f"{where} is damaged. Restore the store from a backup.")


async def read_run(store: Store, run_id: str) -> Run[Any]:
    """Read a run without its agent."""
    return await (await Journal(store, run_id).load()).snapshot()


def _is_about_an_effect(event: ev.Event) -> bool:
    if isinstance(event, (ev.Attempted, ev.Finished)):
        return event.effect not in (None, "read")
    return isinstance(event, ev.Suspended)


def _log_outcomes(run_id: str, calls: list[CallState]) -> None:
    for call in dict.fromkeys(calls) if log.isEnabledFor(logging.INFO) else ():
        if call.outcome:
            tool = call.tool if call.effect else "?"  # An unlisted name is the model's own text.
            line = "run=%s tool=%s outcome=%s seconds=%.3f retries=%d"
            log.info(line, run_id, tool, call.outcome, call.seconds, max(call.attempts - 1, 0))
