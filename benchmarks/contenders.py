"""The same agent in each library, and one measurement of it: `contenders.py NAME URL JOB`.

Each set-up gives `run(text) -> answer`, and keeps whatever it stores in the working folder.
"""

import asyncio
import contextlib
import itertools
import json
import resource
import sys
import time

INSTRUCTIONS = "You are a support agent. Use the tools, then answer."
MODEL = "stand-in"
MAX_STEPS = 5000
calls = 0
padding = ""


def result(kind, reference):
    global calls
    calls += 1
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

    agent = Agent(
        "support",
        model=ChatCompletions(MODEL, base_url=url, api_key="none"),
        instructions=INSTRUCTIONS,
        tools=[tool(effect="read")(function) for function in TOOLS],
        limits=Limits(steps=MAX_STEPS),
    )

    async def run(text):
        return (await agent.run(text)).output

    return run


async def bare_loop(url, stack):
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=url, api_key="none")
    fields = {"reference": {"type": "string"}, "limit": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    by_name = {function.__name__: function for function in TOOLS}
    specs = [
        {"name": n, "description": f.__doc__, "parameters": schema} for n, f in by_name.items()
    ]
    tools = [{"type": "function", "function": spec} for spec in specs]

    async def run(text):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]
        while True:
            reply = await client.chat.completions.create(
                model=MODEL, messages=messages, tools=tools
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                value = await by_name[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": value})

    return run


async def agno(url, stack):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id=MODEL, base_url=url, api_key="none")
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=TOOLS, telemetry=False)

    async def run(text):
        return (await agent.arun(text)).content

    return run


async def openai_agents(url, stack):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="none"))
    tools = [agents.function_tool(function) for function in TOOLS]
    agent = agents.Agent(name="support", model=model, instructions=INSTRUCTIONS, tools=tools)

    async def run(text):
        return (await agents.Runner.run(agent, text, max_turns=MAX_STEPS)).final_output

    return run


async def pydantic_ai(url, stack, tools=TOOLS, **options):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = Agent(model, name="support", instructions=INSTRUCTIONS, tools=tools, **options)

    async def run(text):
        return (await agent.run(text, usage_limits=UsageLimits(request_limit=MAX_STEPS))).output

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


async def langgraph(url, stack, checkpointer=None):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=url, api_key="none", use_responses_api=False)
    graph = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS, checkpointer=checkpointer)
    threads = map(str, itertools.count())

    async def run(text):
        config = {"recursion_limit": 2 * MAX_STEPS, "configurable": {"thread_id": next(threads)}}
        state = await graph.ainvoke({"messages": [{"role": "user", "content": text}]}, config)
        return state["messages"][-1].content

    return run


async def langgraph_sqlite(url, stack):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string("checkpoints.db"))
    return await langgraph(url, stack, saver)


async def measure(set_up, url, *, steps, runs=1, at_once=1, delay=0, result_bytes=0, warm=True):
    """Make `runs` rounds of `at_once` runs, check each, and give the figures."""
    global padding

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
    return {
        "cpu_ms": 1000 * cpu / (runs * at_once * steps),
        "wall_s": wall,
        "answered": answered,
        "memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    name, url, job = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(globals()[name], url, **json.loads(job)))))
