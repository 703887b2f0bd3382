import os
import shutil
from contextlib import ExitStack

import pytest
from console.shop import Client, identify, serving, shop
from fastapi import FastAPI

from sureloop.console import Console


@pytest.fixture
def agent(tmp_path):
    agent = shop(tmp_path / "runs.db")
    yield agent
    agent.deps.gate.set()


@pytest.fixture
def mount():
    """Mount a console in an application, and give its address."""
    with ExitStack() as stack:

        def mount(*agents, **options):
            app = FastAPI()
            Console(*agents, **{"identify": identify, **options}).mount(app, "/ops/agents")
            return stack.enter_context(serving(app)) + "/ops/agents"

        yield mount


@pytest.fixture
def url(mount, agent):
    return mount(agent, sweep_seconds=3600)  # So that no sweep hides a run that was left undriven.


@pytest.fixture
def as_(url):
    with ExitStack() as stack:
        yield lambda who: stack.enter_context(Client(url, who))


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("SURELOOP_TEST_CHROMIUM") or shutil.which("chromium")
    assert path, "Install chromium, or give its path in SURELOOP_TEST_CHROMIUM."
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--no-first-run", *(f"--disable-{name}" for name in quiet)]
        )
        yield browser
        browser.close()
