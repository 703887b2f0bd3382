"""What runs wait for, as cards. The calls of one reply form a group.

A group can be drawn at any later time too, so that a page can show what became of each card.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated, Any

from fastapi import Query as Parameter

from sureloop import Call, Pending, Run
from sureloop import events as ev
from sureloop.console.access import Person
from sureloop.console.formats import deceives
from sureloop.console.service import Service
from sureloop.errors import UnknownRun
from sureloop.lowlevel import Query, has_approved

# The keys of the groups that a page has on screen, and wants to hear of even if they are decided.
Kept = Annotated[tuple[str, ...], Parameter(alias="keep", max_length=500)]


@dataclass
class Card:
    call: Call
    admitted: ev.Admitted
    item: Pending | None  # None once the call no longer waits.
    description: str  # The tool's, for a call that has no summary.
    held_by: Call | None = None
    skips: list[Call] = field(default_factory=list)  # What a rejection would skip.
    refusal: str | None = None  # Why the person may not decide.
    approved: bool = False  # The person has, and more people must.
    original: Call | None = None  # The call that this one duplicates.
    untrusted: list[str] = field(default_factory=list)  # Arguments taken from a stranger's text.

    @property
    def needs_care(self) -> bool:
        """Such a card is left out of "Approve all", and the Enter key does not fall on it."""
        return bool(self.admitted.duplicate_of or self.untrusted) or deceives(self.call.args)

    @property
    def approvable(self) -> bool:
        waits = self.item and self.item.kind == "approval" and not self.item.expired
        return bool(waits) and not (self.refusal or self.approved)


@dataclass
class Group:
    root: Run[Any]
    run: Run[Any]  # The root, or the child that made the calls.
    step: int
    cards: list[Card]
    sources: dict[str, tuple[Run[Any], Call]]  # Every call in the root's tree, by id.
    last_notice: ev.Notified | None

    @property
    def key(self) -> str:
        return f"{self.step}:{self.run.id}"

    @property
    def open(self) -> bool:
        """Whether any card may still change."""
        return any(card.item or card.call.outcome is None for card in self.cards)

    @property
    def together(self) -> list[Pending]:
        """What "Approve all" approves."""
        return [c.item for c in self.cards if c.item and c.approvable and not c.needs_care]

    @property
    def failed_notice(self) -> ev.Notified | None:
        """The last try to tell somebody of this run's items, if it failed."""
        last = self.last_notice
        return last if last and last.error and any(card.item for card in self.cards) else None


def runs_of(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.partition(":")[2] for key in keys))


async def groups_of(
    service: Service, person: Person, root: Run[Any], kept: Collection[str], *, timers: bool = True
) -> list[Group]:
    """The groups in which something waits, and those of `kept` that are in this tree.

    With `timers=False`, only a wait for a person counts.
    """
    groups, tree = [], root.tree()
    sources = {call.id: (run, call) for run in tree for call in run.calls}
    notice = next((e for e in reversed(root.events) if isinstance(e, ev.Notified)), None)
    untrusted = _untrusted_sources(root)
    if any(item.untrusted and item.sources for item in root.pending):
        untrusted |= await _earlier_untrusted_sources(service, person, root)
    for run in tree:
        items = {item.call: item for item in run.pending if item.run_id == run.id}
        steps = {item.step for item in items.values() if timers or item.needs_person}
        for step, _, run_id in (key.partition(":") for key in kept):
            if run_id == run.id and step.isdecimal() and len(step) < 10:
                steps.add(int(step))
        for number in sorted(steps):
            if cards := _cards(service, root, run, number, items, untrusted):
                groups.append(Group(root, run, number, cards, sources, notice))
    for card in (card for group in groups for card in group.cards):
        await _complete(service, person, root, card)
    return groups


def _untrusted_sources(run: Run[Any]) -> set[str]:
    """The sources in this tree that hold a stranger's text: ids of calls, and "request"."""
    found = {
        event.call if isinstance(event, ev.Attempted) else "request"
        for event in run.events
        if isinstance(event, ev.Attempted | ev.Started) and event.untrusted
    }
    below = {child.id: _untrusted_sources(child) for child in run.children}
    # A child that has read such text may repeat it in its answer.
    found |= {call.id for call in run.calls if call.child and below.get(call.child)}
    return found.union(*below.values())


async def _earlier_untrusted_sources(service: Service, person: Person, root: Run[Any]) -> set[str]:
    """The same for the turns of the conversation that came before this one."""
    found: set[str] = set()
    if root.conversation:
        newest_first = await service.find(person, Query(conversation=root.conversation))
        for turn in takewhile(lambda turn: turn.id != root.id, reversed(newest_first)):
            with suppress(UnknownRun):  # It has been deleted meanwhile.
                found |= _untrusted_sources(await service.read(person, turn.id))
    return found


def _cards(
    service: Service,
    root: Run[Any],
    run: Run[Any],
    step: int,
    items: dict[str, Pending],
    untrusted: set[str],
) -> list[Card]:
    """A card for each write of the reply, and for each read that has waited."""
    admitted, waited = {}, set(items)
    descriptions = {tool.name: tool.description for tool in service.tools_of(run.agent)}
    for event in run.events:
        if isinstance(event, ev.Admitted):
            admitted[event.call] = event
            waited |= {event.call} if event.expires_at else set()
        elif isinstance(event, ev.HandedOff | ev.Suspended):
            waited.add(event.call)
        elif isinstance(event, ev.Configured):
            descriptions |= {tool["name"]: tool["description"] for tool in event.tools or ()}
    cards = []
    for call in run.calls:
        is_write = call.effect != "read" and not call.child
        if call.step == step and call.id in admitted and (is_write or call.id in waited):
            item = items.get(call.id)
            card = Card(call, admitted[call.id], item, descriptions.get(call.tool, ""))
            sources = card.admitted.sources or {}
            card.untrusted = [name for name, source in sources.items() if source in untrusted]
            if call.outcome is None and not call.attempts:
                unstarted = item or Pending(call.id, run.id, "approval", call.tool, {})
                card.held_by = run.held_by(unstarted)
                card.skips = root.skipped_if_rejected(item) if item else []
            cards.append(card)
    return cards


async def _complete(service: Service, person: Person, root: Run[Any], card: Card) -> None:
    """Add what takes more than the run itself to know."""
    if card.item:
        card.refusal = await service.refusal_of_item(person, root, card.item)
        card.approved = has_approved(person.id, card.item)
    if (original := card.admitted.duplicate_of) and card.admitted.duplicate_run:
        run = next((run for run in root.tree() if run.id == card.admitted.duplicate_run), None)
        try:
            run = run or await service.read(person, card.admitted.duplicate_run)
        except UnknownRun:
            return
        card.original = next((call for call in run.calls if call.id == original), None)


def progress(runs: Iterable[Run[Any]]) -> list[object]:
    """What changes whenever the cards or the timeline of these runs do."""
    members = (member for run in runs for member in run.tree())
    return [(m.id, len(m.events), [item.expired for item in m.pending]) for m in members]
