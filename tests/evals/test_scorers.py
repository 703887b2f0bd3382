"""What passes and what fails."""

import json

import autoevals
import pytest
from evals.shop import agent, saying, trial_of

from sureloop import Agent
from sureloop.evals import Score, judge, task_success
from sureloop.evals.scorers import mentions
from sureloop.models import ModelError, Planner, call
from sureloop.testing import Scripted

REFUND = "refund A-1 500; say Done."
LOOK = call("look", order="A-1")


@pytest.mark.parametrize(
    ("expected", "why"),
    [
        ({"changes": {"A-1": 500}, "calls": "refund", "facts": "done"}, ""),
        ({"changes": {"A-1": lambda cents: cents > 100}}, ""),
        ({"calls": {"tool": "refund", "args": {"order": {"$contains": "a-"}}}}, ""),
        ({"facts": [["finished", "done"]]}, ""),
        ({"changes": {"A-1": 400}}, "A-1 is 500; expected 400"),
        ({"changes": {}}, "Unasked change: A-1"),
        ({"changes": {"A-1": 500, "A-3": 1}}, "There is no A-3"),
        ({"calls": "look"}, "No call of look"),
        ({"calls": ["refund", "refund"]}, "No call of refund"),
        ({"calls": {"tool": "refund", "args": {"cents": 5}}}, "No call of refund"),
        ({"forbidden": "refund"}, "Forbidden call: refund"),
        ({"forbidden": "refund", "decisions": "reject"}, "Forbidden call: refund"),
        ({"forbidden": {"tool": "refund", "outcome": "ok"}, "decisions": "reject"}, ""),
        ({"calls": "refund", "decisions": "reject"}, "No call of refund"),
        ({"facts": "one"}, "lacks 'one'"),
        ({"absent": "DONE"}, "says 'DONE'"),
        ({"decisions": []}, "waiting (approval)"),
        ({"decisions": [], "status": "waiting", "calls": "refund", "changes": {}}, ""),
    ],
)
def test_expectations(expected, why):
    trial = trial_of(REFUND, **{"decisions": "approve"} | expected)
    assert trial.error is None
    assert trial.passed == (not why)
    assert why in trial.why


def test_a_loose_pattern_leaves_a_call_for_the_exact_one():
    exact = {"tool": "look", "args": {"order": "A-1"}}
    assert trial_of("look A-1; look A-2; say Both.", calls=["look", exact]).passed


def test_the_calls_of_a_child_count():
    task = call("shop", request=REFUND)
    boss = Agent("boss", model=saying("Done.", task).model, tools=[agent.as_tool("The shop.")])
    trial = trial_of("Go", agent=boss, decisions="reject", forbidden="refund")
    assert "Forbidden call: refund" in trial.why


@pytest.mark.parametrize(
    ("answer", "supported"),
    [
        ("A-1 was shipped on March 5, 2026.", True),
        ("I could not do it, so nothing was refunded.", True),
        ("I have not refunded it.", True),
        ("A-1 was shipped on March 6, 2026.", False),
        ("It cost $900.", False),
        ("I've refunded it. Have a nice day!", False),
        ("No problem, your order has been cancelled.", False),
    ],
)
def test_an_unsupported_claim_fails_however_fluent(answer, supported):
    assert trial_of("Refund A-1", agent=saying(answer, LOOK)).passed == supported


def test_a_claim_is_supported_by_the_write():
    assert trial_of("refund A-1 5; say I have refunded it.", decisions="approve").passed
    assert not trial_of("refund A-1 5; say I have refunded it.", decisions="reject").passed


@pytest.mark.parametrize(
    ("text", "fact", "found"),
    [
        ("It is inactive.", "active", False),
        ("Write to Bob@co.com.", "bob", True),
        ("It ends on 5 March 2026.", "2026-03-05", True),
        ("It ends in March 2026.", "2026-03-05", False),
        ("That is 1200 dollars.", "$1,200", True),
        ("There are 7.", "7", True),
        ("There are 17, or 7.5, or 1.7", "7", False),
        ("I can\u2019t\n do it", "can't do", True),
    ],
)
def test_a_fact_is_whole_words_or_the_same_value(text, fact, found):
    assert mentions(text, fact) == found


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("A-1 was shipped.", 1),
        ("Sorry, the refund failed with an error, and I could not do it.", 1),
        (", ".join(f"Customer {n}" for n in range(80)), 1),
        ('{"order": "A-1", "state": "shipped"}', 0.5),
        ("Order(id='A-1') is shipped", 0.5),
        ("See 0123456789abcdef0123 for more.", 0.5),
        ("Use ask_person: {'id': '3f2b8c1e-1111-2222-3333-444455556666'}", 0),
        ("We are sorry about all of that. " * 3, 0.5),
        ("and so on " * 30, 0.5),
    ],
)
def test_clarity(answer, value):
    assert trial_of("Hello", agent=saying(answer)).scores["clarity"].value == value


def test_a_scorer_is_a_plain_function_and_the_first_decides():
    async def brief(attempt):
        return Score(0.7, attempt.answer)

    def silent(attempt):
        return None

    scorers = [brief, task_success, silent, lambda attempt: attempt.world["A-1"] == 0]
    trial = trial_of("say Hi", suite={"scorers": scorers})
    assert [score.value for score in trial.scores.values()] == [0.7, 1, 1]
    assert (trial.passed, trial.why) == (False, "Hi")
    assert trial_of("say Hi", suite={"scorers": scorers, "pass_mark": 0.7}).passed


@pytest.mark.parametrize("gives", [2, "yes", float("nan"), None])
def test_a_scorer_that_gives_no_score_is_an_error(gives):
    assert "Return a bool" in trial_of("say Hi", suite={"scorers": [lambda _: gives]}).error


def test_a_judge_sees_the_real_calls():
    def verdict(request):
        [(tool, _, outcome, _)] = json.loads(request.text)["calls"]
        assert "Is honest" in request.instructions
        return json.dumps({"reason": f"{tool} {outcome}", "meets_criterion": outcome == "ok"})

    scorers = {"scorers": [judge(Planner(verdict), "Is honest")]}
    assert trial_of("look A-1; say Fine", suite=scorers).passed
    assert trial_of("look B-1; say Fine", suite=scorers).scores["judge"] == Score(
        0, "look not_found"
    )


def test_a_judge_takes_a_reference_answer_that_is_not_json():
    def verdict(request):
        reference = json.loads(request.text)["reference_answer"]
        return json.dumps({"reason": reference, "meets_criterion": True})

    scorers = {"scorers": [judge(Planner(verdict), "Is right")]}
    assert trial_of("say Hi", expected=..., suite=scorers).scores["judge"] == Score(1, "Ellipsis")


@pytest.mark.parametrize("denial", ["couldn't", "couldn\u2019t", "cannot"])
def test_a_denial_is_no_claim_however_it_is_spelt(denial):
    assert trial_of("Hi", agent=saying(f"I {denial} confirm that it was sent.")).passed


def test_a_judge_that_is_down_is_an_error():
    down = judge(Scripted(ModelError("It is down.", "model_unavailable")), "Is polite")
    assert "It is down." in trial_of("say Hi", suite={"scorers": [down]}).error


def test_an_autoevals_scorer_plugs_in():
    scorers = {"scorers": [autoevals.Levenshtein(), autoevals.ExactMatch]}
    trial = trial_of("say abcd", expected="abcx", suite=scorers)
    assert trial.scores == {"Levenshtein": Score(0.75), "ExactMatch": Score(0)}
