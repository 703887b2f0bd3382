import os
import shutil
from contextlib import ExitStack

import pytest
from console.shop import Client, identify, serving, shop
from fastapi import FastAPI

from sureloop.console import Console


@pytest.fixture
def agent(request, tmp_path):
    """On SQLite, or on each store in turn if the test also asks for `store`."""
    on_each = "store" in request.fixturenames
    agent = shop(request.getfixturevalue("store") if on_each else tmp_path / "runs.db")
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
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    path = os.environ.get("SURELOOP_TEST_CHROMIUM") or shutil.which("chromium")
    assert path, "Install chromium, or give its path in SURELOOP_TEST_CHROMIUM."
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--no-first-run", *(f"--disable-{name}" for name in quiet)]
        )
        yield browser
        browser.close()


@pytest.fixture
def browser(chromium, agent):
    """A profile in which a script's error, a 500 or a breach of the policy fails the test.

    It depends on `agent` so that its pages are closed before their store is removed.
    """
    context, faults = chromium.new_context(), []
    context.on("weberror", lambda error: faults.append(str(error.error)))
    context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    context.on("response", lambda reply: reply.status >= 500 and faults.append(reply.url))
    yield context
    context.close()
    assert faults == []


@pytest.fixture
def tab(browser, url):
    browser.add_cookies([{"name": "who", "value": "boss", "url": url}])

    def tab(path="/", live=True):
        page = browser.new_page()
        if not live:  # A tab that has not yet heard what happened.
            page.route(
                "**/*",
                lambda r: r.abort() if "sureloop-seen" in r.request.headers else r.continue_(),
            )
        page.goto(url + path)
        return page

    return tab
