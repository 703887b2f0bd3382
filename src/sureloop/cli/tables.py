"""Eval results and failure patterns, as tables."""

from collections.abc import Sequence
from datetime import datetime

from sureloop.cli.output import Part, one_line, say, say_table
from sureloop.evals import Eval, Pattern, Patterns, Stats, Trial

MAX_ROWS = 40


def say_eval(result: Eval) -> None:
    stats = {variant: result.stats(variant) for variant in result.variants}
    if len(stats) > 1:
        _say_grid(result)
    _say_failures(result)
    say((f"Eval {result.id}", "bold"), f" of {result.suite}: {result.size}")
    columns = [_figures(result, variant, figures) for variant, figures in stats.items()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    say_table(["", *stats], rows)
    for comparison in result.comparisons():
        if comparison.cases:
            say(str(comparison))
    if not result.complete:
        scored = sum(figures.trials for figures in stats.values())
        say((f"Unfinished: {scored} of {result.planned} trials have a score.", "yellow"))


def _figures(result: Eval, variant: str, stats: Stats) -> dict[str, str]:
    scores = {name: stats.scores.get(name) for name in result.scorers}
    figures = {
        "pass rate": f"{stats.rate or 0:.0%} ({stats.passed}/{stats.trials})",
        "95% interval": f"{stats.low:.0%} to {stats.high:.0%}",
        f"pass^{result.trials_per_case}": (
            f"{stats.pass_k or 0:.0%}" if stats.k == result.trials_per_case else "-"
        ),
        # The space keeps a scorer called "cost" apart from the figure.
        **{f"{name} ": "-" if mean is None else f"{mean:.2f}" for name, mean in scores.items()},
        "steps per trial": f"{stats.steps:.1f}",
        "invalid calls": f"{stats.invalid_calls:.2f}",
        "tokens": f"{stats.tokens:,.0f}",
        "cost": _dollars(stats.cost_usd),
        "seconds": f"{stats.seconds:.2f}",
    }
    if result.trials_per_case == 1:
        del figures["pass^1"]
    shown = figures if stats.trials else dict.fromkeys(figures, "-")
    return {"model": result.variants[variant], **shown, "errors": str(stats.errors)}


def _say_grid(result: Eval) -> None:
    rows = [
        [name, *(_cell(result.trials_of(v, name)) for v in result.variants), case.request[0][:60]]
        for name, case in result.cases.items()
    ]
    if len(rows) > MAX_ROWS:
        rows = [row for row in rows if len(set(row[1:-1])) > 1]
        say(f"The variants differ on {len(rows)} cases.")
    if rows:
        _say_some(["CASE", *result.variants, "REQUEST"], rows)


def _cell(trials: Sequence[Trial]) -> Part:
    scored = [trial.passed for trial in trials if not trial.error]
    if not scored:
        return ("error", "yellow") if trials else "-"
    text = f"{sum(scored)}/{len(scored)}" if scored[1:] else "pass" if scored[0] else "fail"
    return text, "green" if all(scored) else "red"


def _say_failures(result: Eval) -> None:
    """One example for each case and variant, and each error once."""
    examples: dict[object, Trial] = {}
    for variant in result.variants:
        for case in result.cases:
            for trial in result.trials_of(variant, case):
                if not trial.passed:
                    examples.setdefault((variant, trial.error or case), trial)
    rows: list[list[Part]] = [
        [
            trial.variant,
            trial.case,
            trial.runs[-1][:8] if trial.runs else "-",
            (f"error: {trial.error}", "yellow") if trial.error else one_line(trial.why, 200),
        ]
        for trial in sorted(examples.values(), key=lambda trial: not trial.error)
    ]
    if rows:
        _say_some(["VARIANT", "CASE", "RUN", "WHY IT FAILED"], rows)


def _say_some(header: Sequence[str], rows: Sequence[Sequence[Part]]) -> None:
    say_table(header, rows[:MAX_ROWS])
    if len(rows) > MAX_ROWS:
        say((f"And {len(rows) - MAX_ROWS:,} more. --json has them all.", "dim"))
    say()


def say_evals(results: Sequence[Eval]) -> None:
    if not results:
        say("No evals yet. Run one with `sureloop eval SUITE`.")
        return
    rows = []
    for result in results:
        rates = {variant: result.stats(variant).rate for variant in result.variants}
        scored = [f"{variant} {rate:.0%}" for variant, rate in rates.items() if rate is not None]
        started = f"{datetime.fromtimestamp(result.created):%Y-%m-%d %H:%M}"
        state = "complete" if result.complete else "unfinished"
        rows.append([result.id, started, result.suite, state, ", ".join(scored)])
    say_table(["EVAL", "STARTED", "SUITE", "STATE", "PASS RATES"], rows)


def say_patterns(patterns: Patterns) -> None:
    if not patterns.runs:
        say("No runs match.")
        return
    figures = ["RATE", "P50", "P95", "TOKENS", "COST", "EXAMPLE"]
    _say_some(["STATUS", "REASON", "RUNS", *figures], list(map(_pattern_row, patterns.statuses)))
    if patterns.calls:
        _say_some(["TOOL", "OUTCOME", "CALLS", *figures], list(map(_pattern_row, patterns.calls)))
    legend = "Times, mean tokens and mean cost are of whole runs. A call's rate is within its tool."
    say((f"{patterns.runs:,} runs. {legend}", "dim"))


def _pattern_row(pattern: Pattern) -> list[Part]:
    return [
        pattern.name,
        (pattern.detail or "-", "" if pattern.detail in (None, "ok") else "yellow"),
        f"{pattern.count:,}",
        f"{pattern.rate:.1%}",
        f"{pattern.p50_seconds:.2f} s",
        f"{pattern.p95_seconds:.2f} s",
        f"{pattern.tokens:,.0f}",
        _dollars(pattern.cost_usd),
        pattern.example,
    ]


def _dollars(cost: float | None) -> str:
    return "-" if cost is None else f"${cost:.4f}"
