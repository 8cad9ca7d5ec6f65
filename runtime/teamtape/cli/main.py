"""The entry point: the list of commands, and what becomes of an error."""

import gc
import inspect
import io
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from teamtape.cli.options import (
    DbOption,
    Exit,
    InlineOption,
    JsonOption,
    OptionGroup,
    QuietOption,
    TableOption,
    TeamOption,
)

_HELP = """Run teams of LLM agents, go back over their runs, and see what they did and spent.

\b
To try it, with no API key:
  teamtape init
  teamtape run "What is the weather and population of Paris?"
  teamtape regenerate -i "Only mention the weather."
  teamtape eval questions.jsonl --name base
  teamtape eval --regenerate base --name short -i "Only mention the weather."
  teamtape compare base short
  teamtape eval trips.jsonl
  teamtape blame trips --model careful
  teamtape optimize trips.jsonl --space space.yaml --holdout 0.5
  teamtape view
"""
_EPILOG = """Results go to stdout and progress to stderr. Every command takes --json. A run is named by any unique start
of its id, and is the latest if left out. Variables are also read from .env.

Exit codes: 0 finished, 1 failed, 2 wrong arguments or setup, 3 paused, 4 stopped, 5 cancelled, 130 interrupted.
"""
# Each command's module.
_COMMANDS = {
    **dict.fromkeys(("init", "check"), "init"),
    **dict.fromkeys(("run", "regenerate", "rerun", "resume", "approve", "reject"), "run"),
    "chat": "chat",
    **dict.fromkeys(("runs", "show"), "show"),
    "diff": "diff",
    "serve": "serve",
    "eval": "eval",
    "compare": "compare",
    "blame": "blame",
    "optimize": "optimize",
    **dict.fromkeys(("evals", "delete-eval"), "evaluations"),
    **dict.fromkeys(("sessions", "send", "cancel", "fork", "export", "import", "delete"), "sessions"),
    "view": "view",
}
_FUNCTIONS = {
    "eval": "evaluate",
    "evals": "list_evaluations",
    "delete-eval": "delete_evaluation",
    "export": "export_session",
    "import": "import_session",
    "delete": "delete_session",
}
_ONLY_READ = ("check", "sessions", "runs", "show", "diff", "compare", "evals", "export")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"teamtape {version('teamtape')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _shared(
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    inline: InlineOption = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None: ...


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """A command that declares `work`, or `target` and `out`, gets the flags from which those are made."""
    own, shared = dict(inspect.signature(command).parameters), dict(inspect.signature(_shared).parameters)
    if "target" in own and own["target"].default is Parameter.empty:
        del own["target"], own["out"], shared["inline"], shared["quiet"]
    elif own.pop("work", None) is None:
        return command

    def call(*, team: str | None, db: str | None, table: str | None, as_json: bool, **given: Any) -> None:
        from teamtape.cli.output import Output
        from teamtape.cli.target import Target

        target, out = Target(team, db, table), Output(as_json, given.pop("quiet", False))
        if "inline" not in shared:
            return command(target, out, **given)
        from teamtape.cli.work import working

        with working(target, out, given.pop("inline")) as work:
            return command(work, **given)

    return _declaring(call, command, (own | shared).values())


def _with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is an `OptionGroup` becomes a flag for each of its fields."""
    own = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in own.items() if each.annotation in OptionGroup.__subclasses__()}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def call(*args: Any, **given: Any) -> None:
        made = {name: group(**{field: given.pop(field) for field in fields[name]}) for name, group in groups.items()}
        command(*args, **given, **made)

    spread = [field for name, each in own.items() for field in fields.get(name, {name: each}).values()]
    return _declaring(call, command, spread) if groups else command


def _declaring(
    call: Callable[..., None], command: Callable[..., None], parameters: Iterable[Parameter]
) -> Callable[..., None]:
    """Typer reads a command's flags from its signature, and its help from its docstring."""
    parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters]
    call.__doc__, call.__annotations__ = command.__doc__, {each.name: each.annotation for each in parameters}
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


def _application(first_word: str) -> typer.Typer:
    app = typer.Typer(
        help=_HELP,
        epilog=_EPILOG,
        callback=_options,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    # Importing a command and building its parser take time, so only the one that is called for is built.
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        command = pkgutil.resolve_name(f"teamtape.cli.{_COMMANDS[name]}:{_FUNCTIONS.get(name, name)}")
        app.command(name)(_with_shared_options(_with_groups_spread(command)))
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, by default this process's, and return the exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if arguments is None:
        _prepare_process(words[0])
    try:
        if Path(".env").is_file():
            from teamtape.cli.target import load_dotenv

            load_dotenv(Path())
        _application(words[0])(words, prog_name="teamtape")
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else Exit.failed
    except Exception as error:
        return _report(error)
    finally:
        if arguments is None:
            gc.freeze()  # Spares the interpreter a last walk over every module.
    return Exit.finished


def _prepare_process(command: str) -> None:
    if command in _ONLY_READ:
        # To find its plugins, pydantic reads the entry points of every installed package.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports make many objects and little garbage. Collecting it at the default threshold only slows the start.
    gc.set_threshold(100_000)
    _prepare_streams()


class _Forgiving(io.FileIO):
    """Drops what is written once its reader has gone, as after `| head`."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _prepare_streams() -> None:
    """Writing to standard output or error must never end a run that has been paid for."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            with suppress(ValueError):
                if not stream.isatty():
                    raw = _Forgiving(stream.fileno(), "w", closefd=False)
                    stream = io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, line_buffering=True)
                    setattr(sys, name, stream)
                stream.reconfigure(errors="backslashreplace")
    if os.environ.get("NO_COLOR") or not (sys.stderr and sys.stderr.isatty()):
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # Ray colours the prefix of what tools print.


def _report(error: Exception) -> Exit:
    """Print the error. One that nobody raised on purpose keeps its traceback."""
    from teamtape.schema.errors import TeamtapeError
    from teamtape.terminal import safe

    expected = isinstance(error, TeamtapeError | ValueError | OSError)
    if not expected or os.environ.get("TEAMTAPE_DEBUG"):
        print(safe("".join(traceback.format_exception(error))), file=sys.stderr)
    text = str(error)
    if isinstance(error, TeamtapeError) and error.advice:
        text = f"{error.problem} {error.advice.at_terminal}".strip()
    print(f"Error: {safe(text)}", file=sys.stderr)
    return Exit.usage if expected and isinstance(error, ValueError | LookupError) else Exit.failed
