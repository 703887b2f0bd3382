"""Commands that look after a store."""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sureloop import Agent, Run, SureloopError, UsageError, clock, demos, lowlevel
from sureloop.cli import options as o
from sureloop.cli.loading import (
    agent_for,
    existing_store,
    is_missing,
    load_agent,
    look_up,
    notifying,
)
from sureloop.cli.output import (
    can_ask,
    confirm,
    count,
    note,
    one_line,
    say,
    say_error,
    say_json,
)
from sureloop.cli.status import Commands, exit_code, run_json, say_status
from sureloop.lowlevel import Query, Store, open_store, prune_runs, recover_runs, run_sync

_PLACE = "A SQLite path or a postgresql:// URL."
_ORIGIN_KEYS = ("agent", "folder", "model", "mcp", *demos.VARIANTS)  # What `agent_for` reads.


@dataclass
class _Group:
    """Top-level runs whose agent is loaded in the same way."""

    origin: dict[str, str]
    ids: set[str] = field(default_factory=set)  # These need a driver,
    unnotified: set[str] = field(default_factory=set)  # and these only a notification.

    def __str__(self) -> str:
        first, *more = sorted(self.ids | self.unnotified)
        return f"run {first}" + (f" and {len(more)} more" if more else "")


def recover(
    spec: Annotated[
        str | None,
        Argument(metavar="AGENT", help="Only its runs. Needed for those started from Python."),
    ] = None,
    notify: o.NotifyOpt = None,
    console: o.ConsoleOpt = None,
    model: o.ModelOpt = None,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
) -> None:
    """Resume every run that a crash or a shutdown left unfinished."""
    opened = existing_store(store) if store else None
    named = load_agent(spec, model="", store=opened, quiet=True) if spec else None
    opened = named.store if named else opened or open_store()
    given: dict[str, Any] = {"model": model, "trace": trace, "trace_content": trace_content}
    commands = Commands(opened, o.flags(agent=spec, **given))
    runs: list[Run[Any]] = []
    problems: list[str] = []
    groups = [] if is_missing(opened) else _due(opened, named.name if named else None, problems)
    needy = [group for group in groups if group.ids] or groups
    folders = [group.origin["folder"] for group in needy if "folder" in group.origin]
    home = os.getcwd() if os.getcwd() in folders else next(iter(folders), "")
    for group in groups:
        try:
            if not spec:
                _check_reachable(group.origin.get("folder"), home, opened)
            [agent] = notifying([agent_for(group.origin, opened, spec, **given)], notify, console)
            ids = group.ids | (group.unnotified if agent.on_pending else set())
            with contextlib.redirect_stdout(sys.stderr):
                runs += run_sync(_resume(agent, ids, problems))
        except SureloopError as error:
            if group.ids or notify:  # Otherwise nothing says that a notification was ever wanted.
                problems.append(f"Could not resume {group}. {error}")
        except KeyboardInterrupt:
            note("\nInterrupted. Nothing is lost: run the same command to continue.")
            raise
    if as_json:
        say_json([run_json(run) for run in runs])
    else:
        for run in runs:
            say_status(run, commands, sys.stdout)
        say(f"Resumed {count(len(runs), 'run')}.")
    for problem in problems:
        say_error(problem)
    raise typer.Exit(o.Exit.USAGE if problems else max(map(exit_code, runs), default=o.Exit.DONE))


def _check_reachable(folder: str | None, home: str, store: Store) -> None:
    if folder is None:
        raise UsageError("It began in Python code. Name its agent: sureloop recover AGENT")
    # Two projects may each have a tools.py, and one process cannot import both.
    if folder != home and os.path.isdir(folder):
        there = f"cd {shlex.quote(folder)} && sureloop recover --store {shlex.quote(store.place)}"
        raise UsageError(f"It began in another folder. Recover it there: {there}")


def _due(store: Store, agent: str | None, problems: list[str]) -> list[_Group]:
    groups: dict[object, _Group] = {}
    due = {run.id for run in run_sync(store.find(Query(due=clock.now())))}
    unnotified = run_sync(store.find(Query(notify=clock.now(), agent=agent, top_level=True)))
    for run_id in sorted(due.union(run.id for run in unnotified)):
        try:
            found = look_up(store, run_id)
        except SureloopError as error:
            problems.append(str(error))
            continue
        name = found.root.agent
        if agent in (None, name):
            origin = {key: found.origin[key] for key in _ORIGIN_KEYS if key in found.origin}
            group = groups.setdefault((name, *origin.items()), _Group(origin))
            (group.ids if run_id in due else group.unnotified).add(found.root.id)
    return list(groups.values())


