import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sureloop import Context, Limits, NotFound, UsageError
from sureloop.demos import Options
from sureloop.demos.triage import Tracker, demo, export, tools
from sureloop.demos.triage.tracker import SAMPLE
from sureloop.models import Planner, Reply, Usage, call
from sureloop.testing import Scripted, replay

POST = "Summarise the open issues about sync and post the summary"
ISSUE = {"number": 1, "title": "Café", "body": "", "state": "OPEN", "labels": [], "comments": []}


@pytest.fixture
def ctx(tmp_path):
    return Context(deps=Tracker.create(tmp_path), key="first")


def build(folder, **options):
    return demo.agent(None, folder, Options(**options)).using(store=str(folder / "runs.db"))


def numbers(hits):
    return sorted(hit.number for hit in hits.best)


def test_search_covers_comments_and_word_forms(ctx):
    assert numbers(tools.search_issues(ctx, "crashes", "open")) == [111, 118]
    assert numbers(tools.search_issues(ctx, "webp")) == [104]
    many = tools.search_issues(ctx, "bug")
    assert (many.total, len(many.best)) == (13, 5)


@pytest.mark.parametrize("query", ['"sync', "sync*", "(sync) -", "^sync:", "sync%'"])
def test_a_query_is_only_words(ctx, query):
    assert tools.search_issues(ctx, query) == tools.search_issues(ctx, "sync")
    assert tools.search_issues(ctx, f"{query} OR crash").total == 0


