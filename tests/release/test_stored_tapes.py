"""What a release stored opens whole in every later one. The files under tapes/ are never rewritten."""

import contextlib
import json
import shutil
import sqlite3
import typing

import pytest

from release import stored_tapes as recorded
from teamtape import Limits, SqliteDb, load_evaluation
from teamtape.schema.events import FORMAT_VERSION, Event


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request, tmp_path):
    return shutil.copytree(recorded.TAPES / f"format{request.param}", tmp_path / "copy")


def restricted(now, then):
    """The present output, without the fields that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: restricted(now[key], value) for key, value in then.items() if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [restricted(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_the_latest_tape_holds_every_kind_of_event(tmp_path):
    copy = shutil.copy(recorded.TAPES / f"format{FORMAT_VERSION}/tape.db", tmp_path)
    with contextlib.closing(sqlite3.connect(copy)) as connection:
        stored = {
            event["t"]
            for (data,) in connection.execute("SELECT data FROM teamtape_events")
            for event in json.loads(data)
        }
    assert stored == {kind.model_fields["t"].default for kind in typing.get_args(typing.get_args(Event)[0])}


def test_sessions_read_as_they_did(folder):
    db, imported = SqliteDb(folder / "tape.db"), SqliteDb(folder / "new.db")
    sessions = {
        each["session_id"]: each for each in map(json.loads, (folder / "sessions.jsonl").read_text().splitlines())
    }
    assert tuple(sessions) in (recorded.SESSIONS, recorded.FORMAT_1_SESSIONS)
    for name, then in sessions.items():
        assert restricted(db.get_session(name).model_dump(mode="json"), then) == then
    now = imported.get_session(imported.import_session(folder / "export.jsonl")).model_dump(mode="json")
    assert restricted(now, sessions["forked"]) == sessions["forked"]


def test_runs_go_on(inline, folder):
    db = SqliteDb(folder / "tape.db")
    team = recorded.travel_team(db)
    again = team.continue_run(run_id="rerun", session_id="forked", regenerate=True)
    assert (again.content, again.metrics.model_calls) == ("Paris is cloudy. 多云。 Paris has 2.1 million people.", 1)
    assert team.continue_run(run_id="stopped", extend_limits=Limits(max_model_calls=6)).content.startswith("Tokyo is")

    paused = db.get_run("paused")
    paused.requirements[0].confirm()
    done = recorded.clerk(db).continue_run(paused)
    assert (done.content, [each.attempts for each in done.tools]) == ("Done. Regards.", [1, 1])

    base = load_evaluation("base", db)
    assert (base.total, base.scores["names_the_city"].mean, base.metrics.model_calls) == (2, 1, 12)
