"""Commands that serve agents to others: `serve`, `mcp`, `worker`, and `submit` for workers."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from sureloop import Agent, UsageError, demos
from sureloop.cli import options as o
from sureloop.cli.loading import (
    AgentOptions,
    demo_of,
    existing_store,
    load_agent,
    notifying,
    store_flags,
    user_of,
)
from sureloop.cli.output import note, say, say_json
from sureloop.cli.session import Session
from sureloop.cli.status import Commands, run_json
from sureloop.errors import needs_extra
from sureloop.lowlevel import background_loop, run_sync

HOST, PORT = "127.0.0.1", 8421
REQUEST_GRACE_SECONDS = 5
DEMO_CALLBACK_SECONDS = 3

TemporalOpt = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Also TEMPORAL_ADDRESS. By default localhost:7233."),
]
QueueOpt = Annotated[
    str, Option(metavar="NAME", help="Separates fleets that share a Temporal namespace.")
]


def serve(
    agents: Annotated[
        list[str] | None,
        Argument(metavar="AGENT", help=f"{o.AGENT_HELP} With none, it only shows runs."),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = HOST,
    port: o.PortOpt = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name that browsers reach it by.")
    ] = None,
    user: Annotated[
        str | None,
        Option("--user", "-u", metavar="USER", help="Who starts runs and decides in the console."),
    ] = None,
    no_drive: Annotated[
        bool, Option("--no-drive", help="Leave the driving of runs to workers.")
    ] = False,
    notify: o.NotifyOpt = None,
    console: o.ConsoleOpt = None,
    *,
    given: AgentOptions,
) -> None:
    """Open the web console and the HTTP API.

    It prints a link that holds a new token. Set SURELOOP_TOKEN to keep one across restarts.
    Set SURELOOP_CALLBACK_TOKEN to let a service complete deferred calls at /api/complete.
    """
    specs: list[str | None] = [*dict.fromkeys(agents)] if agents else [None] if given.mcp else []
    if not specs and (no_drive or given != AgentOptions(store=given.store)):
        raise UsageError(
            "With no AGENT the console only shows runs. Name one, or drop that option."
        )
    loaded = [given.load(spec, quiet=spec != specs[0]) for spec in specs]
    options: dict[str, Any] = {
        "user": user,
        "drive": not no_drive,
        "notify": notify,
        "public_url": console,
    }
    serve_agents(loaded, given.store, host, port, allow_host or (), **options)


def serve_agents(
    agents: Sequence[Agent[Any]],
    store: str | None = None,
    host: str = HOST,
    port: int | None = None,
    hosts: Sequence[str] = (),
    *,
    user: str | None = None,
    drive: bool = True,
    notify: Sequence[str] | None = None,
    public_url: str | None = None,
) -> None:
    """Serve until Ctrl-C or SIGTERM, and return once started writes have finished."""
    with needs_extra("console"):
        import uvicorn

    from sureloop.console import Console

    opened = agents[0].store if agents else existing_store(store)
    run_sync(opened.connect())
    first = next(filter(None, map(demo_of, agents)), None)
    with listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        name = "localhost" if address.is_unspecified else f"[{host}]" if ":" in host else host
        agents = notifying(agents, notify, public_url or f"http://{name}:{port}")
        console = Console(
            *agents,
            store=opened if store or not agents else None,
            token=os.environ.get("SURELOOP_TOKEN") or None,
            callback_token=os.environ.get("SURELOOP_CALLBACK_TOKEN") or None,
            operator=user or (first.user if first else o.login()),
            hosts=[host, *hosts],
            examples=first.requests(demos.Options()) if first and len(agents) == 1 else (),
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
            # Uvicorn raises the signal again as it ends, which would skip closing the store.
            signal.signal(number, server.handle_exit)
        what = ", ".join(agent.name for agent in agents) or "a read-only view"
        note((f"Serving {what} on {opened.place}. Ctrl-C stops it.", "dim"))
        if not address.is_loopback:
            note(("Other machines can reach this, over plain HTTP. Put TLS in front.", "yellow"))
        say((f"http://{name}:{port}/?token={quote(console.token or '', safe='')}", "bold"))
        for agent in agents:
            if drive and (demo := demo_of(agent)):
                asyncio.run_coroutine_threadsafe(_play_services(demo, agent), background_loop())
        server.run([listener])


async def _play_services(demo: demos.Demo, agent: Agent[Any]) -> None:
    """A demo has no real bank to call back, so the server plays that part too."""
    while True:
        await asyncio.sleep(DEMO_CALLBACK_SECONDS)
        await demo.deliver_results(agent)


def listen(host: str, port: int | None) -> socket.socket:
    """Bound before the link is printed, so that the link works at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, PORT if port is None else port), family=family)
    except TypeError:  # How a socket refuses a name that it cannot encode.
        raise UsageError(f"{host!r} is not a host name. Choose another --host.") from None
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        why = str(error.strerror).partition(" (while")[0]
        raise UsageError(f"Cannot listen there: {why}. Choose another --host or --port.") from None
    # asyncio sets this only on sockets that it creates. Without it, each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def mcp(
    agent: o.AgentArg,
    model: o.ModelOpt = None,
    store: o.StoreOpt = None,
    user: o.UserOpt = None,
    inbox: Annotated[
        str | None, Option(metavar="URL", help="The console's address, to name to the client.")
    ] = None,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
) -> None:
    """Offer an agent to an MCP client over stdio. The client can never approve."""
    from sureloop.mcp import as_server

    loaded = load_agent(agent, model=model, store=store, trace=trace, trace_content=trace_content)
    flags = store_flags(loaded.store)
    end_input_on_signal()
    as_server(loaded, user=user_of(loaded, user), inbox=inbox, flags=flags).run()


