"""Sureloop alone, at a usual size and at ten times that, to show that cost follows the work."""

import argparse
import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from resource import RUSAGE_SELF, getrusage

from compare import serving, stored_mb
from server import TOOLS

from sureloop import Agent, Approval, Budget, Deferred, File, Limits, tool, wait
from sureloop.models import ChatCompletions, Planner, call
from sureloop.testing import StandIn

LIMITS = Limits(steps=100_000, seconds=3600)
JOBS = {}


def job(title, size):
    """Register `work(url, size)`, a generator whose part after `yield` is what is timed."""

    def register(work):
        JOBS[work.__name__] = title, size, work
        return work

    return register


async def look(reference: str, limit: int) -> str:
    """Look a reference up."""
    return f"{reference} is in order."


def look_blocking(reference: str, limit: int) -> str:
    """Look a reference up."""
    return f"{reference} is in order."


def agent_on(url, function=look, effect="read", spare_tools=0):
    names = [*TOOLS, *(f"spare_{n}" for n in range(spare_tools))]
    tools = [tool(effect=effect, name=name)(function) for name in names]
    return Agent("bench", model=ChatCompletions("m", base_url=url), tools=tools, limits=LIMITS)


def task(steps, delay=0):
    return f"steps={steps} delay={delay}"


def done(run):
    if run.status != "done":
        raise SystemExit(repr(run))


def repeat(times, once):
    async def all_of_them():
        for _ in range(times):
            done(await once())

    asyncio.run(all_of_them())


def timed_runs(agent, times, once=None):
    once = once or (lambda: agent.run(task(8)))
    repeat(1, once)
    yield
    repeat(times, once)


@job("8-step runs, async", 50)
def plain(url, size):
    return timed_runs(agent_on(url), size)


@job("8-step runs, `run_sync` with blocking tools", 50)
def blocking(url, size):
    agent = agent_on(url, look_blocking)
    agent.run_sync(task(8))
    yield
    for _ in range(size):
        done(agent.run_sync(task(8)))


@job("8-step runs, `stream`", 50)
def streamed(url, size):
    agent = agent_on(url)

    async def once():
        return [item async for item in agent.stream(task(8))][-1]

    return timed_runs(agent, size, once)


def approve_each(agent, run, **options):
    async def all_of_them(run):
        while run.pending:
            run = await agent.approve(run.id, run.pending[0].id, by="bench", **options)
        done(run)

    asyncio.run(all_of_them(run))


@job("Approvals in one run, one for each step", 50)
def approvals(url, size):
    agent = agent_on(url, effect="write")
    run = agent.run_sync(task(size + 1))
    yield
    approve_each(agent, run)


@job("The same through `approve_sync`, with blocking tools", 50)
def approvals_blocking(url, size):
    agent = agent_on(url, look_blocking, effect="write")
    run = agent.run_sync(task(size + 1))
    yield
    while run.pending:
        run = agent.approve_sync(run.id, run.pending[0].id, by="bench")
    done(run)


@job("The same with `on_pending`, and `stream(run_id=...)`", 50)
def approvals_streamed(url, size):
    agent = agent_on(url, effect="write").using(on_pending=lambda run, item: None)

    async def all_of_them(run):
        while run.pending:
            await agent.approve(run.id, run.pending[0].id, by="bench", drive=False)
            run = [item async for item in agent.stream(run_id=run.id)][-1]
        done(run)

    run = agent.run_sync(task(size + 1))
    yield
    asyncio.run(all_of_them(run))


def planned(decide, *tools, name="bench"):
    async def plan(request):
        return decide(request)

    return Agent(name, model=Planner(plan), tools=tools, limits=LIMITS)


def one_reply_of(size, **options):
    calls = [call("look", reference=f"{n} {'x' * 1000}", limit=1) for n in range(size)]
    write = tool(effect="write", **options)(look)
    return planned(lambda request: "Done." if request.calls else calls, write, name="batch")


@job("Approvals of 1 KB in one reply", 20)
def one_reply(url, size):
    agent = one_reply_of(size)
    run = agent.run_sync("go")
    yield
    approve_each(agent, run)


@job("The same in a child agent", 20)
def in_a_child(url, size):
    ask = call("batch", request="go")
    agent = planned(lambda r: "Done." if r.calls else ask, one_reply_of(size).as_tool(""))
    run = agent.run_sync("go")
    yield
    approve_each(agent, run)


@job("Independent calls in one reply, each edited", 20)
def edited(url, size):
    agent = one_reply_of(size, independent=True, approval=Approval(editable=["limit"]))
    run = agent.run_sync("go")
    yield
    approve_each(agent, run, args={"limit": 2})


@job("Independent children in one reply", 20)
def children(url, size):
    asks = [call("kid", request=str(n)) for n in range(size)]
    kid = planned(lambda request: "Done.", name="kid").as_tool("", independent=True)
    agent = planned(lambda request: "Done." if request.calls else asks, kid)
    yield
    done(agent.run_sync("go"))


