"""Edits, quorums, batches, single calls, later results, the audit trail and store upkeep."""

import csv
import io
import json
import signal
import subprocess
import sys
import time
from datetime import date, timedelta
from pathlib import Path

import pytest
from test_notify import receiving

from sureloop import Agent, Approval, Pending, tool
from sureloop.cli.session import Session
from sureloop.cli.status import Commands
from sureloop.models import call
from sureloop.testing import Scripted, StandIn

OFFICE, CHOICE = "desk.py:office", "[l]ater: "
TOMORROW = date.today() + timedelta(2)


def wire(cents, **more):
    return "wire", {"cents": cents, **more}


def start(sh, *replies, flags=(), code=3):
    return sh("run", OFFICE, sh.script(*replies), "--run-id", "r", *flags, code=code).stdout


def test_an_approval_shows_its_summary_values_sources_and_quorum(sh):
    script = sh.script(("inbox", {}), wire(9000, account="XB-6660")).replace("XB-", "\\u0058B-")
    shown = sh("run", OFFICE, script, code=3).stdout
    assert shown.index("Wire $90.00") < shown.index("cents    9000  (from the request)")
    assert 'account  "XB-6660"  (from inbox)' in shown
    assert "untrusted" in shown and "Needs 2 people. Approved by: nobody yet." in shown
    for _ in range(2):
        assert "Approved by: me." in sh.paste(shown, "approve", code=3).stdout
    sh.paste(shown, "approve", LOGNAME="you")
    assert sh.ledger == ["9000"]


def test_set_changes_only_editable_fields_and_keeps_text_as_text(sh):
    start(sh, wire(900))
    assert "cannot be edited" in sh.refuses("approve", "r", "--set", "account=mine")
    assert "refused" in sh.refuses("approve", "r", "--set", "cents=lots")
    assert "FIELD=VALUE" in sh.refuses("approve", "r", "--set", "cents")
    sh("approve", "r", "--set", "cents=800", "--set", "memo=007=true")
    assert sh.ledger == ["800 007=true"]


def test_an_edit_that_needs_more_people_gets_an_id_that_they_must_name(sh):
    first = start(sh, wire(900))
    second = sh("approve", "r", "--set", "cents=9000", code=3).stdout
    assert "has changed" in sh.paste(first, "approve", code=2, LOGNAME="you").stderr
    for _ in range(2):
        sh.paste(second, "approve", LOGNAME="you")
    assert sh.ledger == ["9000"]


def test_all_approves_what_waits_now_but_no_duplicate(sh):
    sh("run", OFFICE, sh.script(wire(3)), "--yes")
    start(sh, [wire(1), wire(2), wire(3)], wire(4))
    assert "DUPLICATE" in sh("approve", "r", "--all", code=3).stdout
    assert "only duplicates" in sh.refuses("approve", "r", "--all")
    sh("reject", "r", "--all", code=3)
    assert sorted(sh.ledger) == ["1", "2", "3"]


def test_always_covers_later_calls_of_a_tool_that_allows_it(sh):
    start(sh, wire(1), wire(2), ("pay", {"to": "a"}))
    sh("approve", "r", "--always", code=3)
    assert "no standing approval" in sh.refuses("approve", "r", "--always")
    assert sh.ledger == ["1", "2"]


def test_the_prompt_offers_edit_all_and_always(sh):
    terminal = sh.terminal("run", OFFICE, sh.script(wire(1), [wire(2), wire(3)], wire(4), wire(5)))
    for cents in ("lots", "10"):  # A refused edit is asked about again.
        terminal.expect("[e]dit the values, or al[w]ays")
        terminal.reply(CHOICE, "e")
        terminal.reply("New cents (Enter keeps it): ", cents)
        terminal.reply("New memo (Enter keeps it): ", "")
    terminal.expect("approve [a]ll 2")
    terminal.reply(CHOICE, "a")
    terminal.expect("Wire $0.03")
    terminal.reply("Approve all 2? [y]es / [n]o: ", "y")
    terminal.reply(CHOICE, "w")
    assert (terminal.wait(), sorted(sh.ledger)) == (0, ["10", "2", "3", "4", "5"])


