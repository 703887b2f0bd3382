"""What a store does: keep events in order, index runs and calls, and give each run one driver.

A store never interprets an event. Whatever it must know comes with the append, in the same commit.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple, Protocol

from sureloop.errors import RunBusy
from sureloop.events import Pending, Status
from sureloop.files import File
from sureloop.messages import Usage
from sureloop.text import digest

LISTED_PENDING = 5  # A run's row holds only this many items, so that rewriting it stays cheap.


@dataclass(slots=True)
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
    pending: tuple[Pending, ...]  # The first few.
    created: float
    updated: float
    due: float | None  # From when it needs a driver: 0 for now, or when a wait runs out.
    seq: int
    steps: int
    seconds: float
    usage: Usage
    outcomes: dict[str, dict[str, int]]  # Calls counted by tool, then by outcome.
    waiting: int = 0  # How many items wait for a person.
    notify: float | None = None  # From when somebody should be told of one of those.
    changed: bool | None = None  # Whether a write took effect. None for a row of format 1.
    sandbox: str | None = None
    number: int = 0  # Set by the store when it lists runs. It grows in the order of creation.


@dataclass(kw_only=True, slots=True)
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
    notify: float | None = None  # Needs a notification by this time.
    pending: bool = False  # Only runs that hold something for a person.
    top_level: bool = False  # Only runs without a parent.
    unindexed: bool = False  # Only runs of format 1 whose calls are not in the index yet.
    text: str | None = None  # Words in its request or answer, or in a call of its tree.
    tool: str | None = None  # These three describe one call of the run or of a run below it.
    outcome: str | None = None
    by: str | None = None
    sandbox: str | None = None  # Here None does filter: it leaves out every trial,
    any_sandbox: bool = False  # unless this is set.
    before: int | None = None  # A `Summary.number`, for paging through many runs.
    limit: int | None = None
    offset: int = 0


@dataclass(slots=True)
class CallRow:
    """A call's row in the index of calls. A later row with the same id and run replaces it."""

    id: str
    run_id: str
    root: str  # The run at the top of its tree, which may be its own.
    agent: str
    root_agent: str
    user: str | None
    sandbox: str | None
    tool: str
    at: float
    outcome: str | None
    by: tuple[str, ...]  # Who decided on it.
    keys: tuple[str, ...]  # Hashes under which it can be looked up.
    data: str  # A JSON object. Search covers the values under "args" and "result".


@dataclass(frozen=True, kw_only=True)
class CallQuery:
    """Which calls to list, newest first by `at`. A field left as None does not filter."""

    agent: str | None = None  # Its own agent, or the one at the top of its tree.
    user: str | None = None
    tool: str | None = None
    outcome: str | None = None
    by: str | None = None
    text: str | None = None
    since: float | None = None
    until: float | None = None
    sandbox: str | None = None  # Here None does filter: it leaves out every trial.
    limit: int | None = None
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Reservation:
    """Sets how much `holder` holds of `key`. It outlives the run that made it.

    An amount of 0 holds nothing, which frees what was held. If there is a `limit`, the commit
    fails when the amounts that have not expired by `at` would add up to more than that.
    """

    key: str
    holder: str
    amount: Decimal
    at: float
    limit: Decimal | None = None
    expires: float | None = None


class Reserved(NamedTuple):
    """What is held of one key."""

    total: Decimal
    at: float | None  # When one of the reservations was made,
    holder: str | None  # and by whom.


def claim_key(root: str, conversation: str | None) -> str:
    """What a driver holds. A conversation's runs and their children share one driver."""
    return f"conversation {conversation}" if conversation else f"run {root}"


def deleted_key(run_id: str) -> str:
    """What is reserved when a run is deleted, so that its id is never used again."""
    return digest("deleted", run_id)


def lost_claim(run_id: str) -> RunBusy:
    return RunBusy(f"This process lost its hold on run {run_id}, and has stopped.")


