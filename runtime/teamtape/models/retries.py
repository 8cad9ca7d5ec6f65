"""Whether a model is asked again after a fault, and how soon."""

import random

from teamtape.models.base import Model
from teamtape.schema.errors import ModelError

_MAX_BACKOFF_SECONDS = 30
_MAX_WAIT_SECONDS = 120
"""A server that asks for longer has run out of quota for the hour or the day. The openai SDK draws the same line."""


def retry_delay(model: Model, error: ModelError, retries: int) -> float | None:
    """None if it has failed for good."""
    if error.fault not in ("transient", "rate_limit") or retries >= model.retries or _is_for_long(error):
        return None
    if error.retry_after is not None:
        return error.retry_after * random.uniform(1, 1.2)
    return min(model.retry_delay * 2.0 ** min(retries, 30), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


def given_up(error: ModelError, retries: int) -> ModelError:
    if _is_for_long(error):
        return ModelError(f"{error} It asks for a wait of {error.retry_after:,.0f} s, which is too long.", "fatal")
    return ModelError(f"{error} (tried {retries + 1} times)", error.fault) if retries else error


def _is_for_long(error: ModelError) -> bool:
    return (error.retry_after or 0) > _MAX_WAIT_SECONDS
