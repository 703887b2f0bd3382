"""One connection, servers that die, and no child left behind."""

import asyncio
import gc
import os
import signal
import subprocess
import sys

import pytest

from sureloop import Agent
from sureloop.mcp import Server
from sureloop.models import call
from sureloop.testing import Scripted

UNASKED = {"send": {"approval": False}}


def agent(server, *replies):
    return Agent("a", model=Scripted(*replies, "Done"), tools=[server])


async def test_runs_share_one_connection_at_once_and_across_event_loops(awkward, until):
    server = awkward.server(options=UNASKED)
    runs = [agent(server, call("s__send", until="open")) for _ in range(10)]
    together = asyncio.gather(
        *(a.run("Go") for a in runs[:8]), *(asyncio.to_thread(a.run_sync, "Go") for a in runs[8:])
    )
    await asyncio.to_thread(until, lambda: len(awkward.called()) == 10)
    (awkward.folder / "open").touch()
    assert {run.calls[0].outcome for run in await together} == {"ok"}
    assert len(awkward.notes("starts")) == 1


@pytest.mark.parametrize("flags", [(), ["--stubborn"]], ids=["alone", "its child holds the pipe"])
async def test_a_death_during_a_write_is_a_doubt_and_it_is_not_sent_again(awkward, flags):
    server = awkward.server(*flags, options=UNASKED, timeout=200)
    a = agent(server, call("s__send", die="once"), call("s__look"))
    run = await a.run("Go")
    assert run.reason == "unknown_outcome" and "was lost" in run.pending[0].text
    assert (await a.resume(run.id)).reason == "unknown_outcome"
    run = await a.settle(run.id, run.pending[0].id, happened=True, by="bob")
    assert (run.status, awkward.called()) == ("done", ["send", "look"])
    assert len(awkward.notes("starts")) == 2


@pytest.mark.parametrize(("die", "ending"), [("once", ("ok", 2)), ("always", ("unavailable", 3))])
async def test_a_death_during_a_read_is_retried(awkward, die, ending):
    (look,) = (await agent(awkward.server(), call("s__look", die=die)).run("Go")).calls
    assert (look.outcome, look.attempts) == ending


async def test_a_server_that_died_while_idle_leaves_nothing_in_doubt(awkward, until):
    def think(request):
        os.kill(awkward.notes("starts")[0]["pids"][0], signal.SIGKILL)
        until(lambda: not awkward.alive())
        return call("s__send")

    run = await agent(awkward.server(options=UNASKED), think).run("Go")
    assert (run.calls[0].outcome, awkward.called()) == ("ok", ["send"])


async def test_a_write_is_not_sent_to_a_server_that_is_stuck(awkward):
    def think(request):
        os.kill(awkward.notes("starts")[0]["pids"][0], signal.SIGSTOP)
        return call("s__send")

    run = await agent(awkward.server(options=UNASKED, timeout=4), think).run("Go")
    os.kill(awkward.notes("starts")[0]["pids"][0], signal.SIGCONT)
    assert (run.calls[0].outcome, awkward.called()) == ("unavailable", [])


def test_a_late_result_closes_the_doubt_of_a_timeout(awkward, until):
    a = agent(awkward.server(options=UNASKED, timeout=3), call("s__send", until="open"))
    run = a.run_sync("Go")
    assert run.reason == "unknown_outcome"
    (awkward.folder / "open").touch()
    until(lambda: a.get_sync(run.id).calls[0].via == "late")
    assert (a.resume_sync(run.id).status, awkward.called()) == ("done", ["send"])


@pytest.mark.parametrize(
    ("command", "options", "why"),
    [
        ("no-such-program --key hunter2hunter2", {}, "no program 'no-such-program'"),
        ("true", {"cwd": "/no/such/folder"}, "no folder"),
        ("true", {}, "did not answer as an MCP server"),
        ("sleep 100", {"start_timeout": 0.2}, "no answer in 0.2 s"),
    ],
)
async def test_a_server_that_cannot_start_fails_the_run_with_the_cause(command, options, why):
    run = await agent(Server("s", command, **options)).run("Go")
    assert run.status == "failed" and why in run.detail and "hunter2" not in run.detail


async def test_its_last_words_are_logged_without_its_keys_and_the_run_resumes(awkward, caplog):
    script = 'test -e mended && exec "$@"; printf "\\033[2Jbad token $TOKEN" >&2'
    command = ["sh", "-c", script, "sh", *awkward.command]
    with Server("s", command, cwd=awkward.folder, env={"TOKEN": "hunter2hunter2"}) as server:
        a = agent(server)
        run = await a.run("Go")
        assert "It said: \\x1b[2Jbad token ***" in caplog.text
        assert "bad token" not in run.detail
        (awkward.folder / "mended").touch()
        assert (await a.resume(run.id)).status == "done"


async def test_a_server_gets_only_the_variables_that_it_is_given(awkward, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    await agent(awkward.server(env={"MINE": "1"})).run("Go")
    env = awkward.notes("starts")[0]["env"]
    assert env["MINE"] == "1" and "OPENAI_API_KEY" not in env


def test_closing_or_dropping_a_server_stops_it(awkward, until):
    with awkward.server() as server:
        agent(server).run_sync("Go")
        assert awkward.alive()
    assert not awkward.alive()
    agent(server).run_sync("Go")
    assert awkward.alive()
    del server, awkward.servers[0]
    until(lambda: gc.collect() is not None and not awkward.alive())


PROGRAM = """
import asyncio, os, sys
from sureloop import Agent
from sureloop.mcp import Server
from sureloop.models import Planner
from sureloop.models import call

server = Server("s", sys.argv[2:], reads=["look"])
model = Planner(lambda request: "Done" if request.calls else call("s__look"))
agent = Agent("a", model=model, tools=[server])

async def ten():
    runs = await asyncio.gather(*(agent.run("Go") for _ in range(10)))
    assert {run.calls[0].outcome for run in runs} == {"ok"}

asyncio.run(ten())
if sys.argv[1] == "kill":
    os.kill(os.getpid(), 9)
if sys.argv[1] == "fork":
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    asyncio.run(ten())
"""


def program(awkward, ending, *flags):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", PROGRAM, ending]
    return subprocess.run(
        [*command, *awkward.command, *flags], cwd=awkward.folder, capture_output=True, text=True
    )


@pytest.mark.parametrize("flags", [(), ["--stubborn"]], ids=["polite", "stubborn"])
def test_the_program_ends_cleanly_with_no_child_left(awkward, flags):
    done = program(awkward, "exit", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert (len(awkward.notes("starts")), awkward.alive()) == (1, 0)


def test_no_child_outlives_kill_9_even_if_it_ignores_every_request_to_leave(awkward, until):
    assert program(awkward, "kill", "--stubborn").returncode == -9
    until(lambda: not awkward.alive())


def test_a_forked_child_has_its_own_server_and_leaves_its_parents_alone(awkward):
    done = program(awkward, "fork")
    assert done.returncode == 0, done.stderr
    assert (len(awkward.notes("starts")), awkward.alive()) == (2, 0)
