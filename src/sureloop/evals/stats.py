"""The arithmetic of pass rates. The case is the unit, since its trials are not independent."""

import math
from collections.abc import Sequence

_Z = 1.959964  # For 95%.


def wilson(rate: float, count: int) -> tuple[float, float]:
    """The 95% interval of a proportion, which stays sensible at 0, at 1 and for few cases."""
    spread = _Z * math.sqrt(rate * (1 - rate) * count + _Z**2 / 4)
    low, high = ((rate * count + _Z**2 / 2 + d) / (count + _Z**2) for d in (-spread, spread))
    return max(0.0, min(low, rate)), min(1.0, max(high, rate))


def all_pass(passed: int, trials: int, k: int) -> float:
    """The chance that k of a case's trials, drawn without replacement, all passed."""
    return math.comb(passed, k) / math.comb(trials, k)


def sign_test(better: int, worse: int) -> float:
    """The chance of so uneven a split of the cases that differ, if neither side is better."""
    differ = better + worse
    ways = tail = 1
    for n in range(min(better, worse)):
        ways = ways * (differ - n) // (n + 1)
        tail += ways
    return min(1.0, 2 * tail / (1 << differ))


def percentile(ordered: Sequence[float], share: float) -> float:
    """The nearest-rank percentile of sorted values."""
    return ordered[max(math.ceil(share * len(ordered)), 1) - 1] if ordered else 0.0
