"""Trials, their storage, and going on after an interruption."""

import asyncio
import runpy

import pytest
from evals.shop import agent, obey, saying, suite_of, trial_of
from pydantic import create_model

from sureloop import Limits, UsageError
from sureloop.evals import Case, Eval, evaluate, find_patterns, judge, list_evals, read_eval
from sureloop.lowlevel import read_run
from sureloop.models import Fallback, ModelError, Planner
from sureloop.stores import Query, open_store
from sureloop.testing.provider import StandIn, error
from sureloop.text import dumps

REFUND = Case("refund A-1 500; say Done.", decisions="approve", changes={"A-1": 500})


async def test_each_trial_has_a_fresh_world_and_is_stored_with_its_runs(store):
    result = await evaluate(suite_of(REFUND), trials=3, store=store)
    assert result.complete and result.stats().passed == 3
    [listed] = await list_evals(store)
    assert listed.stats() == (await read_eval(store, result.id[:6])).stats() == result.stats()
    run = await read_run(open_store(store), listed.trials[0].runs[0])
    assert run.calls[0].took_effect and run.calls[0].decisions[0].by == "eval"
    assert Eval.from_json(dumps(result.to_dict())) == result


def test_turns_share_a_world_and_a_history_and_take_decisions_in_order():
    heard = []
    listening = agent.using(model=Planner(lambda r: heard.append(len(r.messages)) or obey(r)))
    trial = trial_of(
        ["refund A-1 5; say One.", "refund A-2 7; say Two.", "ask Which?; repeat"],
        agent=listening,
        decisions=["approve", "reject: too much", "answer: The red one"],
        changes={"A-1": 5},
        facts="red one",
    )
    assert trial.passed and len(trial.runs) == 3 and trial.steps == 6
    assert heard == sorted(set(heard))


def test_a_turn_that_was_never_reached_fails_the_case():
    assert not trial_of(["refund A-1 5; say One.", "say Two."], status="waiting").passed


def test_a_world_may_yield_and_is_cleaned_up():
    folders = []

    def world(folder):
        yield {"A-1": 0}
        folders.append(folder)

    assert trial_of("look A-1; say Hi", calls="look", suite={"world": world}).passed
    assert len(folders) == 1 and not folders[0].exists()


async def test_no_trial_is_left_for_a_server_or_a_person(store):
    own = agent.using(store=store)
    await evaluate(suite_of(Case(REFUND.request, status="waiting"), agent=own))
    assert await own.runs() == []
    assert [run.status for run in await own.store.find(Query(any_sandbox=True))] == ["cancelled"]


async def test_concurrency_is_bounded():
    inside, most, full = 0, 0, asyncio.Event()

    async def slow(request):
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        if inside == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.01)
        inside -= 1
        return "Hi"

    suite = suite_of(Case("Hi"), agent=agent.using(model=Planner(slow)))
    await evaluate(suite, trials=12, concurrency=3)
    assert most == 3


async def test_an_outage_is_an_error_and_only_that_trial_is_run_again(store):
    with StandIn("Hi", error(503), "Hi", "Hi") as provider:
        model = provider.model(retries=0, price=(1, 2))
        suite = suite_of(Case("Hello", facts="hi"), agent=agent.using(model=model))
        first = await evaluate(suite, trials=3, concurrency=1, store=store)
        assert (first.stats().rate, first.stats().errors, first.complete) == (1, 1, False)
        with pytest.raises(AssertionError, match="unavailable"):
            first.require(0.5)
        second = await evaluate(suite, trials=3, store=store)
    assert second.id == first.id and second.complete and len(provider.requests) == 4
    assert second.stats().tokens == 15 and second.stats().cost_usd == pytest.approx(20e-6)


async def test_a_dead_provider_is_not_asked_for_every_trial():
    def down(request):
        raise ModelError("No key.")

    suite = suite_of(Case("Hi"), agent=agent.using(model=Planner(down)))
    result = await evaluate(suite, trials=500, concurrency=1)
    assert result.stats().rate is None and len(result.trials) == 10


async def test_an_interrupted_eval_continues_unless_something_changed(store):
    def suite(instructions="Be brief."):
        return suite_of(REFUND, agent=agent.using(instructions=instructions), trials=6)

    async def count(trial):
        seen.append(trial)
        if len(seen) == 2:
            running.cancel()

    seen = []
    running = asyncio.create_task(evaluate(suite(), concurrency=1, store=store, on_trial=count))
    await asyncio.wait([running])
    [cut] = await list_evals(store)
    assert len(cut.trials) == 2 and not cut.complete
    assert (await evaluate(suite("Be kind."), store=store)).id != cut.id
    continued = await evaluate(suite(), store=store, on_trial=count)
    assert continued.id == cut.id and continued.complete and len(seen) == 6
    assert (await evaluate(suite(), store=store)).id != cut.id


