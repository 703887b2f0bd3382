"""The arguments and options that commands share, and the exit codes."""

import getpass
import inspect
import os
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sureloop import Limits, UsageError


class Exit(IntEnum):
    DONE = 0
    DIFFERS = 1  # A check ran and did not pass.
    USAGE = 2
    WAITING = 3
    HALTED = 4
    INTERRUPTED = 130


AGENT_HELP = "A demo's name, module:attr or file.py:attr."

AgentArg = Annotated[str, Argument(metavar="AGENT", help=AGENT_HELP, show_default=False)]
RunArg = Annotated[
    str, Argument(metavar="RUN", help="A run's id, or a unique prefix.", show_default=False)
]
AgentOpt = Annotated[
    str | None,
    Option(
        "--agent", metavar="AGENT", help=f"{AGENT_HELP} Needed for a run started from Python code."
    ),
]
ModelOpt = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="provider:name, as in ollama:qwen3. Also SURELOOP_MODEL.",
    ),
]
StoreOpt = Annotated[
    str | None,
    Option(
        "--store",
        metavar="STORE",
        help="A SQLite path or a postgresql:// URL. Also SURELOOP_STORE.",
    ),
]
UserOpt = Annotated[
    str | None, Option("--user", "-u", metavar="USER", help="Whom the agent acts for.")
]
ByOpt = Annotated[
    str | None, Option("--by", metavar="NAME", help="Who decides. By default your login name.")
]
YesOpt = Annotated[bool, Option("--yes", "-y", help="Approve the run's calls without asking.")]
JsonOpt = Annotated[bool, Option("--json", help="Print JSON alone, and ask nothing.")]
LimitOpt = Annotated[
    list[str] | None,
    Option("--limit", metavar="NAME=N", help="Change a limit, as in steps=50. May be repeated."),
]
ConversationOpt = Annotated[
    str | None, Option(metavar="ID", help="Start or go on with this conversation.")
]
McpOpt = Annotated[
    Path | None, Option("--mcp", metavar="FILE", help="Add the tools of an mcpServers JSON file.")
]

Backend = Literal["braintrust", "otlp"]
TraceOpt = Annotated[Backend | None, Option("--trace", help="Export traces.")]
TraceContentOpt = Annotated[
    bool, Option("--trace-content", help="Put requests, arguments and results in the traces.")
]

IssuesOpt = Annotated[
    Path | None,
    Option(
        "--issues",
        metavar="FILE",
        help="The triage demo: load the output of gh issue list --json.",
    ),
]
FaultsOpt = Annotated[bool, Option("--faults", help="The triage demo: inject errors and timeouts.")]
WritesOpt = Annotated[bool, Option("--writes", help="The orders demo: allow a change of address.")]


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command for typer. Its parameter `given`, a dataclass, becomes an option a field."""
    own = dict(inspect.signature(command).parameters)
    if "given" not in own:
        return command
    group = own.pop("given").annotation
    shared = inspect.signature(group).parameters

    def flat(**values: Any) -> None:
        command(given=group(**{name: values.pop(name) for name in shared}), **values)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (own | shared).values()]
    vars(flat)["__signature__"], flat.__doc__ = inspect.Signature(parameters), command.__doc__
    return flat


def parse_limits(given: list[str] | None) -> Limits | None:
    """The override that `--limit NAME=N` options make."""
    changes: dict[str, Any] = {}
    for item in given or ():
        name, _, number = item.partition("=")
        if name not in Limits.model_fields:
            raise UsageError(f"No limit is called {name!r}. Use: {', '.join(Limits.model_fields)}.")
        try:
            changes[name] = int(number) if number.isdigit() else float(number)
        except ValueError:
            raise UsageError(f"Give the limit a number, as in --limit {name}=50.") from None
    return Limits(**changes) if changes else None


def flags(**given: object) -> list[str]:
    """Options as they would be typed, for a command that is to behave like this one."""
    typed = []
    for name, value in given.items():
        if value:
            typed += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return typed


def login() -> str:
    """Who is at the keyboard, for `by`."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
