"""What the pages make of answers, long values, other languages, long runs and evals."""

import re
from dataclasses import replace

import pytest
from console.shop import REFUND, Client, ask, in_turn, links, listed, words

from sureloop import Limits
from sureloop.evals import Case, Eval, Suite, evaluate_sync, list_evals
from sureloop.evals.chart import svg
from sureloop.evals.storage import save_eval, save_trial
from sureloop.lowlevel import run_sync
from sureloop.models import ModelError, Planner, call
from sureloop.testing import Scripted, StandIn
from sureloop.testing.provider import error


@pytest.fixture
def answer(as_, agent):
    """The HTML of an answer that follows one call."""
    aud = as_("aud")

    def answer(text):
        model = Planner(
            lambda r: text.replace("ID", r.calls[0].id) if r.calls else call("echo", text="x")
        )
        page = aud.get(f"/runs/{agent.using(model=model).run_sync('Go').id}").text
        return re.search(r'<div class="markdown">(.*?)</div>', page, re.DOTALL)[1]

    return answer


def test_an_answer_is_markdown(answer):
    html = answer("# Title\n**Bold** `code`\n\n3. one\n\n| a |\n|--:|\n| 1 |\n\n```\n<b>\n```")
    for part in ("<h3", "<strong>Bold", "<code>code", 'start="3"', "<td", "<pre>&lt;b&gt;"):
        assert part in html
    assert "style=" not in html


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x> <script>x</script>",
        "[x](javascript:alert(1)) [x](data:text/html,x) [x](/act) [x](//other.example)",
        "[x](https://bank.example@other.example/)",
        "[2]\n\n[2]: https://other.example",
        "[9] [1 rejected] `[1]`",
    ],
)
def test_an_answer_makes_no_markup_or_link_of_these(answer, text):
    assert not re.search("<(a|img|script)", answer(text))


def test_a_link_shows_where_it_goes_and_an_image_is_not_loaded(answer):
    html = answer("[Your bank](https://other.example/?a=1&b) ![](http://x.example/i.png) &#x202e;")
    assert "(https://other.example/?a=1&amp;b)" in html and "(http://x.example/i.png)" in html
    assert "<img" not in html and '<mark class="unseen">\\u202e' in html
    assert answer("<https://a.example>").count("a.example") == 2  # Its address, and its text.


def test_a_citation_links_to_its_call(answer):
    html = answer("So [1], [1 ok] and [ID ok].")
    assert len(re.findall(r'href="[^"]*#call-\w+" title="echo">\[1\]</a>', html)) == 3


def test_other_languages_read_as_written_and_raise_no_alarm(as_, agent):
    hebrew = "iPhone \u05e9\u05dc\u05d9 \u05dc\u05d0 \u05e2\u05d5\u05d1\u05d3"
    memo = f"{hebrew}\r\n\u0645\u06cc\u200c\u0631\u0648\u0645\n1\u202f200 € 👩\u200d💻"
    agent.run_sync(ask("pay", vendor="山田\u3000太郎", cents=1, memo=memo))
    page = as_("bob").get("/").text
    assert f'<bdi dir="rtl">{hebrew}</bdi>' in page
    assert "<mark" not in page and "invisible" not in page


def test_long_values_open_in_full(as_, agent):
    text, ann = "word " * 9000 + "END", as_("ann")
    run = agent.run_sync(ask("echo", text=text), user="ann")
    page = ann.get(f"/runs/{run.id}")
    assert text not in page.text
    assert {text in ann.get(path).text for path in links(page, "/values/")} == {True}
    assert as_("eve").get(links(page, "/values/")[0]).status_code == 404


def test_a_step_shows_what_the_model_was_asked_to_those_who_may_see_it(as_, agent):
    agent.run_sync("An earlier turn", conversation="c", user="ann")
    both = in_turn(ask("echo", text="one"), ask("read_mail"))
    run = agent.run_sync(both, conversation="c", user="ann")
    steps = links(as_("aud").get(f"/runs/{run.id}"), "/steps/")
    first, second, third = (words(as_("aud").get(path)) for path in steps)
    for fact in ("House rules.", "refund Refund part of an order.", "User An earlier turn"):
        assert fact in first
    assert ["Result of echo one" in page for page in (first, second)] == [False, True]
    assert ["Newbank" in page for page in (second, third)] == [False, True]
    assert links(as_("ann").get(f"/runs/{run.id}"), "/steps/") == []
    assert as_("ann").get(steps[0]).status_code == 403
    assert as_("aud").get(f"/steps/{run.id}?step=4").status_code == 404


def test_each_attempt_at_the_model_shows_with_its_cause(as_, agent):
    with StandIn(error(503, "Overloaded"), error(429, "Slow down"), "Hello.") as provider:
        run = agent.using(model=provider.model()).run_sync("Hi", user="ann")
    page = words(as_("aud").get(f"/runs/{run.id}"))
    assert re.search("3 attempts.*Attempt 1: failed.*503.*Attempt 2: failed.*429.*Attempt 3", page)
    for path in (f"/runs/{run.id}", f"/api/runs/{run.id}/events"):
        assert "Overloaded" not in as_("ann").get(path).text


def test_a_long_runs_timeline_comes_in_pages_that_miss_no_step(as_, agent):
    script = [call("echo", text=str(n)) for n in range(104)]
    run = agent.using(model=Scripted(*script, "See [1].")).run_sync("Go", limits=Limits(steps=300))
    aud, path, seen = as_("aud"), f"/runs/{run.id}", []
    assert f"{path}?upto=1#call-{run.calls[0].id}" in aud.get(path).text
    for query in ("", "?upto=55", "?upto=5"):
        page = aud.get(path + query)
        seen = [int(n) for n in re.findall(r"<b>Step (\d+)", page.text)] + seen
        assert query == "?upto=5" or f"?upto={seen[0] - 1}#timeline" in page.text
    assert seen == list(range(1, 106))
    agent.delete_sync(run.id)
    assert aud.get(path).status_code == 404


