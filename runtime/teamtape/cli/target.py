"""Which team, database, run and session a command is about. A run or a session is found by the start of its id."""

import io
import os
import re
import shlex
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from teamtape.blocking import wait
from teamtape.cli.options import UsageError
from teamtape.core.ids import split_id
from teamtape.schema.errors import ConfigurationError, check_id, logger
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import RunOutput, SessionInfo
from teamtape.stores import reading
from teamtape.stores.db import Db, PostgresDb, SqliteDb, transact
from teamtape.stores.tapes import Tapes
from teamtape.team.config.database import database, is_url
from teamtape.team.config.imports import import_object, is_import_path
from teamtape.team.config.reading import SUFFIXES, read_file, read_text

if TYPE_CHECKING:
    from teamtape.agent import Agent
    from teamtape.models.base import Model
    from teamtape.team.team import Team

_DEFAULT_DB = "teamtape.db"


def load_dotenv(folder: Path) -> None:
    """A variable that is already set keeps its value."""
    if (file := folder / ".env").is_file():
        import dotenv

        dotenv.load_dotenv(stream=io.StringIO(read_text(str(file))))


@dataclass
class Target:
    team_option: str | None
    db_option: str | None
    table: str | None

    @cached_property
    def file(self) -> Path | None:
        if self.team_option is None:
            found = [path for suffix in SUFFIXES if (path := Path(f"team{suffix}")).exists()]
            if len(found) > 1:
                raise UsageError(f"This folder has both {found[0]} and {found[1]}. Choose one with --team.")
            return found[0] if found else None
        if self.team_option.lower().endswith(SUFFIXES):
            load_dotenv((file := Path(self.team_option).expanduser()).parent)
            return file
        if not is_import_path(self.team_option):
            raise UsageError(
                f"{self.team_option!r} names no team. Give a .yaml, .json or .toml file, or module:name, "
                "as in app:team or app.py:team."
            )
        return None

    @cached_property
    def team(self) -> "Team | Agent":
        """It always has a db, since the next command is another process."""
        from teamtape.team.options import own_db

        team = self.team_as_declared()
        team.db = self._chosen_db or own_db(team) or self._default_db()
        team.stream_events = None  # Progress needs them all.
        return team

    def team_as_declared(self) -> "Team | Agent":
        from teamtape.team.team import Team

        db = self._chosen_db
        if self.file:
            return Team.from_config(self.file, **{"db": db} if db else {})
        if self.team_option is None:
            raise UsageError("This folder has no team.yaml. Name a team with --team, or make one with: teamtape init")
        team = _imported_team(self.team_option)
        if db:
            team.db = db
        return team

    @cached_property
    def db(self) -> Db:
        """Of a team's file only `db` is read, so none of the user's code is imported."""
        if chosen := self._chosen_db:
            return chosen
        if self.file is None:
            return self.team.db if self.team_option else self._default_db()
        team = read_file(self.file).get("team")
        declared = team.get("db") if team else None
        if declared is None or declared.value is None:
            return self._default_db()
        return database(declared, self.file.resolve().parent)

    @cached_property
    def _chosen_db(self) -> Db | None:
        if self.db_option is None and self.table is None:
            return None
        if self.db_option is None and self._may_have_own_db():
            message = "--table without --db uses %s in this folder, and not the team's db."
            logger.warning(message, _DEFAULT_DB)
        place, table = self.db_option or _DEFAULT_DB, self.table or "teamtape"
        return PostgresDb(place, session_table=table) if is_url(place) else SqliteDb(place, session_table=table)

    def _may_have_own_db(self) -> bool:
        with suppress(ConfigurationError, UsageError):
            if self.file is None:
                return self.team_option is not None
            return getattr(Target(self.team_option, None, None).db, "db_file", None) != Path(_DEFAULT_DB).resolve()
        return True

    def _default_db(self) -> Db:
        return SqliteDb(self.folder / _DEFAULT_DB)

    @property
    def folder(self) -> Path:
        """Where import paths are looked up."""
        return self.file.resolve().parent if self.file else Path()

    def model(self, name: str | None) -> "Model | None":
        from teamtape.team.config.models import Models
        from teamtape.team.config.nodes import Node
        from teamtape.team.config.values import Reader

        if name is None:
            return None
        declared = read_file(self.file).get("models") if self.file else None
        return Models(declared, Reader(self.folder)).model(Node(name, "--model", 0, "the model"))

    def models(self) -> "dict[str, Model]":
        """Those that the team's file names."""
        declared = read_file(self.file).get("models") if self.file else None
        return {name: model for name in (declared.entries() if declared else ()) if (model := self.model(name))}

    def command(self, *words: str) -> str:
        """A command about the same team and database, to suggest. A URL may hold a password, so it is left out."""
        flags = []
        for name, value in (("team", self.team_option), ("db", self.db_option), ("table", self.table)):
            if value and value != os.environ.get(f"TEAMTAPE_{name.upper()}"):
                flags += [f"--{name}", "URL" if is_url(value) else value]
        return shlex.join(["teamtape", *words, *flags])


