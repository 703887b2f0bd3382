"""Those who listen to a run as its events are recorded."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sureloop.concurrency import invoke
from sureloop.errors import UsageError, describe, log
from sureloop.events import Event
from sureloop.journal.state import State

LISTENER_SECONDS = 10


class Observer:
    """An `on_event` that needs more than the event. It runs inline, so it must not block."""

    wants_text = False  # Whether to stream replies, and pass TextDelta and TextDiscarded too.

    def origin(self) -> dict[str, str]:
        """What to record in `Started.origin`. Called in the context of whoever starts the run."""
        return {}

    def observe(self, event: Event, state: State) -> Any:
        """Called after the commit, in the task that goes on to act. It may be async."""

    def release(self, state: State) -> None:
        """Called when this process stops driving the run, for whatever reason."""


Listener = Callable[[Event], Any] | Observer
OnEvent = Listener | Sequence[Listener] | None


@dataclass
class _Function(Observer):
    """A user's listener. Like any other plain function of theirs, it runs on a thread."""

    function: Callable[[Event], Any]

    def observe(self, event: Event, state: State) -> Any:
        return invoke(self.function, event)


def as_observers(on_event: OnEvent) -> tuple[Observer, ...]:
    listeners = (
        [] if on_event is None else on_event if isinstance(on_event, Sequence) else [on_event]
    )
    if not all(isinstance(each, Observer) or callable(each) for each in listeners):
        raise UsageError("on_event is a function of the event, or a list of such functions.")
    return tuple(each if isinstance(each, Observer) else _Function(each) for each in listeners)


def guarded(method: Callable[..., Any], *args: Any) -> Any:
    """A listener's fault is logged, and never fails the run."""
    try:
        return method(*args)
    except Exception as error:
        log.warning("on_event raised %s", describe(error))


async def publish(observers: Sequence[Observer], events: Sequence[Event], state: State) -> None:
    for event in events if observers else ():
        for observer in observers:
            if inspect.isawaitable(rest := guarded(observer.observe, event, state)):
                try:
                    async with asyncio.timeout(LISTENER_SECONDS):
                        await rest
                except (Exception, asyncio.CancelledError) as error:
                    # A listener that awaits a cancelled task has not cancelled this one.
                    if not isinstance(error, Exception) and _is_being_cancelled():
                        raise
                    log.warning("on_event raised %s", describe(error))


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
