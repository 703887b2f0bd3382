"""An agent as an MCP server. A client may start a run and read it, and can decide nothing."""

import asyncio
import hashlib
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field
from yarl import URL

from sureloop import Agent, Run
from sureloop.errors import SureloopError, Unavailable, UnknownRun
from sureloop.events import Status
from sureloop.lowlevel import check_types, invoke, keywords, new_run_id
from sureloop.text import dumps

_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
_RunId = Annotated[_Id | None, Field(description="An id of your own, which makes a retry safe.")]
_Conversation = Annotated[_Id | None, Field(description="Runs that share this id see each other.")]


class Waiting(BaseModel):
    kind: str
    tool: str
    args: dict[str, Any]
    text: str | None
    summary: str | None
    expires_at: float | None = Field(description="When the wait runs out, as a Unix time.")


class Step(BaseModel):
    tool: str
    outcome: str | None
    took_effect: bool


class RunReport(BaseModel):
    """How a run stands, from its journal."""

    run_id: str
    status: Status
    reason: str | None
    output: Any
    calls: list[Step]
    pending: list[Waiting]
    next: str | None = Field(description="What must happen for the run to go on.")


def as_server(
    agent: Agent[Any],
    *,
    user: str | None = None,
    inbox: str | None = None,
    wait: float = 25,
    flags: Sequence[str] = (),
    admit: Callable[[str], object] | None = None,
) -> MCPServer:
    """A server with the tools `start_run` and `read_run`, whose runs all belong to `user`.

    An agent without a model has `list_tools` and `start_call` in place of `start_run`.
    Starting returns after `wait` seconds at most, and the run goes on. A waiting run points
    to `inbox`, a URL, or else to a `sureloop` command that ends in `flags`. `admit` may
    refuse a request, or a call written as `tool(name=value)`, by raising `UsageError`.
    """
    check_types(
        agent=(agent, Agent),
        user=(user, str | None),
        inbox=(inbox, str | None),
        wait=(wait, int | float),
        flags=(flags, list | tuple),
        admit=(admit, Callable | None),
    )
    driving: dict[asyncio.Task[Run[Any]], str] = {}

    @asynccontextmanager
    async def lifespan(_: MCPServer) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for task in driving:
                task.cancel()  # A started write finishes first.
            await asyncio.gather(*driving, return_exceptions=True)
            sys.stdout.flush()  # What tools printed, while the SDK still keeps it off the wire.

    server = MCPServer(agent.name, lifespan=lifespan, log_level="WARNING")

    def stored_id(name: str) -> str:
        """The stored form of a client's id. It differs by user, so two users' ids never clash."""
        return f"{name[:80]}-{hashlib.sha256(dumps([agent.name, user, name])).hexdigest()[:16]}"

    async def own_run(name: str) -> Run[Any] | None:
        for run_id in (name, stored_id(name)):
            with suppress(UnknownRun):
                run = await agent.get(run_id)
                if (run.agent, run.user) == (agent.name, user):
                    return run
        return None

    def next_step(run: Run[Any]) -> str | None:
        again = "start_call" if run.direct else "start_run"
        again = f"Call {again} again with this run_id and the same request"
        if run.status == "running":
            driven = run.id in driving.values()
            return "Call read_run in a while." if driven else f"{again}, to take it up."
        if any(item.needs_person for item in run.pending):
            where = where_to_decide(run, inbox, flags)
            return f"{where} Tell your user so, and call read_run afterwards."
        if run.pending:
            return f"It waits for a result or a time, and not for a person. {again} later."
        if run.status in ("stopped", "failed"):
            show = _show_command(run, flags)
            return (
                f"The run has {run.status}, and its work is kept. A person can see why with {show}."
            )
        return None

    def report_of(run: Run[Any]) -> RunReport:
        # A direct call has no model to explain a refusal, so the call's result is the output.
        output = run.calls[0].result if run.direct and run.status == "done" else run.output
        return RunReport(
            run_id=run.id,
            status=run.status,
            reason=run.reason,
            output=output,
            calls=[Step.model_validate(call, from_attributes=True) for call in run.calls],
            pending=[Waiting.model_validate(item, from_attributes=True) for item in run.pending],
            next=next_step(run),
        )

    async def start(
        verb: Callable[..., Any], text: str, run_id: str | None, conversation: str | None
    ) -> RunReport:
        with _as_tool_errors():
            if admit:
                await invoke(admit, text)
            if run_id and (known := await own_run(run_id)):
                run_id, conversation = known.id, known.conversation
            else:
                run_id = stored_id(run_id) if run_id else new_run_id()
                conversation = conversation and stored_id(conversation)
            verb = partial(verb, user=user, run_id=run_id, conversation=conversation)
            if run_id not in driving.values():
                # In a task of its own, so that a client that gives up waiting stops nothing.
                task = asyncio.create_task(verb())
                driving[task] = run_id
                task.add_done_callback(driving.pop)
                await asyncio.wait([task], timeout=wait)
                if task.done():
                    return report_of(task.result())
            return report_of(await verb(drive=False))  # This refuses a retry with other text.

    async def start_run(
        request: Annotated[str, Field(description="The whole task, with all that it needs.")],
        run_id: _RunId = None,
        conversation: _Conversation = None,
    ) -> RunReport:
        return await start(partial(agent.run, request), request, run_id, conversation)

    async def start_call(
        tool: str, args: dict[str, Any], run_id: _RunId = None, conversation: _Conversation = None
    ) -> RunReport:
        """Call a tool that list_tools describes. It may have to wait for a person."""
        text = f"{tool}({keywords(args)})"
        return await start(partial(agent.call, tool, args), text, run_id, conversation)

    async def list_tools() -> list[dict[str, Any]]:
        """The tools that start_call can call, with the JSON Schema of their arguments."""
        try:
            return (await agent.toolbox.narrowed(None, None)).record
        except Unavailable as error:
            raise ToolError(str(error)) from None

    if agent.model is None:
        server.add_tool(list_tools, annotations=ToolAnnotations(read_only_hint=True))
        server.add_tool(start_call)
    else:
        about = f"Give the agent {agent.name} a request. It may have to wait for a person."
        server.add_tool(start_run, description=about)

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def read_run(run_id: _Id) -> RunReport:
        """How a run stands: its answer, or what it is waiting for."""
        with _as_tool_errors():
            if run := await own_run(run_id):
                return report_of(run)
        raise ToolError(f"There is no run {run_id}. Use an id that this server gave.")

    return server


def _without_secrets(url: str) -> str:
    """With a token or a password from the inbox's URL, the client could approve its own calls."""
    try:
        return str(URL(url).with_query(None).with_fragment(None).with_user(None))
    except ValueError:  # Which part of a malformed URL is secret cannot be told.
        return "the console's address"


def where_to_decide(run: Run[Any], inbox: str | None, flags: Sequence[str]) -> str:
    """Tell a client's model where a person can decide on a run."""
    if inbox:
        where = f"in the inbox at {_without_secrets(inbox)}"
    else:
        where = f"in a terminal, starting from {_show_command(run, flags)}"
    return f"A person must decide, {where}. You cannot, and must not try."


def _show_command(run: Run[Any], flags: Sequence[str]) -> str:
    return f"`{shlex.join(['sureloop', 'show', run.id, *flags])}`"


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except SureloopError as error:
        raise ToolError(str(error)) from None
