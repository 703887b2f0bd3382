"""Calling `on_pending` at least once for each item that waits for a person.

The commit that makes a run wait also lists it as needing a notification, and only a `Notified`
event takes it off that list. So whatever fails or dies in between, `recover` finds it.
"""

import asyncio
from typing import Any

from sureloop import clock
from sureloop.concurrency import invoke
from sureloop.errors import RunBusy, SureloopError, log, safe_text
from sureloop.events import Notified
from sureloop.journal.index import notice_due_at, notice_key, unnotified
from sureloop.journal.journal import Journal
from sureloop.runtime import cache
from sureloop.runtime.parts import Parts
from sureloop.text import clean, shorten

MOMENT_SECONDS = 0.5  # For how long a run's caller waits for a notification.
TIMEOUT_SECONDS = 60
FAILURES_IN_A_ROW = 3  # After these the channel counts as down, and the other items wait too.

_deliveries: set["asyncio.Task[None]"] = set()


async def notify(agent: Parts[Any], journal: Journal, patience: float = MOMENT_SECONDS) -> None:
    """Deliver what is due. After `patience` seconds the delivery goes on in the background."""
    if agent.on_pending and _is_due(journal):
        task = asyncio.create_task(_deliver(agent, journal.run_id))
        _deliveries.add(task)
        task.add_done_callback(_deliveries.discard)
        await asyncio.wait([task], timeout=patience)
        await journal.refresh()
    waiting_children = [call for call in journal.state.delegations if call.items]
    for call in waiting_children if waiting_children and agent.notifying_children() else ():
        if child := agent.child_for(call):
            await journal.child(call).refresh()
            await notify(child, journal.child(call), patience=0)


async def wait_for_deliveries() -> None:
    loop = asyncio.get_running_loop()
    if tasks := [task for task in list(_deliveries) if task.get_loop() is loop]:
        await asyncio.wait(tasks)


def _is_due(journal: Journal) -> bool:
    due = notice_due_at(journal.state)
    return due is not None and due <= clock.now() and not journal.state.started.sandbox


async def _deliver(agent: Parts[Any], run_id: str) -> None:
    try:
        journal = await cache.take(agent.store, run_id, agent.observers)
        while _is_due(journal):
            claim = await agent.store.claim(f"the notifications of run {run_id}")
            try:
                await journal.refresh()
                if _is_due(journal):
                    await journal.append(await _call_for_each(agent, journal))
            finally:
                await claim.release()
            await journal.refresh()  # Whoever added an item meanwhile found the claim taken.
        if len(journal.state.events) > cache.SLOW_TO_READ:
            cache.keep(journal)
    except RunBusy:
        pass
    except SureloopError as error:
        log.warning("run=%s a notification could not be recorded: %s", run_id, error)


async def _call_for_each(agent: Parts[Any], journal: Journal) -> Notified:
    assert agent.on_pending is not None
    items, delivered, failures, problem = list(unnotified(journal.state)), [], 0, None
    # Starting further on each time keeps a few items that always fail from holding up the others.
    start = len(journal.state.failed_notices) * FAILURES_IN_A_ROW % len(items)
    run = await journal.snapshot()
    for item in items[start:] + items[:start]:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await invoke(agent.on_pending, run, item)
        except Exception as error:
            failures, problem = failures + 1, clean(shorten(safe_text(error), 500))
            log.warning("run=%s on_pending failed: %s", journal.run_id, problem)
            if failures == FAILURES_IN_A_ROW:
                break
        else:
            failures = 0
            delivered.append(notice_key(item))
    return Notified(items=tuple(delivered), error=problem)
