import asyncio
import contextvars
import re
from contextlib import asynccontextmanager
from threading import Event, Timer

import pytest
from console.shop import REFUND, Client, ask, eventually, identify, serving, shop
from fastapi import FastAPI, HTTPException

from sureloop import UsageError
from sureloop.console import Console, Person
from sureloop.models import Planner, call

PAGES = ["/", "/runs", "/evals", "/patterns", "/api/runs", "/api/openapi.json"]


@pytest.fixture
def alone(agent):
    console = Console(agent)
    with serving(console) as url, Client(url) as client:
        yield client, console.token


def test_nothing_is_shown_or_done_without_the_token(alone, agent):
    client, token = alone
    for headers in (
        {},
        {"Authorization": f"Bearer {token[:-1]}"},
        {"Authorization": b"Bearer \xe9"},
    ):
        assert {client.get(path, headers=headers).status_code for path in PAGES} == {401}
        assert client.post("/api/runs", json={"text": "Hi"}, headers=headers).status_code == 401
    assert client.get("/?token=wrong").status_code == 401
    assert agent.runs_sync() == []
    headers = {"Authorization": f"Bearer {token}"}
    assert {client.get(path, headers=headers).status_code for path in PAGES} == {200}


def test_the_link_moves_the_token_into_a_cookie_for_a_path_of_its_own(alone, agent):
    client, token = alone
    response = client.get(f"/?token={token}")
    door = response.headers["location"]
    assert response.status_code == 303 and re.fullmatch("/[0-9a-f]{24}/", door)
    assert f"HttpOnly; Path={door[:-1]}; SameSite=lax" in response.headers["set-cookie"]
    assert token not in client.get(door).raise_for_status().text
    assert client.get(f"{door}api/runs").status_code == 200
    assert client.get(f"{door}?token={token}").headers["location"] == door

    outside = client.get("/")
    assert outside.status_code == 401
    assert door[1:-1] not in outside.text and "set-cookie" not in outside.headers
    client.cookies.clear()
    assert {client.get(door + path[1:]).status_code for path in PAGES} == {401}

    other = Console(agent)
    with serving(other) as url, Client(url) as client:
        assert client.get(f"/?token={other.token}").headers["location"] != door


def test_a_sign_in_says_why_and_returns_to_the_page_that_was_wanted(alone):
    client, token = alone
    earlier = client.get(f"/{'0' * 24}/runs?status=done")
    assert (earlier.status_code, "earlier start of the server" in earlier.text) == (401, True)
    assert 'name="next" value="/runs?status=done"' in earlier.text
    wrong = client.get("/", params={"token": "wrong", "next": "/runs"})
    assert "That token is wrong" in wrong.text and 'value="/runs"' in wrong.text
    for pasted in (f"  {token}\n", f"http://localhost:1/?token={token}"):
        signed_in = client.get("/", params={"token": pasted, "next": "/runs?status=done"})
        assert re.fullmatch(r"/\w{24}/runs\?status=done", signed_in.headers["location"])
    for elsewhere in ("//other.example", "http://other.example", "/../..//x", "/%2e%2e/x"):
        location = client.get("/", params={"token": token, "next": elsewhere}).headers["location"]
        assert re.match(r"/\w{24}/", location) and ".." not in location and "%2e" not in location


def test_a_fault_in_the_applications_functions_gets_a_page(mount, agent, caplog):
    def broken(*_):
        raise KeyError("secret")

    with Client(mount(agent, identify=broken)) as somebody:
        reply = somebody.get("/")
    assert (reply.status_code, "The sign-in failed" in reply.text) == (500, True)
    assert "secret" not in reply.text and "KeyError" in caplog.text
    with Client(mount(agent, admit=broken), "ann") as ann:
        assert "Its log says" in ann.post("/api/runs", json={"text": "Hi"}).json()["detail"]


