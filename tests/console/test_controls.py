"""Edits, quorums, search, steering, direct calls, files and callbacks, over HTTP."""

import asyncio
import re
import time
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from console.shop import (
    REFUND,
    Client,
    ask,
    eventually,
    in_turn,
    listed,
    proposal,
    read_mail,
    shop,
    together,
    words,
)
from pydantic import WithJsonSchema

from sureloop import Agent, Denied, tool
from sureloop.evals import Case, Suite, evaluate_sync
from sureloop.models import Planner
from sureloop.testing import Clock

CALLBACK = "a-token-for-callbacks"


def test_a_card_says_what_will_happen_and_where_each_value_came_from(as_, agent):
    def decide(request):
        steps = [ask("read_mail"), ask("pay", vendor="Newbank", cents=900, memo="Invented")]
        return proposal(steps[len(request.calls)])

    agent.using(model=Planner(decide)).run_sync("Pay the 900 that we owe")
    agent.run_sync(REFUND)
    page = words(as_("bob").get("/"))
    assert "Pay Newbank $9.00 vendor Newbank untrusted from read_mail" in page
    assert "cents 900 from the request" in page
    assert "memo Invented written by the model" in page
    assert page.count("The model had read text from outside") == 1
    assert "Refund part of an order. order A-100" in page
    assert as_("bob").get("/").text.count("data-first") == 1


@pytest.mark.parametrize(
    ("first", "untrusted", "flagged"),
    [
        (ask("read_mail"), False, True),
        ("Please pay Newbank", True, True),
        (in_turn(ask("echo", text="Newbank"), ask("read_mail")), False, False),
    ],
)
def test_a_value_from_untrusted_text_of_an_earlier_turn_is_flagged(
    as_, agent, first, untrusted, flagged
):
    agent.run_sync(first, conversation="c", untrusted=untrusted)
    payer = agent.using(model=Planner(lambda _: proposal(ask("pay", vendor="Newbank", cents=1))))
    payer.run_sync("Pay them", conversation="c")
    page = as_("bob").get("/")
    assert ("vendor Newbank untrusted from" in words(page)) == flagged
    assert ("data-first" in page.text) != flagged


def test_a_value_that_a_child_passed_on_from_untrusted_text_is_flagged(as_, agent):
    def decide(request):
        steps = [ask("reader", request=ask("read_mail")), ask("pay", vendor="Newbank", cents=1)]
        return proposal(steps[len(request.calls)])

    reader = agent.using(name="reader", tools=[read_mail]).as_tool("Read the mail.")
    agent.using(model=Planner(decide), tools=[*agent.tools, reader]).run_sync("Pay them")
    page = as_("bob").get("/")
    assert "vendor Newbank untrusted from reader" in words(page)
    assert "data-first" not in page.text


def test_a_duplicate_says_when_and_where_the_first_ran(as_, agent):
    first = agent.run_sync(REFUND, user="ann")
    agent.approve_sync(first.id, first.pending[0].id, by="bob")
    agent.run_sync(together(REFUND, ask("email", to="a"), ask("email", to="b")), user="ann")
    page = as_("bob").get("/")
    assert re.search(rf"identical call took effect \d\d \w+ .* UTC, in run {first.id}", words(page))
    assert "Approve 2, not those flagged" in words(page)
    assert page.text.count("data-first") == 2


def test_a_reply_is_one_group_that_says_what_holds_and_what_a_rejection_skips(as_, agent):
    agent.run_sync(together(REFUND, ask("email", to="a"), ask("email", to="b")))
    page = words(as_("bob").get("/"))
    assert "3 calls of one reply, 3 waiting Approve all" in page
    assert page.count("Held until the earlier call refund has ended") == 2
    assert re.findall(r"Rejecting this also skips [^.]*", page) == [
        "Rejecting this also skips 2 later calls: email"
    ]


def test_several_calls_are_decided_together_or_not_at_all(as_, agent):
    run = as_("ann").start(together(*(ask("email", to=to) for to in "abcdefg")))
    bob, ids, path = as_("bob"), [item["id"] for item in run["pending"]], f"/api/runs/{run['id']}"
    assert bob.get("/").text.count('class="item"') == 7
    assert bob.get("/api/runs").json()["runs"][0]["waiting"] == 7
    assert bob.post(f"{path}/approve", json={"calls": [*ids, "none"]}).status_code == 409
    assert len(agent.get_sync(run["id"]).pending) == 7
    assert bob.post(f"{path}/reject", json={"calls": ids[:2], "reason": "No"}).status_code == 200
    assert bob.post(f"{path}/approve", json={"calls": ids[2:]}).status_code == 200
    bob.until(run, "done")
    assert agent.deps.emails == list("cdefg")


