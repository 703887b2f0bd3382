"""The inbox, the list of runs and one run. Each form works without the page's script."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi import Query as Parameter
from fastapi.responses import RedirectResponse
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field
from starlette.exceptions import HTTPException

from sureloop import Run, clock
from sureloop.console.access import CSRF_COOKIE, Person, SignedIn, same_secret
from sureloop.console.render import explain, page, run_url
from sureloop.console.service import Served, Service, digest
from sureloop.console.timeline import timeline
from sureloop.errors import DecisionError, UsageError
from sureloop.events import Decision, Status
from sureloop.lowlevel import Query, Summary
from sureloop.text import loads

PAGE = 25
DAY = 86_400
REFUSED = (HTTPException, DecisionError, UsageError)

_Blank = BeforeValidator(lambda value: value or None)  # A form sends its empty fields too.
_Page = Annotated[int, Field(ge=1, le=10**7)]
Number = Annotated[_Page, Parameter(alias="page")]
_Typed = Annotated[str, AfterValidator(lambda text: text.replace("\r\n", "\n")), Form()]
_Field = Annotated[str, Form()]


class Filters(BaseModel):
    agent: Annotated[str | None, _Blank] = None
    status: Annotated[Status | None, _Blank] = None
    user: Annotated[str | None, _Blank] = None
    conversation: Annotated[str | None, _Blank] = None
    since: Annotated[date | None, _Blank] = None
    until: Annotated[date | None, _Blank] = None  # That day included.
    tz: Annotated[int, Field(ge=-1440, le=1440)] = 0  # Minutes by which the reader is behind UTC.
    page: _Page = 1

    def query(self) -> Query:
        def midnight(day: date) -> float:
            return (day - date(1970, 1, 1)).days * DAY + self.tz * 60

        return Query(
            agent=self.agent,
            status=self.status,
            user=self.user,
            conversation=self.conversation,
            since=midnight(self.since) if self.since else None,
            until=midnight(self.until) + DAY if self.until else None,
            limit=PAGE + 1,
            offset=(self.page - 1) * PAGE,
        )


@dataclass
class Waiting:
    """A run's pending items, its children's among them."""

    run: Summary | Run[Any]
    root: Summary | Run[Any]
    text: str
    children: dict[str, str]  # The name of each child's agent, by the child's id.


async def _check_csrf(request: Request) -> None:
    if request.method == "POST":
        given = str((await request.form()).get("csrf", ""))
        if not same_secret(given, request.cookies.get(CSRF_COOKIE)):
            raise HTTPException(403, "This form is out of date. Reload its page, and try again.")


router = APIRouter(include_in_schema=False, dependencies=[Depends(_check_csrf)])


@router.get("/")
async def inbox(
    request: Request, service: Served, person: SignedIn, number: Number = 1
) -> Response:
    query = Query(pending=True, limit=PAGE + 1, offset=(number - 1) * PAGE)
    runs = await service.find(person, query)
    groups = [await _waiting(service, run) for run in runs[:PAGE]]
    state = [(item, item.expired) for run in runs for item in run.pending]
    more = len(runs) > PAGE
    return await page(request, "inbox.html", state=state, groups=groups, number=number, more=more)


async def _waiting(service: Service, run: Summary) -> Waiting:
    text = run.text
    children: dict[str, str] = {}
    if len(text) >= 200:  # A summary holds only the start of the request.
        for row in (await service.store.read(run.id))[:1]:
            text = loads(row)["text"]
    for child_id in {item.run_id for item in run.pending} - {run.id}:
        children |= {c.id: c.agent for c in await service.store.find(Query(prefix=child_id))}
    return Waiting(run, run, text, children)


@router.get("/runs")
async def runs(
    request: Request, service: Served, person: SignedIn, filters: Annotated[Filters, Parameter()]
) -> Response:
    return await _runs_page(request, service, person, filters)


async def _runs_page(
    request: Request, service: Service, person: Person, filters: Filters, **more: Any
) -> Response:
    found = await service.find(person, filters.query())
    return await page(
        request,
        "runs.html",
        state=[(run.id, run.seq) for run in found],
        runs=found[:PAGE],
        more=len(found) > PAGE,
        filters=filters,
        given=filters.model_dump(exclude={"page"}),
        filtered=bool(filters.model_dump(exclude={"tz"}, exclude_defaults=True)),
        statuses=get_args(Status),
        **more,
    )


@router.get("/runs/{run_id:path}")
async def run(request: Request, run_id: str, service: Served, person: SignedIn) -> Response:
    return await _run_page(request, service, person, run_id)


async def _run_page(
    request: Request, service: Service, person: Person, run_id: str, **more: Any
) -> Response:
    run = await service.read(person, run_id)
    root = await service.root(person, run.parent) if run.parent else run
    members = run.tree()
    children = {member.id: member.agent for member in members[1:]}
    talk = []
    if run.conversation:
        talk = await service.find(person, Query(conversation=run.conversation, limit=PAGE))
    return await page(
        request,
        "run.html",
        state=(
            [len(member.events) for member in members],
            [item.expired for item in run.pending],
            [(other.id, other.status) for other in talk],
        ),
        run=run,
        root=root,
        waiting=Waiting(run, root, run.text, children),
        rows=timeline(run, clock.now()),
        writes=run.writes(),
        talk=talk[::-1],
        **more,
    )


@router.post("/start")
async def start(
    request: Request,
    service: Served,
    person: SignedIn,
    nonce: _Field,
    text: _Typed = "",
    agent: _Field = "",
    conversation: _Field = "",
) -> Response:
    key = digest(nonce, agent, conversation, text)  # A double click starts one run.
    try:
        run = await service.start(person, text, agent or None, conversation or None, key)
    except REFUSED as error:
        status, problem = explain(error)
        kept = {"status": status, "problem": problem, "draft": text}
        for last in await service.find(person, Query(conversation=conversation, limit=1)):
            return await _run_page(request, service, person, last.id, **kept)
        return await _runs_page(request, service, person, Filters(), **kept)
    return RedirectResponse(run_url(request, run.id), 303)


@router.post("/act")
async def act(
    request: Request,
    service: Served,
    person: SignedIn,
    run: _Field,
    do: Annotated[Decision | Literal["cancel", "resume"], Form()],
    call: _Field = "",
    seen: _Field = "",
    text: _Typed = "",
    limit: _Field = "",
    amount: Annotated[float, Form()] = 0,
) -> Response:
    try:
        if do == "cancel":
            await service.cancel(person, run)
        elif do == "resume":
            number = int(amount) if amount.is_integer() else amount
            await service.resume(person, run, {limit: number} if limit else {})
        else:
            await service.decide(person, run, call, do, text or None, seen)
    except REFUSED as error:
        status, problem = explain(error)
        return await _run_page(request, service, person, run, status=status, problem=problem)
    return RedirectResponse(run_url(request, run), 303)
