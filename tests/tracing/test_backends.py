"""Braintrust's terms, and backends that are slow or dead."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider

from sureloop import Agent, SureloopError, UsageError, tool
from sureloop.models import Reply, Usage, call
from sureloop.testing import Scripted
from sureloop.tracing import OTLP, Braintrust, Row, from_name, outbox, send_experiment


@tool(effect="read")
def look(what: str) -> str:
    return "said-result"


def agent(tracer=None, name="a"):
    answer = Reply("said-answer", usage=Usage(10, 5, 0.25), model="openai:gpt")
    model = Scripted(call("look", what="said-argument"), answer)
    return Agent(name, model=model, tools=[look], on_event=tracer)


async def test_a_run_is_a_braintrust_trace(backend, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=other-key,Authorization=other-key")
    tracer = Braintrust("shop", content=True)
    await agent(tracer).run("said-request")
    assert tracer.flush(60)
    request = backend.requests[0]
    assert request.path == "/otel/v1/traces" and "other-key" not in str(request.headers)
    assert request.headers["authorization"] == "Bearer bt-key"
    assert request.headers["x-bt-parent"] == "project_name:shop"

    def own(name):
        about = backend.named(name)[0].about
        return {k[11:]: json.loads(v) for k, v in about.items() if k.startswith("braintrust.")}

    assert own("invoke_agent a") == {
        "span_attributes": {"type": "task"},
        "input_json": "said-request",
        "output_json": "said-answer",
    }
    assert own("execute_tool look")["input_json"] == {"what": "said-argument"}
    spent = {"prompt_tokens": 10, "completion_tokens": 5, "tokens": 15, "estimated_cost": 0.25}
    assert own("chat gpt") == {"span_attributes": {"type": "llm"}, "metrics": spent}


@pytest.mark.parametrize("nested", [False, True])
async def test_a_run_is_a_root_in_braintrust_unless_nested(backend, nested):
    tracer = Braintrust(nested=nested)
    with TracerProvider(shutdown_on_exit=False).get_tracer("app").start_as_current_span("request"):
        await agent(tracer).run("Go")
    assert tracer.flush(60)
    assert bool(backend.named("invoke_agent a")[0].parent) == nested


@pytest.mark.parametrize("key", ["", "bt-\nhunter2"])
async def test_a_missing_key_is_named_and_fails_no_run(backend, monkeypatch, caplog, key):
    monkeypatch.setenv("BRAINTRUST_API_KEY", key)
    with pytest.raises(UsageError, match="BRAINTRUST_API_KEY"):
        from_name("braintrust")
    tracer = Braintrust()
    for _ in range(2):
        assert (await agent(tracer).run("Go")).status == "done"
        assert not tracer.flush(60)
    assert caplog.text.count("BRAINTRUST_API_KEY") == 1 and "hunter2" not in caplog.text
    assert backend.requests == []


@pytest.mark.parametrize("kind", [OTLP, Braintrust])
async def test_runs_go_on_while_the_backend_hangs_and_the_queue_is_bounded(
    backend, monkeypatch, caplog, kind
):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 30)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
    backend.awake.clear()
    tracer = kind()
    await agent(tracer).run("Go")
    assert not tracer.flush(0) and backend.reached.wait(60)
    for _ in range(20):
        assert (await agent(tracer).run("Go")).status == "done"
    assert caplog.text.count("does not keep up") == 1
    backend.awake.set()
    assert not tracer.flush(60)
    assert 30 < len(backend.spans()) < 45


@pytest.mark.parametrize("status", [401, 503, None])
async def test_a_backend_that_refuses_or_hangs_up_fails_no_run(backend, monkeypatch, status):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.7")
    backend.status, tracer = status, OTLP()
    assert (await agent(tracer).run("Go")).status == "done"
    assert not tracer.flush(60)


PROGRAM = """
import os, sys
from sureloop import Agent
from sureloop.models import Planner

agent = Agent("a", model=Planner(lambda request: "Done"))
if sys.argv[1] != "none":
    from sureloop.tracing import from_name
    agent = agent.using(on_event=from_name(sys.argv[1]))
agent.run_sync("Go")
if sys.argv[2:] and (child := os.fork()):
    os.waitpid(child, 0)
else:
    print(agent.run_sync("Go").output)