def test_read_count_and_post(ctx):
    issue = tools.read_issue(ctx, 105)
    assert (issue.labels, issue.comment_count) == (["auth", "bug"], 2)
    with pytest.raises(NotFound):
        tools.read_issue(ctx, 7)
    assert tools.count_issues(ctx, "state") == "Found 20 issues. By state:\n- open: 13\n- closed: 7"
    assert "\n- bug: 5\n" in tools.count_issues(ctx, "label", "closed")
    assert tools.post_summary(ctx, "See #105") == tools.post_summary(ctx, "See #105")
    assert ctx.deps.summaries() == {1: "See #105"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_replaces_the_issues_and_keeps_the_summaries(ctx, tmp_path, encoding):
    ctx.deps.post("Kept", key="k")
    comments = [{"author": None, "body": "word " * 1000}] * 50
    issues = [ISSUE | {"body": None, "comments": comments, "url": "unused"}]
    text = json.dumps(issues, indent=1, ensure_ascii=False)
    (tmp_path / "i.json").write_text(text, encoding=encoding, newline="\r\n")
    Tracker.create(tmp_path, tmp_path / "i.json", fresh=False)

    tracker = Tracker.create(tmp_path, fresh=False)
    assert (tracker.count("state").issues, tracker.summaries()) == (1, {1: "Kept"})
    assert tracker.search("cafe").best[0].title == "Café"
    assert tracker.issue(1).comment_count == 50
    assert len(tracker.issue(1).model_dump_json()) < 4000


@pytest.mark.parametrize(
    "content, problem",
    [
        (None, "no such file"),
        ("", "not JSON"),
        ("1\tOPEN\tA title\n", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[]", "no issues"),
        ('{"items": []}', "not a list of issues"),
        (json.dumps([ISSUE, {"number": 2, "title": "x"}]), "item 2, body: Field required"),
        (json.dumps([ISSUE | {"state": "MERGED"}]), "item 1, state"),
        (json.dumps([ISSUE, ISSUE | {"title": "Other"}]), "two issues have the number 1"),
    ],
)
def test_another_shape_is_refused_with_the_command_and_loses_nothing(
    ctx, tmp_path, content, problem
):
    if content is not None:
        (tmp_path / "i.json").write_text(content)
    with pytest.raises(UsageError, match=f"{problem}.*gh issue list .* --json "):
        Tracker.create(tmp_path, tmp_path / "i.json")
    assert ctx.deps.count("state").issues == 20


def test_an_oversized_export_is_refused(tmp_path):
    with (tmp_path / "i.json").open("wb") as file:
        file.truncate(export.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="fewer issues"):
        Tracker.create(tmp_path, tmp_path / "i.json")


async def test_fifty_thousand_issues(tmp_path):
    sample = json.loads(SAMPLE.read_bytes())
    issues = [sample[n % 20] | {"number": n + 1} for n in range(50_000)]
    (tmp_path / "i.json").write_text(json.dumps(issues))
    run = await build(tmp_path, issues=tmp_path / "i.json").run("Summarise issues about WebP")
    assert "in their text: 2500." in run.result()
    assert "open 32500, closed 17500" in run.result()


@pytest.mark.parametrize("text", [" \n", "x" * 2001], ids=len)
async def test_an_empty_or_oversized_request_is_refused_before_there_is_a_run(tmp_path, text):
    program = Path(sys.executable).with_name("sureloop")
    words = "run", "triage", text, "--model", "planner", "--store", "runs.db"
    done = subprocess.run([program, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "The request" in done.stderr) == (2, True)
    agent = build(tmp_path)
    with pytest.raises(UsageError, match="The request"):
        await agent.run(text)
    with pytest.raises(UsageError, match="The request"):
        agent.run_sync(text)
    assert await agent.runs() == []


async def test_the_summary_cites_its_sources_and_is_posted_once_approved(tmp_path):
    agent = build(tmp_path)
    run = await agent.run(POST)
    assert (run.reason, agent.deps.summaries()) == ("approval", {})
    draft = run.pending[0].args["text"]
    assert re.findall(r"#(\d+)", draft) == ["102", "108", "113"]
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert agent.deps.summaries() == {1: draft}
    assert all(f"[{n} ok]" in run.result() for n, _ in enumerate(run.calls, 1))


@pytest.mark.parametrize(
    "text, says",
    [
        ("What about #105 and issue 7?", "There is no issue #7"),
        ("Summarise unicorns and post it", "Nothing was posted"),
        ("How many closed issues per label?", "bug 5"),
        ("Find login problems", "#105 (open)"),
    ],
)
async def test_other_requests(tmp_path, text, says):
    assert says in (await build(tmp_path).run(text)).result()


@pytest.mark.parametrize("text", ["All is well.", "See #105 and #999.", "See #105 and #101."])
async def test_a_post_without_true_sources_is_never_put_to_a_person(tmp_path, text):
    model = Scripted(call("read_issue", number=105), call("post_summary", text=text))
    run = await build(tmp_path).using(model=model).run(POST, limits=Limits(steps=2))
    assert (run.calls[1].outcome, run.pending) == ("denied", ())
    assert "#NUMBER" in run.calls[1].result


async def test_a_summary_left_unposted_is_sent_back_and_a_title_counts_as_a_source(tmp_path):
    text = "Sync conflict overwrites the newer edit."
    search, post = call("search_issues", query="sync"), call("post_summary", text=text)
    model = Scripted(search, f"{text} [1 ok]", post, "Posted. [2 ok]")
    agent = build(tmp_path).using(model=model)
    run = await agent.run(POST)
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert (run.status, agent.deps.summaries()) == ("done", {1: text})


@pytest.mark.parametrize("text, steps", [("Count issues by state", 3), ("How many are open?", 2)])
async def test_an_answer_must_give_every_count_only_if_all_were_asked_for(tmp_path, text, steps):
    answers = "13 are open. [1 ok]", "13 are open and 7 closed. [1 ok]"
    model = Scripted(call("count_issues", by="state"), *answers)
    run = await build(tmp_path).using(model=model).run(text)
    assert (run.result(), run.steps) == (answers[steps - 2], steps)


@pytest.mark.parametrize("cost, reason, steps", [(0, "steps", 8), (0.1, "cost_usd", 3)])
async def test_research_ends_at_the_step_or_cost_limit(tmp_path, cost, reason, steps):
    def read_on(request):
        read = call("read_issue", number=101 + len(request.calls))
        return Reply(calls=(read,), usage=Usage(cost_usd=cost))

    run = await build(tmp_path).using(model=Planner(read_on)).run("Read everything")
    assert (run.reason, run.steps) == (reason, steps)


async def test_a_model_with_no_price_is_bounded_by_tokens(tmp_path):
    class Wordy:
        def reply(self, request):
            return Reply(calls=(call("read_issue", number=101),), usage=Usage(60_000))

    agent = demo.agent(Wordy(), tmp_path, Options()).using(store=":memory:")
    run = await agent.run("Read everything")
    assert (run.reason, run.steps) == ("tokens", 2)


async def test_faults_show_a_correction_retries_a_fallback_and_a_hand_off(tmp_path):
    agent = build(tmp_path, faults=True)
    run = await agent.run("Summarise the open issues about sync")
    assert run.reason == "handoff"
    run = await agent.answer(run.id, run.pending[0].id, "About a dozen are open.", by="bob")
    assert "About a dozen" in run.result()
    assert [(c.tool, c.outcome, c.attempts, c.via) for c in run.calls[:5]] == [
        ("search_issues", "invalid", 0, None),
        ("count_issues", "invalid", 0, None),
        ("search_issues", "ok", 3, "fallback"),
        ("count_issues", "ok", 1, "answer"),
        ("read_issue", "ok", 2, None),
    ]
    retries = [event for event in run.events if event.type == "Retrying"]
    assert [event.outcome for event in retries] == ["unavailable"] * 2 + ["timeout"] * 3
    assert 0 < retries[0].delay <= retries[1].delay


KILLED_IN_A_READ = """
import os, signal, sys
from pathlib import Path
from sureloop.demos import Options
from sureloop.demos import load

def kill(event):
    if event.type == "Attempted" and event.tool == "read_issue":
        os.kill(os.getpid(), signal.SIGKILL)

folder = Path(sys.argv[1])
agent = load("triage").agent(None, folder, Options())
agent.using(store=str(folder / "runs.db"), on_event=kill).run_sync(sys.argv[2], run_id="r")
"""


async def test_a_run_can_be_killed_inspected_resumed_and_replayed(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_READ, tmp_path, POST]).returncode == -9
    agent = build(tmp_path)
    run = await agent.get("r")
    assert (run.status, run.calls[0].outcome, run.calls[-1].outcome) == ("running", "ok", None)

    run = await agent.resume("r")
    run = await agent.approve("r", run.pending[0].id, by="bob")
    assert (run.status, run.calls[0].attempts, len(agent.deps.summaries())) == ("done", 1, 1)
    assert (await replay(agent, "r")).ok
    assert not (await replay(agent.using(instructions="Be brief."), "r")).ok


async def test_a_request_that_is_not_text_is_refused_with_a_message(tmp_path):
    with pytest.raises(UsageError, match="text"):
        await build(tmp_path).run(None)
