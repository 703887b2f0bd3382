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
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from sureloop import Agent
from sureloop.console import access, api, chat, conversations, forms, inbox, insights, runs, stream
from sureloop.console.access import Person, route
from sureloop.console.background import Background
from sureloop.console.render import Unchanged, failure, not_changed
from sureloop.console.service import Service
from sureloop.console.signin import TokenSignIn
from sureloop.errors import SureloopError, UsageError, describe, log
from sureloop.lowlevel import StoreSpec, invoke, open_store


class Console:
    """The console and the API for some agents. With none, it is a read-only viewer of `store`.

    `identify(request)` gives a user's id, a `Person`, or None for nobody. Without it, whoever
    holds `token` is `operator`, who sees and decides everything.
    `admit(person, agent_name, text)` may refuse a new run by raising `UsageError`.
    Whoever holds `callback_token` may complete deferred calls, and do nothing else.
    With `drive=False` runs and decisions are only recorded, for workers to take up.
    """

    def __init__(
        self,
        *agents: Agent[Any],
        identify: Callable[[Request], Any] | None = None,
        token: str | None = None,
        callback_token: str | None = None,
        operator: str = "operator",
        hosts: Iterable[str] = (),
        store: StoreSpec = None,
        admit: Callable[[Person, str, str], Any] | None = None,
        examples: Sequence[str] = (),
        drive: bool = True,
        sweep_seconds: float = 0.5,
    ) -> None:
        if not all(isinstance(agent, Agent) for agent in agents):
            raise UsageError("Give each agent as an argument of its own: Console(first, second).")
        if identify and token:
            raise UsageError("Give identify or token, not both.")
        access.check_token("token", token)
        access.check_token("callback_token", callback_token)
        if token and token == callback_token:
            raise UsageError("Give callback_token a value of its own, since it is sent to others.")
        for name, function in {"identify": identify, "admit": admit}.items():
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function.")
        if not (isinstance(sweep_seconds, int | float) and sweep_seconds > 0):
            raise UsageError("sweep_seconds must be a number above 0.")
        opened = agents[0].store if agents and not store else open_store(store)
        if not store and any(agent.store is not opened for agent in agents):
            raise UsageError(
                "These agents have different stores. Choose one with store= or --store."
            )
        if len({agent.name for agent in agents}) < len(agents):
            raise UsageError("Two of these agents have the same name. Rename one.")

        self.token = None if identify else token or secrets.token_urlsafe(24)
        self._sign_in = TokenSignIn(self.token) if self.token else None
        self._identify, self._callback_token = identify, callback_token
        self._operator = Person(operator, sees="all", decides="all", calls_tools=True, prunes=True)
        hosts = [hosts] if isinstance(hosts, str) else hosts
        self._hosts = {*access.LOOPBACK, *map(access.host_name, hosts)}
        self._background = Background(opened, agents, drives=drive, sweep_seconds=sweep_seconds)
        self._service = Service(opened, self._background.agents, self._background, admit, examples)
        self._app = _routes(self.lifespan, bearer=not identify)

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """While it is open, runs are driven and recovered. On leaving, started writes finish."""
        return self._background.running()

    def mount(self, app: Starlette, path: str) -> None:
        """Mount in a FastAPI or Starlette app, and join its lifespan, as `app.mount` does not."""
        theirs = app.router.lifespan_context

        @asynccontextmanager
        async def both(app: Any) -> AsyncIterator[Any]:
            # Inside theirs, since tools need the application's resources until they have finished.
            try:
                async with theirs(app) as state, self.lifespan():
                    yield state
            finally:  # Their own shutdown may have opened the store again.
                await self._background.close_store()

        app.router.lifespan_context = both
        app.mount(path, self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._background.loop is not asyncio.get_running_loop():
            log.warning("The console has no lifespan. Use console.mount(app, path).")
            self._background.start()

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(access.HEADERS)
                headers["cache-control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        scope = {**scope, "sureloop.service": self._service}
        request = Request(scope)
        try:
            early = await self._guard(request)
        except HTTPException as error:
            early = await failure(request, error)
        app = early or RequestBodyLimitMiddleware(self._app, access.body_limit(request))
        return await app(scope, receive, send_guarded)

    async def _guard(self, request: Request) -> Response | None:
        """Runs before any of the body is read. It returns a response if the request ends here."""
        access.check_host(request, self._hosts)
        access.check_origin(request)
        if self._sign_in:
            self._sign_in.strip_prefix(request)
        if int(request.headers.get("content-length", 0)) > access.body_limit(request):
            raise HTTPException(413)  # The middleware would too, but without naming the limit.
        if route(request).startswith("/static/"):
            return None
        if route(request) == access.CALLBACK_ROUTE:
            if not access.same_secret(access.bearer_token(request), self._callback_token):
                raise HTTPException(403, "This route takes only the console's callback_token.")
            request.scope["sureloop.callback"] = True
            return None
        if self._sign_in and (response := self._sign_in.check(request)):
            return response
        request.scope["sureloop.person"] = await self._person(request)
        return None

    async def _person(self, request: Request) -> Person:
        if not self._identify:
            return self._operator
        try:
            found = await invoke(self._identify, request)
            person = Person(found) if found and not isinstance(found, Person) else found
        except HTTPException:
            raise
        except Exception as error:
            cause = error if isinstance(error, UsageError) else describe(error)
            log.error("The console's identify failed: %s", cause)
            why = "The sign-in failed, or is set up wrongly. The server's log says how."
            raise HTTPException(500, why) from None
        if not isinstance(person, Person):
            raise HTTPException(401, "You are not signed in. Sign in, then come back to this page.")
        return person


def _routes(lifespan: Callable[[Any], Any], *, bearer: bool) -> FastAPI:
    app = FastAPI(
        title="Sureloop",
        version=version("sureloop"),
        summary="Start runs, follow them, and decide on what they wait for.",
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,  # Both load scripts from a CDN.
        redoc_url=None,
        # Its spans would carry the token and people's text to whatever traces the runs.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, SureloopError, Exception), failure
        ),
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_exception_handler(Unchanged, not_changed)
    secured = [api.BEARER] if bearer else []
    # A run's id may hold a slash, so routes with a longer path come first.
    app.include_router(chat.router, dependencies=secured)
    app.include_router(stream.router, dependencies=secured)
    app.include_router(api.router, dependencies=secured)
    for pages in (inbox, runs, conversations, forms, insights):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app
