"""The arithmetic, against values worked out another way."""

from itertools import combinations, product

import pytest

from sureloop.evals import Eval, Trial
from sureloop.evals.results import CaseInfo
from sureloop.evals.stats import all_pass, percentile, sign_test, wilson


@pytest.mark.parametrize(("passed", "count"), [(1, 2), (8, 12), (81, 263)])
def test_each_end_of_the_interval_is_just_significant(passed, count):
    for end in wilson(passed / count, count):
        z = abs(passed / count - end) / (end * (1 - end) / count) ** 0.5
        assert z == pytest.approx(1.96, abs=1e-3)


def test_no_result_is_certain():
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert wilson(1, 10) == pytest.approx((0.7225, 1), abs=1e-4)


def test_the_sign_test_and_pass_k_by_enumeration():
    for better, worse in product(range(6), repeat=2):
        splits = [abs(sum(signs)) for signs in product((1, -1), repeat=better + worse)]
        as_uneven = sum(split >= abs(better - worse) for split in splits) / len(splits)
        assert sign_test(better, worse) == pytest.approx(as_uneven)
    draws = list(combinations([1, 1, 1, 0, 0], 2))
    assert all_pass(3, 5, 2) == sum(map(all, draws)) / len(draws)
    assert 0 < sign_test(5000, 5100) < 1


def test_percentiles():
    assert [percentile(range(1, 101), share) for share in (0.5, 0.95)] == [50, 95]
    assert percentile([7], 0.5) == 7


def test_repeating_the_same_cases_does_not_narrow_the_interval():
    passes = {"a": [True] * 10, "b": [True] * 5 + [False] * 5}
    trials = [
        Trial(variant="v", case=case, number=n, passed=passed)
        for case in passes
        for n, passed in enumerate(passes[case])
    ]
    stats = Eval(
        id="e",
        suite="s",
        created=0,
        variants={"v": "m"},
        cases=dict.fromkeys(passes, CaseInfo(("Hi",))),
        scorers=(),
        trials_per_case=10,
        trials=tuple(trials),
    ).stats()
    assert (stats.rate, stats.k, stats.pass_k) == (0.75, 10, 0.5)
    assert (stats.low, stats.high) == wilson(0.75, 2)
