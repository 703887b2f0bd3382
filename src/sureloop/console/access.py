"""Who is asking, what they may do, and whether the request really comes from them."""

import re
import secrets
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from sureloop.errors import UsageError
from sureloop.lowlevel import MAX_FILE_BYTES
from sureloop.text import require_id

LOOPBACK = ("localhost", "127.0.0.1", "::1")
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",  # With "no-referrer", forms would send a null Origin.
    "x-content-type-options": "nosniff",
}
CSRF_COOKIE, TOKEN_COOKIE = "sureloop-csrf", "sureloop-token"
MAX_BODY_BYTES = 1_000_000
MIN_TOKEN_CHARS = 16
UPLOAD_ROUTES = ("/start", "/api/runs/upload")
CALLBACK_ROUTE = "/api/complete"


@dataclass(frozen=True)
class Person:
    """Somebody who is signed in. By default they see their own runs, and decide nothing."""

    id: str  # The `user` of the runs that they start, and the `by` of their decisions.
    _: KW_ONLY
    sees: Literal["own", "all"] = "own"
    decides: Literal["none", "own", "others", "all"] = "none"
    answers_own: bool = False  # Whether they answer their own hand-offs, whatever `decides` is.
    metadata: Any = None  # Of the runs that they start. Gates trust it, so no request sets it.
    calls_tools: bool = False  # Whether they may call a tool directly, with no model.
    prunes: bool = False  # Whether they may delete ended runs.

    def __post_init__(self) -> None:
        require_id("A Person's id", self.id)
        if self.sees not in ("own", "all"):
            raise UsageError('sees is "own" or "all".')
        if self.decides not in ("none", "own", "others", "all"):
            raise UsageError('decides is "none", "own", "others" or "all".')
        for name in ("answers_own", "calls_tools", "prunes"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False.")
        if self.prunes and not self.sees_all:
            raise UsageError('prunes=True needs sees="all". Give both.')
        if self.supervises and not self.sees_all:
            raise UsageError(f'decides="{self.decides}" needs sees="all". Give both.')

    @property
    def sees_all(self) -> bool:
        return self.sees == "all"

    @property
    def supervises(self) -> bool:
        return self.decides in ("others", "all")

    def may_see(self, owner: str | None) -> bool:
        return self.sees_all or owner == self.id

    def may_decide(self, owner: str | None) -> bool:
        return self.decides in ("all", "own" if owner == self.id else "others")

    def may_control(self, owner: str | None) -> bool:
        """Whether they may cancel, resume or steer."""
        return self.supervises or owner == self.id


async def _signed_in(request: Request) -> Person:
    person: Person = request.scope["sureloop.person"]
    return person


SignedIn = Annotated[Person, Depends(_signed_in)]


def same_secret(given: str | None, expected: str | None) -> bool:
    return bool(given and expected and secrets.compare_digest(ascii(given), ascii(expected)))


def check_token(name: str, token: object) -> None:
    if token is not None and not (
        isinstance(token, str) and re.fullmatch(f"[!-~]{{{MIN_TOKEN_CHARS},}}", token)
    ):
        raise UsageError(f"A {name} is {MIN_TOKEN_CHARS} or more ASCII characters, no spaces.")


def base(request: Request) -> str:
    """The prefix under which the console is mounted."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def route(request: Request) -> str:
    """The path without that prefix."""
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", "").rstrip("/"))


def is_upload(request: Request) -> bool:
    multipart = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    return multipart and route(request) in UPLOAD_ROUTES


def body_limit(request: Request) -> int:
    if route(request).startswith("/api/chat/"):  # Chat clients send files inline, in base64.
        return MAX_BODY_BYTES + MAX_FILE_BYTES * 4 // 3
    return MAX_BODY_BYTES + (MAX_FILE_BYTES if is_upload(request) else 0)


def check_host(request: Request, hosts: Collection[str]) -> None:
    """Refuse DNS rebinding: a site that points its name at this address still sends that name."""
    host = request.headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if name not in hosts:
        raise HTTPException(
            400,
            f"The console does not answer to the name {name!r}. "
            "Add it with --allow-host, or with Console(hosts=[...]).",
        )


def check_origin(request: Request) -> None:
    """Refuse a change that a browser sends on behalf of another site, or another port."""
    if request.method in ("GET", "HEAD"):
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:  # The browser's own verdict, which also holds behind a proxy that rewrites Host.
        own = site == "same-origin"
    else:
        own = origin is None or origin.partition("://")[2] == request.headers["host"]
    if not own:
        raise HTTPException(403, "This request came from another site. Use the console's own page.")


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def host_name(host: str) -> str:
    """The name alone, whether it was given as a name, with a port or as an address."""
    bare_ipv6 = host.count(":") > 1 and "[" not in host and "//" not in host
    try:
        return host if bare_ipv6 else urlsplit(host if "//" in host else f"//{host}").hostname or ""
    except ValueError:
        raise UsageError(f"{host!r} is not a host name. Write it as in shop.example.") from None