def test_an_mcp_tool_can_be_approved_for_a_whole_chat_unless_the_file_says_otherwise(sh):
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("send", "sell")]
    (sh.folder / "tools.json").write_text(json.dumps(tools))
    server = {
        "command": sys.executable,
        "args": ["-S", str(Path(__file__).parents[1] / "mcp/awkward.py")],
        "toolOptions": {"sell": {"approval": {"standing": False}}},
    }
    (sh.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"s": server}}))
    chat = "chat", "desk.py", "--mcp", "mcp.json", "--conversation", "c"
    first = sh.json(*chat, input=sh.script(("s__send", {"n": 1})), code=3)
    sh("approve", first["id"], "--always")
    second = sh.json(*chat, input=sh.script(("s__send", {"n": 2}), ("s__sell", {})), code=3)
    assert (second["calls"][0]["outcome"], second["pending"][0]["standing"]) == ("ok", False)


def test_nobody_is_asked_twice_for_a_quorum(sh):
    terminal = sh.terminal("run", OFFICE, sh.script(wire(9000)))
    terminal.reply(CHOICE, "y")
    assert (terminal.wait(), terminal.text.count(CHOICE), sh.ledger) == (3, 1, [])


def test_call_takes_one_call_through_the_gate_with_no_model(sh):
    sh.env["SURELOOP_MODEL"] = "ollama:unused"
    assert sh("call", "desk.py:no_model", "look").stdout == "saw \n"
    command = "call", "desk.py:no_model", "wire", '{"cents": 5}', "--run-id", "r"
    assert sh.paste(sh(*command, code=3).stdout, "approve").stdout == "wired\n"
    assert (sh(*command).stdout, sh.ledger) == ("wired\n", ["5"])
    refused = sh("call", "desk.py:no_model", "wire", "-", input='{"cents": "5"}', code=4)
    assert "wire ended as invalid" in refused.stdout
    assert "nothing to score" in sh.refuses("eval", "add", "r")
    for arguments in ("[1]", "{cents: 5}"):
        assert "JSON object" in sh.refuses("call", "desk.py:no_model", "wire", arguments)
    assert "no model" in sh.refuses("run", "desk.py:no_model", "hi", SURELOOP_MODEL="")


def test_show_gives_no_answer_for_a_call_that_did_not_succeed(sh):
    sh("call", "desk.py:no_model", "wire", '{"cents": "5"}', "--run-id", "r", code=4)
    shown = sh("show", "r").stdout
    assert "done, but wire ended as invalid" in shown and "Answer" not in shown


def test_a_case_leaves_out_the_turns_that_had_no_model(sh):
    sh("call", "desk.py", "pay", '{"to": "a"}', "--conversation", "c", "--yes")
    sh("run", "desk.py", "hi", "--conversation", "c", "--run-id", "r")
    sh("eval", "add", "r")
    assert "pay" not in (sh.folder / "cases.jsonl").read_text()


def test_complete_gives_a_deferred_call_its_result(sh):
    shown = start(sh, ("order", {"ref": "a 1"}), ("order", {"ref": "b"}))
    assert "waiting (external)" in shown and "sureloop complete 'a 1'" in shown
    assert "nobody" in sh.refuses("complete", "nobody")
    for _ in range(2):
        sh("complete", "a 1", '{"id": 7}', code=3)
    assert "already completed" in sh.refuses("complete", "a 1", "--error", "Bounced.")
    answer = sh("complete", "b", "--error", "Bounced.").stdout
    assert (answer, sh.ledger) == ("ok: {'id': 7}; error: Bounced.\n", ["a 1", "b"])


def test_complete_keeps_text_as_text_and_refuses_a_result_that_does_not_fit(sh):
    start(sh, ("order", {"ref": "a"}), ("transfer", {"ref": "b"}))
    assert "return type of order" in sh.refuses("complete", "a", "1042")
    sh("complete", "a", "{}", code=3)
    assert sh("complete", "b", "10.50").stdout == "ok: {}; ok: 10.50\n"


def test_a_timer_is_woken_by_a_person_or_when_it_is_due(sh):
    shown = start(sh, ("wait", {"days": 3}), ("wait", {"seconds": 2}))
    assert "waiting (timer)" in shown and "wakes in 3 days" in shown
    assert sh.json("recover") == []
    sh.paste(shown, "wake", code=3)
    time.sleep(2)
    assert [run["status"] for run in sh.json("recover")] == ["done"]


def test_a_terminal_waits_for_a_short_timer(sh):
    assert sh.terminal("run", OFFICE, sh.script(("wait", {"seconds": 1}))).wait() == 0


def test_steer_withdraws_the_call_that_waits(sh):
    shown = start(sh, wire(900))
    sh("steer", "r", "No, I meant 800")
    sh.paste(shown, "approve", code=2)
    assert (sh.json("show", "r")["calls"][0]["outcome"], sh.ledger) == ("skipped", [])