"""


def program(*args):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *args], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Done\n") and "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("args", [["otlp"], ["braintrust"], ["otlp", "fork"]])
def test_exit_sends_what_is_left_once(backend, args):
    program(*args)
    assert len(backend.named("invoke_agent a")) == 2


def test_a_key_and_an_endpoint_alone_turn_nothing_on(backend):
    program("none")
    assert backend.requests == []


@pytest.mark.parametrize("name", ["otlp", "braintrust"])
def test_a_hanging_backend_does_not_keep_the_program_alive(backend, monkeypatch, name):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
    backend.awake.clear()
    assert "Some spans were not exported" in program(name)


def test_nor_does_a_dead_one(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
        assert "Some spans were not exported" in program("otlp")


@pytest.mark.parametrize("content", [False, True])
def test_an_eval_is_an_experiment(backend, content):
    child = agent(name="child").as_tool("Looks")
    parent = Agent("a", model=Scripted(call("child", request="Look"), "said-done"), tools=[child])
    rows = [
        Row("first", {"right": True, "clear": 0.5}, [parent.run_sync("said-request")], "said-so"),
        Row("second", {"right": None}, error="said-outage", metadata={"trial": 2}),
    ]
    url = send_experiment("v1", rows, project="shop", content=content, timeout=120)
    assert url == f"{backend.url}/app/org/p/shop/experiments/v1"
    assert "repo_info" not in json.loads(backend.bodies("/v1/experiment")[0])

    sent = {row["span_id"]: row for row in backend.rows()}
    assert {row["experiment_id"] for row in sent.values()} == {"e"}

    def path(row):
        above = [name for parent in row.get("span_parents") or () for name in path(sent[parent])]
        return [*above, row["span_attributes"]["name"]]

    by_path = {" > ".join(path(row)): row for row in sent.values()}
    first, second = by_path["first"], by_path["second"]
    assert (first["scores"], second["scores"]) == ({"right": 1, "clear": 0.5}, {"right": None})
    assert second["error"] and second["metadata"]["trial"] == 2
    nested = "first > invoke_agent a > step 1 > execute_tool child > invoke_agent child > step 2"
    assert by_path[f"{nested} > chat gpt"]["metrics"]["tokens"] == 15
    assert (b"said-" in b"".join(backend.bodies())) == content
    if content:
        assert first["input"] == {"case": "first", "requests": ["said-request"]}
        assert (first["output"], first["expected"]) == ("said-done", "said-so")


@pytest.mark.parametrize(("faulty", "status"), [("/login", 401), ("/logs3", 500)])
def test_a_refused_experiment_is_one_error(backend, monkeypatch, capfd, faulty, status):
    monkeypatch.setenv("BRAINTRUST_NUM_RETRIES", "0")
    backend.faulty, backend.status = faulty, status
    with pytest.raises(SureloopError, match="did not take all of v1"):
        send_experiment("v1", [Row("a", {"right": 1})], timeout=120)
    assert backend.reached.is_set() and capfd.readouterr() == ("", "")


def test_an_experiment_gives_up_on_a_hanging_backend(backend):
    backend.awake.clear()
    with pytest.raises(SureloopError, match="after 3 s"):
        send_experiment("v1", [Row("a", {"right": 1})], timeout=3)


SUITE = """
from sureloop import Agent
from sureloop.evals import Case
from sureloop.evals import Suite
from sureloop.models import Planner

agent = Agent("a", model=Planner(lambda request: "said-answer"))
suite = Suite("greetings", agent, [Case("said-request")])
"""


def test_the_command_line_sends_traces_and_experiments(backend, tmp_path):
    (tmp_path / "app.py").write_text(SUITE)

    def sureloop(*words):
        command = [Path(sys.executable).with_name("sureloop"), *words, "--trace", "braintrust"]
        subprocess.run(command, cwd=tmp_path, check=True)

    sureloop("eval", "app.py:suite")
    assert any("task_success" in row.get("scores", ()) for row in backend.rows())
    assert b"said-" not in b"".join(backend.bodies())
    sureloop("run", "app.py", "said-request", "--trace-content")
    assert backend.named("invoke_agent a")[0].about["braintrust.output_json"] == '"said-answer"'


def test_mistakes_are_named_before_anything_is_sent(backend):
    with pytest.raises(UsageError, match="Scale steps"):
        send_experiment("v1", [Row("a", {"steps": 3})])
    for row in (Row("a", {}, expected=object()), Row("a", {}, metadata={"at": object()})):
        with pytest.raises(UsageError, match="only JSON values"):
            send_experiment("v1", [row], content=True)
    with pytest.raises(UsageError, match="True or False"):
        OTLP(content="false")
    assert backend.requests == []


def test_a_missing_extra_is_named_for_either_backend():
    code = "import sys; sys.modules['opentelemetry'] = None; import sureloop.tracing"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert "[otel]" in last and "[braintrust]" in last
