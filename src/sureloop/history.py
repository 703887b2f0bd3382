"""The messages that a model is sent, made from the fold and shortened when they do not fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sureloop.calls import CallState
from sureloop.events import Shortened
from sureloop.limits import MAX_SHOWN_CHARS
from sureloop.messages import Message, Reply, Result, Results, UserMessage
from sureloop.state import State, Turn
from sureloop.text import as_text, shorten

_SMALLEST_CAP = 200
_SOURCES = {
    "fallback": "The tool failed, so this comes from its fallback: ",
    "settle": "A person confirmed that this took effect. ",
    "answer": "The tool did nothing, and a person answered: ",
}


@dataclass(eq=False, slots=True)
class Exchange:
    """Messages that stay or go together, so that no call is parted from its result."""

    messages: tuple[Message, ...]
    _blanked: "Exchange | None" = None

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(r for m in self.messages if isinstance(m, Results) for r in m.results)

    @property
    def size(self) -> int:
        said = sum(len(m.text) for m in self.messages if not isinstance(m, Results))
        return said + sum(len(r.text) + len(r.call.arguments) for r in self.results)

    @property
    def blanked(self) -> "Exchange":
        self._blanked = self._blanked or self.capped(0)  # Kept, so that it is encoded once.
        return self._blanked

    def capped(self, cap: int) -> "Exchange":
        def cut(result: Result) -> Result:
            text = shorten(result.text, cap) if cap else f"[{result.outcome}; since left out]"
            return replace(result, text=min(result.text, text, key=len))

        whole = self.results
        results = tuple(map(cut, whole))
        return self if results == whole else Exchange((self.messages[0], Results(results)))


class History:
    """One driver's view of its conversation: the earlier runs, then its own."""

    def __init__(self, earlier: Sequence[State], state: State) -> None:
        self._state = state
        self._before = [exchange for run in earlier for exchange in _exchanges_of(run)]
        self._task = len(self._before)
        self._before.append(_request_of(state))
        # Starting from the last run's cut spares each new turn an overflow of its own.
        cuts = [run.shortened for run in earlier if run.shortened]
        self._inherited = replace(cuts[-1], cap=None) if cuts else None

    def messages(self) -> list[Message]:
        exchanges = self._exchanges()
        if cut := self._state.shortened or self._inherited:
            exchanges = self._cut(exchanges, cut)
        return [message for exchange in exchanges for message in exchange.messages]

    def _exchanges(self) -> list[Exchange]:
        return self._before + [turn.exchange or _exchange(turn) for turn in self._state.turns]

    def _cut(self, exchanges: list[Exchange], cut: Shortened) -> list[Exchange]:
        last = len(exchanges) - 1
        kept: list[Exchange] = []
        for at, exchange in enumerate(exchanges):
            # Providers want a user's message first.
            fits = kept or (exchange.messages and isinstance(exchange.messages[0], UserMessage))
            if at in (self._task, last) or (at >= cut.dropped and fits):
                if at < min(cut.blanked, last):
                    exchange = exchange.blanked
                kept.append(exchange.capped(cut.cap) if cut.cap else exchange)
        return kept

    def shorter(self) -> Shortened | None:
        """The next cut to try after an overflow, or None if nothing more can go."""
        exchanges = self._exchanges()
        old = self._state.shortened or self._inherited or Shortened()
        cut = Shortened(blanked=old.blanked, dropped=old.dropped, cap=old.cap)
        last = len(exchanges) - 1

        def size(cut: Shortened) -> int:
            return sum(exchange.size for exchange in self._cut(exchanges, cut))

        def halfway(name: str, cut: Shortened) -> Shortened:
            """Move one position halfway to the end, and again until that frees enough."""
            while getattr(cut, name) < last and size(cut) > before * 0.8:
                cut = replace(cut, **{name: (getattr(cut, name) + last + 1) // 2})
            return cut

        before = size(cut)
        cut = halfway("blanked", cut)
        newest = max((len(r.text) for r in self._cut(exchanges, cut)[-1].results), default=0)
        if newest < size(cut) / 2:  # Else the newest result is the trouble, not the old turns.
            cut = halfway("dropped", cut)
        if size(cut) > before * 0.8:
            cut = replace(cut, cap=max(min(newest, cut.cap or newest) // 2, _SMALLEST_CAP))
        if size(cut) >= before:
            cut = halfway("dropped", cut)
        return cut if size(cut) < before else None


def _request_of(state: State) -> Exchange:
    return Exchange((UserMessage(state.started.text),))


def _exchanges_of(earlier: State) -> list[Exchange]:
    if earlier.history:
        return earlier.history
    exchanges = [_request_of(earlier), *map(_exchange, earlier.turns)]
    if earlier.status != "done":
        # Some providers refuse a user's message straight after a result.
        reason = f": {earlier.reason}" if earlier.reason else ""
        exchanges.append(Exchange((Reply(f"(This request is {earlier.status}{reason}.)"),)))
    if earlier.ended:
        earlier.history = exchanges
    return exchanges


def _exchange(turn: Turn) -> Exchange:
    messages: list[Message] = [turn.reply] if turn.calls or turn.reply.text.strip() else []
    if turn.calls:
        messages.append(Results(tuple(_result(call, turn.labels) for call in turn.calls)))
    if turn.correction:
        messages.append(UserMessage(turn.correction))
    turn.exchange = Exchange(tuple(messages))
    return turn.exchange


def _result(call: CallState, labelled: bool) -> Result:
    if call.outcome is None:
        text = "Still waiting, and not done yet. Do not make this call again."
    elif call.outcome == "ok":
        value = "Done." if call.result is None and call.landed else as_text(call.result)
        text = _SOURCES.get(call.via or "", "") + (value or '""')
    else:
        text = f"{call.outcome}: {call.result}"
    label = f"[{call.id} {call.outcome}] " if labelled and call.outcome else ""
    return Result(call.proposal, call.outcome, label + shorten(text, MAX_SHOWN_CHARS))
