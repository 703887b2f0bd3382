"""`sureloop eval` and `sureloop report`, in real processes."""

import json
import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli.conftest import sh  # noqa: F401
from tracing.conftest import backend  # noqa: F401

from sureloop.testing.provider import StandIn, error

SUITE = """
import os, time
from pathlib import Path
from shop import agent, saying, suite_of
from sureloop.evals import load_cases

def instructions(ctx):
    if ctx.user == "slow" and os.path.exists("hold-model"):
        Path("reached").touch()
        time.sleep(600)
    return ""

agent = agent.using(deps={"A-1": 0}, instructions=instructions)
suite = suite_of(*load_cases("cases.jsonl"), agent=saying("No") if os.getenv("BROKEN") else agent)
both = suite_of(*suite.cases, agent={"good": agent, "<bad>": saying("No \\x1b[2J")})
"""
CASES = [
    {"id": "refund", "request": "refund A-1 5; say Ok", "decisions": "approve", "calls": "refund"},
    {"id": "greet", "request": "say Hi", "user": "slow", "tags": "chat", "absent": "bye"},
]


@pytest.fixture
def shell(sh):  # noqa: F811
    shutil.copy(Path(__file__).with_name("shop.py"), sh.folder)
    (sh.folder / "evals.py").write_text(SUITE)
    (sh.folder / "cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))
    return sh


def test_variants_side_by_side_and_read_back(shell):
    shown = shell("eval", "evals.py:both", "--trials", 2, "--chart", "chart.svg").stdout
    for part in ("100% (4/4)", "50% (2/4)", "pass^2", "within noise", "No call of refund"):
        assert part in shown
    chart = ElementTree.parse(shell.folder / "chart.svg")
    assert {"<bad>", "50% (2/4)"} <= set(chart.getroot().itertext())
    [stored] = shell.json("eval", "list")
    assert shell("eval", "show", stored["id"][:5]).stdout == shown
    assert shell.json("eval", "show", stored["id"], "--tag", "chat")["stats"]["<bad>"]["rate"] == 1

    report = shell.json("report", "--agent", "eval:shop:good")
    assert (report["runs"], report["calls"][0]["count"]) == (4, 2)
    assert report["calls"][0]["example"] in shell("report", "--agent", "eval:shop:good").stdout
    assert shell.json("show", report["calls"][0]["example"][:8])["agent"] == "eval:shop:good"
    assert (shell.json("runs"), shell.json("calls"), shell.json("report")["runs"]) == ([], [], 0)
    assert "No runs match" in shell("report", "--until", "2020-01-01").stdout
    assert "out of range" in shell.refuses("report", "--since", "0001-01-01")


def test_gates_for_ci(shell):
    good = shell("eval", "evals.py", "--json", "--fail-under", 1).stdout
    (shell.folder / "good.json").write_text(good, "utf-8-sig")
    shell("eval", "evals.py", "--baseline", json.loads(good)["id"])
    worse = shell("eval", "evals.py", "--baseline", "good.json", code=1, BROKEN="1").stderr
    assert "no longer passes refund" in worse
    assert "50.0%" in shell("eval", "evals.py", "--fail-under", 0.6, code=1, BROKEN="1").stderr


def test_models_are_compared_and_an_outage_is_no_pass(shell):
    with StandIn(then=lambda got: "Hi" if got.body["model"] == "a" else "Bye") as provider:
        models = ("eval", "evals.py", "--case", "greet", "-m", "ollama:a", "-m", "ollama:b")
        stats = shell.json(*models, OLLAMA_HOST=provider.url)["stats"]
        assert {name: s["rate"] for name, s in stats.items()} == {"ollama:a": 1, "ollama:b": 0}
    with StandIn(then=error(400, "No room")) as provider:
        refused = ("eval", "evals.py", "-m", "ollama:a", "--fail-under", 0)
        assert "No room" in shell(*refused, code=4, OLLAMA_HOST=provider.url).stdout


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_eval_continues(shell, how):
    process = shell.start_held("model", "eval", "evals.py", "--concurrency", "1")
    process.send_signal(how)
    assert process.wait() == (130 if how == signal.SIGINT else -how)
    shell.release("model")
    assert "at 1 of 2" in shell("eval", "evals.py").stderr
    [stored] = shell.json("eval", "list")
    report = shell.json("report", "--agent", f"eval:shop:{next(iter(stored['variants']))}")
    statuses = {p["name"]: p["count"] for p in report["statuses"]}
    assert statuses == {"done": 2, "cancelled": 1}


def test_a_real_run_becomes_a_case(shell):
    run = shell.json("run", "evals.py:agent", "look A-1; refund A-1 9; say Ok", "--yes")
    shell("eval", "add", run["id"][:8])
    assert "already has" in shell.refuses("eval", "add", run["id"])
    added = json.loads((shell.folder / "cases.jsonl").read_text().splitlines()[-1])
    assert added["calls"][1] == {"tool": "refund", "args": {"order": "A-1", "cents": 9}}
    only = ("eval", "evals.py", "--case", run["id"], "--fail-under", 1)
    shell(*only)
    shell(*only, code=1, BROKEN="1")


def test_braintrust_gets_the_scores_and_no_text(shell, backend):  # noqa: F811
    env = {name: value for name, value in os.environ.items() if name.startswith("BRAINTRUST_")}
    assert backend.url in shell("eval", "evals.py", "--trace", "braintrust", **env).stderr
    scores = [row["scores"] for row in backend.rows() if row.get("scores")]
    assert scores == [{"task_success": 1, "clarity": 1}] * 2
    assert b"A-1" not in b"".join(backend.bodies())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["tool-design"], "needs one real model"),
        (["evals.py:agent"], "Name a Suite"),
        (["evals.py", "--fail-under", 90], "from 0 to 1"),
        (["evals.py", "--tag", "caht"], "has: chat"),
        (["evals.py", "--baseline", "cases.jsonl"], "--json"),
        (["evals.py:both", "--model", "ollama:a"], "their own models"),
    ],
)
def test_refusals(shell, args, message):
    assert message in shell.refuses("eval", *args)