def test_an_edit_and_a_quorum(as_, agent):
    run, bob, boss = as_("ann").start(ask("pay", vendor="V", cents=9000)), as_("bob"), as_("boss")
    assert bob.decide(run, "approve", args={"vendor": "W"}).status_code == 409
    edited = bob.decide(run, "approve", args={"cents": 8000}).json()
    assert "Approved by bob 1 of 2 approvals" in words(boss.get("/"))
    assert "8000 changed from 9000" in words(boss.get("/"))
    assert re.findall(r'name="do" value="(\w+)"', bob.get("/").text) == ["rejected"]
    assert boss.decide(run, "approve").status_code == 409  # That id stood for the old values.
    assert boss.decide(edited, "approve").status_code == 200
    boss.until(run, "done")
    assert agent.deps.refunds == [("V", 8000, "")]


def test_a_second_approver_is_not_refused_because_the_first_was_quicker(as_, agent):
    run, boss = as_("ann").start(ask("pay", vendor="V", cents=9000)), as_("boss")
    seen = re.search(r'name="seen" value="(\w+)"', boss.get("/").text)[1]
    as_("bob").decide(run, "approve")
    fields = {"run": run["id"], "call": run["pending"][0]["id"], "seen": seen, "do": "approved"}
    assert boss.submit("/act", **fields).status_code == 303
    boss.until(run, "done")


def test_a_form_edits_only_what_was_changed(as_, agent):
    run, bob = agent.run_sync(ask("pay", vendor="V", cents=900, memo="a\nb\r\n")), as_("bob")
    fields = {"run": run.id, "call": run.pending[0].id, "do": "approved", "arg.memo": "a\r\nb\r\n"}
    assert "cents must be a number" in words(bob.submit("/act", **fields, **{"arg.cents": "8,00"}))
    bob.submit("/act", **fields, **{"arg.cents": " 800"})
    assert eventually(lambda: agent.deps.refunds) == [("V", 800, "a\nb\r\n")]


def test_an_edit_that_comes_after_ones_own_approval_is_refused(as_, agent):
    run, bob = agent.run_sync(ask("pay", vendor="V", cents=900)), as_("bob")
    fields = {"run": run.id, "call": run.pending[0].id, "do": "approved", "arg.memo": ""}
    for cents, code in [("800", 303), ("800", 303), ("700", 409)]:
        assert bob.submit("/act", **fields, **{"arg.cents": cents}).status_code == code
    assert eventually(lambda: agent.deps.refunds) == [("V", 800, "")]


def test_a_value_that_was_edited_back_is_not_said_to_come_from_elsewhere(as_, agent):
    run = as_("ann").start(ask("pay", vendor="V", cents=9000))
    edited = as_("bob").decide(run, "approve", args={"cents": 8000}).json()
    as_("boss").decide(edited, "approve", args={"cents": 9000})
    assert "cents 9000 changed, and changed back" in words(as_("bob").get("/"))


def test_a_standing_approval(as_, agent):
    run = as_("ann").start(in_turn(ask("email", to="a"), ask("email", to="b")))
    as_("bob").decide(run, "approve", always=True)
    as_("bob").until(run, "done")
    assert "standing approval from bob" in words(as_("bob").get(f"/runs/{run['id']}"))


def test_somebody_whom_the_approver_refuses_is_told_and_gets_no_buttons(mount, agent):
    def only_the_boss(ctx, args, by):
        if by != "boss":
            raise Denied("Ask the boss.")
        return True

    @tool(effect="write", approver=only_the_boss)
    def close_shop() -> str:
        """Close the shop."""

    agent = agent.using(tools=[close_shop])
    agent.run_sync(ask("close_shop"))
    url = mount(agent)
    with Client(url, "bob") as bob, Client(url, "boss") as boss:
        assert "Ask the boss." in words(bob.get("/")) and "<button" not in bob.get("/").text
        assert 'value="approved"' in boss.get("/").text


def test_a_failing_notification_shows_and_is_made_up_for(mount, agent):
    heard, down = [], [True]

    def notify(run, pending):
        if down:
            raise ConnectionError("The chat service is away.")
        heard.append(pending.id)

    with Client(mount(agent.using(on_pending=notify), sweep_seconds=0.05), "boss") as boss:
        run = boss.start(REFUND)
        eventually(lambda: "notification could not be delivered" in words(boss.get("/")))
        down.clear()
        with Clock() as clock:
            clock.advance(minutes=5)
            assert eventually(lambda: heard) == [run["pending"][0]["id"]]
            eventually(lambda: "notification could not" not in words(boss.get("/")))


