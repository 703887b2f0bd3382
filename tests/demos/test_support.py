import mailbox
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from sureloop import Context, NotFound, ToolError, UsageError, demos
from sureloop.demos import support
from sureloop.demos.support import REQUESTS, Desk, tools
from sureloop.demos.support.service import Refused
from sureloop.models import call
from sureloop.testing import Scripted


@pytest.fixture
def desk(tmp_path):
    return Desk.create(tmp_path)


@pytest.fixture
def ctx(desk):
    return Context(deps=desk, key="first")


@pytest.fixture
def agent(desk):
    return support.agent.using(deps=desk, store=":memory:")


async def approved(agent, text):
    """The run with every approval granted, and what it changed."""
    before = support.demo.world(agent)
    run = await agent.run(text)
    while run.pending:
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
    assert run.status == "done", run.report()
    return run, demos.changes(before, support.demo.world(agent))


def test_search_combines_its_filters(ctx):
    found = tools.search_users(ctx, text="SMITH", plan="premium", status="active")
    assert "Found 1:\n- John Smith (john@co.com): premium, active" in found
    assert "Found 30:" in tools.search_users(ctx)
    assert "No customers match" in tools.search_users(ctx, text="%' OR 1=1 --")


def test_details_of_a_stranger_point_to_the_search(ctx):
    assert "Bob Wilson (bob@co.com): premium, expired" in tools.get_user_details(ctx, "bob@co.com")
    with pytest.raises(NotFound, match="search_users"):
        tools.get_user_details(ctx, "nobody@co.com")


def test_an_email_lands_in_the_maildir_with_its_text_as_the_body(ctx, desk):
    text = "Grüße\nBcc: eve@example.com"
    tools.notify_customer(ctx, "jane@co.com", text)
    with pytest.raises(NotFound):
        tools.notify_customer(ctx, "eve@example.com", text)
    [mail] = mailbox.Maildir(desk.folder / "outbox")
    assert (mail["To"], mail["Bcc"]) == ("jane@co.com", None)
    assert [m.text for m in desk.outbox()] == [text]


def test_a_renewal_happens_once_for_each_key(ctx, desk):
    ends = desk.customer("john@co.com").ends
    with ThreadPoolExecutor(4) as pool:
        renew = tools.update_subscription
        results = set(pool.map(lambda _: renew(ctx, "john@co.com", "renew"), range(8)))
    assert len(results) == 1
    assert desk.customer("john@co.com").ends == ends + timedelta(365)
    assert desk.update("john@co.com", "renew", key="second").ends == ends + timedelta(730)
    with pytest.raises(Refused, match="another change"):
        desk.update("jane@co.com", "cancel", key="first")


def test_a_change_that_changes_nothing_is_refused(ctx):
    with pytest.raises(ToolError, match="already on the basic plan"):
        tools.update_subscription(ctx, "jane@co.com", "switch_to_basic")
    with pytest.raises(ToolError, match="already cancelled"):
        tools.update_subscription(ctx, "erik@co.com", "cancel")


def test_data_is_kept_for_another_process_unless_fresh_data_is_asked_for(desk):
    desk.update("jane@co.com", "cancel", key="k")
    desk.send("jane@co.com", "Goodbye")
    kept = Desk.create(desk.folder, fresh=False)
    assert (kept.customer("jane@co.com").status, len(kept.outbox())) == ("cancelled", 1)
    fresh = Desk.create(desk.folder)
    assert (fresh.customer("jane@co.com").status, fresh.outbox()) == ("active", [])


def test_a_damaged_database_gives_one_message(tmp_path):
    (tmp_path / "customers.db").write_text("not a database, though it is named like one")
    with pytest.raises(UsageError, match="Remove it"):
        Desk.create(tmp_path)


async def test_the_four_sample_requests(agent, desk):
    expired, reminded, cancelled, basic = [await approved(agent, text) for text in REQUESTS]
    assert "bob@co.com" in expired[0].output
    assert "john@co.com" not in expired[0].output
    assert "Found 8" in basic[0].output
    assert expired[1] == basic[1] == []
    [mail] = desk.outbox()
    assert str(desk.customer("john@co.com").ends) in mail.text
    assert reminded[1] == [f"outbox, email 1 to john@co.com: {mail.text}"]
    [change] = cancelled[1]
    assert change.startswith("database, jane@co.com: basic, active")
    assert change.endswith(f"-> basic, cancelled, ended on {date.today()}")


