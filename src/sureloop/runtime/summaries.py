"""Replacing the oldest history with a summary, before a request would pass the context window.

This is done rarely and in large steps. Between two summaries each request only adds to the one
before it, which is what lets a provider's prompt cache work.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from sureloop.events import Summarized
from sureloop.messages import Reply, Results, Usage, UserMessage
from sureloop.models import Request
from sureloop.models.base import context_tokens_of
from sureloop.runtime.conversations import writes_in_words
from sureloop.runtime.driver import Driver
from sureloop.runtime.exchanges import Exchange, pause
from sureloop.runtime.history import messages_of
from sureloop.text import shorten_middle

# These are shares of the window.
FULL = 0.8  # The rest is for the reply, and for errors in the estimate.
KEPT = 0.15  # Of the newest history, which stays as it is.
WORTH_SUMMARIZING = 0.1
PROSE = WRITES = 0.08
LARGEST_STAYING = 0.02  # Of an earlier run that still waits, and so is not summarized.

MOST_STAYING = 3
BYTES_PER_TOKEN = 3  # Prose has about four. JSON, numbers and most other scripts have fewer.
_BYTES_PER_EXCHANGE = 60  # For roles, ids and the like.
_FITS_ANY_WINDOW = 2000
PROMPT = (
    "The messages above are about to be removed to save space. Write a summary that lets you go on "
    "without them: what the user wants, what has been decided and found out, with exact names, ids "
    "and amounts, and what is still open. Use at most {words} words. Call no tool."
)


def window_of(driver: Driver, tokens: float) -> int | None:
    """The context window, if it matters to a request of about this many tokens."""
    agent = driver.agent
    if agent.context_tokens or tokens < _FITS_ANY_WINDOW:  # Looking it up can be slow.
        return agent.context_tokens
    return context_tokens_of(agent.model)


def tokens_in(exchanges: list[Exchange]) -> float:
    size = sum([exchange.size for exchange in exchanges]) + _BYTES_PER_EXCHANGE * len(exchanges)
    return size / BYTES_PER_TOKEN


def estimate(driver: Driver, exchanges: list[Exchange]) -> float:
    """How many tokens the next request will hold."""
    state = driver.state
    by_size = tokens_in(exchanges) + _fixed_tokens(driver)
    last, cut = state.turns[-1] if state.turns else None, state.shortened or state.summary
    if not (last and last.reply.usage.input_tokens) or (cut and cut.seq > last.seq):
        return by_size
    # The provider has counted all but the newest part. Some leave out what they had cached.
    return max(
        last.reply.usage.tokens + 1.5 * tokens_in(exchanges[-2 if state.unread else -1 :]),
        by_size * 0.7,
    )


def _fixed_tokens(driver: Driver) -> float:
    return (len(driver.state.instructions or "") + driver.gate.toolbox.size) / BYTES_PER_TOKEN


async def summarize(
    driver: Driver, request: Request, window: int, ask: Callable[[Request], Awaitable[Reply]]
) -> Summarized | None:
    """Have the model summarize the oldest history. None if there is too little of it to help."""
    history, state = driver.history, driver.state
    exchanges, earlier = await history.exchanges(), await history.earlier()
    previous, first_turn = await history.summary(), history.turns_dropped
    turns = [turn.rendered for turn in state.turns[first_turn:]]

    # Keep the newest turn, and then as many turns and whole runs as fit.
    parts = [*(run.exchanges for run in earlier), *([turn] for turn in turns)]
    gone, room = len(parts) - bool(turns), window * KEPT - tokens_in(turns[-1:])
    while gone and (room := room - tokens_in(parts[gone - 1])) >= 0:
        gone -= 1
    runs_gone, turns_gone = earlier[:gone], max(gone - len(earlier), 0)
    # A run that waits stays if it is small, so that the model hears how it ends.
    staying = [
        run
        for run in runs_gone
        if run.waits and tokens_in(run.exchanges) < window * LARGEST_STAYING
    ]
    staying = staying[-MOST_STAYING:]
    runs_gone = [run for run in runs_gone if run not in staying]
    freed = sum(tokens_in(run.exchanges) for run in runs_gone) + tokens_in(turns[:turns_gone])
    if freed < window * WORTH_SUMMARIZING:
        return None

    # The request starts as the last one did, so the provider has it in its cache.
    count = bool(previous) + sum(map(len, parts[:gone])) + bool(turns_gone)
    old = _fitted(exchanges[:count], window * FULL - _fixed_tokens(driver))
    messages = messages_of(old)
    messages += [pause()] if isinstance(messages[-1], Results) else []
    messages.append(UserMessage(PROMPT.format(words=min(round(window * PROSE / 2), 1000))))
    request = replace(request, messages=messages, output_schema=None, stream=None)
    reply = await ask(request)
    usage: Usage = reply.usage
    if request.tools and not _is_prose(reply):
        reply = await ask(replace(request, tools=()))
        usage += reply.usage
    text = reply.text if _is_prose(reply) else previous.text if previous else ""

    writes = [*(previous.writes if previous else ()), *(w for run in runs_gone for w in run.writes)]
    writes += await writes_in_words(driver.journal, first_turn, first_turn + turns_gone)
    listed = _newest(writes, window * WRITES * BYTES_PER_TOKEN)
    return Summarized(
        text=shorten_middle(text.strip(), round(window * PROSE * BYTES_PER_TOKEN)),
        writes=tuple(listed),
        more_writes=(previous.more_writes if previous else 0) + len(writes) - len(listed),
        runs_kept=tuple(run.id for run in (*staying, *earlier[gone:])),
        turns_dropped=first_turn + turns_gone,
        usage=usage,
    )


def _is_prose(reply: Reply) -> bool:
    return bool(reply.text.strip()) and not (reply.calls or reply.refusal)


def _fitted(exchanges: list[Exchange], tokens: float) -> list[Exchange]:
    """As much as fits. Only an imported history or a smaller model makes this less than all."""
    if tokens_in(exchanges) <= tokens:
        return exchanges
    kept: list[Exchange] = []
    for exchange in reversed(exchanges):
        exchange = exchange.capped(max(round(tokens), 200))
        if (tokens := tokens - tokens_in([exchange])) < 0:
            break
        kept.append(exchange)
    return [Exchange((UserMessage("(Older messages are left out.)"),)), *reversed(kept)]


def _newest(lines: list[str], chars: float) -> list[str]:
    count = 0
    while count < len(lines) and (chars := chars - len(lines[-1 - count])) >= 0:
        count += 1
    return lines[len(lines) - count :]
