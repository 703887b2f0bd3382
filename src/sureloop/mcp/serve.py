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

from sureloop import Agent, Run
from sureloop.errors import SureloopError, UnknownRun
from sureloop.events import Status
from sureloop.lowlevel import invoke, new_run_id
from sureloop.text import dumps

_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]


class Waiting(BaseModel):
    kind: str
    tool: str
    args: dict[str, Any]
    text: str | None


class Step(BaseModel):
    tool: str
    outcome: str | None
    took_effect: bool


class Standing(BaseModel):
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

    `start_run` returns after `wait` seconds at most, and the run goes on. A waiting run points
    to `inbox`, a URL, or else to a `sureloop` command that ends in `flags`. `admit` may
    refuse a request by raising `UsageError`.
    """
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

    def private(name: str) -> str:
        """A client's id as it is stored. It meets no other user's, and so cannot reveal one."""
        return f"{name[:80]}-{hashlib.sha256(dumps([agent.name, user, name])).hexdigest()[:16]}"

    async def own_run(name: str) -> Run[Any] | None:
        for run_id in (name, private(name)):
            with suppress(UnknownRun):
                run = await agent.get(run_id)
                if (run.agent, run.user) == (agent.name, user):
                    return run
        return None

    def standing(run: Run[Any]) -> Standing:
        show = f"`{shlex.join(['sureloop', 'show', run.id, *flags])}`"
        where = f"in the inbox at {inbox}" if inbox else f"in a terminal, starting from {show}"
        halted = (
            f"The run has {run.status}, and its work is kept. A person can see why with {show}."
        )
        steps = {
            "waiting": f"A person must decide on what is pending, {where}. You cannot, and must "
            "not try. Tell your user so, and call read_run afterwards.",
            "running": "Call read_run in a while."
            if run.id in driving.values()
            else "Call start_run again with this run_id and the same request, to take it up.",
            "stopped": halted,
            "failed": halted,
        }
        return Standing(
            run_id=run.id,
            status=run.status,
            reason=run.reason,
            output=run.output,
            calls=[Step.model_validate(call, from_attributes=True) for call in run.calls],
            pending=[Waiting.model_validate(item, from_attributes=True) for item in run.pending],
            next=steps.get(run.status),
        )

    @server.tool(
        description=f"Give the agent {agent.name} a request. It may have to wait for a person."
    )
    async def start_run(
        request: Annotated[str, Field(description="The whole task, with all that it needs.")],
        run_id: Annotated[
            _Id | None, Field(description="An id of your own, which makes a retry safe.")
        ] = None,
        conversation: Annotated[
            _Id | None, Field(description="Runs that share this id see each other.")
        ] = None,
    ) -> Standing:
        with _told():
            if admit:
                await invoke(admit, request)
            if run_id and (known := await own_run(run_id)):
                run_id, conversation = known.id, known.conversation
            else:
                run_id = private(run_id) if run_id else new_run_id()
                conversation = conversation and private(conversation)
            start = partial(agent.run, request, user=user, run_id=run_id, conversation=conversation)
            if run_id not in driving.values():
                # In a task of its own, so that a client that gives up waiting stops nothing.
                task = asyncio.create_task(start())
                driving[task] = run_id
                task.add_done_callback(driving.pop)
                await asyncio.wait([task], timeout=wait)
                if task.done():
                    return standing(task.result())
            return standing(await start(drive=False))  # Which refuses a retry with other text.

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def read_run(run_id: _Id) -> Standing:
        """How a run stands: its answer, or what it is waiting for."""
        with _told():
            if run := await own_run(run_id):
                return standing(run)
        raise ToolError(f"There is no run {run_id}. Use an id that start_run gave.")

    return server


@contextmanager
def _told() -> Iterator[None]:
    try:
        yield
    except SureloopError as error:
        raise ToolError(str(error)) from None
