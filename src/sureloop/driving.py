"""Taking a run, driving it and letting it go, so that no decision is ever left stranded."""

import asyncio
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from sureloop import clock
from sureloop.children import cancel_tree, parent_cancelled, tell_parent
from sureloop.conversations import check_owner, other_runs
from sureloop.driver import Driver, Interrupted
from sureloop.errors import RunBusy, Unavailable, UsageError, describe, log
from sureloop.events import Decided, Event, Resumed, Started
from sureloop.journal import Journal
from sureloop.loop import loop
from sureloop.observers import guarded
from sureloop.replies import configuration
from sureloop.state import State
from sureloop.stores.base import Query, claim_key
from sureloop.tools.execute import revisit

if TYPE_CHECKING:
    from sureloop.agent import Agent

_left_running: set["asyncio.Task[None]"] = set()


async def drive(
    agent: "Agent[Any]", journal: Journal, limits: dict[str, Any], new: Started | None = None
) -> None:
    """Drive a run until it ends or waits. If the caller leaves, a started write finishes first."""
    leaving = asyncio.get_running_loop().create_future()
    # In a task of its own, so that a cancellation can never land between an effect and its record.
    task = asyncio.create_task(drive_to_rest(agent, journal, limits, new, leaving, None))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        leaving.set_result(None)
        _left_running.add(task)
        task.add_done_callback(_let_go)
        await asyncio.wait([task])
        raise


def _let_go(task: "asyncio.Task[None]") -> None:
    _left_running.discard(task)
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, RunBusy):  # There is no caller left to raise it to.
        log.warning("a run that was left stopped with %s", describe(error))


async def drive_to_rest(
    agent: "Agent[Any]",
    journal: Journal,
    limits: dict[str, Any],
    new: Started | None,
    leaving: "asyncio.Future[None]",
    parent: Driver | None,
) -> None:
    await _drive_once(agent, journal, limits, new, leaving, parent)
    # Whoever decided while the claim was held found the run busy, and left it to this driver.
    with suppress(RunBusy):
        while not leaving.done() and (decided := await _decided_meanwhile(journal)):
            await _drive_once(agent, decided, {}, None, leaving, parent)


async def _decided_meanwhile(journal: Journal) -> Journal | None:
    state = journal.state
    if state.status == "waiting":
        await journal.refresh()
    if state.status == "running":
        return journal
    started = state.started
    if started.conversation:
        query = Query(conversation=started.conversation, agent=started.agent, status="running")
        for run in await journal.store.find(query):
            other = await Journal(journal.store, run.id, journal.observers).load()
            if run.id != journal.run_id and other.state.status == "running" and _woken(other.state):
                return other
    return None


def _woken(state: State) -> bool:
    """Whether a person's decision, here or in a child, is the last that happened."""
    last = state.events[-1]
    return isinstance(last, Decided) or (last.type == "Delegated" and last.elapsed is None)


async def _drive_once(
    agent: "Agent[Any]",
    journal: Journal,
    limits: dict[str, Any],
    new: Started | None,
    leaving: "asyncio.Future[None]",
    parent: Driver | None,
) -> None:
    state, started = journal.state, new or journal.state.started
    claim = await journal.store.claim(claim_key(journal.run_id, started.conversation))
    try:
        journal.claim, journal.usurped = claim, False
        created = new is not None and await create(agent, journal, new)
        if not created:
            await journal.refresh()
            if state.ended or not (limits or _has_work(agent, state)):
                return None
            agent.check_priced(limits.get("cost_usd", state.limits.cost_usd))
        if await parent_cancelled(journal):
            journal.claim = None
            return await cancel_tree(journal, by="parent")
        journal.usurped = False  # Whoever resumed the run before this claim is no rival.
        others = await other_runs(journal.store, state.started)
        seconds = limits.get("seconds", state.limits.seconds)
        with closing(Driver(agent, journal, leaving, parent, others, seconds)) as driver:
            if not created:
                await driver.record(Resumed(limits=limits))
            with suppress(Interrupted):
                if await _equip(driver):
                    await revisit(driver)
            await loop(driver)
    finally:
        journal.claim = None
        await claim.release()
        for observer in journal.observers if state.events else ():
            guarded(observer.release, state)
    if parent is None:
        await tell_parent(journal)
    return None


async def create(agent: "Agent[Any]", journal: Journal, new: Started) -> bool:
    """Record a run's start, unless the same request has been recorded already."""
    state = journal.state
    agent.check_priced(new.limits["cost_usd"])
    await check_owner(journal.store, new)
    events: list[Event] = [new]
    toolbox, text = agent.toolbox, agent.instructions
    if journal.claim and isinstance(text, str) and new.tools is None and not toolbox.toolsets:
        # What the model will be told is known already, so it can share this commit.
        events += filter(None, [configuration(agent, toolbox, text, state, elapsed=0)])
    if await journal.append(*events, when=lambda: not state.events):
        return True
    check_same(state.started, new)
    return False


def check_same(old: Started, new: Started) -> None:
    narrowed = [] if new.tools is None else ["tools"]
    for name in ("agent", "user", "text", "conversation", *narrowed):
        if getattr(old, name) != getattr(new, name):
            raise UsageError(
                f"Run {old.run_id!r} exists with another value for {name}. Choose a new run_id."
            )


def _has_work(agent: "Agent[Any]", state: State) -> bool:
    """Whether a driver could change anything. Resuming a run that just waits records nothing."""
    tools, now = agent.toolbox.tools, clock.now()
    return state.status != "waiting" or any(
        call.child
        or (call.waiting == "approval" and call.expired(now))
        or (call.outcome == "unknown" and (call.tool not in tools or tools[call.tool].reconcile))
        for call in state.open_calls
    )


async def _equip(driver: Driver) -> bool:
    """Give the driver the tools that its run may use."""
    toolbox = driver.agent.toolbox
    if not toolbox.toolsets:
        driver.toolbox = await toolbox.for_run(driver.state)
        return True
    found, error = await driver.attend(toolbox.for_run, driver.state)
    if isinstance(error, UsageError):
        raise error
    if isinstance(error, Unavailable):
        await driver.fail("model_unavailable", str(error))
    elif error:
        await driver.fail("model_error", f"Listing the tools raised {describe(error)}.")
    else:
        driver.toolbox = found
    return not error
