"""Small sample applications, and what the command line needs in order to run one."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sureloop import UsageError

if TYPE_CHECKING:
    from sureloop import Agent, Run
    from sureloop.models import Model

NAMES = ("support", "payables", "troubleshoot", "orders", "triage")
VARIANTS = ("faults", "writes")  # The options that can follow a name, as in "orders+writes".


@dataclass(frozen=True)
class Options:
    """How a demo is set up."""

    fresh: bool = False  # Put the data back as it shipped.
    issues: Path | None = None  # triage: load these issues in place of the present ones.
    faults: bool = False  # triage: inject tool errors, timeouts and malformed calls.
    writes: bool = False  # orders: the second stage, which can change a delivery address.


class Demo:
    """What a command line needs in order to run one application. Text from it is not escaped."""

    summary: ClassVar[str]
    user: ClassVar[str]  # Who is signed in, unless the caller says otherwise.
    accepts: ClassVar[tuple[str, ...]] = ()  # The fields of `Options` it uses, besides `fresh`.
    handoff_answer: ClassVar[str] = ""  # For an unattended demo, when the run asks a person.
    live: ClassVar[bool] = True  # False when `present` is all that the demo should show of a run.

    def agent(self, model: "Model | str | None", folder: Path, options: Options) -> "Agent[Any]":
        """Build the agent, on its planner if `model` is None. Its data is kept in `folder`."""
        raise NotImplementedError

    def requests(self, options: Options) -> Sequence[str]:
        """The sample requests, each for a run of its own."""
        return ()

    async def cases(self, agent: "Agent[Any]", say: Callable[[str], object]) -> bool:
        """Run any fixed cases, reporting line by line. False if one did not go as expected."""
        return True

    async def deliver_results(self, agent: "Agent[Any]") -> None:
        """Play the outside service that calls back with the results of deferred calls."""

    def present(self, run: "Run[Any]") -> str | None:
        """Plain text to show in place of the run's output, if the demo has its own."""
        return None

    def world(self, agent: "Agent[Any]") -> Mapping[str, str]:
        """The state of all that the agent can change, by name. Compare two with `changes`."""
        return {}


def load(name: str) -> Demo:
    if name not in NAMES:
        raise UsageError(f"There is no demo {name!r}. Choose from: {', '.join(NAMES)}.")
    demo: Demo = importlib.import_module(f"{__name__}.{name}").demo
    return demo


def parse(spec: str | None) -> tuple[str, Options] | None:
    """Split "orders+writes" into a demo's name and options. None if it does not name a demo."""
    name, *variants = (spec or "").split("+")
    if name not in NAMES or not all(map(str.isidentifier, variants)):
        return None
    for variant in variants:
        if variant not in VARIANTS or variant not in load(name).accepts:
            raise UsageError(f"The {name} demo has no {variant!r} option. Leave it out.")
    return name, Options(faults="faults" in variants, writes="writes" in variants)


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """One line for each thing that is new or different."""
    return [
        f"{name}: {before[name]} -> {state}" if name in before else f"{name}: {state}"
        for name, state in after.items()
        if before.get(name) != state
    ]
