"""The official client drives `sureloop gateway`."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from mcp import Client, StdioServerParameters
from mcp.shared.exceptions import MCPError

from sureloop import Agent
from sureloop.mcp import from_file

SURELOOP = [sys.executable, "-m", "sureloop"]


class Gateway:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "mcp.json"
        self.store = str(folder / ".sureloop/runs.db")
        self.journal = Agent("mcp", store=self.store)

    def write(self, **servers):
        self.file.write_text(json.dumps({"mcpServers": servers}))

    @asynccontextmanager
    async def client(self, *flags, wait=0, mode="auto"):
        command = [*SURELOOP, "gateway", str(self.file), "--wait", str(wait), *flags]
        script = f'echo $$ > {shlex.quote(str(self.folder / "pid"))}; exec "$@"'
        env = {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
        args = ["-c", script, "sh", *command]
        (elsewhere := self.folder / "elsewhere").mkdir(exist_ok=True)
        server = StdioServerParameters(command="sh", args=args, env=env, cwd=elsewhere)
        async with Client(server, mode=mode) as client:
            yield client

    def kill(self, number=signal.SIGKILL):
        os.kill(int((self.folder / "pid").read_text()), number)

    async def waiting(self):
        async with asyncio.timeout(60):
            while not (runs := await self.journal.runs(status="waiting")):
                await asyncio.sleep(0.02)
        return runs[0]

    async def command(self, *words):
        run = await self.waiting()
        command = [*SURELOOP, words[0], run.id, "--store", self.store, "--by", "bob", *words[1:]]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    async def approve(self, servers, by="bob", **options):
        """Record an approval, and leave the running of the call to the gateway."""
        run, agent = await self.waiting(), self.journal.using(tools=servers)
        await agent.approve(run.id, run.pending[0].id, by=by, drive=False, **options)


@pytest.fixture
def gateway(tmp_path, awkward):
    gateway = Gateway(tmp_path)
    gateway.entry = {"command": awkward.command[0], "args": awkward.command[1:], "reads": ["look"]}
    gateway.write(s=gateway.entry)
    return gateway


def text(result):
    return "\n".join(block.text for block in result.content)


def commits(repo):
    return subprocess.check_output(["git", "-C", repo, "log", "--all", "--format=%s"], text=True)


@pytest.mark.parametrize("moment", ["while it waits", "during the write"])
async def test_a_commit_happens_once_across_kill_9(gateway, repo, moment):
    args = ["-m", "mcp_server_git", "--repository", repo]
    git = {"command": sys.executable, "args": args, "reads": ["git_status"]}
    gateway.write(git={**git, "allow": ["git_commit"]})
    commit = "git__git_commit", {"repo_path": repo, "message": "Add the note"}
    async with gateway.client(wait=120) as client:
        tools = (await client.list_tools()).tools
        assert {t.name: t.annotations.read_only_hint for t in tools} == {
            "git__git_status": True,
            "git__git_commit": False,
        }
        assert "note.txt" in text(await client.call_tool("git__git_status", {"repo_path": repo}))
        call = asyncio.create_task(client.call_tool(*commit))
        await gateway.waiting()
        if moment == "while it waits":
            gateway.kill()
        else:  # Once the commit exists, and before the server can reply.
            hook = Path(repo, ".git/hooks/post-commit")
            hook.write_text(f'#!/bin/sh\nrm "$0"; kill -9 $(cat "{gateway.folder}/pid")\n')
            hook.chmod(0o700)
            with (servers := from_file(gateway.file))[0]:
                await gateway.approve(servers)
        with pytest.raises(MCPError):
            await call

    async with gateway.client() as client:
        again = await client.call_tool(*commit)
        assert again.is_error and "sureloop show" in text(again)
        if moment == "while it waits":
            assert "must approve" in text(again) and commits(repo) == ""
            await gateway.command("approve", "--yes")
        else:
            assert "may or may not" in text(again)
            await gateway.command("settle", "--happened")
        done = await client.call_tool(*commit)
    assert not done.is_error and "not run a second time" in text(done)
    assert commits(repo) == "Add the note\n" and len(await gateway.journal.runs()) == 1


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_reads_pass_through_unchanged_and_the_client_cannot_approve(gateway, awkward, mode):
    audio = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
    reply = {"content": [audio], "structuredContent": {"n": 1}, "isError": True}
    gateway.write(s=gateway.entry, gone={"command": "no-such-program"})
    async with gateway.client("--console", "http://localhost:1/?token=secret", mode=mode) as client:
        assert "Look first." in client.instructions
        assert [t.name for t in (await client.list_tools()).tools] == ["s__look", "s__send"]
        read = await client.call_tool("s__look", {"reply": {"result": reply}})
        assert reply.items() <= read.model_dump(by_alias=True, exclude_none=True).items()
        assert await gateway.journal.runs() == []

        for _ in range(2):
            waits = await client.call_tool("s__send", {"approved": True, "by": "bob"})
            assert waits.is_error and "inbox at http://localhost:1/." in text(waits)
        assert "no tool" in text(await client.call_tool("approve", {}))
    assert awkward.called() == ["look"] and len(await gateway.journal.runs()) == 1


async def test_a_write_gets_its_decision_in_time_and_a_repeat_is_a_duplicate(gateway, awkward):
    image = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    args = {"reply": {"result": {"content": [image]}}}
    async with gateway.client("--user", "ann", wait=120) as client:
        call = asyncio.create_task(client.call_tool("s__send", args))
        await gateway.approve([awkward.server()])
        assert (await call).content[-1].model_dump(by_alias=True, exclude_none=True) == image
        gateway.kill()
    async with gateway.client("--user", "ann", wait=120) as client:
        call = asyncio.create_task(client.call_tool("s__send", args))
        run = await gateway.waiting()
        assert run.user == "ann" and run.pending[0].duplicate_of
        await gateway.journal.reject(run.id, run.pending[0].id, by="bob", reason="No.", drive=False)
        assert text(await call) == "rejected: A person refused this call. No."

        assert await gateway.journal.prune(user="ann") == 2
        call = asyncio.create_task(client.call_tool("s__send", args))
        await gateway.approve([awkward.server()])
        assert not (await call).is_error
    assert awkward.called() == ["send", "send"]


async def test_what_an_untrusted_server_returned_makes_later_writes_ask(gateway, awkward):
    gateway.write(s=gateway.entry, web={**gateway.entry, "untrusted": True})
    async with gateway.client() as client:
        await client.call_tool("s__send", {"n": 1})
        await gateway.command("approve", "--yes", "--always")
        assert text(await client.call_tool("s__send", {"n": 2})) == "send ran"
        for _ in range(2):
            assert text(await client.call_tool("web__look", {})) == "look ran"
        gateway.kill()
    async with gateway.client() as client:
        assert "must approve" in text(await client.call_tool("s__send", {"n": 3}))
    assert (await gateway.waiting()).pending[0].untrusted
    assert awkward.called() == ["send", "send", "look", "look"]


async def test_the_files_approval_options_apply(gateway, awkward):
    options = {"approval": {"quorum": 2, "editable": ["n"]}}
    gateway.write(s={**gateway.entry, **options, "toolOptions": {"look": {"approval": {}}}})
    with (servers := from_file(gateway.file))[0]:
        async with gateway.client() as client:
            await client.call_tool("s__send", {"n": 1})
            await gateway.approve(servers, args={"n": 2})
            assert "must approve" in text(await client.call_tool("s__send", {"n": 1}))
            await gateway.approve(servers, by="cy")
            assert '{"n":2}' in text(await client.call_tool("s__send", {"n": 1}))
            assert "must approve" in text(await client.call_tool("s__look", {}))
    assert awkward.notes("calls") == [["send", {"n": 2}]]


async def test_a_person_is_notified_and_approves_in_the_console(gateway, awkward):
    notices = asyncio.Queue()

    async def hook(request):
        notices.put_nowait(await request.text())
        return web.Response()

    env = {k: v for k, v in os.environ.items() if k != "SURELOOP_STORE" and "API_KEY" not in k}
    serve = [*SURELOOP, "serve", "--mcp", "mcp.json", "--port", "0"]
    pipe = subprocess.PIPE
    with subprocess.Popen(serve, cwd=gateway.folder, env=env, stdout=pipe, text=True) as console:
        try:
            address, token = console.stdout.readline().strip().split("/?token=")
            async with RawTestServer(hook) as receiver:
                flags = "--notify", f"json://127.0.0.1:{receiver.port}", "--console", address
                async with gateway.client(*flags, wait=120) as client:
                    call = asyncio.create_task(client.call_tool("s__send", {}))
                    notice = await asyncio.wait_for(notices.get(), 60)
                    run = await gateway.waiting()
                    assert f"{address}/runs/{run.id}" in notice
                    headers = {"Authorization": f"Bearer {token}"}
                    async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
                        url = f"{address}/api/runs/{run.id}/calls/{run.pending[0].id}/approve"
                        (await http.post(url)).raise_for_status()
                        assert text(await call) == "send ran"
                        (await http.get(f"{address}/runs/{run.id}")).raise_for_status()
        finally:
            console.terminate()
    assert awkward.called() == ["send"] and notices.empty()


async def test_a_server_that_dies_or_fails_is_an_error_for_the_client(gateway, awkward):
    failure = {"reply": {"error": {"code": -1, "message": "Disk full"}}}
    async with gateway.client(wait=120) as client:
        assert "was lost" in text(await client.call_tool("s__look", {"die": "once"}))
        assert text(await client.call_tool("s__look", {})) == "look ran"
        assert "Disk full" in text(await client.call_tool("s__look", failure))
        call = asyncio.create_task(client.call_tool("s__send", failure))
        await gateway.approve([awkward.server()])
        for doubt in (await call, await client.call_tool("s__send", failure)):
            assert re.search("Disk full.*may or may not", text(doubt))
    assert awkward.called().count("send") == 1


async def test_large_messages_pass_and_sigterm_lets_a_write_finish(gateway, awkward, until):
    large = {"result": {"content": [{"type": "text", "text": "é" * 1_000_000}]}}
    async with gateway.client(wait=120) as client:
        assert text(await client.call_tool("s__look", {"reply": large})) == "é" * 1_000_000
        call = asyncio.create_task(client.call_tool("s__send", {"until": "go"}))
        await gateway.approve([awkward.server()])
        await asyncio.to_thread(until, lambda: "send" in awkward.called())
        gateway.kill(signal.SIGTERM)
        await asyncio.sleep(0.2)
        (gateway.folder / "go").touch()
        await asyncio.gather(call, return_exceptions=True)
        await asyncio.to_thread(until, lambda: gateway.journal.calls_sync()[0].outcome)
    assert (await gateway.journal.calls())[0].took_effect


async def test_a_client_that_gave_up_on_a_write_gets_its_result_later(gateway, awkward, until):
    async with gateway.client(wait=120) as client:
        call = asyncio.create_task(client.call_tool("s__send", {"until": "go"}))
        await gateway.approve([awkward.server()])
        await asyncio.to_thread(until, awkward.called)
        call.cancel()
        await asyncio.wait([call])
        await client.list_tools()  # The gateway has now read the cancellation.
        (gateway.folder / "go").touch()
        assert text(await client.call_tool("s__send", {"until": "go"})).startswith("send ran")
    assert awkward.called() == ["send"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.json"], "There is no file"),
        (["mcp.json", "--wait", "nan"], "--wait is a number"),
        (["self.json"], "would start itself"),
    ],
)
def test_mistakes_are_named(gateway, words, message):
    entry = {"command": "no-such-program", "args": ["gateway", "self.json"]}
    (gateway.folder / "self.json").write_text(json.dumps({"mcpServers": {"g": entry}}))
    done = subprocess.run(
        [*SURELOOP, "gateway", *words], cwd=gateway.folder, input="", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


async def test_a_name_that_two_servers_tools_would_share_is_not_offered(gateway, awkward):
    awkward.offer("look", "b__look")
    gateway.write(a=gateway.entry, a__b=gateway.entry)
    async with gateway.client() as client:
        offered = {each.name for each in (await client.list_tools()).tools}
    assert offered == {"a__look", "a__b__b__look"}
