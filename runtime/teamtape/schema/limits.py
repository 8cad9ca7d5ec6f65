"""The budget of a run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import Field, ValidationError

from teamtape.schema.base import Record
from teamtape.schema.errors import ConfigurationError, refuse_unknown
from teamtape.schema.steps import StopReason

# Limits as they are stored and mailed. A missing name means no limit.
Caps = dict[str, float]


class Limits(Record):
    """Hard limits on one run, its members included. `None` lifts a limit."""

    max_rounds: int | None = Field(default=10, ge=1)
    max_steps: int | None = Field(default=100, ge=0)
    timeout_seconds: float | None = Field(default=600, gt=0, allow_inf_nan=False)
    max_model_calls: int | None = Field(default=100, ge=0)
    max_tool_calls: int | None = Field(default=200, ge=0)
    max_tokens: int | None = Field(default=None, ge=0)
    max_cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    if not TYPE_CHECKING:

        def __init__(self, **given: Any) -> None:
            refuse_unknown("Limits", given, type(self).model_fields)
            try:
                super().__init__(**given)
            except ValidationError as error:
                fault = error.errors()[0]
                problem = f"Limits: {fault['loc'][0]}={fault['input']!r} is not allowed. {fault['msg']}."
                raise ConfigurationError(problem) from None

    def caps(self) -> Caps:
        """The limits by name, without those that are None."""
        return {name: value for name, value in self if value is not None}

    def chosen(self) -> dict[str, float | None]:
        """Only the limits that were set explicitly, so that a default never overrides a choice made elsewhere."""
        return {name: value for name, value in self if name in self.model_fields_set}


def as_limits(given: Limits | Mapping[str, Any] | None, name: str = "limits") -> Limits:
    if not isinstance(given, Limits | Mapping | None):
        raise ConfigurationError(f"{name} must be Limits(...) or a dict, such as {{'max_cost': 5}}, and is {given!r}.")
    return given if isinstance(given, Limits) else Limits(**given or {})


def looser(caps: Caps, wanted: Mapping[str, float | None]) -> list[str]:
    """The wanted limits that `tightened` ignores."""
    return [name for name, cap in wanted.items() if name in caps and (cap is None or cap > caps[name])]


def tightened(caps: Caps, wanted: dict[str, float | None]) -> Caps:
    return caps | {name: min(cap, caps.get(name, cap)) for name, cap in wanted.items() if cap is not None}


def extended(caps: Caps, wanted: dict[str, float | None]) -> Caps:
    raised = {name: wanted.get(name, cap) for name, cap in caps.items()}
    return {name: max(cap, caps[name]) for name, cap in raised.items() if cap is not None}


class Denial(Record):
    reason: StopReason
    holder: str
    """The path of the run whose limit this is."""
    message: str
    wait: bool = False
    """Only calls in flight are in the way, so it is worth asking again."""


UNHEARD = Denial(reason="aborted", holder="", message="The user has sent a message, which the run must hear first.")
NOT_RECORDED = Denial(reason="offline", holder="", message="No reply to this request is recorded.")
DRAINING = Denial(reason="cancelled", holder="", message="The run is being handed over.")
