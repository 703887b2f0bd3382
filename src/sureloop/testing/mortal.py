"""A store as one process sees it, up to the moment when that process dies.

All that outlasts a process is its commits and its tools' effects. So dying before or after each
commit covers every case: the moment after a tool's effect is the one before its result's commit.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sureloop import events as ev
from sureloop.lowlevel import Store, decode
from sureloop.models import Reply


class Crash(BaseException):
    """The simulated death. Like `kill -9`, nothing in the loop can handle it."""


@Store.register
class MortalStore:
    """Dies at point number `fatal`, counted from 1, and from then on does nothing."""

    def __init__(self, store: Store, fatal: int | None = None) -> None:
        self.place = store.place
        self._store, self.fatal = store, fatal
        self.passed = 0
        self.died: str | None = None  # Where.
        self.replaced = False  # Another process has taken its place.
        # The replies that it got and has not committed, by their run's agent and request.
        self.unrecorded: dict[tuple[str, str], list[Reply]] = defaultdict(list)
        self._requests: dict[str, tuple[str, str]] = {}  # The same two, by run.
        self._attempted: set[str] = set()

    @property
    def _alive(self) -> Store:
        if self.died:
            raise Crash(self.died)
        return self._store

    def point(self, where: str) -> None:
        self.passed += 1
        if self.passed == self.fatal:
            self.died = where
        if self.died:
            raise Crash(self.died)

    async def append(self, run_id: str, seq: int, rows: Sequence[str], **options: Any) -> bool:
        if not rows:  # It only syncs.
            return await self._alive.append(run_id, seq, rows, **options)
        events = [decode(row, run_id, n) for n, row in enumerate(rows, seq)]
        last, ran = events[-1], ""
        what = "the commit of " + " + ".join(event.type for event in events)
        if isinstance(last, ev.CallEvent):
            what += f" ({last.tool})"
            ran = f"after {last.tool} ran, " if last.call in self._attempted else ""
            self._attempted.discard(last.call)
            if isinstance(last, ev.Attempted):
                self._attempted.add(last.call)
        self.point(f"{ran}before {what}")
        appended = await self._store.append(run_id, seq, rows, **options)
        for event in events if appended else ():
            self._note(event)
        self.point(f"after {what}")
        return appended

    def _note(self, event: ev.Event) -> None:
        if isinstance(event, ev.Started):
            self._requests[event.run_id] = event.agent, event.text
        elif isinstance(event, ev.Replied | ev.Summarized) and event.run_id in self._requests:
            self.unrecorded[self._requests[event.run_id]].clear()

    def __getattr__(self, name: str) -> Any:
        """Every other use of the store. A claim is released as the Crash unwinds, as at a death."""
        return getattr(self._alive, name)
