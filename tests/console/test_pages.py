import re
from datetime import UTC, datetime, timedelta

import pytest
from console.shop import REFUND, Client, ask, links, listed, words

from sureloop import Agent, Limits, Unavailable, tool
from sureloop.console.formats import duration
from sureloop.evals import Case, Suite, evaluate_sync
from sureloop.models import Planner, Reply, Usage, call
from sureloop.testing import Clock, Scripted

MARKUP = '"><img src=x>'


def test_each_empty_page_says_what_to_do(as_):
    hints = {"/": "Start a run", "/runs": "Write a request", "/evals": "sureloop eval"}
    for path, hint in (hints | {"/patterns": "Once there are runs"}).items():
        assert hint in words(as_("boss").get(path))


def test_filters_and_pages(as_, agent):
    with Clock() as clock:
        clock.advance(days=-3)
        old = agent.run_sync(REFUND, user="eve").id
    other = agent.using(name="other").run_sync("Hello", user="eve").id
    anns = [agent.run_sync("Hello", user="ann").id for _ in range(30)][::-1]
    boss, day = as_("boss"), (datetime.now(UTC) - timedelta(days=2)).date()
    first = boss.get("/runs?agent=&status=&user=ann&since=&until=")
    second = boss.get(links(first, r"/runs\?[^\"]*page=2")[0])
    assert (listed(first), listed(second)) == (anns[:25], anns[25:])
    assert listed(boss.get("/runs?agent=other")) == [other]
    assert listed(boss.get("/runs?status=waiting")) == [old]
    assert listed(boss.get(f"/runs?until={day}")) == [old]
    assert listed(boss.get(f"/runs?since={day}&user=eve")) == [other]
    for bad in ("since=soon", "page=0", "status=lost", f"page={10**30}"):
        assert boss.get(f"/runs?{bad}").status_code == 422


def test_a_run_shows_attempts_waits_cost_and_who_decided(mount, agent):
    failures = [Unavailable("Busy.")]

    @tool(effect="idempotent")
    def pay(cents: int) -> str:
        """Pay."""
        if failures:
            raise failures.pop()
        return "Receipt 81"

    reply = Reply(calls=(call("pay", cents=5),), usage=Usage(1200, 34, cost_usd=0.0123))
    payer = Agent("payer", model=Scripted(reply, "Paid."), tools=[pay], store=agent.store)
    run = payer.run_sync("Pay")
    with Clock() as clock:
        clock.advance(hours=5, seconds=1)
        payer.approve_sync(run.id, run.pending[0].id, by="bob")
    with Client(mount(payer), "aud") as aud:
        response = aud.get(f"/runs/{run.id}")
    for fact in (
        "Approved by bob",
        "Wait for approval5 h 0 min",
        "Attempt 1: unavailable",
        "Pause before a retry",
        "Attempt 2",
        "Receipt 81",
        "1,234 tokens",
        "$0.0123",
        "pay took effect",
    ):
        assert fact in words(response)
    bars = re.findall(r'<rect class="(\w+)" x="([\d.]+)%" width="([\d.]+)%"', response.text)
    assert [kind for kind, *_ in bars] == ["model", "wait", "failed", "wait", "attempt", "model"]
    lefts = [float(left) for _, left, _ in bars]
    assert lefts == sorted(lefts)
    assert all(float(left) + float(width) <= 100.01 for _, left, width in bars)
    assert float(bars[1][2]) < 50  # Five hours of waiting leave room for milliseconds of work.


def test_a_stopped_run_says_why_and_is_resumed(as_, agent):
    run, bob = agent.run_sync(ask("echo", text="hi"), limits=Limits(steps=1)), as_("bob")
    assert "Stopped: steps It used all the steps" in words(bob.get(f"/runs/{run.id}"))
    assert (
        bob.submit("/act", run=run.id, do="resume", limit="steps", amount="1.5").status_code == 422
    )
    bob.submit("/act", run=run.id, do="resume", limit="steps", amount="2")
    bob.until({"id": run.id}, "done")


def test_a_failed_run_says_why_and_shows_the_request_that_failed(as_, agent):
    agent.deps.model_is_down = True
    response = as_("bob").get(f"/runs/{agent.run_sync('Hello').id}")
    assert "Failed: model unavailable The model could not be reached" in words(response)
    assert '<rect class="failed"' in response.text


def test_a_runs_page_shows_its_tree(as_):
    ann = as_("ann")
    run = ann.start(ask("clerk", request=REFUND))
    child = run["children"][0]["id"]
    assert "Agents shop waiting clerk waiting" in words(ann.get(f"/runs/{run['id']}"))
    assert f"/runs/{run['id']}" in links(ann.get(f"/runs/{child}"), "/runs/")
    assert listed(ann.get("/runs")) == [run["id"]]


