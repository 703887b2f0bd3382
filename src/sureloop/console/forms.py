"""What the pages' forms do. Each works with or without the page's script."""

from decimal import Decimal
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import AfterValidator
from starlette.exceptions import HTTPException

from sureloop import Run
from sureloop.console.access import CSRF_COOKIE, Person, SignedIn, base, same_secret
from sureloop.console.conversations import conversation_page
from sureloop.console.formats import written
from sureloop.console.render import conversation_url, explain, page, run_url, wants_json
from sureloop.console.runs import Filters, run_page, runs_page
from sureloop.console.service import Served, Service, Uploads, read_uploads
from sureloop.errors import DecisionError, UsageError
from sureloop.events import Admitted, Decision
from sureloop.lowlevel import Invalid, parse
from sureloop.text import digest

REFUSED = (HTTPException, DecisionError, UsageError)

_Typed = Annotated[str, AfterValidator(written), Form()]
_Field = Annotated[str, Form()]
_Kind = Literal["string", "json", "either"]  # How to read what a person typed for an argument.


async def _check_csrf(request: Request) -> None:
    if request.method == "POST":
        given = str((await request.form()).get("csrf", ""))
        if not same_secret(given, request.cookies.get(CSRF_COOKIE)):
            raise HTTPException(403, "This form is out of date. Reload its page, and try again.")


router = APIRouter(dependencies=[Depends(_check_csrf)])


def _go_to(request: Request, url: str) -> Response:
    return JSONResponse({"url": url}) if wants_json(request) else RedirectResponse(url, 303)


def _refusal(request: Request, error: Exception) -> dict[str, Any]:
    """The values that show a refusal on a page. The script shows it in place, and needs no page."""
    if wants_json(request):
        raise error
    status, problem = explain(request, error)
    return {"status": status, "problem": problem}


@router.post("/start")
async def start(
    request: Request,
    service: Served,
    person: SignedIn,
    nonce: _Field,
    text: _Typed = "",
    agent: _Field = "",
    conversation: _Field = "",
    steer: _Field = "",
    files: Uploads = (),
) -> Response:
    """`steer` is the run that was unfinished when the person saw the page."""
    try:
        attached = await read_uploads(files)
        if steer and (await service.read(person, steer)).status in ("running", "waiting"):
            if attached:
                raise UsageError("Files cannot be added to a run in progress. Wait until it ends.")
            run = await service.steer(person, steer, text)
        else:
            # The same form sent twice, as by a double click, starts one run.
            key = digest(nonce, agent, conversation, text, [f.attachment for f in attached])
            run = await service.start(
                person, text, agent or None, conversation or None, key, attached
            )
    except REFUSED as error:
        kept: dict[str, Any] = _refusal(request, error) | {"draft": text}
        if conversation:
            return await conversation_page(request, service, person, conversation, **kept)
        return await runs_page(request, service, person, Filters(), chosen_agent=agent, **kept)
    return _go_to(request, _page_of(request, run, "conversation"))


@router.post("/act")
async def act(
    request: Request,
    service: Served,
    person: SignedIn,
    run: _Field,
    do: Annotated[Decision | Literal["always", "wake", "cancel", "resume"], Form()],
    call: _Field = "",
    seen: _Field = "",
    text: _Typed = "",
    limit: _Field = "",
    amount: Annotated[float, Form(allow_inf_nan=False)] = 0.0,
    back: _Field = "",
    keep: _Field = "",
) -> Response:
    """`call` and `seen` each hold one word for each item that is decided on."""
    ids, versions = call.split(), seen.split()
    try:
        if do == "cancel":
            result = await service.cancel(person, run)
        elif do == "resume":
            number = int(amount) if amount.is_integer() else amount
            result = await service.resume(person, run, {limit: number} if limit else {})
        elif do in ("approved", "always"):
            edits = await _edits(request, await service.read(person, run), call)
            result = await service.decide(
                person, run, ids, "approved", edits, versions, do == "always"
            )
        elif do == "wake":
            result = await service.decide(person, run, ids, "answered", "Go on now.", versions)
        else:
            result = await service.decide(person, run, ids, do, text or None, versions)
    except REFUSED as error:
        return await run_page(request, service, person, run, **_refusal(request, error))
    url = _page_of(request, result, back) if back else run_url(request, run)
    return _go_to(request, f"{url}?{urlencode({'keep': keep})}" if keep else url)


