"""A run's events as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from fastapi import Query as Parameter
from fastapi.responses import StreamingResponse

from sureloop.console.access import Person, SignedIn
from sureloop.console.bodies import PROBLEMS
from sureloop.console.service import Served
from sureloop.errors import StoreError
from sureloop.events import Event
from sureloop.lowlevel import Journal
from sureloop.text import dumps

PING_SECONDS = 15
# What the application told the model or itself, which is not for the users whom it serves.
INTERNAL = {
    *("instructions", "tools", "metadata", "origin"),
    *("key", "fingerprints", "once", "charges", "guards"),
    *("detail", "cause", "error"),
}

router = APIRouter(prefix="/api", responses=PROBLEMS)


@router.get(
    "/runs/{run_id:path}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "The run is neither running nor waiting, and has no later event."},
    },
)
async def follow_events(
    run_id: str,
    service: Served,
    person: SignedIn,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
    follow: Annotated[bool, Parameter(description="If false, only the events so far.")] = True,
) -> Response:
    """Server-sent events, for as long as the run runs or waits. Each id is the event's `seq`."""
    journal = await service.journal(person, run_id)
    state = journal.state
    if state.status not in ("running", "waiting") and last_event_id >= len(state.events):
        return Response(status_code=204)  # This tells an EventSource not to come back.
    if not follow:
        return Response(
            _frames(person, state.events[last_event_id:]), media_type="text/event-stream"
        )
    return StreamingResponse(
        _stream(person, journal, last_event_id, service.background.stopping),
        media_type="text/event-stream",
        headers={"x-accel-buffering": "no"},
    )


def _frames(person: Person, events: list[Event]) -> bytes:
    return b"".join(_frame(person, event) for event in events)


def _frame(person: Person, event: Event) -> bytes:
    data = event.to_dict()
    if not person.sees_all:
        data = {name: value for name, value in data.items() if name not in INTERNAL}
        data.get("reply", {}).pop("native", None)
    return b"id: %d\ndata: %s\n\n" % (event.seq, dumps(data))


async def _stream(
    person: Person, journal: Journal, since: int, stopping: asyncio.Event
) -> AsyncIterator[bytes]:
    batches = journal.follow(since)
    coming = asyncio.ensure_future(anext(batches))
    stop = asyncio.ensure_future(stopping.wait())
    try:
        while not stop.done():
            both: set[asyncio.Future[Any]] = {coming, stop}
            await asyncio.wait(both, timeout=PING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if coming.done():
                yield _frames(person, coming.result())
                coming = asyncio.ensure_future(anext(batches))
            else:
                yield b": ping\n\n"
    except StopAsyncIteration:
        yield b"event: end\ndata: %s\n\n" % dumps({"status": journal.state.status})
    except StoreError:
        return  # With no "end", the client comes back, and is then told why.
    finally:
        coming.cancel()
        stop.cancel()
