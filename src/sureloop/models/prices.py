"""What a reply cost: by the user's own price, or else by the genai-prices table."""

import functools
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from typing import Any

from sureloop.errors import UsageError
from sureloop.messages import Usage

Pricer = Callable[[Usage], float]


@dataclass(frozen=True)
class Price:
    """US dollars for a million tokens. Cached tokens cost as much as `input` unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        rates = [self.input, self.output, *(rate or 0 for rate in astuple(self)[2:])]
        if not all(isinstance(rate, int | float) and 0 <= rate < math.inf for rate in rates):
            raise UsageError("A price is a number of US dollars for a million tokens, 0 or more.")

    def cost(self, usage: Usage) -> float:
        return _cost(usage, self.input, self.output, self.cache_read, self.cache_write)


def _cost(usage: Usage, fresh: Any, output: Any, read: Any, write: Any) -> float:
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    per_million: float = (
        max(usage.input_tokens - cached, 0) * (fresh or 0)
        + usage.output_tokens * (output or 0)
        + usage.cache_read_tokens * ((fresh or 0) if read is None else read)
        + usage.cache_write_tokens * ((fresh or 0) if write is None else write)
    )
    return per_million / 1e6


@functools.cache
def listed(model: str, provider: str | None, url: str | None) -> Pricer | None:
    """The table's price for a model. The first call loads the table, which is slow.

    The sum is ours because the table's own checks every price again for each reply.
    """
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, entry = get_snapshot().find_provider_model(model, None, provider, url)
    except LookupError:
        return None

    def cost(usage: Usage) -> float:
        prices = vars(entry.get_prices(datetime.now(UTC)))  # Some change by the date or the hour.

        def rate(key: str) -> float | None:
            price = prices.get(key)
            if price is not None and hasattr(price, "tiers"):
                reached = [tier.price for tier in price.tiers if usage.input_tokens > tier.start]
                price = reached[-1] if reached else price.base
            return None if price is None else float(price)

        rates = map(rate, ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok"))
        return _cost(usage, *rates) + (rate("requests_kcount") or 0) / 1000

    return cost
