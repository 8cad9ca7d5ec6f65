"""The arguments and options that commands share."""

from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from teamtape.cli.exits import UsageError

TeamOption = Annotated[
    str | None,
    Option(
        "--team",
        "-t",
        envvar="TEAMTAPE_TEAM",
        metavar="FILE|MODULE:NAME",
        help="The team. By default team.yaml, .yml, .json or .toml in this folder.",
    ),
]
DbOption = Annotated[
    str | None,
    Option(
        "--db",
        envvar="TEAMTAPE_DB",
        metavar="FILE|URL",
        help="A SQLite file or a PostgreSQL URL. By default the team's db, or else teamtape.db.",
    ),
]
TableOption = Annotated[
    str | None, Option("--table", envvar="TEAMTAPE_TABLE", metavar="NAME", help="The session_table of --db.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
QuietOption = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
InlineOption = Annotated[
    bool, Option("--inline", envvar="TEAMTAPE_INLINE", help="Run in this process, which saves starting Ray.")
]
LimitOption = Annotated[
    list[str] | None,
    Option("--limit", metavar="NAME=VALUE", help="Tighten a limit, as in max_model_calls=10. Repeatable."),
]
PermissionOption = Annotated[
    list[str] | None, Option("--permission", metavar="NAME", help="Allow the tools that need it. Repeatable.")
]
InstructionsOption = Annotated[
    str | None, Option("--instructions", "-i", metavar="TEXT", help="What to do differently.")
]
ModelOption = Annotated[
    str | None,
    Option("--model", metavar="NAME", help="Write with another model: one from the team's file, or module:name."),
]
MostOption = Annotated[int, Option("--most", "-n", min=1, max=1_000_000, metavar="N", help="How many to list.")]
UserOption = Annotated[str | None, Option("--user", metavar="ID", help="Only this user's.")]
EvaluationsOption = Annotated[bool, Option("--evals", help="Include those of evaluations.")]
RunArgument = Annotated[
    str | None, Argument(metavar="RUN", help="A run's id, or the start of it. By default the latest run.")
]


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
    import json

    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def is_team(word: str) -> bool:
    """Whether a positional argument names a team."""
    from teamtape.team.config.imports import is_import_path
    from teamtape.team.config.reading import SUFFIXES

    return word.lower().endswith(SUFFIXES) or is_import_path(word)
