"""An agent for workers. A request is "WHAT ORDER", and each effect is a line in the file LEDGER."""

import asyncio
import os
from pathlib import Path

from sureloop import Agent, Context, Deferred, tool, wait
from sureloop.errors import ModelError
from sureloop.models import Planner, call


def ledger():
    return Path(os.environ["LEDGER"])


def write(line):
    with ledger().open("a") as file:
        print(line, file=file)


async def gate():
    while not ledger().with_name("open").exists():
        await asyncio.sleep(0.05)


@tool(effect="write")
def refund(order: str) -> str:
    """Refund an order."""
    write(f"refund {order}")
    return "refunded"


@tool(effect="write", approval=False, timeout=200)
async def ship(order: str) -> str:
    """Ship an order, and answer once the gate is open."""
    write(f"ship {order}")
    await gate()
    return "shipped"


@tool(effect="read", timeout=200)
async def look(order: str, ctx: Context) -> int:
    """Look at an order. The first attempt hangs."""
    write(f"look {os.getpid()}")
    if ctx.attempt == 1:
        await gate()
    return os.getpid()


@tool(effect="write", approval=False)
async def transfer(order: str) -> str:
    """Start a transfer, whose result comes later. For the order "late" it is due in a second."""
    write(f"transfer {order}")
    raise Deferred(order, seconds=1 if order == "late" else 600)


async def notify(run, item):
    if not ledger().with_name("open").exists():
        write("the channel is down")
        raise ConnectionError
    write(f"notice {item.tool}")


def decide(request):
    what, order = request.messages[0].text.split()
    if what == "sleep" and not request.calls:
        return call("wait", seconds=float(order))
    if what == "away" and not ledger().with_name("open").exists():
        write("away")
        raise ModelError(f"No answer about {order}.", "model_unavailable")
    if what == "broken":
        write("broken")
        raise ModelError("A bad key.")
    if len(request.messages) > 1 or what in ("greet", "away"):
        return f"Done with {order}."
    if what == "delegate":
        return call("clerk", request=f"refund {order}")
    return call(what, order=order)


clerk = Agent("clerk", model=Planner(decide), tools=[refund])
tools = [refund, ship, look, transfer, wait, clerk.as_tool("Ask.")]
agent = Agent("shop", model=Planner(decide), tools=tools)
notifying = agent.using(on_pending=notify)
older = agent.using(tools=[clerk.using(tools=[]).as_tool("Ask.")])
