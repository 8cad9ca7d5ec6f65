"""The commands that only read."""

from typing import Annotated

from typer import Argument, Option

from teamtape.cli.exits import UsageError
from teamtape.cli.options import DbOption, JsonOption, RunArgument, TableOption, TeamOption

_Most = Annotated[int, Option("--most", "-n", min=1, max=1_000_000, metavar="N", help="How many to list.")]
_User = Annotated[str | None, Option("--user", metavar="ID", help="Only this user's.")]
_Evaluations = Annotated[bool, Option("--evals", help="Include those of evaluations.")]
_QUESTION_CHARS = 80


def sessions(
    most: _Most = 20,
    user: _User = None,
    evaluations: _Evaluations = False,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """List sessions, newest first."""
    from teamtape.cli.finding import list_sessions, place_of
    from teamtape.cli.output import Output, local_time, short
    from teamtape.cli.target import Target
    from teamtape.team.printing import status_text
    from teamtape.terminal import one_line

    out, target = Output(as_json), Target(team, db, table)
    listed = list_sessions(target.db, most, user, evaluations)
    if as_json:
        return out.json([dict(info) | {"last_run_id": last and last.run_id} for info, last in listed])
    if not listed:
        return out.note(f"No sessions in {place_of(target.db)}.")
    rows = [
        [
            *(short(info.session_id), local_time(info.updated_at), str(info.turns)),
            *((status_text(last.status), one_line(last.input, _QUESTION_CHARS)) if last else ("", "")),
        ]
        for info, last in listed
    ]
    return out.table(["session", "updated", "turns", "status", "last question"], rows)


def runs(
    session: Annotated[
        str | None, Option("--session", "-s", metavar="ID", help="Only this session's: its id, or the start of it.")
    ] = None,
    status: Annotated[
        str | None, Option("--status", metavar="STATUS", help="Only those that are paused, running, error, ...")
    ] = None,
    most: _Most = 20,
    user: _User = None,
    evaluations: _Evaluations = False,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    from teamtape.cli.drawing import RUN_HEADER, run_row
    from teamtape.cli.finding import find_session, list_runs, place_of
    from teamtape.cli.output import Output
    from teamtape.cli.target import Target
    from teamtape.schema.events import RunStatus
    from teamtape.team.config.nodes import Node

    out, tape = Output(as_json), Target(team, db, table).db
    status = "error" if status and status.lower() == "failed" else status
    wanted = RunStatus[Node(status, "--status", 0, "it").choice(RunStatus.__members__)] if status else None
    session_id = find_session(tape, session) if session else None
    everything = evaluations or session is not None
    listed = list_runs(tape, most, status=wanted, session_id=session_id, user_id=user, evaluations=everything)
    if as_json:
        out.json(listed)
    elif listed:
        out.table(RUN_HEADER, map(run_row, listed))
    else:
        out.note(f"No {'such ' if wanted or user else ''}runs in {place_of(tape)}.")


def show(
    run: RunArgument = None,
    full: Annotated[bool, Option("--full", help="Cut no text short.")] = False,
    messages: Annotated[bool, Option("--messages", help="Show its numbered messages, as for rerun --from.")] = False,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run as a tree: routes, verdicts, stop reason and spend."""
    from teamtape.cli.drawing import Drawing
    from teamtape.cli.finding import find_run
    from teamtape.cli.output import Output
    from teamtape.cli.target import Target

    out, found = Output(as_json), find_run(Target(team, db, table).db, run)
    if as_json:
        out.json(found.messages if messages else found)
    else:
        drawing = Drawing(full)
        out.styled(*(drawing.transcript(found) if messages else drawing.page(found)))


def diff(
    ids: Annotated[
        list[str] | None,
        Argument(metavar="[OLD] NEW", help="One run is compared with its source. By default that is the latest."),
    ] = None,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how two runs differ in answer, members and spend."""
    from teamtape.cli.differences import Difference
    from teamtape.cli.finding import find_run
    from teamtape.cli.output import Output, short
    from teamtape.cli.target import Target

    first, last = (ids[:-1], ids[-1]) if ids else ([], None)
    if len(first) > 1:
        raise UsageError("diff takes at most two runs.")
    out, tape = Output(as_json), Target(team, db, table).db
    new = find_run(tape, last)
    if (source := first[0] if first else new.forked_from_run_id) is None:
        raise UsageError(f"Run {short(new.run_id)} is not a fork of another. Name two runs: teamtape diff OLD NEW")
    Difference(find_run(tape, source), new).print(out)


def view(
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="By default a free one.", show_default=False)] = 0,
    open_browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
    team: TeamOption = None,
    db: DbOption = None,
    table: TableOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a local page of sessions, runs and evaluations."""
    import contextlib
    import threading
    import webbrowser

    from teamtape.cli.finding import place_of
    from teamtape.cli.output import Output
    from teamtape.cli.target import Target
    from teamtape.viewer import viewing

    out, tape = Output(as_json), Target(team, db, table).db
    with contextlib.suppress(KeyboardInterrupt), viewing(tape, port) as url:
        out.note(f"Showing {place_of(tape)} until Ctrl-C. Open this address, which holds the token:")
        out.result({"url": url}, url)
        if open_browser:
            webbrowser.open(url)
        threading.Event().wait()
