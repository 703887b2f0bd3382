import pytest
from proof.shop import Ledger, Process, shop


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
def agent(store, ledger):
    return shop(store, ledger)


@pytest.fixture
def processes(store, ledger):
    """Starts other processes on the same store and ledger, and kills any that are left."""
    started = []

    def start(count, store=store):
        started.extend(Process(store, ledger) for _ in range(count))
        for process in started[-count:]:
            process.wait_until_ready()
        return started[-count:]

    yield start
    for process in started:
        process.kill()
