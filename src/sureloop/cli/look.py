"""Reading the store: `runs` and `show`. Neither loads an agent."""

import sys
import time
from typing import Annotated

from typer import Option

from sureloop.cli import options as o
from sureloop.cli.agents import existing_store, is_missing
from sureloop.cli.output import Part, note, say, say_answer, say_json, say_table
from sureloop.cli.reopen import look_up
from sureloop.cli.standing import answer_text, run_json, say_standing, status_of
from sureloop.events import Status
from sureloop.lowlevel import Query, Summary, open_store, report_lines, run_sync

_STYLES = {
    "title": "bold",
    "detail": "dim",
    "done": "green",
    "in doubt": "yellow",
    "not done": "red",
}


def runs(
    status: Annotated[Status | None, Option(help="Only runs with this status.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's.")] = None,
    user: Annotated[
        str | None, Option("--user", "-u", metavar="USER", help="Only this user's.")
    ] = None,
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
        if kind != "advice":  # That is Python. Here, commands take its place.
            say((text, _STYLES.get(kind, "")))
    if found.run.status == "done":
        say(("Answer: ", "bold"), end="")
        return say_answer(answer_text(found.run))
    say()
    return say_standing(found.run, found.commands(), sys.stdout)
