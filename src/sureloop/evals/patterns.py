"""How a batch of runs went, from their summaries alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sureloop.evals.stats import percentile
from sureloop.lowlevel import Query, StoreSpec, Summary, open_store


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """The runs that share a status and reason, or a tool and outcome."""

    name: str  # A status, or a tool.
    detail: str | None  # Its reason, or its outcome.
    count: int  # Of runs, or of calls.
    rate: float  # Among all runs, or among that tool's calls.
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


async def find_patterns(store: StoreSpec = None, query: Query | None = None) -> Patterns:
    """Group the runs that `query` selects, by default all."""
    runs = await open_store(store).find(query or Query())
    by_status, by_call = defaultdict(list), defaultdict(list)
    calls: dict[tuple[str, str], int] = defaultdict(int)
    calls_of: dict[str, int] = defaultdict(int)
    for run in runs:
        by_status[run.status, run.reason].append(run)
        for tool, outcomes in run.outcomes.items():
            for outcome, count in outcomes.items():
                by_call[tool, outcome].append(run)
                calls[tool, outcome] += count
                calls_of[tool] += count
    statuses = [_pattern(*key, group, len(group), len(runs)) for key, group in by_status.items()]
    tools = [_pattern(*key, group, calls[key], calls_of[key[0]]) for key, group in by_call.items()]
    return Patterns(
        len(runs),
        tuple(sorted(statuses, key=lambda p: (p.name == "done", -p.count))),
        tuple(sorted(tools, key=lambda p: (p.detail == "ok", -p.count))),
    )


def _pattern(
    name: str, detail: str | None, runs: Sequence[Summary], count: int, among: int
) -> Pattern:
    seconds = sorted([run.seconds for run in runs])
    costs = [run.usage.cost_usd for run in runs if run.usage.cost_usd is not None]
    return Pattern(
        name=name,
        detail=detail,
        count=count,
        rate=count / among,
        runs=len(runs),
        p50_seconds=percentile(seconds, 0.5),
        p95_seconds=percentile(seconds, 0.95),
        tokens=sum(run.usage.tokens for run in runs) / len(runs),
        cost_usd=sum(costs) / len(costs) if costs else None,
        example=runs[0].id,
    )
