"""MCP servers offered through the gate, to a client that can call tools and decide nothing."""

import asyncio
import base64
from collections import Counter
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

from mcp import types
from mcp.server import lowlevel
from mcp.server.stdio import stdio_server

from sureloop import Agent, File, Tool, clock
from sureloop.adapters.host import Host, Position, Response
from sureloop.errors import SureloopError, ToolError, Unavailable, log, safe_text
from sureloop.lowlevel import Query, recover_runs
from sureloop.mcp.serve import where_to_decide
from sureloop.mcp.stdio import open_streams
from sureloop.text import as_text, shorten

T = TypeVar("T")

SWEEP_SECONDS = 5


@dataclass
class _Offer:
    """A tool, the server that has it, and an agent with no other server to depend on."""

    tool: Tool[..., Any]
    server: Any
    host: Host


class Gateway:
    """Offers the tools of an agent's MCP servers. All the calls are in one conversation.

    A call that needs approval waits `wait` seconds for it. After that the client is pointed to
    `inbox`, a URL, or else to a `sureloop` command that ends in `flags`.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        conversation: str,
        user: str | None = None,
        wait: float = 25,
        inbox: str | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        self._agent, self._conversation = agent, conversation
        self._wait, self._inbox, self._flags = wait, inbox, flags
        self._hosts = [Host(agent.using(tools=[each]), user, conversation) for each in agent.tools]
        self._offers: dict[str, _Offer] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._untrusted = False  # Whether a run has recorded that untrusted text was read.

    async def serve_stdio(self) -> None:
        """Serve until the client closes standard input. A started write finishes first."""
        await self._agent.store.connect()
        await self._find_tools()
        instructions = (getattr(each, "instructions", "") for each in self._agent.tools)
        server = lowlevel.Server(
            "sureloop",
            instructions="\n\n".join(filter(None, instructions)) or None,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        server.middleware.clear()  # The SDK's spans would go nowhere.
        sweep = self._start(self._sweep())
        try:
            async with stdio_server(*await open_streams()) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        finally:
            sweep.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _propose(self, offer: _Offer, args: dict[str, Any]) -> Response:
        """Run the call in a task of its own, so that a started write can finish.

        The SDK cancels a handler again and again, whereas this task is cancelled only once.
        """
        task = self._start(offer.host.propose(offer.tool.name, args, Position(), wait=self._wait))
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    async def _find_tools(self) -> None:
        async def offers(host: Host) -> list[_Offer]:
            server: Any = host.agent.tools[0]
            try:
                return [_Offer(tool, server, host) for tool in await server.list_tools()]
            except Unavailable as error:  # The other servers can still be used.
                log.warning("%s", error)
                return [offer for offer in self._offers.values() if offer.host is host]

        found = [each for some in await asyncio.gather(*map(offers, self._hosts)) for each in some]
        counts = Counter(offer.tool.name for offer in found)
        for name in (name for name, count in counts.items() if count > 1):
            log.warning("Two servers offer %s, so it is left out. Rename one of them.", name)
        self._offers = {offer.tool.name: offer for offer in found if counts[offer.tool.name] == 1}

    async def _list_tools(self, _context: object, _params: object) -> types.ListToolsResult:
        await self._find_tools()
        tools = [
            types.Tool(
                name=name,
                description=offer.tool.description,
                input_schema=offer.tool.spec.parameters,
                annotations=types.ToolAnnotations(read_only_hint=offer.tool.effect == "read"),
            )
            for name, offer in self._offers.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, _context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        name, args = params.name, params.arguments or {}
        if name not in self._offers:
            await self._find_tools()
        if (offer := self._offers.get(name)) is None:
            return _error(f"There is no tool {shorten(name, 80)!r}. List the tools again.")
        tool = offer.tool
        # The first read of untrusted text is a run, so that the journal knows of it.
        gated = tool.approval_rule.when or tool.permit or tool.budgets or tool.effect != "read"
        try:
            if not gated and (self._untrusted or not tool.untrusted):
                result: types.CallToolResult = await offer.server.forward(name, args)
                return result
            response = await self._propose(offer, args)
        except (SureloopError, ToolError) as error:
            return _error(str(error))
        if tool.untrusted and response.run and response.run.calls[0].attempts:
            self._untrusted = True
        return self._result(response)

    def _result(self, response: Response) -> types.CallToolResult:
        run = response.run
        if run and run.pending:
            where = where_to_decide(run, self._inbox, self._flags)
            return _error(f"{response.text} {where} Tell your user so.")
        if not (run and response.ok):
            return _error(response.full_text)
        # Nobody edits or settles a read, so its result needs no words around it and is sent whole.
        text = as_text(run.output) if run.calls[0].effect == "read" else response.text
        texts = [types.TextContent(text=each) for each in (text, response.note) if each]
        data = run.output if isinstance(run.output, dict) and not response.files else None
        content = [*texts, *map(_block, response.files)]
        return types.CallToolResult(content=content, structured_content=data)

    async def _sweep(self) -> None:
        """Recover only this conversation: another gateway may have servers of the same names."""

        def failed(run_id: str, error: SureloopError) -> None:
            log.warning("run=%s was not recovered: %s", run_id, error)

        agent, name = self._agent, self._conversation
        while True:
            queries = [Query(conversation=name, due=clock.now())]
            queries += [Query(conversation=name, notify=clock.now())] if agent.on_pending else []
            try:
                ids = [run.id for query in queries for run in await agent.store.find(query)]
                await recover_runs(agent, list(dict.fromkeys(reversed(ids))), failed)
            except SureloopError as error:
                log.warning("The gateway could not look for unfinished calls: %s", safe_text(error))
            await asyncio.sleep(SWEEP_SECONDS)


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _block(file: File) -> types.ContentBlock:
    data, uri = base64.b64encode(file.data).decode(), f"attachment:{quote(file.name)}"
    if file.is_image:
        return types.ImageContent(data=data, mime_type=file.media_type)
    return types.EmbeddedResource(
        resource=types.TextResourceContents(uri=uri, mime_type=file.media_type, text=file.text)
        if file.is_text
        else types.BlobResourceContents(uri=uri, mime_type=file.media_type, blob=data)
    )
