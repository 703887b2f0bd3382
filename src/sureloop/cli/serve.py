"""`sureloop serve`: the web console and the HTTP API."""

import errno
import ipaddress
import os
import signal
import socket
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from sureloop import Agent
from sureloop.cli import options
from sureloop.cli.agents import Setup, demo_of, existing_store
from sureloop.cli.output import note, say
from sureloop.demos import Options
from sureloop.errors import UsageError, needs_extra
from sureloop.lowlevel import run_sync

HOST, PORT = "127.0.0.1", 8421
REQUEST_GRACE_SECONDS = 5


def serve(
    agents: Annotated[
        list[str] | None,
        Argument(metavar="[AGENT]...", help=f"{options.AGENT_HELP} With none, it only shows runs."),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = HOST,
    port: Annotated[
        int | None, Option(min=0, max=65535, help=f"By default {PORT}, or else any that is free.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name that browsers reach it by.")
    ] = None,
    user: Annotated[
        str | None,
        Option("--user", "-u", metavar="USER", help="Who starts runs and decides. By default you."),
    ] = None,
    no_drive: Annotated[
        bool, Option("--no-drive", help="Leave the driving of runs to workers.")
    ] = False,
    *,
    given: Setup,
) -> None:
    """Open the web console and the HTTP API.

    It prints a link that holds a new token. Set SURELOOP_TOKEN to keep one across restarts.
    """
    specs: list[str | None] = [*dict.fromkeys(agents)] if agents else [None] if given.mcp else []
    if not specs and (no_drive or given != Setup(store=given.store)):
        raise UsageError(
            "With no AGENT the console only shows runs. Name one, or drop that option."
        )
    loaded = [given.load(spec, quiet=spec != specs[0]) for spec in specs]
    serve_agents(loaded, given.store, host, port, allow_host or (), user=user, drive=not no_drive)


def serve_agents(
    agents: Sequence[Agent[Any]],
    store: str | None = None,
    host: str = HOST,
    port: int | None = None,
    hosts: Sequence[str] = (),
    *,
    user: str | None = None,
    drive: bool = True,
) -> None:
    """Serve until Ctrl-C or SIGTERM, and return once started writes have finished."""
    with needs_extra("console"):
        import uvicorn

    from sureloop.console import Console

    opened = agents[0].store if agents else existing_store(store)
    run_sync(opened.connect())
    first = next(filter(None, map(demo_of, agents)), None)
    console = Console(
        *agents,
        store=opened if store or not agents else None,
        token=os.environ.get("SURELOOP_TOKEN") or None,
        operator=user or (first.user if first else options.login()),
        hosts=[host, *hosts],
        examples=first.requests(Options()) if first and len(agents) == 1 else (),
        drive=drive,
    )
    config = uvicorn.Config(
        console,
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,  # It would hold the token.
        timeout_graceful_shutdown=REQUEST_GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):
        # Uvicorn raises the signal again at its end, which would skip what is flushed at exit.
        signal.signal(number, server.handle_exit)
    with listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        name = "localhost" if address.is_unspecified else f"[{host}]" if ":" in host else host
        what = ", ".join(agent.name for agent in agents) or "a read-only view"
        note((f"Serving {what} on {opened.place}. Ctrl-C stops it.", "dim"))
        if not address.is_loopback:
            note(("Other machines can reach this, over plain HTTP. Put TLS in front.", "yellow"))
        say((f"http://{name}:{port}/?token={quote(console.token or '', safe='')}", "bold"))
        server.run([listener])


def listen(host: str, port: int | None) -> socket.socket:
    """Bound before the link is printed, so that the link works at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, PORT if port is None else port), family=family)
    except TypeError:  # How a socket refuses a name that it cannot encode.
        raise UsageError(f"{host!r} is no host name. Choose another --host.") from None
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        why = str(error.strerror).partition(" (while")[0]
        raise UsageError(f"Cannot listen there: {why}. Choose another --host or --port.") from None
    # asyncio sets this only on sockets of its own making. Without it, each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
