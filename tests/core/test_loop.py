"""The verbs and their interfaces, and guarantees 11 and 12."""

import asyncio
import contextvars
import copy
import dataclasses
import datetime as dt
import gc
import logging
import multiprocessing
import pickle
import stat
import subprocess
import sys
from decimal import Decimal

import pytest
from core.kit import Shop, eventually, told
from pydantic import BaseModel, Field

from sureloop import (
    Agent,
    Context,
    Limits,
    Run,
    UnknownRun,
    UsageError,
    ask_person,
    lowlevel,
    tool,
)
from sureloop.events import Started
from sureloop.models import Planner, Reply, Usage
from sureloop.testing import Scripted, ScriptError, call

LOOK, A = call("look", order="A"), call("refund", order="A")


def test_sync_twins(store):
    agent = Shop(store).agent(A, "end")
    run = agent.run_sync("go", user="ann")
    assert agent.runs_sync(status="waiting", user="ann") == [run] == [agent.get_sync(run.id)]
    assert agent.approve_sync(run.id, run.pending[0].id, by="bob").output == "end"
    assert agent.runs_sync(status="waiting") == agent.runs_sync(user="eve") == []


async def test_sync_works_inside_a_loop_and_context_reaches_tools():
    tenant = contextvars.ContextVar("tenant")

    @tool(effect="read")
    def blocking(ctx: Context) -> str:
        return f"{tenant.get()} {ctx.deps} {ctx.attempt} {len(ctx.calls)}"

    @tool(effect="read")
    async def nested() -> str:
        return tenant.get() + Agent("inner", model=Scripted("!")).run_sync("go").output

    tenant.set("acme")
    agent = Shop().agent(call("nested"), call("blocking"), "end", tools=[blocking, nested])
    run = agent.using(deps="db").run_sync("go")
    assert [c.result for c in run.calls] == ["acme!", "acme db 1 2"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_agent_survives_a_fork(store):
    agent = Shop(store).agent().using(model=Planner(lambda r: "end" if r.calls else LOOK))
    agent.run_sync("before")
    child = multiprocessing.get_context("fork").Process(target=agent.run_sync, args=["child"])
    child.start()
    agent.run_sync("parent")
    child.join()
    assert child.exitcode == 0
    assert sorted(run.text for run in agent.runs_sync(status="done")) == [
        "before",
        "child",
        "parent",
    ]


async def test_each_memory_store_is_its_own_and_copies_share_it():
    agent = Agent("a", model=Scripted("hi"), store=":memory:")
    run = await agent.using(deps=1).run("go")
    assert await agent.get(run.id) == run
    with pytest.raises(UnknownRun):
        await agent.using(store=":memory:").get(run.id)


async def test_the_default_store_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("SURELOOP_STORE")
    monkeypatch.chdir(tmp_path)
    agent = Agent("a", model=Scripted("hi"))
    await agent.run("go")
    paths = [tmp_path / ".sureloop", *(tmp_path / ".sureloop").glob("runs.db*")]
    assert len(paths) > 2
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}


class Verdict(BaseModel):
    day: dt.date


async def test_a_typed_answer_is_corrected_and_typed_again_after_reloading(store):
    def not_sunday(run, output):
        return "Not a Sunday." if output.day.isoweekday() == 7 else None

    replies = '{"day": 3}', '{"day": "2027-01-03"}', '```json\n{"day": "2027-01-04"}\n```'
    agent = Shop(store).agent(*replies, output=Verdict, checks=[not_sunday])
    run = await agent.run("go")
    assert run.output == (await agent.get(run.id)).output == Verdict(day=dt.date(2027, 1, 4))
    _, _, wrong_type, _, sunday = agent.model.requests[-1].messages
    assert "day: Input should be a valid date" in wrong_type.text
    assert sunday.text == "Not a Sunday."
    assert (await agent.using(output=int).get(run.id)).output == {"day": "2027-01-04"}


async def test_a_check_that_raises_accepts_nothing():
    run = await Shop().agent("end", checks=[lambda run, output: 1 / 0]).run("go")
    assert (run.status, run.output) == ("failed", None)


async def test_a_stream_is_the_journal_with_text_and_then_the_run(store):
    def no_drafts(run, output):
        return "Again." if output == "draft" else None

    agent = Shop(store).agent(LOOK, "draft", "final", checks=[no_drafts])
    *items, run = [item async for item in agent.stream("go")]
    assert isinstance(run, Run)
    assert tuple(item for item in items if item.seq) == run.events
    assert [getattr(item, "text", None) for item in items if not item.seq] == [
        "draft",
        None,
        "final",
    ]
    assert tuple(lowlevel.from_dict(event.to_dict()) for event in run.events) == run.events


async def test_watch_follows_a_run_through_its_wait(store):
    agent = Shop(store).agent(A, "end")
    run, seen = await agent.run("go"), []

    async def watch():
        async for event in agent.watch(run.id, since=2):
            seen.append(event)

    async def watching():
        return seen

    watcher = asyncio.create_task(watch())
    await eventually(watching)
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    await watcher
    assert tuple(seen) == run.events[2:]


