"""Write the fixtures of the current format. Run it once, when a format is new.

PYTHONPATH=tests python -m proof.formats.make
"""

import asyncio
import sqlite3
import tempfile
from dataclasses import replace
from pathlib import Path

from proof.shop import Ledger, balance, charge, plan, refund, shop

from sureloop import Limits, ask_person
from sureloop.errors import ModelError
from sureloop.events import FORMAT
from sureloop.models import Reply, ToolCall, Usage
from sureloop.testing import Scripted, call, export, faulty

HERE = Path(__file__).parent
CHARGE = call("charge", cents=5)


async def record(agent):
    run = await agent.run(plan(CHARGE), run_id="done", user="ann", conversation="talk")
    await agent.approve(run.id, run.pending[0].id, by="bob")
    await agent.run(plan(CHARGE), run_id="duplicate", user="ann", conversation="talk")
    await agent.cancel("duplicate", by="bob")
    await agent.run(plan(call("clerk", request=plan(call("refund", cents=7)))), run_id="parent")
    await agent.run(plan(), run_id="queued", metadata={"ticket": 7}, tools=["balance"], drive=False)
    await agent.run(plan(call("balance")), run_id="stopped", limits=Limits(steps=1))
    lossy = faulty(replace(charge, approval=False), "lost_reply")
    await agent.using(tools=[lossy]).run(plan(CHARGE), run_id="doubt")
    question = plan(call("ask_person", question="Which card?"))
    await agent.using(tools=[ask_person]).run(question, run_id="handoff")
    signed = Reply(
        "Looking.",
        (ToolCall("balance", "{}", "call_1"),),
        Usage(10, 5, 0.25, 2, 1),
        "provider:name",
        native=[{"signature": "é\0"}],
    )
    overflow = ModelError("Too long.", "context_overflow")
    model = Scripted(signed, "", call("nothing"), overflow, Reply("No.", refusal=True))
    tools = [faulty(balance, "unavailable"), refund]
    await agent.using(model=model, tools=tools, instructions="Be brief.").run("Hi", run_id="failed")


async def main():
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/runs.db"
        agent = shop(store, Ledger(folder), limits=Limits(approval_seconds=1e10))
        await record(agent)
        db = sqlite3.connect(store)
        names = ("application_id", "user_version")
        pragmas = [f"PRAGMA {n} = {db.execute(f'PRAGMA {n}').fetchone()[0]};" for n in names]
        with (HERE / f"{FORMAT}.sql").open("x") as file:
            print(*pragmas, *db.iterdump(), sep="\n", file=file)
        with (HERE / f"{FORMAT}.jsonl").open("x") as file:
            file.write(await export(agent, "parent"))


if __name__ == "__main__":
    asyncio.run(main())
