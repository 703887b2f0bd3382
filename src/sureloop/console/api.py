"""The HTTP API. A request records and returns; the driving happens apart from it."""

from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Form, Header, Request, Response
from fastapi import Query as Parameter
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from sureloop import Call, Run
from sureloop.console import bodies
from sureloop.console.access import Person, SignedIn, bearer_token, is_upload
from sureloop.console.bodies import RunDetail
from sureloop.console.render import run_url
from sureloop.console.service import Served, Uploads, read_uploads
from sureloop.events import Decision, Outcome, Status
from sureloop.lowlevel import CallQuery, Query

BEARER = Depends(HTTPBearer(auto_error=False))  # For the description. The guard does the checking.

_Key = Annotated[str | None, Header(min_length=1, max_length=200)]
_Time = Annotated[float | None, Parameter(allow_inf_nan=False)]
_Limit = Annotated[int, Parameter(ge=1, le=200)]
_Offset = Annotated[int, Parameter(ge=0, le=10**9)]
_Search = Annotated[str | None, Parameter(max_length=200)]


async def _not_from_a_form(request: Request) -> None:
    """A form on another site can send neither JSON nor a header, even if it names no origin."""
    kind = request.headers.get("content-type", "application/json").partition(";")[0]
    if is_upload(request):
        if not (bearer_token(request) or "idempotency-key" in request.headers):
            raise HTTPException(403, "An upload needs an Idempotency-Key header or a bearer token.")
    elif request.method == "POST" and kind.strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")


router = APIRouter(
    prefix="/api", dependencies=[Depends(_not_from_a_form)], responses=bodies.PROBLEMS
)
RUN = "/runs/{run_id:path}"  # An application's own ids may hold a slash.
CALL = RUN + "/calls/{call_id}"


@router.post("/runs", status_code=202)
async def start_run(
    body: bodies.Start,
    request: Request,
    response: Response,
    service: Served,
    person: SignedIn,
    idempotency_key: _Key = None,
) -> RunDetail:
    """Record a run and return at once. The same key again gives the same run."""
    run = await service.start(person, body.text, body.agent, body.conversation, idempotency_key)
    return _created(request, response, person, run)


@router.post("/runs/upload", status_code=202)
async def start_run_with_files(
    text: Annotated[str, Form(min_length=1)],
    files: Uploads,
    request: Request,
    response: Response,
    service: Served,
    person: SignedIn,
    agent: Annotated[str | None, Form()] = None,
    conversation: Annotated[str | None, Form()] = None,
    idempotency_key: _Key = None,
) -> RunDetail:
    """Start a run with images, PDFs or text files, sent as multipart/form-data."""
    attached = await read_uploads(files)
    run = await service.start(person, text, agent, conversation, idempotency_key, attached)
    return _created(request, response, person, run)


@router.post("/calls", status_code=202)
async def call_tool(
    body: bodies.Direct,
    request: Request,
    response: Response,
    service: Served,
    person: SignedIn,
    idempotency_key: _Key = None,
) -> RunDetail:
    """Take one call through every check, with no model. It is a run with that one call."""
    run = await service.call(person, body.agent, body.tool, body.args, idempotency_key)
    return _created(request, response, person, run)


@router.get("/runs")
async def list_runs(
    service: Served,
    person: SignedIn,
    agent: str | None = None,
    status: Status | None = None,
    user: str | None = None,
    conversation: str | None = None,
    text: _Search = None,
    tool: str | None = None,
    outcome: Outcome | None = None,
    by: str | None = None,
    since: _Time = None,
    until: _Time = None,
    pending: Annotated[bool, Parameter(description="Only runs that wait for a person.")] = False,
    limit: _Limit = 50,
    offset: _Offset = 0,
) -> bodies.RunPage:
    """Top-level runs, newest first. `text` searches requests, arguments, results and answers.

    `tool`, `outcome` and `by` describe one of the run's calls. Times are Unix times.
    """
    query = Query(agent=agent, status=status, user=user, conversation=conversation, pending=pending)
    query = replace(query, text=text, tool=tool, outcome=outcome, by=by, since=since, until=until)
    runs = await service.find(person, replace(query, limit=limit + 1, offset=offset))
    return bodies.RunPage(
        runs=[bodies.RunSummary.model_validate(run) for run in runs[:limit]],
        next_offset=offset + limit if len(runs) > limit else None,
    )


@router.get("/calls")
async def list_calls(
    service: Served,
    person: SignedIn,
    agent: str | None = None,
    user: str | None = None,
    text: _Search = None,
    tool: str | None = None,
    outcome: Outcome | None = None,
    by: str | None = None,
    since: _Time = None,
    until: _Time = None,
    limit: _Limit = 50,
    offset: _Offset = 0,
) -> bodies.CallPage:
    """Calls across runs, newest first. `by` is who decided, and the times are the call's own."""
    query = CallQuery(agent=agent, user=user, text=text, tool=tool, outcome=outcome, by=by)
    query = replace(query, since=since, until=until, limit=limit + 1, offset=offset)
    calls = await service.calls(person, query)
    return bodies.CallPage(
        calls=_shown_calls(person, calls[:limit]),
        next_offset=offset + limit if len(calls) > limit else None,
    )


