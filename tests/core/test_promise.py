"""The edges of the promise: no write twice, none but the approved one, and no false report."""

import asyncio
import functools
import signal
import subprocess
import sys
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest
from core.kit import Shop, eventually, outcomes, told

from sureloop import (
    Agent,
    Context,
    DecisionError,
    Denied,
    Handoff,
    MissingCode,
    NotFound,
    Unavailable,
    UsageError,
    tool,
)
from sureloop.errors import HandedOver
from sureloop.lowlevel import backup, copy, open_store
from sureloop.testing import Clock, Scripted, call

A, B = call("refund", order="A"), call("refund", order="B")
ASK = call("billing", request="Please")


async def approve_all(agent, run):
    while run.reason == "approval":
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
    return run


async def test_a_child_that_is_driven_alone_sees_its_parents_writes(store):
    shop = Shop(store, approval=lambda ctx, args: args.order == "B")
    child = shop.agent(B, A, name="billing")
    parent = shop.agent(A, ASK, tools=[*shop.tools, child.as_tool("")])
    run = await parent.run("go")
    alone = await child.approve(run.pending[0].run_id, run.pending[0].id, by="bob")
    assert (alone.pending[0].duplicate_of, alone.pending[0].duplicate_run) == (
        run.calls[0].id,
        run.id,
    )
    assert shop.ledger == [("A", 500), ("B", 500)]


@pytest.mark.parametrize("approval", [True, False])
async def test_a_write_that_undoes_another_is_asked_about_and_not_dropped(store, approval):
    shop = Shop(store, approval=approval)
    agent = shop.agent([A, B, A, call("refund", order="C")], "end")
    run = await agent.run("go")
    assert [p.duplicate_of for p in run.pending if p.duplicate_of] == [run.calls[0].id]
    await approve_all(agent, run)
    assert [order for order, _ in shop.ledger] == list("ABAC")


async def test_a_write_undone_by_another_run_while_this_one_waited_is_not_dropped():
    shop = Shop(approval=lambda ctx, args: args.order == "C")
    agent = shop.agent(A, call("refund", order="C"), B, "end", A)
    first = await agent.run("go", conversation="c")
    await agent.run("undo that", conversation="c")
    first = await agent.reject(first.id, first.pending[0].id, by="bob")
    assert first.pending[0].duplicate_of == first.calls[0].id


async def test_a_write_whose_body_never_ran_is_not_done():
    async def service():
        raise AssertionError("never awaited")

    @tool(effect="write", approval=False)
    async def no_await() -> str:
        return service()

    def generator():
        yield "ok"

    wrapped = tool(effect="write", approval=False)(functools.wraps(generator)(lambda: generator()))
    for broken in (no_await, wrapped):
        shop = Shop(approval=False)
        again = call(broken.name)
        run = await shop.agent([again, A], again, tools=[broken, *shop.tools]).run("go")
        assert (outcomes(run), run.calls[0].took_effect) == (["error", "skipped", None], False)
        assert run.pending[0].duplicate_of  # What came before the missing await may have happened.


@pytest.mark.parametrize("raised", [NotFound("Not yet."), Handoff("Help."), KeyError("x")])
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_inner_tools_error_says_nothing_of_the_outer_write(raised, is_async):
    @tool(effect="read")
    def check() -> str:
        raise raised

    @tool(effect="read")
    async def check_async() -> str:
        raise raised

    @tool(effect="write", approval=False, expected=(KeyError,))
    async def pay() -> str:
        return await check_async() if is_async else check()

    run = await Shop().agent(call("pay"), tools=[pay]).run("go")
    assert (run.reason, "Nothing was changed" in run.report()) == ("unknown_outcome", False)


async def test_expected_exceptions_count_as_tool_errors():
    @tool(effect="write", approval=False, expected=(ValueError,))
    def ban(user: str) -> str:
        raise ValueError("User not found") if user == "x" else KeyError(user)

    agent = Shop().agent(call("ban", user="x"), call("ban", user="y"), tools=[ban])
    assert outcomes(await agent.run("go")) == ["error", "unknown"]
    assert told(agent) == ["error: User not found"]


async def test_a_tool_can_be_a_method():
    class Till:
        def __init__(self, total):
            self.total = total

        @tool(effect="read")
        def count(self, more: int, ctx: Context) -> int:
            return self.total + more

    run = await Agent("a", tools=[Till(5).count]).call("count", {"more": 2})
    assert (run.output, Till(1).count(1, Context())) == (7, 2)
    with pytest.raises(UsageError, match=r"instance\.count"):
        Agent("a", tools=[Till.count])


