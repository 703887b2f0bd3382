"""How a batch of runs went, from their summaries alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sureloop.evals.stats import percentile
from sureloop.lowlevel import Query, StoreSpec, Summary, check_types, open_store

_IN_DOUBT = "unknown_outcome"
_NO_FAILURE = ("running", "waiting", "cancelled", "rejected", "skipped", "repeated")


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """The runs that share a status and reason, or a tool and outcome."""

    name: str  # A status, or a tool.
    detail: str | None  # Its reason, or its outcome.
    count: int  # Of runs, or of calls.
    among: int  # All runs, or that tool's calls that have an outcome.
    rate: float  # `count` as a share of `among`.
    runs: int
    p50_seconds: float  # This and the rest are of the whole runs in which it occurs.
    p95_seconds: float
    tokens: float  # The mean.
    cost_usd: float | None  # The mean of those with a price.
    example: str  # The id of the newest.


@dataclass(frozen=True)
class Patterns:
    """Each list has failures first, and then the most frequent."""

    runs: int
    statuses: tuple[Pattern, ...]
    calls: tuple[Pattern, ...]


@dataclass
class Groups:
    """The runs behind each pattern, newest first."""

    runs: list[Summary]
    by_status: dict[tuple[str, str | None], list[Summary]]  # By status and reason.
    by_call: dict[tuple[str, str], dict[str, Summary]]  # By tool and outcome, then by id.
    calls: Counter[tuple[str, str]]


async def group_runs(store: StoreSpec, query: Query) -> Groups:
    """A child is no run of its own here: its calls count towards the run that it worked for.

    A query for one agent counts that agent's runs, whether or not they are children.
    """
    found = {run.id: run for run in await open_store(store).find(query)}
    groups = Groups([], defaultdict(list), defaultdict(dict), Counter())
    for run in found.values():
        top = run
        while top.parent in found:
            top = found[top.parent]
        if top.parent and query.agent is None:
            continue  # Its parent is older than the batch.
        if run is top:
            groups.runs.append(run)
            groups.by_status[run.status, run.reason].append(run)
        for tool, outcomes in run.outcomes.items():
            for outcome, count in outcomes.items():
                groups.by_call[tool, outcome][top.id] = top
                groups.calls[tool, outcome] += count
    return groups


async def find_patterns(store: StoreSpec = None, query: Query | None = None) -> Patterns:
    """Group the runs that `query` selects, by default all."""
    check_types(query=(query, Query | None))
    groups = await group_runs(store, query or Query())
    calls_of: Counter[str] = Counter()
    for (tool, _), count in groups.calls.items():
        calls_of[tool] += count
    total = len(groups.runs)
    statuses = [_pattern(*key, runs, len(runs), total) for key, runs in groups.by_status.items()]
    calls = [
        _pattern(*key, list(runs.values()), groups.calls[key], calls_of[key[0]])
        for key, runs in groups.by_call.items()
    ]
    statuses.sort(key=lambda p: (_rank("failed" if p.detail == _IN_DOUBT else p.name), -p.count))
    calls.sort(key=lambda p: (_rank(p.detail), -p.count))
    return Patterns(total, tuple(statuses), tuple(calls))


def _rank(name: str | None) -> int:
    """0 for a failure, 1 for what a person chose or has yet to choose, and 2 for a success."""
    return 2 if name in ("done", "ok") else 1 if name in _NO_FAILURE else 0


def _pattern(
    name: str, detail: str | None, runs: Sequence[Summary], count: int, among: int
) -> Pattern:
    seconds = sorted([run.seconds for run in runs])
    costs = [run.usage.cost_usd for run in runs if run.usage.cost_usd is not None]
    return Pattern(
        name=name,
        detail=detail,
        count=count,
        among=among,
        rate=count / among,
        runs=len(runs),
        p50_seconds=percentile(seconds, 0.5),
        p95_seconds=percentile(seconds, 0.95),
        tokens=sum(run.usage.tokens for run in runs) / len(runs),
        cost_usd=sum(costs) / len(costs) if costs else None,
        example=runs[0].id,
    )
