import pytest
from console.shop import REFUND, ask, eventually, serving
from fastapi import FastAPI, Request
from playwright.sync_api import expect

from sureloop.console import Console
from sureloop.demos import support
from sureloop.evals import Case, Suite, evaluate_sync
from sureloop.testing import Clock

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)


@pytest.fixture
def browser(chromium):
    """A profile in which a script's error, or anything that the policy blocks, fails the test."""
    context, faults = chromium.new_context(), []
    context.on("weberror", lambda error: faults.append(str(error.error)))
    context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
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
                "**/*", lambda r: r.abort() if r.request.resource_type == "fetch" else r.continue_()
            )
        page.goto(url + path)
        return page

    return tab


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_from_the_link_to_an_approved_change_at_the_support_desk(browser, tmp_path):
    desk = support.Desk.create(tmp_path / "desk")
    console = Console(
        support.agent.using(deps=desk, store=tmp_path / "desk.db"), examples=support.REQUESTS
    )
    with serving(console) as url:
        page = browser.new_page()
        page.goto(f"{url}/?token={console.token}")
        assert console.token not in page.url + page.evaluate("document.cookie")
        page.get_by_role("link", name="Start a run").click()
        button(page, "Cancel the subscription for jane@co.com").click()
        button(page, "Start run").click()
        expect(page.locator(".item")).to_contain_text("jane@co.com")
        expect(page.locator("#badge")).to_have_text("1")
        assert desk.customer("jane@co.com").status != "cancelled"
        button(page, "Approve").click()
        expect(page.locator("#answer")).to_contain_text("cancelled")
        expect(page.locator("#changes")).to_contain_text("took effect")
        assert desk.customer("jane@co.com").status == "cancelled"

        page.get_by_label("Go on with this conversation").fill("Get details for jane@co.com")
        page.keyboard.press("Enter")
        expect(page.locator("#conversation p")).to_have_count(2)
    expect(page.locator("#offline")).to_be_visible()


def test_another_port_is_sent_neither_the_token_nor_its_path(browser, agent):
    console, neighbour, heard = Console(agent), FastAPI(), []

    @neighbour.get("/{path:path}")
    def listen(request: Request):
        heard.append(str(request.headers))

    with serving(console) as url, serving(neighbour) as next_door:
        page = browser.new_page()
        page.goto(f"{url}/?token={console.token}")
        expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        door = page.url.split("/")[-2]
        page.evaluate("url => location = url", f"{next_door}/")
        page.wait_for_url(f"{next_door}/")
    assert heard and console.token not in str(heard) and door not in str(heard)


def test_enter_in_the_reason_rejects(tab, agent):
    agent.run_sync(REFUND)
    page = tab()
    expect(button(page, "Reject")).to_be_enabled()
    page.get_by_label("Reason for rejecting").fill("Not ours")
    page.keyboard.press("Enter")
    expect(page.locator("#timeline")).to_contain_text("Rejected by boss: Not ours")
    expect(page.locator("#status")).to_have_text("done")
    assert agent.deps.refunds == []


def test_the_keyboard_alone_approves(tab, agent):
    agent.run_sync(REFUND)
    page = tab()
    expect(button(page, "Approve")).to_be_enabled()
    for key in ("Tab", "Enter", "Tab", "Tab"):  # The skip link, the request, the button.
        page.keyboard.press(key)
    expect(button(page, "Approve")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("done")
    assert len(agent.deps.refunds) == 1


def test_a_double_click_and_other_tabs_give_one_effect(tab, agent):
    agent.run_sync(REFUND)
    first, second, third = tab(), tab(live=False), tab(live=False)
    button(first, "Approve").dblclick()
    expect(first.locator("#status")).to_have_text("done")
    button(second, "Approve").click()
    expect(second.locator("#status")).to_have_text("done")
    button(third, "Reject").click()
    expect(third.get_by_role("alert")).to_contain_text("already decided: approved, by boss")
    assert agent.deps.refunds == [("A-100", 500)]


def test_an_expired_approval_cannot_be_given(tab, agent):
    agent.run_sync(REFUND)
    live, stale = tab(), tab(live=False)
    expect(live.locator(".left")).to_contain_text("23 h")
    with Clock() as clock:
        clock.advance(days=2)
        expect(live.locator(".item")).to_contain_text("has expired")
        expect(button(live, "Approve")).to_have_count(0)
        button(stale, "Approve").click()
        expect(stale.get_by_role("alert")).to_contain_text("has expired")
    assert agent.deps.refunds == []


def test_markup_in_a_tool_result_is_text(tab, agent):
    markup = "<b id=rogue>bold</b><script>document.title='ran'</script></pre></main>"
    run = agent.run_sync(ask("echo", text=markup), drive=False)
    page = tab(f"/runs/{run.id}")
    agent.resume_sync(run.id)
    for _ in ("as the page's script puts it in", "as it loads"):
        page.locator("summary", has_text="echo").click()
        expect(page.locator("details[open] pre")).to_have_text(markup)
        expect(page.locator("#answer")).to_contain_text(markup)
        expect(page.locator("#rogue, main script")).to_have_count(0)
        page.reload()


def test_a_doubt_is_settled_a_hand_off_answered_and_a_run_cancelled(tab, agent):
    agent.run_sync(ask("ship"))
    agent.run_sync(ask("ask_person", question="Which one?"))
    page = tab()
    button(page, "It happened").click()
    expect(page.locator("#changes")).to_contain_text("took effect")
    page = tab()
    page.get_by_label("Your answer").fill("The red one")
    button(page, "Answer").click()
    expect(page.locator("#answer")).to_contain_text("The red one")
    page = tab(f"/runs/{agent.run_sync(REFUND).id}")
    page.get_by_text("Cancel run").click()
    button(page, "Yes, cancel it").click()
    expect(page.locator("#timeline")).to_contain_text("Cancelled by boss")


def test_a_new_item_spares_what_is_typed_and_takes_no_click_meant_for_another(tab, agent):
    agent.run_sync(REFUND)
    page = tab()
    page.get_by_label("Reason for rejecting").fill("Half a thou")
    expect(button(page, "Approve")).to_be_enabled()
    page.evaluate("""() => new MutationObserver(() => {
        const buttons = [...document.querySelectorAll('[value=approved]')]
        window.takesClicks ??= buttons.map(button => !button.disabled)
    }).observe(document.body, {childList: true})""")
    agent.run_sync(ask("refund", order="B-200", cents=900))
    expect(page.locator(".item")).to_have_count(2)
    assert page.evaluate("takesClicks") == [False, False]
    page.keyboard.type("ght")
    expect(page.get_by_label("Reason for rejecting").last).to_have_value("Half a thought")


def test_forms_work_without_javascript(chromium, agent):
    agent.run_sync(REFUND)
    console = Console(agent)
    with serving(console) as url, chromium.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(url)
        page.get_by_label("Token").fill(console.token)
        page.keyboard.press("Enter")
        button(page, "Approve").click()
        assert eventually(lambda: agent.deps.refunds) == [("A-100", 500)]


def test_no_page_is_wider_than_a_phone(tab, agent, url):
    run = agent.run_sync(
        ask("clerk", request=ask("refund", order="A" * 300, cents=1)), user="u" * 90
    )
    result = evaluate_sync(Suite("hello", agent, [Case("Hello")]), store=agent.store)
    page = tab()
    page.set_viewport_size({"width": 340, "height": 700})
    for path in ("/", "/runs", f"/runs/{run.id}", "/evals", f"/evals/{result.id}", "/patterns"):
        assert page.goto(url + path).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