async def _resume(agent: Agent[Any], ids: set[str], problems: list[str]) -> list[Run[Any]]:
    def failed(run_id: str, error: SureloopError) -> None:
        problems.append(f"Could not resume run {run_id}. {error}")

    await agent.due()  # This also passes on what a child could not tell its parent.
    return await recover_runs(agent, sorted(ids), failed)


def delete(
    run: o.RunArg,
    yes: o.ConfirmedOpt = False,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """Delete a run that has ended, with its children."""
    found = look_up(existing_store(store), run)
    target = found.run
    if target.status in ("done", "cancelled") and can_ask() and not (yes or as_json):
        note(f"Run {target.id} of {target.agent}: {one_line(target.text, 200)}")
        if not confirm("Delete it permanently?"):
            return note("It was kept.")
    found.bare_agent().delete_sync(target.id)
    return say_json({"deleted": target.id}) if as_json else say(f"Deleted run {target.id}.")


def prune(
    before: Annotated[
        datetime | None, Option(metavar="DATE", help="Only runs that ended before this date.")
    ] = None,
    user: o.UserFilter = None,
    agent: o.AgentFilter = None,
    yes: o.ConfirmedOpt = False,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """Delete many runs that have ended. It says how many, and asks first."""
    if before is None and user is None:
        raise UsageError("Give --before DATE, --user USER or both.")
    # Runs that end while the question is open are not part of what was agreed to.
    until = min(when for when in (o.unix_time(before), clock.now()) if when is not None)
    opened = existing_store(store)
    matching = run_sync(opened.find(Query(agent=agent, user=user, until=until, top_level=True)))
    agents = [Agent(name, store=opened) for name in sorted({run.agent for run in matching})]
    counts = {each: run_sync(prune_runs(each, until, user, dry_run=True)) for each in agents}
    if listed := [f"{count(number, 'run')} of {a.name}" for a, number in counts.items() if number]:
        note(f"This deletes {', '.join(listed)} from {opened.place}, with children and files.")
        if not yes and (as_json or not can_ask()):
            raise UsageError("Nothing was deleted. To go ahead, add --yes.")
        if not (yes or confirm("Delete them permanently?")):
            return note("They were kept.")
    deleted = sum(each.prune_sync(before=until, user=user) for each in agents if counts[each])
    if kept := len(matching) - deleted:
        note(f"Kept {count(kept, 'run')}: still open at that time, or with a write in doubt.")
    return say_json({"deleted": deleted}) if as_json else say(f"Deleted {count(deleted, 'run')}.")


def backup(
    file: Annotated[Path, Argument(metavar="FILE", help="A new SQLite file.", show_default=False)],
    store: o.StoreOpt = None,
) -> None:
    """Back the store up. This is safe while it is in use."""
    open_runs = run_sync(lowlevel.backup(existing_store(store), file))
    say(f"Wrote {file}, with {count(open_runs, 'open run')}.")
    if open_runs:
        note("In the backup, open runs stay stopped until resumed, and their writes are in doubt.")


def copy(
    source: Annotated[str, Argument(metavar="FROM", help=_PLACE, show_default=False)],
    target: Annotated[str, Argument(metavar="TO", help=_PLACE, show_default=False)],
) -> None:
    """Copy everything to another store, and hand the open runs over to it."""
    if not (source and target) or target == ":memory:":
        raise UsageError("FROM and TO must each be a SQLite path or a postgresql:// URL.")
    old, new = existing_store(source), open_store(target)
    copied = run_sync(lowlevel.copy(old, new))
    statuses = ", ".join(f"{number} {status}" for status, number in copied.runs.most_common())
    say(f"Runs copied to {new.place}: {statuses or 'none'}.")
    for what, number in {"Runs already there": copied.present, "Records": copied.records}.items():
        if number:
            say(f"{what}: {number}.")
    if copied.handed_over:
        moved = count(copied.handed_over, "open run")
        say(f"{moved} handed over: {old.place} can no longer drive or decide them.")
    for run_id in copied.clashes:
        note(f"Run {run_id} was left out: the target has other events under that id.")
    raise typer.Exit(o.Exit.CHECK_FAILED if copied.clashes else o.Exit.DONE)
