"""Many machines: `worker`, `submit` and `copy`."""

import asyncio
import contextlib
import signal
from typing import Annotated

import typer
from typer import Argument, Option

from sureloop import UsageError
from sureloop.cli import options as o
from sureloop.cli.agents import Setup, existing_store, load_agent, user_of
from sureloop.cli.output import note, say, say_json
from sureloop.cli.session import Session
from sureloop.cli.standing import Commands, exit_code, run_json
from sureloop.lowlevel import open_store, run_sync

TemporalOpt = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="Also TEMPORAL_ADDRESS. By default localhost:7233."),
]
QueueOpt = Annotated[
    str, Option(metavar="NAME", help="Keeps fleets apart that share a Temporal namespace.")
]
_PLACE = "A SQLite path or a postgresql:// URL."


def worker(
    specs: Annotated[list[str], Argument(metavar="AGENT...", help=o.AGENT_HELP)],
    temporal: TemporalOpt = None,
    queue: QueueOpt = "sureloop",
    at_once: Annotated[int, Option(min=1, metavar="N", help="Runs of each agent.")] = 200,
    *,
    given: Setup,
) -> None:
    """Drive the runs that Temporal hands out, until stopped."""
    from sureloop.temporal import Fleet

    agents = [given.load(spec) for spec in specs]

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
    wait: Annotated[bool, Option("--wait", help="Wait until it ends or needs a person.")] = False,
    store: o.StoreOpt = None,
    temporal: TemporalOpt = None,
    queue: QueueOpt = "sureloop",
    user: o.UserOpt = None,
    as_json: o.JsonOpt = False,
    limit: o.LimitOpt = None,
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Your own id. The same one again starts nothing.")
    ] = None,
    conversation: o.ConversationOpt = None,
) -> None:
    """Record a run for a worker to drive, and print its id."""
    from sureloop.temporal import Fleet

    agent, fleet = load_agent(spec, store=store, quiet=True), Fleet(temporal, queue=queue)
    user, limits = user_of(agent, user), o.parse_limits(limit)
    run = fleet.submit_sync(
        agent, text, user=user, run_id=run_id, conversation=conversation, limits=limits
    )
    if wait:
        session = Session(agent, Commands(agent.store), as_json=as_json)
        if not as_json:
            note((f"Waiting for run {run.id}. Ctrl-C leaves it to the workers.", "dim"))
        session.show(run := session.do(run.id, fleet.wait(agent, run.id)))
        raise typer.Exit(exit_code(run))
    if as_json:
        say_json(run_json(run))
    else:
        say(run.id)


def copy(
    source: Annotated[str, Argument(metavar="FROM", help=_PLACE, show_default=False)],
    target: Annotated[str, Argument(metavar="TO", help=_PLACE, show_default=False)],
) -> None:
    """Copy runs and eval results to another store, waiting runs included."""
    from sureloop.lowlevel import copy as copy_all

    if not (source and target) or target == ":memory:":
        raise UsageError("FROM and TO must each be a SQLite path or a postgresql:// URL.")
    old, new = existing_store(source), open_store(target)
    copied = run_sync(copy_all(old, new))
    statuses = ", ".join(f"{count} {status}" for status, count in copied.runs.most_common())
    say(f"Runs copied to {new.place}: {statuses or 'none'}.")
    for what, count in {"Runs already there": copied.present, "Records": copied.records}.items():
        if count:
            say(f"{what}: {count}.")
    if copied.runs.keys() - {"done", "cancelled"}:
        note(f"Stop using {old.place}: a run that goes on in both stores acts twice.")
    for run_id in copied.clashes:
        note(f"Run {run_id} was left out: the target has other events under that id.")
    raise typer.Exit(o.Exit.DIFFERS if copied.clashes else o.Exit.DONE)
