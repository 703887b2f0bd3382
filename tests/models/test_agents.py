"""Whole runs through each protocol, against the stand-in provider."""

import asyncio
import itertools
import json
import subprocess
import sys

import pytest
from models.oracle import PARAMS, fits
from models.support import PROTOCOLS
from pydantic import BaseModel

from sureloop import Agent, File, Limits, UsageError, tool
from sureloop.events import Shortened, TextDelta, TextDiscarded
from sureloop.models import Fallback, ToolCall, Usage, call
from sureloop.testing.provider import Raw, StandIn, Turn, error

KEY = "sk-proj-Zq81mVt0PxLr47uWbN3e"
OSLO = call("weather", city="Oslo")

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@tool(effect="read")
async def weather(city: str) -> str:
    """Look up the weather."""
    return f"Sunny in {city}." + " Still sunny." * 300


def agent_on(model, **options):
    return Agent("forecaster", model=model, tools=[weather], instructions="Be brief.", **options)


async def shown(agent):
    """What a listener is left showing, how often it had to start again, and the run."""
    text, discards = "", 0
    async for event in agent.stream("Weather?"):
        if isinstance(event, TextDelta):
            text += event.text
        elif isinstance(event, TextDiscarded):
            text, discards = "", discards + 1
    return text, discards, event


@each_protocol
async def test_a_streamed_run_that_breaks_and_is_cut_off(protocol):
    replies = [
        Turn(calls=[OSLO], cut_off=True),
        [ToolCall("weather", '{"city": "Os'), ToolCall("no such.tool")],
        [OSLO, call("weather", city="Rome")],
        Turn("It is raining", calls=[OSLO], broken=True, delay=0.02),
        "It is sunny.",
    ]
    with StandIn(*replies) as provider:
        text, _, run = await shown(agent_on(provider.model(protocol)))
    assert (run.status, run.output, text) == ("done", "It is sunny.", "It is sunny.")
    assert [c.outcome for c in run.calls] == ["invalid", "unknown_tool", "ok", "ok"]
    assert all(fits(got.body, PARAMS[protocol]) for got in provider.requests)


@each_protocol
async def test_text_arrives_before_the_reply_ends(protocol):
    with StandIn(Turn("word " * 10_000, delay=0.01)) as provider:
        agent = agent_on(provider.model(protocol))
        stream = agent.stream("Weather?", run_id="r")
        async for event in stream:
            if isinstance(event, TextDelta):
                break
        assert event.text.startswith("word ") and (await agent.get("r")).steps == 0
        await stream.aclose()


@pytest.mark.parametrize(("first", "second"), [*itertools.permutations(PROTOCOLS, 2)])
async def test_fallback_in_the_middle_of_a_run(first, second):
    thought, broken = Turn(calls=[OSLO], reasoning="Hm."), Turn("Rain", broken=True, delay=0.01)
    with StandIn(thought, broken) as a, StandIn(call("weather", city="Rome"), "Sun") as b:
        model = Fallback(a.model(first, "a", retries=0), b.model(second, "b"))
        text, _, run = await shown(agent_on(model))
    assert (run.output, text, len(run.calls)) == ("Sun", "Sun", 2)
    sent = json.dumps(b.requests[0].body)
    assert "Sunny in Oslo" in sent and thought.signature not in sent
    assert fits(b.requests[1].body, PARAMS[second])


PAYER = """
import sys
from sureloop import Agent, tool
from sureloop.models.strings import PROTOCOLS

@tool(effect="write")
def pay(cents: int) -> str:
    "Pay."
    return "Paid."

agent = Agent("payer", model=PROTOCOLS[sys.argv[1]]("m", sys.argv[2]), tools=[pay])
run = agent.run_sync("Pay", run_id="r")
if sys.argv[3] == "approve":
    run = agent.approve_sync("r", run.pending[0].id, by="bob")
print(run.status)
"""


@each_protocol
def test_signed_reasoning_goes_back_from_a_new_process(protocol):
    thought = Turn("Paying.", [call("pay", cents=5)], reasoning="It is owed.\n☀ ")
    with StandIn(thought, "Paid.") as provider:
        for verb, status in [("run", "waiting"), ("approve", "done")]:
            command = [sys.executable, "-c", PAYER, protocol, provider.url, verb]
            assert subprocess.check_output(command, text=True).strip() == status
    sent = json.dumps(provider.requests[1].body)
    assert thought.signature in sent and json.dumps(thought.reasoning) in sent
    assert sent.count("call_1_0") == 2


class Forecast(BaseModel):
    city: str
    degrees: int


@each_protocol
@pytest.mark.parametrize("tool_mode", ["native", "json"])
async def test_a_typed_answer_is_corrected_and_forces_no_tool(protocol, tool_mode):
    wrap = '{"answer": %s}' if tool_mode == "json" else "%s"
    answers = ['{"city": "Oslo", "degrees": "warm"}', '{"city": "Oslo", "degrees": 21}']
    with StandIn(*(wrap % answer for answer in answers)) as provider:
        agent = agent_on(provider.model(protocol, tool_mode=tool_mode), output=Forecast)
        text, discards, run = await shown(agent)
    assert run.output == (await agent.get(run.id)).output == Forecast(city="Oslo", degrees=21)
    assert (json.loads(text), discards) == (json.loads(answers[1]), 1)
    assert not any("tool_choice" in got.body for got in provider.requests)


