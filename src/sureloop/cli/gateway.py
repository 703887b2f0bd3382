"""`sureloop gateway`: approvals and the journal for the MCP servers of any client."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sureloop import UsageError
from sureloop.cli import options as o
from sureloop.cli.loading import load_agent, notifying, read_env, store_flags, traced
from sureloop.lowlevel import open_store, run_sync
from sureloop.text import digest, require_id

MAX_WAIT_SECONDS = 86_400


def gateway(
    file: Annotated[
        Path, Argument(metavar="FILE", help="An mcpServers JSON file.", show_default=False)
    ],
    wait: Annotated[
        float, Option(metavar="SECONDS", help="How long a write waits for a decision.")
    ] = 25,
    store: o.StoreOpt = None,
    user: o.UserOpt = None,
    conversation: o.ConversationOpt = None,
    notify: o.NotifyOpt = None,
    console: o.ConsoleOpt = None,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
) -> None:
    """Offer a file's MCP servers to a client over stdio, with approvals for writes.

    It works in the file's folder. The client can never approve.
    """
    from sureloop.mcp.gateway import Gateway

    if not 0 <= wait <= MAX_WAIT_SECONDS:
        raise UsageError(f"--wait is a number of seconds, from 0 to {MAX_WAIT_SECONDS:,}.")
    if user is not None:
        require_id("--user", user)
    file = file.expanduser().absolute()
    if not file.is_file():
        raise UsageError(f"There is no file {file}. Give its full path.")
    opened = open_store(store) if store else None
    os.chdir(file.parent)  # A client starts its servers in any folder, often the root.
    read_env()
    agent = load_agent(None, model="", store=opened, mcp=file, quiet=True)
    agent = traced(agent, trace, trace_content)
    # The options were read before this folder's `.env`, which may set the variable too.
    urls = notify or os.environ.get("SURELOOP_NOTIFY", "").split()
    (agent,) = notifying([agent], urls, console)
    if conversation is None:  # It outlasts the process, as the client's own conversation may.
        conversation = f"gateway-{digest(str(file.resolve()), user)[:12]}"
    require_id("--conversation", conversation)
    flags = store_flags(agent.store)
    served = Gateway(
        agent, conversation=conversation, user=user, wait=wait, inbox=console, flags=flags
    )
    run_sync(served.serve_stdio())
