"""For a longer search: SURELOOP_TEST_EXAMPLES=5000 pytest --timeout=0 THIS_FILE."""

import os

import pytest
from proof.application import THEMES
from proof.guards import GUARDS
from proof.machine import Machine

from sureloop.stores import open_store

EXAMPLES = int(os.environ.get("SURELOOP_TEST_EXAMPLES", 0))


def search(store, theme, seeds):
    store = open_store(store)
    for seed in seeds:
        machine = Machine(store, theme, seed)
        try:
            machine.walk()
        except BaseException as error:
            error.add_note(f"Theme {theme!r}, seed {seed}, after: {', '.join(machine.steps)}")
            raise


@pytest.mark.parametrize("theme", THEMES)
def test_no_interleaving_breaks_a_guarantee(store, theme):
    search(store, theme, range(EXAMPLES or (3 if "://" in store else 20)))


@pytest.mark.parametrize("name", GUARDS)
def test_the_machine_catches_a_guard_taken_out(monkeypatch, name):
    guard = GUARDS[name]
    for patch in guard.patches:
        monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=f"^({guard.wrong})"):
        search(":memory:", guard.theme, range(guard.seed, guard.seed + 2000))
