"""The public verbs."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from pydantic import BaseModel, Field

from sureloop.children import cancel_tree
from sureloop.concurrency import sync_twin
from sureloop.conversations import forget_runs
from sureloop.decisions import decide
from sureloop.driving import check_same, create, drive
from sureloop.errors import RunBusy, SureloopError, UsageError, log
from sureloop.events import Cancelled, Decision, Event, Started, Status
from sureloop.journal import Journal
from sureloop.limits import MAX_TEXT_CHARS, Limits
from sureloop.observers import Feed
from sureloop.parts import OutputT, Parts, check_limits
from sureloop.recovery import due_runs, resume_all
from sureloop.run import Run
from sureloop.stores import Query
from sureloop.text import clean, dumps, require_id
from sureloop.tools import Context, Tool
from sureloop.tools.parsing import Invalid, parse, parse_answer


class Agent(Parts[OutputT]):
    """A model, its tools and their gates. Every verb is safe to call from any process."""

    async def run(
        self,
        text: str,
        *,
        user: str | None = None,
        run_id: str | None = None,
        conversation: str | None = None,
        metadata: Any = None,
        tools: Sequence[str] | None = None,
        limits: Limits | None = None,
        drive: bool = True,
    ) -> Run[OutputT]:
        """Start a run, and drive it until it ends or waits. The same `run_id` again resumes it.

        With `drive=False` the run is only recorded, for `resume` or a worker to take up.
        """
        for name, value in {"user": user, "run_id": run_id, "conversation": conversation}.items():
            if value is not None:
                require_id(name, value)
        if tools is not None:
            self.toolbox.check_names(tools)
        new = Started(
            agent=self.name,
            text=_text("The request", text, required=True),
            limits=self.limits.model_dump() | _changes(limits),
            user=user,
            conversation=conversation,
            metadata=_json("metadata", metadata),
            tools=None if tools is None else sorted(tools),
            origin=self.full_origin(),
        )
        journal = Journal(self.store, run_id or new_run_id(), self.observers)
        if run_id and await journal.refresh():
            check_same(journal.state.started, new)
            if drive:
                await self._drive(journal, _changes(limits))
        elif drive:
            await self._drive(journal, {}, new)
        else:
            await create(self, journal, new)
        return await self._typed(journal)

    async def stream(self, text: str, **options: Any) -> AsyncGenerator[Event | Run[OutputT], None]:
        """`run`, as events and text deltas and at last the Run. Closing it stops the driving."""
        if options.get("run_id") is None:
            options["run_id"] = new_run_id()
        feed = Feed(options["run_id"])
        running = asyncio.create_task(
            self.using(on_event=[*self.observers, feed]).run(text, **options)
        )
        running.add_done_callback(lambda _: feed.queue.put_nowait(None))
        try:
            while event := await feed.queue.get():
                yield event
            yield running.result()
        finally:
            if running.cancel():
                await asyncio.wait([running])

    async def resume(self, run_id: str, *, limits: Limits | None = None) -> Run[OutputT]:
        """Drive on after a crash, a model failure or a limit."""
        journal = await self._own(run_id)
        await self._drive(journal, _changes(limits))
        return await self._typed(journal)

    async def recover(self) -> list[Run[OutputT]]:
        """Resume each run that needs a driver and has none, and return them."""

        def log_failure(run_id: str, error: SureloopError) -> None:
            log.warning("run=%s was not recovered: %s", run_id, error)

        return await resume_all(self, await self.due(), log_failure)

    async def due(self) -> list[str]:
        """The ids of the runs that are running or have an expired approval, oldest first."""
        return await due_runs(self)

    async def approve(
        self, run_id: str, call_id: str, *, by: str, drive: bool = True
    ) -> Run[OutputT]:
        """Let a waiting call run, once, with the values shown in `pending`."""
        return await self._decide(run_id, call_id, "approved", by, None, drive)

    async def reject(
        self, run_id: str, call_id: str, *, by: str, reason: str = "", drive: bool = True
    ) -> Run[OutputT]:
        """Refuse a waiting call. The model is told the reason."""
        return await self._decide(run_id, call_id, "rejected", by, _text("reason", reason), drive)

    async def settle(
        self,
        run_id: str,
        call_id: str,
        *,
        happened: bool,
        by: str,
        result: Any = None,
        drive: bool = True,
    ) -> Run[OutputT]:
        """Say whether a write in doubt took effect. This never executes it."""
        if not isinstance(happened, bool):
            raise UsageError("happened must be True or False.")
        decision: Decision = "happened" if happened else "did_not_happen"
        return await self._decide(run_id, call_id, decision, by, _json("result", result), drive)

    async def answer(
        self, run_id: str, call_id: str, text: str, *, by: str, drive: bool = True
    ) -> Run[OutputT]:
        """Answer a hand-off."""
        text = _text("The answer", text, required=True)
        return await self._decide(run_id, call_id, "answered", by, text, drive)

    async def cancel(self, run_id: str, *, by: str) -> Run[OutputT]:
        """End a run and its children. A started write finishes, and is in doubt until it has."""
        require_id("by", by)
        journal = await self._own(run_id)
        await cancel_tree(journal, by)
        return await self._typed(journal)

    async def delete(self, run_id: str) -> None:
        """Erase an ended run and its children."""
        journal = await self._own(run_id)
        state = journal.state
        if state.started.parent or journal.run_id != run_id:
            raise UsageError(f"Run {run_id} is a child. Delete its parent instead.")
        if not state.ended:
            raise UsageError(f"Run {run_id} is {state.status}. Cancel it first.")
        tree = await journal.tree()
        if any(member.state.pending for member in tree):
            raise UsageError(f"Run {run_id} has a write in doubt. Settle that first.")
        for member in reversed(tree):
            await self.store.delete(member.run_id)
        forget_runs()

    async def get(self, run_id: str) -> Run[OutputT]:
        """The run as it stands."""
        return await self._typed(await self._load(run_id))

    async def runs(
        self,
        *,
        status: Status | None = None,
        user: str | None = None,
        conversation: str | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Run[OutputT]]:
        """This agent's runs, newest first. `since` and `until` are Unix times."""
        if status not in (None, *get_args(Status)):
            raise UsageError(f"status is one of: {', '.join(get_args(Status))}.")
        query = Query(
            agent=self.name,
            status=status,
            user=user,
            conversation=conversation,
            since=since,
            until=until,
            limit=limit,
            offset=offset,
        )
        journals = [Journal(self.store, run.id) for run in await self.store.find(query)]
        return [await self._typed(journal) for journal in journals if await journal.refresh()]

    async def watch(self, run_id: str, since: int = 0) -> AsyncGenerator[Event, None]:
        """The events after `since` of a run driven anywhere, for as long as it runs or waits."""
        async for event in (await self._load(run_id)).follow(since):
            yield event

    def as_tool(
        self,
        description: str,
        *,
        name: str | None = None,
        permit: Callable[[Context, Any], Any] | None = None,
        approval: bool | Callable[[Context, Any], Any] = False,
    ) -> Tool[..., Any]:
        """This agent as another's tool. Each call is a run of its own, with its own approvals."""

        class Task(BaseModel):
            request: str = Field(
                min_length=1, description="The whole task, with all that it needs."
            )

        return Tool(
            name or self.name,
            description,
            Task,
            lambda args: self.run(args.request),  # For calling it directly. A parent delegates.
            effect="idempotent",
            permit=permit,
            approval=approval,
            child=self,
        )

    run_sync = sync_twin(run)
    resume_sync = sync_twin(resume)
    recover_sync = sync_twin(recover)
    approve_sync = sync_twin(approve)
    reject_sync = sync_twin(reject)
    settle_sync = sync_twin(settle)
    answer_sync = sync_twin(answer)
    cancel_sync = sync_twin(cancel)
    delete_sync = sync_twin(delete)
    get_sync = sync_twin(get)
    runs_sync = sync_twin(runs)

    def __repr__(self) -> str:
        return f"<Agent {self.name} with tools: {self.toolbox.names()}>"

    async def _load(self, run_id: str) -> Journal:
        return await Journal(self.store, run_id, self.observers).load()

    async def _own(self, run_id: str) -> Journal:
        """The run, or if it is another agent's child, the run of this agent above it."""
        journal = await self._load(run_id)
        owner = journal.state.started.agent
        while journal.state.started.agent != self.name:
            if journal.state.started.parent is None:
                raise UsageError(
                    f"Run {run_id} belongs to {owner}, not {self.name}. Use that agent."
                )
            journal = await self._load(journal.state.started.parent)
        return journal

    async def _drive(
        self, journal: Journal, limits: dict[str, Any], new: Started | None = None
    ) -> None:
        if isinstance(ended := journal.state.ended, Cancelled):
            await cancel_tree(journal, ended.by)  # In case the canceller died half way down.
        elif not ended:
            await drive(self, journal, limits, new)

    async def _decide(
        self, run_id: str, call_id: str, decision: Decision, by: str, value: Any, drive: bool
    ) -> Run[OutputT]:
        require_id("by", by)
        journal = await self._own(run_id)
        fresh = await decide(self, journal, call_id, decision, by, value)
        status = journal.state.status
        if drive and (status == "running" or (fresh and status in ("stopped", "failed"))):
            with suppress(RunBusy):  # That driver looks for decisions once it has let go.
                await self._drive(journal, {})
        return await self._typed(journal)

    async def _typed(self, journal: Journal) -> Run[OutputT]:
        run = await journal.snapshot()
        if self.answer_schema and run.status == "done" and run.agent == self.name:
            with suppress(Invalid):  # The type has changed since, so the answer stays plain JSON.
                given = parse_answer(journal.state.turns[-1].reply.text)
                run = replace(
                    run, output=self.answer_schema.restore(given, run.output, exact=False)
                )
        return run


def new_run_id() -> str:
    return os.urandom(8).hex()


def _changes(limits: Limits | None) -> dict[str, Any]:
    if limits is None:
        return {}
    check_limits(limits)
    return limits.changes()


def _text(name: str, text: object, *, required: bool = False) -> str:
    if not isinstance(text, str) or (required and not text.strip()):
        raise UsageError(f"{name} is empty or is not text. Give a string with words in it.")
    if len(text) > MAX_TEXT_CHARS:
        raise UsageError(f"{name} is longer than {MAX_TEXT_CHARS:,} characters. Shorten it.")
    return clean(text)


def _json(name: str, value: object) -> Any:
    if value is None:
        return None
    try:
        text = dumps(value).decode()
        parse(text)
    except Invalid as error:
        raise UsageError(f"{name}: {error}") from None
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{name} must be plain JSON. Live objects go in deps.") from None
    return json.loads(text)
