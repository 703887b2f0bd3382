"""What a collector receives."""

import asyncio
import json
import random
import subprocess
import sys
from functools import partial

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import get_current_span

from sureloop import Agent, Context, Handoff, Limits, NotFound, Unavailable, ask_person, tool
from sureloop.errors import ModelError
from sureloop.models import Planner, call
from sureloop.testing import Scripted
from sureloop.testing.provider import StandIn
from sureloop.tracing import OTLP, Braintrust


@tool(effect="read")
async def look(ctx: Context) -> str:
    if ctx.attempt == 1:
        raise Unavailable("busy")
    return "found"


@tool(effect="write")
async def send() -> str:
    return "sent"


@pytest.fixture
def tracer():
    tracer = OTLP()
    yield tracer
    tracer.flush(60)


def agent(tracer, *replies, tools=(look, send), name="a"):
    return Agent(name, model=Scripted(*replies), tools=tools, on_event=tracer)


def outline(text):
    return [line[8:] for line in text.splitlines() if line.strip()]


async def test_runs_steps_requests_attempts_and_waits(backend, tracer):
    with StandIn(call("look"), [call("nope"), call("look", x=1)], call("send"), "Done") as provider:
        model = provider.model("chat", price=(1, 2))
        a = Agent("a", model=model, tools=[look, send], on_event=tracer)
        run = await a.run("Go", conversation="talk")
        run = await a.approve(run.id, run.pending[0].id, by="bob")
    assert tracer.flush(60)
    provider_name, _, name = model.name.partition(":")
    assert backend.tree() == outline(f"""
        invoke_agent a
          step 1
            chat {name}
            execute_tool look !unavailable
            execute_tool look
          step 2
            chat {name}
            execute_tool ? !unknown_tool
            execute_tool look !invalid
          step 3
            chat {name}
            wait approval
          invoke_agent a
            step 3
              execute_tool send
            step 4
              chat {name}
    """)
    chat = backend.named(f"chat {name}")[0]
    assert chat.kind == 3 and chat.end > chat.start
    assert chat.about.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", provider_name),
        ("gen_ai.request.model", name),
        ("gen_ai.conversation.id", "talk"),
        ("gen_ai.usage.input_tokens", 10),
        ("gen_ai.usage.output_tokens", 5),
        ("sureloop.run.id", run.id),
    }
    assert chat.about["sureloop.cost_usd"] == pytest.approx(20e-6)
    first, last = backend.named("invoke_agent a")
    assert (first.about["sureloop.reason"], last.about["sureloop.status"]) == ("approval", "done")
    assert last.about["sureloop.run.cost_usd"] == run.usage.cost_usd
    (wait,) = backend.named("wait approval")
    assert wait.about["sureloop.decision"] == "approved" and wait.end == last.start
    failed, retried = backend.named("execute_tool look")[:2]
    assert retried.about["sureloop.attempt"] == 2 and retried.start > failed.end


async def test_a_failed_request_a_limit_and_a_cancel(backend, tracer):
    a = agent(tracer, ModelError("down", "model_unavailable"), "", call("send"))
    run = await a.run("Go", limits=Limits(steps=1))
    await a.resume(run.id)
    await a.resume(run.id, limits=Limits(steps=9))
    await a.cancel(run.id, by="bob")
    assert tracer.flush(60)
    assert backend.tree() == outline("""
        invoke_agent a !model_unavailable
          step 1
            chat !model_unavailable
          invoke_agent a !steps
            step 1 !unusable_reply
              chat scripted
          invoke_agent a
            step 2
              chat scripted
              wait approval
          invoke_agent a
    """)
    assert backend.named("invoke_agent a")[-1].about["sureloop.status"] == "cancelled"


async def test_children_are_a_tree_also_across_a_wait(backend, tracer):
    child = agent(None, call("send"), "Sent", name="child").as_tool("Sends")
    parent = agent(tracer, call("child", request="Send"), "Done", tools=[child])
    run = await parent.run("Go")
    await parent.approve(run.id, run.pending[0].id, by="bob")
    assert tracer.flush(60)
    assert backend.tree() == outline("""
        invoke_agent a
          step 1
            chat scripted
            execute_tool child
              invoke_agent child
                step 1
                  chat scripted
                  wait approval
                invoke_agent child
                  step 1
                    execute_tool send
                  step 2
                    chat scripted
          invoke_agent a
            step 1
              execute_tool child
            step 2
              chat scripted
    """)


