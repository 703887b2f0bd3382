"""What an eval found."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from sureloop.errors import UsageError
from sureloop.evals.stats import all_pass, sign_test, wilson
from sureloop.lowlevel import check_types
from sureloop.models import Usage

SIGNIFICANCE = 0.05
# The share of cases that need a score before a rate or a verdict means anything. Errors are
# seldom random, so the cases that are left are no fair sample.
MIN_SCORED = 0.9


@dataclass(frozen=True)
class Score:
    value: float  # From 0 to 1.
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One attempt of one variant at one case."""

    variant: str
    case: str
    number: int  # From 1.
    runs: tuple[str, ...] = ()  # A run's id for each turn.
    status: str = ""  # Of the last run.
    answer: str = ""
    passed: bool = False
    scores: dict[str, Score] = field(default_factory=dict)
    error: str | None = None  # Why there is no score: an outage, or a fault in the suite.
    steps: int = 0
    invalid_calls: int = 0
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0

    @property
    def why(self) -> str:
        """The error, or what the deciding scorer said."""
        return self.error or next((score.reason for score in self.scores.values()), "")


@dataclass(frozen=True)
class CaseInfo:
    request: tuple[str, ...]
    tags: tuple[str, ...] = ()
    expected: Any = None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One variant's figures. A trial with an error counts in `errors` and nowhere else."""

    cases: int = 0
    trials: int = 0
    passed: int = 0
    errors: int = 0
    rate: float | None = None  # The mean of the cases' pass rates. None if nothing was scored.
    low: float = 0  # The 95% interval of `rate`.
    high: float = 1
    k: int = 0
    pass_k: float | None = None  # The chance that k trials of a case all pass.
    scores: dict[str, float] = field(default_factory=dict)  # This and the rest: means per trial.
    steps: float = 0
    invalid_calls: float = 0
    tokens: float = 0
    cost_usd: float | None = None
    seconds: float = 0


@dataclass(frozen=True)
class Comparison:
    """A variant against a base, on the cases that both have scored."""

    variant: str
    base: str
    cases: int
    difference: float  # Of the pass rates. Positive if the variant is ahead.
    better: tuple[str, ...]  # Case ids.
    worse: tuple[str, ...]
    broken: tuple[str, ...]  # Those of `worse` that always passed, and now never do.
    p_value: float
    within_noise: bool
    fixed: tuple[str, ...] = ()  # Those of `better` that never passed, and now always do.
    unscored: int = 0  # Cases that both have, and that at least one has no score for.

    @property
    def conclusive(self) -> bool:
        """Whether enough cases have a score on both sides for a verdict."""
        return self.cases > 0 and self.cases >= MIN_SCORED * (self.cases + self.unscored)

    def __str__(self) -> str:
        if not self.conclusive:
            return (
                f"{self.variant} against {self.base}: no verdict, since {self.cases} of "
                f"{self.cases + self.unscored} cases have a score in both."
            )
        verdict = "within noise" if self.within_noise else "beyond noise"
        chance = "< 0.001" if self.p_value < 0.001 else f"= {self.p_value:.3f}"
        return (
            f"{self.variant} against {self.base}: {self.difference * 100:+.0f} points, better on "
            f"{len(self.better)} and worse on {len(self.worse)} of {self.cases} cases; "
            f"{verdict} (p {chance})."
        )