def end_input_on_signal() -> None:
    """Make Ctrl-C and SIGTERM end standard input, which shuts a stdio server down in good order.

    The MCP SDK cannot cancel its read of standard input, so the process would otherwise hang.
    """
    source, (ours, theirs) = os.dup(0), socket.socketpair()
    with theirs:
        os.dup2(theirs.fileno(), 0)

    def relay() -> None:
        with contextlib.suppress(OSError), ours:
            while data := os.read(source, 65536):
                ours.sendall(data)

    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for a write.
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_WR)

    threading.Thread(target=relay, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, end)


def worker(
    specs: Annotated[list[str], Argument(metavar="AGENT", help=o.AGENT_HELP)],
    temporal: TemporalOpt = None,
    queue: QueueOpt = "sureloop",
    at_once: Annotated[
        int, Option(min=1, metavar="N", help="Runs at a time for each agent.")
    ] = 200,
    notify: o.NotifyOpt = None,
    console: o.ConsoleOpt = None,
    *,
    given: AgentOptions,
) -> None:
    """Drive the runs that Temporal hands out, until stopped."""
    from sureloop.temporal import Fleet

    agents = notifying([given.load(spec) for spec in specs], notify, console)

    def ready() -> None:
        for agent in agents:
            note(f"Working for {agent.name} on {agent.store.place}.")

    async def work() -> None:
        loop, fleet = asyncio.get_running_loop(), Fleet(temporal, queue=queue)
        working = asyncio.create_task(fleet.work(*agents, at_once=at_once, ready=ready))
        signals = signal.SIGINT, signal.SIGTERM

        def stop() -> None:
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            note("Stopping once started writes have finished. A second signal does not wait.")
            working.cancel()

        for number in signals:
            loop.add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await working

    asyncio.run(work())


def submit(
    spec: o.AgentArg,
    text: Annotated[str, Argument(help="The request.", show_default=False)],
    wait: Annotated[bool, Option("--wait", help="Wait until the run ends or waits.")] = False,
    store: o.StoreOpt = None,
    temporal: TemporalOpt = None,
    queue: QueueOpt = "sureloop",
    user: o.UserOpt = None,
    as_json: o.JsonOpt = False,
    limit: o.LimitOpt = None,
    run_id: o.RunIdOpt = None,
    files: o.FileOpt = None,
    conversation: o.ConversationOpt = None,
) -> None:
    """Record a run for a worker to drive, and print its id."""
    from sureloop.temporal import Fleet

    agent, fleet = load_agent(spec, store=store, quiet=True), Fleet(temporal, queue=queue)
    user, limits = user_of(agent, user), o.parse_limits(limit)
    run = fleet.submit_sync(
        agent,
        text,
        user=user,
        run_id=run_id,
        conversation=conversation,
        limits=limits,
        files=files or (),
    )
    if wait:
        session = Session(agent, Commands(agent.store), as_json=as_json)
        if not as_json:
            note((f"Waiting for run {run.id}. Ctrl-C leaves it to the workers.", "dim"))
        session.exit_with(session.wait_for(run.id, fleet.wait(agent, run.id)))
    if as_json:
        say_json(run_json(run))
    else:
        say(run.id)
