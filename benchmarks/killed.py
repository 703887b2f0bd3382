"""How often one write happens in each library, with its own tool and with a guarded one.

"killed": a process makes the write and gets SIGKILL before the tool returns. A second picks the run
up in the library's own way. "approved": a process pauses the run for an approval. Two more then
approve it and resume it at the same moment, as after a double click behind a load balancer.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from compare import ENVIRONMENT, HERE, PEERS_PYTHON, serving
from contenders import MODEL

TASK = "Look into this. steps=2 delay=0"
LEDGER, STATE = Path("ledger"), Path("state.json")
WRITE_SECONDS = 2  # Long enough for two processes that start together to overlap.
PEERS = {
    "langgraph": "LangGraph",
    "pydantic_ai": "Pydantic AI",
    "openai_agents": "OpenAI Agents SDK",
}


@dataclass
class Trial:
    url: str
    approval: bool
    guarded: bool
    again: bool  # This is not the first process.

    def __post_init__(self):
        async def find_order(reference: str, limit: int) -> str:
            """The stand-in calls this name first. Here it is a write."""
            with LEDGER.open("a") as ledger:
                ledger.write("written\n")
            if not (self.approval or self.again):
                os.kill(os.getpid(), signal.SIGKILL)
            await asyncio.sleep(WRITE_SECONDS if self.approval else 0)
            return "Written."

        self.write = find_order
        if self.guarded:
            from sureloop import Agent, tool

            write = tool(effect="write", approval=self.approval)(find_order)
            self.agent = Agent("support", tools=[write])

    async def approve(self):
        """Wait until the other process is as far, and then approve in Sureloop if it is in use."""
        waiting = await self.agent.runs(status="waiting") if self.guarded else []
        Path(f"ready-{os.getpid()}").touch()
        while len(list(Path().glob("ready-*"))) < 2:
            time.sleep(0.001)
        for run in waiting:
            await self.agent.approve(run.id, run.pending[0].id, by="bob", drive=False)


async def sureloop(trial):
    from sureloop.models import ChatCompletions

    agent = trial.agent.using(model=ChatCompletions(MODEL, base_url=trial.url))
    if trial.again and trial.approval:
        await trial.approve()
        await agent.recover()
        return None
    run = await (agent.resume("one") if trial.again else agent.run(TASK, run_id="one"))
    return run.status == "waiting"


async def langgraph(trial):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.types import Command

    tools, middleware = [trial.write], []
    if trial.guarded:
        from sureloop.adapters.langchain import as_tools

        tools = as_tools(trial.agent)
    elif trial.approval:
        middleware = [HumanInTheLoopMiddleware({"find_order": True})]
    model = ChatOpenAI(model=MODEL, base_url=trial.url, api_key="none", use_responses_api=False)
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        graph = create_agent(model, tools, middleware=middleware, checkpointer=saver)
        given = None if trial.again else {"messages": [{"role": "user", "content": TASK}]}
        if trial.again and trial.approval:
            await trial.approve()
            given = Command(resume={"decisions": [{"type": "approve"}]})
        return "__interrupt__" in await graph.ainvoke(given, {"configurable": {"thread_id": "one"}})


async def pydantic_ai(trial):
    """A crash is recovered by DBOS. An approval is resumed from the saved messages, without it."""
    import pydantic_ai as pai
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    if trial.guarded:
        from sureloop.adapters.pydantic_ai import as_tools

        tools = as_tools(trial.agent)
    elif trial.approval:
        tools = [pai.Tool(trial.write, requires_approval=True)]
    else:
        tools = [DBOS.step()(trial.write)]
    host = pai.Agent(
        OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=trial.url, api_key="none")),
        name="support",
        tools=tools,
        output_type=[str, pai.DeferredToolRequests],
        capabilities=[] if trial.approval else [DBOSDurability()],
    )

    async def start():
        result = await host.run(TASK, conversation_id="one")
        STATE.write_bytes(result.all_messages_json())
        return isinstance(result.output, pai.DeferredToolRequests)

    if trial.approval and trial.again:
        history = pai.ModelMessagesTypeAdapter.validate_json(STATE.read_bytes())
        results = pai.DeferredToolResults(approvals={"call_0": True})
        await trial.approve()
        return await host.run(message_history=history, deferred_tool_results=results)
    if trial.approval:
        return await start()

    DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    workflow = DBOS.workflow()(start)
    DBOS.launch()  # This recovers the workflows that were left unfinished.
    try:
        if trial.again:
            return await (await DBOS.retrieve_workflow_async("one")).get_result()
        with SetWorkflowID("one"):
            return await workflow()
    finally:
        DBOS.destroy()


async def openai_agents(trial):
    """It keeps no state in the middle of a turn, so after a crash the request is sent again."""
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(trial.write, needs_approval=trial.approval)]
    if trial.guarded:
        from sureloop.adapters.openai_agents import as_tools

        tools = as_tools(trial.agent, conversation="one")
    client = AsyncOpenAI(base_url=trial.url, api_key="none")
    model = agents.OpenAIChatCompletionsModel(MODEL, client)
    host, given = agents.Agent(name="support", model=model, tools=tools), TASK
    session = agents.SQLiteSession("one", "sessions.db")
    if trial.again and trial.approval:
        given = await agents.RunState.from_string(host, STATE.read_text())
        given.approve(given.get_interruptions()[0])
        await trial.approve()
    result = await agents.Runner.run(host, given, session=session)
    if not trial.again:
        STATE.write_text(result.to_state().to_string())
    return bool(result.interruptions)


def count_writes(name, url, scenario, tool):
    python = sys.executable if name == "sureloop" else PEERS_PYTHON
    command = [python, __file__, name, url, scenario, tool]
    env = ENVIRONMENT | {"PYTHONPATH": str(HERE.parent / "src")}
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": env, "text": True, "stdout": subprocess.PIPE}
        first = subprocess.run([*command, "first"], **options)
        as_planned = (-signal.SIGKILL, "") if scenario == "killed" else (0, "paused\n")
        if (first.returncode, first.stdout) != as_planned:
            raise SystemExit(f"{name} was not killed in its write, or did not pause before it.")
        processes = 1 if scenario == "killed" else 2
        later = [subprocess.Popen([*command, "again"], **options) for _ in range(processes)]
        said = [process.communicate()[0].strip() for process in later]
        if any(process.returncode for process in later):
            raise SystemExit(f"{name} failed to go on.")
        writes = len((folder / LEDGER).read_text().splitlines())
    return f"{writes}, then {said[0]}" if scenario == "killed" else str(writes)


def main():
    print("| | Killed | Killed, guarded | Approved twice | Approved twice, guarded |")
    print("|---|---|---|---|---|")
    with serving() as url:
        for name, title in (PEERS | {"sureloop": "Sureloop"}).items():
            cells = [
                count_writes(name, url, scenario, tool) if name in PEERS or tool != "own" else ""
                for scenario in ("killed", "approved")
                for tool in ("own", "guarded")
            ]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        name, url, scenario, tool, process = sys.argv[1:]
        trial = Trial(url, scenario == "approved", tool == "guarded", process == "again")
        print("paused" if asyncio.run(globals()[name](trial)) is True else "ended")
