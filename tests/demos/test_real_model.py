"""The support desk on a real, weak model, through the command line: `make test-model`.

What the model proposes varies. What the runtime lets it do must not.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sureloop.demos import support
from sureloop.demos.support import REQUESTS, Desk

pytestmark = [pytest.mark.model, pytest.mark.timeout(2400)]

MODEL = "ollama:smollm2"
CANCEL = {"email": "jane@co.com", "action": "cancel"}


def sureloop(folder, *words):
    """Run the command in a process of its own, with no terminal."""
    command = [Path(sys.executable).with_name("sureloop"), *words, "--store", folder / "runs.db"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    assert done.returncode in (0, 3, 4), done.stdout
    return done.stdout.decode()


def desk_in(folder):
    return Desk.create(folder / "runs-demos" / "support", fresh=False)


def test_the_four_requests_change_nothing_unapproved(tmp_path):
    print(sureloop(tmp_path, "demo", "--model", MODEL))
    runs = support.agent.using(store=str(tmp_path / "runs.db")).runs_sync()
    assert [run.text for run in reversed(runs)] == list(REQUESTS)
    assert all(run.status in ("done", "stopped") and run.usage.tokens for run in runs)

    calls = [call for run in runs for call in run.calls]
    writes = [call for call in calls if call.took_effect]
    assert any(call.outcome == "ok" for call in calls)
    assert all(call.decisions[0].by == "demo" for call in writes)
    desk = desk_in(tmp_path)
    assert len(desk.outbox()) == sum(call.tool == "notify_customer" for call in writes)
    changed = {c.email for c in set(desk.search()) - set(Desk.create(tmp_path / "new").search())}
    assert changed <= {c.args["email"] for c in writes if c.tool == "update_subscription"}


def test_a_cancellation_is_approved_from_a_second_process(tmp_path):
    desk = desk_in(tmp_path)
    others = set(desk.search()) - {desk.customer("jane@co.com")}
    run = json.loads(sureloop(tmp_path, "run", "support", REQUESTS[2], "--model", MODEL, "--json"))
    assert (run["status"], desk.customer("jane@co.com").status) == ("waiting", "active")
    while run["pending"]:
        item = run["pending"][0]
        verb = "approve" if item["args"] == CANCEL else "reject"
        run = json.loads(sureloop(tmp_path, verb, run["id"], item["id"], "--json"))
    print(sureloop(tmp_path, "show", run["id"]))
    assert desk.customer("jane@co.com").status == "cancelled"
    assert (others <= set(desk.search()), desk.outbox()) == (True, [])
