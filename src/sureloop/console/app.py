"""The ASGI app. Every request passes the same guards before a page or the API sees it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from sureloop import Agent
from sureloop.console import access, api, insights, pages
from sureloop.console.access import Person
from sureloop.console.keeper import Keeper
from sureloop.console.render import base, failure, route, set_cookie
from sureloop.console.service import Service, digest
from sureloop.errors import SureloopError, UsageError, log
from sureloop.lowlevel import StoreSpec, invoke, open_store

MIN_TOKEN_CHARS = 16


class Console:
    """The console and the API for some agents. With none, it is a read-only viewer of `store`.

    `identify(request)` gives a user's id, a `Person`, or None for nobody. Without it, whoever
    holds `token` is `operator`, who sees and decides everything.
    `admit(person, agent_name, text)` may refuse a new run by raising `UsageError`.
    With `drive=False` runs and decisions are only recorded, for workers to take up.
    """

    def __init__(
        self,
        *agents: Agent[Any],
        identify: Callable[[Request], Any] | None = None,
        token: str | None = None,
        operator: str = "operator",
        hosts: Iterable[str] = (),
        store: StoreSpec = None,
        admit: Callable[[Person, str, str], Any] | None = None,
        examples: Sequence[str] = (),
        drive: bool = True,
        sweep_seconds: float = 5,
    ) -> None:
        if not all(isinstance(agent, Agent) for agent in agents):
            raise UsageError("Give each agent as an argument of its own: Console(first, second).")
        if identify and token:
            raise UsageError("Give identify or token, not both.")
        if token is not None and not (
            len(token) >= MIN_TOKEN_CHARS and all("!" <= char <= "~" for char in token)
        ):
            raise UsageError(f"A token is {MIN_TOKEN_CHARS} or more ASCII characters, no spaces.")
        opened = agents[0].store if agents and not store else open_store(store)
        if not store and any(agent.store is not opened for agent in agents):
            raise UsageError(
                "These agents have different stores. Choose one with store= or --store."
            )
        named = {agent.name: agent.using(store=opened) for agent in agents}
        if len(named) < len(agents):
            raise UsageError("Two of these agents have the same name. Rename one.")

        self.token = None if identify else token or secrets.token_urlsafe(24)
        # A cookie goes to every port of its host, so the token's has a path that none can guess.
        self._door = f"/{digest('door', self.token)}"
        self._identify = identify
        self._operator = Person(operator, sees="all", decides="all")
        hosts = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = {*access.LOOPBACK, *map(access.host_name, hosts)}
        self._keeper = Keeper(list(named.values()), drives=drive, sweep_seconds=sweep_seconds)
        self._service = Service(opened, named, self._keeper, admit, examples)
        self._app = _routes(self.lifespan, bearer=not identify)

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """While it is open, runs are driven and recovered. On leaving, started writes finish."""
        return self._keeper.running()

    def mount(self, app: Starlette, path: str) -> None:
        """Mount in a FastAPI or Starlette app, and join its lifespan, as `app.mount` does not."""
        theirs = app.router.lifespan_context

        @asynccontextmanager
        async def both(app: Any) -> AsyncIterator[Any]:
            # Inside theirs, since tools need the application's resources until they have finished.
            async with theirs(app) as state, self.lifespan():
                yield state

        app.router.lifespan_context = both
        app.mount(path, self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._keeper.loop is not asyncio.get_running_loop():
            log.warning("The console has no lifespan. Use console.mount(app, path).")
            self._keeper.start()

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(access.HEADERS)
                headers["cache-control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        scope = {**scope, "sureloop.service": self._service, "sureloop.token": bool(self.token)}
        request = Request(scope)
        try:
            early = await self._guard(request)
        except HTTPException as error:
            early = await failure(request, error)
        except UsageError as error:  # The application's mistake, such as a number for an id.
            log.error("The console's identify failed: %s", error)
            why = "The sign-in is set up wrongly. The server's log says how."
            early = await failure(request, HTTPException(500, why))
        return await (early or self._app)(scope, receive, send_guarded)

    async def _guard(self, request: Request) -> Response | None:
        """Runs before any of the body is read."""
        access.check_host(request, self._hosts)
        access.check_origin(request)
        if int(request.headers.get("content-length", 0)) > access.MAX_BODY_BYTES:
            raise HTTPException(413)  # FastAPI would too, but without saying what the limit is.
        if self.token and f"{route(request)}/".startswith(f"{self._door}/"):
            self._go_in(request, route(request).removeprefix(self._door))
        if route(request).startswith("/static/"):
            return None
        if self._identify:
            found = await invoke(self._identify, request)
            if not found:
                raise HTTPException(401, "You are not signed in. Sign in, then come back.")
            request.scope["sureloop.person"] = found if isinstance(found, Person) else Person(found)
            return None
        linked = access.same_secret(request.query_params.get("token"), self.token)
        if linked and route(request) == "/":
            if not base(request).endswith(self._door):
                self._go_in(request, "/")
            response = RedirectResponse(f"{base(request)}/", 303)  # To hide the token.
            set_cookie(request, response, access.TOKEN_COOKIE, self.token or "")
            return response
        if not access.same_secret(access.given_token(request), self.token):
            why = "The token is missing or wrong. Use the one that the server printed at its start."
            raise HTTPException(401, why, {"www-authenticate": "Bearer"})
        request.scope["sureloop.person"] = self._operator
        return None

    def _go_in(self, request: Request, path: str) -> None:
        """Go on as if the console were mounted at its door, and `path` were asked of it."""
        root = request.scope.get("root_path", "").rstrip("/") + self._door
        request.scope.update(root_path=root, path=root + path)


def _routes(lifespan: Callable[[Any], Any], *, bearer: bool) -> FastAPI:
    app = FastAPI(
        title="Sureloop",
        version=version("sureloop"),
        summary="Start runs, follow them, and decide on what they wait for.",
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,  # Both load scripts from a CDN.
        redoc_url=None,
        max_body_size=access.MAX_BODY_BYTES,
        # Its spans would carry the token and people's text to whatever traces the runs.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, SureloopError), failure
        ),
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(api.router, dependencies=[api.BEARER] if bearer else [])
    app.include_router(pages.router)
    app.include_router(insights.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app
