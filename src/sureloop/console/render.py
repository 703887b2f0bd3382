"""Turning values into pages. Everything is escaped, and nothing invisible stays so."""

import json
import secrets
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.exceptions import HTTPException

from sureloop import clock
from sureloop.console.access import CSRF_COOKIE, MAX_BODY_BYTES
from sureloop.console.service import digest, version
from sureloop.errors import DecisionError, StoreError, UnknownRun, log
from sureloop.stores import Query
from sureloop.text import as_text, clean, shorten, visible

MAX_BADGE = 99


def base(request: Request) -> str:
    """The prefix under which the console is mounted."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def route(request: Request) -> str:
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", "").rstrip("/"))


def run_url(request: Request, run_id: str, section: str = "") -> str:
    return f"{base(request)}{section}/runs/{quote(run_id, safe='')}"


def redirect(request: Request, path: str) -> Response:
    return RedirectResponse(base(request) + path, 303)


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
    return _html(request, template, status, person=person, badge=shown, seen=seen, **values)


def _html(request: Request, template: str, status: int, **values: Any) -> Response:
    csrf = request.cookies.get(CSRF_COOKIE) or secrets.token_urlsafe(24)
    common = {
        "base": base(request),
        "run_url": lambda run_id: run_url(request, run_id),
        "service": request.scope["sureloop.service"],
        "csrf": csrf,
        "now": clock.now(),
        "problem": None,
        "draft": "",
    }
    response = HTMLResponse(
        clean(_TEMPLATES.get_template(template).render(common | values)), status
    )
    if csrf != request.cookies.get(CSRF_COOKIE):
        set_cookie(request, response, CSRF_COOKIE, csrf)
    return response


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
        response = _html(
            request,
            "error.html",
            status,
            person=request.scope.get("sureloop.person"),
            badge=0,
            seen=None,
            code=status,
            message=message,
            asks_token=status == 401 and request.scope["sureloop.token"],
        )
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def exact(value: Any) -> Markup:
    """A value in full, with each character that would hide or reorder text spelled out."""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    marks = {ord(char): f'<mark class="unseen">{visible(char)}</mark>' for char in unseen(text)}
    return Markup(str(escape(text)).translate(marks))


def unseen(value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [char for char in set(text) if visible(char) != char]


def excerpt(value: Any, limit: int = 20_000) -> Markup:
    text = as_text(value)
    return exact(value if len(text) <= limit else shorten(text, limit))


def brief(args: dict[str, Any]) -> str:
    text = ", ".join(as_text(value) for value in args.values() if value not in (None, ""))
    return text if len(text) <= 120 else text[:120] + "…"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours < 48:
        return f"{hours} h {minutes % 60} min" if hours else f"{minutes} min {seconds % 60:.0f} s"
    return f"{hours // 24} days"


def money(dollars: float | None) -> str:
    if dollars is None:
        return "\N{EN DASH}"
    return f"${dollars:,.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def moment(at: float) -> Markup:
    """In UTC, until the page's script puts it in the reader's own time."""
    time = datetime.fromtimestamp(at, UTC)
    return Markup(f'<time datetime="{time.isoformat()}">{time:%d %b %Y, %H:%M} UTC</time>')


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: visible(value) if type(value) is str else value,
)
_TEMPLATES.filters |= {
    f.__name__: f for f in (exact, unseen, excerpt, brief, duration, money, moment, version)
}
_TEMPLATES.filters["count"] = "{:,.0f}".format
_TEMPLATES.filters["percent"] = "{:.0%}".format
_TEMPLATES.filters["words"] = lambda name: name.replace("_", " ")
_TEMPLATES.globals["nonce"] = lambda: secrets.token_hex(12)
_TEMPLATES.globals["query"] = lambda given, **more: urlencode(
    {name: value for name, value in {**given, **more}.items() if value}
)
