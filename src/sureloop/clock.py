"""The time that events and expiry go by, and the wait between retries."""

import random
import time

offset = 0.0  # Moved by `sureloop.testing.Clock`.


def now() -> float:
    return time.time() + offset


def backoff(failures: int, first: float, longest: float, jitter: float = 0.5) -> float:
    """Seconds to wait before a retry. It doubles with each earlier failure, and has jitter."""
    return min(first * 2.0 ** min(failures, 32), longest) * random.uniform(1 - jitter, 1)
