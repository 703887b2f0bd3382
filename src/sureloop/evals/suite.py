"""A suite: the agents to compare, the cases, and how a trial is set up and scored."""

import contextlib
import hashlib
import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sureloop.agent import Agent
from sureloop.errors import UsageError
from sureloop.evals.cases import Case, load_cases
from sureloop.evals.judges import from_autoevals
from sureloop.evals.scorers import Scorer, clarity, task_success
from sureloop.models import name_of
from sureloop.text import require_id


class Suite:
    """What `evaluate` and `sureloop eval` run.

    Args:
        name: Stored with its results.
        agent: An agent, or several variants by name. The others are compared with the first.
        cases: Cases, or the path of a JSON Lines file of them.
        world: Given an empty folder, makes the `deps` of one trial. It may yield them, as a
            pytest fixture does, and clean up afterwards.
        state: Given those `deps`, says by name how everything stands that a tool can change.
        scorers: The first decides whether a trial passes.
        pass_mark: The least that it must give.
        trials: For each case and variant.
    """

    def __init__(
        self,
        name: str,
        agent: Agent[Any] | Mapping[str, Agent[Any]],
        cases: Iterable[Case] | str | os.PathLike[str],
        *,
        world: Callable[[Path], Any] | None = None,
        state: Callable[[Any], Any] | None = None,
        scorers: Iterable[Scorer] = (task_success, clarity),
        pass_mark: float = 1,
        trials: int = 1,
    ) -> None:
        require_id("A suite's name", name)
        self.name, self.world, self.state = name, world, state
        self.pass_mark, self.trials = pass_mark, trials
        if not isinstance(agent, Mapping):
            agent = {getattr(agent, "name", ""): agent}
        self.variants: dict[str, Agent[Any]] = dict(agent)
        self.cases = load_cases(cases) if isinstance(cases, str | os.PathLike) else list(cases)
        plain = [from_autoevals(s) if hasattr(s, "eval_async") else s for s in scorers]
        self.scorers = {getattr(s, "__name__", type(s).__name__): s for s in plain}
        if not plain or len(self.scorers) < len(plain) or not all(map(callable, plain)):
            raise UsageError("scorers is one or more functions, each with a name of its own.")

    def check(self) -> None:
        """Refuse a suite whose scores would mean nothing."""
        if not self.variants or not all(isinstance(a, Agent) for a in self.variants.values()):
            raise UsageError(f"Suite {self.name}: give an Agent, or a dict of them by name.")
        for variant in self.variants:
            require_id("A variant's name", variant)
        if not self.cases or not all(isinstance(case, Case) for case in self.cases):
            raise UsageError(f"Suite {self.name} has no cases. Give it at least one Case.")
        twice, count = Counter(case.id for case in self.cases).most_common(1)[0]
        if count > 1:
            raise UsageError(f"{count} cases have the id {twice!r}. Give each its own.")
        tools = {name for agent in self.variants.values() for name in _tool_names(agent)}
        for case in self.cases:
            if case.changes is not None and not self.state:
                raise UsageError(f"Case {case.id} has changes, so give the suite state=.")
            # A misspelt forbidden call would never fail.
            for call in () if "*" in tools else (*case.calls, *case.forbidden):
                if call.tool not in tools and call.outcome != "unknown_tool":
                    known = ", ".join(sorted(tools)) or "none"
                    raise UsageError(f"Case {case.id} names {call.tool!r}. The tools are: {known}.")

    def fingerprint(self, trials: int) -> str:
        """Changes with the cases, the agents' parts, and the files that define their functions."""
        parts: list[Any] = [self.name, trials, self.pass_mark, self.cases, list(self.scorers)]
        parts += [scorer.__doc__ for scorer in self.scorers.values()]
        functions: list[Any] = [self.world, self.state, *self.scorers.values()]
        for name, agent in self.variants.items():
            model = agent.model
            parts += [name, model_name(agent), getattr(model, "_settings", None), agent.limits]
            parts += [agent.instructions, agent.output, agent.toolbox.record]
            functions += [getattr(model, "decide", type(model)), agent.instructions, *agent.checks]
            functions += [tool.function or tool.execute for tool in agent.toolbox.tools.values()]
        digest = hashlib.sha256(re.sub(r" at 0x\w+", "", ascii(parts)).encode())
        for path in sorted({path for function in functions if (path := _file_of(function))}):
            with contextlib.suppress(OSError):  # Typed at a prompt.
                digest.update(Path(path).read_bytes())
        return digest.hexdigest()[:16]


def model_name(agent: Agent[Any]) -> str:
    return name_of(agent.model)


def _tool_names(agent: Agent[Any]) -> set[str]:
    """With "*" if a toolset has more, which are not known until it is asked."""
    names = {"*" if hasattr(tool, "list_tools") else tool.name for tool in agent.tools}
    children = [tool.child for tool in agent.toolbox.tools.values() if tool.child]
    return names.union(*map(_tool_names, children))


def _file_of(function: Any) -> str | None:
    with contextlib.suppress(TypeError, OSError):
        return inspect.getfile(function)
    return None