@dataclass(frozen=True, kw_only=True)
class Eval:
    """One evaluation of a suite, finished or not."""

    id: str
    suite: str
    created: float
    variants: dict[str, str]  # The name of each one's model. The first is the base of comparisons.
    cases: dict[str, CaseInfo]
    scorers: tuple[str, ...]  # The first decides whether a trial passes.
    trials_per_case: int
    fingerprint: str = ""  # Of all that was evaluated. An eval continues only while it holds.
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    damaged: int = 0  # Stored trials that cannot be read. They count as not yet run.

    @property
    def planned(self) -> int:
        return len(self.variants) * len(self.cases) * self.trials_per_case

    @property
    def size(self) -> str:
        """Such as "36 cases, 1 trial each"."""
        cases, trials = len(self.cases), self.trials_per_case
        return f"{cases} case{'s' * (cases != 1)}, {trials} trial{'s' * (trials != 1)} each"

    @property
    def complete(self) -> bool:
        """Whether every trial has been scored."""
        return sum(not trial.error for trial in self.trials) == self.planned

    @cached_property
    def _grid(self) -> dict[tuple[str, str], list[Trial]]:
        grid = defaultdict(list)
        for trial in sorted(self.trials, key=lambda trial: trial.number):
            grid[trial.variant, trial.case].append(trial)
        return dict(grid)

    def trials_of(self, variant: str, case: str) -> list[Trial]:
        return self._grid.get((variant, case), [])

    def tagged(self, tag: str) -> "Eval":
        """The part of this eval whose cases have that tag."""
        check_types(tag=(tag, str))
        cases = {name: case for name, case in self.cases.items() if tag in case.tags}
        return replace(self, cases=cases, trials=tuple(t for t in self.trials if t.case in cases))

    def _passes(self, variant: str) -> dict[str, list[bool]]:
        if not (isinstance(variant, str) and variant in self.variants):
            raise UsageError(f"There is no variant {variant!r}. Use: {', '.join(self.variants)}.")
        scored = {
            c: [t.passed for t in self.trials_of(variant, c) if not t.error] for c in self.cases
        }
        return {case: passes for case, passes in scored.items() if passes}

    def well_scored(self, variant: str) -> bool:
        """Whether enough of the variant's cases have a score for its pass rate to stand."""
        scored = len(self._passes(variant))
        return scored > 0 and scored >= MIN_SCORED * len(self.cases)

    def stats(self, variant: str | None = None) -> Stats:
        """The figures of one variant, by default the first."""
        variant = next(iter(self.variants)) if variant is None else variant
        passes = self._passes(variant).values()
        errors = sum(1 for t in self.trials if t.variant == variant and t.error)
        trials = [t for t in self.trials if t.variant == variant and not t.error]
        if not trials:
            return Stats(errors=errors)
        rate, k = fmean(map(fmean, passes)), min(map(len, passes))
        low, high = wilson(rate, len(passes))
        usage = sum((t.usage for t in trials), Usage())
        scores = {s: [t.scores[s].value for t in trials if s in t.scores] for s in self.scorers}
        return Stats(
            cases=len(passes),
            trials=len(trials),
            passed=sum(t.passed for t in trials),
            errors=errors,
            rate=rate,
            low=low,
            high=high,
            k=k,
            pass_k=fmean(all_pass(sum(case), len(case), k) for case in passes),
            scores={name: fmean(values) for name, values in scores.items() if values},
            steps=fmean(t.steps for t in trials),
            invalid_calls=fmean(t.invalid_calls for t in trials),
            tokens=usage.tokens / len(trials),
            cost_usd=None if usage.cost_usd is None else usage.cost_usd / len(trials),
            seconds=fmean(t.seconds for t in trials),
        )

    def compare(self, variant: str, base: str, earlier: "Eval | None" = None) -> Comparison:
        """Compare case by case with another variant, of this eval or of an `earlier` one."""
        check_types(earlier=(earlier, Eval | None))
        new, old = self._passes(variant), (earlier or self)._passes(base)
        gains = {case: fmean(new[case]) - fmean(old[case]) for case in new if case in old}
        better = tuple(case for case, gain in gains.items() if gain > 0)
        worse = tuple(case for case, gain in gains.items() if gain < 0)
        chance = sign_test(len(better), len(worse))
        return Comparison(
            variant=variant,
            base=f"{base} in {earlier.id}" if earlier else base,
            cases=len(gains),
            difference=fmean(gains.values()) if gains else 0,
            better=better,
            worse=worse,
            broken=tuple(case for case in worse if gains[case] == -1),
            p_value=chance,
            within_noise=chance >= SIGNIFICANCE,
            fixed=tuple(case for case in better if gains[case] == 1),
            unscored=len(self.cases.keys() & (earlier or self).cases.keys()) - len(gains),
        )

    def changes_since(self, earlier: "Eval") -> list[Comparison]:
        """Each variant against the one of its name in `earlier`, or against its only one."""
        check_types(earlier=(earlier, Eval))
        if len(self.variants) == len(earlier.variants) == 1:
            return [self.compare(next(iter(self.variants)), next(iter(earlier.variants)), earlier)]
        return [self.compare(v, v, earlier) for v in self.variants if v in earlier.variants]

    def comparisons(self) -> list[Comparison]:
        """Each further variant against the first."""
        base, *others = self.variants
        return [self.compare(variant, base) for variant in others]

    def require(self, rate: float = 1) -> None:
        """Fail a test unless every trial was scored and every variant reaches this pass rate."""
        __tracebackhide__ = True
        check_types(rate=(rate, int | float))
        if not 0 <= rate <= 1:
            raise UsageError("rate is a share from 0 to 1, such as 0.9.")
        low = [v for v in self.variants if (self.stats(v).rate or 0) < rate - 1e-9]
        if low or not self.complete:
            lines = [f"{v} passed {self.stats(v).rate or 0:.0%}, under {rate:.0%}." for v in low]
            lines += [
                f"{t.variant}, {t.case}: {'error: ' * bool(t.error)}{t.why} {' '.join(t.runs)}"
                for t in self.trials
                if t.error or (t.variant in low and not t.passed)
            ]
            raise AssertionError("\n".join(lines) or "The eval is not finished.")

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, with the figures worked out. `from_json` reads it back."""
        comparisons = [vars(c) | {"conclusive": c.conclusive} for c in self.comparisons()]
        figures = {
            "complete": self.complete,
            "stats": {variant: self.stats(variant) for variant in self.variants},
            "comparisons": comparisons,
        }
        return dict(to_jsonable_python(self) | to_jsonable_python(figures))

    @staticmethod
    def from_json(text: str | bytes) -> "Eval":
        try:
            return TypeAdapter(Eval).validate_json(text)
        except ValidationError:
            raise UsageError("That is not the JSON of an eval. Make it with --json.") from None
