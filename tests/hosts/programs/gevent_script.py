"""Ways to use an agent in a gevent program. Usage: gevent_script.py SCENARIO"""

import asyncio
import json
import sys

import gevent
from gevent import monkey

if sys.argv[1] != "late_patch":
    monkey.patch_all(select=sys.argv[1] != "partial_patch")

from sureloop import Agent, UsageError, tool
from sureloop.models import call
from sureloop.testing import Scripted, StandIn


@tool(effect="read")
def nested() -> str:
    """Ask another agent."""
    return Agent("inner", model=Scripted("inner")).run_sync("Go").result()


@tool(effect="read")
async def hang() -> str:
    """Never return."""
    try:
        return await asyncio.Future()
    finally:
        cancelled.set()


def ask():
    run = Agent("outer", model=Scripted(call("nested"), "Done."), tools=[nested]).run_sync("Go")
    return run.calls[0].result


def other_loops():
    own = [gevent.spawn(asyncio.run, asyncio.sleep(0.05, "own")) for _ in range(2)]
    return [ask(), *(each.get() for each in own)]


def over_http():
    return Agent("outer", model=StandIn("Hello.").model()).run_sync("Go").result()


def timeout():
    agent = Agent("outer", model=Scripted(call("hang")), tools=[hang])
    waiting = gevent.spawn(agent.run_sync, "Go")
    while not any(e.type == "Attempted" for run in agent.runs_sync() for e in run.events):
        gevent.sleep(0.01)
    gevent.sleep(0.05)
    waiting.kill()
    return cancelled.wait(20)


def partial_patch():
    try:
        return ask()
    except UsageError as error:
        return str(error)


def late_patch():
    ask()
    monkey.patch_all(ssl=False)
    return partial_patch()


cancelled = gevent.event.Event()
print(json.dumps(globals()[sys.argv[1]]()))