@job("`call` with a `once` key and a budget", 50)
def controlled(url, size):
    budgets, numbers = [Budget("day", 10**9)], count()
    write = tool(effect="write", approval=False, once=lambda _, a: a.reference, budgets=budgets)
    agent = Agent("bench", tools=[write(look)])

    def once():
        return agent.call("look", {"reference": str(next(numbers)), "limit": 1})

    return timed_runs(agent, size, once)


@job("Deferred calls, each with its `complete`", 50)
def deferred(url, size):
    @tool(effect="write", approval=False)
    async def send(ref: str) -> str:
        raise Deferred(ref)

    agent, refs = Agent("bench", tools=[send]), map(str, count())

    async def once():
        await agent.call("send", {"ref": (ref := next(refs))})
        return await agent.complete(ref, "Sent.")

    return timed_runs(agent, size, once)


@job("Deferred calls in one reply of a child agent, each completed", 20)
def deferred_in_a_child(url, size):
    @tool(effect="write", approval=False, independent=True)
    async def send(ref: str) -> str:
        raise Deferred(ref)

    calls, ask = [call("send", ref=str(n)) for n in range(size)], call("kid", request="go")
    kid = planned(lambda request: "Done." if request.calls else calls, send, name="kid")
    agent = planned(lambda request: "Done." if request.calls else ask, kid.as_tool(""))
    run = agent.run_sync("go")
    yield
    for item in run.pending:
        run = agent.complete_sync(item.ref, "Sent.")
    done(run)


@job("Times that one run is steered", 50)
def steered(url, size):
    agent = planned(lambda request: call("wait", days=1), wait)
    run = agent.run_sync("go")
    yield
    for _ in range(size):
        agent.steer_sync(run.id, "Not yet.", by="bench")


@job("Megabytes of a file, over an 8-step run", 1)
def attached(url, size):
    agent, file = agent_on(url), File(os.urandom(size * 10**6), "image/png")
    agent.run_sync(task(1))
    yield
    done(agent.run_sync(task(8), files=[file]))


@job("Imported messages, and the turn after them", 1000)
def imported(url, size):
    agent = agent_on(url)
    messages = [{"role": ("user", "assistant")[n % 2], "content": "Hello."} for n in range(size)]
    agent.run_sync(task(1))
    yield
    agent.import_history_sync("c", messages)
    done(agent.run_sync(task(1), conversation="c"))


@job("Runs that `prune` erases", 200)
def pruned(url, size):
    agent = planned_agent()
    repeat(size, lambda: agent.run("Check A-1", user="ann"))
    yield
    assert agent.prune_sync(user="ann") == size


def command(*words):
    return subprocess.run([sys.executable, "-m", "sureloop", *words], capture_output=True)


# The command and the server load this agent by name.
served = one_reply_of(int(os.environ.get("CALLS", "1")), independent=True)


@job("Approvals in one `sureloop run --yes`, start-up included", 20)
def by_command(url, size):
    os.environ["CALLS"] = str(size)
    yield
    command("run", f"{__file__}:served", "go", "--yes").check_returncode()


def over_http(agent, work):
    """Time `work(api)` against the console. The client's own work is part of the time."""
    # Imported here, so that the other jobs' memory and start-up do not include the console.
    import aiohttp
    from console import serving as serving_console

    async def with_server():
        async with serving_console(agent) as url, aiohttp.ClientSession(f"{url}/api/") as session:

            async def api(path, body=None):
                method = "GET" if body is None else "POST"
                async with session.request(method, path, json=body, raise_for_status=True) as reply:
                    return await (reply.read() if path.endswith("events") else reply.json())

            await work(api)

    yield
    asyncio.run(with_server())


async def followed(api, run):
    await api(f"runs/{run['id']}/events")
    if (await api(f"runs/{run['id']}"))["status"] != "done":
        raise SystemExit(f"Run {run['id']} did not end.")


@job("8-step runs over HTTP, each followed to its end", 50)
def runs_over_http(url, size):
    async def work(api):
        for _ in range(size):
            await followed(api, await api("runs", {"text": task(8)}))

    return over_http(agent_on(url), work)


@job("Approvals of 1 KB in one reply, over HTTP", 20)
def approvals_over_http(url, size):
    agent = one_reply_of(size)
    run = agent.run_sync("go")

    async def work(api):
        for item in run.pending:
            await api(f"runs/{run.id}/calls/{item.id}/approve", {})
        await followed(api, {"id": run.id})

    return over_http(agent, work)


@job("Calls over HTTP, each approved and followed to its end", 50)
def calls_over_http(url, size):
    async def work(api):
        for n in range(size):
            run = await api("calls", {"tool": "look", "args": {"reference": str(n), "limit": 1}})
            while not run["pending"]:
                run = await api(f"runs/{run['id']}")
            await api(f"runs/{run['id']}/calls/{run['pending'][0]['id']}/approve", {})
            await followed(api, run)

    return over_http(Agent("bench", tools=[tool(effect="write")(look)]), work)


