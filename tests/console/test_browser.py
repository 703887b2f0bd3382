import asyncio
import re
from threading import Event

import pytest
from console.shop import REFUND, ask, button, eventually, serving, together
from fastapi import FastAPI, Request
from playwright.sync_api import expect

from sureloop import UsageError
from sureloop.console import Console
from sureloop.demos import support
from sureloop.models import Planner, Usage
from sureloop.testing import Clock, StandIn, Turn
from sureloop.testing.provider import error

pytestmark = pytest.mark.browser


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
        expect(page.locator(".answer")).to_contain_text("cancelled")
        expect(page.locator(".item").first).to_contain_text("took effect")
        assert desk.customer("jane@co.com").status == "cancelled"

        page.get_by_label("Go on with this conversation").fill("Get details for jane@co.com")
        page.keyboard.press("Enter")
        expect(page.locator(".turn")).to_have_count(2)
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
    expect(page.locator(".item")).to_contain_text("Rejected by boss: Not ours")
    assert agent.deps.refunds == []


def test_twenty_approvals_take_twenty_keystrokes(tab, agent, store):
    for n in range(16):
        agent.run_sync(ask("refund", order=f"A-{n}", cents=1))
    agent.run_sync(together(*(ask("email", to=to) for to in "abcd")))
    page = tab()
    expect(button(page, "Approve").first).to_be_enabled()
    for _ in range(20):
        page.keyboard.press("Enter")
    expect(page.locator(".item", has_text="took effect")).to_have_count(20)
    assert (len(agent.deps.refunds), agent.deps.emails) == (16, list("abcd"))
    expect(page.get_by_role("heading", name="Nothing is waiting")).to_be_visible()


def test_space_a_held_key_and_enter_on_a_flagged_card_approve_nothing(tab, agent):
    runs = [agent.run_sync(ask("refund", order=order, cents=1)) for order in ("\u202e", "B", "A")]
    page = tab()
    expect(button(page, "Approve").first).to_be_enabled()
    page.keyboard.press("Space")
    page.evaluate("scrollTo(0, 0)")
    for _ in range(3):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(page.locator(".item").first).to_contain_text("took effect")
    assert agent.get_sync(runs[1].id).pending
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".item", has_text="took effect")).to_have_count(2)
    expect(page.locator(".item").last).to_be_focused()
    assert agent.get_sync(runs[0].id).pending


def test_rejecting_one_email_of_six_sends_the_other_five(tab, agent, store):
    agent.run_sync(together(*(ask("email", to=to) for to in "abcdef")))
    page = tab()
    button(page, "Reject").first.click()
    expect(page.locator(".group")).to_contain_text("5 waiting")
    button(page, "Approve all").click()
    expect(page.locator(".item", has_text="took effect")).to_have_count(5)
    assert agent.deps.emails == list("bcdef")


def test_a_value_is_edited_on_its_card(tab, agent, store):
    agent.run_sync(together(ask("pay", vendor="V", cents=900, memo="\nA\r\nB"), REFUND))
    page = tab()
    page.get_by_text("Change cents, memo").click()
    page.get_by_role("textbox", name="cents").fill("-")
    button(page, "Approve all").click()
    expect(page.get_by_role("alert")).to_contain_text("Approve that one by itself")
    button(page, "Approve with changes").click()
    expect(page.locator(".item [role=alert]")).to_contain_text("cents must be a number")
    page.get_by_role("textbox", name="cents").fill("800")
    button(page, "Approve with changes").click()
    expect(page.locator(".item").first).to_contain_text("took effect")
    assert agent.deps.refunds == [("V", 800, "\nA\r\nB")]


def test_a_double_click_and_other_tabs_give_one_effect(tab, agent, store):
    agent.run_sync(ask("refund", order="B-200", cents=900))
    agent.run_sync(REFUND)
    first, second, third = tab(), tab(live=False), tab(live=False)
    button(first, "Approve").first.dblclick()
    expect(first.locator(".item").first).to_contain_text("took effect")
    with second.expect_response("**/act") as repeated:
        button(second, "Approve").first.click()
    assert repeated.value.ok
    button(third, "Reject").first.click()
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
        agent.recover_sync()
        expect(live.get_by_role("heading", name="Nothing is waiting")).to_be_visible()
        expect(live.locator(".item")).to_contain_text("has expired")
    assert agent.deps.refunds == []


def test_markup_in_a_tool_result_is_text(tab, agent):
    markup = "<b id=rogue>bold</b><script>document.title='ran'</script></pre></main>"
    run = agent.run_sync(ask("echo", text=markup), drive=False)
    page = tab(f"/runs/{run.id}")
    agent.resume_sync(run.id)
    for _ in ("as the page's script puts it in", "as it loads"):
        page.locator("#timeline summary", has_text="echo").click()
        expect(page.locator("details[open] pre")).to_have_text(markup)
        expect(page.locator("#answer")).to_contain_text(markup)
        expect(page.locator("#rogue, main script")).to_have_count(0)
        page.reload()


