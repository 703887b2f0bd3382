"""The history that a model is sent: a summary, the conversation's earlier runs, and the run itself.

`summaries.py` keeps it inside a known context window. The cuts here are for when a provider refuses
a request all the same, or when the window is not known.
"""

from dataclasses import replace

from sureloop.events import Shortened, Summarized
from sureloop.journal.journal import Journal
from sureloop.messages import Message, UserMessage
from sureloop.runtime.conversations import Earlier, earlier_runs
from sureloop.runtime.exchanges import (
    Exchange,
    exchange_of,
    request_of,
    steers_as_messages,
    with_steers,
)

_SMALLEST_CAP = 200


class History:
    def __init__(self, journal: Journal, earlier: list[Earlier] | None = None) -> None:
        self.journal, self.state = journal, journal.state
        self._earlier = earlier
        self._opening: list[Exchange] = []  # Up to and including the run's own request.
        self._opened_under: Summarized | None = None

    async def earlier(self) -> list[Earlier]:
        """The earlier runs that are still sent. They are read only once they are needed."""
        if self._earlier is None:
            self._earlier = await earlier_runs(self.journal.store, self.state)
        summary = self.state.summary
        return (
            [run for run in self._earlier if run.id in summary.runs_kept]
            if summary
            else self._earlier
        )

    async def summary(self) -> Summarized | None:
        if self.state.summary:
            return self.state.summary
        return next((run.summary for run in reversed(await self.earlier()) if run.summary), None)

    @property
    def turns_dropped(self) -> int:
        return self.state.summary.turns_dropped if self.state.summary else 0

    async def exchanges(self) -> list[Exchange]:
        """All that is sent, before any cut."""
        state, store = self.state, self.journal.store
        if not self._opening or self._opened_under is not state.summary:
            self._opened_under, summary = state.summary, await self.summary()
            self._opening = [_summary_exchange(summary)] if summary else []
            self._opening += [each for run in await self.earlier() for each in run.exchanges]
            if "request" not in state.derived:
                state.derived["request"] = await request_of(store, state)
            dropped = state.turns[: self.turns_dropped]
            self._opening.append(with_steers(state.derived["request"], dropped))
        turns, first = state.turns, self.turns_dropped
        own = [turn.rendered for turn in turns[first:]]
        while None in own:
            at = first + own.index(None)
            turn, before = turns[at], turns[at - 1] if at else None
            own[at - first] = turn.rendered = await exchange_of(store, turn, before, turn.labels)
        if state.unread:
            steers = steers_as_messages(state.unread, turns[-1] if turns else None)
            own.append(Exchange(tuple(steers)))
        return self._opening + own

    async def sent(self) -> list[Exchange]:
        exchanges, cut = await self.exchanges(), await self._present_cut()
        return self._cut(exchanges, cut) if cut else exchanges

    async def _present_cut(self) -> Shortened | None:
        if self.state.shortened or self.state.summary:
            return self.state.shortened
        # Starting from the last run's cut spares each new turn an overflow of its own.
        for run in reversed(await self.earlier()):
            if run.shortened or run.summary:
                return run.shortened and replace(run.shortened, cap=None)
        return None

    def _cut(self, exchanges: list[Exchange], cut: Shortened) -> list[Exchange]:
        last = len(exchanges) - 1
        request = len(self._opening) - 1
        always = (request, last)
        dropped = self.state.turns[self.turns_dropped :][
            : max(min(cut.dropped, last) - request - 1, 0)
        ]
        kept: list[Exchange] = []
        for at, exchange in enumerate(exchanges):
            # Providers want a user's message first.
            fits = kept or (exchange.messages and isinstance(exchange.messages[0], UserMessage))
            if at in always or (at >= cut.dropped and fits):
                if at == request:
                    exchange = with_steers(exchange, dropped)
                if at < min(cut.blanked, last):
                    exchange = exchange.blanked
                kept.append(exchange.capped(cut.cap) if cut.cap else exchange)
        return kept

    async def shorter(self) -> Shortened | None:
        """The next cut to try after an overflow, or None if nothing more can go."""
        exchanges = await self.exchanges()
        old = await self._present_cut() or Shortened()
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
        if newest < size(cut) / 2:  # Otherwise the newest result is the trouble, not the old turns.
            cut = halfway("dropped", cut)
        if size(cut) > before * 0.8:
            cut = replace(cut, cap=max(min(newest, cut.cap or newest) // 2, _SMALLEST_CAP))
        if size(cut) >= before:
            cut = halfway("dropped", cut)
        return cut if size(cut) < before else None


def messages_of(exchanges: list[Exchange]) -> list[Message]:
    return [message for exchange in exchanges for message in exchange.messages]


def _summary_exchange(summary: Summarized) -> Exchange:
    lines = ["A summary of the earlier part of this conversation, which is no longer shown:"]
    lines.append(summary.text or "(No summary could be written.)")
    if summary.writes:
        lines.append("\nThe writes in that part, from the record:")
        if summary.more_writes:
            lines.append(f"({summary.more_writes:,} older ones are not listed.)")
        lines += summary.writes
    return Exchange((UserMessage("\n".join(lines)),))
