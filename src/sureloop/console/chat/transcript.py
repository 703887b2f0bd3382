"""A run as the messages of a chat, in a form that suits both protocols."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from sureloop import Call, Pending
from sureloop.console.service import version
from sureloop.errors import UsageError
from sureloop.events import Started, Steered
from sureloop.lowlevel import Attachment, CallState, State
from sureloop.text import as_text

MESSAGE_ID = re.compile(r"sureloop-(\w+)-(\d{1,9})")
_QUESTION_ID = re.compile(r"(\w+)\.(\w+)\.(\w+)\.(\d{1,9})")


@dataclass(frozen=True)
class Words:
    """A message from the user."""

    id: str
    seq: int
    run_id: str
    text: str
    files: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class Step:
    """One reply of the model."""

    id: str
    text: str
    calls: list[Call]


@dataclass(frozen=True)
class QuestionId:
    """What the browser sends back with a decision."""

    run_id: str
    item: str
    version: str  # So that nobody decides on values that they were not shown.
    seq: int  # The browser has seen the run up to this event.

    def __str__(self) -> str:
        return f"{self.run_id}.{self.item}.{self.version}.{self.seq}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _QUESTION_ID.fullmatch(text)):
            raise UsageError(f"{text!r:.80} is no id of an approval. Send the id as it was given.")
        return cls(found[1], found[2], found[3], int(found[4]))


@dataclass(frozen=True)
class Question:
    """An approval or a hand-off on which this person may decide."""

    id: QuestionId
    item: Pending

    @classmethod
    def about(cls, state: State, item: Pending) -> Self:
        return cls(
            QuestionId(state.started.run_id, item.id, version(item), len(state.events)), item
        )

    @property
    def part_id(self) -> str:
        """A call that is asked about anew is shown anew, since its values may have changed."""
        item = self.item
        again = item.kind == "approval" and (item.id != item.call or item.duplicate_of)
        return f"{item.call}.{self.id.version[:8]}" if again else item.call

    @property
    def text(self) -> str:
        item = self.item
        if item.kind == "handoff":
            return item.text or ""
        sentences = [
            item.summary or f"Approve {item.tool}?",
            item.duplicate_of and "This is a duplicate: an identical call was made before.",
            item.untrusted and "The model had read text from outside. Check each value.",
            item.quorum > 1 and f"{item.quorum} people must approve.",
        ]
        return "\n".join(sentence for sentence in sentences if sentence)


def call_of_part(part_id: str) -> str:
    return part_id.partition(".")[0]


def user_messages(state: State) -> list[Words]:
    run_id = state.started.run_id
    return [
        Words(f"sureloop-{run_id}-{e.seq}", e.seq, run_id, e.text, getattr(e, "files", None) or ())
        for e in state.events
        if isinstance(e, Started | Steered)
    ]


def step_id(state: State, turn: int) -> str:
    return f"sureloop-{state.started.run_id}-step{turn}"


def text_of(state: State, turn: int) -> tuple[str, bool]:
    """A reply's text, and whether that is final. An answer that was not accepted has none."""
    reply, is_last = state.turns[turn].reply, turn == len(state.turns) - 1
    if reply.calls or (is_last and state.status == "done"):
        return reply.text, True
    being_checked = is_last and state.status == "running" and not state.unread
    if being_checked and state.turns[turn].correction is None:
        return reply.text, False
    return "", not (is_last and state.halted)  # A halted run may yet accept it, once resumed.


def has_begun(call: CallState) -> bool:
    """Calls that wait for their turn are not shown, since clients would wait for their results."""
    return bool(call.attempts or call.outcome)


def messages(state: State, until: int) -> list[Words | Step]:
    """The messages that had begun by the event at `until`, as they stand now."""
    found: dict[int, Words | Step] = {words.seq: words for words in user_messages(state)}
    for number, turn in enumerate(state.turns):
        text, final = text_of(state, number)
        calls = [call.view() for call in turn.calls if has_begun(call) or call.waiting]
        if (text and final) or calls:
            found[turn.seq] = Step(step_id(state, number), text, calls)
    return [found[seq] for seq in sorted(found) if seq <= until]


def error_of(call: Call) -> str | None:
    return None if call.outcome == "ok" else f"{call.outcome}: {as_text(call.result)}"


def file_url(base: str, run_id: str, file: Attachment) -> str:
    return f"{base}/api/runs/{quote(run_id, safe='')}/files/{file.digest}"
