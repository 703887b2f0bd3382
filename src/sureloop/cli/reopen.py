"""Finding a recorded run again, and the agent that it was started with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sureloop import Agent, Run, UnknownRun, UsageError
from sureloop.cli.agents import existing_store, load_agent
from sureloop.cli.loading import read_env
from sureloop.cli.options import Backend
from sureloop.cli.output import note
from sureloop.cli.standing import Commands
from sureloop.demos import Options
from sureloop.events import Started
from sureloop.lowlevel import Query, Store, read_run, run_sync
from sureloop.text import is_id


@dataclass(frozen=True)
class Found:
    store: Store
    run: Run[Any]  # The one that was named.
    root: Run[Any]  # Itself, or the top of its tree. Only that run's agent can drive it.

    @property
    def origin(self) -> Mapping[str, str]:
        started = self.root.events[0]
        assert isinstance(started, Started)
        return started.origin

    def commands(self) -> Commands:
        return Commands(self.store, [] if "folder" in self.origin else ["--agent", "AGENT"])


def store_for(store: str | None, spec: str | None) -> Store:
    """The store to look in. An agent that was named may have one of its own."""
    if spec and not store:
        return existing_store(load_agent(spec, model="", quiet=True).store)
    return existing_store(store)


def find_run(store: Store, prefix: str) -> str:
    """The id of the one run whose id is `prefix`, or starts with it."""
    if is_id(prefix) and run_sync(store.read(prefix)):
        return prefix
    found = run_sync(store.find(Query(prefix=prefix, limit=4)))
    if not found:
        raise UnknownRun(f"There is no run {prefix!r} in {store.place}. See `sureloop runs`.")
    if len(found) > 1:
        ids = ", ".join(run.id for run in found[:3]) + (", ..." if found[3:] else "")
        raise UsageError(f"Several runs start with {prefix!r}: {ids}. Give more of the id.")
    return found[0].id


def look_up(store: Store, prefix: str) -> Found:
    run = root = run_sync(read_run(store, find_run(store, prefix)))
    while root.parent:
        root = run_sync(read_run(store, root.parent))
    return Found(store, run, root)


def agent_for(
    origin: Mapping[str, str],
    store: Store | str,
    spec: str | None,
    *,
    model: str | None = None,
    trace: Backend | None = None,
    trace_content: bool = False,
) -> Agent[Any]:
    """The agent as a command loaded it for a run, but for what is given here."""
    if spec is None:
        if "folder" not in origin:
            raise UsageError(
                "This run was started from Python code. "
                "Name its agent, as in --agent file.py:agent or --agent module:agent."
            )
        _enter(origin["folder"])
    return load_agent(
        spec or origin.get("agent") or None,
        model=model or origin.get("model"),
        store=store,
        mcp=Path(origin["mcp"]) if "mcp" in origin else None,
        trace=trace,
        trace_content=trace_content,
        options=Options(faults="faults" in origin, writes="writes" in origin),
        quiet=True,
    )


def _enter(folder: str) -> None:
    """Work where the run began, so that a tool's relative paths mean what they meant then."""
    if os.path.isdir(folder) and not os.path.samefile(folder, "."):
        note((f"Working in {folder}, where the run was started.", "dim"))
        os.chdir(folder)
        read_env()
