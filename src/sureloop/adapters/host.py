"""Taking a call that another program's loop proposes through `Agent.call`.

That program, the host, proposes one call several times: when it resumes after a pause, when it
runs a step again, and when a request is sent again after a crash. Its model may also want the
same thing done twice. A provider's call id cannot tell these apart, since ids repeat and change.

So the identical calls of a conversation are numbered runs, and each run records when its outcome
was handed to the host. A proposal is an earlier run if the host's model cannot have seen that
run's outcome. Otherwise it is a new run, and the gate judges whether that is a duplicate.
"""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from typing import Any

from sureloop import Agent, File, Run, RunBusy, Tool, UsageError, clock
from sureloop.events import Notified
from sureloop.lowlevel import (
    Invalid,
    Journal,
    Query,
    deleted_key,
    exchange_of,
    parse_arguments,
    run_sync,
)
from sureloop.models import Results
from sureloop.text import digest, require_id

RESEND_SECONDS = 3600  # After this, the same request with the same history is a new request.
RUNS_COMPARED = 10  # How many of the latest identical calls a proposal is compared with.
DELIVERED = "outcome"  # The first item of the `Notified` event that records a delivery.

Name = str | Callable[[Any], str | None] | None  # A value, or a function of the host's context.

_WAITS = {
    "approval": "Not run yet: a person must approve this call.",
    "unknown_outcome": "A person must find out whether this call took effect.",
    "handoff": "Not run: a person must answer first.",
    "external": "Accepted, and its result has not come yet.",
    "timer": "The time has not passed yet.",
}


@dataclass(frozen=True)
class Position:
    """Where in its history the host's model proposed a call. Empty fields are not known."""

    request: str = ""  # Stays the same when the request is sent again. See `request_key`.
    reply: str = ""  # Identifies the model's reply, even among replies with the same content.
    step: int = 0  # Grows within a request, for a host that does not show that request's calls.
    repeat: int = 0  # How many identical calls come before this one in the same reply.


def request_key(question: object, last_answer: object, outcomes_seen: int) -> str:
    """Stands for the user's message, the answer before it, and the identical calls answered."""
    return digest(str(question), str(last_answer), outcomes_seen)


@dataclass(frozen=True)
class Response:
    """What the host is given for a call."""

    text: str  # For its model.
    ok: bool = False
    run: Run[Any] | None = None
    files: tuple[File, ...] = ()
    note: str = ""  # Says so if the outcome is that of an earlier proposal.

    @property
    def full_text(self) -> str:
        return f"{self.text}\n{self.note}" if self.note else self.text

    @property
    def pause(self) -> dict[str, Any] | None:
        """What the call waits for, as plain JSON for the host's own pause."""
        if not (self.run and self.run.pending):
            return None
        fields = "id", "kind", "tool", "args", "summary", "text", "duplicate_of"
        return {"run_id": self.run.id} | {n: getattr(self.run.pending[0], n) for n in fields}


