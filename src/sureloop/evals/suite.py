"""A suite: the agents to compare, the cases, and how a trial is set up and scored."""

import contextlib
import hashlib
import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sureloop import Agent, Tool
from sureloop.errors import UsageError
from sureloop.evals.cases import Case, load_cases
from sureloop.evals.judges import from_autoevals
from sureloop.evals.scorers import Scorer, clarity, task_success
from sureloop.lowlevel import check_types
from sureloop.models import Fallback, name_of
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
        scorers: Scorer | Iterable[Scorer] = (task_success, clarity),
        pass_mark: float = 1,
        trials: int = 1,
    ) -> None:
        require_id("A suite's name", name)
        check_types(
            cases=(cases, Iterable | os.PathLike),
            world=(world, Callable | None),
            state=(state, Callable | None),
            pass_mark=(pass_mark, int | float),
            trials=(trials, int),
        )
        self.name, self.world, self.state = name, world, state
        self.pass_mark, self.trials = pass_mark, trials
        if not isinstance(agent, Mapping):
            agent = {getattr(agent, "name", ""): agent}
        self.variants: dict[str, Agent[Any]] = dict(agent)
        self.cases = load_cases(cases) if isinstance(cases, str | os.PathLike) else list(cases)
        scorers = scorers if isinstance(scorers, Iterable) else [scorers]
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
        if not 0 <= self.pass_mark <= 1:
            raise UsageError("pass_mark is a score from 0 to 1, such as 0.8.")
        twice, count = Counter(case.id for case in self.cases).most_common(1)[0]
        if count > 1:
            raise UsageError(f"{count} cases have the id {twice!r}. Give each its own.")
        agents = _with_children(self.variants.values())
        # With "*" if a toolset has more, which are not known until it is asked.
        tools = {t.name if isinstance(t, Tool) else "*" for agent in agents for t in agent.tools}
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
        parts += [*self.variants, *(scorer.__doc__ for scorer in self.scorers.values())]
        functions: list[Any] = [self.world, self.state, *self.scorers.values()]
        functions += [case.world for case in self.cases]
        for agent in _with_children(self.variants.values()):
            for model in agent.model.models if isinstance(agent.model, Fallback) else [agent.model]:
                parts += [name_of(model), getattr(model, "_settings", None)]
                functions.append(getattr(model, "decide", type(model)))
            parts += [agent.instructions, agent.full_instructions(""), agent.toolbox.record]
            parts.append(agent.limits)
            functions += [agent.instructions, *agent.checks]
            functions += [tool.function or tool.execute for tool in agent.toolbox.tools.values()]
        digest, read = hashlib.sha256(re.sub(r" at 0x\w+", "", ascii(parts)).encode()), set()
        for function in functions:
            with contextlib.suppress(TypeError, OSError):  # No function, or typed at a prompt.
                if (path := inspect.getfile(function)) not in read:
                    read.add(path)
                    digest.update(Path(path).read_bytes())
        return digest.hexdigest()[:16]


def _with_children(agents: Iterable[Agent[Any]]) -> Iterator[Agent[Any]]:
    for agent in agents:
        yield agent
        yield from _with_children(tool.child for tool in agent.toolbox.tools.values() if tool.child)
