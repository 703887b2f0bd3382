"""A recorded run as a regression test: `export` and `replay`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sureloop import UsageError, demos
from sureloop.cli import options as o
from sureloop.cli.agents import existing_store
from sureloop.cli.output import note, say, say_json
from sureloop.cli.reopen import agent_for, find_run, look_up, store_for
from sureloop.lowlevel import MEMORY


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
    note(f"Wrote {output}. It holds all that was said in the run.")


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
        origin = {key: started.origin[key] for key in ("faults", "writes") if key in started.origin}
        name = started.origin.get("agent")
        if not spec and name not in demos.NAMES:
            raise UsageError("Name the agent to replay this file with, as in --agent agent.py.")
        result = replay_sync(agent_for(origin | {"model": ""}, MEMORY, spec or name), Path(source))
    else:
        found = look_up(store_for(store, spec), source)
        result = replay_sync(agent_for(found.origin, found.store, spec), found.root.id)
    if as_json:
        say_json({"ok": result.ok, **vars(result)})
    else:
        say((str(result), "green" if result.ok else "red"))
    raise typer.Exit(o.Exit.DONE if result.ok else o.Exit.DIFFERS)