def test_a_conversation_is_its_turns_in_order_and_is_private(as_, agent):
    history = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "Reply"}]
    agent.import_history_sync("c/1", history, user="ann")
    for n in range(21):
        agent.run_sync(f"Turn {n}.", conversation="c/1", user="ann")
    ann = as_("ann")
    newest, oldest = (words(ann.get(f"/conversations/c%2F1?page={n}")) for n in (1, 2))
    assert re.findall(r"Turn (\d+)\.", oldest + newest) == [str(n) for n in range(21)]
    assert re.search("Old ?Reply", oldest)
    assert as_("eve").get("/conversations/c%2F1").status_code == 404
    assert "<textarea" not in as_("aud").get("/conversations/c%2F1").text


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("/runs?since=soon", "“since” must be a date such as 2026-01-31"),
        ("/runs?status=lost", "“status” must be one of 'running'"),
        ("/patterns?last=0", "“last” must be at least 1"),
        ("/evals?page=x", "“page” must be a whole number"),
        *((f"{path}?page=9", "There is no page 9") for path in ("/", "/runs", "/evals")),
        ("/patterns/status?name=done&page=9", "There is no page 9"),
        ("/nowhere", "nothing to open at this address"),
        ("/act", "nothing to open at this address"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_what_is_wrong(as_, agent, path, says):
    agent.run_sync("Hello")
    assert says in words(as_("boss").get(path))


def test_patterns_put_failures_first_and_count_as_the_list_does(as_, agent):
    for _ in range(3):
        agent.run_sync(ask("clerk", request=REFUND))
    agent.run_sync(ask("clerk", request=ask("refund", order=1, cents=1)))
    agent.deps.model_is_down = True
    agent.run_sync("Hello")
    aud = as_("aud")
    page = aud.get("/patterns")
    assert re.search("failed model unavailable 1 of 5.*waiting approval 3 of 5.*done", words(page))
    assert listed(aud.get(links(page, "/patterns/status")[1])) == listed(
        aud.get("/runs?status=waiting")
    )
    assert listed(aud.get(links(page, "/patterns/call")[0])) == listed(aud.get("/runs?status=done"))


def scored(agent, passing, cases="abcdef", down=""):
    """An eval in which the cases of `passing` pass, and those of `down` meet an outage."""

    def decide(request):
        if request.text in down:
            raise ModelError("The provider is away.", "model_unavailable")
        return call("echo", text="x") if request.text in passing and not request.calls else "No."

    suite = [Case(name, id=name, calls=[{"tool": "echo"}]) for name in cases]
    variant = {"main": agent.using(model=Planner(decide))}
    return evaluate_sync(Suite("letters", variant, suite), store=agent.store, fresh=True)


def test_an_eval_is_compared_with_the_last_whole_one_and_lists_failures_first(as_, agent):
    scored(agent, "abef")
    quick_try = scored(agent, "", cases="a")
    result, aud = scored(agent, "abcd"), as_("aud")
    assert "2 broke 2 fixed +0 points overall, within noise" in words(aud.get("/evals"))
    assert "partial: without 5 cases" in words(aud.get(f"/evals/{quick_try.id}"))
    page = aud.get(f"/evals/{result.id}")
    assert "Broke: e, f Fixed: c, d" in words(page)
    failed = result.trials_of("main", "e")[0]
    assert links(page, "/runs/")[0] == f"/runs/{failed.runs[0]}" and failed.why in words(page)
    trial = aud.get(f"/runs/{failed.runs[0]}")
    assert "Failed Trial 1 of case e" in words(trial) and failed.why in words(trial)
    assert f"/evals/{result.id}" in links(trial, "/evals/")


@pytest.mark.parametrize("down", ["abcdef", "abcd"])
def test_there_is_no_verdict_and_no_bar_without_the_data(as_, agent, down):
    earlier, result = scored(agent, "a"), scored(agent, "abcdef", down=down)
    page, left = as_("aud").get(f"/evals/{result.id}"), 6 - len(down)
    assert f"No pass rate: {left} of 6" in words(page) and f"No verdict: {left} of 6" in words(page)
    assert f"partial: {left} of 6 trials" in words(page)
    assert "<rect" not in page.text and "noise" not in page.text and "100% (" not in svg(result)
    assert "no verdict" in str(result.compare("main", "main", earlier))


def test_a_running_an_interrupted_and_a_damaged_eval_say_so(mount, agent):
    store, whole = agent.store, scored(agent, "a")
    begun: Eval = replace(whole, id="begun", created=whole.created + 1)
    run_sync(save_eval(store, begun))
    run_sync(save_trial(store, "begun", whole.trials[0]))
    with Client(mount(agent), "aud") as aud:
        claim = run_sync(store.claim("eval begun"))
        assert "running: 1 of 6" in words(aud.get("/evals"))
        run_sync(claim.release())
        assert "interrupted: 1 of 6" in words(aud.get("/evals/begun"))
        run_sync(store.put(f"eval {whole.id}", '["main","a",1]', "{"))
        run_sync(store.put("evals", "begun", "[]"))
        page = words(aud.get("/evals").raise_for_status())
        assert "1 damaged trial" in page and "1 eval cannot be shown" in page
        assert "damaged" in words(aud.get("/evals/begun"))
    assert [result.damaged for result in run_sync(list_evals(store))] == [1]
