"""The command, as a real process."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from console.shop import Client, eventually

from sureloop.concurrency import run_sync
from sureloop.lowlevel import read_run
from sureloop.stores import open_store

SURELOOP = str(Path(sys.executable).with_name("sureloop"))
APP = '''
import pathlib, time
from sureloop import Agent, Deferred, tool
from sureloop.models import Planner
from sureloop.models import call

def held(name):
    with open(name, "a") as log:
        log.write("x")
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "Done."

@tool(effect="write", approval=False)
def pay() -> str:
    """Pay."""
    return held("paid")

@tool(effect="read")
def look() -> str:
    """Look."""
    return held("looked")

@tool(effect="write", approval=False)
def transfer() -> str:
    """Transfer."""
    raise Deferred("T-1")

model = Planner(lambda request: "Done." if request.calls else call(request.text))
agent = Agent("app", model=model, tools=[pay, look, transfer])
'''
WEB = """
from contextlib import asynccontextmanager
from fastapi import FastAPI
from app import agent
from sureloop.console import Console

agent = agent.using(store="runs.db")

@asynccontextmanager
async def lifespan(app):
    await agent.run("look", run_id="first", drive=False)
    yield
    if {own_shutdown}:
        await agent.run("look", drive=False)

web = FastAPI(lifespan=lifespan)
Console(agent, drive=False).mount(web, "/agents")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SURELOOP_TOKEN", raising=False)
    Path("app.py").write_text(APP)


@contextmanager
def command(*args):
    with subprocess.Popen([SURELOOP, *args], stdout=subprocess.PIPE, text=True) as process:
        try:
            link = next(line for line in process.stdout if "/?token=" in line)
            url, _, token = link.strip().partition("/?token=")
            with Client(url, headers={"Authorization": f"Bearer {token}"}) as client:
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_streams_and_lets_a_started_write_finish(number):
    with command("serve", "app.py:agent", "--port", "0") as (process, client):
        assert client.base_url.host == "127.0.0.1"
        run = client.start("pay", "running")
        eventually(Path("paid").exists)
        with client.stream("GET", f"/api/runs/{run['id']}/events") as stream:
            lines = stream.iter_lines()
            assert any("Attempted" in line for line in lines)
            process.send_signal(number)
            assert "event: end" not in list(lines)  # Closed in good order, with the write open.
        assert process.poll() is None
        Path("go").touch()
        assert process.wait(60) == 0
    assert run_sync(read_run(open_store(), run["id"])).calls[0].outcome == "ok"


@pytest.mark.parametrize("own_shutdown", [False, True])
def test_a_clean_stop_of_the_users_server_leaves_one_whole_file(own_shutdown):
    Path("web.py").write_text(WEB.format(own_shutdown=own_shutdown))
    uvicorn = [sys.executable, "-m", "uvicorn", "web:web", "--port", "0"]
    with subprocess.Popen(uvicorn, stderr=subprocess.PIPE, text=True) as process:
        assert any("running on" in line for line in process.stderr)
        process.terminate()
        process.communicate()
    assert not Path("runs.db-wal").exists()
    Path("moved").mkdir()
    Path("runs.db").rename("moved/runs.db")
    assert run_sync(read_run(open_store("moved/runs.db"), "first")).status == "running"


def test_a_restart_after_a_kill_resumes_reads_and_doubts_writes(monkeypatch):
    monkeypatch.setenv("SURELOOP_TOKEN", "a-token-of-my-own")
    with command("serve", "app.py:agent", "--port", "0") as (_, client):
        assert client.headers["Authorization"] == "Bearer a-token-of-my-own"
        paying, looking = client.start("pay", "running"), client.start("look", "running")
        eventually(
            lambda: all(Path(n).exists() and Path(n).read_text() for n in ("paid", "looked"))
        )
    Path("go").touch()
    with command("serve", "app.py:agent", "--port", "0") as (_, client):
        client.until(looking, "done")
        assert client.until(paying, "waiting")["reason"] == "unknown_outcome"
    assert (Path("paid").read_text(), Path("looked").read_text()) == ("x", "xx")


def test_a_service_completes_a_call_with_the_callback_token(monkeypatch):
    monkeypatch.setenv("SURELOOP_CALLBACK_TOKEN", "a-token-for-the-bank")
    bank, done = {"Authorization": "Bearer a-token-for-the-bank"}, {"ref": "T-1", "result": "Sent."}
    with command("serve", "app.py:agent", "--port", "0") as (_, client):
        run = client.start("transfer")
        assert client.post("/api/complete", json=done).status_code == 403
        assert client.post("/api/complete", json=done, headers=bank).status_code == 200
        assert client.until(run, "done")["calls"][0]["result"] == "Sent."


def test_the_demo_opens_on_the_support_desk_and_a_viewer_reads_its_store():
    with command("demo", "--serve", "--model", "planner", "--user", "pat") as (_, client):
        assert "Cancel the subscription for jane@co.com" in client.get("/runs").text
        run = client.start("Cancel the subscription for jane@co.com")
        assert run["user"] == "pat"
    with command("serve", "--port", "0") as (_, client):
        assert "update_subscription" in client.get("/").text
        assert client.decide(run, "approve").status_code == 403


def test_several_agents_share_a_store_in_memory():
    with command("serve", "app.py", "troubleshoot", "--store", ":memory:", "--port", "0") as served:
        started = served[1].post("/api/runs", json={"text": "pip fails", "agent": "troubleshoot"})
        served[1].until(started.json(), "done")


def test_mistakes_get_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for args, says in [
            (["--store", "typo.db"], "There is no store"),
            (["app.py:agent", "--port", port], "Choose another --host or --port"),
            (["app.py:agent", "--allow-host", "["], "not a host name"),
            (["app.py:agent", "--host", "é..x"], "not a host name"),
        ]:
            done = subprocess.run([SURELOOP, "serve", *args], capture_output=True, text=True)
            assert (done.returncode, done.stderr.count("\n")) == (2, 1)
            assert says in done.stderr