def _page_of(request: Request, run: Run[Any], kind: str) -> str:
    if kind == "inbox":
        return f"{base(request)}/"
    if kind == "conversation" and run.conversation:
        return conversation_url(request, run.conversation)
    return run_url(request, run.id)


async def _arguments(request: Request) -> dict[str, str]:
    """The fields that hold a call's arguments, by the argument's name."""
    fields = (await request.form()).items()
    return {k.removeprefix("arg."): written(str(v)) for k, v in fields if k.startswith("arg.")}


def _parsed(name: str, text: str, kind: _Kind) -> Any:
    try:
        value = text if kind == "string" else parse(text)
    except Invalid:
        if kind == "either":
            return text
        example = 'such as 900, 12.5, true or ["a", "b"]'
        raise UsageError(f"{name} must be a number or other JSON, {example}.") from None
    # A `Decimal` parameter also takes text, which keeps the digits that a float would lose.
    rounded = isinstance(value, float) and Decimal(text) != Decimal(repr(value))
    return text if rounded and kind == "either" else value


async def _edits(request: Request, run: Run[Any], item_id: str) -> dict[str, Any] | None:
    """The values that the person changed.

    They count even if the item no longer waits, so that a late edit is refused and not taken for
    a repeat of an earlier approval.
    """
    events = (event for member in run.tree() for event in member.events)
    recorded = {e.item or e.call: e.args for e in events if isinstance(e, Admitted)}
    if item_id not in recorded:
        return None
    edits = {}
    for name, text in (await _arguments(request)).items():
        old = recorded[item_id].get(name)
        # A browser sends every kind of line end as the same one, which is no edit.
        if text != (
            "" if old is None else written(old).replace("\r", "\n").replace("\0", "\ufffd")
        ):
            is_string = isinstance(old, str)
            kind: _Kind = "string" if is_string else "either" if old is None else "json"
            edits[name] = _parsed(name, text, kind)
    return edits or None


@router.get("/call")
async def call_form(
    request: Request, service: Served, person: SignedIn, agent: str = "", tool: str = ""
) -> Response:
    return await _call_page(request, service, person, agent, tool)


async def _call_page(
    request: Request, service: Service, person: Person, agent: str, tool: str, **more: Any
) -> Response:
    service.check_may_call(person)
    tools = {(name, each.name): each for name in service.agents for each in service.tools_of(name)}
    if tool and (agent, tool) not in tools:
        raise HTTPException(404, f"{agent} has no tool {tool}. Choose one from the list.")
    values: dict[str, Any] = {
        "tools": tools,
        "agent": agent,
        "tool": tools.get((agent, tool)),
        "typed": {},
    }
    return await page(request, "call.html", **values | more)


@router.post("/call")
async def call_tool(
    request: Request, service: Served, person: SignedIn, nonce: _Field, agent: _Field, tool: _Field
) -> Response:
    typed = await _arguments(request)
    spec = next((each for each in service.tools_of(agent) if each.name == tool), None)
    schema = spec.parameters if spec else {}
    try:
        args = {
            name: _parsed(name, text, _kind_of(schema, name))
            for name, text in typed.items()
            if text
        }
        run = await service.call(person, agent, tool, args, digest(nonce, agent, tool, typed))
    except REFUSED as error:
        kept = _refusal(request, error)
        return await _call_page(request, service, person, agent, tool, typed=typed, **kept)
    return _go_to(request, run_url(request, run.id))


def _kind_of(schema: dict[str, Any], name: str) -> _Kind:
    parameter = schema.get("properties", {}).get(name, {})
    types: set[str | None] = set()
    for option in parameter.get("anyOf", [parameter]):
        # An enum's type is in the definition that the parameter refers to.
        defined = schema.get("$defs", {}).get(option.get("$ref", "").removeprefix("#/$defs/"))
        given = (defined or option).get("type")
        types.update(given if isinstance(given, list) else [given])
    types.discard("null")
    if types == {"string"}:
        return "string"
    return "either" if types & {None, "string"} else "json"
