"""Taking a run, driving it and letting it go, so that no decision is ever left unattended.

A decider appends its decision, and then tries to claim the run. A driver releases its claim, and
then reads. Whatever the order, one of the two sees the other's work.
"""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from sureloop import clock
from sureloop.concurrency import Protected, own_threads
from sureloop.errors import MissingCode, RunBusy, Unavailable, UsageError, describe, log, safe_text
from sureloop.events import Cancelled, Configured, Event, Halted, Proposed, Resumed, Started
from sureloop.files import File
from sureloop.gate.gate import Gate, Interrupted
from sureloop.gate.versions import require_code
from sureloop.journal import family
from sureloop.journal.journal import Journal
from sureloop.journal.observers import guarded
from sureloop.journal.state import State
from sureloop.runtime.conversations import check_owner
from sureloop.runtime.driver import Driver
from sureloop.runtime.loop import loop, review_waits
from sureloop.runtime.notifications import notify
from sureloop.runtime.parts import Parts
from sureloop.runtime.replies import configuration
from sureloop.stores import Query, claim_key
from sureloop.tools.parsing import Invalid, parse

_cancel_means_stop = ContextVar("cancel_means_stop", default=False)
_is_decider = ContextVar("is_decider", default=False)
_left_running: set["asyncio.Task[None]"] = set()
_waiting_for_claims: dict["asyncio.Task[None]", tuple[object, ...]] = {}


@dataclass(frozen=True)
class New:
    """A run that may not have been recorded yet."""

    started: Started
    events: Sequence[Event] = ()  # These are committed with it,
    files: Sequence[File] = ()  # and so are these.


@dataclass(frozen=True)
class Order:
    """What a driver is asked to do."""

    new: New | None = None
    limits: dict[str, Any] = field(default_factory=dict)  # Only those that change.
    explicit: bool = False  # Somebody asked for this very run, so an interrupted one goes on too.
    stoppable: bool = True  # False for another run than the caller's, which a Stop is not about.


@contextmanager
def cancel_means_stop(value: bool = True) -> Iterator[None]:
    """Within this, cancelling a verb stops its run as `interrupted`, and nothing recovers it."""
    token = _cancel_means_stop.set(value)
    try:
        yield
    finally:
        _cancel_means_stop.reset(token)


async def drive(agent: Parts[Any], journal: Journal, order: Order) -> None:
    """Drive a run until it ends or waits. If the caller leaves, a started write finishes first."""
    if isinstance(ended := journal.state.ended, Cancelled):
        await family.cancel_tree(journal, ended.by)  # In case the canceller died half way down.
        await family.tell_parents(journal)
    if ended:
        return
    leaving: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def leave(stop: bool) -> None:
        if not leaving.done():
            leaving.set_result(stop)

    # In a task of its own, so that a cancellation can never land between an effect and its record.
    task = Protected(_drive_to_rest(agent, journal, order, leaving))
    task.on_shutdown = lambda: leave(stop=False)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        leave(stop=_cancel_means_stop.get())
        _left_running.add(task)
        task.add_done_callback(_let_go)
        await asyncio.wait([task])
        raise


def _let_go(task: "asyncio.Task[None]") -> None:
    _left_running.discard(task)
    _waiting_for_claims.pop(task, None)
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, RunBusy):  # There is no caller left to raise it to.
        log.warning("a run that was left stopped: %s", safe_text(error))


async def _drive_to_rest(
    agent: Parts[Any], journal: Journal, order: Order, leaving: "asyncio.Future[bool]"
) -> None:
    _cancel_means_stop.set(False)  # That was about the caller, and not about what tools call.
    await _claim_and_drive(agent, journal, order, leaving)
    # Whoever decided while the claim was held found the run busy, and left it to this driver.
    with suppress(RunBusy):
        while not leaving.done() and (decided := await _decided_meanwhile(agent, journal)):
            try:
                await _claim_and_drive(agent, decided, Order(stoppable=decided is journal), leaving)
            except MissingCode as error:
                return log.warning("%s", error)
            if decided is not journal:
                await notify(agent, decided)
    return None


async def _decided_meanwhile(agent: Parts[Any], journal: Journal) -> Journal | None:
    """This run or another of its conversation, if a decision has made it ready to go on."""
    state = journal.state
    if state.status == "waiting":
        await journal.refresh()
    if state.status == "running":
        return journal if _has_work(agent, journal, Order()) else None
    root = journal.root.state.started
    if not root.conversation or journal.parent:
        return None
    # Another run must not get this request's deps. Its own decider is waiting to drive it.
    wanted = journal.store, journal.claim_key, asyncio.get_running_loop()
    if deciders := [task for task, key in list(_waiting_for_claims.items()) if key == wanted]:
        if not _is_decider.get():  # Or two deciders could wait for each other.
            await asyncio.wait(deciders)
            await journal.refresh()
        return None
    query = Query(conversation=root.conversation, status="running", sandbox=root.sandbox)
    for run in await journal.store.find(query) if agent.deps is None else ():
        other = await Journal(journal.store, run.id, journal.observers).load()
        # A run that its own driver left, or that was only recorded, is for `recover`.
        was_driven = other.state.seconds > 0
        decided = was_driven and other.state.events[-1].elapsed is None  # Not a driver's event.
        if other.state.status == "running" and decided and run.agent == agent.name:
            return other
    return None


