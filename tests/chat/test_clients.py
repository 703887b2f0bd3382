"""Each test runs on both real npm clients, and looks at what their page would show."""

import asyncio
import base64
import json
import secrets
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from console.shop import REFUND, Client, ask, eventually, in_turn, together

from sureloop import Limits
from sureloop.console.chat import thread
from sureloop.models import Reply, call
from sureloop.testing import Scripted, StandIn, Turn

pytestmark = pytest.mark.node
ASKED = 'refund {"order":"A-100","cents":500} -> '
REFUNDED = [
    f"user: {REFUND}",
    ASKED + "Refunded 500 on A-100.",
    "assistant: ok: Refunded 500 on A-100.",
]


@pytest.fixture(scope="module")
def node():
    command = ["node", Path(__file__).with_name("clients") / "browser.mjs"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as process:
        yield process
        process.kill()


class Page:
    def __init__(self, node, *opened_with):
        self._node, self._opened_with, self._name = node, opened_with, secrets.token_hex(4)
        self.do("open", *opened_with)

    def do(self, *command):
        self._node.stdin.write(json.dumps([self._name, *command]) + "\n")
        line = self._node.stdout.readline()
        assert line, "Node.js has ended. Are the clients installed? Use scripts/with-node."
        return SimpleNamespace(**{"busy": False, "error": None} | json.loads(line))

    def until(self, condition):
        return eventually(lambda: condition(view := self.do("view")) and view)

    def __call__(self, *command):
        """Do something, and give the page once it is idle."""
        self.do(*command)
        return self.until(lambda view: not view.busy)

    def reloaded(self):
        self.do("stop")
        page = Page(self._node, *self._opened_with)
        page.do("load")
        return page


@pytest.fixture(params=["ag-ui", "vercel"])
def protocol(request):
    return request.param


@pytest.fixture
def open_page(node, protocol):
    def open_page(url, who="sam", query=""):
        address = f"{url}/api/chat/shop/PROTOCOL{query}"
        return Page(node, protocol, address, {"cookie": f"who={who}"}, "thread-1")

    return open_page


@pytest.fixture
def page(open_page, url):
    return open_page(url)


class Typist:
    """A model that writes a word, and holds the rest back until the test opens the gate."""

    def __init__(self, gate):
        self.gate = gate

    async def reply(self, request):
        if request.calls:
            return Reply("Done.")
        if request.stream:
            request.stream.write("Let me ")
        while not self.gate.is_set():
            await asyncio.sleep(0.01)
        return Reply("Let me see.", calls=(call("slow_refund"),))


@pytest.fixture
def typing(open_page, mount, agent):
    page = open_page(mount(agent.using(model=Typist(agent.deps.gate))))
    page.do("say", "Hi")
    assert page.until(lambda view: "assistant: Let me " in view.lines).busy
    return page


TYPED = ["user: Hi", "assistant: Let me see.", "slow_refund {} -> Refunded.", "assistant: Done."]


def test_a_thread_is_one_conversation_and_survives_a_reload(store, page):
    assert page("load").lines == []
    page("say", ask("echo", text="<b>é</b>"))
    lines = page("say", "And now?").lines
    assert lines[1:] == [
        'echo {"text":"<b>é</b>"} -> <b>é</b>',
        "assistant: ok: <b>é</b>",
        "user: And now?",
        "assistant: That makes 5 messages.",
    ]
    again = page.reloaded()
    assert again("view").lines == lines
    assert again("say", "More").lines == [*lines, "user: More", "assistant: That makes 7 messages."]


def test_text_is_shown_as_it_is_written(typing, agent):
    agent.deps.gate.set()
    assert typing("view").lines == TYPED


def test_text_that_is_taken_back_leaves_the_page(open_page, mount, agent):
    def no_guesses(run, answer):
        time.sleep(0.1)
        return "Do not guess." if "guess" in answer else None

    replies = [Turn("Looking.", [call("echo", text="a")])]
    replies += [Turn("This reply is cut off", broken=True, delay=0.03), "A guess.", "It is a."]
    with StandIn(*replies) as provider:
        page = open_page(mount(agent.using(model=provider.model(), checks=[no_guesses])))
        lines = page("say", "Hi").lines
    assert lines == [
        "user: Hi",
        "assistant: Looking.",
        'echo {"text":"a"} -> a',
        "assistant: It is a.",
    ]
    assert page.reloaded()("view").lines == lines


def test_an_approval_runs_the_call_once(store, page, agent):
    view = page("say", REFUND)
    assert (view.asks, view.lines[1:], agent.deps.refunds) == (
        ["Approve refund?"],
        [ASKED + "..."],
        [],
    )
    view = page("decide", True)
    assert (view.lines, view.asks, view.error) == (REFUNDED, [], None)
    assert agent.deps.refunds == [("A-100", 500)]
    assert [each.by for each in agent.get_sync(view.run["runId"]).calls[0].decisions] == ["sam"]


def test_a_rejection_tells_the_model_why(page, agent):
    page("say", REFUND)
    lines = page("decide", False, "Too much.").lines
    assert lines[1:] == [
        ASKED + "rejected",
        "assistant: rejected: A person refused this call. Too much.",
    ]
    assert agent.deps.refunds == []
    assert page.reloaded()("view").lines == lines


def test_an_approval_is_still_asked_after_a_reload(page, agent):
    page("say", REFUND)
    page = page.reloaded()
    assert page("view").asks == ["Approve refund?"]
    assert page("decide", True).lines == REFUNDED


def test_several_approvals_with_a_read_queued_behind_them(page, agent):
    calls = ask("email", to="a"), ask("email", to="b"), ask("echo", text="c")
    assert len(page("say", together(*calls)).asks) == 2
    page("decide", False, "")
    assert page("decide", True).lines[1:] == [
        'email {"to":"a"} -> rejected',
        'email {"to":"b"} -> Sent.',
        'echo {"text":"c"} -> c',
        "assistant: ok: c",
    ]
    assert agent.deps.emails == ["b"]


def test_one_approval_after_another(page, agent):
    page("say", in_turn(REFUND, ask("pay", vendor="Acme", cents=900)))
    assert page("decide", True).asks == ["Pay Acme $9.00"]
    assert len(page("decide", True).lines) == 4 and len(agent.deps.refunds) == 2


def test_a_child_agents_call_is_approved_in_the_chat(page, agent):
    assert page("say", ask("clerk", request=REFUND)).asks == ["Approve refund?"]
    view = page("decide", True)
    assert view.lines[2:] == [REFUNDED[1], "assistant: ok: ok: Refunded 500 on A-100."]
    assert view.lines[1].endswith("-> ok: Refunded 500 on A-100.")


def test_one_approval_of_two_leaves_the_run_waiting(page, agent):
    assert "2 people must approve." in page("say", ask("pay", vendor="Acme", cents=9000)).asks[0]
    view = page("decide", True)
    assert (view.asks, view.error, view.run["status"], agent.deps.refunds) == (
        [],
        None,
        "waiting",
        [],
    )


def test_values_that_were_edited_meanwhile_are_not_approved_unseen(page, agent):
    run = agent.get_sync(page("say", ask("pay", vendor="Acme", cents=900)).run["runId"])
    agent.approve_sync(run.id, run.pending[0].id, by="boss", args={"cents": 9000})
    assert "has changed" in page("decide", True).error and agent.deps.refunds == []
    page = page.reloaded()
    assert page("view").lines[1:] == ['pay {"vendor":"Acme","cents":9000,"memo":""} -> ...']
    assert page("decide", True).lines[-1] == "assistant: ok: Paid."


def test_somebody_who_may_not_decide_is_not_asked(open_page, url, agent):
    page = open_page(url, "ann")
    view = page("say", REFUND)
    assert (view.asks, view.lines[1:], view.run["status"]) == ([], [ASKED + "..."], "waiting")
    run = agent.get_sync(view.run["runId"])
    agent.approve_sync(run.id, run.pending[0].id, by="boss")
    assert page.reloaded()("view").lines == REFUNDED


def test_with_wait_the_answer_comes_once_somebody_else_has_approved(open_page, url, agent):
    page = open_page(url, "ann", "?wait=true")
    page.do("say", REFUND)
    assert page.until(lambda view: ASKED + "..." in view.lines).busy
    [run] = agent.runs_sync()
    agent.approve_sync(run.id, run.pending[0].id, by="boss")
    assert page("view").lines == REFUNDED


@pytest.mark.parametrize("who", ["sam", "ann"])
def test_a_message_steers_a_run_that_waits(open_page, url, agent, who):
    page = open_page(url, who)
    page("say", REFUND)
    view = page("say", "Never mind.")
    [run] = agent.runs_sync()
    assert (run.status, view.error, agent.deps.refunds) == ("done", None, [])
    assert view.lines[2:] == ["user: Never mind.", f"assistant: {run.output}"]
    assert page.reloaded()("view").lines[2:] == view.lines[2:]


def test_a_hand_off_is_answered(open_page, url, agent):
    page = open_page(url, "kim")
    view = page("say", ask("ask_person", question="Which order?"))
    assert "Which order?" in view.asks or "assistant: Which order?" in view.lines
    assert page("answer", "A-7").lines[-1] == "assistant: ok: A-7"


def test_files_go_both_ways(page, agent, url):
    notes = ["notes.md", "", base64.b64encode("Über".encode()).decode()]
    view = page("say", ask("receipt"), [notes])
    [run] = agent.runs_sync()
    assert [(file.name, file.size) for file in run.files] == [("notes.md", 5)]
    with Client(url.removesuffix("/ops"), "sam") as client:
        assert [client.get(path).text for path in view.files] == ["<h1>Receipt</h1>"]
        shown = page.reloaded()("view").files
        assert [client.get(path).text for path in shown] == ["Über", "<h1>Receipt</h1>"]


def test_stop_interrupts_the_run_until_the_user_goes_on(typing, agent, monkeypatch):
    typing("stop")
    [run] = eventually(lambda: agent.runs_sync(status="stopped"))
    agent.deps.gate.set()
    monkeypatch.setattr(thread, "RELOAD_SECONDS", 0)
    page = typing.reloaded()
    assert page("view").lines == ["user: Hi"]
    assert (agent.get_sync(run.id).reason, agent.deps.refunds) == ("interrupted", [])
    assert page("retry").lines == TYPED and agent.deps.refunds == ["slow"]


def test_a_reload_while_the_model_writes_loses_nothing(typing, agent, monkeypatch):
    monkeypatch.setattr(thread, "RELOAD_SECONDS", 60)
    page = typing.reloaded()
    page.until(lambda view: "assistant: Let me " in view.lines)
    agent.deps.gate.set()
    assert page("view").lines == TYPED and agent.deps.refunds == ["slow"]


def test_a_reload_during_a_write_does_not_repeat_it(store, page, agent):
    page.do("say", ask("slow_refund"))
    assert agent.deps.entered.wait(60)
    page = page.reloaded()
    page.until(lambda view: view.busy and "slow_refund {} -> ..." in view.lines)
    agent.deps.gate.set()
    assert page("view").lines[1:] == ["slow_refund {} -> Refunded.", "assistant: ok: Refunded."]
    assert agent.deps.refunds == ["slow"]


def test_a_failure_hides_its_cause_and_can_be_retried(page, agent):
    agent.deps.model_is_down = True
    assert page("say", "Hi").error == "The model failed (model_unavailable). Try again."
    agent.deps.model_is_down = False
    view = page("retry")
    assert (view.lines, view.error) == (["user: Hi", "assistant: That makes 1 messages."], None)
    assert len(agent.runs_sync()) == 1


def test_asking_again_for_an_answer_repeats_no_write(page, agent):
    page("say", REFUND)
    page("decide", True)
    assert page("retry").lines == REFUNDED and len(agent.deps.refunds) == 1


def test_a_limit_is_an_error(open_page, mount, agent):
    model = Scripted(call("echo", text="a"))
    page = open_page(mount(agent.using(model=model, limits=Limits(steps=1))))
    assert page("say", "Hi").error == "The run stopped at its limit on steps."


def test_a_run_that_a_worker_drives_is_followed(open_page, mount, agent):
    page = open_page(mount(agent, drive=False))
    page.do("say", REFUND)
    eventually(agent.recover_sync)
    page("view")
    page.do("decide", True)
    eventually(agent.recover_sync)
    assert page("view").lines == REFUNDED


def test_the_ai_sdk_may_send_only_its_last_message(node, url):
    page = Page(node, "vercel", f"{url}/api/chat/shop/PROTOCOL", {"cookie": "who=sam"}, "t", True)
    page("say", "Hi")
    page("say", REFUND)
    assert page("decide", True).lines[2:] == page("retry").lines[2:] == REFUNDED


def test_the_chat_goes_on_after_somebody_else_has_decided(page, agent):
    run = agent.get_sync(page("say", REFUND).run["runId"])
    agent.approve_sync(run.id, run.pending[0].id, by="boss")
    view = page("say", "Thanks")
    assert view.lines[-2:] == ["user: Thanks", "assistant: That makes 5 messages."]
    assert (view.error, view.asks, len(agent.deps.refunds)) == (None, [], 1)


def test_a_message_with_files_starts_a_run_of_its_own(page, agent):
    page("say", REFUND)
    view = page("say", "See this.", [["a.txt", "text/plain", "YQ=="]])
    run, _ = agent.runs_sync()
    assert view.lines[-2:] == ["user: See this.", f"assistant: {run.output}"]
    assert len(run.files) == 1 and agent.deps.refunds == []


def test_a_message_after_stop_leaves_the_stopped_run_alone(typing, agent):
    typing("stop")
    [stopped] = eventually(lambda: agent.runs_sync(status="stopped"))
    agent.deps.gate.set()
    assert typing("say", "Hi").lines[-4:] == TYPED
    assert agent.get_sync(stopped.id).status == "stopped" and agent.deps.refunds == ["slow"]
