"""Commands that start something: `run`, `chat`, `call`, `demo` and `new`."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sureloop import Agent, Pending, Run, SureloopError, UsageError, clock, demos
from sureloop.cli import options as o
from sureloop.cli.loading import AgentOptions, load_agent, model_line, user_of
from sureloop.cli.output import note, say, say_error, say_json, say_wrapped
from sureloop.cli.session import Interrupted, Session, Verb
from sureloop.cli.status import Commands, exit_code, program, run_json, say_pending
from sureloop.lowlevel import MAX_TEXT_CHARS, Invalid, new_run_id, parse_arguments, run_sync
from sureloop.models import from_environment

DEMO_APPROVER = "demo"
_DOTFILES = ("env.example", "gitignore")  # Stored without their dot, so that builds include them.

OptionalAgentArg = Annotated[
    str | None, Argument(metavar="AGENT", help=f"{o.AGENT_HELP} Optional with --mcp.")
]


@dataclass
class RunOptions(AgentOptions):
    """The options of the commands that start runs."""

    user: o.UserOpt = None
    yes: o.YesOpt = False
    by: o.ByOpt = None
    as_json: o.JsonOpt = False
    limit: o.LimitOpt = None
    conversation: o.ConversationOpt = None

    def for_run(self, **more: Any) -> dict[str, Any]:
        limits = o.parse_limits(self.limit)
        return {"user": self.user, "conversation": self.conversation, "limits": limits} | more

    def session(self, spec: str | None, *, quiet: bool = False) -> Session:
        model = self.model or os.environ.get("SURELOOP_MODEL") or from_environment()
        if self.mcp and not (spec or model):
            raise UsageError("--mcp needs a real model. Set OPENAI_API_KEY, or pass --model.")
        agent = self.load(spec, quiet=quiet)
        flags = o.flags(trace=self.trace, trace_content=self.trace_content)
        commands = Commands(agent.store, flags)
        return Session(agent, commands, by=self.by, yes=self.yes, as_json=self.as_json)


def run(
    spec: OptionalAgentArg = None,
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="The request, or - to read standard input.")
    ] = None,
    files: o.FileOpt = None,
    run_id: o.RunIdOpt = None,
    metadata: o.MetadataOpt = None,
    *,
    given: RunOptions,
) -> None:
    """Run an agent on one request."""
    if given.mcp and text is None:
        spec, text = None, spec
    if text is None:
        raise UsageError('Give an agent and a request: sureloop run AGENT "TEXT".')
    text = next(_piped(whole=True), "") if text == "-" else text
    options = given.for_run(run_id=run_id, metadata=o.parse_metadata(metadata))
    session = given.session(spec)
    session.exit_with(session.start(session.agent.run, text, files=files or (), **options))


def call(
    spec: o.AgentArg,
    tool: Annotated[str, Argument(metavar="TOOL", help="The tool's name.", show_default=False)],
    arguments: Annotated[
        str, Argument(metavar="JSON", help="Its arguments, or - to read standard input.")
    ] = "{}",
    run_id: o.RunIdOpt = None,
    metadata: o.MetadataOpt = None,
    *,
    given: RunOptions,
) -> None:
    """Call one tool through all of its checks, with no model."""
    if given.model:
        raise UsageError("call uses no model. Leave --model out.")
    try:
        args = parse_arguments(next(_piped(whole=True), "") if arguments == "-" else arguments)
    except Invalid as error:
        cause = str(error).partition(". ")[0].rstrip(".")  # The rest is advice for a model.
        raise UsageError(f"""{cause}. Give a JSON object, as in '{{"cents": 900}}'.""") from None
    options = given.for_run(run_id=run_id, metadata=o.parse_metadata(metadata))
    session = replace(given, model="").session(spec, quiet=True)
    if limits := options.pop("limits"):
        changed = session.agent.limits.model_copy(update=limits.changes())
        session.agent = session.agent.using(limits=changed)
    session.exit_with(session.start(session.agent.call, tool, args, **options))


def chat(spec: OptionalAgentArg = None, files: o.FileOpt = None, *, given: RunOptions) -> None:
    """Talk with an agent. A line starts a run, or corrects one that waits for you."""
    conversation = new_run_id() if given.conversation is None else given.conversation
    options = given.for_run(conversation=conversation)
    session = given.session(spec)
    agent, session.chatting = session.agent, True
    if session.interactive:
        note("Talking with ", (agent.name, "bold"), ". Ctrl-D ends the conversation.")
    codes = {}
    for text in filter(None, _typed() if session.interactive else _piped(whole=False)):
        try:
            if waiting := _steerable(agent, conversation, user_of(agent, given.user)):
                steering = agent.steer(waiting, text, by=session.by)
                result = session.decide_pending(session.wait_for(waiting, steering))
            else:
                result = session.start(agent.run, text, files=files or (), **options)
                files = None  # Later turns see them in the conversation's history.
            session.show(result)
            codes[result.id] = exit_code(result)
        except (SureloopError, Interrupted) as error:
            if not session.interactive:
                raise
            if isinstance(error, SureloopError):
                say_error(error)
    if codes and session.commands.possible and not given.as_json:
        same = o.flags(conversation=conversation, model=given.model, user=given.user, mcp=given.mcp)
        same += [word for limit in given.limit or () for word in ("--limit", limit)]
        again = session.commands.line("chat", *([spec] if spec else []), options=same)
        note("To continue this conversation:\n", (f"  {again}", "cyan"))
    raise typer.Exit(0 if session.interactive else max(codes.values(), default=0))


def _steerable(agent: Agent[Any], conversation: str, user: str | None) -> str | None:
    """The conversation's latest run, if it waits on a call that new words should withdraw."""
    for last in agent.runs_sync(conversation=conversation, user=user, limit=1):
        kinds = {item.kind for item in last.pending}
        if (
            last.status == "waiting"
            and last.user == user
            and kinds & {"approval", "handoff", "timer"}
        ):
            return None if last.direct else last.id
    return None


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives `input` editing and history.
    prompt = "> " if sys.stdout.isatty() else ""
    with contextlib.suppress(KeyboardInterrupt, EOFError):
        while True:
            note()
            if (text := input(prompt).strip()) in ("exit", "quit"):
                return
            yield text
    note()


