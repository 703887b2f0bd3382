"""Starting runs: `run` and `chat`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sureloop import Run, SureloopError, UsageError
from sureloop.agent import new_run_id
from sureloop.cli import options as o
from sureloop.cli.agents import load_agent, parse_limits
from sureloop.cli.output import note, say_error
from sureloop.cli.session import Interrupted, Session
from sureloop.cli.standing import Commands, exit_code
from sureloop.demos import Options
from sureloop.limits import MAX_TEXT_CHARS

OptionalAgentArg = Annotated[
    str | None, Argument(metavar="AGENT", help=f"{o.AGENT_HELP} Optional with --mcp.")
]
ConversationOpt = Annotated[
    str | None,
    Option("--conversation", metavar="ID", help="Start or go on with this conversation."),
]


def run(
    spec: OptionalAgentArg = None,
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="The request, or - to read standard input.")
    ] = None,
    model: o.ModelOpt = None,
    store: o.StoreOpt = None,
    user: o.UserOpt = None,
    yes: o.YesOpt = False,
    by: o.ByOpt = None,
    as_json: o.JsonOpt = False,
    limit: o.LimitOpt = None,
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Your own id. The same one again resumes that run.")
    ] = None,
    conversation: ConversationOpt = None,
    metadata: Annotated[
        str | None, Option(metavar="JSON", help="Recorded, and given to tools.")
    ] = None,
    mcp: o.McpOpt = None,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
    issues: o.IssuesOpt = None,
    faults: o.FaultsOpt = False,
    writes: o.WritesOpt = False,
) -> None:
    """Run an agent on one request."""
    if mcp and text is None:
        spec, text = None, spec
    if text is None:
        raise UsageError('Give an agent and a request: sureloop run AGENT "TEXT".')
    if text == "-":
        text = next(_piped(whole=True), "")
    try:
        data = None if metadata is None else json.loads(metadata)
    except (ValueError, RecursionError):
        raise UsageError("""--metadata must be JSON, as in '{"ticket": 7}'.""") from None
    limits = parse_limits(limit)
    agent = load_agent(
        spec,
        model=model,
        store=store,
        mcp=mcp,
        trace=trace,
        trace_content=trace_content,
        options=Options(issues=issues, faults=faults, writes=writes),
    )
    commands = Commands(agent.store, o.flags(trace=trace, trace_content=trace_content))
    session = Session(agent, commands, by=by, yes=yes, as_json=as_json)
    result = start(
        session, text, user, run_id, conversation=conversation, metadata=data, limits=limits
    )
    session.show(result)
    raise typer.Exit(exit_code(result))


def start(
    session: Session, text: str, user: str | None, run_id: str | None = None, **options: Any
) -> Run[Any]:
    """Start a run, and take it as far as it goes here."""
    if session.demo and user is None:
        user = session.demo.user
    run_id = new_run_id() if run_id is None else run_id
    verb = session.agent.run(text, user=user, run_id=run_id, **options)
    return session.attend(session.do(run_id, verb))


def chat(
    spec: OptionalAgentArg = None,
    model: o.ModelOpt = None,
    store: o.StoreOpt = None,
    user: o.UserOpt = None,
    yes: o.YesOpt = False,
    by: o.ByOpt = None,
    as_json: o.JsonOpt = False,
    limit: o.LimitOpt = None,
    conversation: ConversationOpt = None,
    mcp: o.McpOpt = None,
    trace: o.TraceOpt = None,
    trace_content: o.TraceContentOpt = False,
    issues: o.IssuesOpt = None,
    faults: o.FaultsOpt = False,
    writes: o.WritesOpt = False,
) -> None:
    """Talk with an agent. Each line is a run of one conversation."""
    limits = parse_limits(limit)
    agent = load_agent(
        spec,
        model=model,
        store=store,
        mcp=mcp,
        trace=trace,
        trace_content=trace_content,
        options=Options(issues=issues, faults=faults, writes=writes),
    )
    commands = Commands(agent.store, o.flags(trace=trace, trace_content=trace_content))
    session = Session(agent, commands, by=by, yes=yes, as_json=as_json)
    session.json_indent = None
    conversation = new_run_id() if conversation is None else conversation
    if session.attended:
        note("Talking with ", (agent.name, "bold"), ". Ctrl-D ends the conversation.")
    codes = []
    for text in filter(None, _typed() if session.attended else _piped(whole=False)):
        try:
            result = start(session, text, user, conversation=conversation, limits=limits)
            session.show(result)
            codes.append(exit_code(result))
        except (SureloopError, Interrupted) as error:
            if not session.attended:
                raise
            if isinstance(error, SureloopError):
                say_error(error)
    if codes and commands.possible and not as_json:
        same = o.flags(model=model, user=user, mcp=mcp, faults=faults, writes=writes)
        options = ["--conversation", conversation, *same]
        again = commands.line("chat", *([spec] if spec else []), options=options)
        note("To go on with this conversation:\n", (f"  {again}", "cyan"))
    raise typer.Exit(o.Exit.DONE if session.attended else max(codes, default=o.Exit.DONE))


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
