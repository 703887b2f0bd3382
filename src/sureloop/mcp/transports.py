"""The two ways to reach a server. Commands, addresses and headers may hold keys: none is shown."""

import asyncio
import logging
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from sureloop.errors import log
from sureloop.text import visible

_GUARD = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
_STDERR_BYTES = 1000  # How much of a server's last output is logged.

# Many servers print a banner, which Python would answer with a traceback if logging is not set up.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())


class Unreachable(Exception):
    """The text says why, and is safe to record."""


class Stdio:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
        self._command, self._env, self._cwd = command, dict(env), cwd
        self._stderr = b""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        program, *arguments = self._command
        if not os.path.isdir(self._cwd):
            raise Unreachable(f"there is no folder {self._cwd!r}. Correct its cwd.")
        place = os.path.join(self._cwd, program) if os.sep in program else program
        if not (found := shutil.which(place, path=self._env.get("PATH"))):
            raise Unreachable(f"there is no program {program!r}. Install it, or give its path.")
        guarded = [*_GUARD[1:], str(os.getpid()), os.path.abspath(found), *arguments]
        server = StdioServerParameters(
            command=_GUARD[0], args=guarded, env=self._env, cwd=self._cwd
        )
        loop, (read_end, write_end) = asyncio.get_running_loop(), os.pipe()
        self._stderr = b""
        loop.add_reader(read_end, self._read_stderr, read_end)
        try:
            with open(write_end, "w") as stderr:
                async with stdio_client(server, stderr) as streams:
                    yield streams
        finally:
            loop.remove_reader(read_end)
            os.close(read_end)

    def _read_stderr(self, pipe: int) -> None:
        data = os.read(pipe, 65536)
        self._stderr = (self._stderr + data)[-100 * _STDERR_BYTES :]
        if os.environ.get("SURELOOP_DEBUG"):
            log.warning("MCP server: %s", self._shown(data))

    def _shown(self, data: bytes) -> str:
        text = data.decode(errors="replace").strip()
        for value in self._env.values():
            text = text.replace(value, "***") if len(value) >= 8 else text
        return visible(text)

    def explain(self, name: str) -> str:
        """Why a start failed. What the server printed is logged, and kept out of the journal."""
        if output := self._shown(self._stderr)[-_STDERR_BYTES:]:
            log.warning("MCP server %s did not start. It said: %s", name, output)
        return "it did not answer as an MCP server. Run its command in a terminal to see why."


class Http:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url, self._headers = url, dict(headers)
        self._status: int | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        self._status = None
        async with (
            httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(None, connect=10),  # Each request has a limit of its own.
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"response": [self._note_status]},
            ) as http,
            # Stay open on errors, or one broken request would put every other write in doubt.
            streamable_http_client(
                self._url,
                http_client=http,
                keep_open_on_network_error=True,
                max_sse_event_size=64 * 2**20,
            ) as streams,
        ):
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        self._status = response.status_code

    def explain(self, name: str) -> str:
        if self._status is None:
            return "nothing answered at its address. Check the URL, and that it is running."
        suspect = "the key in its headers" if self._status in (401, 403) else "the URL"
        return f"it answered HTTP {self._status}, and not as an MCP server. Check {suspect}."
