"""Commands that look after a store."""

import contextlib
import os
import shlex
import signal
import sys
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer
from typer import Argument

from sureloop import Agent, Run, SureloopError, UsageError, clock, demos
from sureloop.cli import options as o
from sureloop.cli.loading import (
    agent_for,
    existing_store,
    is_missing,
    load_agent,
    look_up,
)
from sureloop.cli.output import can_ask, choose, note, one_line, say, say_error, say_json
from sureloop.cli.status import Commands, exit_code, run_json, say_status
from sureloop.lowlevel import Query, Store, open_store, recover_runs, run_sync

_PLACE = "A SQLite path or a postgresql:// URL."
_ORIGIN_KEYS = ("agent", "folder", "model", "mcp", *demos.VARIANTS)  # What `agent_for` reads.


@dataclass
class _Group:
    """Top-level runs whose agent is loaded in the same way."""

    origin: dict[str, str]
    ids: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"run {min(self.ids)}" + (f" and {len(self.ids) - 1} more" * (len(self.ids) > 1))


def recover(
    spec: Annotated[
        str | None,
        Argument(metavar="AGENT", help="Only its runs. Needed for those started from Python."),
    ] = None,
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
    folders = [group.origin["folder"] for group in groups if "folder" in group.origin]
    home = os.getcwd() if os.getcwd() in folders else next(iter(folders), "")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that started writes finish.
    for group in groups:
        try:
            if not spec:
                _check_reachable(group.origin.get("folder"), home, opened)
            agent = agent_for(group.origin, opened, spec, **given)
            with contextlib.redirect_stdout(sys.stderr):
                runs += run_sync(_resume(agent, group.ids, problems))
        except SureloopError as error:
            problems.append(f"Could not resume {group}. {error}")
        except KeyboardInterrupt:
            note("\nInterrupted. Nothing is lost: run the same command to continue.")
            raise
    if as_json:
        say_json([run_json(run) for run in runs])
    else:
        for run in runs:
            say_status(run, commands, sys.stdout)
        say(f"Resumed {len(runs)} run{'s' * (len(runs) != 1)}.")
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
    for run in run_sync(store.find(Query(due=clock.now()))):
        try:
            found = look_up(store, run.id)
        except SureloopError as error:
            problems.append(str(error))
            continue
        name = found.root.agent
        if agent in (None, name) and not name.startswith("eval:"):  # A trial's world is gone.
            origin = {key: found.origin[key] for key in _ORIGIN_KEYS if key in found.origin}
            groups.setdefault((name, *origin.items()), _Group(origin)).ids.add(found.root.id)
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
        if choose("Delete it permanently?", "yes", "no") != "yes":
            return note("It was kept.")
    found.bare_agent().delete_sync(target.id)
    return say_json({"deleted": target.id}) if as_json else say(f"Deleted run {target.id}.")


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
    raise typer.Exit(o.Exit.CHECK_FAILED if copied.clashes else o.Exit.DONE)
