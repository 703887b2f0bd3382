"""Pages and errors as responses. Every value in a page is escaped."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from sureloop import Call, Run, clock
from sureloop.console.access import CSRF_COOKIE, base, body_limit, route
from sureloop.console.answers import MAX_MARKDOWN_CHARS, markdown
from sureloop.console.formats import FILTERS
from sureloop.console.service import version
from sureloop.errors import DecisionError, StoreError, SureloopError, UnknownRef, UnknownRun, log
from sureloop.lowlevel import Query
from sureloop.text import clean, digest, shorten, visible

MAX_BADGE = 99
TIMELINE_STEPS = 50  # How many steps one page of a run shows.

# What a bad value in an address or a form should have been, by the start of Pydantic's error type.
_EXPECTED = {
    "date": "a date such as 2026-01-31",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "literal": "one of {expected}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "string_too_long": "at most {max_length} characters",
    "missing": "given",
}


def run_url(request: Request, run_id: str, section: str = "") -> str:
    return f"{base(request)}{section}/runs/{quote(run_id, safe='')}"


def conversation_url(request: Request, name: str) -> str:
    return f"{base(request)}/conversations/{quote(name, safe='')}"


def _call_url(request: Request, run: Run[Any], call: Call) -> str:
    """The call's row in the timeline."""
    on_last_page = call.step > run.steps - TIMELINE_STEPS
    return (
        f"{run_url(request, run.id)}{'' if on_last_page else f'?upto={call.step}'}#call-{call.id}"
    )


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    secure = request.scope["scheme"] == "https"
    response.set_cookie(name, value, path=base(request) or "/", httponly=True, secure=secure)


def wants_json(request: Request) -> bool:
    """Whether the client is a program, or the page's script sending a form."""
    return route(request).startswith("/api/") or request.headers.get("accept") == "application/json"


class Unchanged(Exception):
    """The page that the script asks for again is still as it has it."""


async def not_changed(request: Request, error: Exception) -> Response:
    return Response(status_code=204)


async def _waiting_count(request: Request) -> int:
    if "sureloop.waiting" not in request.scope:
        service, person = request.scope["sureloop.service"], request.scope["sureloop.person"]
        runs = await service.find(person, Query(pending=True, limit=MAX_BADGE + 1))
        request.scope["sureloop.waiting"] = sum(run.waiting for run in runs)
    count: int = request.scope["sureloop.waiting"]
    return count


async def live(request: Request, *state: object) -> None:
    """Make the page update itself. It is rendered again only when `state` has changed."""
    person = request.scope["sureloop.person"]
    seen = request.scope["sureloop.seen"] = digest(state, person.id, await _waiting_count(request))
    if request.headers.get("sureloop-seen") == seen:
        raise Unchanged


async def page(request: Request, template: str, *, status: int = 200, **values: Any) -> Response:
    waiting = await _waiting_count(request)
    badge = f"{MAX_BADGE}+" if waiting > MAX_BADGE else waiting
    csrf = request.cookies.get(CSRF_COOKIE) or secrets.token_urlsafe(24)
    seen = request.scope.get("sureloop.seen")
    response = _html(request, template, status, badge=badge, seen=seen, csrf=csrf, **values)
    if csrf != request.cookies.get(CSRF_COOKIE):
        set_cookie(request, response, CSRF_COOKIE, csrf)
    return response


def sign_in_page(request: Request, why: str, wanted: str, *, refused: bool = False) -> Response:
    response = _html(request, "signin.html", 401, why=why, wanted=wanted, refused=refused)
    response.headers["www-authenticate"] = "Bearer"
    return response


def _html(request: Request, template: str, status: int, **values: Any) -> Response:
    common = {
        "base": base(request),
        "run_url": partial(run_url, request),
        "call_url": partial(_call_url, request),
        "conversation_url": partial(conversation_url, request),
        "markdown": lambda text, run: markdown(text, run.calls, partial(_call_url, request, run)),
        "service": request.scope["sureloop.service"],
        "person": request.scope.get("sureloop.person"),
        "now": clock.now(),
    }
    defaults = {"badge": 0, "seen": None, "problem": None, "draft": "", "back": ""}
    text = _TEMPLATES.get_template(template).render(common | defaults | values)
    return HTMLResponse(clean(text), status)


def explain(request: Request, error: Exception) -> tuple[int, str]:
    """A status and one message, which never says where the store is."""
    match error:
        case HTTPException(status_code=413):
            return 413, f"The request is larger than {body_limit(request) // 10**6} MB. Send less."
        case HTTPException(status_code=404 | 405, detail="Not Found" | "Method Not Allowed"):
            return error.status_code, "There is nothing to open at this address. Check it."
        case HTTPException():
            return error.status_code, str(error.detail)
        case RequestValidationError():
            return 422, shorten(_invalid(request, error.errors()[0]), 400)
        case UnknownRun():
            return 404, "There is no such run. Check the id, and who is signed in."
        case UnknownRef():
            return 404, str(error)
        case DecisionError():
            return 409, str(error)
        case StoreError():
            log.error("%s", error)
            return 503, "The store cannot be used. The server's log says why."
        case SureloopError():
            return 422, str(error)
    return 500, "Something went wrong in the server. Its log says what."


def _invalid(request: Request, error: Mapping[str, Any]) -> str:
    expected = next(
        (words for kind, words in _EXPECTED.items() if error["type"].startswith(kind)), None
    )
    if route(request).startswith("/api/") or not expected:
        return f"{'.'.join(map(str, error['loc']))}: {error['msg']}."
    return f"“{error['loc'][-1]}” must be {expected.format_map(error.get('ctx', {}))}."


async def failure(request: Request, error: Exception) -> Response:
    status, message = explain(request, error)
    if wants_json(request) or "www-authenticate" in (getattr(error, "headers", None) or {}):
        response: Response = JSONResponse({"detail": clean(message)}, status)
    else:
        bad_filter = status == 422 and request.method == "GET" and request.query_params
        without_filters = base(request) + quote(route(request)) if bad_filter else None
        values = {"code": status, "why": message, "without_filters": without_filters}
        response = _html(request, "error.html", status, **values)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: visible(value) if type(value) is str else value,
)
_TEMPLATES.filters |= FILTERS | {"version": version, "digest": digest}
_TEMPLATES.globals |= {
    "MAX_MARKDOWN_CHARS": MAX_MARKDOWN_CHARS,
    "nonce": lambda: secrets.token_hex(12),
    "query": lambda given, **more: urlencode(
        {name: value for name, value in {**given, **more}.items() if value}
    ),
}
