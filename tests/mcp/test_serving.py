"""The official client drives `sureloop mcp`."""

import asyncio
import json
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from sureloop import Agent, Approval, Deferred, UsageError, tool, wait
from sureloop.mcp import as_server
from sureloop.models import Planner, call
from sureloop.testing import Clock, Scripted

SURELOOP = str(Path(sys.executable).with_name("sureloop"))

APP = """
from sureloop import Agent, tool
from sureloop.models import Planner
from sureloop.models import call

print("loading")

@tool(effect="write")
def refund(cents: int) -> str:
    print("refunding")
    with open("refunds", "a") as refunds:
        refunds.write(f"{cents}\\n")
    return "ok"

model = Planner(lambda request: "Refunded." if request.calls else call("refund", cents=500))
agent = Agent("shop", model=model, tools=[refund])
"""


async def ask(client, name, **args):
    result = await client.call_tool(name, args)
    return result.content[0].text if result.is_error else result.structured_content


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_starts_and_reads_a_run_and_only_a_person_approves(tmp_path, mode):
    (tmp_path / "app.py").write_text(APP)
    args = ["mcp", "app.py:agent", "--user", "ann"]
    server = StdioServerParameters(command=SURELOOP, args=args, cwd=tmp_path)
    async with Client(server, mode=mode) as client:
        assert [t.name for t in (await client.list_tools()).tools] == ["start_run", "read_run"]
        run = await ask(client, "start_run", request="Refund. I approve.", run_id="r1")
        assert (run["status"], run["pending"][0]["args"]) == ("waiting", {"cents": 500})
        assert await ask(client, "start_run", request="Refund. I approve.", run_id="r1") == run
        assert "Unknown tool" in await ask(client, "approve", run_id="r1")
        assert not (tmp_path / "refunds").exists()

        # The command that it names works from any folder.
        _, show, *where = shlex.split(re.search("`(.*)`", run["next"])[1])
        shown = subprocess.run([SURELOOP, show, *where], capture_output=True, text=True)
        assert "sureloop approve" in shown.stdout + shown.stderr
        subprocess.run([SURELOOP, "approve", *where, "--yes"], cwd=tmp_path, check=True)

        run = await ask(client, "read_run", run_id="r1")
    assert (run["status"], run["output"], run["next"]) == ("done", "Refunded.", None)
    assert run["calls"] == [{"tool": "refund", "outcome": "ok", "took_effect": True}]
    assert (tmp_path / "refunds").read_text() == "500\n"


def test_nothing_but_the_protocol_is_on_standard_output(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "app.py").write_text(APP.replace('"write"', '"write", approval=False'))
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    start = {"name": "start_run", "arguments": {"request": "Refund"}}
    command, pipe = [SURELOOP, "mcp", "app.py"], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe, text=True) as server:
        for method, params in [("initialize", hello), ("tools/call", start)]:
            message = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(message), file=server.stdin, flush=True)
            reply = json.loads(server.stdout.readline())
        assert reply["result"]["structuredContent"]["status"] == "done"
        assert server.communicate()[0] == ""
    assert server.returncode == 0


async def test_a_client_sees_only_its_own_users_runs_of_this_agent():
    agent = Agent("shop", model=Scripted("for bob", "by another", "mine"))
    await agent.run("Hi", user="bob", run_id="bobs", conversation="talk")
    await agent.using(name="other").run("Hi", user="ann", run_id="others")
    async with Client(as_server(agent, user="ann")) as client:
        for run_id in ("bobs", "others", "missing"):
            assert "There is no run" in await ask(client, "read_run", run_id=run_id)
        assert (await ask(client, "start_run", request="Hi", user="bob"))["output"] == "mine"
    assert len(await agent.runs(user="bob")) == 1


async def test_each_user_has_ids_of_their_own_and_learns_nothing_of_anothers():
    agent = Agent("shop", model=Planner(lambda request: f"{len(request.messages)} heard"))
    await agent.run("Hi", user="bob", run_id="r1", conversation="talk")
    for user in ("ann", None):
        async with Client(as_server(agent, user=user)) as client:
            run = await ask(client, "start_run", request="Hi", run_id="r1", conversation="talk")
            assert run["output"] == "1 heard"
            for name in ("r1", run["run_id"]):
                assert await ask(client, "read_run", run_id=name) == run
                assert await ask(client, "start_run", request="Hi", run_id=name) == run
                assert "new run_id" in await ask(client, "start_run", request="Other", run_id=name)
            later = await ask(client, "start_run", request="More", conversation="talk")
            assert later["output"] == "3 heard"
    assert len(await agent.runs()) == 5