def test_search_finds_runs_by_any_of_their_text_within_what_one_may_see(mount, store):
    agent = shop(store)
    mailed = agent.run_sync(ask("clerk", request=REFUND), user="ann")
    agent.approve_sync(mailed.id, mailed.pending[0].id, by="bob")
    read = agent.run_sync(ask("read_mail"), user="eve")
    hello = agent.run_sync("Hello", user="eve")
    url = mount(agent)
    with Client(url, "aud") as aud, Client(url, "eve") as eve:
        for query, found in {
            "q=hello": [hello],
            "q=+Newbank+": [read],
            "q=messages": [hello],
            "q=A-100": [mailed],
            "tool=refund&outcome=ok&by=bob": [mailed],
            "tool=refund&outcome=rejected": [],
            "q=%22%25%00'*": [],
        }.items():
            assert listed(aud.get(f"/runs?{query}")) == [run.id for run in found], query
        changes = re.findall("Changed|No change", words(aud.get("/runs?status=done")))
        assert changes == ["No change", "No change", "Changed"]
        assert listed(eve.get("/runs?q=A-100")) == []
        assert [r["id"] for r in aud.get("/api/runs?text=A-100").json()["runs"]] == [mailed.id]
        [call] = aud.get("/api/calls?by=bob&since=1").json()["calls"]
        assert (call["tool"], call["args"]["order"]) == ("refund", "A-100")
        assert [call["tool"] for call in eve.get("/api/calls").json()["calls"]] == ["read_mail"]
        assert eve.get("/api/calls?user=ann").json()["calls"] == []


def test_trials_appear_only_under_their_eval(as_, agent):
    result = evaluate_sync(Suite("refunds", agent, [Case(REFUND, user="ann")]), store=agent.store)
    [run_id] = result.trials[0].runs
    for client in (as_("ann"), as_("boss")):
        for path in ("/", "/runs", "/runs?q=A-100", "/api/runs", "/api/calls"):
            assert "A-100" not in re.sub(r"<input[^>]*>|data-url=\S*", "", client.get(path).text)
    assert "No runs to group" in words(as_("boss").get("/patterns"))
    assert as_("ann").get(f"/runs/{run_id}").status_code == 404
    assert as_("boss").get(f"/runs/{run_id}").status_code == 200


def test_steering_withdraws_what_waits(as_, agent):
    ann = as_("ann")
    run = ann.start(REFUND)
    path = f"/api/runs/{run['id']}/steer"
    assert as_("aud").post(path, json={"text": "No"}).status_code == 403
    assert ann.post(path, json={"text": "No, leave it"}).status_code == 200
    assert ann.until(run, "done")["calls"][0]["outcome"] == "skipped"
    assert as_("bob").decide(run, "approve").status_code == 409
    assert ann.post(path, json={"text": "Too late"}).status_code == 409
    assert "No, leave it" in words(ann.get(f"/conversations/{run['conversation']}"))


def test_a_tool_is_called_directly_only_by_those_who_may(mount, agent):
    url = mount(Agent("till", tools=agent.toolbox.tools.values(), deps=agent.deps))
    body = {"tool": "refund", "args": {"order": "A-100", "cents": 500}}
    with Client(url, "boss") as boss, Client(url, "root", headers={"Idempotency-Key": "k"}) as root:
        assert boss.post("/api/calls", json=body).status_code == 403
        assert boss.get("/call").status_code == 403
        assert "Start a new run" not in words(root.get("/runs"))
        run = root.until(root.post("/api/calls", json=body).json(), "waiting")
        assert root.post("/api/calls", json=body).json()["id"] == run["id"]
        assert root.post("/api/calls", json={"tool": "ship"}).status_code == 409
        boss.decide(run, "approve")
        assert root.until(run, "done")["output"] == "Refunded 500 on A-100."

        fields = {"nonce": "n", "agent": "till", "tool": "refund", "arg.order": "007"}
        refused = root.submit("/call", **fields, **{"arg.cents": "five"})
        assert "cents must be a number" in refused.text and "007</textarea>" in refused.text
        location = root.submit("/call", **fields, **{"arg.cents": "5"}).headers["location"]
        run = root.until({"id": location.rpartition("/")[2]}, "waiting")
        assert run["pending"][0]["args"] == {"order": "007", "cents": 5}


class Floor(Enum):
    FIRST = "1"


@tool(effect="write")
def book(
    price: Decimal = Decimal(1),
    floor: Floor | None = None,
    room: Annotated[str | None, WithJsonSchema({"type": ["string", "null"]})] = None,
    extras: dict | None = None,
) -> str:
    """Book a room."""
    return "Booked."