@router.get(
    RUN + "/files/{digest}", response_class=Response, responses={200: {"content": {"*/*": {}}}}
)
async def download_file(run_id: str, digest: str, service: Served, person: SignedIn) -> Response:
    """A file of the run's request, or of a result of one of its calls."""
    file, data = await service.file(person, run_id, digest)
    # A text file may be HTML or a script, and must never be taken for one.
    shown_as_is = file.media_type.startswith("image/") or file.media_type == "application/pdf"
    disposition = f"attachment; filename*=UTF-8''{quote(file.name, safe='')}"
    return Response(
        data,
        media_type=file.media_type if shown_as_is else "text/plain",
        headers={"content-disposition": disposition},
    )


@router.get(RUN)
async def read_run(run_id: str, service: Served, person: SignedIn) -> RunDetail:
    """The run as it stands, with its children."""
    return _shown(person, await service.read(person, run_id))


@router.post(CALL + "/approve")
async def approve(
    run_id: str, call_id: str, service: Served, person: SignedIn, body: bodies.Approve | None = None
) -> RunDetail:
    """Let a waiting call run, once. Repeating a decision does nothing more."""
    body = body or bodies.Approve()
    run = await service.decide(person, run_id, [call_id], "approved", body.args, always=body.always)
    return _shown(person, run)


@router.post(CALL + "/reject")
async def reject(
    run_id: str, call_id: str, service: Served, person: SignedIn, body: bodies.Reject | None = None
) -> RunDetail:
    """Refuse a waiting call."""
    reason = body.reason if body else ""
    return _shown(person, await service.decide(person, run_id, [call_id], "rejected", reason))


@router.post(CALL + "/settle")
async def settle(
    run_id: str, call_id: str, body: bodies.Settle, service: Served, person: SignedIn
) -> RunDetail:
    """Say whether a write in doubt took effect. This never executes it."""
    decision: Decision = "happened" if body.happened else "did_not_happen"
    return _shown(person, await service.decide(person, run_id, [call_id], decision, body.result))


@router.post(CALL + "/answer")
async def answer(
    run_id: str, call_id: str, body: bodies.Text, service: Served, person: SignedIn
) -> RunDetail:
    """Answer a hand-off, or wake a timer early."""
    return _shown(person, await service.decide(person, run_id, [call_id], "answered", body.text))


@router.post(RUN + "/approve")
async def approve_several(
    run_id: str, body: bodies.Several, service: Served, person: SignedIn
) -> RunDetail:
    """Approve all of these waiting calls, or none if one of them cannot be."""
    return _shown(person, await service.decide(person, run_id, body.calls, "approved"))


@router.post(RUN + "/reject")
async def reject_several(
    run_id: str, body: bodies.RejectSeveral, service: Served, person: SignedIn
) -> RunDetail:
    """Reject all of these waiting calls, or none if one of them cannot be."""
    return _shown(person, await service.decide(person, run_id, body.calls, "rejected", body.reason))


@router.post(RUN + "/steer")
async def steer_run(run_id: str, body: bodies.Text, service: Served, person: SignedIn) -> RunDetail:
    """Add words to a run that is running or waiting. Calls that have not started are withdrawn."""
    return _shown(person, await service.steer(person, run_id, body.text))


@router.post(RUN + "/cancel")
async def cancel_run(
    run_id: str, service: Served, person: SignedIn, body: bodies.Body | None = None
) -> RunDetail:
    """End the top-level run and its children. A started write finishes."""
    return _shown(person, await service.cancel(person, run_id))


@router.post(RUN + "/resume", status_code=202)
async def resume_run(
    run_id: str, service: Served, person: SignedIn, body: bodies.Resume | None = None
) -> RunDetail:
    """Drive on after a model failure or a limit. The run is returned as it stood before."""
    limits = body.limits.changes() if body else {}
    return _shown(person, await service.resume(person, run_id, limits))


@router.post("/prune")
async def prune(body: bodies.Prune, service: Served, person: SignedIn) -> bodies.Pruned:
    """Delete the ended runs that match and have nothing in doubt. Give `before`, `user` or both."""
    return bodies.Pruned(deleted=await service.prune(person, body.agent, body.before, body.user))


@router.post("/complete", dependencies=[BEARER])
async def complete(body: bodies.Complete, request: Request, service: Served) -> bodies.Completed:
    """Give a deferred call its result. This takes the `callback_token`, and no other sign-in."""
    # This keeps the route closed even if the guard and the router should read a path differently.
    if not request.scope.get("sureloop.callback"):
        raise HTTPException(403, "This route takes only the console's callback_token.")
    run = await service.complete(body.agent, body.ref, body.result, body.error)
    return bodies.Completed(run_id=run.id)


def _created(request: Request, response: Response, person: Person, run: Run[Any]) -> RunDetail:
    response.headers["location"] = run_url(request, run.id, "/api")
    return _shown(person, run)


def _shown(person: Person, run: Run[Any]) -> RunDetail:
    shown = RunDetail.model_validate(run)
    tree = [] if person.sees_all else [shown]
    for member in tree:
        member.detail, member.calls = None, _shown_calls(person, member.calls)
        tree += member.children
    return shown


def _shown_calls(person: Person, calls: list[Call]) -> list[Call]:
    return calls if person.sees_all else [replace(call, detail=None) for call in calls]
