"""Telling when a write has been proposed before.

A write is dropped only when it is certain that it would add nothing. In every other case of two
writes that look alike, a person is asked, and is told of the first.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from sureloop import clock
from sureloop.calls import Call
from sureloop.errors import UnknownRun
from sureloop.gate.gate import Gate
from sureloop.journal.call import TIMERS, CallState
from sureloop.journal.index import IndexedCall
from sureloop.journal.journal import Journal
from sureloop.journal.storage import index_old_runs
from sureloop.stores import Query
from sureloop.text import digest

SAME_USER_SECONDS = 86_400
CANDIDATES = 10  # How many of the latest identical calls are looked at first.
OLD_RUNS_AT_ONCE = 1000


class Write(NamedTuple):
    """The write that is being checked."""

    call: CallState
    fingerprints: tuple[str, ...]
    exact: bool
    arguments: str

    def surely_equals(self, other: IndexedCall) -> bool:
        """Of a call that shares a fingerprint with this one."""
        if other.exact is None:  # Format 1 did not record this, and its fingerprints were looser.
            return self.exact and other.arguments == digest(self.arguments)
        return self.exact and other.exact


@dataclass(frozen=True)
class Duplicate:
    """An earlier write that is, or may be, identical to a new one."""

    call: Call
    repeats: bool = False  # The new call must not run. Otherwise it may, if a person agrees.
    blocks: bool = False  # Nothing says that the change will have happened.


async def in_family(gate: Gate, write: Write) -> Duplicate | None:
    """An identical write in the run, its tree or its conversation, that is open or took effect."""
    state, call = gate.state, write.call
    relatives: list[IndexedCall] = []
    if gate.has_relatives:
        root = gate.journal.root.state.started
        old_runs = (
            Query(conversation=root.conversation)
            if root.conversation
            else Query(prefix=root.run_id)
        )
        keys = [gate.journal.keys.of_write(each).family for each in write.fingerprints]
        relatives = await _in_other_runs(gate, write, keys, old_runs, skip_left=True)
    for other in relatives:
        if other.call.outcome in (None, "unknown") and write.surely_equals(other):
            return Duplicate(other.call, repeats=True, blocks=True)
    own = [
        other
        for fingerprint in write.fingerprints
        for other in state.writes.get(fingerprint, ())
        if _goes_before(other, call) and other.may_take_effect and not other.expired(clock.now())
    ]
    if own:
        latest = max(own, key=lambda other: other.position)
        indexed = IndexedCall.of(latest)
        half_done = latest.blocks  # A child may have made only some of its changes.
        repeats = write.surely_equals(indexed) and _nothing_between(gate, latest, call)
        return Duplicate(indexed.call, repeats and not half_done)
    return Duplicate(relatives[0].call) if relatives else None


async def _was_left(gate: Gate, call: Call) -> bool:
    """Whether another run stopped or failed before this call of it could start.

    Such a call may never run. If its run is resumed after all, it is checked again first, and
    so is each write of a child.
    """
    if call.outcome or call.waiting or (call.attempts and not call.child):
        return False
    with suppress(UnknownRun):
        root = (await Journal(gate.journal.store, call.run_id).load()).root
        return root.run_id != gate.journal.root.run_id and root.state.status in (
            "stopped",
            "failed",
        )
    return False


def _goes_before(other: CallState, call: CallState) -> bool:
    """An independent call can overtake. If it was approved as a duplicate, two are wanted."""
    overtook = other.attempts and other.admitted and not other.admitted.duplicate_of
    return other.position < call.position or bool(overtook)


def _nothing_between(gate: Gate, first: CallState, second: CallState) -> bool:
    """Whether no write or pause comes between two identical writes, as in lock, unlock, lock."""
    state = gate.state
    start = first.position if first.open else -1
    for other in state.turns[-1].calls:
        matters = other.effect != "read" or other.group == TIMERS
        if start < other.position < second.position and other.open and matters:
            return False
    if first.open:
        return not (state.last_write and state.last_write.position > first.position)
    # While this run was waiting, another run of its conversation may have undone the first.
    has_paused = state.resumed > first.changed and gate.journal.root.state.started.conversation
    return state.last_write is first and not has_paused


async def of_same_user(gate: Gate, write: Write) -> Duplicate | None:
    """The same user's identical write in any run of the agent: open, or done in the last day."""
    root, since = gate.journal.root.state.started, clock.now() - SAME_USER_SECONDS
    old_runs = Query(agent=root.agent, user=root.user, limit=OLD_RUNS_AT_ONCE)
    keys = [gate.journal.keys.of_write(each).user for each in write.fingerprints]
    for other in await _in_other_runs(gate, write, keys, old_runs):
        # Whoever approved the other call as a duplicate has already accepted that there are two.
        accepted = other.duplicate_of and write.call.approved_by
        if not accepted and (other.call.outcome in (None, "unknown") or other.call.at >= since):
            return Duplicate(other.call)
    return None


async def _in_other_runs(
    gate: Gate, write: Write, keys: list[str], old_runs: Query, skip_left: bool = False
) -> list[IndexedCall]:
    """The latest calls that share a fingerprint with the write and may take effect."""
    store, limit = gate.journal.store, CANDIDATES
    await index_old_runs(store, old_runs)
    while True:
        pages = (await store.calls_with(keys, limit, but_run=gate.journal.run_id)).values()
        found = [IndexedCall.decode(data) for page in pages for data in page if data]
        others = [
            other
            for other in sorted(found, key=lambda other: -other.call.at)
            if not (_has_expired(other) or _comes_second(write, other))
            and not (skip_left and await _was_left(gate, other.call))
        ]
        # A page that is full of calls that do not count may hide an older one that does.
        if others or not any(len(page) == limit and any(page) for page in pages):
            return others
        limit *= 4


def _has_expired(other: IndexedCall) -> bool:
    return bool(other.expires_at and other.expires_at <= clock.now() and not other.call.attempts)


def _comes_second(write: Write, other: IndexedCall) -> bool:
    """Two calls that were checked at the same moment may have missed each other.

    When they are checked again, the older one goes ahead, and the newer one is its duplicate.
    """
    this, call = write.call, other.call
    newer = other.duplicate_of or (call.at, call.id) > (this.at, this.id)
    return bool(this.stage == "ready" and newer and call.outcome is None and not call.attempts)