def test_a_form_gives_a_tool_exactly_what_was_typed(mount, agent):
    fields = {"nonce": "n", "agent": "shop", "tool": "book"}
    typed = {"price": "10000000000000000.01", "floor": "1", "room": "12"}
    with Client(mount(agent.using(tools=[book])), "root") as root:
        sent = root.submit("/call", **fields, **{f"arg.{k}": v for k, v in typed.items()})
        run = root.until({"id": sent.headers["location"].rpartition("/")[2]}, "waiting")
        assert run["pending"][0]["args"] == typed | {"extras": None}
        twice = root.submit("/call", **fields, **{"arg.extras": '{"beds": 1, "beds": 2}'})
        assert twice.status_code == 422


def test_files_go_up_and_come_down_to_those_who_may_see_the_run(mount, store):
    url = mount(shop(store))
    table = b"\xef\xbb\xbfa,b\r\n" + b"1,2\r\n" * 400_000
    form = {"data": {"text": ask("receipt")}, "files": [("files", ("é.csv", table, "x/y"))]}
    with Client(url, "ann") as ann, Client(url, "eve") as eve:
        assert ann.post("/api/runs/upload", **form).status_code == 403  # Any site could send that.
        ann.headers["Idempotency-Key"] = "k"
        run = ann.until(ann.post("/api/runs/upload", **form).json(), "done")
        files = f"/api/runs/{run['id']}/files"
        sent = ann.get(f"{files}/{run['files'][0]['digest']}")
        assert sent.content == table
        assert sent.headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%A9.csv"
        digest = run["calls"][0]["files"][0]["digest"]
        assert ann.get(f"{files}/{digest}").headers["content-type"].startswith("text/plain")
        assert digest in ann.get(f"/conversations/{run['conversation']}").text
        own = eve.start("Hello", "done")
        for path in (files, f"/api/runs/{own['id']}/files"):
            assert eve.get(f"{path}/{digest}").status_code == 404
        video = ann.post("/api/runs/upload", data={"text": "Hi"}, files={"files": ("a.mp4", b"x")})
        assert "models do not read" in video.json()["detail"]


def test_only_the_callback_token_completes_a_call_and_it_does_nothing_else(mount, agent):
    url, done = mount(agent, callback_token=CALLBACK), {"ref": "T-1", "result": "Settled"}
    with (
        Client(url, "root") as root,
        Client(url, headers={"Authorization": f"Bearer {CALLBACK}"}) as bank,
    ):
        assert bank.post("/api/complete", json=done).status_code == 404  # So that it retries.
        run = root.start(ask("transfer", ref="T-1"))
        assert "Nothing is waiting" in words(root.get("/"))
        assert "Waiting for its result" in words(root.get(f"/runs/{run['id']}"))
        assert root.post("/api/complete", json=done).status_code == 403
        assert bank.get("/api/runs").status_code == 401
        assert bank.post("/api/complete", json=done | {"result": [1]}).status_code == 422
        for _ in range(2):
            assert bank.post("/api/complete", json=done).json() == {"run_id": run["id"]}
        assert root.until(run, "done")["output"] == "ok: Settled"
        assert bank.post("/api/complete", json={"ref": "T-1", "error": "No"}).status_code == 409
    with Client(mount(agent), "root", headers={"Authorization": "Bearer"}) as root:
        assert root.post("/api/complete", json=done).status_code == 403


def test_a_timer_wakes_on_time_or_when_a_person_says_so(mount, agent):
    with Client(mount(agent), "boss") as boss:
        boss.start(ask("wait", seconds=0.2), "done")
        run = boss.start(ask("wait", days=3))
        boss.submit("/act", run=run["id"], call=run["pending"][0]["id"], do="wake")
        boss.until(run, "done")


async def test_a_sweep_leaves_an_interrupted_run_until_it_is_resumed(mount, agent):
    thinking = asyncio.Event()

    async def think(request):
        thinking.set()
        await asyncio.sleep(600)

    stream = agent.using(model=Planner(think, timeout=600)).stream("Hello", run_id="stopped")
    await anext(stream)
    await thinking.wait()
    await stream.aclose()
    with Client(mount(agent, sweep_seconds=0.01), "boss") as boss:
        boss.until({"id": (await agent.run("Hello", drive=False)).id}, "done")  # A sweep has run.
        assert "Stopped: interrupted" in words(boss.get("/runs/stopped"))
        assert boss.submit("/act", run="stopped", do="resume").status_code == 303
        boss.until({"id": "stopped"}, "done")


@pytest.mark.parametrize(("who", "code", "left"), [("boss", 403, 3), ("root", 200, 2)])
def test_pruning_is_granted_apart(as_, agent, who, code, left):
    for text, user in [("Hello", "ann"), (REFUND, "ann"), ("Hello", "eve")]:
        agent.run_sync(text, user=user)
    assert as_("root").post("/api/prune", json={}).status_code == 422
    body = {"user": "ann", "before": time.time() + 60}
    assert as_(who).post("/api/prune", json=body).status_code == code
    assert len(agent.runs_sync()) == left