class OverLimit(Exception):
    """A reservation would pass its limit, so nothing was committed."""


class Changes(NamedTuple):
    """What is committed together with a run's events."""

    calls: Sequence[CallRow] = ()
    reservations: Sequence[Reservation] = ()
    files: Sequence[File] = ()
    text: str | None = None  # More words by which search finds the run.


NO_CHANGES = Changes()


class Position(NamedTuple):
    """How far a run of a conversation has come."""

    id: str
    seq: int | None  # The number of its events, or None if it is running or that is not known.


class Claim(Protocol):
    """The right to drive a run and its relatives."""

    def held(self) -> bool:
        """False once another driver may have taken over. No I/O."""

    async def release(self) -> None: ...


class Store(ABC):
    """Usable from any thread and event loop. Every failure is a `StoreError`."""

    has_unindexed = False  # Whether `Query.unindexed` may match a run. Known after the first use.

    def __init__(self, place: str) -> None:
        self.place = place  # A path, or a URL without its password.

    async def connect(self) -> None:
        """Open the store now, so that a bad one fails here and not at its first real use."""
        await self.find(Query(limit=1))

    @abstractmethod
    async def close(self) -> None:
        """Leave the store whole, as before a process is ended. The next use opens it again."""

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
        changes: Changes = NO_CHANGES,
    ) -> bool:
        """Commit `rows` from position `seq` on, with the summary and the changes, all or nothing.

        False unless `seq` is the run's next position. It raises `RunBusy` if `claim` has been
        lost, `OverLimit`, or `HandedOver`. A `durable` append returns once it and all before it
        are synced to disk. If there are no rows, it only does that.
        """

    @abstractmethod
    async def read(self, run_id: str, since: int = 0, limit: int | None = None) -> list[str]:
        """The run's rows after position `since`."""

    @abstractmethod
    async def claim(self, key: str) -> Claim:
        """Become the only holder of `key`, or raise `RunBusy`."""

    @abstractmethod
    async def find(self, query: Query) -> list[Summary]: ...

    @abstractmethod
    async def conversation(
        self, name: str, agent: str, user: str | None, start: str | None = None
    ) -> list[Position]:
        """A conversation's runs, oldest first, from the run `start` on if that is one of them."""

    @abstractmethod
    async def calls(self, query: CallQuery) -> list[str]:
        """The `data` of the matching calls."""

    @abstractmethod
    async def calls_with(
        self, keys: Sequence[str], limit: int | None = None, but_run: str = ""
    ) -> dict[str, list[str]]:
        """For each key, the `data` of the `limit` calls that got it last, the latest first.

        The calls of `but_run` count towards the limit, but their data is given as "".
        """

    @abstractmethod
    async def index(self, calls: dict[str, Sequence[CallRow]]) -> None:
        """Add the calls of these runs of format 1, and count the runs as indexed.

        A row that is there already is newer, so it stays. A run that has gone is passed over.
        """

    @abstractmethod
    async def reserved(self, key: str, now: float, but: str = "") -> Reserved:
        """What is held of `key` at the time `now`, by all but one holder."""

    @abstractmethod
    async def file(self, digest: str) -> bytes | None: ...

    @abstractmethod
    async def delete(
        self, run_ids: Sequence[str], reservations: Sequence[Reservation] = ()
    ) -> None:
        """Erase runs with their calls and files, and make the reservations, in one commit."""

    @abstractmethod
    async def snapshot(self, path: str) -> None:
        """Write all that the store holds at one moment to a new SQLite store, while in use."""

    @abstractmethod
    async def put(self, collection: str, key: str, value: str) -> None:
        """Keep a record beside the runs, such as an eval's result, replacing any of that key."""

    @abstractmethod
    async def records(self, collection: str | None = None) -> list[tuple[str, str, str]]:
        """The (collection, key, value) of each record in one collection or in all, sorted."""
