"""Keeping a parent run and its children in step.

Each run has its own events, so a change that concerns two of them takes two commits, and a process
may die between those. Every function here is therefore safe to repeat, and recovery repeats them.
"""

from collections.abc import Iterator

from sureloop import events as ev
from sureloop.journal.call import CallState
from sureloop.journal.journal import Journal


def parent_call(journal: Journal) -> CallState:
    assert journal.parent is not None
    return journal.parent.state.calls[journal.state.started.parent_call or ""]


def lineage(journal: Journal) -> Iterator[Journal]:
    """The run, and then each run above it."""
    yield journal
    if journal.parent:
        yield from lineage(journal.parent)


async def note_child(parent: Journal, call: CallState, sync: bool = True) -> None:
    """Record in the parent how the call's child stands, if that is news."""
    child = parent.child(call).state

    def news() -> list[ev.Event]:
        known = call.delegated.child_seq if call.delegated else -1
        if len(child.events) <= known:
            return []
        waiting = {item.id for item in child.pending}
        event = ev.Delegated(
            call=call.id,
            tool=call.tool,
            child_seq=len(child.events),
            status=child.status if child.events else "cancelled",  # It will never start.
            pending=tuple(child.pending_since(known)),
            removed=tuple(call.items.keys() - waiting),
            usage=child.usage,
            took_effect=child.changed_something or None,
        )
        return [event]

    await parent.update(news, sync=sync)


async def tell_parents(journal: Journal, sync: bool = True) -> None:
    """Pass a change in a child up through every run above it."""
    for child in lineage(journal):
        if child.parent:
            await child.parent.refresh()
            await note_child(child.parent, parent_call(child), sync)


async def cancel_tree(journal: Journal, by: str) -> None:
    await journal.append(ev.Cancelled(by=by))
    for call in journal.state.delegations:
        await journal.child(call).refresh()
        await cancel_tree(journal.child(call), by)
        await note_child(journal, call)


async def steer_children(journal: Journal) -> None:
    """Withdraw the unstarted calls of each child that was at work when the user added a message."""
    for call in list(journal.state.open_calls.values()):
        if call.withdrawn:
            child = journal.child(call)
            await child.refresh()
            await _steer_once(child, call.withdrawn)
            await steer_children(child)
            await note_child(journal, call)


async def _steer_once(child: Journal, steered: ev.Steered) -> None:
    event = ev.Steered(text=steered.text, by=steered.by)
    await child.append(event, when=lambda: not child.state.unread)


async def follow_parents(journal: Journal) -> None:
    """Apply a cancel or a steer that has reached a run above this one, but not this one yet."""
    if parent := journal.parent:
        await parent.refresh()
        await follow_parents(parent)
        if isinstance(parent.state.ended, ev.Cancelled) and not journal.state.ended:
            await cancel_tree(journal, parent.state.ended.by)
        elif journal.state.events and (steered := parent_call(journal).withdrawn):
            await _steer_once(journal, steered)
