"""Pages and errors as responses. Every value in a page is escaped."""

import secrets
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from sureloop import clock
from sureloop.console.access import CSRF_COOKIE, MAX_BODY_BYTES
from sureloop.console.formats import FILTERS
from sureloop.console.service import digest, version
from sureloop.errors import DecisionError, StoreError, UnknownRun, log
from sureloop.lowlevel import Query
from sureloop.text import clean, shorten, visible

MAX_BADGE = 99


def base(request: Request) -> str:
    """The prefix under which the console is mounted."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def route(request: Request) -> str:
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", "").rstrip("/"))


def run_url(request: Request, run_id: str, section: str = "") -> str:
    return f"{base(request)}{section}/runs/{quote(run_id, safe='')}"


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    secure = request.scope["scheme"] == "https"
    response.set_cookie(name, value, path=base(request) or "/", httponly=True, secure=secure)


async def page(
    request: Request, template: str, *, state: object = None, status: int = 200, **values: Any
) -> Response:
    """A page that gives its `state` is live: its script asks again, and gets 204 if it is fresh."""
    service, person = request.scope["sureloop.service"], request.scope["sureloop.person"]
    waiting = await service.find(person, Query(pending=True, limit=MAX_BADGE + 1))
    badge = sum(len(run.pending) for run in waiting)
    seen = None if state is None else digest(state, badge)
    if seen and request.headers.get("sureloop-seen") == seen:
        return Response(status_code=204)
    shown = f"{MAX_BADGE}+" if badge > MAX_BADGE else badge
    csrf = request.cookies.get(CSRF_COOKIE) or secrets.token_urlsafe(24)
    response = _html(request, template, status, badge=shown, seen=seen, csrf=csrf, **values)
    if csrf != request.cookies.get(CSRF_COOKIE):
        set_cookie(request, response, CSRF_COOKIE, csrf)
    return response


def _html(request: Request, template: str, status: int, **values: Any) -> Response:
    common = {
        "base": base(request),
        "run_url": lambda run_id: run_url(request, run_id),
        "service": request.scope["sureloop.service"],
        "person": request.scope.get("sureloop.person"),
        "now": clock.now(),
    }
    defaults = {"badge": 0, "seen": None, "problem": None, "draft": ""}
    text = _TEMPLATES.get_template(template).render(common | defaults | values)
    return HTMLResponse(clean(text), status)


def explain(error: Exception) -> tuple[int, str]:
    """A status and one message, which never says where the store is."""
    match error:
        case HTTPException(status_code=413):
            return 413, f"The request is larger than {MAX_BODY_BYTES / 1e6:g} MB. Shorten it."
        case HTTPException():
            return error.status_code, str(error.detail)
        case RequestValidationError():
            first = error.errors()[0]
            return 422, shorten(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.", 300)
        case UnknownRun():
            return 404, "There is no such run. Check the id, and who is signed in."
        case DecisionError():
            return 409, str(error)
        case StoreError():
            log.error("%s", error)
            return 503, "The store cannot be used. The server's log says why."
    return 422, str(error)


async def failure(request: Request, error: Exception) -> Response:
    status, message = explain(error)
    if route(request).startswith("/api/"):
        response: Response = JSONResponse({"detail": clean(message)}, status)
    else:
        asks = status == 401 and request.scope["sureloop.token"]
        response = _html(request, "error.html", status, code=status, why=message, asks_token=asks)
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
_TEMPLATES.filters |= FILTERS | {"version": version}
_TEMPLATES.globals["nonce"] = lambda: secrets.token_hex(12)
_TEMPLATES.globals["query"] = lambda given, **more: urlencode(
    {name: value for name, value in {**given, **more}.items() if value}
)