async def test_watch_hears_of_another_threads_commits_without_polling(store, monkeypatch):
    agent = Shop(store).agent(A, "end")
    run = await agent.run("go")
    monkeypatch.setattr("sureloop.journal.journal.LOOK_SECONDS", (3600, 3600))
    events = agent.watch(run.id, since=len(run.events) - 1)
    first = await anext(events)
    run = await asyncio.to_thread(agent.approve_sync, run.id, run.pending[0].id, by="bob")
    async with asyncio.timeout(60):
        assert (first, *[event async for event in events]) == run.events[first.seq - 1 :]


async def test_a_listener_that_awaits_a_cancelled_task_does_not_cancel_the_run():
    async def listener(event):
        (task := asyncio.create_task(asyncio.sleep(1))).cancel()
        await task

    shop = Shop(approval=False)
    run = await shop.agent(A, "end", on_event=listener).run("go")
    assert (run.status, len(shop.ledger)) == ("done", 1)


async def test_a_faulty_listener_does_not_fail_the_run():
    assert (await Shop().agent("end", on_event=lambda event: 1 / 0).run("go")).status == "done"


async def test_delete_erases_an_ended_run(tmp_path):
    agent = Shop(tmp_path / "runs.db").agent(A)
    run = await agent.run("my private words")
    with pytest.raises(UsageError, match="Cancel it first"):
        await agent.delete(run.id)
    await agent.cancel(run.id, by="bob")
    await agent.delete(run.id)
    assert await agent.runs() == []
    search = ["grep", "-r", "private words", tmp_path]  # Opening the files here would unlock them.
    assert subprocess.run(search).returncode == 1


async def test_an_exceptions_text_leaks_nowhere(caplog):
    @tool(effect="read")
    def leaky(note: str) -> str:
        raise ValueError("password=" + "hunter2")

    agent = Shop().agent([call("leaky", note="private"), call("private")], "end", tools=[leaky])
    with caplog.at_level(logging.DEBUG, "sureloop"):
        run = await agent.run("private")
    assert told(agent)[0] == "error: The tool raised ValueError."
    assert "hunter2" not in repr(run.events) + caplog.text
    assert "test_loop.py" in run.calls[0].detail
    assert "private" not in caplog.text
    assert len(caplog.messages) == 2
    assert caplog.messages[1].startswith(f"run={run.id} tool=leaky outcome=error seconds=")


async def test_the_journal_grows_in_line_with_the_steps():
    async def size(steps):
        looks = [call("look", order=f"{n:04}") for n in range(steps)]
        agent = Shop().agent(*looks, "end", limits=Limits(steps=999))
        return sum(map(len, await agent.store.read((await agent.run("go")).id)))

    assert 1.9 < await size(200) / await size(100) < 2.1


@pytest.mark.parametrize("replies", [(LOOK, "end"), (A,)])
async def test_a_run_that_ended_or_waits_holds_no_memory(replies):
    agent = Shop().agent(*replies)
    run_id = (await agent.run("go")).id
    await asyncio.sleep(0)
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x) is Started and x.run_id == run_id]


async def test_a_script_fails_on_a_surprise():
    with pytest.raises(ScriptError, match="not expected"):
        await Shop().agent(LOOK).run("go")
    with pytest.raises(AssertionError, match="never used"), Scripted("one", "two") as model:
        await Agent("a", model=model).run("go")


def test_importing_loads_no_extra():
    program = "import sys; from sureloop import Agent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = "aiohttp asyncpg braintrust fastapi genai_prices jsonschema mcp rich temporalio typer"
    assert "sureloop.agent" in loaded
    assert not set(loaded) & {*heavy.split(), "opentelemetry"}


def test_an_exit_from_a_listener_reaches_a_sync_caller():
    with pytest.raises(SystemExit):
        Shop().agent("end", on_event=lambda event: sys.exit()).run_sync("go")
    agent = Shop().agent(call("ask_person", question="Who?"), "end", tools=[ask_person])
    run = agent.run_sync("go")
    assert agent.answer_sync(run.id, run.pending[0].id, "Ann", by="bob").output == "end"


async def test_a_runs_values_are_frozen_and_can_be_copied_and_pickled():
    run = await Shop().agent(LOOK, "end").run("go")
    values = {"text": run.events[0], "outcome": run.calls[0], "cost_usd": run.usage}
    for name, value in values.items():
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, "x")
        assert dataclasses.replace(value, **{name: "x"}) != value == dataclasses.replace(value)
        assert f"{name}={getattr(value, name)!r}" in repr(value)
    assert pickle.loads(pickle.dumps(run)) == copy.deepcopy(run) == run


class Block(BaseModel):
    source: str = Field(alias="from")
    signature: str | None = None


@pytest.mark.parametrize(
    ("odd", "status"),
    [
        ({"usage": Usage(1, 1, Decimal("0.1"))}, "done"),
        ({"native": [Block(**{"from": "x"})]}, "done"),
        ({"usage": Usage(1, 1, None, None)}, "failed"),
        ({"usage": Usage(1, 1, float("nan"))}, "failed"),
        ({"model": object()}, "failed"),
        ({"native": 10**5000}, "failed"),
    ],
    ids=lambda value: str(*value) if isinstance(value, dict) else value,
)
async def test_an_odd_reply_is_refused_or_reads_back_as_it_was_used(odd, status):
    agent = Agent("a", model=Scripted(Reply("end", **odd)))
    run = await agent.run("go")
    assert (run.status, await agent.get(run.id)) == (status, run)


def test_a_value_class_is_final():
    with pytest.raises(TypeError, match="final class"):

        class Mine(Usage):
            pass