async def test_it_nests_under_the_application_and_a_tools_own_spans_under_it(backend, tracer):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    span = provider.get_tracer("app").start_as_current_span

    @tool(effect="read")
    def blocking() -> None:
        with span("query"):
            pass

    @tool(effect="read")
    async def awaiting() -> None:
        await asyncio.sleep(0.01)
        with span("fetch"):
            pass

    with span("request"):
        calls = [call("awaiting"), call("blocking")]
        await agent(tracer, calls, "Done", tools=[blocking, awaiting]).run("Go")
        with span("afterwards"):
            pass
    assert tracer.flush(60)
    assert backend.tree() == outline("""
        request
          invoke_agent a
            step 1
              chat scripted
              execute_tool awaiting
                fetch
              execute_tool blocking
                query
            step 2
              chat scripted
          afterwards
    """)


async def test_concurrent_runs_are_separate_traces(backend, tracer):
    await asyncio.gather(*(agent(tracer, call("look"), "Done").run("Go") for _ in range(20)))
    assert tracer.flush(60)
    pairs = {(span.trace, span.about["sureloop.run.id"]) for span in backend.spans()}
    assert len(pairs) == len(dict(pairs)) == 20 and len(backend.spans()) == 20 * 7


async def test_a_queue_and_an_inbox_need_no_tracer_of_their_own(backend, tracer):
    worker = agent(tracer, call("send"), "Done")
    plain = worker.using(on_event=None)
    run = await worker.resume((await plain.run("Go", drive=False)).id)
    await plain.approve(run.id, run.pending[0].id, by="bob", drive=False)
    await worker.resume(run.id)
    assert tracer.flush(60)
    assert {"    wait approval", "    execute_tool send"} <= set(backend.tree())


@pytest.mark.parametrize("traced", [False, True])
async def test_a_run_cancelled_under_its_driver_is_exported_once(backend, tracer, traced):
    @tool(effect="read")
    async def stuck(ctx: Context) -> None:
        await (a if traced else a.using(on_event=None)).cancel(ctx.run_id, by="bob")
        await asyncio.Event().wait()

    a = agent(tracer, call("stuck"), tools=[stuck])
    assert (await a.run("Go")).status == "cancelled" and tracer.flush(60)
    assert backend.tree()[-1] == "    execute_tool stuck !interrupted"


