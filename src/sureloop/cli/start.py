"""Starting runs: `run` and `chat`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Argument, Option

from sureloop import SureloopError, UsageError
from sureloop.cli import options as o
from sureloop.cli.agents import Setup
from sureloop.cli.output import note, say_error
from sureloop.cli.session import Interrupted, Session
from sureloop.cli.standing import Commands, exit_code
from sureloop.lowlevel import MAX_TEXT_CHARS, new_run_id

OptionalAgentArg = Annotated[
    str | None, Argument(metavar="AGENT", help=f"{o.AGENT_HELP} Optional with --mcp.")
]


@dataclass
class Starting(Setup):
    """The options of both commands."""

    issues: o.IssuesOpt = None
    user: o.UserOpt = None
    yes: o.YesOpt = False
    by: o.ByOpt = None
    as_json: o.JsonOpt = False
    limit: o.LimitOpt = None
    conversation: o.ConversationOpt = None

    def session(self, spec: str | None) -> Session:
        agent = self.load(spec, self.issues)
        flags = o.flags(trace=self.trace, trace_content=self.trace_content)
        commands = Commands(agent.store, flags)
        return Session(agent, commands, by=self.by, yes=self.yes, as_json=self.as_json)


def run(
    spec: OptionalAgentArg = None,
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="The request, or - to read standard input.")
    ] = None,
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Your own id. The same one again resumes that run.")
    ] = None,
    metadata: Annotated[
        str | None, Option(metavar="JSON", help="Recorded, and given to tools.")
    ] = None,
    *,
    given: Starting,
) -> None:
    """Run an agent on one request."""
    if given.mcp and text is None:
        spec, text = None, spec
    if text is None:
        raise UsageError('Give an agent and a request: sureloop run AGENT "TEXT".')
    if text == "-":
        text = next(_piped(whole=True), "")
    try:
        data = None if metadata is None else json.loads(metadata)
    except (ValueError, RecursionError):
        raise UsageError("""--metadata must be JSON, as in '{"ticket": 7}'.""") from None
    limits, session = o.parse_limits(given.limit), given.session(spec)
    result = session.start(
        text, given.user, run_id, conversation=given.conversation, metadata=data, limits=limits
    )
    session.show(result)
    raise typer.Exit(exit_code(result))


def chat(spec: OptionalAgentArg = None, *, given: Starting) -> None:
    """Talk with an agent. Each line is a run of one conversation."""
    limits, session = o.parse_limits(given.limit), given.session(spec)
    session.json_indent = None
    conversation = new_run_id() if given.conversation is None else given.conversation
    if session.attended:
        note("Talking with ", (session.agent.name, "bold"), ". Ctrl-D ends the conversation.")
    codes = []
    for text in filter(None, _typed() if session.attended else _piped(whole=False)):
        try:
            result = session.start(text, given.user, conversation=conversation, limits=limits)
            session.show(result)
            codes.append(exit_code(result))
        except (SureloopError, Interrupted) as error:
            if not session.attended:
                raise
            if isinstance(error, SureloopError):
                say_error(error)
    if codes and session.commands.possible and not given.as_json:
        same = {name: getattr(given, name) for name in ("model", "user", "mcp", "faults", "writes")}
        options = o.flags(conversation=conversation, **same)
        options += [word for limit in given.limit or () for word in ("--limit", limit)]
        again = session.commands.line("chat", *([spec] if spec else []), options=options)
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