async def drive_after_decision(agent: Parts[Any], journal: Journal) -> None:
    """Drive a run on, unless that is another driver's job. A recorded decision never fails here."""
    try:
        await drive(agent, journal, Order())
    except MissingCode as error:
        log.warning("%s", error)
    except RunBusy:
        if journal.root.state.started.conversation:  # The driver may be busy with another run.
            task = asyncio.create_task(_drive_when_free(agent, journal.run_id))
            _waiting_for_claims[task] = journal.store, journal.claim_key, task.get_loop()
            task.add_done_callback(_let_go)


async def _drive_when_free(agent: Parts[Any], run_id: str) -> None:
    _is_decider.set(True)
    journal, failures = await Journal(agent.store, run_id, agent.observers).load(), 0
    give_up = time.monotonic() + journal.state.limits.seconds  # After that it is for `recover`.
    while journal.state.status == "running" and time.monotonic() < give_up:
        await asyncio.sleep(clock.backoff(failures, 0.01, 0.25))
        try:
            await drive(agent, journal, Order())
        except RunBusy:
            failures += 1
            await journal.refresh()
        else:
            return await notify(agent, journal)
    return None


async def _claim_and_drive(
    agent: Parts[Any], journal: Journal, order: Order, leaving: "asyncio.Future[bool]"
) -> None:
    new = order.new
    key = claim_key(journal.run_id, new.started.conversation) if new else journal.claim_key
    journal.claim = claim = await journal.store.claim(key)
    try:
        await _drive_once(agent, journal, order, leaving, None)
    finally:
        await claim.release()
    await family.tell_parents(journal)


async def _drive_child(
    agent: Parts[Any], journal: Journal, limits: dict[str, Any], new: Started | None, parent: Driver
) -> None:
    assert parent.gate.leaving is not None
    agent.check_has_model()
    journal.claim = parent.journal.claim
    order = Order(New(new) if new else None, limits, explicit=True)
    await _drive_once(agent, journal, order, parent.gate.leaving, parent)
    await notify(agent, journal)


async def _drive_once(
    agent: Parts[Any],
    journal: Journal,
    order: Order,
    leaving: "asyncio.Future[bool]",
    parent: Driver | None,
) -> None:
    """Drive a run whose claim is held."""
    state, began = journal.state, time.monotonic()
    journal.overtaken = False
    try:
        with own_threads():
            created = order.new is not None and await create(agent, journal, order.new)
            if not created:
                await _catch_up(journal)
            await family.follow_parents(journal)
            journal.overtaken = False  # Whoever resumed the run before this claim is no rival.
            if state.ended or not (created or _has_work(agent, journal, order)):
                return
            # Counting a new run's first commit twice would end a child just before its parent.
            journal.clock_zero = began if created else began - state.seconds
            deadline = journal.clock_zero + order.limits.get("seconds", state.limits.seconds)
            lock = parent.gate.lock if parent else asyncio.Lock()
            gate = Gate(journal, agent.toolbox, agent.deps, deadline, leaving, lock)
            await _run(Driver(agent, gate, parent, _drive_child), order, created)
    finally:
        journal.claim = journal.clock_zero = None
        for observer in journal.observers if state.events else ():
            guarded(observer.release, state)


async def _run(driver: Driver, order: Order, created: bool) -> None:
    journal, state, gate = driver.journal, driver.state, driver.gate
    try:
        failure = None
        with suppress(Interrupted):
            failure = await _equip(driver)
        if not created:
            if not (failure or gate.left or gate.out_of_time):
                await _check_code(driver, order)
            await journal.stage(Resumed(limits=order.limits))
        if failure:
            await journal.append(failure)
        else:
            with suppress(Interrupted):
                await review_waits(driver)
        await loop(driver)
        stopped = order.stoppable and gate.leaving and gate.left and gate.leaving.result()
        interrupted = Halted(status="stopped", reason="interrupted")
        if await journal.append(interrupted, when=lambda: stopped and _would_go_on_unasked(state)):
            # A child that was driven by itself would be driven on by the recovery of its parent.
            for above in [] if driver.parent else list(family.lineage(journal))[1:]:
                await above.append(replace(interrupted, elapsed=None))
    except Exception:
        with suppress(Exception):  # What is staged may hold a reply that was paid for.
            await journal.append()
        raise


def _would_go_on_unasked(state: State) -> bool:
    return state.status == "running" or any(not item.needs_person for item in state.pending)


