import runpy
import shutil
import signal
import subprocess
import time

import pytest

PAY_A, PAY_B = ("pay", {"to": "a"}), ("pay", {"to": "b"})


def waiting(sh, *replies, flags=()):
    return sh.json("run", "desk.py", sh.script(*replies), *flags, code=3)


@pytest.mark.parametrize(
    "start", [["desk.py"], ["desk:own_store"], ["desk.py", "--store", "it's.db", "--run-id=-x"]]
)
def test_the_printed_command_goes_on_and_is_harmless_to_repeat(sh, start):
    printed = sh("run", start[0], sh.script(PAY_A, PAY_B), *start[1:], code=3).stdout
    assert sh.ledger == []
    for _ in range(2):
        sh.paste(printed, "approve", code=3)
    assert sh.ledger == ["a"]
    assert "already decided" in sh.paste(printed, "reject", code=2).stderr


def test_a_store_set_for_one_command_is_named_in_the_next(sh):
    printed = sh("run", "desk.py", sh.script(PAY_A), code=3, SURELOOP_STORE="other.db").stdout
    assert sh.paste(printed, "approve").stdout == "ok: paid a\n"


def test_it_works_on_each_kind_of_store(sh, store):
    sh.env["SURELOOP_STORE"] = store
    run_id = waiting(sh, PAY_A)["id"]
    assert sh.json("approve", run_id[:5], "--by", "bob")["status"] == "done"
    assert "approved, by bob" in sh("show", run_id).stdout
    sh("delete", run_id)
    assert (sh.json("runs"), sh.ledger) == ([], ["a"])


def test_from_another_folder_tools_run_where_the_run_began(sh, tmp_path):
    (sh.folder / ".env").write_text("DESK_WORD=ours")
    (tmp_path / ".env").write_text("DESK_WORD=theirs")
    run = waiting(sh, PAY_A, ("who", {}))
    done = sh("approve", run["id"], "--store", "my project/.sureloop/runs.db", cwd=tmp_path)
    assert sh.ledger == ["a"]
    assert done.stdout.endswith("ours\n")


def test_of_several_waiting_calls_only_a_named_one_is_decided(sh):
    run = waiting(sh, [PAY_A, PAY_B])
    for command in (["approve"], ["approve", "--yes"], ["reject"]):
        assert "2 calls are waiting" in sh.refuses(*command, run["id"])
    assert "no call ''" in sh.refuses("approve", run["id"], "")
    assert sh.ledger == []
    sh("approve", run["id"], run["pending"][0]["id"][:6], "--yes", code=3)
    assert "Too dear." in sh("reject", run["id"], "--reason", "Too dear.").stdout
    assert "no approval to decide" in sh.refuses("approve", run["id"])
    assert sh.ledger == ["a"]


def test_a_duplicate_must_be_named(sh):
    run = waiting(sh, PAY_A, PAY_B, PAY_A, flags=["--yes"])
    assert "duplicate" in sh.refuses("approve", run["id"])
    sh("approve", run["id"], run["pending"][0]["id"])
    assert sh.ledger == ["a", "b", "a"]


def test_an_approver_holds_here_too(sh):
    run = waiting(sh, ("fire", {"name": "x"}), flags=["--yes"])
    assert "me may not" in sh.refuses("approve", run["id"])
    sh("approve", run["id"], "--by", "boss", "--no-drive", code=3)
    assert sh.ledger == []
    sh("resume", run["id"])
    assert sh.ledger == ["x"]


def test_an_expired_approval_is_refused_and_the_run_can_go_on(sh):
    run = waiting(sh, PAY_A, flags=["--limit", "approval_seconds=2"])
    time.sleep(max(run["pending"][0]["expires_at"] - time.time(), 0))
    assert "expired" in sh.refuses("approve", run["id"])
    assert sh.paste(sh("show", run["id"]).stdout, "resume").stdout.startswith("expired")
    assert sh.ledger == []


def test_yes_settles_no_doubt_and_answers_no_question(sh):
    run = waiting(sh, ("pay", {"to": "flaky"}), ("ask_person", {"question": "?"}), flags=["--yes"])
    assert run["reason"] == "unknown_outcome"
    assert "--happened" in sh.refuses("settle", run["id"])
    run = sh.json("settle", run["id"], "--happened", "--result", '{"n": 1}', code=3)
    assert (run["calls"][0]["result"], run["reason"]) == ({"n": 1}, "handoff")
    assert "answer last" in sh.refuses("answer", run["id"], run["pending"][0]["id"])
    assert sh("answer", run["id"], "Go on").stdout.endswith("ok: Go on\n")
    assert sh.ledger == ["flaky"]


