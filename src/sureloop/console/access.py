"""Who is asking, what they may do, and whether the request really comes from them."""

import secrets
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from sureloop.errors import UsageError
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


@dataclass(frozen=True)
class Person:
    """Somebody who is signed in. By default they see their own runs, and decide nothing."""

    id: str  # The `user` of the runs that they start, and the `by` of their decisions.
    _: KW_ONLY
    sees: Literal["own", "all"] = "own"
    decides: Literal["none", "own", "others", "all"] = "none"
    answers_own: bool = False  # Whether they answer their own hand-offs, whatever `decides` is.
    metadata: Any = None  # Of the runs that they start. Gates trust it, so no request sets it.

    def __post_init__(self) -> None:
        require_id("A Person's id", self.id)
        if self.sees not in ("own", "all"):
            raise UsageError('sees is "own" or "all".')
        if self.decides not in ("none", "own", "others", "all"):
            raise UsageError('decides is "none", "own", "others" or "all".')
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

    def may_steer(self, owner: str | None) -> bool:
        """Whether they may cancel or resume."""
        return self.supervises or owner == self.id


async def _signed_in(request: Request) -> Person:
    person: Person = request.scope["sureloop.person"]
    return person


SignedIn = Annotated[Person, Depends(_signed_in)]


def same_secret(given: str | None, expected: str | None) -> bool:
    return bool(given and expected and secrets.compare_digest(ascii(given), ascii(expected)))


def check_host(request: Request, hosts: Collection[str]) -> None:
    """A page whose own name has been pointed at this address still sends that name."""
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


def given_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else request.cookies.get(TOKEN_COOKIE)


def host_name(host: str) -> str:
    """The name alone, whether it was given as a name, with a port or as an address."""
    bare_ipv6 = host.count(":") > 1 and "[" not in host and "//" not in host
    try:
        return host if bare_ipv6 else urlsplit(host if "//" in host else f"//{host}").hostname or ""
    except ValueError:
        raise UsageError(f"{host!r} is no host name. Write it as in shop.example.") from None
