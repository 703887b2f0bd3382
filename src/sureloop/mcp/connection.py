"""One connection to a server for the whole process, opened on first use and again when it breaks.

All of it lives on the background loop, so that every thread and event loop shares it.
"""

import asyncio
import atexit
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from sureloop.errors import Unavailable, describe
from sureloop.lowlevel import background_loop
from sureloop.mcp.transports import Http, Stdio, Unreachable

MAX_TOOLS = 10_000  # Also ends a list whose pages never do.
CLOSE_SECONDS = 6

BROKEN = (ConnectionClosedError, SessionNotFoundError)

_open: set["Session"] = set()


class Session:
    """One connection, from start to close. Its one task enters and leaves the SDK's client."""

    def __init__(self, transport: Stdio | Http, start_timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.tools: dict[str, types.Tool] = {}  # As last listed.
        self.instructions = ""
        self.retired = False  # Takes no new calls, and closes when the current ones end.
        self._users = 0
        self._ready: asyncio.Future[Client | Exception] = self.loop.create_future()
        # Use an empty context, so that the connection does not keep the first run's variables.
        self._holder = self.loop.create_task(
            self._hold(transport, start_timeout), context=contextvars.Context()
        )
        self._leave = asyncio.Event()
        _open.add(self)

    async def _hold(self, transport: Stdio | Http, start_timeout: float) -> None:
        failure: Exception = ConnectionError()
        try:
            # No cache, since a run must see the tools as they are. `Server` checks results.
            client = Client(transport.open(), cache=None, validate_tool_results=False)
            async with asyncio.timeout(start_timeout) as self._starting, client:
                self._starting.reschedule(None)
                self.instructions = client.instructions or ""
                self._ready.set_result(client)
                await self._leave.wait()
        except Exception as error:
            failure = error
        finally:
            self.retired = True
            _open.discard(self)
            if not self._ready.done():
                self._ready.set_result(failure)

    @property
    def started(self) -> bool:
        return self._ready.done() and isinstance(self._ready.result(), Client)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        self._users += 1
        try:
            client = await asyncio.shield(self._ready)
            if isinstance(client, Exception):
                raise client
            yield client
        except (*BROKEN, TimeoutError):
            self.retired = True
            raise
        finally:
            self._users -= 1
            if self.retired and not self._users:  # Another run's write may still be answered.
                self._leave.set()

    async def list_tools(self, timeout: float) -> None:
        async with self.use() as client, asyncio.timeout(timeout):
            tools: dict[str, types.Tool] = {}
            cursor, count = None, 0
            while count <= MAX_TOOLS:
                page = await client.list_tools(cursor=cursor)
                tools.update((tool.name, tool) for tool in page.tools)
                cursor, count = page.next_cursor, count + max(len(page.tools), 10)
                if not cursor:
                    self.tools = tools
                    return
        raise Unreachable("its list of tools does not end. Check the server's paging.")

    async def close(self) -> None:
        self.retired = True
        self._leave.set()
        await asyncio.sleep(0)  # Let the task that holds the connection begin.
        if not self._ready.done():
            with suppress(RuntimeError):  # The start has timed out already.
                self._starting.reschedule(0)
        await asyncio.wait([self._holder], timeout=CLOSE_SECONDS)


class Connection:
    def __init__(self, name: str, transport: Stdio | Http, start_timeout: float) -> None:
        self._name, self._transport, self._start_timeout = name, transport, start_timeout
        self._session: Session | None = None

    def _live(self) -> Session | None:
        session = self._session
        # After a fork the session is the parent's, and so is its loop.
        mine = session and not session.retired and session.loop is background_loop()
        return session if mine else None

    async def session(self, *, relist: bool) -> Session:
        """A session whose tools are known. No tool has been called if this raises `Unavailable`."""
        session = self._live()
        if session and session.started:
            if session.tools and not relist:
                return session
            with suppress(Unavailable):  # If it died while idle, start it again below.
                return await self._listed(session)
        self._session = self._live() or Session(self._transport, self._start_timeout)
        return await self._listed(self._session)

    async def _listed(self, session: Session) -> Session:
        try:
            await session.list_tools(self._start_timeout)
        except Unreachable as error:
            why = str(error)
        except TimeoutError:
            why = (
                f"it gave no answer in {self._start_timeout:g} s. Check it, or allow it more time."
            )
        except Exception as error:
            listing = f"listing its tools raised {describe(error)}. Check the server."
            why = listing if session.started else self._transport.explain(self._name)
        else:
            return session
        raise Unavailable(f"MCP server {self._name} is unavailable: {why}")

    async def close(self) -> None:
        if session := self._live():
            await session.close()

    def abandon(self) -> None:
        """Close without waiting, from any thread. It takes no lock, as the collector calls it."""
        if (session := self._session) and not session.retired:
            session.loop.call_soon_threadsafe(lambda: session.loop.create_task(session.close()))


@atexit.register
def _close_all() -> None:
    async def close() -> None:
        await asyncio.gather(*(session.close() for session in mine))

    if mine := [session for session in list(_open) if session.loop is background_loop()]:
        asyncio.run_coroutine_threadsafe(close(), background_loop()).result()
