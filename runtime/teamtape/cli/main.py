"""The entry point: the list of commands, and what becomes of an error."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from teamtape.cli import acting, evaluating, keeping, looking, setting_up
from teamtape.cli.exits import Exit, report
from teamtape.cli.streams import prepare_streams

_HELP = """Run teams of LLM agents, go back over their runs, and see what they did and spent.

\b
To try it, with no API key:
  teamtape init
  teamtape run "What is the weather and population of Paris?"
  teamtape regenerate -i "Only mention the weather."
  teamtape eval questions.jsonl --name base
  teamtape eval --regenerate base --name short -i "Only mention the weather."
  teamtape compare base short
  teamtape view
"""
_EPILOG = """Results go to stdout and progress to stderr. Every command takes --json. A run is named by any unique start
of its id, and is the latest if left out. Variables are also read from .env.

Exit codes: 0 finished, 1 failed, 2 wrong arguments or setup, 3 paused, 4 stopped, 5 cancelled, 130 interrupted.
"""
_COMMANDS: dict[str, Callable[..., None]] = {
    "init": setting_up.init,
    "check": setting_up.check,
    "run": acting.run,
    "regenerate": acting.regenerate,
    "rerun": acting.rerun,
    "resume": acting.resume,
    "approve": acting.approve,
    "reject": acting.reject,
    "cancel": keeping.cancel,
    "sessions": looking.sessions,
    "runs": looking.runs,
    "show": looking.show,
    "diff": looking.diff,
    "eval": evaluating.evaluate,
    "compare": evaluating.compare,
    "view": looking.view,
    "export": keeping.export_session,
    "import": keeping.import_session,
    "delete": keeping.delete_session,
}
_ONLY_READ = ("check", "sessions", "runs", "show", "diff", "compare", "export")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"teamtape {version('teamtape')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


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
    # Building a command's parser takes time, so only the one that is called for is built.
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        app.command(name)(_COMMANDS[name])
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
        return report(error)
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
    prepare_streams()
