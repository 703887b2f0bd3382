import subprocess
import sys
from pathlib import Path

import pytest
from fleet import shop

from sureloop.stores import Query, open_store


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
    assert "Stop using" in done.stderr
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
    grown, forked = await old.run("refund A"), await old.run("refund B")
    copy(*stores)
    for run in (grown, forked):
        await old.cancel(run.id, by="ann")
    kept = await new.reject(forked.id, forked.pending[0].id, by="bob")
    done = copy(*stores)
    assert done.returncode == 1 and f"Run {forked.id} was left out" in done.stderr
    assert await new.get(forked.id) == kept
    assert [run.id for run in await new.runs(status="cancelled")] == [grown.id]


async def test_nothing_is_copied_while_a_run_is_being_driven(stores):
    old = shop.agent.using(store=stores[0])
    await old.run("greet A")
    await old.run("greet B", run_id="live", drive=False)
    claim = await old.store.claim("run live")
    done = copy(*stores)
    await claim.release()
    assert done.returncode == 2 and "run live is being driven" in done.stderr
    assert await open_store(stores[1]).find(Query()) == []


def test_a_mistyped_source_creates_nothing(tmp_path):
    done = copy(tmp_path / "typo.db", tmp_path / "new.db")
    assert done.returncode == 2 and "There is no store" in done.stderr
    assert list(tmp_path.iterdir()) == []
