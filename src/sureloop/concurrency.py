"""Threads and event loops that start on first use, survive a fork and never delay exit."""

import asyncio
import atexit
import contextlib
import functools
import inspect
import os
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, Generic, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

IDLE_THREAD_SECONDS = 10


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
        self.loop: asyncio.AbstractEventLoop | None = None

    def started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self.loop is None:
                self.loop = loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=(loop,), name=self._name, daemon=True).start()
            return self.loop


class _Process:
    def __init__(self) -> None:
        self.idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        self.background = LoopThread("sureloop")


_process = per_process(_Process)


def spawn(job: Callable[[], None]) -> None:
    """Run `job` on a daemon thread. The pool has no bound, so a stuck job holds up no other."""
    try:
        _process().idle.pop().put(job)
    except IndexError:
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        inbox.put(job)
        threading.Thread(target=_work, args=(inbox,), name="sureloop", daemon=True).start()


def _work(inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
    idle = _process().idle
    while True:
        try:
            job = inbox.get(timeout=IDLE_THREAD_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Taken just now, so a job is on its way.
                idle.remove(inbox)
                return
        else:
            job()
            del job
            idle.append(inbox)


def in_thread(function: Callable[..., T], *args: Any) -> "Future[T]":
    """Call a blocking function with the caller's context variables."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = copy_context()

    def job() -> None:
        try:
            future.set_result(context.run(function, *args))
        except StopIteration as error:  # An asyncio future refuses to carry one.
            future.set_exception(RuntimeError().with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    spawn(job)
    return future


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


async def invoke(
    function: Callable[..., Any], *args: Any, late: Callable[[Any], object] | None = None
) -> Any:
    """Call a user's function, sync or async, without blocking the event loop.

    A thread cannot be cancelled. If it returns after the caller gave up, `late` gets its value.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    thread = in_thread(function, *args)

    def hand_on(_: object) -> None:
        # An awaitable is work not yet done, rather than a result.
        if late and not thread.exception() and not inspect.isawaitable(thread.result()):
            late(thread.result())

    try:
        value = await asyncio.wrap_future(thread)
    except asyncio.CancelledError:
        thread.add_done_callback(hand_on)
        raise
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

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: ended.set())

    loop.call_soon_threadsafe(start)
    try:
        ended.wait()
    except KeyboardInterrupt:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.wait()  # A started write may finish. A second Ctrl-C does not wait for it.
        raise
    return tasks[0].result()


def sync_twin(verb: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make the blocking twin of an async function. A method's twin follows an override."""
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
        self._held: Callable[[], dict[object, tuple[T, object]]] = per_process(dict)

    async def get(self) -> T:
        loop, held = asyncio.get_running_loop(), self._held()
        if loop not in held:
            # asyncio closes unfinished generators at shutdown, which spares users a close().
            holder = self._hold(loop, self._make())
            held[loop] = await anext(holder), holder
        return held[loop][0]

    async def _hold(self, loop: object, resource: T) -> AsyncGenerator[T, None]:
        try:
            yield resource
        finally:
            self._held().pop(loop, None)
            await self._close(resource)
