"""For a longer search with new examples: SURELOOP_TEST_EXAMPLES=5000 pytest THIS_FILE."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from proof.application import THEMES
from proof.machine import Machine

EXAMPLES = int(os.environ.get("SURELOOP_TEST_EXAMPLES", 0))


def search(store, theme, examples, shrink=False):
    options = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
    )
    run_state_machine_as_test(lambda: Machine(store, theme), settings=options)


@pytest.mark.parametrize("theme", THEMES)
def test_no_interleaving_breaks_a_guarantee(store, theme):
    search(store, theme, EXAMPLES or (5 if "://" in store else 25), shrink=bool(EXAMPLES))
