"""Commands that read recorded runs and change nothing."""

import gc
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sureloop import Call, UsageError, demos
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
from sureloop.cli.output import Part, note, say, say_answer, say_csv, say_json, say_table
from sureloop.cli.status import answer_text, has_result, run_json, say_status, status_of
from sureloop.events import Outcome, Status
from sureloop.lowlevel import (
    MEMORY,
    CallQuery,
    Query,
    Summary,
    find_calls,
    keywords,
    open_store,
    report_lines,
    run_sync,
)

SinceOpt = Annotated[
    datetime | None, Option(metavar="DATE", help="From this local date or time on.")
]
UntilOpt = Annotated[
    datetime | None, Option(metavar="DATE", help="Before this local date or time.")
]
OffsetOpt = Annotated[int, Option(min=0, max=10**9, metavar="N", help="How many to skip.")]

LISTED = 20
_STYLES = {
    "title": "bold",
    "detail": "dim",
    "done": "green",
    "in doubt": "yellow",
    "not done": "red",
}


def runs(
    status: Annotated[Status | None, Option(help="Only runs with this status.")] = None,
    agent: o.AgentFilter = None,
    user: o.UserFilter = None,
    conversation: Annotated[
        str | None, Option(metavar="ID", help="Only this conversation's.")
    ] = None,
    children: Annotated[bool, Option("--children", help="List child runs too.")] = False,
    limit: Annotated[
        int, Option("--limit", "-n", min=1, max=10**9, metavar="N", help="How many to list.")
    ] = LISTED,
    offset: OffsetOpt = 0,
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
        any_sandbox=_names_an_eval(agent),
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
        _note_more(found, limit, offset)
    else:
        filtered = status or agent or user or conversation or offset
        note(f"No {'such ' if filtered else ''}runs in {opened.place}.")


def _row(run: Summary) -> list[Part]:
    status = status_of(run)
    if run.pending and run.status == "cancelled":
        status = "cancelled (in doubt)", "yellow"
    return [run.id, _when(run.created), run.agent, run.user or "-", status, run.text]


def _when(at: float) -> Part:
    pattern = "%H:%M" if time.time() - at < 43_200 else "%Y-%m-%d"
    return time.strftime(pattern, time.localtime(at)), "dim"


def _note_more(found: Sequence[object], limit: int | None, offset: int) -> None:
    if limit and found[limit:]:
        note((f"There are more. For the next ones, add --offset {offset + limit}.", "dim"))


def _names_an_eval(agent: str | None) -> bool:
    """Trials are left out of lists, unless they are asked for by their eval's agent name."""
    return bool(agent and agent.startswith("eval:"))


def show(run: o.RunArg, store: o.StoreOpt = None, as_json: o.JsonOpt = False) -> None:
    """Show every step of a run, and what was and was not done."""
    found = look_up(existing_store(store), run)
    if as_json:
        return say_json(run_json(found.run))
    # The last line is a shortened answer or advice, and a fuller ending takes its place below.
    for kind, text in list(report_lines(found.run))[:-1]:
        if kind != "advice":  # The advice is Python code, and we print commands instead.
            say((text, _STYLES.get(kind, "")))
    if has_result(found.run):
        say(("Answer: ", "bold"), end="")
        return say_answer(answer_text(found.run))
    say()
    return say_status(found.run, found.commands(), sys.stdout)


def calls(
    tool: Annotated[str | None, Option(metavar="NAME", help="Only this tool's.")] = None,
    outcome: Annotated[Outcome | None, Option(help="Only those with this outcome.")] = None,
    by: Annotated[
        str | None, Option(metavar="NAME", help="Only those that they decided on.")
    ] = None,
    approved_by: Annotated[
        str | None, Option(metavar="NAME", help="Only those that they approved.")
    ] = None,
    agent: o.AgentFilter = None,
    user: o.UserFilter = None,
    text: Annotated[
        str | None, Option(metavar="WORDS", help="Search the arguments and results.")
    ] = None,
    since: SinceOpt = None,
    until: UntilOpt = None,
    limit: Annotated[
        int | None,
        Option("--limit", "-n", min=1, max=10**9, help=f"{LISTED}, or all with --json or --csv."),
    ] = None,
    offset: OffsetOpt = 0,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """List calls across runs, newest first."""
    if (as_json and as_csv) or (by is not None and approved_by is not None):
        raise UsageError("Give only one of --json and --csv, and one of --by and --approved-by.")
    opened, limit = existing_store(store), limit or (None if as_json or as_csv else LISTED)
    query = CallQuery(agent=agent, user=user, tool=tool, outcome=outcome, text=text)
    query = replace(query, since=o.unix_time(since), until=o.unix_time(until))
    if approved_by is None:
        page = replace(query, by=by, limit=limit and limit + 1, offset=offset)
        found = run_sync(find_calls(opened, page))
    else:
        decided = run_sync(find_calls(opened, replace(query, by=approved_by)))
        found = [call for call in decided if approved_by in _approvers(call)][offset:]
    if as_json:
        say_json(found[:limit])
    elif as_csv:
        say_csv(_call_sheet(found[:limit], split_arguments=bool(tool)))
    elif found:
        header = "RUN", "TIME", "USER", "OUTCOME", "APPROVED BY", "CALL"
        say_table(header, (_call_row(call) for call in found[:limit]))
    else:
        note(f"No such calls in {opened.place}.")
    _note_more(found, limit, offset)


def _approvers(call: Call) -> list[str]:
    return [*call.approved_by, *filter(None, [call.standing_by])]


def _call_row(call: Call) -> list[Part]:
    outcome = call.outcome or (f"waiting ({call.waiting})" if call.waiting else "under way")
    people, described = (
        ", ".join(_approvers(call)) or "-",
        f"{call.tool}({keywords(call.args)})",
    )
    colour = "green" if outcome == "ok" else "yellow"
    return [call.run_id, _when(call.at), call.user or "-", (outcome, colour), people, described]


def _call_sheet(found: list[Call], *, split_arguments: bool) -> Iterator[list[object]]:
    """A header and a row for each call. One tool's arguments also get a column each."""
    valid = [call for call in found if split_arguments and call.outcome != "invalid"]
    names = list(dict.fromkeys(name for call in valid for name in call.args))
    fields = ["run_id", "id", "user", "tool", "outcome", "waiting", "took_effect", "args", "result"]
    yield ["time", *fields, "approved_by", "decisions", *(f"args.{name}" for name in names)]
    for call in found:
        args = call.args
        yield [
            datetime.fromtimestamp(call.at).astimezone().isoformat(timespec="seconds"),
            *(getattr(call, field) for field in fields),
            ", ".join(_approvers(call)),
            ", ".join(f"{each.decision} by {each.by}" for each in call.decisions),
            *map(args.get, names),
        ]


def report(
    agent: o.AgentFilter = None,
    user: o.UserFilter = None,
    since: SinceOpt = None,
    until: UntilOpt = None,
    limit: Annotated[
        int | None, Option(min=1, max=10**9, help="Only this many of the newest runs.")
    ] = None,
    store: o.StoreOpt = None,
    as_json: o.JsonOpt = False,
) -> None:
    """Group runs by status, tool and outcome, to show what recurs."""
    from sureloop.cli.tables import say_patterns
    from sureloop.evals import find_patterns

    start, end = o.unix_time(since), o.unix_time(until)
    query = Query(agent=agent, user=user, since=start, until=end, limit=limit)
    query = replace(query, any_sandbox=_names_an_eval(agent))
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
