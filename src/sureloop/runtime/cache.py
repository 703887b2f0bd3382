"""The last few runs that were decided on, so that the next decision reads only what is new.

A run is taken out of the cache, with its whole tree, while a verb uses it, so no two tasks ever
share a journal. What is cached is never trusted to be current: the store is asked for newer events
each time.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from sureloop.concurrency import per_process
from sureloop.journal.family import lineage
from sureloop.journal.journal import Journal
from sureloop.journal.observers import Observer
from sureloop.journal.state import State
from sureloop.stores import Store

SIZE = 64
COPIES = 3  # Of one tree. A decision, a driver and a notification may each be using it.
SLOW_TO_READ = 32  # Events.


class _Tree(NamedTuple):
    store: Store
    members: dict[str, Journal]  # The runs that have been read, by id.


_cache = per_process(lambda: (threading.Lock(), deque[_Tree](maxlen=SIZE)))  # The newest first.


async def take(store: Store, run_id: str, observers: Sequence[Observer]) -> Journal:
    """The journal of a run that must exist, brought up to date."""
    lock, trees = _cache()
    with lock:
        if copies := _with_run(trees, store, run_id):
            trees.remove(copies[0])
    if not copies:
        return await Journal(store, run_id, observers).load()
    for member in copies[0].members.values():
        member.observers, member.lock = observers, asyncio.Lock()  # The event loop may be another.
    journal = await copies[0].members[run_id].load()
    for above in list(lineage(journal))[1:]:
        await above.refresh()
    return journal


def keep(journal: Journal) -> None:
    """Give back a journal that nothing else is using."""
    state = journal.state
    likely_next = state.status == "waiting" or len(state.events) > SLOW_TO_READ
    if not likely_next or state.ended:
        return
    members = [journal.root]
    for member in members:
        if member.staged:
            return
        members += member.children.values()
        _forget_files(member.state)
    lock, trees = _cache()
    with lock:
        for oldest in _with_run(trees, journal.store, journal.root.run_id)[COPIES - 1 :]:
            trees.remove(oldest)
        trees.appendleft(_Tree(journal.store, {member.run_id: member for member in members}))


def _with_run(trees: deque[_Tree], store: Store, run_id: str) -> list[_Tree]:
    return [tree for tree in trees if run_id in tree.members and tree.store is store]


def _forget_files(state: State) -> None:
    """Files can be large, so the messages that hold them are made again when they are needed."""
    if state.has_files:
        state.derived.pop("request", None)
        for turn in state.turns:
            if any(call.files for call in turn.calls):
                turn.rendered = None
