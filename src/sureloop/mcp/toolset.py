"""A server's tools as ordinary `Tool`s. The application, never the server, says what they do."""

import asyncio
import hashlib
import os
import re
import shlex
import weakref
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

from mcp import types
from mcp.shared.exceptions import MCPError

from sureloop import Context, Tool
from sureloop.errors import InDoubt, ToolError, Unavailable, UsageError, describe, log
from sureloop.lowlevel import background_loop, run_sync
from sureloop.mcp.connection import BROKEN, Connection
from sureloop.mcp.transports import Http, Stdio
from sureloop.text import clean, require_id, shorten, visible

T = TypeVar("T")

LATE_SECONDS = 3600  # For how long a write's result is awaited, to close the doubt of a timeout.
OPTIONS = (
    "approval",
    "approver",
    "permit",
    "timeout",
    "retries",
    "fallback",
    "reconcile",
    "repeatable",
)

_MALFORMED = object()  # No JSON can hold it, so the call's outcome is `bad_output`.


class Server:
    """An MCP server, for `tools=[...]`. The model sees its tools as `NAME__TOOL`.

    `address` is a command or a URL. Only the tools in `allow` and `reads` are offered, or all if
    `allow` is None. One that is not in `reads` is a "write", whatever the server says of it.
    `options` gives single tools those of `@tool`. All three use the server's own names.
    """

    def __init__(
        self,
        name: str,
        address: str | Sequence[str | os.PathLike[str]],
        *,
        reads: Collection[str] = (),
        allow: Collection[str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        permit: Callable[[Context, Any], Any] | None = None,
        approver: Callable[[Context, Any, str], Any] | None = None,
        timeout: float = 30,
        start_timeout: float = 60,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        require_id("An MCP server's name", name)
        self.name = name
        if isinstance(reads, str) or isinstance(allow, str):
            raise UsageError(f'MCP server {name}: allow and reads are lists, as in ["search"].')
        self._reads = frozenset(reads)
        self._allow = None if allow is None else self._reads.union(allow)
        self._shared = {"permit": permit, "approver": approver, "timeout": timeout}
        self._options = options or {}
        self._check_options()
        transport = _transport(f"MCP server {name}", address, env or {}, cwd, headers or {})
        self._connection = Connection(name, transport, start_timeout)
        weakref.finalize(self, self._connection.abandon).atexit = False
        self._known: dict[str, tuple[types.Tool, Tool[..., Any] | None]] = {}
        self._missed: set[str] = set()

    def _check_options(self) -> None:
        """Now, rather than when the first run lists the tools."""
        for name, options in {"tools": {}, **self._options}.items():
            if unknown := options.keys() - OPTIONS:
                raise UsageError(
                    f"MCP server {self.name}: {name} has no option {min(unknown)!r}. "
                    f"Choose from: {', '.join(OPTIONS)}."
                )
            self._declare(types.Tool(name=name, input_schema={}))

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        """The allowed tools as the server has them at this moment."""
        return await _in_background(self._list_tools())

    async def _list_tools(self) -> Sequence[Tool[..., Any]]:
        listed = (await self._connection.session(relist=True)).tools
        named = {*self._reads, *(self._allow or ()), *self._options}
        if missed := named - listed.keys() - self._missed:
            self._missed |= missed
            log.warning(
                "MCP server %s has no tool %s. It has: %s",
                self.name,
                ", ".join(sorted(missed)),
                visible(shorten(", ".join(listed), 1000)),
            )
        known, self._known = self._known, {}
        for name, offer in listed.items():
            if self._allow is None or name in self._allow:
                same = name in known and _same(known[name][0], offer)
                self._known[name] = known[name] if same else (offer, self._usable(offer))
        return list({tool.name: tool for _, tool in self._known.values() if tool}.values())

    def _usable(self, offer: types.Tool) -> Tool[..., Any] | None:
        try:
            return self._declare(offer)
        except Exception as error:  # One bad schema does not take the server's other tools away.
            why = str(error) if isinstance(error, UsageError) else describe(error)
            log.warning("MCP tool %r is left out. %s", offer.name[:128], visible(shorten(why, 500)))
            return None

    def _declare(self, offer: types.Tool) -> Tool[..., Any]:
        options: dict[str, Any] = {**self._shared, **self._options.get(offer.name, {})}

        async def read(args: Any) -> Any:
            return await _in_background(self._call(offer, args, options["timeout"], write=False))

        def write(args: Any) -> Any:
            # On a thread, which a timeout cannot cancel: the server is left to finish.
            call = self._call(offer, args, options["timeout"], write=True)
            return asyncio.run_coroutine_threadsafe(call, background_loop()).result()

        about = (
            _portable(f"{self.name}__{offer.name}"),
            clean(offer.description or offer.title or ""),
            offer.input_schema,
        )
        if offer.name in self._reads:
            return Tool(*about, read, effect="read", **options)
        return Tool(*about, write, effect="write", **options)

    async def _call(self, offer: types.Tool, args: Any, timeout: float, *, write: bool) -> Any:
        # A write lists first, so that a server that is dead or stuck leaves nothing in doubt.
        try:
            async with asyncio.timeout(timeout / 2 if write else None):
                session = await self._connection.session(relist=write)
        except TimeoutError:
            raise Unavailable(f"Not sent: MCP server {self.name} does not answer.") from None
        if not _same(offer, session.tools.get(offer.name)):
            raise ToolError("Not sent: the server has changed this tool since the run began.")
        values = dict(dict.items(args))  # A parameter may be called `items` or `keys`.
        failure = InDoubt if write else ToolError  # A ToolError promises that nothing changed.
        try:
            async with session.use() as client:
                # Through the session, since `Client.call_tool` may send a call a second time.
                result = await client.session.call_tool(
                    offer.name, values, read_timeout_seconds=timeout + LATE_SECONDS
                )
                if result.is_error:
                    raise failure(f"The server reported an error: {_text(result)}")
                try:
                    await client.session.validate_tool_result(offer.name, result)
                except RuntimeError:
                    return _MALFORMED
        except BROKEN:
            lost = f"The connection to MCP server {self.name} was lost."
            raise (InDoubt if write else Unavailable)(lost) from None
        except MCPError as error:
            raise failure(f"The server reported an error: {error.message}") from None
        text, data = _text(result), result.structured_content
        return text if data is None or data == {"result": text} else data

    def close(self) -> None:
        """Stop the server now, rather than at exit. Using it again starts it again."""
        run_sync(self._connection.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"


async def _in_background(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))


def _transport(
    owner: str,
    address: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str],
) -> Stdio | Http:
    if not all(isinstance(value, str) for value in (*env.values(), *headers.values())):
        raise UsageError(f"{owner}: each value in env and headers must be a string.")
    if isinstance(address, str) and address.lower().startswith(("http://", "https://")):
        if env or cwd:
            raise UsageError(f"{owner}: env and cwd are for a command. A URL takes headers.")
        headers = {name: value.strip() for name, value in headers.items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"{owner}: header {name!r} is not plain ASCII. Type it again.")
        return Http(address, headers)
    if headers:
        raise UsageError(f"{owner}: headers are for a URL. A command takes env.")
    try:
        command = shlex.split(address) if isinstance(address, str) else [*map(str, address)]
    except (ValueError, TypeError):
        command = []
    if not command:
        raise UsageError(f'{owner}: give a URL, or a command such as ["mcp-server-git", "-v"].')
    return Stdio(command, env, os.path.abspath(cwd or "."))


def _portable(name: str) -> str:
    """A name that every provider accepts. It depends on no other tool, so it never moves."""
    plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if plain == name and len(name) <= 64:
        return name
    return f"{plain[:55]}_{hashlib.sha256(clean(name).encode()).hexdigest()[:8]}"


def _same(old: types.Tool, new: types.Tool | None) -> bool:
    fields = ("title", "description", "input_schema")
    return new is not None and all(getattr(old, f) == getattr(new, f) for f in fields)


def _text(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                parts.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.ResourceLink():
                parts.append(f"[link to {block.name}: {block.uri}]")
            case _:
                parts.append(f"[{block.type} left out: only text is passed on]")
    return "\n".join(parts)
