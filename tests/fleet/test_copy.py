import subprocess
import sys
from pathlib import Path

import pytest
from fleet import shop

from sureloop import Agent, StoreError, tool
from sureloop.errors import HandedOver
from sureloop.models import Planner, call
from sureloop.stores import Query, open_store
from sureloop.stores.copy import copy as copy_all


def copy(*stores):
    command = [Path(sys.executable).with_name("sureloop"), "copy", *stores]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(params=["into", "out of"])
def stores(request, store, tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    pair = str(tmp_path / "other.db"), store
    return pair if request.param == "into" else pair[::-1]


async def test_runs_go_on_in_the_new_store(stores):
    old, new = (shop.agent.using(store=store) for store in stores)
    for name in "zam":
        await old.run(f"greet {name}", run_id=name, conversation="talk")
    waiting = await old.run("delegate A")
    await old.run("greet B", drive=False)
    await old.store.put("evals", "one", "{}")

    done = copy(*stores)
    assert done.returncode == 0 and "3 done, 2 waiting, 1 running" in done.stdout
    assert await new.runs() == await old.runs()
    assert await new.store.records() == [("evals", "one", "{}")]
    assert (await new.approve(waiting.id, waiting.pending[0].id, by="bob")).status == "done"
    assert [run.status for run in await new.recover()] == ["done"]

    again = copy(*stores)
    assert again.returncode == 0 and "none" in again.stdout and "there: 6" in again.stdout
    assert (await new.get(waiting.id)).status == "done"
    assert shop.ledger().read_text() == "refund A\n"


async def test_a_second_copy_adds_what_is_new_and_overwrites_nothing(stores):
    old, new = (shop.agent.using(store=store) for store in stores)
    await old.run("refund A", run_id="taken")
    kept = await new.run("greet B", run_id="taken")
    copy(*stores)
    added = await old.run("refund C")
    done = copy(*stores)
    assert done.returncode == 1 and "Run taken was left out" in done.stderr
    assert await new.get("taken") == kept
    assert [run.id for run in await new.runs(status="waiting")] == [added.id]
    assert (await old.cancel("taken", by="ann")).status == "cancelled"


async def test_the_old_store_can_neither_drive_nor_decide_nor_revive_a_run(stores):
    old, new = (shop.agent.using(store=store) for store in stores)
    approved, waiting = await old.run("refund A"), await old.run("delegate B")
    await old.approve(approved.id, approved.pending[0].id, by="bob", drive=False)
    await copy_all(old.store, new.store)
    with pytest.raises(HandedOver):
        await old.resume(approved.id)
    with pytest.raises(HandedOver):
        await old.approve(waiting.id, waiting.pending[0].id, by="bob")
    assert await old.recover() == []
    assert [run.status for run in await new.recover()] == ["done"]
    await new.delete(approved.id)
    await copy_all(old.store, new.store)
    assert await new.recover() == []
    assert shop.ledger().read_text() == "refund A\n"


async def test_nothing_is_copied_while_a_run_is_being_driven(stores):
    old = shop.agent.using(store=stores[0])
    await old.run("greet A")
    await old.run("greet B", run_id="live", drive=False)
    claim = await old.store.claim("run live")
    done = copy(*stores)
    await claim.release()
    assert done.returncode == 2 and "run live is being driven" in done.stderr
    assert await open_store(stores[1]).find(Query()) == []


@pytest.mark.parametrize("fails_at", range(3))
async def test_a_copy_that_stops_half_way_starts_no_child_again(tmp_path, monkeypatch, fails_at):
    paid = []

    @tool(effect="write", approval=False)
    def pay() -> None:
        """Pay."""
        paid.append(1)

    def delegating(name, child):
        model = Planner(lambda _: call(child.name, request="Pay"))
        return Agent(name, model=model, tools=[child.as_tool("Pays.")])

    model = Planner(lambda request: call("refund", order="A") if request.calls else call("pay"))
    top = delegating(
        "top", delegating("middle", Agent("low", model=model, tools=[pay, shop.refund]))
    )
    old, new = (top.using(store=tmp_path / name) for name in ("old.db", "new.db"))
    waiting = await old.run("Pay")
    commit = new.store.commit

    async def fills_up(*args, **options):
        if len(await new.store.find(Query())) == fails_at:
            raise StoreError("The disk is full.")
        return await commit(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(new.store, "commit", fills_up)
        await copy_all(old.store, new.store)
    for run in await new.runs():
        await new.resume(run.id)
    assert paid == [1]
    assert not (await copy_all(old.store, new.store)).clashes
    assert await new.runs() == [waiting] and waiting.reason == "approval"


def test_a_mistyped_source_creates_nothing(tmp_path):
    done = copy(tmp_path / "typo.db", tmp_path / "new.db")
    assert done.returncode == 2 and "There is no store" in done.stderr
    assert list(tmp_path.iterdir()) == []
