"""Standard input and output for a server, on the event loop.

The SDK's own streams hand each read, write and flush to a thread, which slows every call.
"""

import asyncio
import os
import stat
import sys
from collections.abc import AsyncIterator
from typing import Any


class _Output:
    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport

    async def write(self, text: str) -> None:
        self._transport.write(text.encode())

    async def flush(self) -> None:
        """The transport sends what it can at once, and the rest as the client reads."""


async def open_streams() -> tuple[Any, Any]:
    """The arguments for `stdio_server`. Unless there are two pipes, None leaves it to the SDK."""
    ends = [os.fstat(stream.fileno()) for stream in (sys.stdin, sys.stdout)]
    piped = all(stat.S_ISFIFO(end.st_mode) or stat.S_ISSOCK(end.st_mode) for end in ends)
    if not piped or os.path.samestat(*ends):
        return None, None
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=sys.maxsize)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    transport, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)

    async def lines() -> AsyncIterator[str]:
        async for line in reader:
            yield line.decode(errors="replace")

    return lines(), _Output(transport)
