"""`sureloop mcp`: an agent as an MCP server."""

from typing import Annotated

from typer import Option

from sureloop.cli.agents import load_agent, user_of
from sureloop.cli.options import AgentArg, ModelOpt, StoreOpt, TraceContentOpt, TraceOpt, UserOpt
from sureloop.lowlevel import SQLiteStore


def mcp(
    agent: AgentArg,
    model: ModelOpt = None,
    store: StoreOpt = None,
    user: UserOpt = None,
    inbox: Annotated[
        str | None, Option(metavar="URL", help="The console's address, to name to the client.")
    ] = None,
    trace: TraceOpt = None,
    trace_content: TraceContentOpt = False,
) -> None:
    """Offer an agent to an MCP client over stdio. The client can never approve."""
    from sureloop.mcp import as_server

    loaded = load_agent(agent, model=model, store=store, trace=trace, trace_content=trace_content)
    # The client chose this folder, so the person who decides must be told where the store is.
    flags = ["--store", loaded.store.place] if isinstance(loaded.store, SQLiteStore) else []
    as_server(loaded, user=user_of(loaded, user), inbox=inbox, flags=flags).run()
