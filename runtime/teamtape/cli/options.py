"""What commands share: their arguments and options, and their exit codes."""

import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option


class Exit(IntEnum):
    finished = 0
    failed = 1
    usage = 2
    paused = 3
    stopped = 4
    cancelled = 5
    interrupted = 130


class OptionGroup:
    """A dataclass of flags that several commands share. A command declares it as one parameter."""


class UsageError(ValueError):
    """The command cannot be carried out as it was given."""


def flag(usage: str, help: str, **more: Any) -> Any:
    """`usage` is its names, and then the word for its value if it takes one: `--session -s ID`."""
    *names, last = words = usage.split()
    return Option(*words, help=help, **more) if last[0] == "-" else Option(*names, metavar=last, help=help, **more)


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def argument(usage: str, help: str, **more: Any) -> Any:
    return Argument(metavar=usage, help=help, **more)


Word = str | None
Words = list[str] | None
_TEAM = "The team. By default team.yaml, .yml, .json or .toml in this folder."
_DB = "A SQLite file or a PostgreSQL URL. By default the team's db, or else teamtape.db."
TeamOption = Annotated[Word, flag("--team -t FILE|MODULE:NAME", _TEAM, envvar="TEAMTAPE_TEAM")]
DbOption = Annotated[Word, flag("--db FILE|URL", _DB, envvar="TEAMTAPE_DB")]
TableOption = Annotated[Word, flag("--table NAME", "The session_table of --db.", envvar="TEAMTAPE_TABLE")]
JsonOption = Annotated[bool, flag("--json", "Print the result as JSON.")]
QuietOption = Annotated[bool, flag("--quiet -q", "Show no progress.")]
_INLINE = "Run in this process, which saves starting Ray."
InlineOption = Annotated[bool, flag("--inline", _INLINE, envvar="TEAMTAPE_INLINE")]
LimitOption = Annotated[Words, flag("--limit NAME=VALUE", "Tighten a limit, as in max_model_calls=10. Repeatable.")]
PermissionOption = Annotated[Words, flag("--permission NAME", "Allow the tools that need it. Repeatable.")]
InstructionsOption = Annotated[Word, flag("--instructions -i TEXT", "What to do differently.")]
ByOption = Annotated[Word, flag("--by NAME", "Who decides, for the record.")]
ModelOption = Annotated[Word, flag("--model NAME", "Write with another model: from the team's file, or module:name.")]
MostOption = Annotated[int, flag("--most -n N", "How many to list.", min=1, max=1_000_000)]
UserOption = Annotated[Word, flag("--user ID", "Only this user's.")]
EvaluationsOption = Annotated[bool, flag("--evals", "Include those of evaluations.")]
YesOption = Annotated[bool, flag("--yes -y", "Do not ask first.")]
RunArgument = Annotated[Word, argument("RUN", "A run's id, or the start of it. By default the latest run.")]


def confirm_deletion(what: str, yes: bool) -> None:
    if not (yes or sys.stdin.isatty()):
        raise UsageError(f"Deleting {what} cannot be undone. Add --yes to do it.")
    if not (yes or typer.confirm(f"Delete {what} for good?", err=True)):
        raise typer.Exit(Exit.cancelled)


def pairs(flag: str, given: Sequence[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in given or ():
        name, equals, value = each.partition("=")
        if not (name and equals):
            raise UsageError(f"{flag} takes NAME=VALUE, and was given {each!r}.")
        if name in found:
            raise UsageError(f"{flag} gives {name} twice.")
        found[name] = value
    return found


def limits(flag: str, given: Sequence[str] | None) -> dict[str, Any]:
    """They are read as a file's are, so `timeout_seconds=2m` works."""
    from teamtape.team.config.building import limits_of
    from teamtape.team.config.nodes import Node

    nodes = {name: Node(value, flag, 0, name) for name, value in pairs(flag, given).items()}
    return limits_of(Node(nodes, flag, 0, "it"))


def value_of(text: str) -> Any:
    """JSON if it is an object or a list, and otherwise the text, so that `007` stays as typed."""
    from teamtape.schema.base import json_or

    return json_or(text, text) if text.lstrip().startswith(("{", "[")) else text


def is_team(word: str) -> bool:
    """Whether a positional argument names a team."""
    from teamtape.team.config.imports import is_import_path
    from teamtape.team.config.reading import SUFFIXES

    return word.lower().endswith(SUFFIXES) or is_import_path(word)
