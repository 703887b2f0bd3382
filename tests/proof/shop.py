"""An agent whose effects land in a file of their own, which any process can count.

Its request is its plan, as JSON, so every process makes the same proposals. Run as a module, it
is one such process: see `Process`.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from sureloop import Agent, Context, RunBusy, SureloopError, tool
from sureloop.models import Planner
from sureloop.testing import call

PATIENCE = 60


class Ledger:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._hold = self.folder / "hold"

    def add(self, book, entry):
        with (self.folder / book).open("a") as file:
            file.write(f"{entry}\n")

    def read(self, book="effects"):
        path = self.folder / book
        return path.read_text().splitlines() if path.exists() else []

    def effect(self, entry):
        self.add("effects", entry)
        while self._hold.exists():
            time.sleep(0.01)

    def hold(self):
        """Keep each write from returning once it has taken effect."""
        self._hold.touch()

    def release(self):
        self._hold.unlink()


@tool(effect="write", timeout=PATIENCE)
def charge(cents: int, ctx: Context) -> str:
    """Charge the card."""
    ctx.deps.effect(f"charge {cents}")
    return "charged"


@tool(effect="idempotent", timeout=PATIENCE)
def refund(cents: int, ctx: Context) -> str:
    """Refund, once for each key."""
    known = ctx.key in ctx.deps.read("keys")
    ctx.deps.add("keys", ctx.key)
    if not known:
        ctx.deps.effect(f"refund {cents}")
    return "refunded"


@tool(effect="read")
async def balance() -> int:
    """Look the balance up."""
    return 100


def plan(*steps):
    """A step is a `call`, or a list of those."""
    replies = [step if isinstance(step, list) else [step] for step in steps]
    return json.dumps([[[c.tool, json.loads(c.arguments)] for c in reply] for reply in replies])


def follow(request):
    steps = json.loads(request.text)[request.calls[-1].step if request.calls else 0 :]
    return [call(name, **args) for name, args in steps[0]] if steps else "Done."


def shop(store, ledger, **changes):
    clerk = Agent("clerk", model=Planner(follow), tools=[charge, refund, balance])
    tools = [*clerk.tools, clerk.as_tool("Ask the clerk.")]
    return clerk.using(name="shop", tools=tools, store=store, deps=ledger).using(**changes)


async def approved(agent, text, **options):
    """A run whose waiting calls are all approved, and which nobody is driving."""
    run = await agent.run(text, **options)
    for item in run.pending:
        run = await agent.approve(run.id, item.id, by="ann", drive=False)
    return run


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


async def take_over(agent, run_id):
    """Resume a killed driver's run: at once on SQLite, and after its lease on PostgreSQL."""
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                return await agent.resume(run_id)
            except RunBusy:
                if "://" not in agent.store.place:
                    raise
                await asyncio.sleep(0.1)


class Process:
    """Another process, which loads the shop and then waits to be told one verb."""

    def __init__(self, store, ledger):
        self._popen = subprocess.Popen(
            [sys.executable, __file__, str(ledger.folder)],
            env=os.environ | {"SURELOOP_STORE": store},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._popen.pid

    def wait_until_ready(self):
        assert self._popen.stdout.readline() == "ready\n"

    def tell(self, verb, *args, **options):
        print(json.dumps([verb, args, options]), file=self._popen.stdin, flush=True)
        return self

    @property
    def ended(self):
        return self._popen.poll() is not None

    async def outcome(self):
        """The run's status, or the name of the error."""
        await until(lambda: self.ended)
        assert self._popen.returncode == 0
        return self._popen.stdout.read().strip()

    def kill(self):
        with self._popen:
            self._popen.kill()


async def main():
    agent = shop(None, Ledger(sys.argv[1]))
    print("ready", flush=True)
    verb, args, options = json.loads(input())
    try:
        print((await getattr(agent, verb)(*args, **options)).status)
    except SureloopError as error:
        print(type(error).__name__)


if __name__ == "__main__":
    asyncio.run(main())