@job("Tools, over 50 8-step runs", 20)
def many_tools(url, size):
    return timed_runs(agent_on(url, spare_tools=size - len(TOOLS)), 50)


def deltas(protocol):
    def work(url, size):
        with StandIn(then=lambda _: "word " * size) as provider:
            agent = Agent("bench", model=provider.model(protocol))
            agent.run_sync("warm up")

            async def once():
                *items, run = [item async for item in agent.stream("go")]
                assert sum(item.type == "TextDelta" for item in items) >= size
                return run

            yield
            repeat(1, once)

    work.__name__ = f"deltas_{protocol}"
    job(f"Words in a streamed answer, {protocol} (with the stand-in's own work)", 1000)(work)


for protocol in ("chat", "responses", "anthropic"):
    deltas(protocol)


@job("Steps in a run that is resumed for its last", 200)
def resume(url, size):
    agent = agent_on(url)
    run = agent.run_sync(task(size + 1), limits=Limits(steps=size))
    yield
    done(agent.resume_sync(run.id, limits=LIMITS))


@job("Turns in a conversation", 50)
def conversation(url, size):
    agent = agent_on(url)
    agent.run_sync(task(1))
    yield
    repeat(size, lambda: agent.run(task(1), conversation="long"))


@job("8-step runs at once, 200 ms model", 500)
def crowd(url, size):
    agent = agent_on(url)
    agent.run_sync(task(1))

    async def all_at_once():
        for run in await asyncio.gather(*(agent.run(task(8, 200)) for _ in range(size))):
            done(run)

    yield
    asyncio.run(all_at_once())


def planned_agent():
    async def decide(request):
        return "In order." if request.calls else call("look", reference="A-1", limit=1)

    return Agent("bench", model=Planner(decide), tools=[tool(effect="read")(look)])


def resident_mb():
    gc.collect()
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def full_store(runs):
    """Fill the store in one process, watching its memory, and time commands on it."""
    agent = planned_agent()

    async def fill():
        for batch in range(1, runs // 100 + 1):
            made = await asyncio.gather(*(agent.run("Check A-1") for _ in range(100)))
            if batch in (runs // 1000, runs // 100):
                print(f"| After {batch * 100:,} runs | {resident_mb():.0f} MB", end="")
                for words in (["--help"], ["runs"], ["show", made[0].id[:10]], ["report"]):
                    print(f" | {command_seconds(words):.2f} s", end="")
                print(" |", flush=True)

    print("\n| | Memory | `--help` | `runs` | `show` | `report` |\n|---|" + "---:|" * 5)
    asyncio.run(fill())
    asyncio.run(list_all(agent))


async def list_all(agent):
    """Read every run, and watch for how long that keeps the event loop from other work."""

    async def iterated():
        return sum([1 async for _ in agent.iter_runs()])

    async def listed():
        return len(await agent.runs())

    for title, read in (("iter_runs", iterated), ("runs", listed)):
        task, longest, began = asyncio.create_task(read()), 0, time.perf_counter()
        while not task.done():
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - before)
        seconds, peak = time.perf_counter() - began, getrusage(RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"`{title}` read {task.result():,} runs in {seconds:.1f} s. Peak memory {peak:.0f} MB, "
            f"longest pause {1000 * longest:.0f} ms."
        )


def command_seconds(words):
    times = []
    for _ in range(3):
        began = time.perf_counter()
        command(*words).check_returncode()
        times.append(time.perf_counter() - began)
    return sorted(times)[1]


def measure(work, url, size, tries):
    """The median wall time of the tries in ms, each on a new store, and the MB of a store."""
    times = []
    for _ in range(tries):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SURELOOP_STORE"] = f"{folder}/runs.db"
            steps = work(url, size)
            next(steps)
            began = time.perf_counter()
            next(steps, None)
            times.append(time.perf_counter() - began)
            stored = stored_mb(folder)
    return 1000 * statistics.median(times), stored


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=json.dumps([*JOBS, "full_store"]))
    parser.add_argument("--tries", type=int, default=3)
    options = parser.parse_args()
    chosen = options.jobs or [*JOBS, "full_store"]
    if "full_store" in chosen:  # First, since it reports this process's memory.
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SURELOOP_STORE"] = f"{folder}/runs.db"
            full_store(100_000)
    print("\n| Work | Size | Time | Ten times the size | MB stored |\n|---|" + "---:|" * 4)
    with serving() as url:
        for title, size, work in (JOBS[name] for name in chosen if name in JOBS):
            small, large = (measure(work, url, n, options.tries) for n in (size, 10 * size))
            times = f"{small[0]:,.0f} ms | {large[0]:,.0f} ms"
            print(f"| {title} | {size:,} | {times} | {small[1]:.1f}, {large[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