def _piped(*, whole: bool) -> Iterator[str]:
    """Standard input, whole or by lines. It reads no further than the limit on a request."""
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            while text := (stdin.read if whole else stdin.readline)(MAX_TEXT_CHARS + 1):
                yield text if len(text) > MAX_TEXT_CHARS else text.strip()
    except (UnicodeError, OSError):
        raise UsageError("Cannot read standard input. Send UTF-8 text.") from None


class _DemoSession(Session):
    """With nobody to ask, it decides by itself. That is safe because the data is fictional."""

    data_created = 0.0

    def decision(self, run: Run[Any], item: Pending) -> Verb | None:
        if self.demo and item.kind == "external":
            return self._await_results(self.demo, run.id)
        if item.duplicate_at and item.duplicate_at < self.data_created:
            item = replace(item, duplicate_of=None)  # That call changed data that has been reset.
        if self.interactive or item.kind not in ("approval", "handoff"):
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

    async def _await_results(self, demo: demos.Demo, run_id: str) -> Run[Any]:
        await demo.deliver_results(self.agent)
        return await self.agent.get(run_id)


def demo(
    name: Annotated[str, Argument(metavar="NAME", help=f"{', '.join(demos.NAMES)}.")] = "support",
    serve: Annotated[bool, Option("--serve", help="Open the web console on it instead.")] = False,
    port: o.PortOpt = None,
    issues: Annotated[
        Path | None, Option(metavar="FILE", help="triage: load the output of gh issue list --json.")
    ] = None,
    faults: Annotated[bool, Option("--faults", help="triage: inject errors and timeouts.")] = False,
    writes: Annotated[bool, Option("--writes", help="orders: allow a change of address.")] = False,
    model: o.ModelOpt = None,
    store: o.StoreOpt = None,
    user: o.UserOpt = None,
    yes: o.YesOpt = False,
    as_json: o.JsonOpt = False,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
) -> None:
    """Run a sample application on fresh data. It needs no key."""
    if port is not None and not serve:
        raise UsageError("--port needs --serve.")
    spec = name + "+faults" * faults + "+writes" * writes
    name, options = demos.parse(spec) or (name, demos.Options())
    chosen = demos.load(name)
    if issues and "issues" not in chosen.accepts:
        raise UsageError(f"The {name} demo has no use for --issues. Leave it out.")
    # The console lists earlier runs, so it keeps the data that those runs changed.
    options = replace(options, fresh=not serve, issues=issues)
    tracing: dict[str, Any] = {"trace": trace, "trace_content": trace_content}
    agent = load_agent(spec, model=model, store=store, demo_options=options, quiet=True, **tracing)
    tell = note if as_json else say
    tell((model_line(agent.origin["model"]), "dim"))
    if serve:
        from sureloop.cli.serve import serve_agents

        return serve_agents([agent], port=port, user=user)
    commands = Commands(agent.store, o.flags(**tracing))
    session = _DemoSession(agent, commands, yes=yes, as_json=as_json, file=sys.stdout)
    session.data_created = clock.now()
    requests = chosen.requests(options)
    if not session.interactive:
        session.by = DEMO_APPROVER
        if requests and chosen.live:
            tell((f'With no terminal to ask at, the demo approves as "{DEMO_APPROVER}".', "dim"))
    tell((chosen.summary, "bold"))
    as_expected = run_sync(chosen.cases(agent, tell))
    runs = []
    for number, text in enumerate(requests, 1):
        before = chosen.world(agent)
        if not as_json:
            say("\n", (f"[{number}/{len(requests)}] ", "dim"), (text, "bold cyan"))
        runs.append(session.start(session.agent.run, text, user=user))
        if not as_json:
            session.show(runs[-1])
            for change in (changes := demos.changes(before, chosen.world(agent))):
                say_wrapped(("Changed: ", "bold green"), (change, "green"))
            if before and not changes:
                say(("Nothing changed.", "dim"))
    if as_json:
        say_json([run_json(run) for run in runs])
    else:
        say("\nTry next:")
        say((f"  {commands.line('chat', spec, options=o.flags(model=model))}", "cyan"))
        say((f"  {commands.line('show', runs[-1].id) if runs else commands.line('runs')}", "cyan"))
    worst = max(map(exit_code, runs), default=o.Exit.DONE)
    raise typer.Exit(worst if as_expected else o.Exit.CHECK_FAILED)