def test_typing_in_a_chat_steers_a_run_that_waits(sh):
    sh("chat", OFFICE, input=f"{sh.script(wire(900))}\nNo, I meant 800\n")
    terminal = sh.terminal("chat", OFFICE)
    terminal.reply("\n> ", sh.script(wire(900)))
    terminal.reply(CHOICE, "yse")
    terminal.reply(CHOICE, "No, I meant 800")
    terminal.reply("\n> ", "exit")
    assert terminal.wait() == 0
    assert [run["status"] for run in sh.json("runs")] == ["done", "done"]
    assert [call["outcome"] for call in sh.json("calls")] == ["skipped", "skipped"]


def test_a_file_goes_with_the_request(sh):
    (sh.folder / "invoice.txt").write_text("Total: 900 euros")
    with StandIn("Read.") as provider:
        sh.env["OPENAI_BASE_URL"], sh.env["OPENAI_API_KEY"] = provider.url, "k"
        sh("run", "desk.py", "Read it", "--file", "invoice.txt", "-m", "openai:m")
    assert "Total: 900 euros" in json.dumps(provider.requests[0].body)
    assert "gone.pdf" in sh.refuses("run", "desk.py", "Read it", "--file", "gone.pdf")


def test_one_command_lists_what_a_person_approved_in_a_period(sh, store):
    sh.env["SURELOOP_STORE"] = store
    memos = ["=1+1", "007", "@x\n\x1b", "plain é"]
    start(sh, [wire(n, memo=memo) for n, memo in enumerate(memos)], wire(8), wire(9))
    sh("approve", "r", "--all", "--by", "bob", code=3)
    sh("reject", "r", "--by", "bob", code=3)
    sh("approve", "r", "--by", "carol")

    def cents(*filters):
        return sorted(call["args"]["cents"] for call in sh.json("calls", *filters))

    period = "--since", date.today() - timedelta(1), "--until", TOMORROW
    assert cents("--tool", "wire", "--approved-by", "bob", *period) == [0, 1, 2, 3]
    assert cents("--by", "bob") == [0, 1, 2, 3, 8]
    assert cents("--outcome", "rejected") == [8]
    assert (cents("--text", "plain"), cents("--since", TOMORROW)) == ([3], [])
    assert "--offset 2" in sh("calls", "-n", 2).stderr

    text = sh("calls", "--tool", "wire", "--approved-by", "bob", "--csv").stdout
    rows = sorted(csv.DictReader(io.StringIO(text)), key=lambda row: row["args.cents"])
    assert [row["args.memo"] for row in rows] == ["'=1+1", "'007", "'@x\\n\\x1b", "plain é"]
    assert [(row["args.cents"], row["approved_by"]) for row in rows[:1]] == [("0", "bob")]


def test_an_approval_that_an_edit_made_lapse_is_not_listed(sh):
    start(sh, wire(9000))
    sh("approve", "r", "--by", "bob", code=3)
    sh("approve", "r", "--by", "carol", "--set", "cents=10")
    assert [len(sh.json("calls", "--approved-by", name)) for name in ("bob", "carol")] == [0, 1]


def test_prune_says_what_it_will_delete_and_asks(sh):
    for user in ("ann", "bob"):
        sh("run", "desk.py", "hi", "--user", user)
    start(sh, wire(1), flags=["--user", "ann"])
    assert "--before" in sh.refuses("prune")
    assert sh.json("prune", "--before", "1970-01-01", "--yes", TZ="UTC") == {"deleted": 0}
    unasked = sh("prune", "--user", "ann", code=2).stderr
    assert "1 run of desk" in unasked and "--yes" in unasked
    terminal = sh.terminal("prune", "--before", str(TOMORROW))
    terminal.expect("2 runs of desk")
    terminal.reply("[n]o: ", "n")
    assert (terminal.wait(), len(sh.json("runs"))) == (0, 3)
    assert sh.json("prune", "--user", "ann", "--yes") == {"deleted": 1}
    assert [(run["user"], run["status"]) for run in sh.json("runs")] == [
        ("ann", "waiting"),
        ("bob", "done"),
    ]


