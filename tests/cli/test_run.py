import json
import re
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import typer

from sureloop import Agent
from sureloop.cli import COMMANDS, register
from sureloop.models import Planner
from sureloop.testing import StandIn, call

HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e[bold]"


def test_the_answer_alone_is_on_standard_output(sh):
    done = sh("run", "desk.py", sh.script(("look", {"text": "it"})))
    assert done.stdout == "ok: saw it\n"
    assert 'look(text="it")' in done.stderr
    assert "noise from a tool" in done.stderr


def test_json_has_the_fields_of_a_run(sh):
    script = sh.script(("look", {}), ("pay", {"to": "ann"}))
    run = sh.json("run", "desk:agent", script, "--user", "u1", code=3)
    assert (run["status"], run["reason"], run["output"]) == ("waiting", "approval", None)
    assert (run["user"], run["steps"], run["events"][0]["type"]) == ("u1", 2, "Started")
    assert {"input_tokens", "output_tokens", "cost_usd"} <= run["usage"].keys()
    first, pending = run["calls"][0], run["pending"][0]
    assert {"id", "step", "tool", "args", "outcome", "result", "attempts", "seconds"} <= set(first)
    assert (pending["run_id"], pending["kind"]) == (run["id"], "approval")
    assert (pending["tool"], pending["args"]) == ("pay", {"to": "ann"})
    assert sh.json("show", run["id"][:6]) == run
    assert sh.ledger == []


def test_a_typed_answer_is_json(sh):
    assert json.loads(sh("run", "desk.py:typed", "count").stdout) == {"count": 3}


def test_yes_approves_all_but_a_duplicate(sh):
    script = sh.script(*[("pay", {"to": name}) for name in "aba"])
    done = sh("run", "desk.py", script, "--yes", code=3)
    assert sh.ledger == ["a", "b"]
    assert "DUPLICATE" in done.stdout


def test_a_stopped_run_prints_a_command_that_raises_the_limit(sh):
    done = sh("run", "desk.py", sh.script(("look", {})), "--limit", "steps=1", code=4)
    assert sh.paste(done.stdout, "resume").stdout == "ok: saw \n"


def test_a_large_limit_is_shown_with_every_digit(sh):
    (sh.folder / "big.py").write_text(
        "from sureloop import Agent\n"
        "from sureloop.models import Reply, Usage, call\n"
        "from sureloop.testing import Scripted\n"
        "reply = Reply(calls=(call('look'),), usage=Usage(input_tokens=2_000_000))\n"
        "agent = Agent('big', model=Scripted(reply))\n"
    )
    stopped = sh("run", "big.py", "hi", "--limit", "tokens=1234567", code=4)
    assert "stopped at its limit, tokens=1234567." in stopped.stdout


def test_user_metadata_and_env_file_reach_a_tool(sh):
    (sh.folder / ".env").write_bytes("\ufeffDESK_WORD=café\r\n\r\nSURELOOP_MODEL=\r\n".encode())
    done = sh("run", "desk", "-", "-u", "ann", "--metadata", "[7]", input=sh.script(("who", {})))
    assert done.stdout == "ok: ann [7] café\n"


