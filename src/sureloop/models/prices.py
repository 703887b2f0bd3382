"""What a reply cost: by the user's own price, or else by the genai-prices table."""

import functools
import math
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from sureloop.errors import UsageError
from sureloop.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")


@dataclass(frozen=True)
class Price:
    """US dollars for a million tokens.

    Cached tokens cost as much as `input` unless given, and those written for an hour twice that.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None

    def __post_init__(self) -> None:
        rates = [self.input, self.output, *(rate or 0 for rate in astuple(self)[2:])]
        if not all(isinstance(rate, int | float) and 0 <= rate < math.inf for rate in rates):
            raise UsageError("A price is a number of US dollars for a million tokens, 0 or more.")

    def cost(self, usage: Usage, hour_cache_tokens: int = 0) -> float:
        return _cost(usage, hour_cache_tokens, *vars(self).values())


def _cost(usage: Usage, hour_tokens: int, *rates: float | None) -> float:
    """`rates` are in the order of a Price's fields."""
    fresh, output, read, write, hour = rates
    fresh = fresh or 0
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    hour_tokens = min(hour_tokens, usage.cache_write_tokens)
    per_million = (
        max(usage.input_tokens - cached, 0) * fresh
        + usage.output_tokens * (output or 0)
        + usage.cache_read_tokens * (fresh if read is None else read)
        + (usage.cache_write_tokens - hour_tokens) * (fresh if write is None else write)
        + hour_tokens * (2 * fresh if hour is None else hour)
    )
    return per_million / 1e6


class Listing:
    """A model's entry in the table.

    The sum is ours because `calc_price` checks every price again for each reply, which takes about
    as long as the rest of a request. A test compares the two on the whole table.
    """

    def __init__(self, entry: "ModelInfo") -> None:
        self._entry = entry
        self.context_tokens = entry.context_window

    def cost(self, usage: Usage, hour_cache_tokens: int = 0) -> float:
        prices = vars(self._entry.get_prices(datetime.now(UTC)))  # Some depend on the date or hour.

        def rate(key: str) -> float | None:
            price = prices.get(key)
            if price is not None and hasattr(price, "tiers"):
                reached = [tier.price for tier in price.tiers if usage.input_tokens > tier.start]
                price = reached[-1] if reached else price.base
            return None if price is None else float(price)

        fresh, output, read, write, hour = map(rate, _RATES)
        hour = (fresh if write is None else write) if hour is None else hour
        for_request = (rate("requests_kcount") or 0) / 1000
        return _cost(usage, hour_cache_tokens, fresh, output, read, write, hour) + for_request


@functools.cache
def listed(model: str, provider: str | None, url: str | None) -> Listing | None:
    """The table's entry for a model. The first call loads the table, which is slow."""
    import genai_prices

    nothing = genai_prices.Usage()
    try:
        if url:
            return Listing(genai_prices.calc_price(nothing, model, provider_api_url=url).model)
        name = model.removeprefix("google/") if provider == "google" else model
        return Listing(genai_prices.calc_price(nothing, name, provider_id=provider).model)
    except LookupError:
        return None
