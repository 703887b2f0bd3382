"""Guarantee 9: every run ends, names its limit and keeps its work."""

import asyncio
import itertools
import subprocess
import sys
import threading

import pytest
from core.kit import Shop, outcomes, told

from sureloop import Agent, Limits, NotFound, Unavailable, UsageError, tool
from sureloop.models import ModelError, Planner, Reply, Usage
from sureloop.testing import Scripted, call
from sureloop.testing.provider import Raw, StandIn

LOOK = call("look", order="A")


async def test_a_model_that_never_stops_is_stopped_and_can_be_resumed(store):
    endless = Planner(lambda request: call("look", order=str(len(request.calls))))
    agent = Shop(store).agent().using(model=endless, limits=Limits(steps=3, repeats=7))
    run = await agent.run("go")
    assert (run.status, run.reason, outcomes(run)) == ("stopped", "steps", ["ok"] * 3)
    assert "Limits(steps=...)" in repr(run)
    assert (await agent.resume(run.id)).steps == 3
    run = await agent.using(limits=Limits()).resume(run.id, limits=Limits(steps=5))
    assert (run.steps, run.limits.repeats) == (5, 7)


@pytest.mark.parametrize("limit", [{"tokens": 25}, {"cost_usd": 0.25}])
async def test_spending_overshoots_by_one_reply_at_most(limit):
    replies = [Reply(calls=(call("look", order=o),), usage=Usage(8, 2, 0.1)) for o in "ABC"]
    run = await Shop().agent(*replies).run("go", limits=Limits(**limit))
    assert (run.status, run.reason, run.usage.tokens) == ("stopped", *limit, 30)


async def test_a_cost_limit_needs_a_price():
    class Unpriced:
        def reply(self, request):
            return Reply("hi")

    agent = Agent("a", model=Unpriced())
    with pytest.raises(UsageError, match="no price is known for Unpriced"):
        await agent.run("go", limits=Limits(cost_usd=1))
    assert await agent.runs() == []
    assert (await agent.run("go")).output == "hi"


async def test_only_unusable_replies_in_a_row_stop_a_run():
    run = await Shop().agent("", call("x"), LOOK, " ", call("look"), 42).run("go")
    assert (run.status, run.reason, run.steps) == ("stopped", "invalid_replies", 6)


async def test_going_in_circles_stops_and_polling_does_not():
    other = call("look", order="B")
    run = await Shop().agent(LOOK, other, LOOK, other, LOOK, other).run("go")
    assert (run.status, run.reason) == ("stopped", "repeats")
    progress = itertools.count()

    @tool(effect="read")
    def poll() -> int:
        return next(progress)

    assert (await Shop().agent(*[call("poll")] * 6, "end", tools=[poll]).run("go")).status == "done"


@pytest.mark.parametrize("stuck", ["model", "tool", "backoff", "gate", "check"])
async def test_the_deadline_interrupts_anything(stuck):
    release = threading.Event()

    def hang_if(place, value):
        return release.wait() and value if stuck == place else value

    @tool(effect="read", retries=99, permit=lambda ctx, args: hang_if("gate", True))
    def work() -> str:
        if stuck == "backoff" and not release.is_set():
            raise Unavailable("busy")
        return hang_if("tool", "worked")

    model = Planner(lambda request: "end" if request.calls else hang_if("model", call("work")))
    agent = Agent("a", model=model, tools=[work], checks=[lambda *_: hang_if("check", None)])
    run = await agent.run("go", limits=Limits(seconds=0.2))
    release.set()
    assert (run.status, run.reason) == ("stopped", "seconds")
    assert (await agent.resume(run.id)).reason == "seconds"
    run = await agent.resume(run.id, limits=Limits(seconds=600))
    assert (run.status, outcomes(run)) == ("done", ["ok"])


async def test_waiting_for_a_person_is_not_driving_time():
    agent = Shop().agent(call("refund", order="A"), "end")
    run = await agent.run("go")
    await asyncio.sleep(0.3)
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    admitted, decided = (e for e in run.events if e.type in ("Admitted", "Decided"))
    waited = decided.at - admitted.at
    assert run.seconds < run.events[-1].at - run.events[0].at - waited + 0.15


async def test_a_write_that_the_deadline_interrupts_is_in_doubt(store):
    @tool(effect="write", approval=False)
    async def send() -> None:
        await asyncio.Event().wait()

    agent = Shop(store).agent(call("send"), tools=[send])
    run = await agent.run("go", limits=Limits(seconds=2))
    assert (run.status, run.reason, outcomes(run)) == ("waiting", "unknown_outcome", ["unknown"])
    run = await agent.settle(run.id, run.pending[0].id, happened=False, by="bob")
    assert (run.status, run.reason, outcomes(run)) == ("stopped", "seconds", ["error"])