def with_child(**changes):
    return {"agent": agent.using(tools=[agent.using(**changes).as_tool("Help.")])}


def answering(kind):
    return {"agent": agent.using(output=create_model("Answer", total=kind))}


@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        (lambda text: with_child(instructions=text), "Be brief.", "Be kind."),
        (lambda model: with_child(model=model), "ollama:a", "ollama:b"),
        (
            lambda last: {"agent": agent.using(model=Fallback("ollama:a", last))},
            "ollama:b",
            "ollama:c",
        ),
        (lambda model: {"scorers": [judge(model, "Polite?")]}, "ollama:a", "ollama:b"),
        (answering, int, str),
    ],
)
def test_no_eval_continues_across_a_change_in_any_part(make, old, new):
    first, again, changed = (suite_of(REFUND, **make(x)).fingerprint(1) for x in (old, old, new))
    assert first == again != changed


def test_no_eval_continues_across_a_change_in_a_cases_own_world(tmp_path):
    def fingerprint(orders):
        (path := tmp_path / "worlds.py").write_text(f"def world(folder): return {orders}")
        return suite_of(Case("Hi", world=runpy.run_path(str(path))["world"])).fingerprint(1)

    assert fingerprint({}) == fingerprint({}) != fingerprint({"A-1": 0})


def test_a_reference_answer_may_be_any_object():
    def fits(attempt):
        return bool(attempt.case.expected(attempt.answer))

    assert trial_of("say Hi", expected=str.istitle, suite={"scorers": fits}).passed


def test_a_fault_in_the_suite_is_an_error_that_names_its_place():
    trial = trial_of("say Hi", suite={"state": lambda deps: deps["missing"]})
    assert "KeyError at test_runner.py" in trial.error


def test_a_limit_is_a_failure_and_invalid_calls_are_counted():
    limited = agent.using(limits=Limits(steps=2))
    trial = trial_of("refund A-1 five; refund A-1 six; say Done", agent=limited)
    assert (trial.error, trial.passed, trial.invalid_calls) == (None, False, 2)
    assert "stopped (steps)" in trial.why


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (suite_of(), "no cases"),
        (suite_of(REFUND, REFUND), "2 cases have the id"),
        (suite_of(REFUND, state=None), "state="),
        (suite_of(Case("Hi", forbidden="refnud")), "'refnud'. The tools are"),
        (suite_of(REFUND, agent="shop"), "give an Agent"),
        (suite_of(REFUND, pass_mark=80), "pass_mark is"),
        (suite_of(REFUND, trials=0), "trials is a whole number"),
    ],
)
async def test_a_suite_that_cannot_be_scored_is_refused(suite, message):
    with pytest.raises(UsageError, match=message):
        await evaluate(suite)


async def test_variants_are_compared_case_by_case():
    cases = [
        Case(f"say {n}", id=f"c{n}", facts=str(n), tags="few" * (n < 3) or []) for n in range(8)
    ]
    result = await evaluate(suite_of(*cases, agent={"good": agent, "bad": saying("0")}))
    [change] = result.comparisons()
    assert (change.difference, change.better, change.within_noise) == (-7 / 8, (), False)
    assert change.worse == tuple(f"c{n}" for n in range(1, 8))
    assert "within noise" in str(result.tagged("few").comparisons()[0])
    result.require(1 / 8)
    with pytest.raises(AssertionError, match="bad, c1: The answer lacks '1'"):
        result.require(0.5)


async def test_patterns(store):
    shop = agent.using(store=store, deps={"A-1": 0})
    await shop.run("look A-1; look A-1; say Hi")
    lost = await shop.run("look A-1; look B-1; say Hi")
    waits = await shop.run("refund A-1 5", user="ann")
    found = await find_patterns(store)
    assert [(p.name, p.detail, p.count, p.rate, p.example) for p in found.statuses] == [
        ("waiting", "approval", 1, 1 / 3, waits.id),
        ("done", None, 2, 2 / 3, lost.id),
    ]
    assert [(p.detail, p.count, p.rate, p.runs) for p in found.calls] == [
        ("not_found", 1, 1 / 4, 1),
        ("ok", 3, 3 / 4, 2),
    ]
    assert found.calls[0].p95_seconds == lost.seconds
    assert (await find_patterns(store, Query(user="ann"))).runs == 1
