"""The same agent in each library, and one measurement of it: `contenders.py NAME URL JOB`.

Each set-up gives `run(text) -> answer`, and keeps whatever it stores in the working folder.
With `approved`, every tool is a write that a plain function must permit and a person must approve.
"""

import asyncio
import contextlib
import itertools
import json
import os
import resource
import sys
import time

INSTRUCTIONS = "You are a support agent. Use the tools, then answer."
MODEL = "stand-in"
MAX_STEPS = 5000
calls = 0
padding = ""
approved = False
approvals = 0


def permit(reference):
    return reference.startswith("A-")


def approve(value=True):
    """Count one approval, so that a set-up which skips them is noticed."""
    global approvals
    approvals += 1
    return value


def result(kind, reference):
    global calls
    calls += 1
    if approved and not permit(reference):
        raise PermissionError(reference)
    return f"{kind} {reference}: in order.{padding}"


async def find_order(reference: str, limit: int) -> str:
    """Find an order by its reference."""
    return result("Order", reference)


async def find_customer(reference: str, limit: int) -> str:
    """Find the customer behind an order."""
    return result("Customer", reference)


async def check_stock(reference: str, limit: int) -> str:
    """Check the stock of an order's items."""
    return result("Stock", reference)


async def track_parcel(reference: str, limit: int) -> str:
    """Track an order's parcel."""
    return result("Parcel", reference)


TOOLS = [find_order, find_customer, check_stock, track_parcel]


async def sureloop(url, stack):
    from sureloop import Agent, Limits, tool
    from sureloop.models import ChatCompletions

    write = tool(effect="write", permit=lambda ctx, args: permit(args.reference))
    declare = write if approved else tool(effect="read")
    users = map(str, itertools.count())
    agent = Agent(
        "support",
        model=ChatCompletions(MODEL, base_url=url, api_key="none"),
        instructions=INSTRUCTIONS,
        tools=[declare(function) for function in TOOLS],
        limits=Limits(steps=MAX_STEPS),
    )

    async def run(text):
        run = await agent.run(text, user=next(users))
        while run.pending:
            run = await agent.approve(run.id, approve(run.pending[0].id), by="bob")
        return run.output

    return run


def tool_specs():
    fields = {"reference": {"type": "string"}, "limit": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    specs = [{"name": f.__name__, "description": f.__doc__, "parameters": schema} for f in TOOLS]
    return [{"type": "function", "function": spec} for spec in specs]


async def execute(function, arguments):
    """Call a tool with no validation and no record. An approval is given on the spot."""
    if approved:
        approve()
    return await function(**json.loads(arguments))


def plain_loop(ask, execute=execute):
    """A loop with no limits, around `ask(messages) -> message`."""
    by_name = {function.__name__: function for function in TOOLS}

    async def run(text):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]
        while (message := await ask(messages)).get("tool_calls"):
            messages.append(message)
            for call in message["tool_calls"]:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                value = await execute(by_name[name], arguments)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": value})
        return message["content"]

    return run


async def raw_aiohttp(url, stack, execute=execute):
    import aiohttp

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    await stack.enter_async_context(session)
    tools = tool_specs()

    async def ask(messages):
        body = {"model": MODEL, "messages": messages, "tools": tools}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            return (await response.json())["choices"][0]["message"]

    return plain_loop(ask, execute)


def recorded(insert):
    """An `execute` with the least I/O that survives a crash, around `insert(text, synced)`.

    A call is stored before it runs, and its result afterwards. A write also stores its request for
    approval, and is permitted before and after that. Nothing is validated, indexed or read back.
    """

    async def execute_recorded(function, arguments):
        if approved:
            reference = json.loads(arguments)["reference"]
            await asyncio.to_thread(permit, reference)
            await insert(arguments, synced=True)
            await asyncio.to_thread(permit, reference)
        await insert(arguments, synced=approved)
        value = await execute(function, arguments)
        await insert(value, synced=approved)
        return value

    return execute_recorded


async def raw_sqlite(url, stack):
    import sqlite3

    db = stack.enter_context(contextlib.closing(sqlite3.connect("runs.db", isolation_level=None)))
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE t (x)")
    log = os.open("runs.db-wal", os.O_RDONLY)
    stack.callback(os.close, log)

    async def insert(text, synced):
        db.execute("INSERT INTO t VALUES (?)", [text])
        if synced:  # On a thread, or a slow disk would hold up every other run.
            await asyncio.to_thread(os.fdatasync, log)

    return await raw_aiohttp(url, stack, recorded(insert))


async def bare_loop(url, stack):
    from openai import AsyncOpenAI

    client, tools = AsyncOpenAI(base_url=url, api_key="none"), tool_specs()

    async def ask(messages):
        reply = await client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
        return reply.choices[0].message.model_dump(exclude_none=True)

    return plain_loop(ask)