@each_protocol
async def test_an_overflow_shortens_what_is_sent_and_not_the_journal(protocol):
    cities = iter(range(8))

    def small_window(got):
        if len(json.dumps(got.body)) > 14_000:
            return error(400, "prompt is too long: 9000 tokens > 4000 maximum")
        city = next(cities, None)
        return "Done" if city is None else call("weather", city=f"town {city}")

    with StandIn(then=small_window) as provider:
        run = await agent_on(provider.model(protocol)).run("Weather everywhere?")
    assert run.output == "Done"
    assert any(isinstance(event, Shortened) for event in run.events)
    assert [len(c.result) > 3000 for c in run.calls] == [True] * 8
    assert "Weather everywhere?" in json.dumps(provider.requests[-1].body)


@each_protocol
async def test_a_cost_limit(protocol):
    cities = itertools.count()
    with StandIn(then=lambda _: call("weather", city=str(next(cities)))) as provider:
        limits = Limits(cost_usd=0.05)
        with pytest.raises(UsageError, match="price"):
            await agent_on(provider.model(protocol), limits=limits).run("Weather?")
        assert not provider.requests
        run = await agent_on(provider.model(protocol, price=(1000, 2000)), limits=limits).run("Go")
    assert (run.status, run.reason, run.steps) == ("stopped", "cost_usd", 3)
    assert run.usage.cost_usd == pytest.approx(0.06)


@each_protocol
@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (error(401, f"Incorrect API key provided: {KEY}"), "model_error"),
        (error(404, f"No such model for {KEY}"), "model_error"),
        (Raw(f"<html>{KEY}</html>", 503, headers={"Retry-After": "0"}), "model_unavailable"),
        (Turn("No.", refusal=True), "refusal"),
    ],
)
async def test_a_failure_is_a_status_that_keeps_the_work_and_no_key(
    protocol, reply, reason, tmp_path
):
    with StandIn(OSLO, then=reply) as provider:
        agent = agent_on(provider.model(protocol, api_key=KEY), store=tmp_path / "runs.db")
        run = await agent.run("Weather?")
        assert (run.status, run.reason) == ("failed", reason)
        provider.replies.append("Sun")
        resumed = await agent.resume(run.id)
    assert (resumed.output, len(resumed.calls)) == ("Sun", 1)
    kept = b"".join(file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file())
    assert b"Weather?" in kept
    assert KEY[-8:] not in f"{kept} {run!r} {run.report()} {agent.model!r}"


async def test_the_run_deadline_interrupts_a_slow_model():
    with StandIn(Turn("Sun", delay=600)) as provider:
        agent = agent_on(provider.model(), limits=Limits(seconds=0.2))
        run = await asyncio.wait_for(agent.run("Weather?"), 120)
    assert (run.status, run.reason) == ("stopped", "seconds")


@each_protocol
async def test_a_conversation_goes_on_while_a_call_waits(protocol):
    @tool(effect="write")
    async def pay(cents: int) -> str:
        """Pay."""
        raise AssertionError("nobody approved this")

    with StandIn(Turn(calls=[call("pay", cents=5)], reasoning="Hm."), "Not yet.") as provider:
        agent = Agent("payer", model=provider.model(protocol), tools=[pay])
        assert (await agent.run("Pay", conversation="c")).status == "waiting"
        assert (await agent.run("Paid?", conversation="c")).output == "Not yet."


async def test_a_limit_that_no_reply_counts_towards_fails_the_run():
    with StandIn(then=Turn("Hi", usage=Usage())) as provider:
        agent = Agent("a", model=provider.model())
        run = await agent.run("go", limits=Limits(tokens=100))
        assert (run.reason, "reported no usage" in run.detail) == ("model_error", True)
        assert (await agent.resume(run.id, limits=Limits(tokens=None))).output == "Hi"


@each_protocol
async def test_a_repaired_call_is_recorded_as_read_and_a_call_in_text_is_not_run(protocol):
    as_text = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'
    wrapped = ToolCall("functions.weather", '{"arguments": {"city": "Oslo"}}')
    with StandIn(wrapped, as_text, "Hm.</think>Sunny.") as provider:
        text, _, run = await shown(agent_on(provider.model(protocol)))
    assert (run.output, text) == ("Sunny.", "Sunny.")
    assert [(c.tool, c.args, c.outcome) for c in run.calls] == [("weather", {"city": "Oslo"}, "ok")]


@each_protocol
async def test_a_runs_file_is_sent_at_every_step(protocol):
    with StandIn(OSLO, "Sunny.") as provider:
        scan = File(b"scan", "image/png")
        run = await agent_on(provider.model(protocol)).run("Weather here?", files=[scan])
    assert run.output == "Sunny."
    assert [json.dumps(got.body).count("c2Nhbg==") for got in provider.requests] == [1, 1]