def test_only_listed_names_are_answered(mount, agent):
    with Client(mount(agent, hosts=["https://Ops.example:8443"]), "ann") as ann:
        hosts = ["localhost:1", "[::1]:1", "ops.example", "localhost.example", "other.example", ""]
        codes = [ann.get("/", headers={"Host": host}).status_code for host in hosts]
    assert codes == [200, 200, 200, 400, 400, 400]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Content-Type": "text/plain"},
    ],
)
def test_another_site_cannot_decide(as_, agent, headers):
    run, bob = as_("ann").start(REFUND), as_("bob")
    bob.headers.update(headers)
    assert bob.decide(run, "approve").status_code in (403, 415)
    assert bob.submit("/act", run=run["id"], do="cancel").status_code == 403
    assert agent.get_sync(run["id"]).status == "waiting"


def test_a_form_needs_its_token(as_, agent):
    run, bob = as_("ann").start(REFUND), as_("bob")
    fields = {"run": run["id"], "call": run["pending"][0]["id"], "do": "approved"}
    assert bob.post("/act", data=fields | {"csrf": ""}).status_code == 403
    assert bob.submit("/act", **fields, csrf="guess").status_code == 403
    assert agent.get_sync(run["id"]).status == "waiting"
    assert bob.submit("/act", **fields).status_code == 303


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("path", "kind"),
    [("/api/runs", "application/json"), ("/start", "application/x-www-form-urlencoded")],
)
def test_a_large_body_is_refused(as_, path, kind, chunked):
    body = b"x" * 1_000_001
    content = iter([body]) if chunked else body
    response = as_("ann").post(path, content=content, headers={"Content-Type": kind})
    assert response.status_code == 413
    assert "1 MB" in response.text


def test_every_response_has_the_policy_and_every_link_the_prefix(as_):
    boss = as_("boss")
    run = boss.start(ask("clerk", request=REFUND))
    for path in [*PAGES, f"/runs/{run['id']}", "/nowhere", "/static/console.js"]:
        response = boss.get(path)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "unsafe" not in response.headers["content-security-policy"]
        for link in re.findall(r'(?:href|src|action|data-url)="([^"#]+)', response.text):
            assert link.startswith("/ops/agents/")
    assert boss.get("/api/openapi.json").json()["servers"] == [{"url": "/ops/agents"}]


def test_a_proxy_that_strips_a_prefix_is_served(agent):
    console = Console(agent)
    with serving(console, root_path="/ops") as url, Client(url) as client:
        response = client.get(f"/?token={console.token}")
        door = re.fullmatch(r"/ops(/\w+)/", response.headers["location"])[1]
        assert f"Path=/ops{door};" in response.headers["set-cookie"]
        page = client.get(f"{door}/", headers={"Authorization": f"Bearer {console.token}"})
        assert f'href="/ops{door}/runs"' in page.text
        assert client.get("/static/console.css").status_code == 200
        assert "token" in client.get("/api/runs").json()["detail"]


def test_anothers_run_looks_like_none_at_all(as_, agent):
    run, eve = as_("ann").start(ask("clerk", request=REFUND)), as_("eve")
    nobodys = agent.run_sync(REFUND)

    def answers(run_id):
        path = f"/api/runs/{run_id}"
        responses = [
            *map(eve.get, (path, f"{path}/events", f"/runs/{run_id}")),
            *map(eve.post, (f"{path}/cancel", f"{path}/resume")),
            eve.decide(run | {"id": run_id}, "approve"),
            eve.submit("/act", run=run_id, do="cancel"),
        ]
        return [(response.status_code, response.text) for response in responses]

    unknown = answers("missing")
    assert {code for code, _ in unknown} == {404}
    assert agent.store.place not in str(unknown)
    for run_id in (run["id"], run["children"][0]["id"], nobodys.id):
        assert answers(run_id) == unknown
    for path in ("/", "/runs", "/runs?user=ann", "/api/runs?user=ann", "/api/runs?pending=1"):
        assert "A-100" not in eve.get(path).raise_for_status().text
    assert {eve.get(p).status_code for p in ("/evals", "/patterns", "/patterns/status")} == {403}