async def agno(url, stack):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id=MODEL, base_url=url, api_key="none")
    tools = TOOLS
    if approved:
        from agno.tools import tool

        tools = [tool(requires_confirmation=True)(function) for function in TOOLS]
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=tools, telemetry=False)

    async def run(text):
        response = await agent.arun(text)
        while response.is_paused:
            for requirement in response.active_requirements:
                approve(requirement).confirm()
            response = await agent.acontinue_run(response)
        return response.content

    return run


async def openai_agents(url, stack):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="none"))
    tools = [agents.function_tool(function, needs_approval=approved) for function in TOOLS]
    agent = agents.Agent(name="support", model=model, instructions=INSTRUCTIONS, tools=tools)

    async def run(text):
        result = await agents.Runner.run(agent, text, max_turns=MAX_STEPS)
        while result.interruptions:
            state = result.to_state()
            state.approve(approve(result.interruptions[0]))
            result = await agents.Runner.run(agent, state, max_turns=MAX_STEPS)
        return result.final_output

    return run


async def pydantic_ai(url, stack, tools=TOOLS, **options):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none"))
    if approved:
        tools = [Tool(function, requires_approval=True) for function in tools]
        options["output_type"] = [str, DeferredToolRequests]
    agent = Agent(model, name="support", instructions=INSTRUCTIONS, tools=tools, **options)
    limits = UsageLimits(request_limit=MAX_STEPS)

    async def run(text):
        result = await agent.run(text, usage_limits=limits)
        while isinstance(result.output, DeferredToolRequests):
            decided = {call.tool_call_id: approve() for call in result.output.approvals}
            result = await agent.run(
                message_history=result.all_messages(),
                deferred_tool_results=DeferredToolResults(approvals=decided),
                usage_limits=limits,
            )
        return result.output

    return run


async def pydantic_ai_dbos(url, stack):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    steps = [DBOS.step()(function) for function in TOOLS]
    plain = await pydantic_ai(url, stack, steps, capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(text):
        return await plain(text)

    DBOS.launch()
    stack.callback(DBOS.destroy)
    return run


async def langgraph(url, stack, checkpointer=None, durability=None):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key="none", use_responses_api=False)
    middleware = []
    if approved:
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.types import Command

        middleware = [HumanInTheLoopMiddleware({function.__name__: True for function in TOOLS})]
        checkpointer, durability = checkpointer or InMemorySaver(), "sync"
    graph = create_agent(
        model, TOOLS, system_prompt=INSTRUCTIONS, checkpointer=checkpointer, middleware=middleware
    )
    threads = map(str, itertools.count())

    async def run(text):
        config = {"recursion_limit": 2 * MAX_STEPS, "configurable": {"thread_id": next(threads)}}
        request = {"messages": [{"role": "user", "content": text}]}
        state = await graph.ainvoke(request, config, durability=durability)
        while "__interrupt__" in state:
            resume = Command(resume={"decisions": [approve({"type": "approve"})]})
            state = await graph.ainvoke(resume, config, durability=durability)
        return state["messages"][-1].content

    return run


async def langgraph_sqlite(url, stack):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string("checkpoints.db"))
    return await langgraph(url, stack, saver)


async def measure(
    set_up, url, *, steps, runs=1, at_once=1, delay=0, result_bytes=0, warm=True, writes=False
):
    """Make `runs` rounds of `at_once` runs, check each, and give the figures."""
    global padding, approved
    approved = writes

    async def checked(steps, delay):
        answer = await run(f"Look into this. steps={steps} delay={delay}")
        if answer != f"Finished after {steps - 1} calls.":
            raise SystemExit(f"Wrong answer: {answer!r}")

    async with contextlib.AsyncExitStack() as stack:
        run = await set_up(url, stack)
        if warm:
            await checked(5, 0)
        padding = " lorem" * (result_bytes // 6)
        calls_before, cpu, wall = calls, time.process_time(), time.perf_counter()
        for _ in range(runs):
            await asyncio.gather(*(checked(steps, delay) for _ in range(at_once)))
        cpu, wall, answered = time.process_time() - cpu, time.perf_counter() - wall, time.time()
    if calls - calls_before != runs * at_once * (steps - 1):
        raise SystemExit(f"Wrong number of calls: {calls - calls_before}")
    if approvals != (calls if writes else 0):
        raise SystemExit(f"Wrong number of approvals: {approvals}")
    return {
        "cpu_ms": 1000 * cpu / (runs * at_once * steps),
        "wall_s": wall,
        "answered": answered,
        "memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    name, url, job = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(globals()[name], url, **json.loads(job)))))
