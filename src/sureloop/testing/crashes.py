"""Run a request once for every point at which its process could die."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sureloop import Agent, Run, Tool
from sureloop.errors import UsageError
from sureloop.events import Pending
from sureloop.lowlevel import Store, StoreSpec, Toolset, invoke, new_run_id, open_store
from sureloop.models import Model, Reply, Request, ToolCall
from sureloop.testing.faults import Clock, ModelWrapper
from sureloop.testing.mortal import Crash, MortalStore
from sureloop.testing.people import Person, approve_all

Start = Callable[[Agent[Any], str], Any]  # Takes the agent and an id that is new for each trial.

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


async def crash_test(
    setup: Callable[[], Any],
    text: str | ToolCall | Start,
    args: Mapping[str, Any] | None = None,
    *,
    check: Callable[[Run[Any], Any], Any],
    person: Callable[[Pending, Any], Any] = approve_all,
    by: str | Sequence[str] = "crash_test",
    store: StoreSpec = None,
    **options: Any,
) -> list[Trial]:
    """Die at each point in turn, resume, and raise `CrashTestFailed` if `check` ever objects.

    Args:
        setup: Returns the agent, with a fresh world as its `deps`. Called for every trial.
        text: The request, for `Agent.run`. Or a `call(...)`, for `Agent.call`. Or a function of
            `(agent, run_id)` that uses any verbs, returns a Run, and is safe to call again.
        args: If these are given, `text` is the name of a tool, for `Agent.call`.
        check: `(run, deps)`. It objects by an assertion, or by returning False or some text.
        person: `(pending, deps)`. True approves, settles as happened, completes, or lets a timer
            run out. False does the opposite, and None leaves the run waiting. A dict edits, text
            answers, and `Steer(text)` steers.
        by: The person's name, or for a quorum several names.
        store: Where the trials are recorded. By default in memory, never in the agent's own.
        options: These go to `Agent.run` or `Agent.call`.
    """
    if not callable(check):
        raise UsageError("check is a function of (run, deps).")
    start, kept = _start_of(text, args, options), open_store(store or ":memory:")
    scenario = _Scenario(setup, start, check, Person(person, by), kept)
    whole = await scenario.trial(None)
    if whole.problem:
        raise CrashTestFailed([whole], "The check fails without any crash.")
    trials: list[Trial] = []
    while (trial := await scenario.trial(len(trials) + 1)).point != whole.point:
        trials.append(trial)
    if failed := [each for each in (*trials, trial) if each.problem]:
        raise CrashTestFailed(failed, f"The check fails at {len(failed)} of {len(trials)} points.")
    return trials


def _start_of(request: Any, args: Mapping[str, Any] | None, options: dict[str, Any]) -> Start:
    if args is not None and not isinstance(request, str):
        raise UsageError('args goes with a tool\'s name, as in crash_test(setup, "pay", args=...).')
    if callable(request):
        if options:
            raise UsageError(f"Pass {min(options)} to the verb that your function calls.")
        start: Start = request
        return start
    if isinstance(request, ToolCall):
        request, args = request.tool, json.loads(request.arguments)

    async def run_or_call(agent: Agent[Any], run_id: str) -> Run[Any]:
        given: dict[str, Any] = options | {"run_id": run_id}
        if options.get("conversation"):  # Or the model would be sent the trials before this one.
            given["conversation"] = run_id
        if args is None and (agent.model or request not in agent.toolbox.tools):
            return await agent.run(request, **given)
        return await agent.call(request, args, **given)

    return run_or_call


@dataclass
class _Scenario:
    setup: Callable[[], Any]
    start: Start
    check: Callable[[Run[Any], Any], Any]
    person: Person
    store: Store

    async def trial(self, fatal: int | None) -> Trial:
        agent = await invoke(self.setup) if callable(self.setup) else None
        if not isinstance(agent, Agent):
            raise UsageError("setup is a function that returns an Agent with fresh deps.")
        process, run_id = MortalStore(self.store, fatal), new_run_id()
        # In a sandbox of its own, a trial uses up no other's once keys and budgets.
        agent = _steadied(agent, process).using(sandbox=run_id)
        with Clock() as clock:
            token = _process.set(process)
            try:
                with suppress(Crash):
                    run = await self.play(agent.using(store=process), run_id, clock)
            finally:
                _process.reset(token)
            if process.died:
                process.replaced = True
                run = await self.play(agent.using(store=self.store), run_id, clock)
            point = f"{fatal}. {process.died}" if process.died else "no crash"
            return Trial(point, run, await self.objection(run, agent.deps))

    async def play(self, agent: Agent[Any], run_id: str, clock: Clock) -> Run[Any]:
        """Take the run as far as it and the person will go. The same id again resumes it."""
        run = await invoke(self.start, agent, run_id)
        if not isinstance(run, Run):
            raise UsageError("A function in place of the text must return the Run to check.")
        while (later := await self.person.act(agent, run, clock)) and later.events != run.events:
            run = later
        return run

    async def objection(self, run: Run[Any], deps: Any) -> str | None:
        try:
            verdict = await invoke(self.check, run, deps)
        except AssertionError as error:
            return str(error) or "an assertion failed"
        if verdict is None or verdict is True:
            return None
        if verdict is False or isinstance(verdict, str):
            return verdict or f"the check returned {verdict!r}"
        raise UsageError("check must assert, or return a bool or the problem as text.")


class _Steady(ModelWrapper):
    """Gives again the replies that the crash lost, so that a script does not lose its place."""

    def __init__(self, model: Model, agent: str, process: MortalStore) -> None:
        super().__init__(model)
        self.agent, self.process = agent, process

    async def reply(self, request: Request) -> Reply:
        unrecorded = self.process.unrecorded[self.agent, request.text]
        if self.process.replaced and unrecorded:
            return unrecorded.pop(0)
        reply: Reply = await invoke(self.model.reply, request)
        if not self.process.replaced:
            unrecorded.append(reply)
        return reply


def _steadied(agent: Agent[Any], process: MortalStore) -> Agent[Any]:
    def steadied(tool: Tool[..., Any] | Toolset) -> Tool[..., Any] | Toolset:
        if isinstance(tool, Tool) and tool.child:
            child, tool = tool.child, copy.copy(tool)
            tool.child = _steadied(child, process)
        return tool

    model = agent.model and _Steady(agent.model, agent.name, process)
    return agent.using(model=model, tools=list(map(steadied, agent.tools)))