@dataclass(frozen=True)
class Host:
    """An agent, and how to tell whom and which conversation a host's call is for."""

    agent: Agent[Any]
    user: Name = None
    conversation: Name = None

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent):
            raise UsageError('Give a Sureloop agent, as in Agent("payments", tools=[pay]).')
        for name, value in {"user": self.user, "conversation": self.conversation}.items():
            if not (value is None or callable(value)):
                require_id(f"{name}, if it is not a function,", value)

    def tools(self) -> list[Tool[..., Any]]:
        """The agent's tools, with those that its MCP servers offer now."""
        toolbox = self.agent.toolbox
        if toolbox.toolsets:
            toolbox = run_sync(toolbox.narrowed(None, None))
        return list(toolbox.tools.values())

    async def propose(
        self,
        tool: str,
        args: dict[str, Any],
        position: Position,
        context: Any = None,
        *,
        user: str | None = None,
        thread: str | None = None,
        wait: float = 0,
        deliver: bool = True,
    ) -> Response:
        """Take a call as far as it can go, waiting up to `wait` seconds for an approval.

        `user` and `thread` are the host's own, and apply unless this object was given others.
        With `deliver=False` the host's model is not going to see this response.
        """
        user = _resolve(self.user, context) or user
        conversation = _resolve(self.conversation, context) or thread
        if not conversation:
            raise UsageError(
                f"{tool} was called outside any conversation, so a repeat could not be recognised. "
                "Give the host a thread id, or pass conversation= to as_tools."
            )
        try:
            args = parse_arguments(json.dumps(args, default=str))
        except Invalid as error:
            return Response(f"invalid: {error}")
        agent, arguments = self.agent, json.dumps(args, sort_keys=True)
        series = digest(agent.name, agent.sandbox, user, conversation, tool, arguments)[:16]
        run_id, note = await self._find(f"{series}-{position.repeat}-", position)
        metadata = {"request": position.request, "reply": position.reply}
        about = {"run_id": run_id, "user": user, "conversation": conversation, "metadata": metadata}
        run = await self._call(tool, args, about, wait)
        if run.pending:
            item = run.pending[0]
            text = " ".join(filter(None, (_WAITS[item.kind], item.text)))
            return Response(f"{text} The same call again gets its outcome.", run=run)
        if run.status not in ("done", "cancelled"):
            why = run.detail or f"It has {run.status} ({run.reason})."
            return Response(f"Not finished. {why} The same call again goes on with it.", run=run)
        journal = await Journal(agent.store, run_id).load()
        exchange = await exchange_of(agent.store, journal.state.turns[0], None, labels=False)
        (result,) = next(m.results for m in exchange.messages if isinstance(m, Results))
        if deliver:
            delivery = Notified(items=(DELIVERED, *map(str, astuple(position))))
            await journal.append(delivery)
        return Response(result.text, result.outcome == "ok", run, result.files, note)

    async def _find(self, prefix: str, position: Position) -> tuple[str, str]:
        """The id of the run for a proposal, and a note for the model if that run ended earlier."""
        store = self.agent.store
        limit = RUNS_COMPARED if position.request else 1
        listed = await store.find(Query(prefix=prefix, limit=limit, any_sandbox=True))
        runs = [await self.agent.get(each.id) for each in reversed(listed)]
        for run in runs if position.reply else ():
            if position.reply in (run.metadata["reply"], *(p.reply for _, p in _deliveries(run))):
                return run.id, ""
        for run in runs:
            if _is_resent(run, position):
                return run.id, _note(run)
        if runs and not _deliveries(latest := runs[-1]):
            same_request = position.request and position.request == latest.metadata["request"]
            return latest.id, "" if same_request else _note(latest)
        number = int(runs[-1].id.removeprefix(prefix)) + 1 if runs else 1
        # A host that shows its history could be resuming a deleted run, which the journal refuses.
        while not position.request and await self._is_deleted(f"{prefix}{number}"):
            number += 1
        return f"{prefix}{number}", ""

    async def _is_deleted(self, run_id: str) -> bool:
        return (await self.agent.store.reserved(deleted_key(run_id), clock.now())).total > 0

    async def _call(
        self, tool: str, args: dict[str, Any], about: dict[str, Any], wait: float
    ) -> Run[Any]:
        """`Agent.call`, once the conversation is free, and again once its approval is decided."""
        agent, began, tries = self.agent, time.monotonic(), 0
        while True:
            try:
                run = await agent.call(tool, args, **about)
            except RunBusy:
                if time.monotonic() - began > agent.limits.seconds + wait:
                    raise
            else:
                # It is running if it was decided while this process was letting go of it.
                undecided = run.reason == "approval" and time.monotonic() - began < wait
                if not (undecided or run.status == "running"):
                    return run
            await asyncio.sleep(clock.backoff(tries, 0.002, 0.25))
            tries += 1


def _resolve(name: Name, context: Any) -> str | None:
    return name(context) if callable(name) else name


def _deliveries(run: Run[Any]) -> list[tuple[float, Position]]:
    """When and where the run's outcome was handed to the host."""
    return [
        (event.at, Position(event.items[1], event.items[2], int(event.items[3])))
        for event in run.events
        if isinstance(event, Notified) and event.items[:1] == (DELIVERED,)
    ]


def _is_resent(run: Run[Any], position: Position) -> bool:
    """Whether the host got this run's outcome, and has since gone back to before that."""
    deliveries, call = _deliveries(run), run.calls[0]
    # A read or a failed write is worth trying again.
    if not (position.request and deliveries and (call.took_effect or call.outcome == "rejected")):
        return False
    (first_at, _), (_, last) = deliveries[0], deliveries[-1]
    recent = clock.now() - first_at < RESEND_SECONDS
    return recent and position.request == last.request and position.step <= last.step


def _note(run: Run[Any]) -> str:
    if run.status != "done":
        return ""
    when = f"{datetime.fromtimestamp(run.calls[0].at, UTC):%Y-%m-%d %H:%M} UTC"
    return f"(This is the outcome of the same call from {when}. It was not run a second time.)"
