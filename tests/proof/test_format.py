"""A store that was written in format 1 keeps opening whole. Never regenerate it to pass these."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from proof.shop import plan

from sureloop import Limits
from sureloop.stores import Query
from sureloop.testing import Clock, call, replay

FORMATS = Path(__file__).parent / "formats"
RENAMED = {"marks": "fingerprints", "landed": "took_effect"}


@pytest.fixture
def store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        db.executescript((FORMATS / "1.sql").read_text(encoding="utf-8"))
        (written,) = db.execute("SELECT max(json_extract(data, '$.at')) FROM events").fetchone()
    with Clock() as clock:  # Or its approvals would have expired since.
        clock.advance(written + 60 - clock.now())
        yield tmp_path / "runs.db"


def holds(new, old):
    """Whether all that was stored is there, beside the fields that have been added since."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


async def test_every_kind_of_event_is_read_with_all_its_fields(agent):
    kinds = set()
    for listed in await agent.store.find(Query()):
        run = await agent.get(listed.id)
        stored = list(map(json.loads, await agent.store.read(run.id)))
        for row, event in zip(stored, run.events, strict=True):
            assert holds(event.to_dict(), {RENAMED.get(k, k): v for k, v in row.items()})
        assert (run.status, run.usage) == (listed.status, listed.usage)
        shown = [[(p.id, p.kind, p.args, p.text) for p in x.pending] for x in (run, listed)]
        assert shown[0] == shown[1]
        kinds |= {type(event) for event in run.events}
    assert len(kinds) == 16  # All the kinds that format 1 has.


async def test_each_run_stands_as_it_did(agent):
    runs = {r.id: (r.reason or r.status, [c.outcome for c in r.calls]) for r in await agent.runs()}
    assert runs == {
        "done": ("done", ["ok"]),
        "duplicate": ("cancelled", ["cancelled"]),
        "parent": ("approval", [None]),
        "queued": ("running", []),
        "stopped": ("steps", ["ok"]),
        "doubt": ("unknown_outcome", ["unknown"]),
        "handoff": ("handoff", [None]),
        "failed": ("refusal", ["ok", "unknown_tool"]),
    }


async def test_old_runs_go_on_and_old_writes_still_count(agent, ledger):
    waiting = {run.id: run.pending[0].id for run in await agent.runs(status="waiting")}
    ended = [
        await agent.approve("parent", waiting["parent"], by="bob"),
        await agent.settle("doubt", waiting["doubt"], happened=True, by="bob"),
        await agent.answer("handoff", waiting["handoff"], "The first.", by="bob"),
        await agent.resume("stopped", limits=Limits(steps=2)),
        *await agent.recover(),
    ]
    assert [run.status for run in ended] == ["done"] * 5
    assert ledger.read() == ["refund 7"]
    again = await agent.run(plan(call("charge", cents=5)), user="ann", conversation="talk")
    assert again.pending[0].duplicate_of == (await agent.get("done")).calls[0].id


async def test_an_old_export_replays(agent):
    result = await replay(agent, FORMATS / "1.jsonl")
    assert (result.differences, result.calls) == ((), 2)