def _imported_team(path: str) -> "Team | Agent":
    import copy

    from teamtape.agent import Agent
    from teamtape.team.team import Team

    with redirect_stdout(sys.stderr):  # What the module prints is no part of the result.
        found: Any = import_object(path, Path())
        if callable(found) and not isinstance(found, type):
            found = found()
    if not isinstance(found, Team | Agent):
        raise UsageError(f"{path} is a {type(found).__name__}, not a Team, an Agent or a function that returns one.")
    return copy.copy(found)


_LISTED = 5


def place_of(db: Db) -> str:
    return str(db.db_file) if isinstance(db, SqliteDb) else repr(db)


def _ids(db: Db, noun: str, start: str) -> list[str]:
    """The one whose id is `start`, or else some of those whose ids begin so."""

    async def read(tapes: Tapes) -> list[str]:
        if await (reading.session_of_run(tapes, start) if noun == "run" else tapes.session(start)):
            return [start]
        if noun == "run":
            return [run_id for run_id, *_ in await reading.runs_starting(tapes, start, _LISTED + 1)]
        return await reading.sessions_starting(tapes, start, _LISTED + 1)

    return wait(transact(db, read, []))


def _completed(db: Db, noun: str, start: str) -> str:
    check_id(**{f"The {noun}'s id": start})
    found = _ids(db, noun, start)
    if not found:
        advice = "Instructions go after -i." if noun == "run" and " " in start else f"See: teamtape {noun}s"
        raise UsageError(f"No {noun} in {place_of(db)} has an id that starts with {start!r}. {advice}")
    if len(found) > 1:
        some = ", ".join(sorted(found)[:_LISTED]) + ", and more" * (len(found) > _LISTED)
        raise UsageError(f"Several {noun}s have an id that starts with {start!r}: {some}.")
    return found[0]


def find_run(db: Db, start: str | None, team: str | None = None) -> RunOutput:
    """Without an id, the latest run of this team. An evaluation's runs are never taken unless they are named."""
    if start is None:
        if latest := list_runs(db, 1, name=team, evaluations=False):
            return latest[0]
        whose = f" of {team}" if team else ""
        raise UsageError(f'{place_of(db)} has no run{whose} yet. Start one with: teamtape run "QUESTION"')
    top, path = split_id(start)
    run_id = _completed(db, "run", top) + path
    if (run := db.get_run(run_id)) is None:
        raise UsageError(f"There is no run {run_id!r}.")
    return run


def find_session(db: Db, start: str | None) -> str:
    return find_run(db, None).session_id if start is None else _completed(db, "session", start)


def session_to_join(db: Db, given: str | None) -> str | None:
    """Any name starts a session, so only a generated id, as it is printed, is completed: `s1` never joins `s10`."""
    if given and re.fullmatch(r"[0-9a-f]{8}", given) and _ids(db, "session", f"{given}-"):
        return find_session(db, given)
    return given


def list_runs(
    db: Db, most: int, status: RunStatus | None = None, session_id: str | None = None, **filters: Any
) -> list[RunOutput]:
    """Top runs, newest first. The filters are those of `find_runs`."""

    async def read(tapes: Tapes) -> list[RunOutput]:
        session = None if session_id is None else await tapes.session(session_id)
        if session_id is not None and session is None:
            return []
        rows = await reading.find_runs(tapes, 0, most, status, session=session and session.key, **filters)
        return await reading.read_outputs(tapes, rows)

    return wait(transact(db, read, []))


def list_sessions(
    db: Db, most: int, user_id: str | None, evaluations: bool
) -> list[tuple[SessionInfo, RunOutput | None]]:
    """Newest first, each with the current run of its last turn."""

    async def read(tapes: Tapes) -> list[tuple[SessionInfo, RunOutput | None]]:
        listed = []
        for row in await reading.find_sessions(tapes, user_id or None, 0, most, evaluations):
            turns = await reading.read_turns(tapes, row.session_id or "", None, -1, 1)
            listed.append((reading.session_info(row), turns[0].current if turns else None))
        return listed

    return wait(transact(db, read, []))