def test_a_doubt_is_settled_a_hand_off_answered_and_a_run_cancelled(tab, agent):
    agent.run_sync(ask("ship"))
    agent.run_sync(ask("ask_person", question="Which one?"))
    page = tab()
    button(page, "It happened").click()
    expect(page.locator(".item").last).to_contain_text("took effect")
    page.get_by_label("Your answer").fill("The red one")
    button(page, "Answer").click()
    expect(page.locator(".item").first).to_contain_text("Answered by boss: The red one")
    page = tab(f"/runs/{agent.run_sync(REFUND).id}")
    page.get_by_text("Cancel run").click()
    button(page, "Yes, cancel it").click()
    expect(page.locator("#timeline")).to_contain_text("Cancelled by boss")


def test_an_arrival_or_somebody_elses_decision_moves_nothing(tab, agent, store):
    agent.run_sync(REFUND)
    above = agent.run_sync(ask("refund", order="B-200", cents=900))
    page = tab()
    expect(button(page, "Approve").last).to_be_enabled()  # A new page takes no click at first.
    approve = button(page, "Approve").last.element_handle()
    approve.hover()
    page.get_by_label("Reason for rejecting").last.fill("Half a thou")
    place = approve.bounding_box()
    agent.run_sync(ask("refund", order="C-300", cents=700))
    agent.reject_sync(above.id, above.pending[0].id, by="bob")
    expect(page.locator(".item")).to_have_count(3)
    expect(page.locator(".item").first).to_contain_text("Rejected by bob")
    assert approve.bounding_box() == place
    page.keyboard.type("ght")
    expect(page.get_by_label("Reason for rejecting").first).to_have_value("Half a thought")
    page.mouse.down()
    page.mouse.up()
    assert eventually(lambda: agent.deps.refunds) == [("A-100", 500)]


def test_a_card_that_has_just_appeared_takes_no_click(tab, agent):
    page = tab()
    page.evaluate("""() => new MutationObserver(() => document.querySelector(".approve")?.click())
        .observe(document.querySelector("#inbox"), {childList: true})""")
    run = agent.run_sync(REFUND)
    expect(button(page, "Approve")).to_be_enabled()
    assert agent.get_sync(run.id).pending


def test_new_runs_wait_outside_the_list_until_they_are_asked_for(tab, agent):
    run = agent.run_sync(REFUND)
    page = tab("/runs")
    agent.run_sync("Hello")
    agent.cancel_sync(run.id, by="bob")
    expect(page.locator("tbody tr")).to_have_text([re.compile("cancelled")])
    page.get_by_role("link", name="Show 1 new").click()
    expect(page.locator("tbody tr")).to_have_count(2)


def test_scroll_selection_and_open_rows_survive_on_a_runs_page(tab, agent):
    run = agent.run_sync(together(ask("echo", text="line\n" * 100), REFUND))
    page = tab(f"/runs/{run.id}#call-{run.calls[0].id}")
    result = page.locator("details[open] pre")
    result.select_text()
    before = result.bounding_box(), page.evaluate("String(getSelection())")
    agent.approve_sync(run.id, run.pending[0].id, by="bob")
    expect(page.locator("#status")).to_have_text("done")
    assert result.bounding_box() == pytest.approx(before[0], abs=1)
    assert page.evaluate("String(getSelection())") == before[1] != ""


def test_back_puts_no_text_in_another_runs_box(tab, agent, store):
    for question in ("Which size?", "Which colour?"):
        agent.run_sync(ask("ask_person", question=question))
    page = tab()
    page.get_by_label("Your answer").first.fill("Red")
    expect(page.get_by_role("button", name="Answer").first).to_be_enabled()
    page.keyboard.press("Enter")
    expect(page.locator(".item").first).to_contain_text("Answered by boss")
    page.get_by_role("link", name="Runs").click()
    page.go_back()
    expect(page.get_by_label("Your answer")).to_have_value("")
    expect(page.locator(".item", has=page.get_by_label("Your answer"))).to_contain_text("size")