def new(
    folder: Annotated[Path, Argument(metavar="NAME", help="A folder that is new or empty.")],
) -> None:
    """Write a small project: an agent, tests and evals."""
    name = "".join(c if c.isalnum() or c in "-_." else "-" for c in folder.resolve().name)
    files = {
        f"{'.' * (source.stem in _DOTFILES)}{source.stem}": source.read_text("utf-8")
        for source in sorted(Path(__file__).with_name("template").glob("*.txt"))
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A fresh repository or virtual environment leaves a folder as good as empty.
        if taken := [p for p in folder.iterdir() if p.name in files or p.name[0] != "."]:
            raise UsageError(f"{folder} already holds {taken[0].name}. Choose another name.")
        for file, text in files.items():
            (folder / file).write_text(text.replace("__NAME__", name[:60]), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}. Choose another name.") from None
    say(
        "Wrote ", (str(folder), "bold"), ": an agent, its tests and its evals. Try it, with no key:"
    )
    sureloop = shlex.quote(os.path.abspath(typed) if os.sep in (typed := program()) else typed)
    for command in (
        f"cd {shlex.quote(str(folder))}",
        f"{sureloop} run agent.py 'Refund $5 on A-100'",
        f"{sureloop} eval evals.py",
    ):
        say((f"  {command}", "cyan"))
