"""All that a person can do to runs. The pages and the API both come through here."""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from sureloop import Agent, Limits, Pending, Run
from sureloop.console.access import Person
from sureloop.console.keeper import Keeper
from sureloop.errors import UnknownRun, UsageError
from sureloop.events import Decision
from sureloop.lowlevel import Journal, Query, Store, Summary, invoke
from sureloop.text import dumps

Action = Literal["decide", "answer", "steer", "raise_limit"]


def digest(*parts: object) -> str:
    return hashlib.sha256(dumps(parts)).hexdigest()[:24]


@dataclass
class Service:
    store: Store
    agents: Mapping[str, Agent[Any]]
    keeper: Keeper
    admit: Callable[[Person, str, str], Any] | None
    examples: Sequence[str]

    async def find(self, person: Person, query: Query) -> list[Summary]:
        """The top-level runs that match, of those that the person may see."""
        if not person.sees_all:
            if query.user not in (None, person.id):
                return []
            query = replace(query, user=person.id)
        return await self.store.find(replace(query, top_level=True))

    async def journal(self, person: Person, run_id: str) -> Journal:
        """Somebody else's run looks exactly like one that does not exist."""
        journal = await Journal(self.store, run_id).load()
        if not person.may_see(journal.state.started.user):
            raise UnknownRun(run_id)
        return journal

    async def read(self, person: Person, run_id: str) -> Run[Any]:
        return await (await self.journal(person, run_id)).snapshot()

    async def root(self, person: Person, run_id: str) -> Run[Any]:
        """The top-level run, through which everything below it is decided and driven."""
        run = await self.read(person, run_id)
        return await self.root(person, run.parent) if run.parent else run

    def refusal(self, person: Person, action: Action, run: Run[Any] | Summary) -> str | None:
        """Why the person may not do this to a top-level run, if they may not."""
        if run.agent not in self.agents:
            return f"This console only shows the runs of {run.agent}. Serve that agent to act."
        if action == "answer" and person.answers_own and run.user == person.id:
            return None
        if action in ("decide", "answer") and not person.may_decide(run.user):
            whose = "your own runs" if run.user == person.id else "other people's runs"
            return f"Somebody else must decide: you may not decide on {whose}."
        if action == "steer" and not person.may_steer(run.user):
            return "You may not cancel or resume other people's runs."
        if action == "raise_limit" and not person.supervises:
            return "You may not raise a run's limits. Ask somebody who decides on others' runs."
        return None

    def _agent_for(self, person: Person, action: Action, run: Run[Any]) -> Agent[Any]:
        if why := self.refusal(person, action, run):
            raise HTTPException(403, why)
        return self.agents[run.agent]

    async def start(
        self, person: Person, text: str, name: str | None, conversation: str | None, key: str | None
    ) -> Run[Any]:
        if not self.agents:
            raise HTTPException(403, "This console is read-only. Serve an agent to start runs.")
        if conversation is not None:
            # Only the server names conversations, so nobody can take a name that another will use.
            mine = await self.find(
                person, Query(conversation=conversation, user=person.id, limit=1)
            )
            if not mine or name not in (None, mine[0].agent):
                raise HTTPException(
                    404, "You have no such conversation. Leave it out to begin one."
                )
            name = mine[0].agent
        if name is None and len(self.agents) == 1:
            [name] = self.agents
        if name is None or name not in self.agents:
            raise UsageError(f"Choose an agent from: {', '.join(self.agents)}.")
        agent = self.agents[name]
        # The person is part of the id, so the same key from two people makes two runs.
        run_id = digest(person.id, key) if key else secrets.token_hex(12)
        repeat = await Journal(self.store, run_id).refresh()
        if self.admit and not repeat:
            await invoke(self.admit, person, agent.name, text)
        try:
            run = await agent.run(
                text,
                user=person.id,
                run_id=run_id,
                conversation=conversation or run_id,
                metadata=person.metadata,
                drive=False,
            )
        except UsageError:
            if repeat:
                raise HTTPException(409, "That key began another request. Use a new one.") from None
            raise
        return self._go_on(agent, run)

    async def decide(
        self,
        person: Person,
        run_id: str,
        call_id: str,
        decision: Decision,
        value: Any = None,
        seen: str | None = None,
    ) -> Run[Any]:
        """`seen` is the `version` of the item that the person was shown."""
        run = await self.root(person, run_id)
        agent = self._agent_for(person, "answer" if decision == "answered" else "decide", run)
        item = next((item for item in run.pending if item.id == call_id), None)
        if item and seen and version(item) != seen:
            raise HTTPException(409, "This call has changed since you saw it. Look at it again.")
        lost = item and item.run_id == run.id and item.tool not in agent.toolbox.tools
        if item and lost and decision == "approved" and not agent.toolbox.toolsets:
            why = f"{agent.name} is served without {item.tool}, so the approval would be lost."
            raise HTTPException(409, f"{why} Serve it as it was when the run began.")
        given: dict[str, Any] = {"by": person.id, "drive": False}
        if decision == "approved":
            run = await agent.approve(run.id, call_id, **given)
        elif decision == "rejected":
            run = await agent.reject(run.id, call_id, reason=value or "", **given)
        elif decision == "answered":
            run = await agent.answer(run.id, call_id, value, **given)
        else:
            happened = decision == "happened"
            run = await agent.settle(run.id, call_id, happened=happened, result=value, **given)
        return self._go_on(agent, run)

    async def cancel(self, person: Person, run_id: str) -> Run[Any]:
        run = await self.root(person, run_id)
        return await self._agent_for(person, "steer", run).cancel(run.id, by=person.id)

    async def resume(self, person: Person, run_id: str, limits: Mapping[str, Any]) -> Run[Any]:
        run = await self.root(person, run_id)
        agent = self._agent_for(person, "raise_limit" if limits else "steer", run)
        if not self.keeper.drives:
            raise HTTPException(409, "This console drives no runs. Use `sureloop resume`.")
        override = Limits(**limits)
        agent.check_priced(override.cost_usd)
        self.keeper.drive(agent, run.id, override)
        return run

    def _go_on(self, agent: Agent[Any], run: Run[Any]) -> Run[Any]:
        if run.status == "running":
            self.keeper.drive(agent, run.id)
        return run


def version(item: Pending) -> str:
    """A call can be asked about twice, as when it turns out to be a duplicate after all."""
    return digest(item)


async def _service(request: Request) -> Service:
    service: Service = request.scope["sureloop.service"]
    return service


Served = Annotated[Service, Depends(_service)]
