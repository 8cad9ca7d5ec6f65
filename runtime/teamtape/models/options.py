"""Checks on a model's keywords, with errors that name the keyword and never quote a secret."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, InstanceOf, ValidationError

from teamtape.models.base import Model, Prices
from teamtape.schema.base import Record
from teamtape.schema.errors import ConfigurationError

Count = Annotated[int, Field(gt=0, strict=True)]


class ModelOptions(Record):
    """The keywords that every model takes, for the engine to read."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    id: str = Field(pattern=r"\S")
    prices: Prices | None = None
    retries: int = Field(default=Model.retries, ge=0, strict=True)
    retry_delay: float = Field(default=Model.retry_delay, ge=0, strict=True)
    fallbacks: Sequence[InstanceOf[Model]] = ()
    max_concurrency: Count | None = None
    max_output_tokens: Count | None = None

    @classmethod
    def parse(cls, owner: str, keywords: Mapping[str, Any]) -> Self:
        for name in keywords.keys() - cls.model_fields.keys():
            nearest = difflib.get_close_matches(name, cls.model_fields, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(cls.model_fields)}."
            raise ConfigurationError(f"{owner} has no keyword {name!r}. {hint}")
        try:
            return cls(**keywords)
        except ValidationError as error:
            first = error.errors()[0]
            where, why = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise ConfigurationError(
            f"{owner} got a bad {where}: {why[0].lower()}{why[1:]}.", option=where.partition(".")[0]
        )

    def read(self, name: str) -> Any:
        """The value of the model's attribute."""
        return getattr(self, name)

    def with_option(self, owner: str, name: str, value: Any) -> Self:
        checked = self.parse(owner, {"id": self.id, name: value})
        return self.model_copy(update=self._updates(name, getattr(checked, name)))

    def _updates(self, name: str, value: Any) -> dict[str, Any]:
        """The new value, and what it replaces in other options."""
        return {name: value}

    def without_effect(self) -> list[str]:
        """A sentence for each option that was given and can have no effect."""
        if not self.retries and self.retry_delay not in (0, Model.retry_delay):
            return ["retry_delay has no effect with retries=0."]
        return []
