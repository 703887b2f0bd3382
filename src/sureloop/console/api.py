"""The HTTP API. A request records and returns; the driving happens apart from it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi import Query as Parameter
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from sureloop import Call, Limits, Pending, Run
from sureloop.console.access import Person, SignedIn
from sureloop.console.render import run_url
from sureloop.console.service import Served
from sureloop.errors import StoreError
from sureloop.events import Decision, Event, Status
from sureloop.lowlevel import Journal, Query
from sureloop.models import Usage
from sureloop.text import dumps

BEARER = Depends(HTTPBearer(auto_error=False))  # For the description. The guard does the checking.
MAX_OFFSET = 10**9
PING_SECONDS = 15
# What the application told the model or itself, which is not for the users whom it serves.
INTERNAL = ("instructions", "tools", "metadata", "origin", "key", "marks", "detail")


class Problem(BaseModel):
    detail: str = Field(description="The cause and the mend.")


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(_Body):
    text: str = Field(min_length=1, description="The request.")
    agent: str | None = Field(None, description="Needed if the console has several.")
    conversation: str | None = Field(None, description="That of an earlier run of yours.")


class Reject(_Body):
    reason: str = Field("", description="The model is told it.")


class Settle(_Body):
    happened: bool
    result: Any = Field(None, description="What the model is told.")


class Answer(_Body):
    text: str = Field(min_length=1)


class Resume(_Body):
    limits: Limits = Field(Limits(), description="Only the fields that are given change.")


class _Standing(BaseModel, from_attributes=True):
    id: str
    agent: str
    user: str | None
    conversation: str | None
    text: str
    status: Status
    reason: str | None
    pending: list[Pending]
    steps: int
    seconds: float
    usage: Usage


class RunSummary(_Standing):
    """`text` is the request's first 200 characters. Times are Unix times."""

    created: float
    updated: float


class RunPage(BaseModel):
    runs: list[RunSummary]
    next_offset: int | None


class RunDetail(_Standing):
    parent: str | None
    detail: str | None
    output: Any
    calls: list[Call]
    limits: Limits
    children: list["RunDetail"]


async def _json_only(request: Request) -> None:
    """A form on another site cannot send JSON, even from a browser that names no origin."""
    kind = request.headers.get("content-type", "application/json").partition(";")[0]
    if request.method == "POST" and kind.strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")


_PROBLEMS = {
    400: "The body cannot be read, or the Host is not allowed.",
    401: "Not signed in.",
    403: "Not allowed.",
    404: "There is no such run or conversation, or it is somebody else's.",
    409: "The decision is late, contradicts another or fails `approver`, or the key is taken.",
    413: "The body is too large.",
    415: "The body is not JSON.",
    422: "A value is not valid.",
    503: "The store cannot be used.",
}
router = APIRouter(
    prefix="/api",
    dependencies=[Depends(_json_only)],
    responses={code: {"model": Problem, "description": why} for code, why in _PROBLEMS.items()},
)
RUN = "/runs/{run_id:path}"  # An application's own ids may hold a slash.
CALL = RUN + "/calls/{call_id}"


@router.post("/runs", status_code=202)
async def start_run(
    body: Start,
    request: Request,
    response: Response,
    service: Served,
    person: SignedIn,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
) -> RunDetail:
    """Record a run and return at once. The same key again gives the same run."""
    run = await service.start(person, body.text, body.agent, body.conversation, idempotency_key)
    response.headers["location"] = run_url(request, run.id, "/api")
    return _shown(person, run)


@router.get("/runs")
async def list_runs(
    service: Served,
    person: SignedIn,
    agent: str | None = None,
    status: Status | None = None,
    user: str | None = None,
    conversation: str | None = None,
    since: Annotated[float | None, Parameter(allow_inf_nan=False)] = None,
    until: Annotated[float | None, Parameter(allow_inf_nan=False)] = None,
    pending: Annotated[bool, Parameter(description="Only runs that wait for a person.")] = False,
    limit: Annotated[int, Parameter(ge=1, le=200)] = 50,
    offset: Annotated[int, Parameter(ge=0, le=MAX_OFFSET)] = 0,
) -> RunPage:
    """Top-level runs, newest first. `since` and `until` are Unix times."""
    query = Query(
        agent=agent,
        status=status,
        user=user,
        conversation=conversation,
        since=since,
        until=until,
        pending=pending,
        limit=limit + 1,
        offset=offset,
    )
    runs = await service.find(person, query)
    return RunPage(
        runs=[RunSummary.model_validate(run) for run in runs[:limit]],
        next_offset=offset + limit if len(runs) > limit else None,
    )