def test_keys_and_conversations_do_not_cross_between_users(as_):
    start = {"json": {"text": "Hello"}, "headers": {"Idempotency-Key": "same"}}
    anns, eves = (as_(who).post("/api/runs", **start).json() for who in ("ann", "eve"))
    assert anns["id"] != eves["id"]
    assert eves["user"] == "eve"
    for who in ("eve", "boss"):
        taken, free = (
            as_(who).post("/api/runs", json={"text": "Hi", "conversation": name})
            for name in (anns["conversation"], "not-yet-used")
        )
        assert (taken.status_code, taken.text) == (404, free.text)


@pytest.mark.parametrize(
    ("owner", "who", "code"),
    [
        ("ann", "ann", 403),
        ("ann", "aud", 403),
        ("bob", "bob", 403),
        ("ann", "sam", 404),
        ("sam", "sam", 200),
        ("ann", "bob", 200),
        ("boss", "boss", 200),
    ],
)
def test_who_may_decide(as_, agent, owner, who, code):
    run, client = as_(owner).start(REFUND), as_(who)
    assert ('value="approved"' in client.get("/").text) == (code == 200)
    assert client.decide(run, "approve").status_code == code
    assert bool(agent.get_sync(run["id"]).pending) == (code != 200)


def test_answering_ones_own_hand_offs_is_granted_apart_from_approving(as_):
    question, ann, kim = ask("ask_person", question="Which?"), as_("ann"), as_("kim")
    assert ann.decide(ann.start(question), "answer", text="Red").status_code == 403
    asked, refund = kim.start(question), kim.start(REFUND)
    assert re.findall(r'name="do" value="(\w+)"', kim.get("/").text) == ["answered"]
    assert kim.decide(asked, "answer", text="Red").status_code == 200
    assert kim.decide(refund, "approve").status_code == 403
    assert kim.decide(refund, "answer", text="Yes").status_code == 409


def test_seeing_everything_allows_no_cancel(as_):
    run = as_("ann").start(REFUND)
    assert as_("aud").post(f"/api/runs/{run['id']}/cancel").status_code == 403


def test_the_tools_approver_holds_and_by_cannot_be_claimed(as_, agent):
    run, bob = as_("ann").start(ask("refund", order="A-100", cents=5000)), as_("bob")
    assert "bob may not decide" in bob.decide(run, "approve").json()["detail"]
    assert bob.decide(run, "approve", by="boss").status_code == 422
    form = bob.submit("/act", run=run["id"], call=run["pending"][0]["id"], do="approved", by="boss")
    assert form.status_code == 409
    assert agent.get_sync(run["id"]).pending
    assert as_("boss").decide(run, "approve").status_code == 200


def test_user_and_metadata_come_from_the_sign_in(as_, agent):
    for claim in ({"user": "boss"}, {"metadata": {"team": "board"}}, {"run_id": "x"}):
        assert as_("bob").post("/api/runs", json={"text": "Hi", **claim}).status_code == 422
    run = agent.get_sync(as_("bob").start("Hi", "done")["id"])
    assert (run.user, run.metadata) == ("bob", {"team": "support"})


def test_a_plain_user_is_not_shown_the_applications_internals(as_, agent):
    doubt = as_("ann").start(ask("ship"))
    agent.deps.model_is_down = True
    failed = as_("ann").start("Hello", "failed")
    paths = ["/runs/{}", "/api/runs/{}", "/api/runs/{}/events?follow=false"]
    for who in ("ann", "aud"):
        client = as_(who)
        seen = "".join(client.get(p.format(r["id"])).text for p in paths for r in (doubt, failed))
        assert {secret in seen for secret in ("House rules", "shop.py", "10.1.2.3")} == {
            who == "aud"
        }


def test_a_viewer_changes_nothing(mount, agent):
    waiting, undriven = agent.run_sync(REFUND), agent.run_sync("Hello", drive=False)
    with Client(mount(store=agent.store), "boss") as boss:
        assert "A-100" in boss.get("/").text
        assert 'method="post"' not in "".join(
            boss.get(p).text for p in ("/", "/runs", f"/runs/{waiting.id}")
        )
        assert boss.decide(boss.until({"id": waiting.id}, "waiting"), "approve").status_code == 403
        assert boss.post(f"/api/runs/{waiting.id}/cancel").status_code == 403
        assert boss.post("/api/runs", json={"text": "Hi"}).status_code == 403
    assert agent.get_sync(undriven.id).status == "running"


