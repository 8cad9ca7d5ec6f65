"""Reading the arguments that a model wrote, and telling it what is wrong with them."""

import json
from collections.abc import Iterable, Sequence

from teamtape.schema.base import Json, too_deep, valid_json
from teamtape.tools.errors import ArgumentError

_MAX_PROBLEMS = 5
_MAX_PROBLEM_CHARS = 300

Problem = tuple[Sequence[str | int], str]
"""Where in the arguments, and what."""


def parse_arguments(text: str) -> dict[str, Json]:
    try:
        # Models write line breaks inside strings unescaped, and their meaning is plain.
        arguments = valid_json(json.loads(text, strict=False)) if text.strip() else {}
        json.dumps(arguments, allow_nan=False)
        if too_deep(arguments):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise ArgumentError(f"The arguments are not valid JSON: {error}. Send one JSON object.") from None
    except ValueError:
        raise ArgumentError("The arguments hold a number that is too large or not finite.") from None
    except RecursionError:
        raise ArgumentError("The arguments are nested too deeply.") from None
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise ArgumentError("The arguments must be one JSON object that maps parameters' names to values.")
    return arguments


def unknown_argument(known: Iterable[str]) -> str:
    return f"no such parameter (this tool takes {', '.join(known) or 'none'})"


def refusal(problems: Sequence[Problem]) -> ArgumentError:
    lines = [f"{'.'.join(map(str, place))}: {what}" if place else what for place, what in problems[:_MAX_PROBLEMS]]
    lines = [line if len(line) <= _MAX_PROBLEM_CHARS else line[:_MAX_PROBLEM_CHARS] + "…" for line in lines]
    if len(problems) > _MAX_PROBLEMS:
        lines.append(f"and {len(problems) - _MAX_PROBLEMS} more")
    return ArgumentError(f"Invalid arguments. {'; '.join(lines)}.")
