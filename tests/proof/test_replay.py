import json
from dataclasses import replace
from typing import Annotated
from uuid import uuid4

import pytest
from proof.shop import balance, charge, plan, refund
from pydantic import BaseModel, Field

from sureloop import Context, UnknownRun, UsageError, tool
from sureloop.testing import Scripted, call, export, export_sync, replay, replay_sync

CHARGE, REFUND = call("charge", cents=5), call("refund", cents=7)


async def finished(agent, *steps, **options):
    run = await agent.run(plan(*steps), user="ann", **options)
    while run.pending:
        run = await agent.approve(run.id, run.pending[0].id, by="bob")
    return run


@pytest.fixture
async def run(agent):
    return await finished(agent, call("balance"), CHARGE, call("clerk", request=plan(REFUND)))


@pytest.fixture
async def exported(agent, run, tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_text(await export(agent, run.id))
    return path


def swapping(agent, new):
    return agent.using(tools=[new if old.name == new.name else old for old in agent.tools])


async def test_unchanged_code_replays_with_no_model_no_tool_and_no_append(agent, run, ledger):
    model, heard = Scripted(), []
    result = await replay(agent.using(model=model, on_event=heard.append), run.id)
    assert result
    assert (result.difference, result.steps, result.calls) == (None, 6, 4)
    assert (model.requests, heard, await agent.get(run.id)) == ([], [], run)
    assert ledger.read() == ["charge 5", "refund 7"]


async def test_an_export_replays_without_its_store(agent, store, run, exported, tmp_path):
    assert export_sync(store, run.id) == exported.read_text()
    elsewhere = agent.using(store=tmp_path / "none.db")
    assert replay_sync(elsewhere, exported)
    assert replay_sync(elsewhere, str(exported))
    assert not replay_sync(elsewhere.using(instructions="Be brief."), exported)
    assert not (tmp_path / "none.db").exists()


@pytest.mark.parametrize(
    ("change", "kind", "step", "words"),
    [
        ({"description": "Take money."}, "tools", 1, '"Charge the card." is now "Take money."'),
        ({"permit": lambda ctx, args: ctx.user != "ann"}, "call", 2, "is now denied"),
        ({"permit": lambda ctx, args: 1 / 0}, "call", 2, "ZeroDivisionError"),
        ({"approval": lambda ctx, args: args.cents > 5}, "call", 2, "without approval"),
        ({"effect": "idempotent"}, "call", 2, 'is now allowed as "idempotent"'),
        ({"approver": lambda ctx, args, by: by == "eve"}, "approver", 2, "bob may not decide"),
    ],
)
async def test_a_changed_tool_is_named(agent, run, change, kind, step, words):
    result = await replay(swapping(agent, replace(charge, **change)), run.id)
    [found] = result.differences
    assert (found.run_id, found.kind, found.step) == (run.id, kind, step)
    assert words in str(result)


async def test_a_changed_schema_comes_first_and_then_the_call_that_it_refuses(agent, run):
    @tool(effect="write", name="charge")
    def stricter(cents: Annotated[int, Field(ge=10)], ctx: Context) -> str:
        """Charge the card."""

    schema, refused = (await replay(swapping(agent, stricter), run.id)).differences
    assert "parameters of charge" in schema.detail
    assert "is now invalid: cents:" in refused.detail


async def test_a_changed_prompt_is_told_once_at_the_place_where_it_parts(agent):
    rules = "Be kind. " * 50
    run = await finished(agent.using(instructions=rules + "Never refund."), CHARGE)
    [found] = (await replay(agent.using(instructions=rules + "Always refund."), run.id)).differences
    assert found.kind == "instructions"
    assert "Never refund" in found.detail and "Always refund" in found.detail


async def test_a_result_that_no_longer_fits_and_an_answer_that_is_now_refused(agent, run):
    @tool(effect="read", name="balance")
    def as_text() -> str:
        """Look the balance up."""

    changed = swapping(agent, as_text).using(checks=[lambda run, answer: "Say more."])
    assert [d.kind for d in (await replay(changed, run.id)).differences] == ["result", "answer"]


async def test_a_removed_tool_is_named(agent, run):
    result = await replay(agent.using(tools=[balance, charge, refund]), run.id)
    assert result.difference.detail == "The tool clerk is gone."


async def test_a_difference_in_a_child_is_found_from_either_run(agent, run, exported):
    clerk = agent.tools[-1].child
    clerk = swapping(clerk, replace(refund, permit=lambda ctx, args: False))
    changed = swapping(agent, clerk.as_tool("Ask the clerk."))
    child = run.children[0].id
    alone = clerk.using(store=agent.store)
    for owner, source in [(changed, exported), (changed, child), (alone, child)]:
        found = (await replay(owner, source)).difference
        assert (found.run_id, found.kind) == (child, "call")


async def test_duplicates_across_a_conversation_and_a_tree_replay_the_same(agent, tmp_path):
    await agent.run(plan(REFUND), user="ann", conversation="talk")
    await finished(agent, CHARGE, conversation="talk")
    below = call("clerk", request=plan(CHARGE, REFUND))
    run = await finished(agent, REFUND, below, call("nothing"), conversation="talk")
    assert [c.outcome for c in (*run.calls, *run.children[0].calls)].count("repeated") == 2
    (tmp_path / "run.jsonl").write_text(await export(agent, run.id))
    assert await replay(agent, tmp_path / "run.jsonl")
    unguarded = swapping(agent, replace(refund, repeatable=True))
    assert "was repeated, and is now allowed" in str(await replay(unguarded, run.id))


async def test_checks_see_the_earlier_runs_of_a_conversation(agent, tmp_path):
    await finished(agent, CHARGE, conversation="talk")
    agent = agent.using(checks=[lambda run, answer: None if "charged" in run.earlier else "No."])
    run = await finished(agent, conversation="talk")
    (tmp_path / "run.jsonl").write_text(await export(agent, run.id))
    assert run.status == "done"
    assert await replay(agent, tmp_path / "run.jsonl")


class Receipt(BaseModel):
    number: int = Field(serialization_alias="no")
    secret: str = Field(exclude=True)
    rate: float


async def test_fresh_defaults_and_one_way_results_are_no_difference(agent):
    @tool(effect="write")
    def book(nonce: str = Field(default_factory=lambda: uuid4().hex)) -> list[Receipt]:
        """Book."""
        return [Receipt(number=1, secret="s", rate=float("nan"))]

    @tool(effect="read")
    def dump() -> list[str]:
        """Dump."""
        return ["x" * 1000] * 1001

    agent = agent.using(tools=[book, dump])
    assert await replay(agent, (await finished(agent, call("book"), call("dump"))).id)


async def test_an_unknown_run_and_another_agents_are_refused(agent, run):
    with pytest.raises(UnknownRun):
        await replay(agent, "nothing")
    with pytest.raises(UsageError, match="belongs to shop"):
        await replay(agent.using(name="other"), run.id)


async def test_an_export_as_an_editor_saves_it_reads_the_same(agent, tmp_path):
    run = await agent.using(model=Scripted("a\u2028b\x85c\r")).run("Héllo")
    text = "\ufeff" + (await export(agent, run.id)).replace("\n", "  \r\n\r\n")
    (tmp_path / "run.jsonl").write_bytes(text.encode())
    assert await replay(agent, tmp_path / "run.jsonl")


def edited(line, **changes):
    return json.dumps(json.loads(line) | changes)


DAMAGE = {
    "not an exported run": lambda lines: lines[1:],
    "is not an exported": lambda lines: [],
    "Upgrade Sureloop": lambda lines: [edited(lines[0], format=3), *lines[1:]],
    "incomplete": lambda lines: lines[:-1],
    "line 2": lambda lines: [lines[0], edited(lines[1], text=5), *lines[2:]],
    "line 3": lambda lines: lines[:2] + lines[3:],
    "line 4": lambda lines: [*lines[:3], lines[3][:40]],
    "line 5": lambda lines: [*lines[:4], "[" * 100_000],
}


async def test_a_damaged_export_gets_one_clear_message(agent, exported):
    lines = exported.read_text().splitlines()
    for words, damage in DAMAGE.items():
        exported.write_text("\n".join(damage(lines)))
        with pytest.raises(UsageError, match=words):
            await replay(agent, exported)
    exported.write_text("\n".join(lines), encoding="utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        await replay(agent, exported)
    with pytest.raises(UsageError, match="Cannot read"):
        await replay(agent, exported.parent)
