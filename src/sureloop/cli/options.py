"""The arguments and options that commands share, and the exit codes."""

import getpass
import inspect
import os
from collections.abc import Callable
from datetime import datetime
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sureloop import Limits, UsageError
from sureloop.lowlevel import Invalid, parse


class Exit(IntEnum):
    DONE = 0
    CHECK_FAILED = 1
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
    str | None, Option("--user", "-u", metavar="USER", help="The user that the agent acts for.")
]
ByOpt = Annotated[
    str | None, Option("--by", metavar="NAME", help="Who decides. By default your login name.")
]
YesOpt = Annotated[bool, Option("--yes", "-y", help="Approve the run's calls without asking.")]
ConfirmedOpt = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
JsonOpt = Annotated[bool, Option("--json", help="Print only JSON, and ask no questions.")]
LimitOpt = Annotated[
    list[str] | None,
    Option("--limit", metavar="NAME=N", help="Change a limit, as in steps=50. May be repeated."),
]
ConversationOpt = Annotated[
    str | None, Option(metavar="ID", help="Start or continue this conversation.")
]
PortOpt = Annotated[
    int | None, Option(min=0, max=65535, help="By default 8421, or a free port if that is taken.")
]
RunIdOpt = Annotated[
    str | None, Option(metavar="ID", help="Your own id. The same one again continues that run.")
]
MetadataOpt = Annotated[
    str | None, Option(metavar="JSON", help="Data to record with the run and give to its tools.")
]
FileOpt = Annotated[
    list[Path] | None,
    Option("--file", metavar="FILE", help="Attach an image, a PDF or text. May be repeated."),
]
NotifyOpt = Annotated[
    list[str] | None,
    Option(
        metavar="URL",
        envvar="SURELOOP_NOTIFY",
        help="An Apprise URL to notify when a run waits for a person. May be repeated.",
    ),
]
ConsoleOpt = Annotated[
    str | None, Option("--console", metavar="URL", help="The console's address, for notifications.")
]
AgentFilter = Annotated[str | None, Option(metavar="NAME", help="Only this agent's.")]
UserFilter = Annotated[str | None, Option("--user", "-u", metavar="USER", help="Only this user's.")]
McpOpt = Annotated[
    Path | None, Option("--mcp", metavar="FILE", help="Add the tools of an mcpServers JSON file.")
]

Backend = Literal["braintrust", "otlp"]
TraceOpt = Annotated[Backend | None, Option("--trace", help="Export traces.")]
TraceContentOpt = Annotated[
    bool, Option("--trace-content", help="Put requests, arguments and results in the traces.")
]


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Let commands share options: each field of the dataclass parameter `given` becomes one."""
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


def parse_metadata(text: str | None) -> Any:
    try:
        return None if text is None else parse(text)
    except Invalid:
        raise UsageError("""--metadata must be JSON, as in '{"ticket": 7}'.""") from None


def json_or_text(text: str | None) -> Any:
    try:
        return parse(text or "")
    except Invalid:
        return text


def field_value(text: str, current: object) -> Any:
    """A value typed for a field. A field that holds text stays text, even if it is all digits."""
    value = json_or_text(text)
    return text if isinstance(current, str) and not isinstance(value, str) else value


def unix_time(moment: datetime | None) -> float | None:
    try:
        return moment.timestamp() if moment else None
    except (ValueError, OverflowError):
        raise UsageError("That date is out of range. Give one such as 2026-01-31.") from None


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
    """Turn option values back into arguments, for a command that we print."""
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
