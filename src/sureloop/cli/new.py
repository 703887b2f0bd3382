"""`new`: a small project that works as it is."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from sureloop.cli.output import say
from sureloop.cli.standing import program
from sureloop.errors import UsageError

_HIDDEN = ("env.example", "gitignore")  # Kept without their dot, so that every build ships them.


def new(
    folder: Annotated[Path, Argument(metavar="NAME", help="A folder that is new or empty.")],
) -> None:
    """Write a small project: an agent, tests and evals."""
    name = "".join(c if c.isalnum() or c in "-_." else "-" for c in folder.resolve().name)
    files = {
        f"{'.' * (source.stem in _HIDDEN)}{source.stem}": source.read_text()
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
