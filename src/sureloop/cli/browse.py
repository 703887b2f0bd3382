"""Commands that read recorded runs and change nothing."""

import gc
import os
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sureloop import UsageError, demos
from sureloop.cli import options as o
from sureloop.cli.loading import (
    agent_for,
    existing_store,
    find_run,
    is_missing,
    load_agent,
    look_up,
    recorded_spec,
    store_for,
)
from sureloop.cli.output import Part, note, say, say_answer, say_json, say_table
from sureloop.cli.status import answer_text, run_json, say_status, status_of
from sureloop.events import Status
from sureloop.lowlevel import MEMORY, Query, Summary, open_store, report_lines, run_sync

AgentFilter = Annotated[str | None, Option(metavar="NAME", help="Only this agent's.")]
UserFilter = Annotated[str | None, Option("--user", "-u", metavar="USER", help="Only this user's.")]

_STYLES = {
    "title": "bold",
    "detail": "dim",
    "done": "green",
    "in doubt": "yellow",
    "not done": "red",
}


def runs(
    status: Annotated[Status | None, Option(help="Only runs with this status.")] = None,
    agent: AgentFilter = None,
    user: UserFilter = None,
    conversation: Annotated[
        str | None, Option(metavar="ID", help="Only this conversation's.")
    ] = None,
    children: Annotated[bool, Option("--children", help="List child runs too.")] = False,
    limit: Annotated[
        int, Option("--limit", "-n", min=1, max=10**9, metavar="N", help="How many to list.")
    ] = 20,
    offset: Annotated[int, Option(min=0, max=10**9, metavar="N", help="How many to skip.")] = 0,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """List runs, newest first."""
    opened = existing_store(store) if store else open_store()
    query = Query(
        status=status,
        agent=agent,
        user=user,
        conversation=conversation,
        top_level=not children,
        limit=limit + 1,
        offset=offset,
    )
    found = [] if is_missing(opened) else run_sync(opened.find(query))
    if as_json:
        say_json(found[:limit])
    elif found:
        say_table(
            ("RUN", "STARTED", "AGENT", "USER", "STATUS", "REQUEST"), map(_row, found[:limit])
        )
        if found[limit:]:
            note((f"There are more. For the next ones, add --offset {offset + limit}.", "dim"))
    else:
        filtered = status or agent or user or conversation or offset
        note(f"No {'such ' if filtered else ''}runs in {opened.place}.")


def _row(run: Summary) -> list[Part]:
    age = time.time() - run.created
    started = time.strftime("%H:%M" if age < 43_200 else "%Y-%m-%d", time.localtime(run.created))
    status = status_of(run)
    if run.pending and run.status == "cancelled":
        status = "cancelled (in doubt)", "yellow"
    return [run.id, (started, "dim"), run.agent, run.user or "-", status, run.text]


def show(run: o.RunArg, store: o.StoreOpt = None, as_json: o.JsonOpt = False) -> None:
    """Show every step of a run, and what was and was not done."""
    found = look_up(existing_store(store), run)
    if as_json:
        return say_json(run_json(found.run))
    for kind, text in list(report_lines(found.run))[:-1]:
        if kind != "advice":  # The advice is Python code, and we print commands instead.
            say((text, _STYLES.get(kind, "")))
    if found.run.status == "done":
        say(("Answer: ", "bold"), end="")
        return say_answer(answer_text(found.run))
    say()
    return say_status(found.run, found.commands(), sys.stdout)


def report(
    agent: AgentFilter = None,
    user: UserFilter = None,
    since: Annotated[datetime | None, Option(metavar="DATE", help="From this date on.")] = None,
    until: Annotated[datetime | None, Option(metavar="DATE", help="Before this date.")] = None,
    limit: Annotated[
        int | None, Option(min=1, max=10**9, help="Only this many of the newest runs.")
    ] = None,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """Group runs by status, tool and outcome, to show what recurs."""
    from sureloop.cli.tables import say_patterns
    from sureloop.evals import find_patterns

    try:
        start, end = (moment.timestamp() if moment else None for moment in (since, until))
    except (ValueError, OverflowError):
        raise UsageError("That date is out of range. Give one such as 2026-01-31.") from None
    query = Query(agent=agent, user=user, since=start, until=end, limit=limit)
    gc.disable()  # Summaries hold no cycles, and collecting would take half of the time.
    patterns = run_sync(find_patterns(existing_store(store), query))
    if as_json:
        say_json(patterns)
    else:
        say_patterns(patterns)


def export(
    run: o.RunArg,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write to a new file.")
    ] = None,
    store: o.StoreOpt = None,
) -> None:
    """Write a run as JSON Lines, which replay accepts."""
    from sureloop.testing import export_sync

    opened = existing_store(store)
    text = export_sync(opened, find_run(opened, run))
    if output is None:
        if sys.stdout.isatty():
            say(text, end="")
        else:
            sys.stdout.buffer.write(text.encode())
        return
    try:
        with open(output, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another path.") from None
    note(f"Wrote {output}. It contains everything that was said in the run.")


def replay(
    source: Annotated[
        str, Argument(metavar="RUN|FILE", help="A run's id or prefix, or an exported file.")
    ],
    spec: o.AgentOpt = None,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """Check today's code against a recorded run."""
    from sureloop.testing import replay_sync
    from sureloop.testing.exports import from_file

    if source.endswith(".jsonl") or os.path.isfile(source):
        recording = from_file(Path(source))
        started = recording.runs[recording.run_id].started
        # A file may come from anywhere, so it never chooses code to import or servers to start.
        if not spec and not demos.parse(spec := recorded_spec(started.origin)):
            raise UsageError("Name the agent to replay this file with, as in --agent agent.py.")
        result = replay_sync(load_agent(spec, model="", store=MEMORY, quiet=True), Path(source))
    else:
        found = look_up(store_for(store, spec), source)
        result = replay_sync(agent_for(found.origin, found.store, spec), found.root.id)
    if as_json:
        say_json({"ok": result.ok, **vars(result)})
    else:
        say((str(result), "green" if result.ok else "red"))
    raise typer.Exit(o.Exit.DONE if result.ok else o.Exit.CHECK_FAILED)
