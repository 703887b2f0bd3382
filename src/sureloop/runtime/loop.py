"""The loop. Starting and resuming are the same: read the run, do the one next thing, record it."""

import asyncio

from sureloop.events import Answered, Cancelled
from sureloop.gate.checks import admit
from sureloop.gate.execute import Execution
from sureloop.gate.gate import Interrupted
from sureloop.journal.call import CallState
from sureloop.runtime.children import delegate
from sureloop.runtime.driver import Driver
from sureloop.runtime.replies import ask_model, judge_answer


async def loop(driver: Driver) -> None:
    """Go on until an answer, a wait or a limit."""
    gate, journal, run = driver.gate, driver.journal, driver.state
    while run.status == "running" and not gate.left:
        try:
            if gate.out_of_time:
                await driver.stop_at("seconds")
            elif call := run.unchecked():
                await admit(gate, call)
            elif calls := run.ready():
                await execute(driver, calls)
            elif run.started.direct:
                call = run.turns[0].calls[0]
                await journal.append(Answered(output=call.result if call.outcome == "ok" else None))
            elif run.unread and run.started.parent:  # The user's words are for the parent's model.
                await journal.append(Cancelled(by=run.unread[0].by))
            elif reply := run.unjudged():
                await judge_answer(driver, reply)
            elif limit := run.limit_reached() or driver.spent():
                await driver.stop_at(limit)
            else:
                await ask_model(driver)
        except Interrupted:
            continue


async def execute(driver: Driver, calls: list[CallState]) -> None:
    """Take each call to an outcome or a wait. Several run together."""

    async def one(call: CallState) -> None:
        if call.stage != "delegated":
            await Execution(driver.gate, call).run()
        if call.stage == "delegated":
            await delegate(driver, call)

    if len(calls) == 1:
        return await one(calls[0])
    for error in await asyncio.gather(*map(one, calls), return_exceptions=True):
        if error:
            raise error
    return None


async def review_waits(driver: Driver) -> None:
    """End the waits that have run out, and the doubts that a service can now clear up."""
    for call in driver.state.waits_to_review():
        if call.stage == "delegated":
            await delegate(driver, call)
        else:
            await Execution(driver.gate, call).review_wait()