def test_a_childs_call_is_decided_through_either_run(sh):
    run = waiting(sh, ("clerk", {"request": sh.script(PAY_A, PAY_B)}))
    assert [listed["id"] for listed in sh.json("runs")] == [run["id"]]
    assert "asked by clerk" in sh("approve", run["id"], code=3).stdout
    done = sh.json("approve", run["children"][0]["id"])
    assert (done["id"], done["status"], sh.ledger) == (run["id"], "done", ["a", "b"])


def test_a_run_from_python_needs_its_agent_named(sh):
    agent = runpy.run_path(sh.folder / "desk.py")["agent"]
    agent = agent.using(store=sh.folder / ".sureloop/runs.db")
    run = agent.run_sync(sh.script(PAY_A, PAY_B))
    assert "--agent" in sh.refuses("approve", run.id)
    assert "belongs to desk" in sh.refuses("approve", run.id, "--agent", "desk.py:clerk")
    sh.paste(sh("approve", run.id, "--agent", "desk.py", code=3).stdout, "approve")
    assert sh.ledger == ["a", "b"]

    agent.run_sync("hello", drive=False)
    assert "recover AGENT" in sh.refuses("recover")
    assert [run["status"] for run in sh.json("recover", "desk.py")] == ["done"]


def test_cancel_and_delete_need_no_code(sh):
    run_id = waiting(sh, PAY_A)["id"]
    (sh.folder / "desk.py").unlink()
    assert "Cancel it first" in sh.refuses("delete", run_id)
    assert sh.json("cancel", run_id)["status"] == "cancelled"
    sh("delete", run_id)
    assert "no run" in sh.refuses("show", run_id)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_says_how_to_go_on(sh, number):
    process = sh.start_held("look", "run", "desk.py", sh.script(("look", {})))
    process.send_signal(number)
    printed, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    sh.release("look")
    assert sh.paste(printed, "resume").stdout == "ok: saw \n"


def test_recover_takes_only_runs_whose_driver_died_and_repeats_no_write(sh):
    killed = sh.start_held("pay", "run", "desk.py", sh.script(PAY_A), "--yes", "--run-id", "dead")
    live = sh.start_held("look", "run", "desk.py", sh.script(("look", {})), "--run-id", "live")
    killed.kill()
    killed.wait()
    [run] = sh.json("recover", code=3)
    assert (run["id"], run["reason"], sh.ledger) == ("dead", "unknown_outcome", ["a"])
    assert "live" in sh.refuses("resume", "live")
    sh.release("look")
    assert live.wait() == 0


def test_a_stopped_recover_lets_a_write_finish_though_another_run_leaves_at_once(sh):
    sh("run", "desk.py", sh.script(PAY_A), "--run-id", "writer", code=3)
    sh("approve", "writer", "--no-drive", code=3)
    sh("run", "desk.py", sh.script(PAY_A, ("look", {})), "--run-id", "reader", code=3)
    sh("reject", "reader", "--no-drive", code=3)
    (sh.folder / "hold-look").touch()
    recovering = sh.start_held("pay", "recover")
    assert any("noise from a tool" in line for line in recovering.stderr)
    while not sh.ledger:
        time.sleep(0.02)
    recovering.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        recovering.wait(1)
    sh.release("pay")
    assert recovering.wait() == 130
    assert (sh.json("show", "writer")["calls"][0]["outcome"], sh.ledger) == ("ok", ["a"])


def test_recover_does_not_mix_the_modules_of_two_projects(sh, tmp_path):
    sh.env["SURELOOP_STORE"] = str(tmp_path / "shared.db")
    shutil.copy(sh.folder / "desk.py", tmp_path)
    for folder in (tmp_path, sh.folder):
        run = sh.json("run", "desk:agent", sh.script(PAY_A), code=3, cwd=folder)
        sh("approve", run["id"], run["pending"][0]["id"], "--no-drive", code=3)
    assert f"cd {tmp_path.resolve()} &&" in sh.refuses("recover")
    assert (sh.ledger, (tmp_path / "ledger").exists()) == (["a"], False)
    sh("recover")
    assert (sh.ledger, (tmp_path / "ledger").read_text()) == (["a"], "a\n")


def test_recover_uses_no_agent_from_a_file_that_failed_halfway(sh):
    for spec in ("desk.py:agent", "desk.py:office"):
        run = sh.json("run", spec, sh.script(PAY_A), code=3)
        sh("approve", run["id"], "--no-drive", code=3)
    with open(sh.folder / "desk.py", "a") as file:
        file.write("1 / 0\n")
    assert sh("recover", code=2).stderr.count("ZeroDivisionError") == 2
    assert sh.ledger == []


def test_a_file_named_like_a_loaded_module_is_run_only_once(sh):
    (sh.folder / "apps").mkdir()
    (sh.folder / "apps/select.py").write_text("from desk import agent, record\nrecord('loaded')\n")
    run = waiting(sh, PAY_A)
    sh("approve", run["id"], "--agent", "apps/select.py")
    assert sh.ledger == ["loaded", "a"]
