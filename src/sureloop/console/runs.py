"""The list of runs, one run, and the pages that show one of its values in full."""

from datetime import date
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi import Query as Parameter
from pydantic import BaseModel, BeforeValidator, Field, StringConstraints
from starlette.exceptions import HTTPException

from sureloop import clock
from sureloop.console.access import Person, SignedIn
from sureloop.console.cards import Kept, groups_of, progress
from sureloop.console.render import TIMELINE_STEPS, live, page
from sureloop.console.service import Served, Service
from sureloop.console.timeline import timeline
from sureloop.evals.storage import trial_of
from sureloop.events import Outcome, Replied, Status
from sureloop.lowlevel import History, Query, messages_of

PAGE = 25
DAY = 86_400

# A form sends its empty fields too, and people paste with spaces around.
_Blank = BeforeValidator(lambda value: value.strip() or None if isinstance(value, str) else value)
_Page = Annotated[int, Field(ge=1, le=10**7)]
Number = Annotated[_Page, Parameter(alias="page")]

router = APIRouter()


class Filters(BaseModel):
    q: Annotated[Annotated[str, StringConstraints(max_length=200)] | None, _Blank] = None
    agent: Annotated[str | None, _Blank] = None
    status: Annotated[Status | None, _Blank] = None
    user: Annotated[str | None, _Blank] = None
    tool: Annotated[str | None, _Blank] = None
    outcome: Annotated[Outcome | None, _Blank] = None
    by: Annotated[str | None, _Blank] = None
    conversation: Annotated[str | None, _Blank] = None
    since: Annotated[date | None, _Blank] = None
    until: Annotated[date | None, _Blank] = None  # That day included.
    tz: Annotated[int, Field(ge=-1440, le=1440)] = 0  # Minutes by which the reader is behind UTC.
    page: _Page = 1

    def query(self) -> Query:
        def midnight(day: date) -> float:
            return (day - date(1970, 1, 1)).days * DAY + self.tz * 60

        return Query(
            **self.model_dump(exclude={"q", "since", "until", "tz", "page"}),
            text=self.q,
            since=midnight(self.since) if self.since else None,
            until=midnight(self.until) + DAY if self.until else None,
            limit=PAGE + 1,
            offset=(self.page - 1) * PAGE,
        )


@router.get("/runs")
async def runs(
    request: Request, service: Served, person: SignedIn, filters: Annotated[Filters, Parameter()]
) -> Response:
    return await runs_page(request, service, person, filters)


async def runs_page(
    request: Request,
    service: Service,
    person: Person,
    filters: Filters,
    chosen_agent: str = "",
    **more: Any,
) -> Response:
    found = await service.find(person, filters.query())
    await live(request, [(run.id, run.seq) for run in found])
    given = filters.model_dump(exclude={"page"})
    tools = {tool.name for name in service.agents for tool in service.tools_of(name)}
    return await page(
        request,
        "runs.html",
        runs=found[:PAGE],
        more=len(found) > PAGE,
        filters=filters,
        given=given,
        filtered={name for name, value in given.items() if value and name != "tz"},
        statuses=get_args(Status),
        outcomes=get_args(Outcome),
        tools=sorted(tools | {tool for run in found for tool in run.outcomes}),
        chosen_agent=chosen_agent,
        **more,
    )


@router.get("/runs/{run_id:path}")
async def run(
    request: Request,
    run_id: str,
    service: Served,
    person: SignedIn,
    upto: _Page | None = None,
    kept: Kept = (),
) -> Response:
    return await run_page(request, service, person, run_id, upto, kept)


async def run_page(
    request: Request,
    service: Service,
    person: Person,
    run_id: str,
    upto: int | None = None,
    kept: tuple[str, ...] = (),
    **more: Any,
) -> Response:
    """`upto` is the last step that the timeline shows."""
    run = await service.read(person, run_id)
    root = await service.root(person, run.parent) if run.parent else run
    draft = service.background.drafts.of(run.id)
    await live(request, progress([root]), draft)
    last = min(upto or run.steps, run.steps)
    steps = range(max(last - TIMELINE_STEPS, 0) + 1, last + 1)
    members = {member.id for member in run.tree()}
    return await page(
        request,
        "run.html",
        run=run,
        root=root,
        groups=[g for g in await groups_of(service, person, root, kept) if g.run.id in members],
        rows=timeline(run, clock.now(), steps),
        steps=steps,
        upto=upto,
        page_steps=TIMELINE_STEPS,
        writes=run.writes(),
        answer_draft=draft,
        trial=await trial_of(service.store, root) if person.sees_all else None,
        **more,
    )


@router.get("/values/{run_id:path}")
async def full_values(
    request: Request, run_id: str, service: Served, person: SignedIn, call: str = ""
) -> Response:
    """A call's arguments and result, or else the run's request and answer, with nothing cut."""
    run = await service.read(person, run_id)
    found = next((each for each in run.calls if each.id == call), None)
    if call and not found:
        raise HTTPException(404, "This run has no such call. Open it from the run's page.")
    proposals = (p for e in run.events if isinstance(e, Replied) for p in e.reply.calls)
    proposal = next((proposal for proposal in proposals if proposal.id == call), None)
    return await page(request, "values.html", run=run, call=found, proposal=proposal)


@router.get("/steps/{run_id:path}")
async def model_request(
    request: Request, run_id: str, step: _Page, service: Served, person: SignedIn
) -> Response:
    """What the model was asked at one step, and what it replied."""
    journal = await service.journal(person, run_id)
    if not person.sees_all:
        raise HTTPException(403, "This page shows the agent's instructions, which you may not see.")
    run = await journal.snapshot()
    replies = [event for event in run.events if isinstance(event, Replied)]
    if step > len(replies) + (run.status != "done" and not run.direct):
        raise HTTPException(404, f"This run has no step {step}. Open one from the run's page.")
    replied = replies[step - 1] if step <= len(replies) else None
    # What the user added while the model was writing was not in its request.
    journal.state.refold(run.events[: replied.seq - 1] if replied else run.events)
    if replied:
        del journal.state.unread[replied.steers or 0 :]
    messages = messages_of(await History(journal).sent())
    values: dict[str, Any] = {"state": journal.state, "messages": messages, "replied": replied}
    return await page(request, "step.html", run=run, step=step, **values)
