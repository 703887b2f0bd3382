"""What a store does: keep events in order, index runs, and give each run one driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from pydantic import TypeAdapter

from sureloop.events import Pending, Status
from sureloop.messages import Usage
from sureloop.text import dumps, is_id

_MANY = 2**61  # A limit and an offset of this size still fit SQL's integers together.


@dataclass(frozen=True, slots=True)
class Summary:
    """A run's row in lists, written with its events. Only its figures lag, while it runs."""

    id: str
    agent: str
    user: str | None
    conversation: str | None
    parent: str | None
    text: str  # The start of the request.
    status: Status
    reason: str | None
    pending: tuple[Pending, ...]
    created: float
    updated: float
    due: float | None  # From when it needs a driver: 0 for now, or an approval's expiry.
    seq: int
    steps: int
    seconds: float
    usage: Usage
    outcomes: dict[str, dict[str, int]]  # Calls counted by tool, then by outcome.

    def encode(self) -> str:
        return dumps(self).decode()

    @staticmethod
    def decode(row: str) -> "Summary":
        return _reader().validate_json(row)


@cache
def _reader() -> TypeAdapter[Summary]:
    return TypeAdapter(Summary)


@dataclass(frozen=True, kw_only=True)
class Query:
    """Which runs to list, newest first. A field left as None does not filter."""

    agent: str | None = None
    user: str | None = None
    status: str | None = None
    conversation: str | None = None
    prefix: str | None = None  # Of the id.
    since: float | None = None  # Created at or after this Unix time,
    until: float | None = None  # and before this one.
    due: float | None = None  # Needs a driver by this time.
    pending: bool = False  # Only runs that hold something for a person.
    top_level: bool = False  # Only runs without a parent.
    limit: int | None = None
    offset: int = 0

    def sql(self, placeholder: Callable[[int], str]) -> tuple[str, list[Any]]:
        """The clauses after `FROM runs`, and their parameters, numbered from 1."""
        names = (self.agent, self.user, self.status, self.conversation, self.prefix)
        if not all(name is None or is_id(name) for name in names):
            return "WHERE FALSE", []
        tests = {
            "agent =": self.agent,
            "user_id =": self.user,
            "status =": self.status,
            "conversation =": self.conversation,
            "id >=": self.prefix,
            "id <": self.prefix and self.prefix + "\U0010ffff",
            "created >=": self.since,
            "created <": self.until,
            "due <=": self.due,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        clauses = [f"{test} {placeholder(n)}" for n, test in enumerate(given, 1)]
        clauses += ["pending > 0"] * self.pending + ["parent IS NULL"] * self.top_level
        limit = _MANY if self.limit is None else min(self.limit, _MANY)
        page = f"LIMIT {limit:d} OFFSET {min(self.offset, _MANY):d}"
        # With "+ 0" a planner sorts the few matches of these, and does not scan in order for them.
        order = "n" if self.due is None and self.prefix is None else "n + 0"
        where = " AND ".join(clauses) or "TRUE"
        return f"WHERE {where} ORDER BY {order} DESC {page}", list(given.values())


def claim_key(run_id: str, conversation: str | None) -> str:
    """What a run's driver holds. A conversation's runs share one driver."""
    return f"conversation {conversation}" if conversation else f"run {run_id}"


class Claim(Protocol):
    """The right to drive a run, or any run of a conversation."""

    def held(self) -> bool:
        """False once another driver may have taken over. No I/O."""

    async def release(self) -> None: ...


class Store(ABC):
    """Usable from any thread and event loop. Every failure is a `StoreError`."""

    def __init__(self, place: str) -> None:
        self.place = place  # A path, or a URL without its password.

    async def connect(self) -> None:
        """Open the store now, so that a bad one fails here and not at its first real use."""
        await self.find(Query(limit=1))

    @abstractmethod
    async def append(
        self,
        run_id: str,
        seq: int,
        rows: Sequence[str],
        *,
        summary: Summary | None,
        durable: bool,
        claim: Claim | None,
    ) -> bool:
        """Commit `rows` from position `seq` on, with the summary if there is one, all or nothing.

        False unless `seq` is the run's next position. `RunBusy` if `claim` has been lost.
        A `durable` append returns once it and all before it are synced to disk.
        """

    @abstractmethod
    async def read(self, run_id: str, since: int = 0) -> list[str]:
        """The run's rows after position `since`."""

    @abstractmethod
    async def claim(self, key: str) -> Claim:
        """Become the only holder of `key`, or raise `RunBusy`."""

    @abstractmethod
    async def find(self, query: Query) -> list[Summary]: ...

    @abstractmethod
    async def delete(self, run_id: str) -> None: ...

    @abstractmethod
    async def put(self, shelf: str, key: str, value: str) -> None:
        """Keep a record beside the runs, such as an eval's result, replacing any of that key."""

    @abstractmethod
    async def records(self, shelf: str | None = None) -> list[tuple[str, str, str]]:
        """The (shelf, key, value) of each record on one shelf or on all, sorted."""
