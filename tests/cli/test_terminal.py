import signal

PAY_A, PAY_B = ("pay", {"to": "a"}), ("pay", {"to": "b"})
CHOICE = "[l]ater: "

STREAMER = """
import asyncio, os
from sureloop import Agent
from sureloop.models import Reply

class Slow:
    async def reply(self, request):
        request.stream.write("false start \\x1b]0;x\\x07")
        while not os.path.exists("one"):
            await asyncio.sleep(0.02)
        request.stream.discard()
        request.stream.write("first half, ")
        while not os.path.exists("two"):
            await asyncio.sleep(0.02)
        return Reply("first half, second half")

agent = Agent("slow", model=Slow())
"""

# A signal to another thread wakes no blocked read, like one that lands just before the read.
UNHEARD = """
import os, signal, threading, time
from desk import agent

def ring():
    while not os.path.exists("ring"):
        time.sleep(0.02)
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)

threading.Thread(target=ring, daemon=True).start()
"""


def test_every_kind_of_wait_is_decided_inline(sh):
    script = sh.script(
        [PAY_A, ("pay", {"to": "flaky"})],
        ("ask_person", {"question": "Which one?"}),
        PAY_A,
        ("clerk", {"request": sh.script(PAY_B)}),
    )
    terminal = sh.terminal("run", "desk.py", script)
    terminal.expect('to  "a"')
    terminal.reply(f"(1 more after this)? [y]es / [n]o / {CHOICE}", "")  # Enter decides nothing.
    terminal.expect(CHOICE)
    assert sh.ledger == []
    terminal.type("y\n")
    terminal.reply(CHOICE, "YES")
    terminal.expect("in doubt")
    terminal.reply(CHOICE, "y")
    terminal.expect("Which one?")
    terminal.reply("answer later): ", "The red one")
    terminal.expect("DUPLICATE")
    terminal.reply(CHOICE, "n")
    terminal.reply("Reason (optional): ", "Once is enough")
    terminal.expect("asked by clerk")
    terminal.reply(CHOICE, "y")
    terminal.expect("ok: The red one; rejected: A person refused this call. Once is enough")
    assert (terminal.wait(), sh.ledger) == (0, ["a", "flaky", "b"])


def test_keys_typed_before_the_question_approve_nothing(sh):
    (sh.folder / "hold-look").touch()
    terminal = sh.terminal("run", "desk.py", sh.script(("look", {}), PAY_A))
    sh.await_tool()
    terminal.type("y\nmarker\n")
    terminal.expect("marker")
    sh.release("look")
    terminal.expect(CHOICE)
    terminal.type("\x04")
    assert (terminal.wait(), sh.ledger) == (3, [])
    sh.paste(terminal.text, "approve")
    assert sh.ledger == ["a"]


def test_approve_shows_each_call_whole_before_it_asks(sh):
    long = "\x1b]0;x\x07" + "word " * 200 + "end"
    run = sh.json("run", "desk.py", sh.script([("pay", {"to": long}), PAY_B]), code=3)
    terminal = sh.terminal("approve", run["id"])
    terminal.expect(CHOICE)
    assert terminal.text.count("word") == 200
    terminal.type("y\n")
    terminal.reply(CHOICE, "l")
    assert (terminal.wait(), sh.ledger) == (3, [long])
    assert b"\x1b]" not in terminal.raw


def test_a_decision_taken_elsewhere_meanwhile_stands(sh):
    terminal = sh.terminal("run", "desk.py", sh.script(PAY_A), "--run-id", "r")
    terminal.expect(CHOICE)
    sh("reject", "r", "--by", "bob")
    terminal.type("y\n")
    terminal.expect("already decided: rejected, by bob")
    assert (terminal.wait(), sh.ledger) == (0, [])


def test_an_answer_shows_as_it_arrives(sh):
    (sh.folder / "slow.py").write_text(STREAMER)
    terminal = sh.terminal("run", "slow.py", "go")
    terminal.expect(r"false start \x1b]0;x\x07")
    (sh.folder / "one").touch()
    terminal.expect("\nfirst half,")
    (sh.folder / "two").touch()
    assert terminal.wait() == 0
    assert terminal.text.endswith("first half, second half\r\n")


def test_ctrl_c_lets_a_started_write_finish(sh):
    (sh.folder / "hold-pay").touch()
    terminal = sh.terminal("run", "desk.py", sh.script(PAY_A), "--yes")
    sh.await_tool()
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("letting pay finish")
    sh.release("pay")
    assert terminal.wait() == 130
    assert b"\x1b[?25h" in terminal.raw  # The cursor is back.
    assert (sh.paste(terminal.text, "resume").stdout, sh.ledger) == ("ok: paid a\n", ["a"])


def test_a_second_ctrl_c_leaves_the_write_in_doubt(sh):
    (sh.folder / "hold-pay").touch()
    terminal = sh.terminal("run", "desk.py", sh.script(PAY_A), "--yes")
    sh.await_tool()
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("letting pay finish")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.wait() == 130
    assert "pay is in doubt" in sh.paste(terminal.text, "resume", code=3).stdout
    assert sh.ledger == ["a"]


def test_chat_outlives_ctrl_c_at_a_question(sh):
    terminal = sh.terminal("chat", "desk.py")
    terminal.reply("\n> ", sh.script(PAY_A))
    terminal.expect(CHOICE)
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("sureloop approve")
    terminal.reply("> ", "hello")
    terminal.expect("steered")
    terminal.reply("> ", "exit")
    assert (terminal.wait(), sh.ledger) == (0, [])


def test_a_question_notices_a_ctrl_c_that_did_not_wake_it(sh):
    (sh.folder / "unheard.py").write_text(UNHEARD)
    terminal = sh.terminal("run", "unheard.py", sh.script(PAY_A))
    terminal.expect(CHOICE)
    (sh.folder / "ring").touch()
    assert (terminal.wait(), sh.ledger) == (130, [])


def test_delete_asks_first(sh):
    sh("run", "desk.py", "hi", "--run-id", "r")
    terminal = sh.terminal("delete", "r")
    terminal.reply("[n]o: ", "n")
    assert (terminal.wait(), len(sh.json("runs"))) == (0, 1)


def test_the_demo_asks_the_person_who_is_there(sh):
    terminal = sh.terminal("demo")
    terminal.reply(CHOICE, "y")
    terminal.expect("approved, by me")
    terminal.reply(CHOICE, "n")
    terminal.reply("Reason (optional): ", "")
    assert terminal.wait() == 0
    assert "Changed: outbox" in terminal.text
    assert "Changed: database" not in terminal.text
