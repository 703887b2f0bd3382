"""Every page in a browser, with runs in every state: its buttons, its accessibility, its width.

Set SURELOOP_SCREENSHOTS to a folder to get a picture of each page, wide, narrow and dark.
"""

import itertools
import os
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from console.shop import REFUND, ask, in_turn, proposal, together

from sureloop import File, Limits
from sureloop.evals import Case, Suite, evaluate_sync
from sureloop.models import Planner

pytestmark = pytest.mark.browser

ANSWER = """## Findings
The order is **late** [1]. See [the carrier](https://carrier.example/track?id=7).

| Order | Days |
|---|---|
| A-100 | 4 |

- Offer `FREESHIP`
- iPhone \u05e9\u05dc\u05d9 \u05dc\u05d0 \u05e2\u05d5\u05d1\u05d3
"""
LOOKS = {"wide": (1280, "light"), "narrow": (340, "light"), "dark": (1280, "dark")}


def makers(agent):
    """For each state, a function that makes a new run in it."""

    def start(text, **options):
        name = os.urandom(4).hex()
        return agent.run_sync(
            text.replace("A-100", name), user="root", conversation=name, **options
        )

    def failed():
        agent.deps.model_is_down = True
        run = start("Hello")
        agent.deps.model_is_down = False
        return run

    def done():
        model = Planner(lambda r: ANSWER if r.calls else proposal(ask("receipt")))
        files, name = [File(b"a,b", "text/csv", "orders.csv")], os.urandom(4).hex()
        asked = agent.using(model=model)
        return asked.run_sync("Where is my order?", user="root", conversation=name, files=files)

    payment = ask("pay", vendor="Newbank", cents=9000, memo="For A-100\u202e")
    return {
        "running": lambda: start("Hello", drive=False),
        "approval": lambda: start(in_turn(ask("read_mail"), payment)),
        "group": lambda: start(together(REFUND, ask("email", to="A-100@a.example"))),
        "child": lambda: start(ask("clerk", request=ask("refund", order="A" * 300, cents=1))),
        "handoff": lambda: start(ask("ask_person", question="Which one?")),
        "doubt": lambda: start(ask("ship")),
        "timer": lambda: start(ask("wait", days=1)),
        "external": lambda: start(ask("transfer", ref="A-100")),
        "stopped": lambda: start(ask("echo", text="hi"), limits=Limits(steps=1)),
        "failed": failed,
        "cancelled": lambda: agent.cancel_sync(start(REFUND).id, by="u" * 90),
        "done": done,
        "direct": lambda: agent.call_sync("email", {"to": os.urandom(4).hex()}, user="root"),
    }


def other_pages(agent, run):
    cases = [Case(ask("echo", text=word), id=word, calls=[{"tool": "echo"}]) for word in "abc"]
    idle = agent.using(model=Planner(lambda _: "No."))
    names = ("anthropic:claude-with-a-very-long-name-1", "anthropic:claude-with-a-very-long-name-2")
    for pair in ((agent, idle), (idle, agent)):
        suite = Suite("echoes", dict(zip(names, pair, strict=True)), cases, trials=5)
        result = evaluate_sync(suite, store=agent.store)
    return {
        "runs": "/runs",
        "search": "/runs?q=nothing&tool=refund",
        "evals": "/evals",
        "eval": f"/evals/{result.id}",
        "trial": f"/runs/{result.trials[0].runs[0]}",
        "patterns": "/patterns",
        "pattern": "/patterns/status?name=done",
        "tools": "/call",
        "call": "/call?agent=shop&tool=pay",
        "step": f"/steps/{run.id}?step=2",
        "values": f"/values/{run.id}?call={run.calls[0].id}",
        "error": "/runs?since=soon",
    }


@pytest.fixture
def page(browser, url):
    browser.add_cookies([{"name": "who", "value": "root", "url": url}])
    page = browser.new_page()
    page.clock.install()  # So that a test need not wait for new buttons to take clicks.
    return page


def open_all(page, address):
    page.goto(address)
    page.clock.run_for(700)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    return page.locator("main button")


