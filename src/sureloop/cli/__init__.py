"""The `sureloop` command. A command imports what is slow to load only once it runs."""

import io
import sys
from typing import Annotated

import typer

from sureloop.cli.loading import read_env
from sureloop.cli.options import Exit
from sureloop.cli.output import note, say
from sureloop.errors import SureloopError

app = typer.Typer(
    name="sureloop",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Those would print local variables, keys among them.
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Each command is "module:function" in this package, under its heading in the help.
COMMANDS: dict[str, list[str]] = {
    "Start": [],
    "Decide": [],
    "Look": [],
    "Test": [],
    "Operate": [],
}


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


def _register(wanted: str | None) -> None:
    """Add the command that was asked for, or else all: building one takes milliseconds."""
    known = [(panel, *entry.split(":")) for panel, entries in COMMANDS.items() for entry in entries]
    chosen = [row for row in known if _name(row[2]) == wanted] or known
    for panel, module, attr in chosen:
        command = getattr(__import__(f"{__name__}.{module}", fromlist=[attr]), attr)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=_name(attr), rich_help_panel=panel)
        else:
            app.command(_name(attr), rich_help_panel=panel)(command)


def _name(attr: str) -> str:
    return attr.rstrip("_").replace("_", "-")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        read_env()
        _register(sys.argv[1] if sys.argv[1:] else None)
        app(prog_name="sureloop")
    except SureloopError as error:
        note(("Error: ", "bold red"), str(error))
        sys.exit(Exit.USAGE)