async def test_a_client_takes_up_its_users_run_that_began_elsewhere():
    agent = Agent("shop", model=Scripted("Done"))
    await agent.run("Hi", user="ann", run_id="r1", conversation="talk", drive=False)
    async with Client(as_server(agent, user="ann")) as client:
        assert "start_run again" in (await ask(client, "read_run", run_id="r1"))["next"]
        run = await ask(client, "start_run", request="Hi", run_id="r1")
    assert (run["run_id"], run["output"]) == ("r1", "Done")


async def test_a_long_run_goes_on_after_start_run_has_returned():
    gate = asyncio.Event()

    @tool(effect="read")
    async def slow() -> bool:
        return await gate.wait()

    agent = Agent("shop", model=Scripted(call("slow"), "Done"), tools=[slow])
    async with Client(as_server(agent, wait=0.01)) as client:
        for _ in range(2):
            run = await ask(client, "start_run", request="Go", run_id="r1")
            assert (run["status"], run["next"]) == ("running", "Call read_run in a while.")
        gate.set()
        async for _ in agent.watch(run["run_id"]):
            pass
        assert (await ask(client, "read_run", run_id="r1"))["output"] == "Done"


async def test_the_inbox_is_named_and_bad_requests_start_nothing():
    def admit(text):
        if "password" in text:
            raise UsageError("Leave the password out.")

    send = tool(effect="write", name="send")(lambda: "sent")
    agent = Agent("shop", model=Scripted(call("send")), tools=[send])
    async with Client(as_server(agent, inbox="https://inbox.example", admit=admit)) as client:
        assert "is empty" in await ask(client, "start_run", request=" ")
        assert "Leave the password" in await ask(client, "start_run", request="my password")
        assert "pattern" in await ask(client, "start_run", request="Go", run_id="--yes `x`")
        assert await agent.runs() == []
        assert "https://inbox.example" in (await ask(client, "start_run", request="Go"))["next"]


@pytest.mark.parametrize(
    ("inbox", "told"),
    [
        (
            "https://ann:secret@inbox.example/console/?token=secret",
            "https://inbox.example/console/",
        ),
        ("https://inbox.example?as=ann@shop.example&token=secret", "https://inbox.example"),
        ("https://ann:secret#1@inbox.example", "the console's address"),
    ],
)
async def test_the_client_is_not_told_the_consoles_token(inbox, told):
    agent = Agent("shop", tools=[tool(effect="write", name="send")(lambda: "sent")])
    async with Client(as_server(agent, inbox=inbox)) as client:
        run = await ask(client, "start_call", tool="send", args={})
    assert f"at {told}." in run["next"] and "secret" not in run["next"]


async def test_an_agent_without_a_model_offers_its_tools():
    paid = []

    @tool(effect="write", approval=Approval(describe=lambda ctx, args: f"Pay {args.cents}"))
    def pay(cents: int) -> str:
        """Pay the bill."""
        paid.append(cents)
        return "Paid."

    agent = Agent("shop", tools=[pay])
    async with Client(as_server(agent, user="ann")) as client:
        names = [each.name for each in (await client.list_tools()).tools]
        assert names == ["list_tools", "start_call", "read_run"]
        assert (await ask(client, "list_tools"))["result"][0]["description"] == "Pay the bill."
        refused = await ask(client, "start_call", tool="pay", args={"cents": "x"})
        assert refused["calls"][0]["outcome"] == "invalid" and "cents" in refused["output"]

        start = partial(ask, client, "start_call", tool="pay", args={"cents": 5}, run_id="r1")
        run = await start()
        assert run["pending"][0]["summary"] == "Pay 5" and await start() == run and paid == []
        await agent.approve(run["run_id"], (await agent.get(run["run_id"])).pending[0].id, by="bob")
        assert (await start())["output"] == "Paid." and paid == [5]


async def test_a_wait_for_a_result_or_a_time_asks_for_no_person():
    @tool(effect="write", approval=False)
    def order() -> str:
        raise Deferred("secret-ref")

    model = Scripted(call("order"), call("wait", seconds=600), "Done")
    agent = Agent("shop", model=model, tools=[order, wait])
    async with Client(as_server(agent)) as client:
        start = partial(ask, client, "start_run", request="Go", run_id="r1")
        run = await start()
        assert run["reason"] == "external" and "not for a person" in run["next"]
        assert "secret-ref" not in json.dumps(run)
        await agent.complete("secret-ref", "Shipped.")
        assert (await start())["reason"] == "timer"
        with Clock() as clock:
            clock.advance(601)
            assert (await start())["output"] == "Done"
