"""CPU time in this process for a run with ten MCP calls, over stdio. Run it with Python."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from sureloop import Agent
from sureloop.mcp import Server
from sureloop.models import call
from sureloop.testing import Scripted

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "text": {"type": "string"}}}


async def milliseconds(agent, *calls):
    began = time.process_time()
    run = await agent.using(model=Scripted(*calls, "Done")).run("Go")
    assert run.result() and all(made.outcome == "ok" for made in run.calls)
    return (time.process_time() - began) * 1e3


async def measure(count, folder):
    tools = [
        {"name": f"t{n}", "description": "x" * 200, "inputSchema": SCHEMA} for n in range(count)
    ]
    Path(folder, "tools.json").write_text(json.dumps(tools))
    command = [sys.executable, Path(__file__).with_name("awkward.py"), "--one-page"]
    with Server("s", command, cwd=folder, reads=["t0"], options={"t1": {"approval": False}}) as s:
        agent = Agent("a", model=Scripted(), tools=[s], store=f"{folder}/db")
        first = await milliseconds(agent)
        scripts = [[], *([call(name, n=n) for n in range(10)] for name in ("s__t0", "s__t1"))]
        empty, reads, writes = [
            statistics.median([await milliseconds(agent, *calls) for _ in range(15)])
            for calls in scripts
        ]
    print(
        f"{count:4} tools: first run {first:.0f} ms, later runs {empty:.1f} ms, "
        f"a read step {(reads - empty) / 10:.1f} ms, a write step {(writes - empty) / 10:.1f} ms"
    )


if __name__ == "__main__":
    for count in (10, 100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(count, folder))