def test_the_application_may_send_strangers_to_its_own_sign_in(mount, agent):
    async def to_login(request):
        raise HTTPException(303, headers={"Location": "/login"})

    with Client(mount(agent, identify=to_login)) as stranger:
        assert stranger.get("/").headers["location"] == "/login"
    with Client(mount(agent)) as stranger:
        assert {stranger.get(path).status_code for path in PAGES} == {401}


def test_an_id_that_is_no_string_lets_nobody_in_and_is_explained(mount, agent, caplog):
    with Client(mount(agent, identify=lambda request: 7)) as somebody:
        for reply in map(somebody.get, PAGES):
            assert (reply.status_code, "set up wrongly" in reply.text) == (500, True)
    assert "must be a string" in caplog.text


def test_a_broken_store_is_a_503_that_does_not_say_where(mount, tmp_path, caplog):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with Client(mount(store=tmp_path / "notes.txt"), "boss") as boss:
        for response in (boss.get("/"), boss.get("/api/runs")):
            assert (response.status_code, "notes.txt" in response.text) == (503, False)
    assert "notes.txt" in caplog.text


def test_the_applications_lifespan_outlasts_a_started_write(agent):
    at_exit = []

    @asynccontextmanager
    async def lifespan(app):
        yield
        at_exit.extend(agent.deps.refunds)

    app, console = FastAPI(lifespan=lifespan), Console(agent, identify=identify)
    console.mount(app, "/agents")
    with serving(app) as url, Client(url + "/agents", "ann") as ann:
        ann.start(ask("slow_refund"), "running")
        assert agent.deps.entered.wait(60)
        Timer(0.5, agent.deps.gate.set).start()  # By when the server is shutting down.
    assert at_exit == ["slow"]


def test_a_shutdown_waits_for_the_write_of_a_recovered_run(agent):
    thinking = Event()

    async def decide(request):
        if request.text == "think":  # This run stops at once, and the other must still be awaited.
            thinking.set()
            await asyncio.sleep(600)
        return call("slow_refund")

    agent = agent.using(model=Planner(decide, timeout=600))
    write, _ = (agent.run_sync(text, drive=False) for text in ("write", "think"))
    with serving(Console(agent)):
        assert agent.deps.entered.wait(60) and thinking.wait(60)
        Timer(1, agent.deps.gate.set).start()
    assert agent.get_sync(write.id).calls[0].outcome == "ok"


def test_a_plain_mount_still_drives_and_keeps_requests_out_of_runs(agent):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    async def sign_in(request):
        tenant.set("ann's")
        return "ann"

    def listen(event):
        if event.type == "Answered":
            seen.append(tenant.get())

    agent.run_sync("Hello", user="eve", drive=False)
    app = FastAPI()
    app.mount("/agents", Console(agent.using(on_event=listen), identify=sign_in))
    with serving(app) as url, Client(url + "/agents") as ann:
        ann.start("Hello", "done")
        eventually(lambda: len(seen) == 2)
    assert seen == [None, None]


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda: Console(token="short"), "16 or more"),
        (lambda: Console(identify=identify, token="x" * 20), "not both"),
        (lambda: Console(shop(), shop()), "same name"),
        (lambda: Console(callback_token=7), "callback_token is 16"),
        (lambda: Console(token="x" * 20, callback_token="x" * 20), "of its own"),
        (lambda: Console(identify="ann"), "must be a function"),
        (lambda: Console(sweep_seconds=0), "above 0"),
        (lambda: Person("ann", prunes=True), 'needs sees="all"'),
        (lambda: Person("ann", calls_tools="no"), "True or False"),
        (lambda: Console([shop()]), "argument of its own"),
        (lambda: Console(shop(), shop(":memory:", name="b")), "different stores"),
        (lambda: Person("ann", decides="all"), 'needs sees="all"'),
        (lambda: Person("ann", decides=True), "decides is"),
        (lambda: Person(7), "must be a string"),
    ],
)
def test_a_mistake_in_setting_up_is_named(mistake, says):
    with pytest.raises(UsageError, match=says):
        mistake()
