"""Connections to PostgreSQL: a few for each event loop, with retries and plain error messages."""

import asyncio
import contextlib
import contextvars
import errno
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sureloop import clock
from sureloop.errors import StoreError, UsageError, needs_extra
from sureloop.events import FORMAT
from sureloop.stores.postgres_schema import PREPARE, SESSION
from sureloop.stores.postgres_url import Address
from sureloop.stores.sql import HAS_UNINDEXED

with needs_extra("postgres"):
    import asyncpg  # type: ignore[import-untyped]

PATIENCE_SECONDS = 30  # For a reply, and then for a server that has gone away to come back.
UPGRADE_SECONDS = 600
IDLE_SECONDS = 60
BATCH_SIZE, BATCH_BYTES = 256, 8_000_000

_FAILURES = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError, asyncpg.PostgresError)
# The starts of SQLSTATE codes: a lost connection, a rollback, no free slot, a restart.
_TEMPORARY = ("08", "40", "53300", "57P")
_FIXES = {
    "28": "Check the user and the password.",
    "3D": "Create it, or correct the URL.",
    "25006": "Give the URL of the primary server.",
    "42501": "Grant this role the schema sureloop, or the right to create it. An upgrade of the"
    " store's format needs the role that owns its tables.",
    "42": "The schema sureloop holds something other than a Sureloop store. Use another database.",
    "53100": "Free some space, then resume.",
}


def now() -> float:
    """Monotonic seconds. Unlike `time.monotonic`, they go on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Fetched(NamedTuple):
    rows: list[Any]
    sent: float  # When the attempt that was answered began.
    repeated: bool  # An earlier attempt went unanswered, and may have been committed.


@dataclass
class Server:
    """What connections have found out about a store's server."""

    address: Address
    reached: bool = False
    prepared: bool = False
    pooled: bool = False  # A pooler such as PgBouncer shares its sessions with other clients.
    has_unindexed: bool = False

    async def connect(self) -> Any:
        cache = 0 if self.pooled else 100  # A named statement would stay in the shared session.
        try:
            arguments = self.address.arguments()
            connection = await asyncpg.connect(**arguments, statement_cache_size=cache)
        except UsageError as error:
            raise self._unusable(str(error)) from None
        except ssl.SSLCertVerificationError as error:
            raise self._unusable(
                f"its certificate is not trusted ({error.verify_message}). "
                "Check the host's name, and give your provider's CA file as sslrootcert."
            ) from None
        except (ValueError, OverflowError, IndexError) as error:  # Its text may quote the URL.
            if "root certificate" in str(error):
                raise self._unusable("sslmode needs a CA file. Give it as sslrootcert.") from None
            raise self._unusable("its URL has a bad port or parameter. Correct it.") from None
        except asyncpg.UndefinedObjectError as error:  # The driver hands on options that it lacks.
            raise self._unusable(f"{error.args[0]}. Remove it from the URL.") from None
        self.reached = True
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                # A pooler makes up the process id that it gives to its client.
                own = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid():d}"
                if cache and await connection.execute(own) == "SELECT 0":
                    self.pooled = True
                    await connection.close()
                    return await self.connect()
            async with asyncio.timeout(UPGRADE_SECONDS):
                await self._prepare(connection, shared=not cache)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _prepare(self, connection: Any, shared: bool) -> None:
        if (encoding := connection.get_settings().server_encoding) not in ("UTF8", "SQL_ASCII"):
            raise self._unusable(f"its encoding is {encoding}. Use a database in UTF8.")
        if not self.prepared:
            await connection.execute(PREPARE)
            self.prepared = True
        if not shared:
            await connection.execute(SESSION)
        version = await connection.fetchval("SELECT version FROM sureloop.format")
        if version > FORMAT:
            raise self._unusable(f"its format is {version}, newer than {FORMAT}. Upgrade Sureloop.")
        self.has_unindexed = await connection.fetchval(HAS_UNINDEXED)

    def may_pass(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.ProtocolViolationError):  # PgBouncer's code for any failure.
            return self.reached
        if isinstance(error, asyncpg.PostgresError):
            return (error.sqlstate or "").startswith(_TEMPORARY)
        # An address that has never answered is more likely wrong than restarting.
        return self.reached and not isinstance(error, ValueError)

    def explain(self, error: Exception) -> StoreError:
        code = getattr(error, "sqlstate", None) or ""
        if code and not code.startswith(_TEMPORARY):
            fix = next((fix for start, fix in _FIXES.items() if code.startswith(start)), "")
            return self._unusable(f"{error.args[0]}. {fix}".strip())
        if isinstance(error, ValueError):  # The driver's text would quote the value.
            return self._unusable("it cannot hold one of the values given. Use plain text.")
        if isinstance(error, ssl.SSLError):
            return self._unusable(
                f"TLS failed ({error.reason}). Check the URL's certificate files."
            )
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            return self._unusable(
                "there are too many open files. Close some, or raise `ulimit -n`."
            )
        if "rejected SSL" in str(error):
            return self._unusable("the URL asks for TLS, and the server does not offer it.")
        why = error.args[0] if code else getattr(error, "strerror", None) or type(error).__name__
        return self._unusable(f"it does not answer ({why}). Check the URL and the server.")

    def _unusable(self, why: str) -> StoreError:
        return StoreError(f"Cannot use the store {self.address.place}: {why}")