@router.get(
    RUN + "/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "The run is at rest, and has no later event."},
    },
)
async def follow_events(
    run_id: str,
    service: Served,
    person: SignedIn,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
    follow: Annotated[bool, Parameter(description="If false, only the events so far.")] = True,
) -> Response:
    """Server-sent events, for as long as the run runs or waits. Each id is the event's `seq`."""
    journal = await service.journal(person, run_id)
    state = journal.state
    if state.status not in ("running", "waiting") and last_event_id >= len(state.events):
        return Response(status_code=204)  # Which tells an EventSource not to come back.
    if not follow:
        frames = (_frame(person, event) for event in state.events[last_event_id:])
        return Response(b"".join(frames), media_type="text/event-stream")
    return StreamingResponse(
        _stream(person, journal, last_event_id, service.keeper.stopping),
        media_type="text/event-stream",
        headers={"x-accel-buffering": "no"},
    )


@router.get(RUN)
async def read_run(run_id: str, service: Served, person: SignedIn) -> RunDetail:
    """The run as it stands, with its children."""
    return _shown(person, await service.read(person, run_id))


@router.post(CALL + "/approve")
async def approve(
    run_id: str, call_id: str, service: Served, person: SignedIn, body: _Body | None = None
) -> RunDetail:
    """Let a waiting call run, once. Repeating a decision does nothing more."""
    return _shown(person, await service.decide(person, run_id, call_id, "approved"))


@router.post(CALL + "/reject")
async def reject(
    run_id: str, call_id: str, service: Served, person: SignedIn, body: Reject | None = None
) -> RunDetail:
    """Refuse a waiting call."""
    reason = body.reason if body else ""
    return _shown(person, await service.decide(person, run_id, call_id, "rejected", reason))


@router.post(CALL + "/settle")
async def settle(
    run_id: str, call_id: str, body: Settle, service: Served, person: SignedIn
) -> RunDetail:
    """Say whether a write in doubt took effect. This never executes it."""
    decision: Decision = "happened" if body.happened else "did_not_happen"
    return _shown(person, await service.decide(person, run_id, call_id, decision, body.result))


@router.post(CALL + "/answer")
async def answer(
    run_id: str, call_id: str, body: Answer, service: Served, person: SignedIn
) -> RunDetail:
    """Answer a hand-off."""
    return _shown(person, await service.decide(person, run_id, call_id, "answered", body.text))


@router.post(RUN + "/cancel")
async def cancel_run(
    run_id: str, service: Served, person: SignedIn, body: _Body | None = None
) -> RunDetail:
    """End the top-level run and its children. A started write finishes."""
    return _shown(person, await service.cancel(person, run_id))


@router.post(RUN + "/resume", status_code=202)
async def resume_run(
    run_id: str, service: Served, person: SignedIn, body: Resume | None = None
) -> RunDetail:
    """Drive on after a model failure or a limit. The run is returned as it stood before."""
    limits = body.limits.changes() if body else {}
    return _shown(person, await service.resume(person, run_id, limits))


def _shown(person: Person, run: Run[Any]) -> RunDetail:
    shown = RunDetail.model_validate(run)
    tree = [] if person.sees_all else [shown]
    for member in tree:
        member.detail = None
        member.calls = [replace(call, detail=None) for call in member.calls]
        tree += member.children
    return shown


def _frame(person: Person, event: Event) -> bytes:
    data = event.to_dict()
    if not person.sees_all:
        data = {name: value for name, value in data.items() if name not in INTERNAL}
        data.get("reply", {}).pop("native", None)
    return b"id: %d\ndata: %s\n\n" % (event.seq, dumps(data))


async def _stream(
    person: Person, journal: Journal, since: int, stopping: asyncio.Event
) -> AsyncIterator[bytes]:
    events = journal.follow(since)
    coming = asyncio.ensure_future(anext(events))
    stop = asyncio.ensure_future(stopping.wait())
    try:
        while not stop.done():
            both: set[asyncio.Future[Any]] = {coming, stop}
            await asyncio.wait(both, timeout=PING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if coming.done():
                yield _frame(person, coming.result())
                coming = asyncio.ensure_future(anext(events))
            else:
                yield b": ping\n\n"
    except StopAsyncIteration:
        yield b"event: end\ndata: %s\n\n" % dumps({"status": journal.state.status})
    except StoreError:
        return  # With no "end", the client comes back, and is then told why.
    finally:
        coming.cancel()
        stop.cancel()