@pytest.mark.parametrize(
    "text, writes",
    [
        ("Please cancel Grace Kim's subscription", ["cancel grace"]),
        ("renew BOB@co.com.", ["renew bob"]),
        ("Can you move hiro@co.com to the free plan?", ["switch_to_free hiro"]),
        (
            "Upgrade jane@co.com to premium and send a confirmation",
            ["switch_to_premium jane", "mail jane"],
        ),
        ("Remind all expired premium customers to renew", ["mail bob", "mail dana"]),
        ('Email jane@co.com "Please cancel your old card"', ["mail jane"]),
        ("Cancel erik@co.com and send a confirmation", []),
        ("What plan is jane@co.com on?", []),
        ("List cancelled users", []),
    ],
)
async def test_other_customers_and_wordings(agent, text, writes):
    run, changed = await approved(agent, text)
    done = [c.args for c in run.calls if c.took_effect]
    assert [f"{a.get('action', 'mail')} {a['email'].split('@')[0]}" for a in done] == writes
    assert run.calls
    assert len(changed) == len(writes)


@pytest.mark.parametrize(
    "text, says",
    [
        ("Do not cancel jane@co.com", "could not parse"),
        ("Did jane@co.com cancel?", "could not parse"),
        ("Cancel jane@co.com next month", '"next month"'),
        ("Cancel jane@co.com if she is expired", "could not parse"),
        ("Cancel jane@co.com and renew bob@co.com", "one change at a time"),
        ("Cancel jane@co.com and remind bob@co.com", "one change at a time"),
        ("Renew jane@co.com to premium", "one change at a time"),
        ("Cancel Smith", "Which one"),
        ("Cancel? No", "Which one"),
        ("Cancel the subscription", "which customers"),
        ("Upgrade jane@co.com", "which plan"),
        ("Cancel all basic users except Jane", "no customer"),
        ("Sing me a song", "could not parse"),
    ],
)
async def test_what_the_planner_cannot_parse_it_says(agent, text, says):
    run = await agent.run(text)
    assert says in run.result()
    assert all(c.effect == "read" for c in run.calls)


async def test_a_rejected_change_is_not_confirmed_by_email(agent, desk):
    run = await agent.run("Cancel jane@co.com and send a confirmation")
    run = await agent.reject(run.id, run.pending[0].id, by="bob")
    assert "Not done for jane@co.com" in run.result()
    assert (desk.customer("jane@co.com").status, desk.outbox()) == ("active", [])


async def test_a_record_given_as_an_address_is_corrected_and_a_stray_renewal_waits(agent, desk):
    model = Scripted(
        call("notify_customer", email="Bob Wilson (bob@co.com): premium", message="Hello"),
        call("update_subscription", email="bob@co.com", action="renew"),
    )
    run = await agent.using(model=model).run(REQUESTS[0])
    assert run.calls[0].outcome == "invalid"
    assert "one email address" in run.calls[0].result
    assert (run.reason, desk.customer("bob@co.com").status) == ("approval", "expired")


@pytest.mark.parametrize("note", [None, "", "I checked", {"id": 7}])
@pytest.mark.parametrize("method", ["send", "update"])
async def test_a_write_settled_as_having_happened_ends_done(agent, desk, monkeypatch, method, note):
    real = getattr(Desk, method)

    def lose_the_reply(*args, **kwargs):
        real(*args, **kwargs)
        raise ConnectionError

    monkeypatch.setattr(Desk, method, lose_the_reply)
    run = await agent.run("Cancel jane@co.com and send a confirmation")
    while run.reason == "approval" or run.reason == "unknown_outcome":
        ids = run.id, run.pending[0].id
        if run.reason == "approval":
            run = await agent.approve(*ids, by="bob")
        else:
            run = await agent.settle(*ids, happened=True, result=note, by="bob")
    assert "Done for jane@co.com, as a person confirmed." in run.result()
    [mail] = desk.outbox()
    assert mail.text.startswith("Hello Jane, your basic subscription is cancelled")


async def test_each_email_of_a_batch_is_described_and_decided_by_itself(agent, desk):
    run = await agent.run("Remind all expired premium customers to renew")
    bob, dana = run.pending
    assert bob.summary.startswith("Email Bob Wilson (premium, expired")
    await agent.reject(run.id, bob.id, by="eve")
    await agent.approve(run.id, dana.id, by="eve", args={"message": "Come back!"})
    assert [(mail.to, mail.text) for mail in desk.outbox()] == [("dana@co.com", "Come back!")]


async def test_an_answer_in_python_syntax_is_sent_back(tmp_path):
    model = Scripted(call("search_users", text="John"), "{'text': 'John'}", "John Smith.")
    run = await support.agent.using(model=model, deps=Desk.create(tmp_path)).run("Find John")
    assert run.result() == "John Smith."


async def test_a_list_that_leaves_someone_out_is_sent_back(tmp_path):
    search = call("search_users", plan="premium", status="expired")
    model = Scripted(search, "Bob Wilson.", "Bob Wilson and Dana Okafor.")
    run = await support.agent.using(model=model, deps=Desk.create(tmp_path)).run(REQUESTS[0])
    assert run.result() == "Bob Wilson and Dana Okafor."
