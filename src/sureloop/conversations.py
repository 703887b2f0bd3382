"""The other runs of a conversation."""

from functools import lru_cache

from sureloop.errors import UsageError
from sureloop.events import Started
from sureloop.journal import Journal
from sureloop.state import State
from sureloop.stores import Query, Store


async def check_owner(store: Store, started: Started) -> None:
    if started.conversation is None:
        return
    for run in await store.find(Query(conversation=started.conversation, limit=1)):
        if (run.agent, run.user) != (started.agent, started.user):
            raise UsageError(
                f"Conversation {started.conversation!r} belongs to another agent or user. "
                "Choose another id."
            )


async def other_runs(store: Store, started: Started) -> tuple[list[State], list[State]]:
    """The runs before this one and those after it, as they stand now."""
    earlier: list[State] = []
    later: list[State] = []
    if started.conversation is None:
        return earlier, later
    ended = _ended_runs(store, started.conversation)
    side = earlier
    for run in reversed(await store.find(Query(conversation=started.conversation))):
        if run.id == started.run_id:
            side = later
        elif (run.agent, run.user) == (started.agent, started.user):
            state = ended.get(run.id)
            if not state or state.events[-1].at != run.updated:
                journal = Journal(store, run.id)
                if not await journal.refresh():
                    continue  # Deleted just now.
                state = journal.state
            if state.ended:
                ended[run.id] = state
            side.append(state)
    return earlier, later


@lru_cache(maxsize=16)
def _ended_runs(store: Store, conversation: str) -> dict[str, State]:
    """Kept for the latest conversations, so that a turn need not read and encode them all anew."""
    return {}


forget_runs = _ended_runs.cache_clear