async def test_a_run_that_is_not_sampled_stays_so(backend, tracer, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    unsampled = OTLP()
    a = agent(unsampled, call("send"), "Done")
    run = await a.run("Go")
    monkeypatch.delenv("OTEL_TRACES_SAMPLER")
    await a.using(on_event=tracer).approve(run.id, run.pending[0].id, by="bob")
    assert unsampled.flush(60) and tracer.flush(60) and backend.requests == []


@pytest.mark.parametrize("seed", range(25))
async def test_any_run_that_ends_is_one_whole_tree(backend, tracer, caplog, seed):
    dice = random.Random(seed)

    @tool(effect="write", repeatable=True, approval=lambda ctx, args: args.n < 0.5)
    async def risky(n: float) -> None:
        if error := dice.choice([None, OSError, NotFound, Handoff]):
            raise error

    def decide(request):
        calls = [call("risky", n=dice.random()), call("child", request=str(dice.random()))]
        calls += [call("nope"), call("ask_person", question="?"), call("risky", n=dice.random())]
        if dice.random() < 0.1:
            raise ModelError("down")
        return dice.choice(["Done", "", *(dice.sample(calls, n) for n in (1, 2, 3))])

    child = Agent("child", model=Planner(decide), tools=[risky, ask_person], limits=Limits(steps=3))
    a = child.using(name="a", tools=[*child.tools, child.as_tool("Helps")], on_event=tracer)
    run = await a.run("Go")
    for _ in range(12):
        item = dice.choice(run.pending or [None])
        if not item or run.status == "running":
            run = await a.resume(run.id, limits=Limits(steps=run.steps + 2))
            continue
        verbs = {
            "approval": dice.choice([a.approve, a.reject]),
            "unknown_outcome": partial(a.settle, happened=dice.random() < 0.5),
            "handoff": partial(a.answer, text="So"),
        }
        run = await verbs[item.kind](run.id, item.id, by="bob", drive=dice.random() < 0.7)
    run = await a.cancel(run.id, by="bob")
    assert tracer.flush(60) and "on_event raised" not in caplog.text
    lines = [line.strip() for line in backend.tree()]
    runs = [run, *run.children]
    assert sum(line.startswith("chat") and "!" not in line for line in lines) == sum(
        r.steps for r in runs
    )
    attempts = [span for span in backend.spans() if "sureloop.attempt" in span.about]
    assert len(attempts) == sum(c.attempts for r in runs for c in r.calls)


KILLED = """
import os, sys
from sureloop import Agent, tool
from sureloop.models import Planner
from sureloop.models import call
from sureloop.tracing import OTLP

tracer = OTLP()

@tool(effect="write", approval=False)
def send() -> None:
    tracer.flush(60)
    os.kill(os.getpid(), 9)

model = Planner(lambda request: "Done" if request.calls else call("send"))
agent = Agent("a", model=model, tools=[send], on_event=tracer)
run = agent.run_sync("Go", run_id="r")
if sys.argv[1:]:
    agent.settle_sync("r", run.pending[0].id, happened=True, by="bob")
tracer.flush(60)
"""


def test_one_trace_across_three_processes_and_a_kill(backend):
    commands = [[sys.executable, "-c", KILLED, *more] for more in ([], [], ["settle"])]
    assert [subprocess.run(command).returncode for command in commands] == [-9, 0, 0]
    assert backend.tree() == outline("""
        invoke_agent a
          step 1
            chat planner
            execute_tool send !interrupted
            execute_tool send !unknown
            wait unknown_outcome
          invoke_agent a
            step 2
              chat planner
    """)


@pytest.mark.parametrize("kind", [OTLP, Braintrust])
@pytest.mark.parametrize("content", [False, True])
async def test_content_needs_the_option_and_exceptions_and_keys_never_go(backend, kind, content):
    @tool(effect="read")
    def fetch(what: str) -> str:
        errors = {"a": NotFound("said-missing"), "b": OSError("hunter2"), "c": Handoff("said-ask")}
        if what in errors:
            raise errors[what]
        return "said-result"

    calls = [call("fetch", what=what) for what in ("a", "b", "c", "said-argument")]
    tracer = kind(content=True) if content else kind()
    with StandIn([*calls, call("said-name")], "said-answer") as provider:
        a = Agent(
            "a",
            model=provider.model("chat", api_key="sk-hunter2"),
            tools=[fetch, ask_person],
            instructions="said-instructions",
            on_event=tracer,
        )
        run = await a.run("said-request", user="said-user", metadata={"token": "hunter2"})
        await a.answer(run.id, run.pending[0].id, "said-reply", by="said-by")
    assert tracer.flush(60) and len(backend.named("execute_tool fetch")) == 4
    sent = b"".join(backend.bodies()).decode(errors="replace")
    said = "missing ask result argument name answer instructions request user reply by"
    assert [word for word in said.split() if (f"said-{word}" in sent) != content] == []
    assert "hunter2" not in sent and "bt-key" not in sent


async def test_large_content_stays_well_formed_linear_and_within_a_requests_limit(backend):
    @tool(effect="read")
    def page(n: int) -> str:
        return "😀" * 500_000

    tracer = OTLP(content=True)
    await agent(tracer, *(call("page", n=n) for n in range(15)), "Done", tools=[page]).run("Go")
    assert tracer.flush(60)
    sizes = [len(body) for body in backend.bodies()]
    assert max(sizes) < 10e6 < sum(sizes) < 15 * 2 * 410_000
    (message,) = json.loads(backend.named("chat scripted")[-1].about["gen_ai.input.messages"])
    assert "shortened" in message["parts"][0]["response"]


@pytest.mark.parametrize("instructions", ["Fixed.", lambda ctx: "Made for each step."])
async def test_a_models_own_spans_are_in_the_run_from_the_first_step(backend, tracer, instructions):
    current = []

    def reply(request):
        current.append(f"{get_current_span().get_span_context().trace_id:032x}")
        return "Done"

    await agent(tracer, reply).using(instructions=instructions).run("Go")
    assert tracer.flush(60)
    assert {span.trace for span in backend.spans()} == set(current)
    assert not get_current_span().get_span_context().is_valid
