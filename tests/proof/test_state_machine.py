"""For a longer search with new examples: SURELOOP_TEST_EXAMPLES=5000 pytest THIS_FILE."""

import os
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from proof.machine import Machine, without_backoff
from sureloop.state import State

from sureloop import driving, history
from sureloop.calls import CallState
from sureloop.tools import execute, gates

EXAMPLES = int(os.environ.get("SURELOOP_TEST_EXAMPLES", 0))


def search(store, examples, shrink=False):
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
    with without_backoff():
        run_state_machine_as_test(lambda: Machine(store), settings=options)


def test_no_interleaving_breaks_a_guarantee(store):
    search(store, EXAMPLES or (25 if "://" in store else 100), shrink=bool(EXAMPLES))


def without_open_calls(turn, whole=history._exchange):
    closed = [call for call in turn.calls if call.outcome]
    return whole(replace(turn, calls=closed, exchange=None))


async def nothing(*_):
    return None


GUARDS = {
    "ran twice": (execute._Execution, "may_retry", lambda self: True),
    "unapproved": (gates, "_needs_approval", nothing),
    "misreported": (CallState, "in_doubt", False),
    "duplicated": (gates, "find_twin", lambda *_: None),
    "out of order": (State, "blocked", lambda self, write: False),
    "invalid history": (history, "_exchange", without_open_calls),
    "stranded": (driving, "_decided_meanwhile", nothing),
}


@pytest.mark.parametrize("wrong", GUARDS)
def test_the_machine_catches_a_guard_taken_out(monkeypatch, wrong):
    monkeypatch.setattr(*GUARDS[wrong])
    with pytest.raises(AssertionError, match=f"^{wrong}"):
        search(":memory:", 3000)
