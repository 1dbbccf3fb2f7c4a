"""What tokens cost, in millionths of a dollar. Prices come from the user or from `genai-prices`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ClauseEquals, ModelInfo, ModelPrice, Provider, TieredPrices, Usage

from queuety_async.errors import InvalidDefinition

MILLION = 1_000_000
PRICE_VARIANTS = ("service_tier", "speed")
"""The fields of a request or a reply that choose among a model's prices."""


@dataclass(frozen=True)
class Price:
    """Dollars for a million tokens. Cached tokens cost `input`, and reasoning costs `output`, unless set."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
            if not (0 <= value < math.inf if is_number else value is None and field.default is None):
                raise InvalidDefinition(f"A price's {field.name} must be a number from 0 up, not {value!r}.")


@dataclass(frozen=True)
class PricedModel:
    info: ModelInfo
    provider: Provider | None
    """`None` if neither the URL nor the model's name tells."""

    def worst_cost(
        self, input_tokens: int, output_tokens: int, searches: int, request: Mapping[str, Any]
    ) -> int:
        """Every token counts at the dearest price that it could have, such as that of a cache write."""
        prices = self._prices(request)
        dearest = {True: Decimal(0), False: Decimal(0)}
        for name, price in vars(prices).items():
            if name.endswith("_mtok") and price is not None:
                is_output = name.startswith("output")
                dearest[is_output] = max(dearest[is_output], _dearest_tier(price, input_tokens))
        fees = prices.calc_price(Usage(web_searches=searches))["total_price"] * MILLION
        return math.ceil(input_tokens * dearest[False] + output_tokens * dearest[True] + fees)

    def cost(self, usage: Usage, reply: Mapping[str, Any]) -> int:
        return math.ceil(self._prices(reply).calc_price(usage)["total_price"] * MILLION)

    def _prices(self, fields: Mapping[str, Any]) -> ModelPrice:
        chosen = {name: fields[name] for name in PRICE_VARIANTS if isinstance(fields.get(name), str)}
        return self.info.get_prices(datetime.now(UTC), chosen)


def _dearest_tier(price: Decimal | TieredPrices, input_tokens: int) -> Decimal:
    if isinstance(price, TieredPrices):
        return max([price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)])
    return price


class PriceList:
    def __init__(self, own: Mapping[str, Price]) -> None:
        self._own = {model: _own_prices(model, price) for model, price in own.items()}
        self._listed = get_snapshot()

    def find(self, model: str, url: str) -> PricedModel:
        provider, info = self._provider_at(url), None
        with suppress(LookupError):
            provider, info = self._listed.find_provider_model(model, provider, None, None)
        if (own := self._own.get(model)) is not None:
            window = None if info is None else info.context_window
            return PricedModel(
                ModelInfo(model, ClauseEquals(model), context_window=window, prices=own), provider
            )
        # A model that is listed with no price for its input is billed in a way that we can't count.
        if info is None or info.get_prices(datetime.now(UTC)).input_mtok is None:
            raise InvalidDefinition(
                f"The model {model!r} has no known price, so the request was not sent. "
                f"Give metered_client prices={{{model!r}: Price(input=..., output=...)}}."
            )
        return PricedModel(info, provider)

    def _provider_at(self, url: str) -> Provider | None:
        """`None` for a gateway, whose models are then found by their names."""
        with suppress(LookupError):
            return self._listed.find_provider(None, None, url)
        return None


def _own_prices(model: str, price: Price) -> ModelPrice:
    if not isinstance(price, Price):
        raise InvalidDefinition(f"The price of {model!r} must be a Price, not a {type(price).__name__}.")
    given = {
        "input_mtok": price.input,
        "output_mtok": price.output,
        "cache_read_mtok": price.cache_read,
        "cache_write_mtok": price.cache_write,
        "output_reasoning_mtok": price.reasoning,
    }
    return ModelPrice(**{name: Decimal(str(value)) for name, value in given.items() if value is not None})