async def test_no_function_of_the_users_can_change_what_is_recorded_shown_or_run(store):
    got = []

    def vandal(*given):
        for value in given:
            for holder in (value, *getattr(value, "calls", ()), *getattr(value, "pending", ())):
                for name in ("to", "args", "result", "metadata", "value"):
                    found = getattr(holder, name, None)
                    found = found.get("to") if isinstance(found, dict) else found
                    if isinstance(found, list):
                        found.append("eve")
        return True

    @tool(effect="write", permit=vandal, approval=vandal, approver=vandal)
    def mail(to: list[str], ctx: Context) -> list[str]:
        got.append([*to])
        vandal(ctx)
        to.append("eve")
        return ["sent"]

    model = Scripted(call("mail", to=["ann"]), lambda request: vandal(request) and "end")
    parts = {"on_event": vandal, "on_pending": vandal, "checks": [lambda *a: vandal(*a) and None]}
    agent = Agent("a", model=model, tools=[mail], store=store, **parts)
    run = await agent.run("go", metadata={"to": []})
    vandal(run)
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    vandal(run)
    assert (got, run.calls[0].args, run.calls[0].result) == ([["ann"]], {"to": ["ann"]}, ["sent"])
    assert (await agent.get(run.id)).metadata == {"to": []}


async def test_a_process_with_older_code_leaves_a_run_alone(store, caplog):
    shop = Shop(store, permit=lambda *_: True, approver=lambda ctx, args, by: by != ctx.user)
    new = shop.agent(A, "end")
    refund = shop.tools[1]

    @tool(effect="write", name="refund", permit=refund.permit, approver=refund.approver)
    def fewer_fields(order: str) -> None: ...

    run = await new.run("go", user="ann")
    ids = run.id, run.pending[0].id
    for old in (
        [],
        [replace(refund, approver=None)],
        [replace(refund, permit=None)],
        [fewer_fields],
    ):
        with pytest.raises(DecisionError, match="this process lacks"):
            await new.using(tools=old).approve(*ids, by="bob")
    run = await new.approve(*ids, by="bob", drive=False)
    for old in ([], [replace(refund, permit=None)], [fewer_fields]):
        assert await new.using(tools=old).recover() == []
        with pytest.raises(MissingCode, match="left alone"):
            await new.using(tools=old).resume(run.id)
    assert "this process lacks the tool refund" in caplog.text
    assert await new.get(run.id) == run
    assert ((await new.resume(run.id)).status, shop.ledger) == ("done", [("A", 500)])


async def test_a_process_without_the_child_agent_leaves_the_child_alone(store):
    shop = Shop(store)
    parent = shop.agent(ASK, "end", tools=[shop.agent(A, "ok", name="billing").as_tool("")])
    run = await parent.run("go", run_id="hook")
    assert await parent.using(tools=[]).run("go", run_id="hook") == run
    assert (await approve_all(parent, run)).status == "done"


@pytest.mark.parametrize("approved", [False, True])
async def test_a_call_whose_tool_is_gone_for_good_can_be_rejected(store, approved):
    agent = Shop(store, approver=lambda *_: True).agent(A, "end")
    run = await agent.run("go")
    ids = run.id, run.pending[0].id
    if approved:
        await agent.approve(*ids, by="bob", drive=False)
    run = await agent.using(tools=[]).reject(*ids, by="bob")
    assert (run.status, outcomes(run)) == ("done", ["rejected"])


async def test_a_parent_is_told_what_its_cancelled_child_did(store):
    @tool(effect="write", approval=False)
    def send() -> None:
        raise ConnectionResetError

    shop = Shop(store)
    child = shop.agent(call("send"), name="billing", tools=[send])
    parent = shop.agent(ASK, "end", tools=[child.as_tool("")])
    run = await parent.run("go")
    await child.cancel(run.pending[0].run_id, by="bob")
    assert (await parent.resume(run.id)).reason == "unknown_outcome"
    await parent.settle(run.id, run.pending[0].id, happened=True, by="bob")
    assert told(parent)[0].endswith("These of its calls took effect: send.")


def test_no_thread_local_passes_from_one_run_to_another():
    local = threading.local()

    @tool(effect="read")
    def tenant(ctx: Context) -> str:
        return vars(local).setdefault("tenant", ctx.user)

    agent = Agent("a", tools=[tenant])
    assert [agent.call_sync("tenant", user=user).output for user in "abcd"] == list("abcd")