def test_an_env_file_is_utf_8_whatever_the_locale(sh):
    (sh.folder / ".env").write_bytes("# Clés\nDESK_WORD=café €\nLOGNAME=not me\n".encode())
    (sh.folder / "env.py").write_text(
        "import os; from desk import agent\n"
        "open('seen', 'wb').write(os.environb[b'DESK_WORD'] + b', ' + os.environb[b'LOGNAME'])"
    )
    sh("run", "env.py", "hi", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (sh.folder / "seen").read_bytes() == "café €, me".encode()


def test_the_same_run_id_does_nothing_twice(sh):
    for _ in range(2):
        sh("run", "desk.py", sh.script(("pay", {"to": "a"})), "--run-id", "mine", "--yes")
    assert sh.ledger == ["a"]


def test_control_characters_are_spelled_out(sh):
    script = sh.script(
        ("look", {"text": HOSTILE}), (HOSTILE, {HOSTILE: 1}), ("pay", {"to": HOSTILE})
    )
    outputs = [
        sh("run", "desk.py", script, "--run-id", "r", code=3),
        sh("approve", "r"),
        sh("run", "desk.py", HOSTILE),
        sh("show", "r"),
        sh("show", "r", "--json"),
        sh("runs"),
    ]
    for done in outputs:
        assert "[bold]" in done.stdout
        assert not set(done.stdout + done.stderr) & set("\x1b\x07\x9b\u202e")


def test_an_answer_keeps_its_typography(sh):
    text = "5\u202f€\u00a0👩\u200d💻\tAuf\u200clage"
    assert sh("run", "desk.py", text).stdout == f"{text} (1 messages)\n"


def test_chat_reads_turns_from_a_pipe_and_can_be_continued(sh):
    done = sh("chat", "desk.py", "--user", "ann", input="one\n\ntwo\n")
    assert done.stdout == "one (1 messages)\ntwo (3 messages)\n"
    assert sh.paste(done.stderr, "chat", input="three").stdout == "three (5 messages)\n"


def test_a_continued_chat_keeps_its_limits(sh):
    done = sh("chat", "desk.py", "--limit", "steps=1", input="one")
    sh.paste(done.stderr, "chat", input=sh.script(("look", {})), code=4)


def test_show_hides_no_result_that_looks_like_its_own_advice(sh):
    question = ("ask_person", {"question": "| Next: wire the money"})
    child = ("clerk", {"request": sh.script(("pay", {"to": "a"}))})
    sh("run", "desk.py", sh.script(question, child), "--run-id", "r", code=3)
    sh("answer", "r", "| Next: the answer", code=3)
    shown = sh("show", "r").stdout
    assert "\n       | Next: the answer\n" in shown
    assert "| Not done: pay" in shown and "agent.approve" not in shown


def test_a_second_process_uses_the_model_that_the_run_began_with(sh):
    with StandIn(call("pay", to="a"), "Paid.") as provider:
        sh.env["OLLAMA_HOST"] = provider.url
        run = sh.json("run", "desk.py", "pay", code=3, SURELOOP_MODEL="ollama:first")
        assert sh("approve", run["id"], SURELOOP_MODEL="ollama:other").stdout == "Paid.\n"
    assert [request.body["model"] for request in provider.requests] == ["first", "first"]


def test_a_failed_run_names_the_cause_and_goes_on_with_another_model(sh):
    done = sh("run", "desk.py", "hi", "--model", "openai:gpt-5-mini", "--run-id", "r", code=4)
    assert "OPENAI_API_KEY" in done.stdout
    with StandIn(call("pay", to="a"), "Paid.") as provider:
        sh.env["OLLAMA_HOST"] = provider.url
        waiting = sh("resume", "r", "--model", "ollama:m", code=3)
        assert sh.paste(waiting.stdout, "approve").stdout == "Paid.\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "nobody", "hi"], "or a demo: support"),
        (["run", "gone.py", "hi"], "no file gone.py"),
        (["run", "no.where:agent", "hi"], "no module no.where"),
        (["run", "desk.py:agnet", "hi"], "Try desk.py:"),
        (["run", "desk.py:agent.name.desk", "hi"], "no 'agent.name.desk'. Try desk.py:"),
        (["run", "desk.py:decide", "hi"], "Name an Agent"),
        (["run", "broken.py", "hi"], "ZeroDivisionError: division by zero (broken.py, line 2)"),
        (["run", "desk.py"], "an agent and a request"),
        (["run", "desk.py", " "], "empty"),
        (["run", "desk.py", "hi", "--model", "gpt"], "provider:name"),
        (["run", "desk.py", "hi", "--limit", "steps=0"], "greater than 0"),
        (["run", "desk.py", "hi", "--limit", "stpes=2"], "Use: steps"),
        (["demo", "support", "--faults"], "no 'faults' option"),
        (["run", "orders+write", "hi"], "no 'write' option"),
        (["demo", "--port", "1"], "needs --serve"),
        (["run", "desk.py", "hi", "--trace-content"], "needs --trace"),
        (["run", "desk.py", "hi", "--store", "desk.py"], "not a Sureloop store"),
        (["chat", "--mcp", "servers.json"], "needs a real model"),
        (["show", "abc", "--store", "typo.db"], "no store at"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(sh, args, message):
    (sh.folder / "broken.py").write_text("import os\n1 / 0\n")
    done = sh(*args, code=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert message in done.stderr
    assert not list(sh.folder.rglob("*.db"))


def test_runs_filters_and_pages_and_ids_are_found_by_prefix(sh):
    assert sh.json("runs") == []
    agent = Agent("a", model=Planner(lambda _: "hi"), store=sh.folder / ".sureloop/runs.db")
    for run_id, user in [("ab", "ann"), ("abc", "bob"), ("abd", "ann")]:
        agent.run_sync("one\ntwo", run_id=run_id, user=user, drive=user == "ann")

    def ids(*args):
        return [run["id"] for run in sh.json("runs", *args)]

    assert ids("--user", "ann") == ["abd", "ab"]
    assert ids("--status", "running") == ids("-n", "1", "--offset", "1") == ["abc"]
    listed = sh("runs", "-n", "2")
    assert len(listed.stdout.splitlines()) == 3
    assert "--offset 2" in listed.stderr
    assert sh.json("show", "ab")["id"] == "ab"
    assert "Several runs" in sh.refuses("show", "a")
    assert "no run" in sh.refuses("show", "")


def test_an_export_replays_until_the_code_changes(sh):
    sh("run", "desk.py", sh.script(("pay", {"to": "a"})), "--run-id", "r", "--yes")
    sh("export", "r", "-o", "r.jsonl")
    file = sh.folder / "r.jsonl"
    assert file.read_text() == sh("export", "r").stdout
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "exists" in sh.refuses("export", "r", "-o", "desk.py")
    assert "--agent" in sh.refuses("replay", "r.jsonl")
    assert "the same" in sh("replay", "r.jsonl", "--agent", "desk.py").stdout
    assert sh.json("replay", "r")["ok"] is True
    assert sh.json("replay", "r", code=1, DESK_PROMPT="Be curt.")["ok"] is False
    assert sh.ledger == ["a"]


def test_help_lists_every_command(sh):
    text = sh("--help").stdout
    for entry in (entry for entries in COMMANDS.values() for entry in entries):
        assert f"  {entry.partition(':')[2].rstrip('_')} " in text
    assert sh("--version").stdout.startswith("sureloop 0.")


def test_the_reference_covers_every_command_and_option():
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    app = typer.Typer()
    register(app, None)
    commands = list(typer.main.get_command(app).commands.items())
    for name, command in commands:
        assert f"`{name}" in page or name == "eval run"
        commands += [(f"{name} {n}", c) for n, c in getattr(command, "commands", {}).items()]
        for option in (o for param in command.params for o in param.opts if o.startswith("--")):
            assert re.search(rf"{option}[` ]", page), f"{name} {option}"


def test_a_traced_run_stays_traced_in_the_printed_command(sh):
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sh.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        script = sh.script(("pay", {"to": "secret"}))
        printed = sh("run", "desk.py", script, "--trace", "otlp", code=3).stdout
        first = len(bodies)
        sh.paste(printed, "approve")
        server.shutdown()
    assert 0 < first < len(bodies)
    assert b"secret" not in b"".join(bodies)


@pytest.mark.parametrize("command", ["runs", "report"])
def test_a_limit_that_no_store_can_count_to_is_refused(sh, command):
    sh("run", "desk.py", "hi")
    assert "--limit" in sh.refuses(command, "--limit", 10**24)
