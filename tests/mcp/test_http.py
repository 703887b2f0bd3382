"""Streamable HTTP, against a server built on the official SDK."""

import socket
import subprocess
import sys

import pytest

from sureloop import Agent
from sureloop.mcp import Server
from sureloop.models import call
from sureloop.testing import Scripted

SERVER = """
import os, socket, sys
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import InputRequiredResult
from starlette.responses import Response

server = MCPServer("shop", log_level="ERROR")

@server.tool()
def stock(item: str) -> dict[str, int]:
    return {item: 3}

@server.tool()
def order(die: bool) -> str:
    with open("orders", "a") as orders:
        orders.write("x")
    return os._exit(1) if die else "ordered"

@server.tool()
def confirm() -> InputRequiredResult:
    form = {"message": "Which shop?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"method": "elicitation/create", "params": form}
    return InputRequiredResult(input_requests={"q": question})

inner = server.streamable_http_app()

async def app(scope, receive, send):
    headers, chosen = dict(scope.get("headers", ())), inner
    if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right-key":
        chosen = Response(status_code=401)
    elif sys.argv[2] == "sessions" and headers.get(b"mcp-method") == b"server/discover":
        chosen = Response(status_code=400)  # As a server of the handshake era does.
    if b"mcp-session-id" in headers:
        open("had-a-session", "w").close()
    await chosen(scope, receive, send)

listener = socket.socket(fileno=int(sys.argv[1]))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


class Shop:
    def __init__(self, listener, folder, era):
        self.listener, self.folder, self.era = listener, folder, era
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"

    def start(self):
        fd = self.listener.fileno()
        command = [sys.executable, "-c", SERVER, str(fd), self.era]
        self.process = subprocess.Popen(command, pass_fds=[fd], cwd=self.folder)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(params=["stateless", "sessions"])
def shop(request, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shop = Shop(listener, tmp_path, request.param)
        shop.start()
        yield shop
        shop.stop()


async def test_reads_writes_a_restart_a_death_and_a_wrong_key(shop):
    with Server("shop", f"{shop.url}?key=wrong-key", headers={"X-Key": "wrong-key"}) as server:
        run = await Agent("a", model=Scripted(), tools=[server]).run("Go")
        assert "HTTP 401" in run.detail and "wrong-key" not in repr(run.events)

    key = {"Authorization": "Bearer right-key"}
    with Server("shop", shop.url, headers=key, reads=["stock"]) as server:
        stock = call("shop__stock", item="tea")
        orders = [call("shop__order", die=die) for die in (False, True)]
        agent = Agent("a", model=Scripted(stock, *orders, stock, "Done"), tools=[server])
        run = await agent.run("Go")
        shop.stop()
        shop.start()
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
        assert run.reason == "unknown_outcome" and "was lost" in run.pending[0].text
        shop.stop()
        shop.start()
        run = await agent.settle(run.id, run.pending[0].id, happened=True, by="bob")
    assert [c.result for c in run.calls] == [{"tea": 3}, "ordered", None, {"tea": 3}]
    assert (shop.folder / "orders").read_text() == "xx"
    assert (shop.folder / "had-a-session").exists() == (shop.era == "sessions")


@pytest.mark.parametrize("shop", ["stateless"], indirect=True)
@pytest.mark.parametrize(("reads", "outcome"), [(["confirm"], "error"), ([], "unknown")])
async def test_a_request_for_input_is_named(shop, reads, outcome):
    key, options = {"Authorization": "Bearer right-key"}, {"confirm": {"approval": False}}
    with Server("shop", shop.url, headers=key, reads=reads, options=options) as server:
        agent = Agent("a", model=Scripted(call("shop__confirm"), "Done"), tools=[server])
        (made,) = (await agent.run("Go")).calls
    assert made.outcome == outcome
    assert "asked for more input" in made.result and "Which shop?" in made.result


async def test_nothing_listening_fails_the_run_with_the_cause():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = Server("shop", f"http://127.0.0.1:{closed.getsockname()[1]}/mcp")
        run = await Agent("a", model=Scripted(), tools=[server]).run("Go")
    assert run.reason == "model_unavailable" and "nothing answered" in run.detail