def press(page, button):
    """Fill in the button's form, press it, and see that the server takes the request."""
    for field in button.locator("xpath=ancestor::form").locator("textarea[required]").all():
        field.fill("5")
    leads_to = {"Send": "/conversations/", "Start run": "/conversations/", "Call pay": "/runs/"}
    part = leads_to.get(button.inner_text(), "")
    with page.expect_response(lambda r: "sureloop-seen" not in r.request.headers) as response:
        button.click()
    assert response.value.status == 200, response.value.url
    page.wait_for_url(lambda address: part in address)


OPEN = {"Yes, cancel it", "Send"}
BUTTONS = {
    "running": OPEN,
    "approval": {*OPEN, "Approve", "Reject"},
    "group": {*OPEN, "Approve", "Always approve", "Approve all", "Reject"},
    "child": {*OPEN, "Approve", "Reject"},
    "handoff": {*OPEN, "Answer"},
    "doubt": {*OPEN, "It happened", "It did not happen"},
    "timer": {*OPEN, "Go on now"},
    "external": OPEN,
    "stopped": {*OPEN, "Resume"},
    "failed": {*OPEN, "Resume"},
    "cancelled": {"Send"},
    "done": {"Send"},
    "direct": {"Yes, cancel it", "Approve", "Always approve", "Reject"},
}


@pytest.mark.parametrize("state", BUTTONS)
def test_every_button_of_a_run_works(page, url, agent, store, state):
    pressed = set()
    for where in ("/runs/{0.id}", "/conversations/{0.conversation}", "/"):
        for number in itertools.count():  # Each press gets a run of its own.
            run = makers(agent)[state]()
            buttons = open_all(page, url + where.format(run))
            if where == "/":
                buttons = page.locator(f".group:has(a[href$='{run.id}']) button")
            if number < (count := buttons.count()):
                pressed.add(buttons.nth(number).inner_text())
                press(page, buttons.nth(number))
            agent.cancel_sync(run.id, by="test")
            if number + 1 >= count:
                break
    assert pressed == BUTTONS[state]


def test_every_other_button_works(page, url, agent, store):
    pressed = set()
    for path in other_pages(agent, makers(agent)["done"]()).values():
        for number in range(open_all(page, url + path).count()):
            button = open_all(page, url + path).nth(number)
            pressed.add(button.inner_text())
            press(page, button)
    assert pressed == {"Start run", "Search", "Filter", "Call pay"}


def test_every_page_is_accessible_and_fits_a_phone(page, url, agent):
    paths = {
        f"empty{path.replace('/', '-')}": path for path in ("/", "/runs", "/evals", "/patterns")
    }
    faults = [fault for name, path in paths.items() for fault in inspect(page, name, url + path)]
    runs = {state: make() for state, make in makers(agent).items()}
    paths = {"inbox": "/"} | other_pages(agent, runs["done"])
    paths |= {f"run-{state}": f"/runs/{run.id}" for state, run in runs.items()}
    for state in ("done", "group", "failed", "running"):
        paths[f"chat-{state}"] = f"/conversations/{runs[state].conversation}"
    faults += [fault for name, path in paths.items() for fault in inspect(page, name, url + path)]
    assert faults == []


def inspect(page, name, address):
    open_all(page, address)
    for look, (width, scheme) in LOOKS.items():
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        # A button that is still fading in has less contrast than it will have.
        page.evaluate("document.getAnimations().forEach(each => each.cancel())")
        if folder := os.environ.get("SURELOOP_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{look}.png"), full_page=True)
        if look == "narrow":
            # A card hides what overflows it, so the page's own width would not show that.
            beyond = page.evaluate("""[...document.querySelectorAll("main :is(a, button, td, dd)")]
                .filter(each => each.getBoundingClientRect().right > innerWidth).length""")
            if beyond or page.evaluate("document.documentElement.scrollWidth") > width:
                yield name, "wider than a phone"
            continue
        # Only the colours differ in the dark.
        only = {"runOnly": ["color-contrast"]} if scheme == "dark" else {}
        found = Axe().run(page, options={"resultTypes": ["violations"], **only})
        for violation in found.response["violations"]:
            if violation["impact"] in ("serious", "critical"):
                yield name, look, violation["id"], violation["nodes"][0]["html"][:150]
