"""All that a person can do to runs. The pages and the API both come through here."""

import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import fastapi
from fastapi import Depends, Request, UploadFile
from starlette.exceptions import HTTPException

from sureloop import Agent, Call, File, Limits, Pending, Run
from sureloop.console.access import Person
from sureloop.console.background import Background
from sureloop.errors import DecisionError, UnknownRun, UsageError
from sureloop.events import Decision, Started
from sureloop.lowlevel import (
    Attachment,
    CallQuery,
    Journal,
    Query,
    Store,
    Summary,
    find_calls,
    index_old_runs,
    invoke,
    media_type_of,
    refusal,
)
from sureloop.models import ToolSpec
from sureloop.text import digest, dumps

LONG_RUN_EVENTS = 200
LONG_RUNS_KEPT = 8

Action = Literal["decide", "answer", "control", "raise_limit"]
Uploads = Annotated[Sequence[UploadFile], fastapi.File()]


@dataclass
class Service:
    store: Store
    agents: Mapping[str, Agent[Any]]
    background: Background
    admit: Callable[[Person, str, str], Any] | None
    examples: Sequence[str]
    _long_runs: dict[str, Journal] = field(default_factory=dict)

    # Reading.

    @property
    def with_models(self) -> list[str]:
        """The names of the agents that take requests in words."""
        return [name for name, agent in self.agents.items() if agent.model is not None]

    def tools_of(self, name: str) -> Sequence[ToolSpec]:
        return self.agents[name].toolbox.specs if name in self.agents else ()

    async def find(self, person: Person, query: Query) -> list[Summary]:
        """The top-level runs that match, of those that the person may see."""
        if not person.sees_all and query.user not in (None, person.id):
            return []
        user = query.user if person.sees_all else person.id
        if query.text or query.tool or query.outcome or query.by:
            await self.store.connect()
            await index_old_runs(self.store, Query(user=user))
        return await self.store.find(replace(query, user=user, top_level=True))

    async def calls(self, person: Person, query: CallQuery) -> list[Call]:
        if not person.sees_all and query.user not in (None, person.id):
            return []
        user = query.user if person.sees_all else person.id
        return await find_calls(self.store, replace(query, user=user))

    async def journal(self, person: Person, run_id: str, known: Journal | None = None) -> Journal:
        """Somebody else's run looks exactly like one that does not exist, and so does a trial."""
        journal = await (known or Journal(self.store, run_id)).load()
        started = journal.state.started
        if not person.may_see(None if started.sandbox else started.user):
            raise UnknownRun(run_id)
        return journal

    async def read(self, person: Person, run_id: str) -> Run[Any]:
        """An open page asks again and again, so of a long run only the new events are read."""
        journal = await self.journal(person, run_id, self._long_runs.pop(run_id, None))
        run = await journal.snapshot()
        if len(run.events) > LONG_RUN_EVENTS:
            self._long_runs[run_id] = journal
            if len(self._long_runs) > LONG_RUNS_KEPT:
                del self._long_runs[next(iter(self._long_runs))]
        return run

    async def root(self, person: Person, run_id: str) -> Run[Any]:
        """The top-level run, through which everything below it is decided and driven."""
        run = await self.read(person, run_id)
        return await self.root(person, run.parent) if run.parent else run

    async def file(self, person: Person, run_id: str, wanted: str) -> tuple[Attachment, bytes]:
        run = await self.read(person, run_id)
        for file in (*run.files, *(file for call in run.calls for file in call.files)):
            if file.digest == wanted and (data := await self.store.file(wanted)) is not None:
                return file, data
        raise HTTPException(404, "This run has no such file. Take its digest from the run.")

    # Who may do what.

    def refusal(self, person: Person, action: Action, run: Run[Any]) -> str | None:
        """Why the person may not do this to a top-level run, if they may not."""
        if isinstance(started := run.events[0], Started) and started.sandbox:
            return "This run is a trial of an eval, so nobody can act on it."
        if run.agent not in self.agents:
            return f"This console only shows the runs of {run.agent}. Serve that agent to act."
        if action == "answer" and person.answers_own and run.user == person.id:
            return None
        if action in ("decide", "answer") and not person.may_decide(run.user):
            whose = "your own runs" if run.user == person.id else "other people's runs"
            return f"Somebody else must decide: you may not decide on {whose}."
        if action == "control" and not person.may_control(run.user):
            return "You may not cancel, resume or steer other people's runs."
        if action == "raise_limit" and not person.supervises:
            return "You may not raise a run's limits. Ask somebody who decides on others' runs."
        return None

    async def refusal_of_item(self, person: Person, root: Run[Any], item: Pending) -> str | None:
        """The same for one pending item, whose tool may have an `approver` as well."""
        if item.kind == "external":
            return None  # Nobody decides on it.
        action: Action = "answer" if item.kind in ("handoff", "timer") else "decide"
        if why := self.refusal(person, action, root):
            return why
        return await refusal(self.agents[root.agent], root.id, item.id, person.id)

    def check_may_call(self, person: Person) -> None:
        if not person.calls_tools:
            raise HTTPException(403, "You may not call tools directly. Send a request instead.")

    async def check_admitted(self, person: Person, agent: Agent[Any], text: str) -> None:
        if self.admit:
            await invoke(self.admit, person, agent.name, text)

    def _agent_for(self, person: Person, action: Action, run: Run[Any]) -> Agent[Any]:
        if why := self.refusal(person, action, run):
            raise HTTPException(403, why)
        return self.agents[run.agent]

    def _agent_named(self, name: str | None, choices: Sequence[str]) -> Agent[Any]:
        if not self.agents:
            raise HTTPException(403, "This console is read-only. Serve an agent to start runs.")
        if name is None and len(choices) == 1:
            [name] = choices
        if name is None or name not in self.agents:
            raise UsageError(f"Choose an agent from: {', '.join(choices or self.agents)}.")
        return self.agents[name]

    # Starting runs.

    async def start(
        self,
        person: Person,
        text: str,
        name: str | None,
        conversation: str | None,
        key: str | None,
        files: Sequence[File] = (),
    ) -> Run[Any]:
        if conversation is not None and self.agents:
            # Only the server names conversations, so nobody can take a name that another will use.
            query = Query(conversation=conversation, user=person.id, limit=1)
            mine = await self.find(person, query)
            if not mine or name not in (None, mine[0].agent):
                why = "You have no such conversation. Leave it out to begin one."
                raise HTTPException(404, why)
            name = mine[0].agent
        agent = self._agent_named(name, self.with_models or list(self.agents))

        def record(run_id: str, **given: Any) -> Awaitable[Run[Any]]:
            given["conversation"] = conversation or run_id
            return agent.run(text, files=files, run_id=run_id, **given)

        return await self._record(person, agent, text, key, record)

    async def call(
        self, person: Person, name: str | None, tool: str, args: dict[str, Any], key: str | None
    ) -> Run[Any]:
        self.check_may_call(person)
        agent = self._agent_named(name, list(self.agents))

        def record(run_id: str, **given: Any) -> Awaitable[Run[Any]]:
            return agent.call(tool, args, run_id=run_id, **given)

        return await self._record(person, agent, f"{tool} {dumps(args).decode()}", key, record)

    async def _record(
        self,
        person: Person,
        agent: Agent[Any],
        text: str,
        key: str | None,
        record: Callable[..., Awaitable[Run[Any]]],
    ) -> Run[Any]:
        run_id = run_id_for(person, key) if key else secrets.token_hex(12)
        repeat = await Journal(self.store, run_id).refresh()
        if not repeat:
            await self.check_admitted(person, agent, text)
        try:
            run = await record(run_id, user=person.id, metadata=person.metadata, drive=False)
        except UsageError:
            if repeat:
                raise HTTPException(409, "That key began another request. Use a new one.") from None
            raise
        return self._drive_on(agent, run)

    # Acting on runs.

    async def decide(
        self,
        person: Person,
        run_id: str,
        ids: Sequence[str],
        decision: Decision,
        value: Any = None,
        seen: Sequence[str] = (),
        always: bool = False,
    ) -> Run[Any]:
        """`value` is the edits, reason, result or answer. `seen` has each item's `version`."""
        run = await self.root(person, run_id)
        agent = self._agent_for(person, "answer" if decision == "answered" else "decide", run)
        if not ids or (len(ids) > 1 and decision not in ("approved", "rejected")):
            raise UsageError("Name one call to decide on.")
        items = {item.id: item for item in run.pending}
        for item_id, shown in zip(ids, seen, strict=False):
            if item_id in items and version(items[item_id]) != shown:
                raise DecisionError("This call has changed since you saw it. Look at it again.")
        own = [items[i].tool for i in ids if i in items and items[i].run_id == run.id]
        lost = [tool for tool in own if tool not in agent.toolbox.tools]
        if lost and decision == "approved" and not agent.toolbox.toolsets:
            raise DecisionError(
                f"{agent.name} is served without {lost[0]}. Serve it as it was when the run "
                "began, or reject the call if the tool is gone for good."
            )
        given: dict[str, Any] = {"by": person.id, "drive": False}
        chosen = ids[0] if len(ids) == 1 else list(ids)
        if decision == "approved":
            run = await agent.approve(run.id, chosen, args=value, always=always, **given)
        elif decision == "rejected":
            run = await agent.reject(run.id, chosen, reason=value or "", **given)
        elif decision == "answered":
            run = await agent.answer(run.id, ids[0], value, **given)
        else:
            happened = decision == "happened"
            run = await agent.settle(run.id, ids[0], happened=happened, result=value, **given)
        return self._drive_on(agent, run)

    async def steer(self, person: Person, run_id: str, text: str) -> Run[Any]:
        run = await self.root(person, run_id)
        agent = self._agent_for(person, "control", run)
        # The words reach the model just as a new request does.
        await self.check_admitted(person, agent, text)
        run = await agent.steer(run.id, text, by=person.id, drive=False)
        if run.status == "failed":  # New words are a reason to ask the model again.
            self.background.resume(agent, run.id, Limits())
        return self._drive_on(agent, run)

    async def cancel(self, person: Person, run_id: str) -> Run[Any]:
        run = await self.root(person, run_id)
        return await self._agent_for(person, "control", run).cancel(run.id, by=person.id)

    async def resume(self, person: Person, run_id: str, limits: Mapping[str, Any]) -> Run[Any]:
        run = await self.root(person, run_id)
        agent = self._agent_for(person, "raise_limit" if limits else "control", run)
        if not self.background.drives:
            raise HTTPException(409, "This console drives no runs. Use `sureloop resume`.")
        override = Limits(**limits)
        agent.check_priced(override.cost_usd)
        self.background.resume(agent, run.id, override)
        return run

    async def complete(
        self, name: str | None, ref: str, result: Any, error: str | None
    ) -> Run[Any]:
        agent = self._agent_named(name, list(self.agents))
        return self._drive_on(agent, await agent.complete(ref, result, error=error, drive=False))

    async def prune(
        self, person: Person, name: str | None, before: float | None, user: str | None
    ) -> int:
        if not (person.prunes and self.agents):
            raise HTTPException(403, "You may not delete runs in this console.")
        names = list(self.agents) if name is None else [name]
        agents = [self._agent_named(each, list(self.agents)) for each in names]
        return sum([await agent.prune(before=before, user=user) for agent in agents])

    def _drive_on(self, agent: Agent[Any], run: Run[Any]) -> Run[Any]:
        if run.status == "running":
            self.background.drive(agent, run.id)
        return run


def run_id_for(person: Person, key: str) -> str:
    """The person is part of the id, so the same key from two people makes two runs.

    A key must give the same id in every release, or a request sent again would run again.
    """
    return hashlib.sha256(dumps((person.id, key))).hexdigest()[:24]


def version(item: Pending) -> str:
    """A call can be asked about twice, as when it turns out to be a duplicate after all."""
    return digest(replace(item, approved_by=()))


async def read_uploads(uploads: Sequence[UploadFile]) -> list[File]:
    """A file's type comes from its name if it can, since clients often send a wrong one or none."""
    files = []
    for upload in uploads:
        if name := upload.filename:  # A form with no file chosen sends one with no name.
            sent = upload.content_type or ""
            unnamed = "." not in name and sent.startswith(("image/", "application/pdf"))
            files.append(File(await upload.read(), sent if unnamed else media_type_of(name), name))
    return files


async def _service(request: Request) -> Service:
    service: Service = request.scope["sureloop.service"]
    return service


Served = Annotated[Service, Depends(_service)]
