"""`demo`: an application's sample requests, on fresh data."""

import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sureloop import Pending, Run, demos
from sureloop.cli import options as o
from sureloop.cli.agents import load_agent, model_line
from sureloop.cli.output import note, say, say_json, say_wrapped
from sureloop.cli.session import Session, Verb
from sureloop.cli.standing import Commands, exit_code, run_json, say_pending
from sureloop.lowlevel import run_sync

UNATTENDED = "demo"


class _DemoSession(Session):
    """With nobody to ask, it decides by itself: the data is fictional."""

    def decision(self, run: Run[Any], item: Pending) -> Verb | None:
        if self.attended or item.kind == "unknown_outcome":
            return super().decision(run, item)
        if not self.as_json:
            say_pending(run, item, self.file)
        ids = run.id, item.id
        if item.kind == "handoff":
            text = self.demo.handoff_answer if self.demo else ""
            return self.agent.answer(*ids, text, by=self.by) if text else None
        if item.duplicate_of:
            return self.agent.reject(*ids, by=self.by, reason="It has been done already.")
        return self.agent.approve(*ids, by=self.by)


def demo(
    name: Annotated[str, Argument(metavar="NAME", help=f"{', '.join(demos.NAMES)}.")] = "support",
    model: o.ModelOpt = None,
    store: o.StoreOpt = None,
    user: o.UserOpt = None,
    yes: o.YesOpt = False,
    as_json: o.JsonOpt = False,
    serve: Annotated[bool, Option("--serve", help="Open the web console on it instead.")] = False,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
    issues: o.IssuesOpt = None,
    faults: o.FaultsOpt = False,
    writes: o.WritesOpt = False,
) -> None:
    """See it work on fresh sample data, with no key."""
    chosen = demos.load(name)
    options = demos.Options(fresh=True, issues=issues, faults=faults, writes=writes)
    agent = load_agent(
        name,
        model=model,
        store=store,
        trace=trace,
        trace_content=trace_content,
        options=options,
        quiet=True,
    )
    tell = note if as_json else say
    tell((model_line(agent.origin["model"]), "dim"))
    if serve:
        from sureloop.cli.serve import serve_agents

        return serve_agents([agent], user=user)
    commands = Commands(agent.store, o.flags(trace=trace, trace_content=trace_content))
    session = _DemoSession(agent, commands, yes=yes, as_json=as_json, file=sys.stdout)
    requests = chosen.requests(options)
    if not session.attended:
        session.by = UNATTENDED
        if requests and chosen.live:
            tell((f'With no terminal to ask at, the demo approves as "{UNATTENDED}".', "dim"))
    tell((chosen.summary, "bold"))
    as_expected = run_sync(chosen.cases(agent, tell))
    runs = []
    for number, text in enumerate(requests, 1):
        before = chosen.world(agent)
        if not as_json:
            say("\n", (f"[{number}/{len(requests)}] ", "dim"), (text, "bold cyan"))
        runs.append(session.start(text, user))
        if not as_json:
            session.show(runs[-1])
            _say_changes(demos.changes(before, chosen.world(agent)), expected=bool(before))
    if as_json:
        say_json([run_json(run) for run in runs])
    else:
        same = o.flags(model=model, faults=faults, writes=writes)
        say("\nTry next:")
        say((f"  {commands.line('chat', name, options=same)}", "cyan"))
        say((f"  {commands.line('show', runs[-1].id) if runs else commands.line('runs')}", "cyan"))
    worst = max(map(exit_code, runs), default=o.Exit.DONE)
    raise typer.Exit(worst if as_expected else o.Exit.DIFFERS)


def _say_changes(changes: list[str], *, expected: bool) -> None:
    for change in changes:
        say_wrapped(("Changed: ", "bold green"), (change, "green"))
    if expected and not changes:
        say(("Nothing changed.", "dim"))
