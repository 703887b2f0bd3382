"""A stand-in Chat Completions server that costs next to nothing. It prints its base URL.

The request says what to do: with "steps=8 delay=200", each reply takes 200 ms, the first seven
make one call each, and the eighth answers.
"""

import asyncio
import json
import re
import socket

from aiohttp import web

TOOLS = ["find_order", "find_customer", "check_stock", "track_parcel"]
TASK = re.compile(rb"steps=(\d+) delay=(\d+)")


async def complete(request):
    body = await request.read()
    steps, delay = map(int, TASK.search(body).groups())
    done = body.count(b'"tool_call_id"')
    if delay:
        await asyncio.sleep(delay / 1000)
    if done < steps - 1:
        arguments = json.dumps({"reference": f"A-{done}", "limit": 5})
        function = {"name": TOOLS[done % len(TOOLS)], "arguments": arguments}
        calls = [{"id": f"call_{done}", "type": "function", "function": function}]
        message, finish = {"content": None, "tool_calls": calls}, "tool_calls"
    else:
        message, finish = {"content": f"Finished after {done} calls."}, "stop"
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    reply = {"id": f"reply-{done}", "object": "chat.completion", "created": 1, "model": "stand-in"}
    return web.json_response({**reply, "choices": [choice], "usage": usage})


if __name__ == "__main__":
    app = web.Application(client_max_size=2**30)
    app.router.add_post("/v1/chat/completions", complete)
    listener = socket.create_server(("127.0.0.1", 0), backlog=8192)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(app, sock=listener, backlog=8192, access_log=None, print=None)
