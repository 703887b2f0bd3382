"""What `sureloop gateway` adds to a read, with the official client and mcp-server-git.

One client calls the server directly and another calls it through the gateway. They take turns, so
that a busy machine slows both alike. The gateway's CPU time is read as Linux reports it.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters

WARM_UP, READS = 50, 1000


def cpu_ms(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) * 1e3 / os.sysconf("SC_CLK_TCK")


async def measure(folder):
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    server = {"command": sys.executable, "args": ["-m", "mcp_server_git", "-r", folder]}
    file = Path(folder, "mcp.json")
    file.write_text(json.dumps({"mcpServers": {"git": {**server, "reads": ["git_status"]}}}))
    command = [sys.executable, "-m", "sureloop", "gateway", str(file)]
    gateway = {"command": "sh", "args": ["-c", 'echo $$ >pid; exec "$@"', "sh", *command]}
    times = {"git_status": [], "git__git_status": []}
    async with (
        Client(StdioServerParameters(**server)) as direct,
        Client(StdioServerParameters(**gateway, cwd=folder)) as guarded,
    ):
        pid = Path(folder, "pid").read_text().strip()
        for number in range(WARM_UP + READS):
            if number == WARM_UP:
                cpu_before = cpu_ms(pid)
            for client, name in zip((direct, guarded), times, strict=True):
                began = time.perf_counter()
                result = await client.call_tool(name, {"repo_path": folder})
                times[name].append((time.perf_counter() - began) * 1e3)
                assert "mcp.json" in result.content[0].text
        cpu = (cpu_ms(pid) - cpu_before) / READS
    return *(statistics.median(each[WARM_UP:]) for each in times.values()), cpu


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        direct, guarded, cpu = asyncio.run(measure(folder))
    print(
        f"Median of {READS:,} reads: {direct:.2f} ms direct, {guarded:.2f} ms through the gateway, "
        f"which adds {guarded - direct:.2f} ms. Its process uses {cpu:.2f} ms of CPU for each."
    )
