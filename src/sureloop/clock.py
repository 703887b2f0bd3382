"""The time that events, expiry and retry windows go by."""

import time

offset = 0.0  # Moved by `sureloop.testing.Clock`.


def now() -> float:
    return time.time() + offset
