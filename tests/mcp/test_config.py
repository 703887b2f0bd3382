"""The mcpServers file, as people really save it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sureloop import Approval, UsageError
from sureloop.mcp import from_file
from sureloop.models import call
from sureloop.testing.provider import StandIn


@pytest.mark.parametrize(
    ("top", "encoding"),
    [("mcpServers", "utf-8-sig"), ("mcpServers", "utf-16"), ("servers", "utf-8")],
)
async def test_a_file_gives_working_servers(awkward, monkeypatch, caplog, top, encoding):
    monkeypatch.setenv("TOKEN", "t0ken")
    entry = {
        "type": "stdio",
        "command": awkward.command[0],
        "args": [*awkward.command[1:], "a b; é", 8080, "${UNSET_HERE:-fallback}"],
        "env": {"A": "${TOKEN}", "B": "${env:TOKEN}!", "C": "$TOKEN"},
        "cwd": None,
        "reads": ["look"],
        "autoApprove": ["send"],
        "timeoutSeconds": 90,
    }
    off = {"command": "${UNSET_HERE}", "disabled": True}
    file = awkward.folder / "mcp.json"
    text = json.dumps(
        {top: {"s": entry, "off": off}, "theme": "dark"}, indent=2, ensure_ascii=False
    )
    file.write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")

    (server,) = from_file(file)
    with server:
        tools = [(t.name, t.effect, t.approval, t.timeout) for t in await server.list_tools()]
    assert tools == [("s__look", "read", None, 90), ("s__send", "write", None, 90)]
    (start,) = awkward.notes("starts")  # So it ran in the file's folder.
    assert start["argv"] == ["a b; é", "8080", "fallback"]
    assert [start["env"][name] for name in "ABC"] == ["t0ken", "t0ken!", "$TOKEN"]
    assert "autoApprove" in caplog.text


@pytest.mark.parametrize("wrapper", ["%s", '{"editor.tabSize": 2, "mcp": %s,}'])
async def test_an_editors_file_may_have_comments_and_trailing_commas(awkward, wrapper):
    command, *args = map(json.dumps, [*awkward.command, "http://a/*b*/,]"])
    text = f"""{{  // Mine.
      "servers": {{
        /* "old": {{"command": "x"}}, */
        "s": {{"command": {command}, "args": [{", ".join(args)},],}},
      }},
    }}"""
    (file := awkward.folder / "mcp.json").write_text(wrapper % text, encoding="utf-8-sig")
    (server,) = from_file(file)
    with server:
        assert len(await server.list_tools()) == 2
    assert awkward.notes("starts")[0]["argv"] == ["http://a/*b*/,]"]


async def test_approval_options_for_a_server_and_for_one_tool(awkward):
    awkward.offer("look", "send", "pay")
    command, *args = awkward.command
    entry = {"command": command, "args": args, "reads": ["look"], "untrusted": True}
    entry["approval"] = {"quorum": 2}
    entry["toolOptions"] = {"pay": {"approval": {"editable": ["cents"]}, "untrusted": False}}
    (file := awkward.folder / "mcp.json").write_text(one(entry))
    (server,) = from_file(file)
    with server:
        assert [(t.approval, t.untrusted) for t in await server.list_tools()] == [
            (None, True),
            (Approval(quorum=2), True),
            (Approval(quorum=2, editable=["cents"]), False),
        ]


def test_the_command_line_makes_an_agent_of_a_file_and_approves_from_elsewhere(awkward):
    command, *args = awkward.command
    file = awkward.folder / "mcp.json"
    file.write_text(one({"command": command, "args": args, "reads": ["look"]}))
    (elsewhere := awkward.folder / "elsewhere").mkdir()
    with StandIn(call("s__look"), call("s__send"), "Sent it.") as provider:

        def sureloop(*words, cwd):
            command = [Path(sys.executable).with_name("sureloop"), *words, "--json"]
            env = {**os.environ, "OLLAMA_HOST": provider.url}
            done = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE)
            return json.loads(done.stdout)

        run = sureloop("run", "--mcp", "mcp.json", "-m", "ollama:x", "Send", cwd=awkward.folder)
        assert (run["status"], awkward.called()) == ("waiting", ["look"])
        run = sureloop("approve", run["id"], "--yes", cwd=elsewhere)
    assert (run["output"], awkward.called(), awkward.alive()) == ("Sent it.", ["look", "send"], 0)


def one(entry):
    return json.dumps({"mcpServers": {"s": entry}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "line 1, column 1"),
        ('{\n  // mine\n  "mcpServers": {“sk-secret”}}', "near line 3, .* straight double"),
        pytest.param("//" + " " * 200_000, "can have no comments", id="large with comments"),
        ('{"mcpServers": {"s": {}, /* again */ "s": {}}}', "'s' is given twice"),
        ("[]", 'no "mcpServers"'),
        ('{"mcpServers": {}}', "no server that is enabled"),
        ('{"mcpServers": {"s": {}, "s": {}}}', "'s' is given twice"),
        pytest.param("[" * 100_000, "cannot be read", id="deep"),
        pytest.param(" " * 10_000_001, "over 10,000,000 bytes", id="large"),
        (one({"command": "x", "approval": {"qourum": 2}}), 'approval.qourum: .*"quorum": 2'),
        (one({"command": "x", "approval": False}), 'approval: .*"quorum": 2'),
        (one({"command": "x", "approval": {"quorum": 0}}), "approval.quorum: .* 1"),
        (one({"command": "x", "quorum": 2}), "move 'quorum'"),
        (one("git"), "must be an object"),
        (one({}), 'either a "command" or a "url"'),
        (one({"command": "x", "args": "-v sk-secret"}), "'s', args: .* list"),
        (one({"command": "x", "env": {"K": "${UNSET_HERE}"}}), "env.K: .* UNSET_HERE is not set"),
        (one({"url": "example/sk-secret"}), "must start with http"),
        (one({"url": "http://x.invalid", "headers": {"K": "a\xa0sk-secret"}}), "'K' is not plain"),
        (one({"type": "sse", "url": "http://example.invalid"}), "streamable HTTP"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, text, message):
    file = tmp_path / "mcp.json"
    if text is not None:
        file.write_text(text)
    with pytest.raises(UsageError, match=f"mcp.json: .*{message}") as raised:
        from_file(file)
    assert "sk-secret" not in str(raised.value)
