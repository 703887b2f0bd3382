"""The public verbs."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, Unpack, overload

from pydantic import BaseModel, Field
from typing_extensions import TypeForm

from sureloop import arguments
from sureloop import events as ev
from sureloop.arguments import Time
from sureloop.calls import Call
from sureloop.concurrency import sync_twin
from sureloop.errors import DecisionError, SureloopError, UsageError, log
from sureloop.events import Event, Outcome, Status
from sureloop.files import FileSpec, read_files
from sureloop.gate.decisions import Choice
from sureloop.journal import family, storage
from sureloop.journal.journal import Journal
from sureloop.journal.report import keywords
from sureloop.journal.run import Run
from sureloop.limits import Limits
from sureloop.messages import new_call_id
from sureloop.runtime import cache, deciding, driving, recovery
from sureloop.runtime.driving import New, Order
from sureloop.runtime.imports import read_history
from sureloop.runtime.notifications import notify
from sureloop.runtime.parts import OtherParts, OutputT, Parts, check_limits
from sureloop.runtime.runs import go_on, hand_back, list_runs, load, load_own, view
from sureloop.runtime.streams import Feed
from sureloop.stores import CallQuery, Query
from sureloop.text import as_text, digest, require_id, shorten
from sureloop.tools import Approval, Context, Tool

Ids = str | Sequence[str]
T = TypeVar("T")


class Agent(Parts[OutputT]):
    """Tools, the rules that guard them, and perhaps a model. Any process may call any verb."""

    @overload
    def using(self, /, *, output: TypeForm[T], **changes: Unpack[OtherParts]) -> "Agent[T]": ...
    @overload
    def using(self, /, **changes: Unpack[OtherParts]) -> Self: ...
    def using(self, /, **changes: Any) -> "Agent[Any]":
        """A cheap copy with other parts, for one request or one test."""
        return self._with(**changes)

    # Starting and driving runs.

    async def run(
        self,
        text: str,
        *,
        user: str | None = None,
        run_id: str | None = None,
        conversation: str | None = None,
        metadata: Any = None,
        files: Sequence[FileSpec] = (),
        untrusted: bool = False,
        tools: Sequence[str] | None = None,
        limits: Limits | None = None,
        drive: bool = True,
    ) -> Run[OutputT]:
        """Start a run, and drive it until it ends or waits. The same `run_id` again resumes it.

        With `drive=False` the run is only recorded, for `resume` or a worker to take up.
        """
        self.check_has_model()
        arguments.flags(untrusted=untrusted)
        if tools is not None:
            self.toolbox.check_names(tools)
        text = arguments.text("The request", text, required=True)
        attached, changes = read_files(files), _changes(limits)
        started = replace(
            self._started(text, user, conversation, metadata, changes),
            tools=None if tools is None else sorted(tools),
            files=tuple(file.attachment for file in attached) or None,
            untrusted=untrusted or None,
        )
        return await self._start(run_id, New(started, files=attached), changes, drive)

    async def call(
        self,
        tool: str,
        args: Mapping[str, Any] | BaseModel | None = None,
        *,
        run_id: str | None = None,
        user: str | None = None,
        conversation: str | None = None,
        metadata: Any = None,
        drive: bool = True,
    ) -> Run[Any]:
        """Take one call through every gate, with no model. The same `run_id` is the same call."""
        require_id("tool", tool)
        given = arguments.call_args(dict(args) if isinstance(args, Mapping) else args)
        if not isinstance(given := {} if given is None else given, dict):
            raise UsageError('args is a dict, as in {"cents": 900}.')
        declared = self.toolbox.tools.get(tool)
        shown = declared.schema.without_secrets(given) if declared else given
        text = shorten(f"{tool}({keywords(shown)})", 10_000)
        started = replace(self._started(text, user, conversation, metadata, {}), direct=True)
        events: list[Event] = [ev.Proposed(call=new_call_id(), tool=tool, arguments=as_text(given))]
        # The tool is recorded, so that a process which lacks it leaves the call alone.
        if record := self.toolbox.records.get(tool):
            events.append(ev.Configured(tools=[record]))
        return await self._start(run_id, New(started, events), {}, drive)

    async def stream(
        self,
        text: str | None = None,
        *,
        user: str | None = None,
        run_id: str | None = None,
        conversation: str | None = None,
        metadata: Any = None,
        files: Sequence[FileSpec] = (),
        untrusted: bool = False,
        tools: Sequence[str] | None = None,
        limits: Limits | None = None,
        drive: bool = True,
    ) -> AsyncGenerator[Event | Run[OutputT], None]:
        """`run`, as events and pieces of text, and at last the Run. Closing it stops the run.

        With a `run_id` and no text it is `resume`, and gives only what is new.
        """
        options: dict[str, Any] = {"user": user, "conversation": conversation, "metadata": metadata}
        options |= {"files": files, "untrusted": untrusted, "tools": tools}
        seen = 0
        if text is None and run_id is not None:
            if drive is not True:
                raise UsageError("stream(run_id=...) drives the run. To only follow it, use watch.")
            if given := [name for name, value in options.items() if value]:
                raise UsageError(f"{given[0]} is for a new run. Give its text, or leave that out.")
            journal = await load_own(self, run_id)
            run_id, seen = journal.run_id, len(journal.state.events)
            cache.keep(journal)
        feed = Feed(run_id := new_run_id() if run_id is None else run_id, seen)
        agent = self.using(on_event=[*self.observers, feed])
        if seen:
            verb = agent.resume(run_id, limits=limits)
        else:
            verb = agent.run(text or "", run_id=run_id, limits=limits, drive=drive, **options)
        with driving.cancel_means_stop():
            running = asyncio.create_task(verb)
        running.add_done_callback(lambda _: feed.queue.put_nowait(None))
        try:
            while event := await feed.queue.get():
                yield event
            yield running.result()
        finally:
            if running.cancel():
                await asyncio.wait([running])

    async def resume(self, run_id: str, *, limits: Limits | None = None) -> Run[OutputT]:
        """Drive on after a crash, a model's failure, a limit or an interruption."""
        order = Order(limits=_changes(limits), explicit=True)
        journal = await load_own(self, run_id)
        await driving.drive(self, journal, order)
        return await hand_back(self, journal)

    async def recover(self) -> list[Run[OutputT]]:
        """Take up each run that needs a driver or a notification, and return those runs."""

        def log_failure(run_id: str, error: SureloopError) -> None:
            log.warning("run=%s was not recovered: %s", run_id, error)

        return await recovery.recover_runs(self, await self.due(), log_failure)

    async def due(self) -> list[str]:
        """The ids of the runs that `recover` would take up, oldest first."""
        return await recovery.due_runs(self)

    async def import_history(
        self,
        conversation: str,
        messages: Sequence[Any],
        *,
        user: str | None = None,
        untrusted: bool = False,
    ) -> Run[Any]:
        """Begin a conversation from Chat Completions messages. Their calls are never run."""
        require_id("conversation", conversation)
        arguments.flags(untrusted=untrusted)
        turns, files = read_history(messages)
        started = self._started(
            f"Imported history {digest(turns)[:12]}", user, conversation, None, {}
        )
        run_id = digest("import", conversation)[:16]  # So that a repeat is the same run.
        latest = await self.store.find(Query(conversation=conversation, limit=1, any_sandbox=True))
        journal = Journal(self.store, run_id)
        if latest and not (await journal.refresh() and journal.state.started.text == started.text):
            raise UsageError(f"Conversation {conversation!r} has begun already. Choose a new id.")
        imported = ev.Imported(messages=turns, files=tuple(f.attachment for f in files) or None)
        new = New(replace(started, untrusted=untrusted or None), [imported, ev.Answered()], files)
        return await self._start(run_id, new, {}, drive=False)

    # Deciding.

    async def approve(
        self,
        run_id: str,
        call_id: Ids,
        *,
        by: str,
        args: Mapping[str, Any] | None = None,
        always: bool = False,
        drive: bool = True,
    ) -> Run[OutputT]:
        """Let waiting calls run, once, with the values in `pending` or as edited by `args`."""
        arguments.flags(always=always)
        if not isinstance(args, Mapping | None) or (args and len(_ids(call_id)) > 1):
            raise UsageError('args edits the fields of one call, as in args={"cents": 800}.')
        edit = arguments.call_args(dict(args)) if args else None
        return await self._decide(
            run_id, _ids(call_id), Choice("approved", by, None, edit, always), drive
        )

    async def reject(
        self, run_id: str, call_id: Ids, *, by: str, reason: str = "", drive: bool = True
    ) -> Run[OutputT]:
        """Refuse waiting calls. The model is told the reason."""
        choice = Choice("rejected", by, arguments.text("reason", reason))
        return await self._decide(run_id, _ids(call_id), choice, drive)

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
        arguments.flags(happened=happened)
        result = arguments.plain_json("result", result)
        choice = Choice("happened" if happened else "did_not_happen", by, result)
        return await self._decide(run_id, _ids([call_id]), choice, drive)

    async def answer(
        self, run_id: str, call_id: str, text: str, *, by: str, drive: bool = True
    ) -> Run[OutputT]:
        """Answer a hand-off, or end a `wait` early."""
        choice = Choice("answered", by, arguments.text("The answer", text, required=True))
        return await self._decide(run_id, _ids([call_id]), choice, drive)

    async def complete(
        self, ref: str, result: Any = None, *, error: str | None = None, drive: bool = True
    ) -> Run[OutputT]:
        """Give a deferred call its result, or an `error` that says that it changed nothing."""
        arguments.flags(drive=drive)
        ref = arguments.text("ref", ref, required=True)
        if error is not None:
            error = arguments.text("error", error, required=True)
            if result is not None:
                raise UsageError("Give a result or an error, not both.")
        journals = await deciding.complete(self, ref, result, error)
        runs = [await go_on(self, journal, drive) for journal in journals]
        return runs[0]

    async def steer(self, run_id: str, text: str, *, by: str, drive: bool = True) -> Run[OutputT]:
        """Add the user's words to a run, and withdraw its calls that have not started."""
        require_id("by", by)
        arguments.flags(drive=drive)
        steered = ev.Steered(text=arguments.text("The message", text, required=True), by=by)
        journal = await load_own(self, run_id)
        if journal.parent or journal.state.started.direct:
            kind = "a child. Steer its parent" if journal.parent else "one call. Reject or edit it"
            raise UsageError(f"Run {run_id} is {kind} instead.")
        if not await journal.append(steered):
            status = journal.state.status
            raise DecisionError(f"Run {run_id} is {status}. Send the message as a new run.")
        await family.steer_children(journal)
        return await go_on(self, journal, drive, also_if_halted=True)

    async def cancel(self, run_id: str, *, by: str) -> Run[OutputT]:
        """End a run and its children. A started write finishes, and is in doubt until it has."""
        require_id("by", by)
        journal = await load_own(self, run_id)
        await family.cancel_tree(journal, by)
        await family.tell_parents(journal)
        return await hand_back(self, journal)

    # Reading and erasing.

    async def get(self, run_id: str) -> Run[OutputT]:
        """The run as it stands."""
        journal = await load(self, run_id)
        run = await view(self, journal)
        if len(run.events) > cache.SLOW_TO_READ:
            cache.keep(journal)
        return run

    async def runs(
        self,
        *,
        status: Status | None = None,
        user: str | None = None,
        conversation: str | None = None,
        since: Time | None = None,
        until: Time | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Run[OutputT]]:
        """This agent's runs, newest first. For a great many, use `iter_runs`."""
        arguments.page(limit, offset)
        query = self._query(status, user, conversation, since, until)
        return await list_runs(self, replace(query, limit=limit, offset=offset))

    async def iter_runs(
        self,
        *,
        status: Status | None = None,
        user: str | None = None,
        conversation: str | None = None,
        since: Time | None = None,
        until: Time | None = None,
    ) -> AsyncGenerator[Run[OutputT], None]:
        """`runs`, one at a time, so that memory stays flat however many there are."""
        query = self._query(status, user, conversation, since, until)
        async for journal in storage.journals(self.store, query):
            yield await view(self, journal)

    async def calls(
        self,
        *,
        tool: str | None = None,
        outcome: Outcome | None = None,
        by: str | None = None,
        user: str | None = None,
        text: str | None = None,
        since: Time | None = None,
        until: Time | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Call]:
        """This agent's calls, and those in children of its top-level runs, newest first."""
        arguments.strings(tool=tool, by=by, user=user, text=text)
        arguments.one_of("outcome", outcome, Outcome)
        arguments.page(limit, offset)
        query = CallQuery(
            agent=self.name,
            sandbox=self.sandbox,
            tool=tool,
            outcome=outcome,
            by=by,
            user=user,
            text=text,
            since=arguments.unix_time("since", since),
            until=arguments.unix_time("until", until),
            limit=limit,
            offset=offset,
        )
        return await storage.find_calls(self.store, query)

    async def watch(self, run_id: str, since: int = 0) -> AsyncGenerator[Event, None]:
        """The events after `since` of a run driven anywhere, for as long as it runs or waits."""
        arguments.count("since", since)
        async for batch in (await load(self, run_id)).follow(since):
            for event in batch:
                yield event

    async def delete(self, run_id: str) -> None:
        """Erase an ended run and its children. Its id cannot be used again."""
        journal = await load_own(self, run_id)
        state = journal.state
        if journal.parent or journal.run_id != run_id:
            raise UsageError(f"Run {run_id} is a child. Delete its parent instead.")
        if not state.ended:
            raise UsageError(f"Run {run_id} is {state.status}. Cancel it first.")
        if (ids := await storage.deletable(journal)) is None:
            raise UsageError(f"Run {run_id} has a write in doubt. Settle that first.")
        await storage.delete_runs(self.store, ids)

    async def prune(self, *, before: Time | None = None, user: str | None = None) -> int:
        """Erase the matching runs that have ended and have nothing in doubt, and count them."""
        return await prune_runs(self, before, user)

    def as_tool(
        self,
        description: str,
        *,
        name: str | None = None,
        permit: Callable[[Context[Any], Any], Any] | None = None,
        approval: bool | Callable[[Context[Any], Any], Any] | Approval = False,
        independent: bool = False,
    ) -> Tool[..., Any]:
        """This agent as another's tool. Each call is a run of its own, with its own approvals."""
        self.check_has_model()

        class Task(BaseModel):
            request: str = Field(
                min_length=1, description="The whole task, with all that it needs."
            )

        return Tool(
            self.name if name is None else name,
            description,
            Task,
            lambda args: self.run(args.request),  # For calling it directly. A parent delegates.
            effect="idempotent",
            permit=permit,
            approval=approval,
            independent=independent,
            child=self,
        )

    run_sync = sync_twin(run)
    call_sync = sync_twin(call)
    resume_sync = sync_twin(resume)
    recover_sync = sync_twin(recover)
    due_sync = sync_twin(due)
    import_history_sync = sync_twin(import_history)
    approve_sync = sync_twin(approve)
    reject_sync = sync_twin(reject)
    settle_sync = sync_twin(settle)
    answer_sync = sync_twin(answer)
    complete_sync = sync_twin(complete)
    steer_sync = sync_twin(steer)
    cancel_sync = sync_twin(cancel)
    get_sync = sync_twin(get)
    runs_sync = sync_twin(runs)
    calls_sync = sync_twin(calls)
    delete_sync = sync_twin(delete)
    prune_sync = sync_twin(prune)

    def __repr__(self) -> str:
        return f"<Agent {self.name} with tools: {self.toolbox.names()}>"

    def _started(
        self,
        text: str,
        user: str | None,
        conversation: str | None,
        metadata: Any,
        limits: dict[str, Any],
    ) -> ev.Started:
        arguments.optional_ids(user=user, conversation=conversation)
        return ev.Started(
            agent=self.name,
            text=text,
            limits=self.limits.model_dump() | limits,
            user=user,
            conversation=conversation,
            metadata=arguments.plain_json("metadata", metadata),
            origin=self.full_origin(),
            sandbox=self.sandbox,
        )

    async def _start(
        self, run_id: str | None, new: New, limits: dict[str, Any], drive: bool
    ) -> Run[Any]:
        arguments.optional_ids(run_id=run_id)
        arguments.flags(drive=drive)
        journal = Journal(self.store, run_id or new_run_id(), self.observers)
        order = Order(new)
        if run_id and await journal.refresh():
            driving.check_same(journal.state, new)
            order = Order(limits=limits)
        if drive:
            await driving.drive(self, journal, order)
        elif order.new:
            await driving.create(self, journal, new)
        await notify(self, journal)
        return await view(self, journal)

    async def _decide(
        self, run_id: str, items: list[str], choice: Choice, drive: bool
    ) -> Run[OutputT]:
        require_id("by", choice.by)
        arguments.flags(drive=drive)
        journal = await load_own(self, run_id)
        # If the run is driven on at once, one sync to disk serves the decision and what follows.
        fresh = await deciding.decide(self, journal, items, choice, sync=not drive)
        return await go_on(self, journal, drive, also_if_halted=fresh)

    def _query(self, status: Any, user: Any, conversation: Any, since: Any, until: Any) -> Query:
        arguments.one_of("status", status, Status)
        arguments.strings(user=user, conversation=conversation)
        return Query(
            agent=self.name,
            sandbox=self.sandbox,
            status=status,
            user=user,
            conversation=conversation,
            since=arguments.unix_time("since", since),
            until=arguments.unix_time("until", until),
        )


async def prune_runs(
    agent: Agent[Any], before: Time | None, user: str | None, *, dry_run: bool = False
) -> int:
    if before is None and user is None:
        raise UsageError("prune needs before, user or both. It never erases every run unasked.")
    query = agent._query(None, user, None, None, arguments.unix_time("before", before))
    return await storage.prune(agent.store, replace(query, top_level=True), dry_run)


def new_run_id() -> str:
    return os.urandom(8).hex()


def _changes(limits: Limits | None) -> dict[str, Any]:
    if limits is None:
        return {}
    check_limits(limits)
    return limits.changes()


def _ids(ids: Any) -> list[str]:
    listed = (
        [ids] if isinstance(ids, str) else list(ids) if isinstance(ids, list | tuple | set) else []
    )
    if not listed or not all(isinstance(each, str) for each in listed):
        raise UsageError(
            "call_id must be an id such as run.pending[0].id. approve and reject also take a list."
        )
    return listed
