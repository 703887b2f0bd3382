"""What Django, Streamlit and gevent need of the threads on which Sureloop runs users' code.

Each of them keeps state for the current thread. None is imported unless the program has done so.
"""

import asyncio
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from sureloop.errors import UsageError

T = TypeVar("T")


class HostThread(threading.Thread):
    """A daemon thread on which users' code finds its host program as it expects to."""

    def __init__(self, name: str, target: Callable[..., object], *args: Any) -> None:
        super().__init__(target=target, args=args, name=name, daemon=True)

    def start(self) -> None:
        if under_gevent():
            _keep_loops_to_their_greenlets()
        super().start()

    def run(self) -> None:
        try:
            super().run()
        finally:
            _close_connections()

    # Streamlit finds a user's session in this attribute, and gives all threads without it one
    # shared `session_state`. One event loop serves many users, so it must follow the task.

    @property
    def streamlit_script_run_ctx(self) -> object:
        return _streamlit_session.get()

    @streamlit_script_run_ctx.setter
    def streamlit_script_run_ctx(self, session: object) -> None:
        _streamlit_session.set(session)


_streamlit_session: ContextVar[object] = ContextVar("streamlit_session", default=None)


def callers_context() -> Context:
    """A copy of this thread's context variables, with its Streamlit session if it has one."""
    context = copy_context()
    if session := getattr(threading.current_thread(), "streamlit_script_run_ctx", None):
        context.run(_streamlit_session.set, session)
    return context


# Django opens a database connection for each thread, and looks after it only around a request.


def _open_connections() -> list[Any]:
    handler = getattr(sys.modules.get("django.db"), "connections", None)
    if handler is None or "settings" not in vars(handler):  # No database has been used yet.
        return []
    return [each for each in handler.all(initialized_only=True) if each.connection is not None]


def call_here(function: Callable[..., T], *args: Any) -> T:
    """Call a user's function on this thread, in a context that came from another."""
    if "django.db" in sys.modules:
        _drop_dead_connections()
        _adopt_request_state()
    return function(*args)


def _adopt_request_state() -> None:
    """Django shows the request's time zone and language only to the thread that set them."""
    sys.modules["asgiref.sync"]._restore_context(copy_context())


def _drop_dead_connections() -> None:
    """A write on a connection that the database has dropped would end in doubt."""
    for connection in _open_connections():
        if not (connection.in_atomic_block or connection.is_usable()):
            with contextlib.suppress(Exception):
                connection.close()


def _close_connections() -> None:
    for connection in _open_connections():
        with contextlib.suppress(Exception):
            connection.close()


class _QueryThread(ThreadPoolExecutor):
    used = False

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        self.used = True
        super().submit(_drop_dead_connections)
        return super().submit(job, *args, **kwargs)


@contextlib.contextmanager
def own_query_thread(*, caller_blocks: bool = False) -> Iterator[None]:
    """Give the queries of async code, such as `await Order.objects.aget()`, a thread of their own.

    Django would use one thread for the whole process, whose connection is never renewed, or else
    the request's thread, which cannot serve them while it waits for a `_sync` method.
    """
    if "django.db" not in sys.modules:
        yield
        return
    asgiref = sys.modules["asgiref.sync"]
    if caller_blocks:
        _adopt_request_state()
        asgiref.AsyncToSync.executors.current = None
    scope = asgiref.ThreadSensitiveContext()
    executors = asgiref.SyncToAsync.context_to_thread_executor
    executors[scope] = thread = _QueryThread(max_workers=1, thread_name_prefix="sureloop")
    token = asgiref.SyncToAsync.thread_sensitive_context.set(scope)
    try:
        yield
    finally:
        asgiref.SyncToAsync.thread_sensitive_context.reset(token)
        del executors[scope]
        if thread.used:
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                thread.submit(_close_connections)
            thread.shutdown(wait=False)


# gevent turns threads into greenlets, which all share one thread of the operating system.

_hubs_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def check_gevent(loop_predates_patch: bool) -> None:
    """Refuse a partial or late patch, under which an event loop would stall every greenlet."""
    if loop_predates_patch or not sys.modules["gevent.monkey"].is_module_patched("selectors"):
        raise UsageError(
            "gevent was patched only in part, or after an agent was first used. Make this the "
            "first line of the program: from gevent import monkey; monkey.patch_all()"
        )


def _keep_loops_to_their_greenlets() -> None:
    """asyncio records the running loop for the real thread, so every greenlet would see it.

    Django would then refuse each query as unsafe, and no second loop could start.
    """
    hub, greenlet = sys.modules["gevent"].get_hub(), sys.modules["greenlet"]
    if hub in _hubs_watched:
        return
    _hubs_watched.add(hub)
    paused: dict[object, tuple[Any, Any, Any]] = {}

    def on_switch(event: str, greenlets: tuple[object, object]) -> None:
        origin, target = greenlets
        if loop := asyncio._get_running_loop():
            paused[origin] = loop, _swap_task(loop, None), sys.get_asyncgen_hooks()
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(None, None)
        if target in paused:
            loop, task, hooks = paused.pop(target)
            asyncio._set_running_loop(loop)
            sys.set_asyncgen_hooks(*hooks)
            _swap_task(loop, task)
        if earlier_tracer:
            earlier_tracer(event, greenlets)

    earlier_tracer = greenlet.settrace(on_switch)


def _swap_task(loop: object, task: object) -> object:
    """From Python 3.14 the current task is also recorded for the thread, and not for the loop."""
    if sys.version_info >= (3, 14):
        return vars(asyncio.tasks)["_swap_current_task"](loop, task)
    return None
