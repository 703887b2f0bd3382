import json
import socket
import stat
import subprocess
import sys

from sureloop.testing import StandIn


def test_the_demo_starts_fresh_and_says_what_it_assumes_and_changes(sh):
    for _ in range(2):
        text = sh("demo").stdout
        assert "rule-based planner" in text.splitlines()[0]
        assert 'approves as "demo"' in text
        assert text.count("approved, by demo") == 2
        assert "Changed: outbox, email 1 to john@co.com" in text
        assert "Changed: database, jane@co.com: basic, active" in text
    assert stat.S_IMODE((sh.folder / ".sureloop").stat().st_mode) == 0o700


def test_a_served_demo_takes_a_port_and_keeps_the_data_that_its_runs_changed(sh):
    sh("run", "support", "Cancel the subscription for jane@co.com", "--yes")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = sh.start("demo", "--serve", "--port", str(port))
    assert any(line.startswith(f"http://127.0.0.1:{port}/") for line in server.stdout)
    server.terminate()
    assert server.wait() == 0
    assert "cancelled" in sh("run", "support", "Get details for jane@co.com").stdout


def test_only_the_demo_command_approves_unasked(sh):
    run = sh.json("run", "support", "Cancel the subscription for jane@co.com", code=3)
    details = ["run", "support", "Get details for jane@co.com"]
    assert "active" in sh(*details).stdout
    # The run began on the planner, and a key that has appeared since does not change that.
    with StandIn() as provider:
        sh("approve", run["id"], OPENAI_API_KEY="k", OPENAI_BASE_URL=provider.url)
    assert provider.requests == []
    assert "cancelled" in sh(*details).stdout


def test_a_demo_takes_its_model_from_the_keys_and_says_which(sh):
    with StandIn("Hello.") as provider:
        (sh.folder / ".env").write_text(f"ANTHROPIC_API_KEY=k\nANTHROPIC_BASE_URL={provider.url}")
        done = sh("run", "support", "hi")
    assert (done.stdout, done.stderr.split(":")[:2]) == ("Hello.\n", ["Model", " anthropic"])


def test_troubleshoot_prints_its_trace_and_no_arguments(sh):
    done = sh("demo", "troubleshoot", "--store", ":memory:")
    assert "1. classify_problem\n2. get_playbook\n3. finish\n" in done.stdout
    assert "problem=" not in done.stdout + done.stderr
    assert [path.name for path in sh.folder.iterdir()] == ["desk.py"]


def test_payables_pays_by_webhook_and_can_be_run_again(sh):
    for _ in range(2):
        text = sh("demo", "payables").stdout
        assert "5 of 5 as expected" in text and "DUPLICATE" not in text
        assert "Changed: invoice I-104: $900.00 to ACME-1007, settled" in text


def test_orders_prints_its_table(sh):
    assert "10 of 10 as expected" in sh("demo", "orders").stdout


def test_a_demos_options_carry_over_to_a_second_process(sh):
    request = "Change the address of order A-101 to 5 Harbour Road, Whitby"
    run = sh.json("run", "orders+writes", request, code=3)
    assert "was changed" in sh("approve", run["id"]).stdout
    sh("export", run["id"], "-o", "run.jsonl")
    assert "the same" in sh("replay", "run.jsonl").stdout


def test_triage_with_faults_retries_falls_back_and_hands_off(sh):
    [run] = sh.json("demo", "triage", "--faults")
    assert run["status"] == "done"
    assert {"fallback", "answer"} <= {call["via"] for call in run["calls"]}
    assert max(call["attempts"] for call in run["calls"]) > 1


def test_triage_refuses_an_oversized_request_before_a_run_exists(sh):
    assert "Shorten" in sh.refuses("run", "triage", "x" * 3000)
    assert sh.json("runs") == []


def test_a_new_project_works_with_no_key(sh):
    sh("new", 'my "shop"')
    project = sh.folder / 'my "shop"'
    (project / ".env").write_text((project / ".env.example").read_text())

    def python(*args):
        done = subprocess.run(
            [sys.executable, "-m", *args], cwd=project, env=sh.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "4 passed" in python("pytest", "-q", "-p", "no:cacheprovider")
    python("ruff", "check", "--select", "E,F,B", "--line-length", "100")
    python("ruff", "format", "--check", "--line-length", "100")
    printed = sh("run", "agent.py", "Refund $5 on A-100", code=3, cwd=project).stdout
    assert "Refunded $5.00" in sh.paste(printed, "approve", cwd=project).stdout
    sh("eval", "add", json.loads(python("sureloop", "runs", "--json"))[0]["id"], cwd=project)
    sh("eval", "evals.py", "--fail-under", "1", cwd=project)


def test_new_overwrites_nothing(sh):
    before = (sh.folder / "desk.py").read_text()
    assert "already holds desk.py" in sh.refuses("new", ".")
    assert "Cannot write" in sh.refuses("new", "desk.py")
    assert (sh.folder / "desk.py").read_text() == before
