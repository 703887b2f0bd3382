"""Signing in with the console's token, when the application has no sign-in of its own."""

import re
from urllib.parse import quote, unquote

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from sureloop.console.access import TOKEN_COOKIE, base, bearer_token, route, same_secret
from sureloop.console.render import set_cookie, sign_in_page, wants_json
from sureloop.text import digest

_ANY_PREFIX = re.compile(r"^/[0-9a-f]{24}(?=/|$)")


class TokenSignIn:
    """A browser sends a cookie to every port of its host, so another local server could read it.

    A signed-in browser therefore works under a path prefix that is made from the token, and the
    cookie holds only for that path.
    """

    def __init__(self, token: str) -> None:
        self._token = token
        self._prefix = f"/{digest('prefix', token)[:24]}"

    def strip_prefix(self, request: Request) -> None:
        """Go on as if the console were mounted at the prefix, if the request is under it."""
        if f"{route(request)}/".startswith(f"{self._prefix}/"):
            self._mount_at_prefix(request, route(request).removeprefix(self._prefix))

    def check(self, request: Request) -> Response | None:
        """None if the request carries the token. Otherwise a step of the sign-in."""
        offered = request.query_params.get("token") if route(request) == "/" else None
        if offered is not None and not bearer_token(request):
            return self._sign_in(request, offered)
        if same_secret(bearer_token(request) or request.cookies.get(TOKEN_COOKIE), self._token):
            return None
        inner = _ANY_PREFIX.sub("", route(request))
        if wants_json(request) or inner.startswith("/api/"):
            why = "The token is missing or wrong. Use the one that the server printed at its start."
            raise HTTPException(401, why, {"www-authenticate": "Bearer"})
        if inner != route(request):
            why = "This address is from an earlier start of the server, whose token has changed."
        else:
            why = "This browser is not signed in, or its sign-in has ended."
        query = request.scope["query_string"].decode("latin-1")
        wanted = quote(inner) + (f"?{query}" if query else "") if request.method == "GET" else "/"
        return sign_in_page(request, why, wanted)

    def _sign_in(self, request: Request, offered: str) -> Response:
        wanted = request.query_params.get("next", "")
        # It is appended to the console's own prefix, so it only has to stay under that.
        if not wanted.startswith("/") or ".." in unquote(wanted.partition("?")[0]):
            wanted = "/"
        # People paste the token with spaces around it, or the whole link that holds it.
        offered = offered.strip()
        if not any(
            same_secret(token, self._token)
            for token in (offered, unquote(offered.rpartition("?token=")[2]))
        ):
            why = "That token is wrong. Each start of the server prints a new one."
            return sign_in_page(request, why, wanted, refused=True)
        if not base(request).endswith(self._prefix):
            self._mount_at_prefix(request, "/")
        response = RedirectResponse(base(request) + wanted, 303)  # This also hides the token.
        set_cookie(request, response, TOKEN_COOKIE, self._token)
        return response

    def _mount_at_prefix(self, request: Request, path: str) -> None:
        root = request.scope.get("root_path", "").rstrip("/") + self._prefix
        request.scope.update(root_path=root, path=root + path)
