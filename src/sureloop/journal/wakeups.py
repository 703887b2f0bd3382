"""Wakes those who follow a run when this process commits to it, so they need not wait for a poll.

A wake-up only makes a follower read its store, and a follower polls too. So neither a needless
wake-up nor a lost one does harm, and nothing here needs a lock.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from sureloop.concurrency import per_process

_by_run_id = per_process(WeakValueDictionary[str, set[Callable[[], None]]])


@contextmanager
def following(run_id: str) -> Iterator[Callable[[float], Awaitable[None]]]:
    """A function that waits, for at most so many seconds, for a commit since its last call."""
    committed, loop = asyncio.Event(), asyncio.get_running_loop()

    def wake() -> None:
        with suppress(RuntimeError):  # The follower's loop has been closed.
            loop.call_soon_threadsafe(committed.set)

    async def next_commit(seconds: float) -> None:
        timer = loop.call_later(seconds, committed.set)
        try:
            await committed.wait()
        finally:
            timer.cancel()
        committed.clear()

    followers = _by_run_id().setdefault(run_id, set())
    followers.add(wake)
    try:
        yield next_commit
    finally:
        followers.remove(wake)


def wake_followers(run_id: str) -> None:
    for wake in list(_by_run_id().get(run_id, ())):
        wake()
