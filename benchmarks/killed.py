"""What each library does, by default, when its process is killed just after a write.

A first process makes one write and gets SIGKILL before the tool returns. A second picks the run
up in the library's own way. The ledger shows how often the write happened.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import CONTENDERS, ENVIRONMENT, PEERS_PYTHON, serving
from contenders import MODEL, pydantic_ai

TASK = "Look into this. steps=2 delay=0"
LEDGER = Path("ledger")


async def find_order(reference: str, limit: int) -> str:
    """The stand-in calls this name first. Here it is a write."""
    first = not LEDGER.exists()
    with LEDGER.open("a") as ledger:
        ledger.write("written\n")
    if first:
        os.kill(os.getpid(), signal.SIGKILL)
    return "Written."


async def sureloop(url, again):
    from sureloop import Agent, tool
    from sureloop.models import ChatCompletions

    write = tool(effect="write", approval=False)(find_order)
    agent = Agent("support", model=ChatCompletions(MODEL, base_url=url), tools=[write])
    run = await (agent.resume("one") if again else agent.run(TASK, run_id="one"))
    return f"{run.status}: {run.reason}"


async def langgraph_sqlite(url, again):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    model = ChatOpenAI(model=MODEL, base_url=url, api_key="none", use_responses_api=False)
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        graph = create_agent(model, [find_order], checkpointer=saver)
        start = None if again else {"messages": [{"role": "user", "content": TASK}]}
        state = await graph.ainvoke(start, {"configurable": {"thread_id": "one"}})
    return state["messages"][-1].content


async def pydantic_ai_dbos(url, again):
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    plain = await pydantic_ai(url, None, [DBOS.step()(find_order)], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run():
        return await plain(TASK)

    DBOS.launch()  # This recovers the workflows that were left unfinished.
    try:
        if again:
            return await (await DBOS.retrieve_workflow_async("one")).get_result()
        with SetWorkflowID("one"):
            return await run()
    finally:
        DBOS.destroy()


async def openai_agents(url, again):
    """It keeps no state in the middle of a turn, so the request is sent again in its session."""
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="none"))
    agent = agents.Agent(name="support", model=model, tools=[agents.function_tool(find_order)])
    session = agents.SQLiteSession("one", "sessions.db")
    return (await agents.Runner.run(agent, TASK, session=session)).final_output


def main():
    print("| | Writes | The second process returns |\n|---|---:|---|")
    with serving() as url:
        for name in ("sureloop", "langgraph_sqlite", "pydantic_ai_dbos", "openai_agents"):
            command = [sys.executable if name == "sureloop" else PEERS_PYTHON, __file__, name, url]
            with tempfile.TemporaryDirectory() as folder:
                options = {"cwd": folder, "env": ENVIRONMENT, "text": True}
                if subprocess.run(command, **options).returncode != -signal.SIGKILL:
                    raise SystemExit(f"{name} was not killed in its write.")
                said = subprocess.check_output(command, **options).splitlines()[-1]
                writes = len((folder / LEDGER).read_text().splitlines())
            print(f"| {CONTENDERS[name]} | {writes} | {said} |")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(asyncio.run(globals()[sys.argv[1]](sys.argv[2], again=LEDGER.exists())))
