"""The rows that both databases hold, and the values that they are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from sureloop.codec import to_stored
from sureloop.errors import HandedOver
from sureloop.stores.base import CallRow, Reservation, Summary
from sureloop.stores.words import labels
from sureloop.text import dumps


class RunRow(NamedTuple):
    """A row of `summaries`. The first five columns change as the run goes on."""

    status: str
    waiting: int
    due: float | None
    notify: float | None
    summary: str
    agent: str
    user_id: str | None
    conversation: str | None
    parent: str | None
    created: float
    sandbox: str | None

    @classmethod
    def of(cls, run: Summary) -> "RunRow":
        fixed = (run.agent, run.user, run.conversation, run.parent, run.created, run.sandbox)
        summary = to_stored(run, keep_none=True)
        return cls(run.status, run.waiting, run.due, run.notify, summary, *fixed)


SUMMARY_COLUMNS = "summary, n, waiting, notify, sandbox"


def summary_of(row: Sequence[Any]) -> Summary:
    """Decode `SUMMARY_COLUMNS`. The JSON of format 1 lacks what the other columns hold."""
    summary, number, waiting, notify, sandbox = row
    run = _summaries().validate_json(summary)
    run.number, run.waiting, run.notify, run.sandbox = number, waiting, notify, sandbox
    return run


@cache
def _summaries() -> TypeAdapter[Summary]:
    return TypeAdapter(Summary)


class Entry(NamedTuple):
    """A row of `calls`. One with no tool holds a run's request or answer, for search."""

    run_id: str
    id: str
    root: str
    data: str
    at: float = 0
    agent: str | None = None
    root_agent: str | None = None
    user_id: str | None = None
    sandbox: str | None = None
    tool: str | None = None
    outcome: str | None = None
    deciders: str = ""  # Names, with a newline before and after each.
    keys: str = ""  # Separated by spaces.

    @classmethod
    def of(cls, call: CallRow) -> "Entry":
        # A model may make up any name, and PostgreSQL's text cannot hold NUL.
        id, tool = call.id.replace("\0", "\ufffd"), call.tool.replace("\0", "\ufffd")
        about = (call.agent, call.root_agent, call.user, call.sandbox, tool, call.outcome)
        deciders = "\n".join(["", *call.by, ""])
        keys = " ".join(call.keys)
        return cls(call.run_id, id, call.root, call.data, call.at, *about, deciders, keys)

    @classmethod
    def of_text(cls, run_id: str, seq: int, text: str) -> "Entry":
        return cls(run_id, f"text {seq}", run_id, dumps({"result": text}).decode())

    def labels(self) -> list[str]:
        if self.tool is None:
            return []
        found = labels(agent=self.agent, user=self.user_id, tool=self.tool, outcome=self.outcome)
        found += labels(agent=self.root_agent, sandbox=self.sandbox or "")
        return found + [labels(by=name)[0] for name in self.deciders.split("\n") if name]


ENTRY_COLUMNS = ", ".join(Entry._fields)


class Custody(NamedTuple):
    """Which store may go on with a run, and whether its calls are in the index."""

    moves: int = 0  # How often it has been handed over. Of two copies, the higher is the later.
    moved_to: str | None = None  # The id of the store that has it now, if that is another,
    moved_place: str | None = None  # and that store's path or URL.
    unindexed: bool = False


@dataclass(slots=True)
class Commit:
    """An append, as rows."""

    run_id: str
    seq: int
    events: Sequence[str]
    run: RunRow | None
    entries: Sequence[Entry] = ()
    reservations: Sequence[Reservation] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    custody: Custody | None = None  # Given only by a copy, which may add to a handed-over run.


def handed_over(run_id: str, place: str) -> HandedOver:
    return HandedOver(f"Run {run_id} was handed over to the store {place}. Go on with it there.")
