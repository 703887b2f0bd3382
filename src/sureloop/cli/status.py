"""Showing a run's status: what it waits for, and the commands that continue it."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from sureloop import Run, clock
from sureloop.cli.options import Exit
from sureloop.cli.output import one_line, say, say_wrapped
from sureloop.events import Pending
from sureloop.lowlevel import (
    DEFAULT_PATH,
    MEMORY,
    SQLiteStore,
    Store,
    Summary,
    open_store,
    values_of,
)
from sureloop.text import as_text, dumps

COLOURS = {
    "done": "green",
    "waiting": "yellow",
    "running": "cyan",
    "stopped": "red",
    "failed": "red",
    "cancelled": "dim",
}
_HEADINGS = {
    "approval": "needs approval",
    "unknown_outcome": "is in doubt",
    "handoff": "asks for a person",
}


class Commands:
    """Command lines that work when pasted into the shell that this command was typed in."""

    def __init__(self, store: Store, flags: Sequence[str] = ()) -> None:
        self.possible = store.place != MEMORY  # No later command can open a store in memory.
        self.flags = list(flags)  # What a command that drives needs besides the store.
        self._program = program()
        self._store = [] if _is_default(store) else ["--store", store.place]

    def line(self, verb: str, *arguments: str, options: Sequence[str] = ()) -> str:
        options = [*options, *([] if verb in ("show", "runs") else self.flags), *self._store]
        dashed = any(argument.startswith("-") for argument in arguments)
        rest = [*options, "--", *arguments] if dashed else [*arguments, *options]
        return shlex.join([self._program, verb, *rest])

    def to_decide(self, run: Run[Any], item: Pending) -> list[str]:
        ids = run.id, item.id
        if item.expired:
            return [self.line("resume", run.id)]
        if item.kind == "approval":
            return [self.line("approve", *ids), self.line("reject", *ids)]
        if item.kind == "handoff":
            return [self.line("answer", *ids, "YOUR ANSWER")]
        return [self.line("settle", *ids, options=[f]) for f in ("--happened", "--did-not-happen")]

    def to_resume(self, run: Run[Any]) -> str:
        options = []
        if run.status == "stopped" and run.reason:
            options = ["--limit", f"{run.reason}={getattr(run.limits, run.reason) * 2}"]
        return self.line("resume", run.id, options=options)


def program() -> str:
    """What to type for `sureloop` in this folder."""
    script = Path(sys.executable).with_name("sureloop")
    # make and uv put the command on PATH only while they run.
    temporary = "MAKELEVEL" in os.environ or "UV_RUN_RECURSION_DEPTH" in os.environ
    if not script.exists() or (shutil.which("sureloop") and not temporary):
        return "sureloop"
    return str(script.relative_to(Path.cwd()) if Path.cwd() in script.parents[1:] else script)


def _is_default(store: Store) -> bool:
    # SURELOOP_STORE may be set for this command only, so we rely on it just to hide a password.
    usual = not isinstance(store, SQLiteStore) or store.place == os.path.realpath(DEFAULT_PATH)
    return usual and store.place == open_store().place


def exit_code(run: Run[Any]) -> Exit:
    if run.status in ("waiting", "running"):
        return Exit.WAITING
    return Exit.DONE if run.status == "done" else Exit.HALTED


def status_of(run: Run[Any] | Summary) -> tuple[str, str]:
    """The status and its reason, with their colour."""
    return run.status + (f" ({run.reason})" if run.reason else ""), COLOURS[run.status]


def run_json(run: Run[Any]) -> dict[str, Any]:
    """The run under the names that it has in Python."""
    data = {name: value for name, value in vars(run).items() if name != "earlier"}
    events = [{"type": event.type, **values_of(event)} for event in run.events]
    return data | {"events": events, "children": [run_json(child) for child in run.children]}


def answer_text(run: Run[Any]) -> str:
    if isinstance(run.output, str):
        return run.output.strip("\n")
    return json.dumps(json.loads(dumps(run.output)), indent=2, ensure_ascii=False)


def say_pending(run: Run[Any], item: Pending, file: TextIO) -> None:
    """Show what is to be decided. Each value is whole, and is JSON so that it is exact."""

    def row(label: str, text: str, style: str = "") -> None:
        say_wrapped((label, "dim"), (text, style), file, margin=("  │ ", "yellow"))

    notes = [f"asked by {r.agent}" for r in run.tree()[1:] if r.id == item.run_id]
    notes += [f"for {run.user}"] if run.user else []
    if item.expires_at is not None:
        left = duration(item.expires_at - clock.now())
        notes.append("expired" if item.expired else f"expires in {left}")
    say(
        ("  ┌ ", "yellow"),
        (one_line(item.tool), "bold"),
        (f" {_HEADINGS[item.kind]}", "yellow"),
        (f"  {', '.join(notes)}" if notes else "", "dim"),
        file=file,
    )
    names = {name: one_line(name) for name in item.args}
    column = min(max(map(len, names.values()), default=0), 24)
    for name, value in item.args.items():
        row(f"{names[name]:<{column}}  ", json.dumps(value, ensure_ascii=False))
    if item.text and item.text not in item.args.values():
        row("", as_text(item.text), "italic")
    if item.duplicate_of and item.kind == "approval":
        row("", f"DUPLICATE: the same as call {item.duplicate_of}, which took effect.", "bold red")


def say_status(run: Run[Any], commands: Commands, file: TextIO) -> None:
    """Say why a run is not done, and how to continue it."""
    text, colour = status_of(run)
    if run.status == "stopped" and run.reason:
        text = f"stopped at its limit, {run.reason}={getattr(run.limits, run.reason):g}"
    detail = f" {one_line(run.detail)}" if run.detail else ""
    verb = "" if run.status in ("stopped", "failed") else "is "
    say(f"Run {run.id} {verb}", (text, colour), f".{detail}", file=file)
    for item in run.pending:
        say_pending(run, item, file)
        lines = commands.to_decide(run, item) if commands.possible else []
        say(("  └ ", "yellow"), "To continue:" if lines else "", file=file)
        for line in lines:
            say((f"    {line}", "cyan"), file=file)
    if run.status in ("done", "cancelled"):
        return
    if not commands.possible:
        say("Its store was in memory, so it cannot be continued. Give --store a path.", file=file)
    elif run.status != "waiting":
        hint = _RESUME_HINTS.get(run.reason or run.status, "Its work is kept. To continue:")
        say(hint, "\n", (f"  {commands.to_resume(run)}", "cyan"), file=file)


_RESUME_HINTS = {
    "running": "If no other process is driving it:",
    "model_unavailable": "Its work is kept. To try again:",
    "model_error": "Its work is kept. Once that is fixed, or with another --model:",
}


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= size * least:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
