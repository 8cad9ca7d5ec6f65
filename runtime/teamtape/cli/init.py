"""`init` and `check`: the commands that come before a first run."""

import shlex
import sys
from contextlib import redirect_stdout
from importlib import resources
from pathlib import Path
from typing import Annotated

from teamtape.cli.options import JsonOption, UsageError, Word, argument
from teamtape.cli.output import Output
from teamtape.cli.target import Target

_STARTER = ("team.yaml", "tools.py", "stand_in.py", "questions.jsonl", "trips.jsonl", "space.yaml")
_IGNORED = ".env\nteamtape.db*\n__pycache__/\n"
_NEXT = """
Try:{cd}
  teamtape run "What is the weather and population of Paris?"
  teamtape regenerate -i "Only mention the weather."
  teamtape show

Then find who gets some answers wrong, and what to change:
  teamtape eval trips.jsonl
  teamtape blame trips --model careful
  teamtape optimize trips.jsonl --space space.yaml --holdout 0.5

It needs no API key. team.yaml says how to use a real model."""


def init(
    folder: Annotated[Path, argument("FOLDER", "By default this one.", show_default=False)] = Path(),
    as_json: JsonOption = False,
) -> None:
    """Write a small project that works with no API key."""
    if taken := [name for name in _STARTER if (folder / name).exists()]:
        raise UsageError(f"{folder / taken[0]} exists, so nothing was written. Name a new folder: teamtape init FOLDER")
    starter = resources.files("teamtape.cli") / "starter"
    files = {folder / name: (starter / name).read_bytes() for name in _STARTER}
    if not (folder / ".gitignore").exists():
        files[folder / ".gitignore"] = _IGNORED.encode()
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    out = Output(as_json)
    out.result({"files": list(map(str, files))}, "\n".join(map(str, files)))
    out.note(_NEXT.format(cd="" if folder == Path() else f"\n  cd {shlex.quote(str(folder))}"))


def check(
    target: Target,
    out: Output,
    named: Annotated[Word, argument("TEAM", "The same as --team.")] = None,
) -> None:
    """Review a team's routes, limits, log and tools. No model is called."""
    target.team_option = named or target.team_option
    with redirect_stdout(sys.stderr):
        report = target.team_as_declared().check()
    out.result(report, str(report))
