"""Checking the arguments of protocols, which may come from code or from a config file."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, TypeVar

from teamtape.schema.errors import ConfigurationError
from teamtape.schema.names import nearest, refuse_unknown

T = TypeVar("T")

OTHERS = "*"
"""In a setting given per member, the key for every member that is not named."""

# A protocol is checked each time that its team is built or changed, and should warn once.
_warned: "weakref.WeakValueDictionary[tuple[int, str], Settings]" = weakref.WeakValueDictionary()


class Settings:
    """The base of frozen dataclasses that check their own arguments."""

    if not TYPE_CHECKING:

        def __new__(cls, *_: Any, **given: Any) -> "Settings":
            refuse_unknown(cls.__name__, given, keywords(cls))
            return super().__new__(cls)

    def _keep(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _warn(self, *messages: str) -> None:
        for message in messages:
            if (id(self), message) not in _warned:
                _warned[id(self), message] = self
                logging.getLogger("teamtape").warning("%s: %s", type(self).__name__, message)


def keywords(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def whole_number(owner: str, option: str, value: object, least: int = 0) -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, bool) or not isinstance(number, int) or number < least:
        raise ConfigurationError(
            f"{owner}: {option} must be a whole number of at least {least}, and is {value!r}.", option=option
        )
    return number


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigurationError(f"{what} must be True or False, and is {value!r}.")
    return value


def one_of(what: str, value: object, words: Sequence[str], option: str) -> str:
    word = str(value).strip().lower()
    if not isinstance(value, str) or word not in words:
        raise ConfigurationError(f"{what} cannot be {value!r}. {nearest(word, words)}", option=option)
    return word


def member_name(what: str, value: object) -> str:
    """A member may be given by its name, or as itself."""
    name = value if isinstance(value, str) else getattr(value, "name", None) or getattr(value, "__name__", None)
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"{what} must be the name of a member, and is {value!r}.")
    return name


def member_names(what: str, value: object) -> tuple[str, ...]:
    """One member or a list of them, without repeats."""
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(member_name(what, each) for each in listed))


def check_members(what: str, names: Iterable[str], members: Sequence[str], option: str) -> None:
    for name in names:
        if name not in members:
            raise ConfigurationError(f"{what} cannot name {name!r}. {nearest(name, members)}", option=option)


def per_member(what: str, value: object, kind: type, read: Callable[[object], T]) -> T | dict[str, T]:
    """One setting for all, or a dict of them by member. A dict that holds a keyword of `kind` is one setting."""
    if not isinstance(value, Mapping) or any(key in keywords(kind) for key in value):
        return read(value)
    settings = {}
    for key, each in value.items():
        name = member_name(f"A key of {what}", key)
        try:
            settings[name] = read(each)
        except ConfigurationError as error:
            hint = f"If {name!r} is no member, it is no keyword either. {nearest(name, keywords(kind))}"
            raise ConfigurationError(f"{what} for {name!r}: {error} {hint}", option=what) from None
    return settings


def by_member(setting: Any) -> Mapping[str, Any]:
    """What `per_member` returned, always as a dict."""
    return setting if isinstance(setting, Mapping) else {OTHERS: setting}


def cycle_in(predecessors: Mapping[str, Sequence[str]]) -> str | None:
    """One cycle, written out for an error message, if there is any."""
    try:
        TopologicalSorter(predecessors).prepare()
    except CycleError as error:
        return " > ".join(error.args[1])
    return None
