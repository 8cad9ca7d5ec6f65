"""`sessions`, `send`, `cancel`, `fork`, `export`, `import` and `delete`. None needs the team's code or Ray."""

import re
from pathlib import Path
from typing import Annotated

import typer

from teamtape.cli.options import (
    EvaluationsOption,
    Exit,
    MostOption,
    RunArgument,
    UsageError,
    UserOption,
    Word,
    YesOption,
    argument,
    confirm_deletion,
    flag,
)
from teamtape.cli.output import Output, local_time, short
from teamtape.cli.target import Target, find_run, find_session, list_sessions, place_of
from teamtape.team.printing import status_text
from teamtape.terminal import one_line

_QUESTION_CHARS = 80


def sessions(
    target: Target, out: Output, most: MostOption = 20, user: UserOption = None, evaluations: EvaluationsOption = False
) -> None:
    """List sessions, newest first."""
    listed = list_sessions(target.db, most, user, evaluations)
    if out.as_json:
        return out.json([dict(info) | {"last_run_id": last and last.run_id} for info, last in listed])
    if not listed:
        return out.note(f"No sessions in {place_of(target.db)}.")
    rows = []
    for info, last in listed:
        latest = (status_text(last.status), one_line(last.input, _QUESTION_CHARS)) if last else ("", "")
        rows.append([short(info.session_id), local_time(info.updated_at), str(info.turns), *latest])
    return out.table(["session", "updated", "turns", "status", "last question"], rows)


def cancel(target: Target, out: Output, run: RunArgument = None) -> None:
    """Cancel a running or paused run, whichever process has it."""
    from teamtape.agent import Agent

    found = find_run(target.db, run)
    # Cancelling takes no ownership, so any agent on the same tape can do it.
    cancelled = Agent(db=target.db).cancel_run(found.run_id, session_id=found.session_id)
    said = f"Run {short(found.run_id)} {'is cancelled' if cancelled else 'had already ended'}."
    out.result({"run_id": found.run_id, "cancelled": cancelled}, said)


def send(
    target: Target, out: Output, text: Annotated[str, argument("TEXT", "The message.")], run: RunArgument = None
) -> None:
    """Send a message into a running or paused run, whichever process has it."""
    from teamtape.agent import Agent

    found = find_run(target.db, run)
    sent = Agent(db=target.db).send(found.run_id, text, session_id=found.session_id)
    said = "has the message" if sent else "had already ended, so nothing was sent"
    out.result({"run_id": found.run_id, "sent": sent}, f"Run {short(found.run_id)} {said}.")
    raise typer.Exit(Exit.finished if sent else Exit.failed)


def fork(
    target: Target,
    out: Output,
    session: Annotated[Word, argument("SESSION", "Its id, or the start of it. By default that of the run.")] = None,
    before: Annotated[Word, flag("--before RUN", "Leave out this run's turn, and all after it.")] = None,
    up_to: Annotated[Word, flag("--up-to RUN", "Leave out all after this run.")] = None,
    name: Annotated[Word, flag("--name ID", "The new session's id. By default a generated one.")] = None,
) -> None:
    """Start a new session from the turns of another, and print its id."""
    from teamtape.agent import Agent

    if before and up_to:
        raise UsageError("Pass --before or --up-to, and not both.")
    run = find_run(target.db, before or up_to) if before or up_to else None
    session_id = Agent(db=target.db).fork_session(
        run.session_id if run and session is None else find_session(target.db, session),
        before_run_id=run.run_id if run and before else None,
        up_to_run_id=run.run_id if run and up_to else None,
        new_session_id=name,
    )
    out.result({"session_id": session_id}, session_id)


def export_session(
    target: Target,
    out: Output,
    session: Annotated[Word, argument("SESSION", "Its id, or the start of it. By default the latest run's.")] = None,
    file: Annotated[Path | None, flag("--output -o FILE", "By default SESSION.jsonl.")] = None,
    force: Annotated[bool, flag("--force", "Replace the file if it exists.")] = False,
) -> None:
    """Write a session to a file that another database can import."""
    session_id = find_session(target.db, session)
    # A session's id may be anything, such as ../x.
    file = file or Path(re.sub(r"[^\w-]", "_", short(session_id))[:60] + ".jsonl")
    if str(file) == "-":
        raise UsageError("A session is exported to a file, and not to stdout. Name one with --output.")
    if file.exists() and not force:
        raise UsageError(f"{file} exists. Name another file with --output, or replace it with --force.")
    target.db.export_session(session_id, file)
    out.result({"session_id": session_id, "file": str(file)}, file.as_posix())


def import_session(
    target: Target, out: Output, file: Annotated[Path, argument("FILE", "A file that export wrote.")]
) -> None:
    """Add an exported session to the database."""
    if not file.exists():
        raise UsageError(f"There is no file {file}.")
    session_id = target.db.import_session(file)
    out.result({"session_id": session_id}, session_id)


def delete_session(
    target: Target,
    out: Output,
    session: Annotated[str, argument("SESSION", "Its id, or the start of it.")],
    cascade: Annotated[bool, flag("--cascade", "Also delete the sessions that were forked from it.")] = False,
    yes: YesOption = False,
) -> None:
    """Delete a session for good."""
    try:
        session_id = find_session(target.db, session)
    except UsageError:
        if not cascade:
            raise
        session_id = session  # It may be deleted already, with parts spared that its forks refer to.
    confirm_deletion(f"the session {session_id!r}", yes)
    if not target.db.delete_session(session_id, cascade=cascade):
        raise UsageError(f"There is no session {session_id!r}. One that is deleted already needs its whole id.")
    out.result({"session_id": session_id, "deleted": True}, f"Session {session_id} is deleted.")
