import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from console.shop import REFUND, Client, ask, eventually, shop

from sureloop import Limits, UsageError
from sureloop.testing import Clock


def frames(lines):
    """Each server-sent event as a dict of its fields."""
    frame = {}
    for line in lines:
        if line and not line.startswith(":"):
            name, _, value = line.partition(": ")
            frame[name] = json.loads(value) if name == "data" else value
        elif frame:
            yield frame
            frame = {}


def test_a_run_is_started_approved_and_listed_on_each_store(mount, store):
    agent = shop(store)
    url = mount(agent)
    with Client(url, "ann") as ann, Client(url, "bob") as bob:
        run = ann.start(REFUND)
        assert run["pending"][0]["args"] == {"order": "A-100", "cents": 500}
        assert "A-100" in bob.get("/").text
        assert agent.deps.refunds == []
        assert bob.decide(run, "approve").status_code == 200
        run = ann.until(run, "done")
        assert [r["id"] for r in ann.get("/api/runs?status=done&since=1").json()["runs"]] == [
            run["id"]
        ]
        assert ann.get("/api/runs?agent=%00").json()["runs"] == []
        assert ann.get("/api/runs/%00").status_code == 404
    assert agent.deps.refunds == [("A-100", 500)]
    assert run["output"] == "ok: Refunded 500 on A-100."
    assert [d["by"] for d in run["calls"][0]["decisions"]] == ["bob"]


def test_the_location_of_a_new_run_holds_the_prefix(as_):
    response = as_("ann").post("/api/runs", json={"text": "Hello"})
    assert response.headers["location"] == f"/ops/agents/api/runs/{response.json()['id']}"


def test_one_key_sent_many_times_at_once_makes_one_run(as_, agent):
    ann = as_("ann")

    def start(text=REFUND):
        return ann.post("/api/runs", json={"text": text}, headers={"Idempotency-Key": "k1"})

    with ThreadPoolExecutor(8) as pool:
        runs = [future.result().json() for future in [pool.submit(start) for _ in range(8)]]
    assert {run["id"] for run in runs} == {run.id for run in agent.runs_sync()}
    assert len(agent.runs_sync()) == 1
    as_("bob").decide(ann.until(runs[0], "waiting"), "approve")
    ann.until(runs[0], "done")
    assert start().json()["status"] == "done"
    assert start("Something else").status_code == 409
    assert len(agent.deps.refunds) == 1


def test_many_approvals_at_once_have_one_effect(as_, agent):
    bob, run = as_("bob"), as_("ann").start(REFUND)
    with ThreadPoolExecutor(8) as pool:
        codes = set(pool.map(lambda _: bob.decide(run, "approve").status_code, range(8)))
    bob.until(run, "done")
    assert (codes, len(agent.deps.refunds)) == ({200}, 1)
    late = bob.decide(run, "reject")
    assert late.status_code == 409
    assert "already decided: approved, by bob" in late.json()["detail"]


@pytest.mark.parametrize(
    ("text", "verb", "body", "output"),
    [
        (
            REFUND,
            "reject",
            {"reason": "Too much."},
            "rejected: A person refused this call. Too much.",
        ),
        (ask("ship"), "settle", {"happened": True, "result": "Parcel 7"}, "ok: Parcel 7"),
        (
            ask("ship"),
            "settle",
            {"happened": False},
            "error: A person found that it did not happen.",
        ),
        (ask("ask_person", question="Which?"), "answer", {"text": "The red"}, "ok: The red"),
    ],
)
def test_each_decision_reaches_the_model(as_, agent, text, verb, body, output):
    run, bob = as_("ann").start(text), as_("bob")
    assert bob.decide(run, verb, **body).status_code == 200
    assert bob.until(run, "done")["output"] == output
    assert agent.deps.refunds == []


