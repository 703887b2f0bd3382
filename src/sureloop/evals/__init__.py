"""Scores from what really happened: the calls, the end state, and then the answer."""

from sureloop.evals.braintrust import to_braintrust
from sureloop.evals.cases import Case, load_cases
from sureloop.evals.judges import from_autoevals, judge
from sureloop.evals.patterns import Pattern, Patterns, find_patterns
from sureloop.evals.results import Comparison, Eval, Score, Stats, Trial
from sureloop.evals.runner import evaluate, evaluate_sync
from sureloop.evals.scorers import Attempt, clarity, task_success
from sureloop.evals.storage import list_evals, read_eval
from sureloop.evals.suite import Suite

__all__ = [
    "Attempt",
    "Case",
    "Comparison",
    "Eval",
    "Pattern",
    "Patterns",
    "Score",
    "Stats",
    "Suite",
    "Trial",
    "clarity",
    "evaluate",
    "evaluate_sync",
    "find_patterns",
    "from_autoevals",
    "judge",
    "list_evals",
    "load_cases",
    "read_eval",
    "task_success",
    "to_braintrust",
]
