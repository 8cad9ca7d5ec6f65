"""A model's keywords, which are also its attributes. Errors name the keyword and never quote a secret."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NoReturn, Self

from pydantic import ConfigDict, Field, InstanceOf, ValidationError

from teamtape.models.base import Model, Prices
from teamtape.schema.base import Record
from teamtape.schema.errors import ConfigurationError, logger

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


class SettableModel(Model):
    """A new value is checked as the keyword would be, and replaces `_options`, which is how a team notices it.

    What the engine reads are plain attributes too. The rest stay in `_options`, whose repr shows no secret.
    """

    _options_type: ClassVar[type[ModelOptions]] = ModelOptions
    _options: ModelOptions

    def __init__(self, id: str, **options: Any) -> None:
        self._options = self._options_type.parse(type(self).__name__, {"id": id, **options})
        vars(self).update({name: self._options.read(name) for name in ModelOptions.model_fields})
        self._warn(self._options.without_effect())

    def __getattr__(self, name: str) -> Any:
        if name in self._options_type.model_fields and "_options" in vars(self):
            return _read_only(self._options.read(name))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may set attributes before it calls __init__, and may define its own properties.
        if name.startswith("_") or "_options" not in vars(self) or hasattr(getattr(type(self), name, None), "__set__"):
            super().__setattr__(name, value)
        elif name in self._options_type.model_fields:
            try:
                self._set_option(name, value)
            except ConfigurationError as error:
                if self._is_built_in():
                    raise
                # The subclass may mean something else by the name.
                self._warn([f"{error} It is kept as a plain attribute."])
                super().__setattr__(name, value)
        else:
            self._warn_if_misspelt(name)
            super().__setattr__(name, value)

    def _set_option(self, name: str, value: Any) -> None:
        old = self._options
        new = old.with_option(type(self).__name__, name, value)
        if name == "fallbacks" and _leads_to(self, new):
            raise ConfigurationError(f"The fallbacks of the model {self.id!r} lead back to it.")
        self._options = new
        for changed in {name, "max_output_tokens"}:
            if changed in vars(self) or hasattr(type(self), changed):
                vars(self)[changed] = new.read(changed)
        known = old.without_effect()
        self._warn([reason for reason in new.without_effect() if reason not in known])

    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("teamtape.")

    def _warn(self, reasons: list[str]) -> None:
        for reason in reasons:
            logger.warning("Model %r: %s", self.id, reason)

    def _warn_if_misspelt(self, name: str) -> None:
        if hasattr(self, name):
            return
        # A subclass has attributes of its own, so only a near miss is suspect.
        is_ours = self._is_built_in()
        close = difflib.get_close_matches(name, self._options_type.model_fields, 1, 0.6 if is_ours else 0.9)
        if close or is_ours:
            hint = f" Did you mean {close[0]!r}?" if close else ""
            self._warn([f"{type(self).__name__} has no setting {name!r}, so setting it has no effect.{hint}"])


def _leads_to(model: Model, start: Model | ModelOptions) -> bool:
    return any(fallback is model or _leads_to(model, fallback) for fallback in start.fallbacks)


class _ReadOnly(dict[str, Any]):
    """A change in place would be neither checked nor noticed."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A model's setting cannot be changed in place. Assign a new dict to the attribute.")

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _read_only(value: Any) -> Any:
    if isinstance(value, dict):
        return _ReadOnly({key: _read_only(item) for key, item in value.items()})
    return [_read_only(item) for item in value] if isinstance(value, list) else value
