"""The loop. Starting and resuming are the same: read the run, do the one next thing, record it."""

from sureloop.driver import Driver, Interrupted
from sureloop.replies import ask_model, judge_answer
from sureloop.tools.execute import execute
from sureloop.tools.gates import admit


async def loop(driver: Driver) -> None:
    """Go on until an answer, a wait or a limit."""
    run = driver.state
    while run.status == "running" and not driver.leaving.done():
        try:
            if driver.out_of_time:
                await driver.stop_at("seconds")
            elif call := run.ungated():
                await admit(driver, call)
            elif calls := run.ready():
                await execute(driver, calls)
            elif reply := run.unjudged():
                await judge_answer(driver, reply)
            elif limit := run.limit_reached():
                await driver.stop_at(limit)
            else:
                await ask_model(driver)
        except Interrupted:
            continue
    await driver.record()  # Whatever is still staged.
