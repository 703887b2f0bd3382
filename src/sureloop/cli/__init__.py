"""The `sureloop` command. Each command imports its slow dependencies only when it runs."""

import io
import pkgutil
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sureloop.cli.loading import read_env
from sureloop.cli.options import Exit, with_shared_options
from sureloop.cli.output import say, say_error
from sureloop.errors import SureloopError

# Each command is "module:function" in this package, under its heading in the help.
COMMANDS: dict[str, list[str]] = {
    "Start": ["start:demo", "start:new", "start:run", "start:chat", "start:call"],
    "Decide": [
        "decide:approve",
        "decide:reject",
        "decide:settle",
        "decide:answer",
        "decide:complete",
        "decide:wake",
        "decide:steer",
        "decide:resume",
        "decide:cancel",
    ],
    "Look": ["browse:runs", "browse:show", "browse:calls", "browse:report"],
    "Test": ["evals:eval_", "browse:export", "browse:replay"],
    "Serve": [
        "serve:serve",
        "serve:mcp",
        "gateway:gateway",
        "serve:worker",
        "serve:submit",
    ],
    "Maintain": [
        "maintain:recover",
        "maintain:delete",
        "maintain:prune",
        "maintain:backup",
        "maintain:copy",
    ],
}


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, entries in COMMANDS.items():
            names = [_name(entry) for entry in entries]
            rows = [(name.ljust(8), self.commands[name].get_short_help_str(80)) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)


app = typer.Typer(
    name="sureloop",
    cls=_Commands,
    rich_markup_mode=None,  # Plain help needs no Markdown parser, so it starts faster.
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Those would print local variables, keys among them.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"sureloop {version('sureloop')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """LLM agents that take real actions: validated, approved, crash-safe, never twice."""


def register(app: typer.Typer, wanted: str | None) -> None:
    """Add the command that was asked for, or else all: building one takes milliseconds."""
    known = [entry for entries in COMMANDS.values() for entry in entries]
    for entry in [entry for entry in known if _name(entry) == wanted] or known:
        command = pkgutil.resolve_name(f"{__name__}.{entry}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=_name(entry))
        else:
            app.command(_name(entry))(with_shared_options(command))


def _name(entry: str) -> str:
    return entry.partition(":")[2].rstrip("_")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM unwinds as Ctrl-C does, so that started writes finish and stores close at exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        read_env()
        register(app, sys.argv[1] if sys.argv[1:] else None)
        app(prog_name="sureloop")
    except (SureloopError, OSError) as error:  # Redirected output may fill a disk.
        say_error(error)
        sys.exit(Exit.USAGE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
