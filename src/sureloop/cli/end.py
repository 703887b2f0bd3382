"""Ending runs: `cancel` and `delete`."""

import sys
from typing import Annotated, Any

from typer import Option

from sureloop import Agent, UsageError
from sureloop.cli import options as o
from sureloop.cli.agents import existing_store, traced
from sureloop.cli.asking import can_ask, choose
from sureloop.cli.output import note, one_line, say, say_json
from sureloop.cli.reopen import Found, look_up
from sureloop.cli.standing import run_json, say_standing
from sureloop.models import Planner


def cancel(
    run: o.RunArg,
    by: o.ByOpt = None,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
) -> None:
    """End a run. A write that has started finishes."""
    found = look_up(existing_store(store), run)
    agent = traced(_namesake(found), trace, trace_content)
    result = agent.cancel_sync(found.run.id, by=o.login() if by is None else by)
    if result.status == "done":
        raise UsageError(f"Run {result.id} is already done, so there is nothing to cancel.")
    if as_json:
        say_json(run_json(result))
    else:
        say_standing(result, found.commands(), sys.stdout)


def delete(
    run: o.RunArg,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """Erase a run that has ended, with its children."""
    found = look_up(existing_store(store), run)
    target = found.run
    if target.status in ("done", "cancelled") and can_ask() and not (yes or as_json):
        note(f"Run {target.id} of {target.agent}: {one_line(target.text, 200)}")
        if choose("Erase it for good?", "yes", "no") != "yes":
            return note("It was kept.")
    _namesake(found).delete_sync(target.id)
    return say_json({"deleted": target.id}) if as_json else say(f"Deleted run {target.id}.")


def _namesake(found: Found) -> Agent[Any]:
    """An agent with only the right name. Ending a run must work even if its code is broken."""
    return Agent(found.run.agent, model=Planner(lambda _: ""), store=found.store)
