"""Very many runs: in one list, and at work at once."""

import asyncio
import copy
import dataclasses
import gc
import pickle
from collections import Counter

import pytest
from core.kit import Shop

from sureloop import Agent, Approval, File
from sureloop.models import ToolCall
from sureloop.runtime.pace import STEPS_PER_TURN
from sureloop.testing import Scripted, call


@pytest.fixture
def every_list_is_long(monkeypatch):
    monkeypatch.setattr("sureloop.runtime.runs.UNPACKED_EVENTS", 0)


async def varied_runs(store):
    """A waiting parent, an edited write, a rejected one, and a request with a file."""
    shop = Shop(store, approval=Approval(editable=["cents"]))
    child = shop.agent(call("refund", order="C"), "Refunded.", name="clerk")
    clerk = child.as_tool("Hand a refund to the clerk.")
    tools = [*shop.tools, clerk]
    await shop.agent(call("clerk", request="Refund C"), tools=tools).run(
        "go", metadata={"a": [None]}
    )
    overflow = ToolCall("look", '{"order": 1e999}')
    agent = shop.agent(overflow, call("look", order="missing"), call("refund", order="A"), "Done.")
    run = await agent.run("Refund A", user="ann", files=[File(b"a,b\n", "text/csv", "a.csv")])
    await agent.approve(run.id, run.pending[0].id, by="bob", args={"order": "A", "cents": 7})
    run = await agent.call("refund", {"order": "B"})
    await agent.reject(run.id, run.pending[0].id, by="bob", reason="Too late.")
    return agent


@pytest.mark.usefixtures("every_list_is_long")
@pytest.mark.parametrize(
    "use",
    [
        lambda run: run,
        lambda run: pickle.loads(pickle.dumps(run)),
        lambda run: run.report(),
        copy.deepcopy,
        dataclasses.asdict,
        dataclasses.replace,
    ],
    ids=["compare", "pickle", "report", "deepcopy", "asdict", "replace"],
)
async def test_the_runs_of_a_long_list_are_like_any_other(store, use):
    agent = await varied_runs(store)
    listed = await agent.runs()
    assert len(listed) == 3
    assert [use(run) for run in listed] == [use(await agent.get(run.id)) for run in listed]


@pytest.mark.usefixtures("every_list_is_long")
async def test_a_long_list_keeps_its_runs_after_they_are_deleted(store):
    agent = Shop(store).agent(call("look", order="A"), "Done.")
    run = await agent.run("go")
    [listed] = await agent.runs()
    await agent.delete(run.id)
    assert (listed.calls, listed.events) == (run.calls, run.events)
    with pytest.raises(AttributeError, match="outcome"):
        _ = listed.outcome


@pytest.mark.usefixtures("every_list_is_long")
async def test_a_long_list_gives_the_garbage_collector_few_objects_to_visit():
    agent = Agent("shop", tools=Shop().tools)
    for n in range(200):
        await agent.call("look", {"order": str(n)})
    await agent.runs(limit=1)  # Whatever is made on first use is not counted.
    gc.collect()
    before = len(gc.get_objects())
    listed = await agent.runs()
    gc.collect()
    assert len(gc.get_objects()) - before < 3 * len(listed)


async def test_runs_at_once_leave_the_event_loop_to_other_tasks_too():
    turn, requests_by_turn = 0, Counter()

    async def answer(request):
        requests_by_turn[turn] += 1
        return "Done."

    agent = Agent("shop", model=Scripted(*[answer] * 200))
    runs = asyncio.gather(*(agent.run("go") for _ in range(200)))
    while not runs.done():
        turn += 1
        await asyncio.sleep(0)
    assert [run.output for run in runs.result()] == ["Done."] * 200
    assert max(requests_by_turn.values()) <= 2 * STEPS_PER_TURN


async def test_runs_that_are_cancelled_in_a_crowd_hold_up_no_other():
    agent = Agent("shop", model=Scripted(*["Done."] * 200))
    tasks = [asyncio.create_task(agent.run("go")) for _ in range(200)]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks[::2]:
        task.cancel()
    await asyncio.wait(tasks)
    assert [task.result().output for task in tasks[1::2]] == ["Done."] * 100