@pytest.mark.parametrize("through", ["parent", "child"])
def test_a_childs_wait_is_listed_once_and_deciding_drives_both(as_, agent, through):
    run, bob = as_("ann").start(ask("clerk", request=REFUND)), as_("bob")
    assert [r["id"] for r in bob.get("/api/runs?pending=true").json()["runs"]] == [run["id"]]
    assert bob.get("/").text.count('value="approved"') == 1
    bob.decide(run if through == "parent" else run["children"][0], "approve")
    assert bob.until(run, "done")["children"][0]["status"] == "done"
    assert len(agent.deps.refunds) == 1


def test_a_conversation_goes_on(as_):
    ann = as_("ann")
    first = ann.start("Hello", "done")
    second = ann.start("Again", "done", conversation=first["conversation"])
    assert (first["output"], second["output"]) == (
        "That makes 1 messages.",
        "That makes 3 messages.",
    )


def test_a_request_to_a_busy_conversation_waits_its_turn(as_, agent):
    ann = as_("ann")
    first = ann.start(ask("slow_refund"), "running")
    assert agent.deps.entered.wait(60)
    later = [ann.start(text, "running", conversation=first["conversation"]) for text in "ab"]
    agent.deps.gate.set()
    outputs = [ann.until(run, "done")["output"] for run in later]
    assert outputs == ["That makes 5 messages.", "That makes 7 messages."]


def test_a_resume_in_a_busy_conversation_waits_its_turn(as_, agent):
    ann, agent.deps.model_is_down = as_("ann"), True
    failed = ann.start("Hello", "failed")
    agent.deps.model_is_down = False
    ann.start(ask("slow_refund"), "running", conversation=failed["conversation"])
    assert agent.deps.entered.wait(60)
    assert ann.post(f"/api/runs/{failed['id']}/resume").status_code == 202
    agent.deps.gate.set()
    ann.until(failed, "done")


def test_an_approval_is_not_spent_on_an_agent_that_lacks_the_tool(mount, agent):
    run = agent.run_sync(REFUND)
    with Client(mount(agent.using(tools=[])), "boss") as boss:
        response = boss.decide(boss.until({"id": run.id}, "waiting"), "approve")
    assert "served without refund" in response.json()["detail"]
    assert agent.get_sync(run.id).pending


def test_a_cancelled_run_cannot_be_approved(as_, agent):
    ann = as_("ann")
    run = ann.start(REFUND)
    assert ann.post(f"/api/runs/{run['id']}/cancel").json()["status"] == "cancelled"
    assert as_("bob").decide(run, "approve").status_code == 409
    assert agent.deps.refunds == []


def test_a_failed_run_is_resumed_by_its_user(as_, agent):
    ann, agent.deps.model_is_down = as_("ann"), True
    run = ann.start("Hello", "failed")
    agent.deps.model_is_down = False
    assert ann.post(f"/api/runs/{run['id']}/resume").status_code == 202
    ann.until(run, "done")


def test_only_a_supervisor_raises_a_limit(as_, agent):
    run = agent.run_sync(ask("echo", text="hi"), user="sam", limits=Limits(steps=1, seconds=99))
    path, body = f"/api/runs/{run.id}/resume", {"limits": {"steps": 2}}
    assert as_("sam").post(path, json=body).status_code == 403
    for bad in ({"steps": 0}, {"self": 1}):
        assert as_("bob").post(path, json={"limits": bad}).status_code == 422
    assert as_("bob").post(path, json=body).status_code == 202
    assert as_("sam").until({"id": run.id}, "done")["limits"]["seconds"] == 99


def test_pages_of_the_list_cover_every_run_once(as_, agent):
    made = [agent.run_sync(f"Run {n}", user="ann").id for n in range(5)]
    ann, seen, offset = as_("ann"), [], 0
    while offset is not None:
        page = ann.get("/api/runs", params={"limit": 2, "offset": offset}).json()
        seen, offset = seen + [run["id"] for run in page["runs"]], page["next_offset"]
    assert seen == made[::-1]


