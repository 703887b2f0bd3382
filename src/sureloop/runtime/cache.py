"""The last few runs that were decided on, so that the next decision reads only what is new.

A run is taken out of the cache while a verb uses it, so no two tasks ever share a journal. What is
cached is never trusted to be current: the store is asked for newer events each time. Work that
goes on beside the verbs, as notifications do, keeps a journal of its own under another `use`.
"""

import asyncio
import threading
from collections.abc import Sequence

from sureloop.concurrency import per_process
from sureloop.journal.journal import Journal
from sureloop.journal.observers import Observer
from sureloop.journal.state import State
from sureloop.stores import Store

SIZE = 64
SLOW_TO_READ = 32  # Events.

_cache = per_process(lambda: (threading.Lock(), dict[tuple[Store, str, str], Journal]()))


async def take(store: Store, run_id: str, observers: Sequence[Observer], use: str = "") -> Journal:
    """The journal of a run that must exist, brought up to date."""
    lock, journals = _cache()
    with lock:
        journal = journals.pop((store, run_id, use), None)
    if journal is None:
        return await Journal(store, run_id, observers).load()
    for member in _members(journal):
        member.observers, member.lock = observers, asyncio.Lock()  # The event loop may be another.
    if journal.parent:
        await journal.root.refresh()
    return await journal.load()


def keep(journal: Journal, use: str = "") -> None:
    """Give back a journal that nothing else is using."""
    state = journal.state
    likely_next = state.status == "waiting" or len(state.events) > SLOW_TO_READ
    if likely_next and not (state.ended or journal.staged):
        for member in _members(journal):
            _forget_files(member.state)
        lock, journals = _cache()
        with lock:
            journals[journal.store, journal.run_id, use] = journal
            if len(journals) > SIZE:
                del journals[next(iter(journals))]


def _members(journal: Journal) -> list[Journal]:
    """The runs of its tree that have been read."""
    members = [journal.root]
    for member in members:
        members += member.children.values()
    return members


def _forget_files(state: State) -> None:
    """Files can be large, so the messages that hold them are made again when they are needed."""
    if state.has_files:
        state.derived.pop("request", None)
        for turn in state.turns:
            if any(call.files for call in turn.calls):
                turn.rendered = None