@pytest.mark.parametrize(
    ("fault", "attempts", "outcome", "falls_back"),
    [
        (Unavailable("busy"), 2, "unavailable", True),
        (TimeoutError(), 2, "timeout", True),
        (KeyError(), 1, "error", True),
        (SystemExit(), 1, "error", True),
        (asyncio.CancelledError(), 1, "error", True),
        (NotFound("no"), 1, "not_found", False),
    ],
)
async def test_a_read_retries_what_is_temporary_then_falls_back(
    fault, attempts, outcome, falls_back
):
    async def read() -> str:
        raise fault

    plain = tool(effect="read", retries=1)(read)
    backed = tool(effect="read", retries=0, name="backed", fallback=lambda *_: "cached")(read)
    agent = Shop().agent([call("read"), call("backed")], "end", tools=[plain, backed])
    first, second = (await agent.run("go")).calls
    assert (first.outcome, first.attempts) == (outcome, attempts)
    assert (second.via == "fallback") == ("fallback: cached" in told(agent)[1]) == falls_back


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (ModelError("Down.", "model_unavailable"), "model_unavailable"),
        (ValueError("SECRET"), "model_error"),
        (Reply("I will not.", refusal=True), "refusal"),
        (ModelError("Too long.", "context_overflow"), "context_overflow"),
    ],
)
async def test_a_failed_model_leaves_a_resumable_run(store, fault, reason):
    agent = Shop(store).agent(fault, "end")
    run = await agent.run("go")
    assert (run.status, run.reason) == ("failed", reason)
    assert "SECRET" not in run.report()
    assert (await agent.resume(run.id)).output == "end"


@pytest.mark.parametrize("how", ["cancel", "task", "stream"])
async def test_a_started_write_finishes(store, how):
    started, release, ledger = asyncio.Event(), asyncio.Event(), []

    @tool(effect="write", approval=False)
    async def send(n: int) -> None:
        started.set()
        await release.wait()
        ledger.append(n)

    agent = Shop(store).agent([call("send", n=1), call("send", n=2)], tools=[send])
    stream = agent.stream("go", run_id="r")
    task = asyncio.ensure_future(anext(stream) if how == "stream" else agent.run("go", run_id="r"))
    await started.wait()
    if how == "cancel":
        assert (await agent.cancel("r", by="bob")).pending[0].kind == "unknown_outcome"
    elif how == "task":
        task.cancel()
    else:
        await task
        task = asyncio.ensure_future(stream.aclose())
    await asyncio.sleep(0.05)
    release.set()
    await asyncio.wait([task])
    run = await agent.get("r")
    assert (ledger, run.pending) == ([1], ())
    assert outcomes(run) == ["ok", "cancelled" if how == "cancel" else None]


@pytest.fixture(params=["own", "hosted"])
def silent(request):
    """A model that never replies, and the requests that it has had."""
    if request.param == "own":

        async def ponder(request):
            await asyncio.Event().wait()

        model = Scripted(ponder, ponder)
        yield model, model.requests
    else:
        with StandIn(then=Raw([b"{", b"}"], delay=60)) as provider:
            yield provider.model(), provider.requests


async def asked(requests):
    while not requests:
        await asyncio.sleep(0.01)


async def test_a_cancel_interrupts_the_model(store, silent):
    model, requests = silent
    agent = Agent("a", model=model, store=store)
    task = asyncio.create_task(agent.run("go", run_id="r"))
    await asked(requests)
    await agent.cancel("r", by="bob")
    assert (await task).status == (await agent.resume("r")).status == "cancelled"


async def test_a_caller_that_leaves_interrupts_the_model_and_frees_the_run(silent):
    model, requests = silent
    agent = Agent("a", model=model)
    task = asyncio.create_task(agent.run("go", run_id="r"))
    await asked(requests)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), (await agent.get("r")).status) == (True, "running")
    assert (await agent.using(model=Scripted("end")).resume("r")).output == "end"


async def test_the_deadline_interrupts_the_model(silent):
    run = await Agent("a", model=silent[0], limits=Limits(seconds=0.2)).run("go")
    assert (run.status, run.reason, run.steps) == ("stopped", "seconds", 0)


def test_ending_the_event_loop_interrupts_the_model(silent):
    model, requests = silent
    agent, tasks = Agent("a", model=model), []

    async def main():
        tasks.append(asyncio.create_task(agent.run("go", run_id="r")))
        await asked(requests)

    asyncio.run(main())
    assert agent.using(model=Scripted("end")).resume_sync("r").output == "end"


def test_blocking_tools_hold_up_neither_other_runs_nor_exit():
    program = """
import asyncio, threading
from sureloop import Agent, Agent, tool
from sureloop.models import Planner
from sureloop.models import call

everyone = threading.Barrier(100)

@tool(effect="read")
def meet() -> None:
    everyone.wait()

@tool(effect="read", timeout=0.1, retries=0)
def hang() -> None:
    threading.Event().wait()

steps = [call("meet"), call("hang"), "end"]
agent = Agent("a", model=Planner(lambda r: steps[len(r.calls)]), tools=[meet, hang])

async def main():
    runs = await asyncio.gather(*(agent.run("go") for _ in range(100)))
    print({tuple(c.outcome for c in run.calls) for run in runs})

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{('ok', 'timeout')}\n", "")


@pytest.mark.parametrize("bad", [{"steps": 0}, {"seconds": "5"}, {"step": 1}, {"steps": None}])
def test_a_bad_limit_is_named(bad):
    with pytest.raises(UsageError, match=f"Limits.{next(iter(bad))}"):
        Limits(**bad)
