"""The commands that change or copy a tape, and need neither the team's code nor Ray."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from teamtape.cli.exits import Exit, UsageError
from teamtape.cli.options import DbOption, JsonOption, RunArgument, TableOption, TeamOption


def cancel(
    run: RunArgument = None,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cancel a running or paused run, whichever process has it."""
    from teamtape.agent import Agent
    from teamtape.cli.finding import find_run
    from teamtape.cli.output import Output, short
    from teamtape.cli.target import Target

    out, tape = Output(as_json), Target(team, db, table).db
    found = find_run(tape, run)
    # Cancelling takes no ownership, so any agent on the same tape can do it.
    cancelled = Agent(db=tape).cancel_run(found.run_id, session_id=found.session_id)
    said = f"Run {short(found.run_id)} {'is cancelled' if cancelled else 'had already ended'}."
    out.result({"run_id": found.run_id, "cancelled": cancelled}, said)


def export_session(
    session: Annotated[
        str | None, Argument(metavar="SESSION", help="Its id, or the start of it. By default the latest run's.")
    ] = None,
    file: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="By default SESSION.jsonl.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a session to a file that another database can import."""
    import re

    from teamtape.cli.finding import find_session
    from teamtape.cli.output import Output, short
    from teamtape.cli.target import Target

    out, tape = Output(as_json), Target(team, db, table).db
    session_id = find_session(tape, session)
    # A session's id may be anything, such as ../x.
    file = file or Path(re.sub(r"[^\w-]", "_", short(session_id))[:60] + ".jsonl")
    if str(file) == "-":
        raise UsageError("A session is exported to a file, and not to stdout. Name one with --output.")
    if file.exists() and not force:
        raise UsageError(f"{file} exists. Name another file with --output, or replace it with --force.")
    tape.export_session(session_id, file)
    out.result({"session_id": session_id, "file": str(file)}, file.as_posix())


def import_session(
    file: Annotated[Path, Argument(metavar="FILE", help="A file that export wrote.")],
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add an exported session to the database."""
    from teamtape.cli.output import Output
    from teamtape.cli.target import Target

    if not file.exists():
        raise UsageError(f"There is no file {file}.")
    session_id = Target(team, db, table).db.import_session(file)
    Output(as_json).result({"session_id": session_id}, session_id)


def delete_session(
    session: Annotated[str, Argument(metavar="SESSION", help="Its id, or the start of it.")],
    cascade: Annotated[bool, Option("--cascade", help="Also delete the sessions that were forked from it.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a session for good."""
    from teamtape.cli.finding import find_session
    from teamtape.cli.output import Output
    from teamtape.cli.target import Target

    out, tape = Output(as_json), Target(team, db, table).db
    try:
        session_id = find_session(tape, session)
    except UsageError:
        if not cascade:
            raise
        session_id = session  # It may be deleted already, with parts spared that its forks refer to.
    if not (yes or sys.stdin.isatty()):
        raise UsageError(f"Deleting the session {session_id!r} cannot be undone. Add --yes to do it.")
    if not (yes or typer.confirm(f"Delete the session {session_id!r} for good?", err=True)):
        raise typer.Exit(Exit.cancelled)
    if not tape.delete_session(session_id, cascade=cascade):
        raise UsageError(f"There is no session {session_id!r}. One that is deleted already needs its whole id.")
    out.result({"session_id": session_id, "deleted": True}, f"Session {session_id} is deleted.")
