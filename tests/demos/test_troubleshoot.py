import asyncio
from dataclasses import replace

import pytest

from sureloop import Limits
from sureloop.demos import troubleshoot
from sureloop.demos.troubleshoot import (
    PLAYBOOKS,
    Advice,
    classify_problem,
    decide,
    demo,
    get_playbook,
    trace,
)
from sureloop.models import Planner, ToolCall, call

NETWORK = "requests raises ConnectionError"
agent = troubleshoot.agent.using(store=":memory:")


async def hang(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "problem, category",
    [
        (NETWORK, "network"),
        ("ModuleNotFoundError: No module named 'socket_tools'", "imports"),
        ("TypeError: unsupported operand type(s) for +: 'int' and 'str'", "types"),
        ("An important loop gives the wrong total", "general"),
    ],
)
async def test_classifications(problem, category):
    assert classify_problem(problem) == category
    run = await agent.run(problem)
    assert run.result() == Advice(category=category, steps=get_playbook(category))


async def test_the_trace_has_step_numbers_and_action_names_alone():
    shown = demo.present(await agent.run(NETWORK))
    assert shown.split("\n\n")[0] == "Trace:\n1. classify_problem\n2. get_playbook\n3. finish"


@pytest.mark.parametrize(
    "mistake, outcomes",
    [
        pytest.param({"action": "finish"}, [], id="no action"),
        pytest.param(None, [], id="nothing at all"),
        pytest.param(ToolCall(7, ["network"]), [], id="malformed action fields"),
        pytest.param(ToolCall("get_playbook", '{"category": '), ["invalid"], id="broken JSON"),
        pytest.param(call("run_shell", command="ls"), ["unknown_tool"], id="unknown tool"),
        pytest.param(call("get_playbook", category="dns"), ["invalid"], id="invalid arguments"),
        pytest.param('{"category": "network", "steps": []}', [], id="invalid final answer"),
        pytest.param(
            Advice(category="network", steps=PLAYBOOKS["network"]), [], id="advice never fetched"
        ),
    ],
)
async def test_a_mistake_is_left_out_of_the_trace_and_three_stop_the_run(mistake, outcomes):
    once = Planner(lambda request: mistake if len(request.messages) == 1 else decide(request))
    run = await agent.using(model=once).run(NETWORK)
    assert [c.outcome for c in run.calls] == [*outcomes, "ok", "ok"]
    assert trace(run) == [(2, "classify_problem"), (3, "get_playbook"), (4, "finish")]

    run = await agent.using(model=Planner(lambda _: mistake)).run(NETWORK)
    assert (run.status, run.reason, trace(run)) == ("stopped", "invalid_replies", [])


async def test_advice_that_is_not_in_the_playbook_is_refused():
    invented = Advice(category="network", steps=["Turn off TLS checks."])
    planner = Planner(lambda request: invented if len(request.calls) == 2 else decide(request))
    run = await agent.using(model=planner).run(NETWORK)
    assert (run.reason, run.output) == ("invalid_replies", None)


async def test_the_step_budget_keeps_the_work():
    run = await agent.run(NETWORK, limits=Limits(steps=2))
    assert (run.status, run.reason, len(trace(run))) == ("stopped", "steps", 2)
    run = await agent.resume(run.id, limits=Limits(steps=3))
    assert trace(run)[2:] == [(3, "finish")]


async def test_a_planner_timeout():
    run = await agent.using(model=Planner(hang, timeout=0.01)).run(NETWORK)
    assert (run.status, run.reason) == ("failed", "model_unavailable")


async def test_a_tool_timeout():
    stuck = replace(classify_problem, execute=hang, timeout=0.01, retries=0)
    run = await agent.using(tools=[stuck, get_playbook]).run(NETWORK)
    assert {c.outcome for c in run.calls} == {"timeout"}
    assert (run.status, run.reason) == ("stopped", "repeats")


async def test_the_wall_clock_deadline():
    run = await agent.using(model=Planner(hang)).run(NETWORK, limits=Limits(seconds=0.05))
    assert (run.status, run.reason) == ("stopped", "seconds")