async def create(agent: Parts[Any], journal: Journal, new: New) -> bool:
    """Record a run's start, unless the same request has been recorded already."""
    state, started = journal.state, new.started
    agent.check_priced(started.limits["cost_usd"])
    await check_owner(journal.store, started)
    events = [started, *new.events]
    toolbox, text = agent.toolbox, agent.instructions
    known = isinstance(text, str) and started.tools is None and not toolbox.toolsets
    if journal.claim and known and not new.events:
        # What the model will be told is known already, so it can share this commit.
        events += filter(None, [configuration(agent, toolbox, str(text), state)])
    journal.clock_zero = time.monotonic() if journal.claim else None
    if await journal.append(*events, when=lambda: not state.events, files=new.files):
        return True
    journal.clock_zero = None
    check_same(state, new)
    return False


def check_same(old: State, new: New) -> None:
    """A repeated `run_id` must be a repeat of the same request."""
    narrowed = [] if new.started.tools is None else ["tools"]
    names = ("agent", "user", "direct", "conversation", "files", "sandbox", *narrowed)
    differing = [name for name in names if getattr(old.started, name) != getattr(new.started, name)]
    if new.started.untrusted and not old.started.untrusted:
        differing.append("untrusted")
    if not differing and new.events and isinstance(proposed := new.events[0], Proposed):
        first = old.turns[0].calls[0].proposal
        if (first.tool, _json_of(first.arguments)) != (proposed.tool, _json_of(proposed.arguments)):
            differing.append("tool or args")
    elif old.started.text != new.started.text:
        differing.append("text")
    if differing:
        raise UsageError(
            f"Run {old.started.run_id!r} exists with another value for {differing[0]}. "
            "Choose a new run_id."
        )


def _json_of(text: str) -> Any:
    with suppress(Invalid):
        return json.dumps(parse(text), sort_keys=True)
    return text


async def _catch_up(journal: Journal) -> None:
    """Read what is new, also in children whose process died before it told this run."""
    await journal.refresh()
    if journal.state.status != "waiting":
        return
    for call in list(journal.state.open_calls.values()):
        if call.stage == "delegated":
            await _catch_up(child := journal.child(call))
            if child.state.events:
                await family.note_child(journal, call)


def _has_work(agent: Parts[Any], journal: Journal, order: Order) -> bool:
    """Whether a driver could change anything. Resuming a run that just waits records nothing."""
    state, tools = journal.state, agent.toolbox.tools
    if any(each.state.interrupted for each in family.lineage(journal)) and not order.explicit:
        return False
    if order.limits or state.status != "waiting" or state.interrupted:
        return True
    return any(
        call.stage != "unknown_outcome" or call.tool not in tools or tools[call.tool].reconcile
        for call in state.waits_to_review()
    )


async def _check_code(driver: Driver, order: Order) -> None:
    """Refuse a run that this process cannot take on, before anything is recorded."""
    state = driver.state
    driver.agent.check_priced(order.limits.get("cost_usd", state.limits.cost_usd))
    if driver.agent.model is None and not state.started.direct:
        raise MissingCode(
            f"Run {driver.journal.run_id} was left alone, because this process's agent has no "
            "model. Use a process that has it."
        )
    await _require_code_below(driver.agent, driver.gate)


async def _require_code_below(agent: Parts[Any], gate: Gate) -> None:
    """For each call that would move now, in the run or in a run below it."""
    state, now = gate.state, clock.now()
    children = [call for call in state.waits_to_review() if call.stage == "delegated"]
    for call in (*state.movable_calls(), *children):
        if not (call.expired(now) or (call.in_doubt and call.effect == "write")):
            require_code(gate, call)
        if call.stage == "delegated" and (child := agent.child_for(call)):
            await (journal := gate.journal.child(call)).refresh()
            if not (journal.state.ended or call.withdrawn):
                await _require_code_below(child, Gate(journal, child.toolbox, child.deps))


async def _equip(driver: Driver) -> Halted | None:
    """Give the gate the tools that the run may use, or else say why the run fails."""
    agent, gate = driver.agent, driver.gate
    if not agent.toolbox.toolsets:
        gate.toolbox = await agent.toolbox_for(driver.journal)
        return None
    found, error = await gate.call(agent.toolbox_for, driver.journal)
    if isinstance(error, UsageError):
        raise error
    if isinstance(error, Unavailable):
        return Halted(status="failed", reason="model_unavailable", detail=str(error))
    if error:
        detail = f"Listing the tools raised {describe(error)}."
        return Halted(status="failed", reason="model_error", detail=detail)
    gate.toolbox, state = found, driver.state
    unrecorded = state.started.direct and state.tools is None
    if unrecorded and (record := found.records.get(state.turns[0].calls[0].tool)):
        # Record the tool as its server offers it now, so that a later change to it is noticed.
        await driver.journal.stage(Configured(tools=[record]))
    return None