def test_an_id_with_a_slash_or_a_question_mark_is_reached(as_, agent):
    agent.run_sync(REFUND, user="ann", run_id="ticket/7?x#é")
    quoted, bob = "ticket%2F7%3Fx%23%C3%A9", as_("bob")
    assert f'href="/ops/agents/runs/{quoted}"' in bob.get("/").text
    assert bob.get(f"/runs/{quoted}").status_code == 200
    bob.decide(bob.until({"id": quoted}, "waiting") | {"id": quoted}, "approve")
    bob.until({"id": quoted}, "done")


def test_a_stream_resumes_with_nothing_lost_or_repeated(as_, agent):
    boss = as_("boss")
    run = boss.start(REFUND)
    path = f"/api/runs/{run['id']}/events"
    with boss.stream("GET", path) as stream:
        events = frames(stream.iter_lines())
        early = [next(events), next(events)]
    with boss.stream("GET", path, headers={"Last-Event-ID": early[-1]["id"]}) as stream:
        boss.decide(run, "approve")
        *late, end = frames(stream.iter_lines())
    assert [f["data"] for f in early + late] == [
        e.to_dict() for e in agent.get_sync(run["id"]).events
    ]
    assert end == {"event": "end", "data": {"status": "done"}}
    assert boss.get(path, headers={"Last-Event-ID": late[-1]["id"]}).status_code == 204


def test_a_client_that_leaves_does_not_interrupt_its_run(url, agent):
    with Client(url, "ann") as ann:
        run = ann.start(ask("slow_refund"), "running")
        with ann.stream("GET", f"/api/runs/{run['id']}/events") as stream:
            next(frames(stream.iter_lines()))
            assert agent.deps.entered.wait(60)
    agent.deps.gate.set()
    eventually(lambda: agent.get_sync(run["id"]).status == "done")
    assert agent.deps.refunds == ["slow"]


def test_sweeps_take_up_recorded_runs_and_expired_approvals(mount, agent):
    with Client(mount(agent, sweep_seconds=0.05), "ann") as ann, Clock() as clock:
        ann.until({"id": agent.run_sync("Hello", user="ann", drive=False).id}, "done")
        run = ann.start(REFUND)
        clock.advance(days=2)
        assert ann.until(run, "done")["calls"][0]["outcome"] == "expired"


def test_a_console_that_only_records_leaves_the_driving_to_others(mount, agent):
    with Client(mount(agent, drive=False, sweep_seconds=0.01), "boss") as boss:
        run = boss.start(REFUND, "running")
        assert [r.status for r in agent.recover_sync()] == ["waiting"]
        boss.decide(boss.until(run, "waiting"), "approve")
        assert boss.post(f"/api/runs/{run['id']}/resume").status_code == 409
    assert agent.deps.refunds == []
    assert [r.status for r in agent.recover_sync()] == ["done"]


def test_the_application_may_refuse_a_run(mount, agent):
    def admit(person, name, text):
        raise UsageError(f"{person.id} may not ask {name} for {text}.")

    with Client(mount(agent, admit=admit), "ann") as ann:
        response = ann.post("/api/runs", json={"text": "cake"})
    assert (response.status_code, response.json()) == (
        422,
        {"detail": "ann may not ask shop for cake."},
    )
    assert agent.runs_sync() == []


def test_one_of_several_agents_must_be_named(mount, agent):
    with Client(mount(agent, agent.using(name="other")), "ann") as ann:
        assert "shop, other" in ann.post("/api/runs", json={"text": "Hi"}).json()["detail"]
        first = ann.start("Hi", "done", agent="other")
        assert ann.start("On", "done", conversation=first["conversation"])["agent"] == "other"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"text": 5}',
        b'{"text": " "}',
        b'{"text": "\\ud800"}',
        b"\xff",
        b"[" * 10**5,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_bad_body_gets_one_message(as_, body):
    response = as_("ann").post(
        "/api/runs", content=body, headers={"Content-Type": "application/json"}
    )
    assert response.status_code in (400, 422)
    assert isinstance(response.json()["detail"], str)
