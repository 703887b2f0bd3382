"""An MCP server on the bare wire, which misbehaves on request.

In its folder, tools.json is what it lists, and it notes each start and call in a file.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

PAGE = 10_000 if "--one-page" in sys.argv else 2
speaking = threading.Lock()


def note(file, value):
    with open(file, "a") as notes:
        notes.write(json.dumps(value) + "\n")


def call(name, args):
    note("calls", [name, args])
    if args.get("die") and (args["die"] == "always" or not os.path.exists("died")):
        Path("died").touch()
        os._exit(1)
    while args.get("until") and not os.path.exists(args["until"]):
        time.sleep(0.01)
    return args.get("reply") or {"result": {"content": [{"type": "text", "text": f"{name} ran"}]}}


def answer(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "awkward", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": "2025-06-18", "instructions": "Look first.", **about}}
    if method == "tools/list":
        tools, start = json.loads(Path("tools.json").read_text()), int(params.get("cursor") or 0)
        more = start + PAGE < len(tools) or "--endless" in sys.argv
        cursor = {"nextCursor": str(start + PAGE)} if more else {}
        return {"result": {"tools": tools[start : start + PAGE], **cursor}}
    if method == "tools/call":
        return call(params["name"], params["arguments"])
    return {"error": {"code": -32601, "message": "Method not found"}}


def serve(request):
    reply = answer(request["method"], request.get("params") or {})
    with speaking:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


pids = [os.getpid(), os.getppid()]
if "--stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids.append(subprocess.Popen(["sleep", "100"]).pid)
note("starts", {"pids": pids, "env": dict(os.environ), "argv": sys.argv[1:]})
print("A banner, which is not JSON", flush=True)
for line in sys.stdin:
    if "id" in (message := json.loads(line)):
        threading.Thread(target=serve, args=[message], daemon=True).start()
if "--stubborn" in sys.argv:
    time.sleep(100)
