"""A conversation, as one page that reads like a chat."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from sureloop import Call, Run
from sureloop import events as ev
from sureloop.console.access import Person, SignedIn
from sureloop.console.cards import Group, Kept, groups_of, progress
from sureloop.console.render import live, page
from sureloop.console.runs import Number
from sureloop.console.service import Served, Service
from sureloop.errors import UnknownRun
from sureloop.lowlevel import Query

TURNS = 20  # On one page.
SHOWN_CALLS = 20  # Of one turn. Its run's page has them all.

router = APIRouter()


@dataclass
class Turn:
    """A run, and what happened between its request and its answer."""

    run: Run[Any]
    # In order: the model's words beside its calls, calls, cards, and what the user added.
    parts: list[tuple[str, ev.Replied | Call | Group | ev.Steered]]
    earlier_calls: int  # Those that are left out.
    draft: str  # The answer so far.


@router.get("/conversations/{name:path}")
async def conversation(
    request: Request,
    name: str,
    service: Served,
    person: SignedIn,
    number: Number = 1,
    kept: Kept = (),
) -> Response:
    return await conversation_page(request, service, person, name, number, kept)


async def conversation_page(
    request: Request,
    service: Service,
    person: Person,
    name: str,
    number: int = 1,
    kept: tuple[str, ...] = (),
    **more: Any,
) -> Response:
    query = Query(conversation=name, limit=TURNS + 1, offset=(number - 1) * TURNS)
    found = await service.find(person, query)
    if not found:
        missing = f"no page {number} of this" if number > 1 else "no such"
        raise HTTPException(404, f"There is {missing} conversation. Check who is signed in.")
    listed, runs = found[:TURNS][::-1], dict[str, Run[Any]]()

    async def load(run_ids: list[str]) -> None:
        for run_id in run_ids:
            with suppress(UnknownRun):  # It has been deleted meanwhile.
                runs[run_id] = runs.get(run_id) or await service.read(person, run_id)

    await load([run.id for run in listed if run.status in ("running", "waiting")])
    drafts = {run_id: service.background.drafts.of(run_id) for run_id in runs}
    await live(request, [(run.id, run.seq) for run in listed], progress(runs.values()), drafts)

    await load([run.id for run in listed])
    turns = []
    for run in (runs[run.id] for run in listed if run.id in runs):
        # What people decided stays in the conversation, as the card that they decided on.
        decided = [
            f"{call.step}:{member.id}"
            for member in run.tree()
            for call in member.calls
            if call.decisions or call.outcome in ("expired", "skipped", "cancelled")
        ]
        groups = await groups_of(service, person, run, {*kept, *decided[-SHOWN_CALLS:]})
        earlier = max(len(run.calls) - SHOWN_CALLS, 0)
        turns.append(Turn(run, list(_parts(run, groups, earlier)), earlier, drafts.get(run.id, "")))
    values: dict[str, Any] = {
        "name": name,
        "turns": turns,
        "last": found[0],
        "more": len(found) > TURNS,
    }
    return await page(request, "conversation.html", number=number, **values, **more)


def _parts(
    run: Run[Any], groups: list[Group], earlier: int
) -> Iterator[tuple[str, ev.Replied | Call | Group | ev.Steered]]:
    shown = {call.id: call for call in run.calls[earlier:]}
    below = {child.id: {member.id for member in child.tree()} for child in run.children}
    left = list(groups)
    for event in run.events:
        if isinstance(event, ev.Steered):
            yield "steered", event
        if not isinstance(event, ev.Replied):
            continue
        calls = [shown[proposal.id] for proposal in event.reply.calls if proposal.id in shown]
        if calls and event.reply.text.strip():
            yield "said", event
        for call in calls:
            own = [g for g in groups if any(card.call.id == call.id for card in g.cards)]
            if not own:
                yield "call", call
            for group in own + [g for g in groups if g.run.id in below.get(call.child or "", ())]:
                if any(group is other for other in left):
                    left = [other for other in left if other is not group]
                    yield "group", group
    yield from (("group", group) for group in left)
