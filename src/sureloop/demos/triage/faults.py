"""A tracker and a model that go wrong on purpose."""

import inspect
import sqlite3
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from sureloop.demos.triage.export import State
from sureloop.demos.triage.tracker import Counts, Hits, Issue, Tracker
from sureloop.models import Model, Reply, Request, is_priced


@dataclass(frozen=True)
class FaultyTracker(Tracker):
    """Search is down, counting is broken, and the first read of each issue hangs."""

    tried: set[int] = field(default_factory=set)

    def search(self, query: str, state: State | None = None) -> Hits:
        raise sqlite3.OperationalError("database is locked")

    def count(self, by: Literal["label", "state"], state: State | None = None) -> Counts:
        raise sqlite3.DatabaseError("database disk image is malformed")

    def issue(self, number: int) -> Issue | None:
        if number not in self.tried:
            self.tried.add(number)
            time.sleep(30)
        return super().issue(number)


@dataclass(frozen=True)
class CutOff:
    """Any model, with the arguments of its first calls cut off in the middle."""

    model: Model

    @property
    def priced(self) -> bool:
        return is_priced(self.model)

    async def reply(self, request: Request) -> Reply:
        pending = self.model.reply(request)
        reply = await pending if inspect.isawaitable(pending) else pending
        if request.calls or not reply.calls:
            return reply
        cut = (replace(c, arguments=c.arguments[: len(c.arguments) // 2]) for c in reply.calls)
        return replace(reply, calls=tuple(cut))