def test_after_a_restart_a_sign_in_returns_to_the_page_with_what_was_typed(browser, agent, store):
    run = agent.run_sync(ask("ask_person", question="Which?"))
    first, second, page = Console(agent), Console(agent), browser.new_page()
    with serving(first) as url:
        page.goto(f"{url}/runs/{run.id}")  # A shared link.
        page.get_by_label("Token").fill(first.token)
        page.keyboard.press("Enter")
        expect(page.get_by_label("Your answer")).to_be_visible()
        page.wait_for_load_state()
        page.get_by_label("Your answer").fill("The red one")
    expect(page.locator("#offline")).to_be_visible()
    with serving(second, port=int(url.rpartition(":")[2])):
        page.get_by_role("link", name="Sign in again").click()
        page.get_by_label("Token").fill(first.token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
        page.get_by_label("Token").fill(f" {second.token} ")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Your answer")).to_have_value("The red one")
        assert page.url.endswith(f"/runs/{run.id}")
        page.goto(f"{url}/runs/{run.id}")  # The shared link needs no second sign-in.
        expect(page.get_by_label("Your answer")).to_be_visible()


def test_a_form_outlasts_an_ended_sign_in(tab, browser, agent, url):
    agent.run_sync(ask("ask_person", question="Which?"))
    page = tab()
    page.get_by_label("Your answer").fill("The red one")
    browser.clear_cookies(name="who")
    button(page, "Answer").click()
    expect(page.get_by_role("alert")).to_contain_text("your sign-in has ended")
    browser.add_cookies([{"name": "who", "value": "boss", "url": url}])
    expect(page.locator("#signed-out")).to_be_hidden()
    button(page, "Answer").click()
    expect(page.locator(".item")).to_contain_text("Answered by boss: The red one")


def test_a_refused_start_keeps_the_agent_and_the_text(browser, mount, agent):
    def admit(person, name, text):
        raise UsageError("Your quota is used up.")

    url = mount(agent, agent.using(name="other"), admit=admit, identify=lambda request: "ann")
    page = browser.new_page()
    page.goto(f"{url}/runs")
    page.get_by_label("Agent to ask").select_option("other")
    page.get_by_label("Request").fill("Hello")
    button(page, "Start run").click()
    expect(page.get_by_role("alert")).to_contain_text("quota")
    for _ in ("in place", "after a reload"):
        expect(page.get_by_label("Agent to ask")).to_have_value("other")
        expect(page.get_by_label("Request")).to_have_value("Hello")
        page.reload()


def test_a_providers_outage_and_a_resume(browser, mount, agent, store):
    replies = [error(503, "Overloaded")] * 2 + [Turn("Back.", usage=Usage(1000, 500))]
    with StandIn(*replies) as provider:
        model = provider.model(price=(2.5, 10), retries=1)
        url, page = mount(agent.using(model=model)), browser.new_page()
        browser.add_cookies([{"name": "who", "value": "boss", "url": url}])
        page.goto(f"{url}/runs")
        page.get_by_label("Request").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".halted")).to_contain_text("Overloaded")
        button(page, "Resume").click()
        expect(page.locator(".answer")).to_have_text("Back.")
    page.get_by_role("link", name="Details").click()
    expect(page.locator("#timeline")).to_contain_text("model unavailable, 2 attempts")
    expect(page.locator("#usage")).to_contain_text(re.compile(r"1,000.*500.*\$0\.0075", re.DOTALL))


def test_a_conversation_streams_is_steered_and_takes_files(browser, mount, agent, store):
    go_on, shop = Event(), agent.model

    class Slow:
        async def reply(self, request):
            if request.text != "Think":
                return await shop.reply(request)
            request.stream.write("**First** half")
            await asyncio.to_thread(go_on.wait, 60)
            return await Planner(lambda _: "**First** half, and the rest.").reply(request)

    url, page = mount(agent.using(model=Slow())), browser.new_page()
    browser.add_cookies([{"name": "who", "value": "boss", "url": url}])
    page.goto(f"{url}/runs")
    page.get_by_label("Request").fill("Think")
    page.get_by_label("Attach").set_input_files({"name": "a.txt", "mimeType": "", "buffer": b"Hi"})
    button(page, "Start run").click()
    expect(page.locator(".answer strong")).to_have_text("First")
    details = browser.new_page()
    details.goto(f"{url}/runs/{agent.runs_sync()[0].id}")
    expect(details.locator("#usage")).to_contain_text(re.compile(r"[1-9]\d* s so far"))
    expect(details.locator("#timeline")).to_contain_text("asking the model")
    go_on.set()
    expect(page.locator(".answer")).to_have_text("First half, and the rest.")
    with page.expect_download() as download:
        page.get_by_role("link", name="a.txt").click()
    assert download.value.path().read_text() == "Hi"

    box = page.get_by_label("Go on with this conversation")
    box.fill(REFUND)
    page.keyboard.press("Enter")
    expect(page.locator(".item")).to_contain_text("A-100")
    page.keyboard.type("No, leave it\n")
    expect(page.locator(".item")).to_contain_text("skipped")
    expect(page.locator(".asked")).to_have_text([re.compile("Think"), REFUND, "No, leave it"])
    expect(box).to_be_focused()
    expect(box).to_have_value("")
    assert (len(agent.runs_sync()), agent.deps.refunds) == (2, [])


def test_forms_work_without_javascript(chromium, agent):
    agent.run_sync(REFUND)
    console = Console(agent)
    with serving(console) as url, chromium.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(url)
        page.get_by_label("Token").fill(console.token)
        page.keyboard.press("Enter")
        button(page, "Approve").click()
        expect(page.locator("#inbox")).to_contain_text("Approved by operator")
        assert eventually(lambda: agent.deps.refunds) == [("A-100", 500)]
