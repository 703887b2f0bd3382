from contextlib import ExitStack

import pytest
from console.shop import identify, serving, shop
from fastapi import FastAPI

from sureloop.console import Console


@pytest.fixture
def agent(request, tmp_path):
    on_each = "store" in request.fixturenames
    agent = shop(request.getfixturevalue("store") if on_each else tmp_path / "runs.db")
    yield agent
    agent.deps.gate.set()


@pytest.fixture
def mount():
    """Mount a console in an application, and give its address."""
    with ExitStack() as stack:

        def mount(agent, **options):
            app = FastAPI()
            Console(agent, **{"identify": identify, **options}).mount(app, "/ops")
            return stack.enter_context(serving(app)) + "/ops"

        yield mount


@pytest.fixture
def url(mount, agent):
    return mount(agent)
