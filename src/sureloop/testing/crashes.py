"""Run a request once for every point at which its process could die."""

import copy
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sureloop import Agent, Run, Tool
from sureloop.errors import UsageError
from sureloop.events import Pending, Replied
from sureloop.lowlevel import Store, StoreSpec, Toolset, invoke, new_run_id, open_store
from sureloop.models import Model, Reply, Request
from sureloop.testing.faults import ModelWrapper
from sureloop.testing.mortal import Crash, MortalStore

_process: ContextVar[MortalStore] = ContextVar("process")


@dataclass(frozen=True)
class Trial:
    """One death, and what came of it."""

    point: str
    run: Run[Any]  # As it stood after recovery.
    problem: str | None


class CrashTestFailed(AssertionError):
    """The invariant broke in these `trials`."""

    def __init__(self, trials: list[Trial], headline: str) -> None:
        lines = [f"  {trial.point}: {trial.problem}" for trial in trials]
        super().__init__("\n".join([headline, *lines, "The first:", trials[0].run.report()]))
        self.trials = trials


def crash_point(name: str = "inside a tool") -> None:
    """One more place to die, such as between two changes that a fake service makes.

    Outside `crash_test` it does nothing.
    """
    if process := _process.get(None):
        process.point(name)


def approve_all(item: Pending, deps: Any) -> bool | None:
    return True if item.kind == "approval" else None


async def crash_test(
    setup: Callable[[], Any],
    text: str,
    *,
    check: Callable[[Run[Any], Any], Any],
    person: Callable[[Pending, Any], Any] = approve_all,
    by: str = "crash_test",
    store: StoreSpec = None,
    **options: Any,
) -> list[Trial]:
    """Die at each point in turn, resume, and raise `CrashTestFailed` if `check` ever objects.

    Args:
        setup: Returns the agent, with a fresh world as its `deps`. Called for every trial.
        text: The request. `options` go to `Agent.run` with it.
        check: `(run, deps)`. It objects by an assertion, or by returning False or some text.
        person: `(pending, deps)`. True approves, or settles as happened; False does the opposite;
            text answers a hand-off; None leaves the run waiting.
        by: The person's name.
        store: Where the trials are recorded. By default in memory, never in the agent's own.
    """
    kept = open_store(store or ":memory:")
    scenario = _Scenario(setup, text, check, person, by, kept, options)
    whole = await scenario.trial(None)
    if whole.problem:
        raise CrashTestFailed([whole], "The check fails without any crash.")
    trials: list[Trial] = []
    while (trial := await scenario.trial(len(trials) + 1)).point != whole.point:
        trials.append(trial)
    if failed := [each for each in (*trials, trial) if each.problem]:
        raise CrashTestFailed(failed, f"The check fails at {len(failed)} of {len(trials)} points.")
    return trials


@dataclass
class _Scenario:
    setup: Callable[[], Any]
    text: str
    check: Callable[[Run[Any], Any], Any]
    person: Callable[[Pending, Any], Any]
    by: str
    store: Store
    options: dict[str, Any]

    async def trial(self, fatal: int | None) -> Trial:
        agent = await invoke(self.setup) if callable(self.setup) else None
        if not isinstance(agent, Agent):
            raise UsageError("setup is a function that returns an Agent with fresh deps.")
        process, options = MortalStore(self.store, fatal), self.options | {"run_id": new_run_id()}
        if options.get("conversation"):  # Or each trial would be a duplicate of those before it.
            options["conversation"] = options["run_id"]
        agent = _steadied(agent, process)
        token = _process.set(process)
        try:
            with suppress(Crash):
                run = await self.play(agent.using(store=process), options)
        finally:
            _process.reset(token)
        if process.died:
            run = await self.play(agent.using(store=self.store), options)
        point = f"{fatal}. {process.died}" if process.died else "no crash"
        return Trial(point, run, await self.objection(run, agent.deps))

    async def play(self, agent: Agent[Any], options: dict[str, Any]) -> Run[Any]:
        """Take the run as far as it and the person will go. The same id again resumes it."""
        run = await agent.run(self.text, **options)
        while later := await self.decide(agent, run):
            if later.events == run.events:
                break
            run = later
        return run

    async def decide(self, agent: Agent[Any], run: Run[Any]) -> Run[Any] | None:
        for item in run.pending:
            match item.kind, await invoke(self.person, item, agent.deps):
                case _, None:
                    continue
                case "approval", bool(agreed):
                    verb = agent.approve if agreed else agent.reject
                    return await verb(run.id, item.id, by=self.by)
                case "unknown_outcome", bool(happened):
                    return await agent.settle(run.id, item.id, happened=happened, by=self.by)
                case "handoff", str(answer):
                    return await agent.answer(run.id, item.id, answer, by=self.by)
            wanted = "text" if item.kind == "handoff" else "True, False"
            raise UsageError(f"For {item.kind}, person must return {wanted} or None.")
        return None

    async def objection(self, run: Run[Any], deps: Any) -> str | None:
        try:
            verdict = await invoke(self.check, run, deps)
        except AssertionError as error:
            return str(error) or "an assertion failed"
        if verdict is None or verdict is True:
            return None
        if verdict is False or isinstance(verdict, str):
            return verdict or "the check returned False"
        raise UsageError("check must assert, or return a bool or the problem as text.")


class _Steady(ModelWrapper):
    """Gives again the reply that the crash lost, so that a script does not lose its place."""

    def __init__(self, model: Model, process: MortalStore) -> None:
        super().__init__(model)
        self.process = process

    async def reply(self, request: Request) -> Reply:
        lost, self.process.lost = self.process.lost, None
        if isinstance(lost, Replied):
            return lost.reply
        reply: Reply = await invoke(self.model.reply, request)
        return reply


def _steadied(agent: Agent[Any], process: MortalStore) -> Agent[Any]:
    def steadied(tool: Tool[..., Any] | Toolset) -> Tool[..., Any] | Toolset:
        if isinstance(tool, Tool) and tool.child:
            child, tool = tool.child, copy.copy(tool)
            tool.child = _steadied(child, process)
        return tool

    return agent.using(model=_Steady(agent.model, process), tools=list(map(steadied, agent.tools)))