def test_the_inbox_shows_a_long_request_and_every_character_of_a_value(as_, agent):
    agent.run_sync(ask("refund", order="x" * 50_000 + "\u202eTHE END\u200b", cents=1))
    text = as_("bob").get("/").text
    assert "x" * 50_000 + '<mark class="unseen">\\u202e</mark>THE END<mark' in text
    assert "x" * 900 in re.search("<h2>.*</h2>", text)[0]
    assert not {"\u202e", "\u200b"} & set(text)


def test_markup_is_text_on_every_page(as_, agent):
    rogue = agent.using(name=MARKUP)
    runs = [
        rogue.run_sync(text, user=MARKUP, conversation=MARKUP)
        for text in (
            ask("echo", text=MARKUP),
            ask(MARKUP, **{MARKUP: MARKUP}),
            ask("ask_person", question=MARKUP),
            ask("refund", order=MARKUP, cents=1),
            ask("refund", order=MARKUP, cents=2),
        )
    ]
    rogue.reject_sync(runs[-1].id, runs[-1].pending[0].id, by=MARKUP, reason=MARKUP)
    boss = as_("boss")
    paths = ["/", "/runs", f"/runs?user={MARKUP}", "/patterns", f"/patterns/call?name={MARKUP}"]
    for path in paths + [f"/runs/{run.id}" for run in runs]:
        text = boss.get(path).raise_for_status().text
        assert "&lt;img src=x&gt;" in text
        assert "<img src=x" not in text


def test_a_form_sent_twice_starts_one_run_and_a_refused_one_keeps_its_text(mount, agent):
    with Client(mount(agent, agent.using(name="other")), "ann") as ann:
        sent = [ann.submit("/start", nonce="n", text="a\r\nb", agent="shop") for _ in range(2)]
        refused = ann.submit("/start", nonce="n", text="My long request", agent="gone")
    assert sent[0].headers["location"] == sent[1].headers["location"]
    assert [run.text for run in agent.runs_sync()] == ["a\nb"]
    assert refused.status_code == 422
    assert "My long request</textarea>" in refused.text


def test_a_decision_on_an_item_that_has_changed_is_refused(as_, agent):
    run, bob = agent.run_sync(REFUND), as_("bob")
    fields = {"run": run.id, "call": run.pending[0].id, "do": "approved"}
    assert "changed since you saw it" in words(bob.submit("/act", **fields, seen="earlier"))
    seen = re.search(r'name="seen" value="(\w+)"', bob.get("/").text)[1]
    assert bob.submit("/act", **fields, seen=seen).status_code == 303


@pytest.mark.parametrize("path", ["/", "/runs"])
def test_a_live_page_is_sent_again_only_once_it_has_changed(as_, agent, path):
    bob = as_("bob")
    headers = {"Sureloop-Seen": re.search(r'data-seen="(\w+)"', bob.get(path).text)[1]}
    assert bob.get(path, headers=headers).status_code == 204
    agent.run_sync(REFUND)
    assert bob.get(path, headers=headers).status_code == 200


def test_an_evals_chart_leads_to_its_runs(as_, agent):
    variants = {"works": agent, "idle": agent.using(model=Planner(lambda _: "No."))}
    cases = [Case(ask("echo", text=w), calls=[{"tool": "echo"}], tags=[w]) for w in ("a", "b")]
    result = evaluate_sync(Suite("echoes", variants, cases), store=agent.store)
    aud = as_("aud")
    index = aud.get("/evals")
    assert f"100%{result.stats('works').low:.0%} to 100%" in words(index)
    idle = aud.get(links(index, r"/evals/\w+\?variant=idle")[0])
    assert str(result.comparisons()[0]) in words(idle)
    failed = {f"/runs/{trial.runs[0]}" for trial in result.trials if trial.variant == "idle"}
    assert set(links(idle, "/runs/")) == failed
    assert "No." in words(aud.get(failed.pop()))
    assert len(links(aud.get(f"/evals/{result.id}?tag=a"), "/runs/")) == 2
    assert aud.get(f"/evals/{result.id}?tag=none&variant=none").status_code == 200
    assert aud.get("/evals/none").status_code == 404


def test_a_pattern_leads_to_its_runs(as_, agent):
    invalid = [agent.run_sync(ask("echo", text=n)).id for n in range(2)]
    agent.run_sync(ask("echo", text="fine"))
    waiting, aud = agent.run_sync(REFUND).id, as_("aud")
    patterns = aud.get("/patterns")
    assert "echo invalid 2 of 4 runs 2 of 3 calls" in words(patterns)
    assert listed(aud.get(links(patterns, "/patterns/call")[0])) == invalid[::-1]
    assert listed(aud.get(links(patterns, "/patterns/status")[0])) == [waiting]


def test_a_minute_never_has_sixty_seconds():
    assert [duration(seconds) for seconds in (61, 119.7)] == ["1 min 1 s", "1 min 59 s"]
