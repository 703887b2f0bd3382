"""Where each value in a call first appeared, as a hint for the person who approves it."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from sureloop.journal.family import lineage
from sureloop.journal.state import State
from sureloop.runtime.history import History
from sureloop.text import as_text, dumps

MAX_PARTS = 20  # Of a list or an object.
MAX_NEAR_MISSES = 1000


class _Texts:
    """Texts joined end to end, so that one search covers them all."""

    def __init__(self) -> None:
        self.joined = bytearray()
        self.starts: list[int] = []
        self.labels: list[str] = []
        self.turns = 0  # How many turns of a run have been added.

    def add(self, label: str, text: str) -> None:
        self.starts.append(len(self.joined))
        self.labels.append(label)
        self.joined += text.lower().encode() + b"\0"

    def label_of(self, value: str) -> str | None:
        """That of the first text which holds the value, and not just as part of a longer word."""
        value = value.lower()
        found = [self._find(form) for form in {value.encode(), dumps(value)[1:-1]}]
        at = min((at for at in found if at is not None), default=None)
        return None if at is None else self.labels[bisect_right(self.starts, at) - 1]

    def _find(self, wanted: bytes) -> int | None:
        joined, at = self.joined, -1
        for _ in range(MAX_NEAR_MISSES):
            if (at := joined.find(wanted, at + 1)) < 0:
                break
            before, end = bytes(joined[max(at - 2, 0) : at]), at + len(wanted)
            starts_word = not before[-1:].isalnum() or before in (b"\\n", b"\\t", b"\\r")
            if starts_word and not joined[end : end + 1].isalnum():
                return at
        return None


class Sources:
    def __init__(self, history: History) -> None:
        self._history = history
        self._earlier: _Texts | None = None

    async def find(self, args: dict[str, Any]) -> dict[str, str | None]:
        runs = [journal.state for journal in lineage(self._history.journal)]
        texts = [await self._earlier_texts(), *map(_texts_of, reversed(runs))]
        return {name: _source(value, texts) for name, value in args.items()}

    async def _earlier_texts(self) -> _Texts:
        if self._earlier is None:
            self._earlier, history = _Texts(), self._history
            root = History(history.journal.root) if history.journal.parent else history
            for exchange in (each for run in await root.earlier() for each in run.exchanges):
                for text in exchange.user_texts:
                    self._earlier.add("request", text)
                for result in exchange.results:
                    if result.outcome == "ok":
                        self._earlier.add(result.call.id, result.text)
        return self._earlier


def _texts_of(state: State) -> _Texts:
    """What a run's model had read when it wrote its last reply."""
    if "sources" not in state.derived:
        state.derived["sources"] = _Texts()
        if not state.started.parent:  # A child's request was written by its parent's model.
            state.derived["sources"].add("request", state.started.text)
    texts: _Texts = state.derived["sources"]
    for at in range(texts.turns, len(state.turns)):
        for call in state.turns[at - 1].calls if at else ():
            if call.attempts and call.result is not None:
                texts.add(call.id, as_text(call.result))
        for steer in state.turns[at].steers:
            texts.add("request", steer.text)
    texts.turns = len(state.turns)
    return texts


def _source(value: Any, texts: list[_Texts]) -> str | None:
    """Of a list or an object, a result's id is named if any part of it comes from one."""
    parts = [part for part, _ in zip(_parts(value), range(MAX_PARTS), strict=False)]
    found = [next(filter(None, (each.label_of(part) for each in texts)), None) for part in parts]
    from_result = next((label for label in found if label not in (None, "request")), None)
    return from_result or ("request" if found and all(found) else None)


def _parts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))
    elif not isinstance(value, bool | None) and (text := as_text(value).strip()):
        yield text