def test_a_backup_starts_nothing_by_itself(sh):
    start(sh, wire(1))
    sh("approve", "r", "--no-drive", code=3)
    assert "1 open run" in sh("backup", "backup.db").stdout
    assert "exists" in sh.refuses("backup", "backup.db")
    sh("resume", "r")
    assert sh.json("recover", "--store", "backup.db") == []
    assert sh.json("resume", "r", "--store", "backup.db", code=3)["reason"] == "unknown_outcome"
    assert sh.ledger == ["1"]


def test_copy_hands_open_runs_over(sh):
    start(sh, wire(1))
    assert "handed over" in sh("copy", ".sureloop/runs.db", "new.db").stdout
    sh.refuses("approve", "r")
    sh("approve", "r", "--store", "new.db")
    assert sh.ledger == ["1"]


@pytest.mark.parametrize(("number", "recovered"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_ctrl_c_stops_a_run_and_sigterm_leaves_it_to_recover(sh, number, recovered):
    process = sh.start_held("look", "run", "desk.py", sh.script(("look", {})), "--run-id", "r")
    process.send_signal(number)
    assert process.wait() == 130
    assert not list(sh.folder.glob(".sureloop/*-wal"))
    sh.release("look")
    assert sh.json("show", "r")["reason"] == (None if recovered else "interrupted")
    assert len(sh.json("recover")) == recovered


def test_recover_says_why_it_left_a_run_alone(sh):
    start(sh, wire(1))
    sh("approve", "r", "--no-drive", code=3)
    code = sh.folder / "desk.py"
    code.write_text(code.read_text().replace("inbox, wire, order", "inbox, order"))
    assert "lacks the tool wire" in sh.refuses("recover")
    assert (sh.json("show", "r")["status"], sh.ledger) == ("running", [])


def test_serve_notifies_of_what_waits_and_leaves_one_whole_file(sh):
    start(sh, wire(900))
    with receiving() as hook:
        server = sh.start("serve", OFFICE, "--port", "0", "--notify", hook.url)
        address = server.stdout.readline().partition("?")[0]
        deadline = time.monotonic() + 60
        while not hook.bodies and time.monotonic() < deadline:
            time.sleep(0.05)
        server.terminate()
        printed = "".join(server.communicate())
    lines = hook.bodies[0]["message"].splitlines()
    assert (lines[0], lines[-1]) == ("Wire $9.00", f"{address}runs/r")
    assert (server.returncode, hook.address in printed) == (0, False)
    assert not list(sh.folder.glob(".sureloop/*-wal"))


def test_recover_makes_up_for_a_notice_that_was_never_sent(sh):
    start(sh, wire(900))
    assert sh.json("recover") == []
    with receiving() as hook:
        sh("recover", code=3, SURELOOP_NOTIFY=hook.url)
        sh("recover", SURELOOP_NOTIFY=hook.url)
    assert [body["title"] for body in hook.bodies] == ["wire needs approval"]


def test_a_served_payables_demo_plays_the_bank(sh):
    sh("run", "payables", "Pay invoice I-104", "--yes", "--run-id", "r", code=3)
    server = sh.start("demo", "payables", "--serve", "--port", "0")
    deadline = time.monotonic() + 60
    while sh.json("show", "r")["status"] != "done":
        assert time.monotonic() < deadline
        time.sleep(1)
    server.send_signal(signal.SIGINT)
    assert (server.wait(), server.stderr.read().count("Traceback")) == (0, 0)


def test_sigterm_ends_the_mcp_command_with_one_whole_file(sh):
    sh("run", "desk.py", "hi")
    server = sh.start("mcp", "support", stdin=subprocess.PIPE)
    server.stdin.write('{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
    server.stdin.flush()
    assert server.stdout.readline()
    server.terminate()
    assert server.wait(60) == 0
    assert not list(sh.folder.glob(".sureloop/*-wal"))


@pytest.mark.parametrize("yes", [False, True])
def test_many_waiting_calls_are_not_each_compared_with_all_the_others(monkeypatch, yes):
    @tool(effect="write", approval=Approval(quorum=2))
    def send(number: int) -> str:
        return "Sent."

    model = Scripted([call("send", number=n) for n in range(40)])
    agent, compared, equal = Agent("a", model=model, tools=[send]), [], Pending.__eq__
    session, run = Session(agent, Commands(agent.store), by="me", yes=yes), agent.run_sync("Go")
    monkeypatch.setattr(Pending, "__eq__", lambda a, b: compared.append(a) or equal(a, b))
    run = session.decide_pending(run)
    assert [item.approved_by for item in run.pending] == [("me",) * yes] * 40
    assert len(compared) < 10 * 40
