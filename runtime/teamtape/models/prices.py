"""What a call cost: by the model's own prices, or else by the table that comes with genai-prices."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from teamtape.models.base import Listing, Model
from teamtape.schema.chat import Usage

# Nobody can serve these for themselves, so whatever stands at an unknown address pays their maker's list price.
_CLOSED = {
    "openai": r"gpt-(?!oss)|chatgpt-|o\d(-|$)",
    "anthropic": r"claude-",
    "google": r"gemini-",
    "x-ai": r"grok-",
}


def cost_of(model: Model, usage: Usage) -> float | None:
    """None if it has no prices, and the table has none for it."""
    return model.prices.cost(usage) if model.prices else listed_cost(model.listing(), usage)


def listed_cost(listing: Listing | None, usage: Usage, calls: int = 1) -> float | None:
    """Several calls are priced as so many equal ones, since a long prompt may have a dearer rate."""
    if listing is None or (found := _find(listing)) is None:
        return None
    import genai_prices

    calls = max(1, calls)
    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    counts |= {"cache_read_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens}

    def cost(share: Callable[[int], int]) -> float:
        each = genai_prices.Usage(**{name: share(count) for name, count in counts.items()})
        return float(genai_prices.calc_price(each, found[0], provider_id=found[1]).total_price)

    if calls == 1:
        return cost(int)
    # What does not divide is priced as one more, small call. Its parts need not add up, so it is all fresh input.
    rest = Usage(input_tokens=usage.input_tokens % calls, output_tokens=usage.output_tokens % calls)
    return calls * cost(lambda count: count // calls) + (listed_cost(listing, rest) or 0)


@functools.lru_cache(maxsize=256)
def _find(listing: Listing) -> tuple[str, str] | None:
    """The model's and the provider's names in the table, which is slow to import and so is not asked in vain."""
    name = listing.model.lower().rpartition("/")[2]
    tries: list[tuple[str, dict[str, Any]]] = []
    if listing.url and listing.url.startswith("https:"):
        tries.append((listing.model, {"provider_api_url": listing.url}))
    if listing.provider:
        tries.append((listing.model, {"provider_id": listing.provider}))
    tries += [(name, {"provider_id": maker}) for maker, ids in _CLOSED.items() if re.match(ids, name)]
    for model, where in tries:
        import genai_prices

        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1000), model, **where)
            # An entry without a price for tokens says that the model exists, and not that it is free.
            if found.total_price or model.endswith(":free"):
                return model, found.provider.id
    return None