class Pool:
    """One event loop's connections. Its callers limit how many statements are in flight."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.loop = asyncio.get_running_loop()
        self._idle: dict[Any, asyncio.TimerHandle] = {}

    def close_idle(self) -> None:
        for connection in list(self._idle):
            self._retire(connection)

    def _retire(self, connection: Any) -> None:
        self._idle.pop(connection).cancel()
        connection.terminate()

    async def _take(self) -> Any:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if not connection.is_closed():
                return connection
        return await self._server.connect()

    async def fetch(
        self, sql: str, *args: Any, timeout: float = PATIENCE_SECONDS, replan: bool = False
    ) -> Fetched:
        """Run a statement that is safe to repeat, and wait out a restart of the server.

        `replan` is for one whose best plan depends on its arguments.
        """
        first_failure, failures, repeated = None, 0, False
        while True:
            connection = None
            try:
                connection = await self._take()
                sent = now()
                if replan and not self._server.pooled:
                    statement = await connection.prepare(sql, timeout=timeout)
                    rows = await statement.fetch(*args, timeout=timeout)
                else:
                    rows = await connection.fetch(sql, *args, timeout=timeout)
            except asyncpg.TransactionRollbackError:  # It collided with another, and did nothing.
                pass
            except BaseException as error:
                if connection:
                    connection.terminate()
                if not isinstance(error, _FAILURES):
                    raise
                first_failure = first_failure or now()
                if not self._server.may_pass(error) or now() > first_failure + timeout:
                    raise self._server.explain(error) from None
                repeated, connection = repeated or connection is not None, None
                self.close_idle()  # They may be as dead, and as slow to show it.
            else:
                return Fetched(rows, sent, repeated)
            finally:
                if connection and not connection.is_closed():
                    timer = self.loop.call_later(IDLE_SECONDS, self._retire, connection)
                    self._idle[connection] = timer
            await asyncio.sleep(clock.backoff(failures, 0.01, 0.5))
            failures += 1

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[Any]:
        """A connection that sees the store as it was at one moment."""
        try:
            connection = await self._server.connect()
            with contextlib.ExitStack() as opened:
                opened.callback(connection.terminate)
                async with connection.transaction(isolation="repeatable_read", readonly=True):
                    yield connection
        except _FAILURES as error:
            raise self._server.explain(error) from None


class Batcher:
    """Serves requests in order. Those that arrive during one batch make up the next.

    So a lone request waits for nothing, and under load many share one round trip and one sync.
    `serve` gets the requests, and whether they may have been sent before.
    """

    def __init__(self, serve: Callable[[list[Any], bool], Coroutine[Any, Any, Sequence[Any]]]):
        self._serve = serve
        self._queue: list[tuple[Any, int, asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None

    def ask(self, request: Any, size: int = 0) -> "asyncio.Future[Any]":
        """The request is carried out even if the future is cancelled."""
        future = asyncio.get_running_loop().create_future()
        self._queue.append((request, size, future))
        if not self._task:
            self._start(repeated=False)
        return future

    def _start(self, repeated: bool) -> None:
        self._task = asyncio.create_task(self._drain(repeated), context=contextvars.Context())
        self._task.add_done_callback(self._after_cancel)

    def _after_cancel(self, task: "asyncio.Task[None]") -> None:
        """Ctrl-C cancels every task of a loop, but a started write must still be recorded."""
        if task.cancelled():
            self._task = None
            if not all(future.done() for *_, future in self._queue):
                self._start(repeated=True)

    async def _drain(self, repeated: bool) -> None:
        while self._queue:
            batch, total = [], 0
            for request, size, _ in self._queue[:BATCH_SIZE]:
                if total < BATCH_BYTES:
                    batch.append(request)
                    total += size
            try:
                answers = await self._serve(batch, repeated)
            except Exception as error:
                answers = [error] * len(batch)
            for (*_, future), answer in zip(self._queue, answers, strict=False):
                if not future.done():
                    fail = isinstance(answer, Exception)
                    (future.set_exception if fail else future.set_result)(answer)
            del self._queue[: len(batch)]
            repeated = False
        self._task = None
