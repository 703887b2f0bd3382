"""A few connections to PostgreSQL, shared by every run, thread and event loop of a process.

They live on a thread where no user's code runs. So a blocked event loop delays no lease, and a
short-lived one opens no connection of its own.
"""

import asyncio
import contextvars
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from sureloop.concurrency import LoopThread, per_process, resolve_all
from sureloop.errors import StoreError, needs_extra
from sureloop.events import FORMAT
from sureloop.stores.postgres_schema import CREATE, SETTINGS

with needs_extra("postgres"):
    import asyncpg  # type: ignore[import-untyped]

PATIENCE_SECONDS = 30  # For a reply, and then for a server that has gone away to come back.
CONNECT_SECONDS = 10
IDLE_SECONDS = 60
BATCH_SIZE = 256

_BROKEN = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# The starts of SQLSTATE codes: a lost connection, a deadlock, no free slot, a restart.
_PASSING = ("08", "40", "53300", "57P")
_MENDS = {
    "28": "Check the user and the password.",
    "3D": "Create it, or correct the URL.",
    "25006": "Give the URL of the primary server.",
    "42501": "Grant this role the schema sureloop, or the right to create it.",
    "42": "The schema sureloop holds something other than a Sureloop store. Use another database.",
    "53100": "Free some space, then resume.",
}


def now() -> float:
    """Monotonic seconds. Unlike `time.monotonic`, they go on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class _Process(LoopThread):
    def __init__(self) -> None:
        super().__init__("sureloop-postgres")
        self.pools: set[Pool] = set()
        self.tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` on the connections' thread."""

        def begin() -> None:
            self.tasks.add(task := asyncio.create_task(work()))
            task.add_done_callback(self.tasks.discard)

        self.started().call_soon_threadsafe(begin, context=contextvars.Context())


_process = per_process(_Process)


@dataclass(frozen=True)
class Reply:
    rows: list[Any]
    sent: float  # When the attempt that was answered began.
    repeated: bool  # An earlier attempt went unanswered, and may have been committed.


class Pool:
    """It has no limit of its own: each caller keeps one statement in flight, or very few."""

    def __init__(self, url: str, place: str) -> None:
        self._url, self._place = url, place
        self._process = _process()
        self._process.pools.add(self)
        self._idle: dict[Any, asyncio.TimerHandle] = {}
        self._reached = False
        self._idle_seconds = IDLE_SECONDS
        self.start = self._process.start

    @property
    def inherited(self) -> bool:
        return self._process is not _process()

    def close(self) -> None:
        """Safe from any thread, and from the garbage collector, so it takes no lock."""

        def close() -> None:
            self._idle_seconds = 0
            self._retire(*self._idle)
            self._process.pools.discard(self)

        if self._process.loop and not self.inherited:
            self._process.loop.call_soon_threadsafe(close)

    async def fetch(
        self, sql: str, *args: Any, timeout: float = PATIENCE_SECONDS, replan: bool = False
    ) -> Reply:
        """Run a statement that is safe to repeat, and outwait a restart. On the pool's thread.

        `replan` is for one whose best plan depends on its arguments.
        """
        first_failure, pause = None, 0.01
        while True:
            try:
                connection = await self._take()
                try:
                    sent = now()
                    if replan:
                        statement = await connection.prepare(sql, timeout=timeout)
                        rows = await statement.fetch(*args, timeout=timeout)
                    else:
                        rows = await connection.fetch(sql, *args, timeout=timeout)
                except BaseException:
                    connection.terminate()
                    raise
            except (*_BROKEN, asyncpg.PostgresError) as error:
                first_failure = first_failure or now()
                if not self._passing(error) or now() > first_failure + timeout:
                    raise self._explain(error) from None
                self._retire(*self._idle)  # They may be as dead, and as slow to show it.
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(pause * 2, 0.5)
            else:
                timer = asyncio.get_running_loop().call_later
                self._idle[connection] = timer(self._idle_seconds, self._retire, connection)
                return Reply(rows, sent, repeated=first_failure is not None)

    async def _take(self) -> Any:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if not connection.is_closed():
                return connection
        try:
            connection = await asyncpg.connect(self._url, timeout=CONNECT_SECONDS)
        except (ValueError, OverflowError, IndexError):  # Its text may quote the URL.
            raise self._unusable("its URL has a bad port or parameter. Correct it.") from None
        except asyncpg.UndefinedObjectError as error:  # The driver hands on options that it lacks.
            raise self._unusable(f"{error.args[0]}. Remove it from the URL.") from None
        self._reached = True
        try:
            await self._prepare(connection)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _prepare(self, connection: Any) -> None:
        if (encoding := connection.get_settings().server_encoding) not in ("UTF8", "SQL_ASCII"):
            raise self._unusable(f"its encoding is {encoding}. Use a database in UTF8.")
        async with asyncio.timeout(PATIENCE_SECONDS):
            await connection.execute(SETTINGS)
            await connection.execute(CREATE)
            version = await connection.fetchval("SELECT version FROM sureloop.format")
        if version > FORMAT:
            raise self._unusable(f"its format is {version}, newer than {FORMAT}. Upgrade Sureloop.")

    def _retire(self, *connections: Any) -> None:
        for connection in connections:
            self._idle.pop(connection).cancel()
            connection.terminate()

    def _passing(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.PostgresError):
            return (error.sqlstate or "").startswith(_PASSING)
        # An address that has never answered is more likely wrong than restarting.
        return self._reached and not isinstance(error, ValueError)

    def _explain(self, error: Exception) -> StoreError:
        code = getattr(error, "sqlstate", None) or ""
        if code and not code.startswith(_PASSING):
            mend = next((mend for start, mend in _MENDS.items() if code.startswith(start)), "")
            return self._unusable(f"{error.args[0]}. {mend}".strip())
        if isinstance(error, ValueError):  # The driver's text would quote the value.
            return self._unusable("it cannot hold one of the values given. Use plain text.")
        why = error.args[0] if code else getattr(error, "strerror", None) or type(error).__name__
        return self._unusable(f"it does not answer ({why}). Check the URL and the server.")

    def _unusable(self, why: str) -> StoreError:
        return StoreError(f"Cannot use the store {self._place}: {why}")


class Lane:
    """Requests from any event loop, served in order on the pool's thread.

    Those that arrive while one batch is under way make up the next. So a lone request waits for
    nothing, and under load many share one round trip and one sync to disk.
    """

    def __init__(
        self,
        pool: Pool,
        serve: Callable[[list[Any]], Coroutine[Any, Any, Sequence[Any]]],
        size: int = BATCH_SIZE,
        width: int = 1,
    ) -> None:
        self._pool, self._serve, self._size = pool, serve, size
        self._queue: deque[tuple[Any, asyncio.Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._spare = width  # How many more batches may be under way.

    def ask(self, request: Any) -> "asyncio.Future[Any]":
        """The request is carried out even if the future is cancelled."""
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queue.append((request, future))
            wake = self._spare > 0
            self._spare -= wake
        if wake:
            self._pool.start(self._drain)
        return future

    async def _drain(self) -> None:
        while True:
            with self._lock:
                batch = [self._queue.popleft() for _ in range(min(len(self._queue), self._size))]
                if not batch:
                    self._spare += 1
                    return
            answers = await self._answers([request for request, _ in batch])
            resolve_all(zip((future for _, future in batch), answers, strict=True))

    async def _answers(self, requests: list[Any]) -> Sequence[Any]:
        try:
            return await self._serve(requests)
        except Exception as error:
            return [error] * len(requests)