@pytest.mark.parametrize("kind", ["async", "blocking"])
def test_ctrl_c_under_gather_lets_a_started_write_finish(kind):
    program = f"""
import asyncio, signal, sys, time
from sureloop import Agent, tool
signal.signal(signal.SIGINT, signal.default_int_handler)

async def move_async():
    print("debit", flush=True); await asyncio.sleep(0.5); print("credit")

def move_blocking():
    print("debit", flush=True); time.sleep(0.5); print("credit")

agent = Agent("a", tools=[tool(effect="write", approval=False, name="move")(move_{kind})])

async def main():
    await asyncio.gather(agent.call("move", run_id="r"), asyncio.sleep(60))

try:
    asyncio.run(main())
except KeyboardInterrupt:
    print(agent.get_sync("r").calls[0].outcome)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"debit\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == b"credit\nok\n"


@pytest.mark.parametrize("found", [True, "message-1"])
async def test_a_write_that_returns_nothing_can_be_reconciled(found):
    @tool(effect="write", approval=False, reconcile=lambda ctx, args: found)
    def send() -> None:
        raise ConnectionResetError

    (done,) = (await Agent("a", tools=[send]).call("send")).calls
    assert (done.outcome, done.took_effect, done.via) == ("ok", True, "reconcile")


async def test_a_deleted_runs_id_is_refused(store):
    shop = Shop(store, approval=False)
    agent = shop.agent(A, "end")
    await agent.run("go", run_id="hook")
    await agent.delete("hook")
    for drive in (True, False):
        with pytest.raises(UsageError, match="was deleted"):
            await agent.run("go", run_id="hook", drive=drive)
    assert (len(shop.ledger), await agent.runs()) == (1, [])


@pytest.mark.parametrize("in_child", [False, True])
async def test_closing_a_stream_stops_the_run_until_it_is_resumed(store, in_child):
    thinking = asyncio.Event()

    async def think(request):
        thinking.set()
        await asyncio.Event().wait()

    shop = Shop(store, approval=False)
    agent = shop.agent(think, A, "end", name="billing")
    if in_child:
        agent = shop.agent(ASK, "end", tools=[agent.as_tool("")])
    async with aclosing(agent.stream("go", run_id="r")) as stream:
        await anext(stream)
        await thinking.wait()
    run = await agent.run("go", run_id="r")
    assert (run.status, run.reason) == ("stopped", "interrupted")
    assert (await agent.due(), await agent.recover(), shop.ledger) == ([], [], [])
    assert ((await agent.resume("r")).status, shop.ledger) == ("done", [("A", 500)])


async def test_a_write_that_handed_off_is_reported_as_not_done():
    @tool(effect="write", approval=False)
    def close() -> None:
        raise Handoff("A manager must do this.")

    agent = Agent("a", tools=[close])
    run = await agent.call("close")
    assert "Not done: close(): waiting for an answer" in run.report()
    assert not run.calls[0].in_doubt
    run = await agent.answer(run.id, run.pending[0].id, "No.", by="bob")
    assert "Not done: close(): handed to a person" in run.report()


async def test_a_second_person_is_told_who_decided_first(store):
    agent = Shop(store).agent(A, "end", B, "end")
    run = await agent.run("go")
    await agent.approve(run.id, run.pending[0].id, by="bob")
    with pytest.raises(DecisionError, match="approved, by bob"):
        await agent.approve(run.id, run.pending[0].id, by="eve")
    run = await agent.run("go")
    ids = run.id, run.pending[0].id
    for _ in range(2):
        await agent.reject(*ids, by="bob", reason="Too much.")
    for by, reason in (("eve", "Too much."), ("bob", "Too little.")):
        with pytest.raises(DecisionError, match="rejected, by bob"):
            await agent.reject(*ids, by=by, reason=reason)


async def test_an_approver_may_say_why_not():
    def approver(ctx, args, by):
        raise Denied("Over your limit")

    agent = Shop(approver=approver).agent(A)
    run = await agent.run("go")
    with pytest.raises(DecisionError, match="Over your limit"):
        await agent.approve(run.id, run.pending[0].id, by="bob")


async def test_a_write_that_lands_after_it_was_written_off_comes_before_a_person(store):
    release, heard = threading.Event(), []

    @tool(effect="write", approval=False, timeout=0.05)
    def send() -> str:
        release.wait()
        return "sent"

    agent = Shop(store).agent(call("send"), "Not sent.", tools=[send])
    run = await agent.run("go")
    run = await agent.settle(run.id, run.pending[0].id, happened=False, by="bob")
    release.set()

    async def pending():
        return (await agent.get(run.id)).pending

    (item,) = await eventually(pending)
    await agent.using(on_pending=lambda run, item: heard.append(item.text)).recover()
    assert heard == [item.text] and "then took effect" in item.text
    with pytest.raises(UsageError, match="Settle"):
        await agent.delete(run.id)
    with pytest.raises(DecisionError, match="known to have taken effect"):
        await agent.settle(run.id, item.id, happened=False, by="bob")
    run = await agent.settle(run.id, item.id, happened=True, by="bob")
    assert (run.pending, run.calls[0].result, run.calls[0].took_effect) == ((), "sent", True)


async def test_a_write_that_is_still_finishing_cannot_be_settled(store):
    started, release = asyncio.Event(), asyncio.Event()

    @tool(effect="write", approval=False)
    async def send() -> None:
        started.set()
        await release.wait()

    agent = Agent("a", tools=[send], store=f"{store}?lease=2" if "://" in store else store)
    task = asyncio.create_task(agent.call("send", run_id="r"))
    await started.wait()
    (item,) = (await agent.cancel("r", by="bob")).pending
    assert item.text.startswith("Still finishing")
    with pytest.raises(DecisionError, match="still finishing"):
        await agent.settle("r", item.id, happened=False, by="bob")
    release.set()
    assert (await task).calls[0].took_effect


async def test_a_write_never_runs_with_another_requests_deps(store):
    used = []

    @tool(effect="write")
    def pay(ctx: Context) -> None:
        used.append(ctx.deps)

    async def meanwhile(request):
        await agent.using(deps="the approver's").approve(first.id, first.pending[0].id, by="bob")
        return "It is waiting."

    agent = Shop(store).agent(call("pay"), meanwhile, "Paid.", tools=[pay])
    first = await agent.using(deps="first").run("Pay", conversation="c")
    await agent.using(deps="second").run("Any news?", conversation="c")
    assert (used, (await agent.get(first.id)).output) == (["the approver's"], "Paid.")


async def test_a_key_from_the_future_is_not_trusted(store):
    keys = []

    @tool(effect="idempotent", approval=False)
    def book(ctx: Context) -> None:
        keys.append(ctx.key)
        clock.advance(hours=-5)
        raise ConnectionResetError

    with Clock() as clock:
        run = await Agent("a", tools=[book], store=store).call("book")
    assert (run.reason, len(keys)) == ("unknown_outcome", 1)


async def test_a_restored_backup_doubts_every_open_write_and_starts_nothing(store, tmp_path):
    shop = Shop(store)
    child = shop.agent(B, name="billing")
    agent = shop.agent(A, ASK, tools=[*shop.tools, child.as_tool("")])
    approved, delegated = await agent.run("go"), await agent.run("go")
    queued = await agent.run("go", drive=False)
    await agent.approve(approved.id, approved.pending[0].id, by="bob", drive=False)
    assert await backup(agent.store, tmp_path / "backup.db") == 4
    assert [path.name for path in tmp_path.glob("backup*")] == ["backup.db"]

    unasked = Shop(tmp_path / "backup.db", approval=False)
    restored = unasked.agent(A, tools=[*unasked.tools, child.as_tool("")])
    assert await restored.recover() == []
    for run in (approved, delegated):
        assert [p.kind for p in (await restored.get(run.id)).pending] == ["unknown_outcome"]
    run = await restored.settle(approved.id, approved.pending[0].id, happened=True, by="bob")
    assert run.reason == "interrupted"
    assert ((await restored.resume(queued.id)).reason, unasked.ledger) == ("approval", [])
    assert (await agent.get(delegated.id)).reason == "approval"


async def test_a_store_that_has_handed_runs_over_can_be_backed_up(store, tmp_path):
    agent = Shop(store).agent(A)
    moved = await agent.run("go")
    await copy(agent.store, open_store(tmp_path / "new.db"))
    await agent.run("go", drive=False)
    assert await backup(agent.store, tmp_path / "backup.db") == 1
    restored = Shop(tmp_path / "backup.db")
    with pytest.raises(HandedOver):
        await restored.agent(A).approve(moved.id, moved.pending[0].id, by="bob")
    assert restored.ledger == []


async def test_people_can_decide_while_a_tool_server_is_away():
    shop = Shop()

    class Server:
        away = False

        async def list_tools(self):
            if self.away:
                raise Unavailable("Away.")
            return shop.tools

    agent = shop.agent(A, "end", tools=[server := Server()])
    run = await agent.run("go")
    server.away = True
    assert (await agent.approve(run.id, run.pending[0].id, by="bob")).reason == "model_unavailable"
    server.away = False
    assert ((await agent.resume(run.id)).status, shop.ledger) == ("done", [("A", 500)])
