"""Every exception that teamtape raises on purpose."""

from typing import Literal, NamedTuple


class Advice(NamedTuple):
    """What to do about an error, where a program and a command line would do it in different words."""

    in_python: str
    at_terminal: str


class TeamtapeError(Exception):
    """The base of teamtape's own errors. Its class is its kind, and its text is its `problem` and then its `advice`."""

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
