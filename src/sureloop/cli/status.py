"""Showing a run's status: what it waits for, and the commands that continue it."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from sureloop import Run, clock
from sureloop.cli.options import Exit
from sureloop.cli.output import count, one_line, say, say_wrapped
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
    "external": "waits for its result",
    "timer": "is waiting",
}
_WAIT_HINTS = {
    "external": "The service should report back. To give its result by hand:",
    "timer": "A server, a worker or `sureloop recover` wakes it then. To wake it now:",
}
_RESUME_HINTS = {
    "running": "If no other process is driving it:",
    "model_unavailable": "Its work is kept. To try again:",
    "model_error": "Its work is kept. Once that is fixed, or with another --model:",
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
        if item.kind == "external":
            return [self.line("complete", item.ref or "REF")]
        if item.kind == "timer":
            return [self.line("wake", *ids)]
        if item.kind == "handoff":
            return [self.line("answer", *ids, "YOUR ANSWER")]
        return [self.line("settle", *ids, options=[f]) for f in ("--happened", "--did-not-happen")]

    def to_resume(self, run: Run[Any]) -> str:
        options = []
        if limit := _limit_reached(run):
            options = ["--limit", f"{run.reason}={limit * 2}"]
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
    return Exit.DONE if has_result(run) else Exit.HALTED


def has_result(run: Run[Any]) -> bool:
    """A run of one call is done whatever the call's outcome, but only "ok" gives it a result."""
    return run.status == "done" and not (run.direct and run.calls[0].outcome != "ok")


def _limit_reached(run: Run[Any]) -> float | None:
    return getattr(run.limits, run.reason or "", None) if run.status == "stopped" else None


def status_of(run: Run[Any] | Summary) -> tuple[str, str]:
    """The status and its reason, with their colour."""
    return run.status + (f" ({run.reason})" if run.reason else ""), COLOURS[run.status]


def run_json(run: Run[Any]) -> dict[str, Any]:
    """The run under the names that it has in Python."""
    data = {name: value for name, value in values_of(run).items() if name != "earlier"}
    events = [{"type": event.type, **values_of(event)} for event in run.events]
    return data | {"events": events, "children": [run_json(child) for child in run.children]}


def answer_text(run: Run[Any]) -> str:
    if isinstance(run.output, str):
        return run.output.strip("\n")
    return json.dumps(json.loads(dumps(run.output)), indent=2, ensure_ascii=False)


def say_pending(run: Run[Any], item: Pending, file: TextIO) -> None:
    """Show what the run waits for. Each value is whole, and is JSON so that it is exact."""

    def row(label: str, text: str, style: str = "") -> None:
        say_wrapped((label, "dim"), (text, style), file, margin=("  │ ", "yellow"))

    notes = [f"asked by {r.agent}" for r in run.tree()[1:] if r.id == item.run_id]
    notes += [f"for {run.user}"] if run.user else []
    if item.expires_at is not None:
        verb = {"timer": "wakes", "external": "times out"}.get(item.kind, "expires")
        past = "due" if item.kind == "timer" else "expired"
        notes.append(
            past if item.expired else f"{verb} in {duration(item.expires_at - clock.now())}"
        )
    say(
        ("  ┌ ", "yellow"),
        (one_line(item.tool), "bold"),
        (f" {_HEADINGS[item.kind]}", "yellow"),
        (f"  {', '.join(notes)}" if notes else "", "dim"),
        file=file,
    )
    if item.summary:
        row("", item.summary, "bold")
    args = {} if item.kind == "timer" else item.args
    sources = _sources(run, item) if item.kind == "approval" and not run.direct else {}
    column = min(max((len(one_line(name)) for name in args), default=0), 24)
    for name, value in args.items():
        source = f"  ({sources[name]})" if name in sources else ""
        row(f"{one_line(name):<{column}}  ", json.dumps(value, ensure_ascii=False) + source)
    if item.text and item.text not in args.values():
        row("", as_text(item.text), "italic")
    for text, style in _approval_notes(run, item) if item.kind == "approval" else ():
        row("", text, style)


def _sources(run: Run[Any], item: Pending) -> dict[str, str]:
    """Where each argument's value first appeared."""
    labels = {
        None: "the model's own, or a default",
        "request": "from the request",
        "edit": "edited",
    }
    labels |= {call.id: f"from {call.tool}" for each in run.tree() for call in each.calls}
    return {name: labels.get(id, "from an earlier result") for name, id in item.sources.items()}


def _approval_notes(run: Run[Any], item: Pending) -> Iterator[tuple[str, str]]:
    if item.duplicate_of:
        where = f" of run {item.duplicate_run}" if item.duplicate_run else ""
        ago = f", {duration(clock.now() - item.duplicate_at)} ago" if item.duplicate_at else ""
        same = f"the same as call {item.duplicate_of}{where}{ago}"
        yield f"DUPLICATE: {same}, which took effect or still may.", "bold red"
    if item.untrusted:
        yield "The model had read text from an untrusted source. Check each value.", "yellow"
    if item.quorum > 1:
        people = ", ".join(item.approved_by) or "nobody yet"
        yield f"Needs {item.quorum} people. Approved by: {people}.", "yellow"
    if item.editable:
        yield f"You may edit: {', '.join(item.editable)}.", "dim"
    if skipped := run.skipped_if_rejected(item):
        tools = ", ".join(dict.fromkeys(call.tool for call in skipped))
        yield f"Rejecting this also skips {count(len(skipped), 'later call')} ({tools}).", "dim"


def batch_of(run: Run[Any]) -> list[Pending]:
    """The approvals that can be given together. A duplicate must be approved on its own."""
    waiting = (item for item in run.pending if item.kind == "approval")
    return [item for item in waiting if not (item.expired or item.duplicate_of)]


def say_status(run: Run[Any], commands: Commands, file: TextIO) -> None:
    """Say why a run is not done, and how to continue it."""
    text, colour = status_of(run)
    if limit := _limit_reached(run):
        text = f"stopped at its limit, {run.reason}={limit:.15g}"
    detail = f" {one_line(run.detail)}" if run.detail else ""
    if run.status == "done" and not has_result(run):
        call = run.calls[0]
        text, colour = f"done, but {call.tool} ended as {call.outcome}", "red"
        detail = f" {one_line(as_text(call.result))}"
    verb = "" if run.status in ("stopped", "failed") else "is "
    say(f"Run {run.id} {verb}", (text, colour), f".{detail}", file=file)
    for item in run.pending:
        say_pending(run, item, file)
        lines = commands.to_decide(run, item) if commands.possible else []
        hint = _WAIT_HINTS.get("" if item.expired else item.kind, "To continue:")
        say(("  └ ", "yellow"), hint if lines else "", file=file)
        for line in lines:
            say((f"    {line}", "cyan"), file=file)
    if run.status in ("done", "cancelled"):
        return
    if not commands.possible:
        say("Its store was in memory, so it cannot be continued. Give --store a path.", file=file)
    elif run.status != "waiting":
        hint = _RESUME_HINTS.get(run.reason or run.status, "Its work is kept. To continue:")
        say(hint, "\n", (f"  {commands.to_resume(run)}", "cyan"), file=file)


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= size * least:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
