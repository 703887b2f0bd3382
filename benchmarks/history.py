"""Long runs and long conversations in a context window of 32,000 tokens.

The server, in another process, counts four bytes to a token and refuses a request that does not
fit. It also counts how much of each request repeats the start of the one before it, which is what
a provider's prompt cache can serve.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise

import aiohttp
from aiohttp import web

from sureloop import Agent, Limits, tool
from sureloop.models import ChatCompletions

WINDOW = 32_000
counts, last_body = Counter(), b""


def common_prefix(one, other):
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[:middle] == other[:middle] else (low, middle - 1)
    return low


async def complete(request):
    global last_body
    body = await request.read()
    if len(body) / 4 > WINDOW:
        counts["refused"] += 1
        error = {"message": "Too long.", "code": "context_length_exceeded"}
        return web.json_response({"error": error}, status=400)
    counts["sent"] += len(body)
    counts["repeated"] += common_prefix(body, last_body)
    last_body, tail = body, body[-400:]
    done, task = re.search(rb"left=(\d+)", tail), re.search(rb"steps=(\d+)", tail)
    left = int((done or task)[1]) - 1 if done or task else 0
    if b"Write a summary" in tail:
        counts["summaries"] += 1
        message = {"content": "So far all is in order. " * 40}
    elif left:
        function = {"name": "read_page", "arguments": json.dumps({"left": left})}
        message = {"tool_calls": [{"id": f"call_{left}", "type": "function", "function": function}]}
    else:
        message = {"content": "That is in order. " * 20}
    choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 30}
    return web.json_response({"choices": [choice], "usage": usage})


async def take_counts(request):
    taken = dict(counts)
    counts.clear()
    return web.json_response(taken)


def serve():
    app = web.Application(client_max_size=2**30)
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/v1/counts", take_counts)])
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(app, sock=listener, access_log=None, print=None)


step_times = []


@tool(effect="read")
async def read_page(left: int) -> str:
    """Read the next page."""
    step_times.append(time.process_time())
    return f"{'lorem ' * 330} left={left}"


async def turn(agent, conversation, words=300):
    """The CPU seconds of one turn."""
    began = time.process_time()
    run = await agent.run(f"{'ipsum ' * words} steps=1", conversation=conversation)
    run.result()
    return time.process_time() - began


async def report(url, title, costs):
    async with aiohttp.ClientSession() as session, session.get(f"{url}/counts") as response:
        got = Counter(await response.json())
    tenth = len(costs) // 10
    early, late = (
        1000 * statistics.mean(part) for part in (costs[tenth : 2 * tenth], costs[-tenth:])
    )
    share = got["repeated"] / got["sent"]
    cells = title, got["refused"], got["summaries"], f"{share:.1%}", f"{early:.2f}", f"{late:.2f}"
    print(f"| {' | '.join(map(str, cells))} |")


async def main(url, active):
    model = ChatCompletions("m", base_url=url)
    agent = Agent("bench", model=model, tools=[read_page], context_tokens=WINDOW)
    print("| | Refused | Summaries | Bytes that repeat | CPU ms, second tenth | Last tenth |")
    print("|---|" + "---:|" * 5)
    (await agent.run("steps=1000", limits=Limits(steps=1000))).result()
    await report(url, "A run of 1,000 steps", [b - a for a, b in pairwise(step_times)])
    await report(url, "A conversation of 500 turns", [await turn(agent, "c") for _ in range(500)])

    # The others have long turns, only so that their windows fill sooner.
    for n in range(active):
        for _ in range(6 + n % 6):
            await turn(agent, f"other {n}", words=2500)
    costs = {50: [], 500: []}
    for length in costs:
        for n in range(10):
            for _ in range(length - 1 + 4 * n):  # So that they are at all stages between summaries.
                await turn(agent, f"{length} {n}")
    for _ in range(3):
        for n in range(active):
            await turn(agent, f"other {n}")
        for length, taken in costs.items():
            taken += [await turn(agent, f"{length} {n}") for n in range(10)]
    for length, taken in costs.items():
        cost = 1000 * statistics.median(taken)
        print(f"About turn {length}, with {active:,} other conversations active: {cost:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--active", type=int, default=1000)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        sys.exit(serve())
    command = [sys.executable, __file__, "--serve"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            os.environ["SURELOOP_STORE"] = f"{folder}/runs.db"
            asyncio.run(main(server.stdout.readline().strip(), options.active))
        finally:
            server.kill()
