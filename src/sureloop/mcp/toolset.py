"""A server's tools as ordinary `Tool`s. The application declares their effects, not the server."""

import asyncio
import hashlib
import os
import re
import shlex
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

from mcp import Client, types
from mcp.shared.exceptions import MCPError

from sureloop import Approval, Context, Tool
from sureloop.errors import InDoubt, ToolError, Unavailable, UsageError, describe, log
from sureloop.lowlevel import background_loop, run_sync
from sureloop.mcp.connection import BROKEN, Connection, Session
from sureloop.mcp.results import error_text, input_request_text, value_of
from sureloop.mcp.transports import Http, Stdio
from sureloop.text import clean, require_id, shorten, visible

T = TypeVar("T")

LATE_SECONDS = 3600  # How long to keep waiting for the result of a write that timed out.
MAX_INSTRUCTIONS_CHARS = 20_000
OPTIONS = (
    "approval",
    "approver",
    "permit",
    "timeout",
    "retries",
    "fallback",
    "reconcile",
    "repeatable",
    "once",
    "budgets",
    "independent",
    "untrusted",
)

_MALFORMED = object()  # No JSON can hold it, so the call's outcome is `bad_output`.


class Server:
    """An MCP server, for `tools=[...]`. The model sees its tools as `NAME__TOOL`.

    `address` is a command or a URL. Only the tools in `allow` and `reads` are offered, or all if
    `allow` is None. One that is not in `reads` is a "write", whatever the server says of it.
    `options` maps a tool to options of `@tool`. All three use the server's own names for tools.
    `approval` applies to every write, and the other options of `@tool` to every tool.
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
        approval: bool | Callable[[Context, Any], Any] | Approval | None = None,
        untrusted: bool = False,
        permit: Callable[[Context, Any], Any] | None = None,
        approver: Callable[[Context, Any, str], Any] | None = None,
        timeout: float = 30,
        start_timeout: float = 60,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        require_id("An MCP server's name", name)
        self.name = name
        self.instructions = ""  # The server's own, once its tools have been listed.
        env, headers, options = env or {}, headers or {}, options or {}
        rules = {
            'allow and reads are lists, as in ["search"]': _is_names(reads)
            and (allow is None or _is_names(allow)),
            "env and headers are dicts, and each value must be a string": _maps_to(env, str)
            and _maps_to(headers, str),
            'options is a dict of dicts, as in {"send": {"timeout": 60}}': _maps_to(
                options, Mapping
            ),
            "cwd is a path": isinstance(cwd, str | os.PathLike | None),
            "start_timeout is a positive number of seconds": type(start_timeout) in (int, float)
            and start_timeout > 0,
        }
        for rule, kept in rules.items():
            if not kept:
                raise UsageError(f"MCP server {name}: {rule}.")
        self._reads = frozenset(reads)
        self._allow = None if allow is None else self._reads.union(allow)
        self._approval = approval
        self._shared: dict[str, Any] = {
            "permit": permit,
            "approver": approver,
            "timeout": timeout,
            "untrusted": untrusted,
        }
        self._options = options
        self._check_options()
        transport = _transport(f"MCP server {name}", address, env, cwd, headers)
        self._connection = Connection(name, transport, start_timeout)
        weakref.finalize(self, self._connection.abandon).atexit = False
        self._known: dict[str, tuple[types.Tool, Tool[..., Any] | None]] = {}
        self._missed: set[str] = set()

    def _check_options(self) -> None:
        """Report a wrong option now, rather than when the first run lists the tools."""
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
        session = await self._connection.session(relist=True)
        listed = session.tools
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
        tools = {tool.name: tool for _, tool in self._known.values() if tool}
        # Instructions would reach the model without making the run untrusted.
        passed_on = tools and not self._shared["untrusted"]
        self.instructions = self._introduced(session.instructions) if passed_on else ""
        return list(tools.values())

    def _introduced(self, instructions: str) -> str:
        """The server's instructions, with a line that tells the model whose they are."""
        if not (text := clean(shorten(instructions.strip(), MAX_INSTRUCTIONS_CHARS))):
            return ""
        return f"MCP server {self.name} says this about its tools ({self.name}__*):\n{text}"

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
            # This runs on a thread, so a timeout does not cancel it and its result can be late.
            call = self._call(offer, args, options["timeout"], write=True)
            return asyncio.run_coroutine_threadsafe(call, background_loop()).result()

        about = (
            _portable(f"{self.name}__{offer.name}"),
            clean(offer.description or offer.title or ""),
            offer.input_schema,
        )
        if offer.name in self._reads:
            return Tool(*about, read, effect="read", **options)
        options.setdefault("approval", self._approval_for(offer))
        return Tool(*about, write, effect="write", **options)

    def _approval_for(self, offer: types.Tool) -> Any:
        """The server's rule for writes, with only the editable fields that this tool has."""
        rule = self._approval
        if not isinstance(rule, Approval):
            return rule
        fields = offer.input_schema.get("properties", rule.editable)
        return replace(rule, editable=[name for name in rule.editable if name in fields])

    async def _call(self, offer: types.Tool, args: Any, timeout: float, *, write: bool) -> Any:
        # List the tools before a write, to find a dead or stuck server while nothing is in doubt.
        try:
            async with asyncio.timeout(timeout / 2 if write else None):
                session = await self._connection.session(relist=write)
        except TimeoutError:
            raise Unavailable(f"Not sent: MCP server {self.name} does not answer.") from None
        if not _same(offer, session.tools.get(offer.name)):
            raise ToolError("Not sent: the server has changed this tool since the run began.")
        values = dict(dict.items(args))  # A parameter may be called `items` or `keys`.
        failure = InDoubt if write else ToolError  # A ToolError promises that nothing changed.
        async with self._client(session, write=write) as client:
            # Call the session directly, since `Client.call_tool` may send a call a second time.
            result = await client.session.call_tool(
                offer.name,
                values,
                read_timeout_seconds=timeout + LATE_SECONDS,
                allow_input_required=True,
            )
            if isinstance(result, types.InputRequiredResult):
                raise failure(input_request_text(result))
            if result.is_error:
                raise failure(f"The server reported an error: {error_text(result)}")
            try:
                await client.session.validate_tool_result(offer.name, result)
            except RuntimeError:
                return _MALFORMED
        return value_of(result)

    @asynccontextmanager
    async def _client(self, session: Session, *, write: bool) -> AsyncIterator[Client]:
        """The SDK's client for one call, with its errors turned into those of a tool."""
        try:
            async with session.use() as client:
                yield client
        except BROKEN:
            lost = f"The connection to MCP server {self.name} was lost."
            raise (InDoubt if write else Unavailable)(lost) from None
        except MCPError as error:
            reported = f"The server reported an error: {error.message}"
            raise (InDoubt if write else ToolError)(reported) from None

    async def forward(self, tool_name: str, args: dict[str, Any]) -> types.CallToolResult:
        """For the gateway: call a listed read, and return the server's result unchanged."""
        return await _in_background(self._forward(tool_name, args))

    async def _forward(self, tool_name: str, args: dict[str, Any]) -> types.CallToolResult:
        reads = (self._known[name] for name in self._reads if name in self._known)
        offer, tool = next((r for r in reads if r[1] and r[1].name == tool_name), (None, None))
        if not (offer and tool):
            raise ToolError(f"MCP server {self.name} no longer has this tool.")
        session = await self._connection.session(relist=False)
        async with self._client(session, write=False) as client:
            result = await client.session.call_tool(
                offer.name, args, read_timeout_seconds=tool.timeout, allow_input_required=True
            )
        if isinstance(result, types.InputRequiredResult):
            raise ToolError(input_request_text(result))
        return result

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
    if asyncio.get_running_loop() is background_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))


def _is_names(value: object) -> bool:
    is_list = isinstance(value, Collection) and not isinstance(value, str)
    return is_list and all(isinstance(name, str) for name in value)  # type: ignore[attr-defined]


def _maps_to(value: object, kind: type) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(item, kind) for name, item in value.items()
    )


def _transport(
    owner: str,
    address: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str],
) -> Stdio | Http:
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
    """A name that every provider accepts. It depends on no other tool, so it is stable."""
    plain = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if plain == name and len(name) <= 64:
        return name
    return f"{plain[:55]}_{hashlib.sha256(clean(name).encode()).hexdigest()[:8]}"


def _same(old: types.Tool, new: types.Tool | None) -> bool:
    fields = ("title", "description", "input_schema")
    return new is not None and all(getattr(old, f) == getattr(new, f) for f in fields)
