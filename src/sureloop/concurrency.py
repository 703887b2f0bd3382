"""Threads and event loops that start on first use, survive a fork and never delay exit."""

import asyncio
import atexit
import contextlib
import functools
import inspect
import os
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

from sureloop import hosts
from sureloop.errors import Unavailable
from sureloop.hosts import HostThread

T = TypeVar("T")
P = ParamSpec("P")

IDLE_THREAD_SECONDS = 2


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """A getter for a value that each forked child makes anew."""
    made = [make()]

    def renew() -> None:
        atexit.register(_never_finalise, made[-1])
        made.append(make())

    os.register_at_fork(after_in_child=renew)
    return lambda: made[-1]


def _never_finalise(inherited: object) -> None:
    """A child shares its parent's epoll, so closing a connection here would silence it there."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class LoopThread:
    """An event loop on a daemon thread."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._is_greenlet = False
        self.loop: asyncio.AbstractEventLoop | None = None

    def started(self) -> asyncio.AbstractEventLoop:
        if green := hosts.under_gevent():
            hosts.check_gevent(loop_predates_patch=bool(self.loop) and not self._is_greenlet)
        with self._lock:
            if self.loop:
                return self.loop
            self.loop = loop = asyncio.new_event_loop()
            self._is_greenlet = green
        try:  # Without the lock, since starting a thread lets other greenlets run.
            HostThread(self._name, _serve, loop).start()
        except RuntimeError:
            self.loop = None
            raise
        return loop


class Threads:
    """Daemon threads that are reused. There is no bound, so that a stuck job holds up no other."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None] | None]] = []
        self._closed = False

    def spawn(self, job: Callable[[], None]) -> None:
        try:
            self._idle.pop().put(job)
        except IndexError:
            inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
            inbox.put(job)
            HostThread("sureloop", self._work, inbox).start()

    def close(self) -> None:
        """End each thread once its job is done."""
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _work(self, inbox: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
        while True:
            try:
                job = inbox.get(timeout=IDLE_THREAD_SECONDS)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # It was taken just now, and a job is coming.
                    self._idle.remove(inbox)
                    return
                continue
            if job:
                job()
            if self._closed and inbox.empty():
                return
            del job
            self._idle.append(inbox)


class _Process:
    def __init__(self) -> None:
        self.threads = Threads()
        self.background = LoopThread("sureloop")


_process = per_process(_Process)
_run_threads: ContextVar[Threads | None] = ContextVar("run_threads", default=None)


def spawn(job: Callable[[], None]) -> None:
    """Run a job of Sureloop's own on a daemon thread."""
    _process().threads.spawn(job)


@contextlib.contextmanager
def own_threads() -> Iterator[None]:
    """Let the blocking functions of one run share threads with each other, and with no other run.

    Otherwise whatever a tool keeps in a `threading.local` would pass to the next user's run.
    """
    threads = Threads()
    token = _run_threads.set(threads)
    try:
        with hosts.own_query_thread():
            yield
    finally:
        _run_threads.reset(token)
        threads.close()


def in_thread(function: Callable[..., T], *args: Any) -> "Future[T]":
    """Call a user's blocking function, with the caller's context variables."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = hosts.callers_context()

    def job() -> None:
        try:
            future.set_result(context.run(hosts.call_here, function, *args))
        except StopIteration as error:  # A coroutine cannot raise one.
            future.set_exception(RuntimeError().with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    try:
        if threads := _run_threads.get():
            threads.spawn(job)
        else:
            HostThread("sureloop", job).start()
    except RuntimeError:
        raise Unavailable("The process has reached its limit of threads or memory.") from None
    return future


class Protected(asyncio.Task[T]):
    """A task that goes on when `asyncio.run` cancels all tasks as it ends, and so is waited for."""

    on_shutdown: Callable[[], object] | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.get_loop().is_running():  # This comes from a timeout, or from the task's owner.
            return super().cancel(msg)
        if self.on_shutdown:
            self.on_shutdown()
        return False


def resolve_all(results: Iterable[tuple["asyncio.Future[Any]", Any]]) -> None:
    """From any thread, give futures their results or exceptions, and wake each loop once."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Any]]] = {}
    for pair in results:
        by_loop.setdefault(pair[0].get_loop(), []).append(pair)
    for loop, pairs in by_loop.items():
        with contextlib.suppress(RuntimeError):  # That loop has been closed.
            loop.call_soon_threadsafe(_resolve, pairs)


def _resolve(results: list[tuple["asyncio.Future[Any]", Any]]) -> None:
    for future, result in results:
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


async def invoke(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    thread = in_thread(function, *args)
    ended = asyncio.get_running_loop().create_future()
    thread.add_done_callback(lambda _: resolve_all([(ended, None)]))
    await ended
    value = thread.result()
    return await value if inspect.isawaitable(value) else value


def background_loop() -> asyncio.AbstractEventLoop:
    """The process's own event loop, for sync callers and for work that outlives its caller's."""
    return _process().background.started()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:  # A task passes these on to whoever waits for it, but they also stop the loop.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


@atexit.register
def _close_background_resources() -> None:
    if loop := _process().background.loop:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(timeout=5)


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for a coroutine from blocking code, even under a running event loop."""
    loop = background_loop()
    if asyncio._get_running_loop() is loop:  # Waiting here for this very loop would never end.
        aside: Future[T] = in_thread(asyncio.run, coroutine)
        return aside.result()
    tasks: list[asyncio.Task[T]] = []
    ended = threading.Event()

    async def work() -> T:
        with hosts.own_query_thread(caller_blocks=True):
            return await coroutine

    def start() -> None:
        tasks.append(loop.create_task(work()))
        tasks[0].add_done_callback(lambda _: ended.set())

    loop.call_soon_threadsafe(start, context=hosts.callers_context())
    try:
        ended.wait()
    except BaseException as error:  # Ctrl-C, or the host's own timeout or shutdown.
        loop.call_soon_threadsafe(lambda: loop.call_soon(tasks[0].cancel))
        if isinstance(error, KeyboardInterrupt | SystemExit):
            ended.wait()  # A started write may finish. A second Ctrl-C does not wait for it.
        raise
    return tasks[0].result()


def sync_twin(verb: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make a blocking version of an async function. For a method, it follows an override."""
    is_method = "." in verb.__qualname__

    @functools.wraps(verb)
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        actual = getattr(type(args[0]), verb.__name__) if is_method else verb
        result: T = run_sync(actual(*args, **kwargs))
        return result

    return twin


class PerLoop(Generic[T]):
    """One resource for each event loop, made on first use and closed when the loop ends."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], Awaitable[None]]) -> None:
        self._make, self._close = make, close
        self._held = per_process(dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[T, None]]])

    async def get(self) -> T:
        loop, held = asyncio.get_running_loop(), self._held()
        if loop not in held:
            # asyncio closes unfinished generators at shutdown, which spares users a close().
            holder = self._hold(loop, self._make())
            held[loop] = await anext(holder), holder
            await self._tidy_closed_loops()
        return held[loop][0]

    async def _tidy_closed_loops(self) -> None:
        """Release the resources of loops that were closed without `shutdown_asyncgens`."""
        for loop in list(self._held()):
            if loop.is_closed() and (left := self._held().pop(loop, None)):
                with contextlib.suppress(RuntimeError):  # The garbage collector closes the rest.
                    await left[1].aclose()

    async def _hold(self, loop: asyncio.AbstractEventLoop, resource: T) -> AsyncGenerator[T, None]:
        try:
            yield resource
        finally:
            self._held().pop(loop, None)
            await self._close(resource)
