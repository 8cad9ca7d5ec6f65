"""Every exception that teamtape raises on purpose, the checks of arguments that raise them, and its logger."""

import difflib
import logging
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from teamtape.schema.base import MAX_ID_CHARS, valid_text

logger = logging.getLogger("teamtape")


class Advice(NamedTuple):
    """What to do about an error, where a program and a command line would do it in different words."""

    in_python: str
    at_terminal: str


class TeamtapeError(Exception):
    """The base class of teamtape's errors. The message is `problem` followed by `advice`."""

    problem = ""
    advice: Advice | None = None
    option: str | None = None
    """The keyword whose value is at fault, if it is one."""

    def __init__(self, *args: object, advice: Advice | None = None, option: str | None = None) -> None:
        super().__init__(*([f"{args[0]} {advice.in_python}".strip()] if advice else args))
        self.problem, self.advice, self.option = str(args[0]) if advice else Exception.__str__(self), advice, option


class ConfigurationError(TeamtapeError, ValueError):
    """A team, model, tool or file is set up in a way that cannot work."""


class StorageError(TeamtapeError):
    """The database cannot be read or written."""


class ClusterError(TeamtapeError):
    """Ray, or an actor on it, cannot be started or reached."""


class OverloadedError(TeamtapeError):
    """Too many runs are in flight and waiting. Nothing was stored; try again later."""


class SessionBusyError(TeamtapeError):
    """Another run is under way in the session, and the call said `if_busy="reject"`. Nothing was stored."""


class Suspect(TeamtapeError):
    """The task was in the user's code when its actor died. Its sender moves it away from the other runs."""


class EnvironmentFailed(TeamtapeError):
    """An item's environment raised when it was made, asked for its outcome or closed."""


class EnvironmentLost(TeamtapeError):
    """The actor that held an item's environment has died. The evaluation builds the item again."""


class PayloadMissing(TeamtapeError):
    """An actor was sent only the hash of a payload that it lacks. The sender then sends it whole."""


class SessionNotFoundError(TeamtapeError, LookupError):
    """There is no such session, or it is another user's."""


class RunNotFoundError(TeamtapeError, LookupError):
    """There is no such run, or it is another user's."""


class RunNotContinuableError(TeamtapeError, ValueError):
    """The run exists, but cannot go on or be forked as asked."""


class RunFailedError(TeamtapeError):
    """Raised by `raise_for_status()` for a run that has no answer."""


class StopRun(TeamtapeError):
    """Raise this in a hook or a tool to stop the run, with the message as its reason."""


class InputCheckError(StopRun):
    """A pre-hook refuses the input."""


class OutputCheckError(StopRun):
    """A post-hook refuses the answer."""


ModelFault = Literal["transient", "rate_limit", "context", "fatal", "invalid"]


class ModelError(TeamtapeError):
    """One attempt to call a model failed. `fault` says what is worth doing about it.

    - `transient`, `rate_limit`: try again, after `retry_after` seconds if the server named a time.
    - `context`: the request is too long for the model.
    - `fatal`: no request will work until a person acts (the key, the quota, the address, the model's name).
    - `invalid`: this request will not work, though others may.
    """

    def __init__(self, message: str, fault: ModelFault = "invalid", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.fault = fault
        self.retry_after = retry_after


# The ways in which a tool call goes wrong that the engine tells apart.


class ArgumentError(TeamtapeError, ValueError):
    """The model's arguments do not fit the tool, which did not run. The text tells the model what to fix."""


class OutcomeUnknown(TeamtapeError):
    """Raise this in a tool that cannot tell whether its effect happened, as when a connection breaks mid-request."""


class ToolHookError(TeamtapeError):
    """A hook tried to run a tool in a way that its confirmation, or its being run only once, forbids."""


class ToolRefusedError(TeamtapeError):
    """The user's code called a tool directly inside a run, and the tool's rules forbid that."""


class ForgottenDependency(TeamtapeError, KeyError):
    """The run was started with this dependency, and was not given it again."""

    def __str__(self) -> str:
        return (
            f"This run was started with the dependency {self.args[0]!r}, which was not given again. "
            f"Go on with continue_run(..., dependencies={{{self.args[0]!r}: ...}})."
        )


class MCPToolError(TeamtapeError):
    """An MCP server could not be reached, or answered that the call failed."""


# Checks of names and arguments.


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or else lists them all."""
    names = list(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


class UnknownKeywordError(ConfigurationError, TypeError):
    """A TypeError, as Python's own would be."""


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for word in given:
        if word not in names:
            raise UnknownKeywordError(f"{what} has no keyword {word!r}. {nearest(word, names)}")


def check_id(**ids: object) -> None:
    """Ids and names are keys, so unlike other text they are refused rather than mended."""
    for name, value in ids.items():
        if value is None:
            continue
        if not isinstance(value, str) or not value:
            raise ConfigurationError(f"{name} must be a string that is not empty, and is {value!r}.")
        if len(value) > MAX_ID_CHARS:
            raise ConfigurationError(f"{name} has {len(value):,} characters, and the limit is {MAX_ID_CHARS}.")
        if valid_text(value) != value:
            raise ConfigurationError(f"{name}={value!r} holds a NUL or a lone surrogate.")


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be {wanted}, and is a {type(value).__name__}.", option=name)


def bad_value(name: str, value: object, wanted: str) -> ConfigurationError:
    return ConfigurationError(f"{name}={value!r} must be {wanted}.", option=name)


def check_count(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise bad_value(name, value, f"a whole number, {least} or more")
    return value
