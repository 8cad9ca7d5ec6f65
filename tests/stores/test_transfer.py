"""Export and import, from each kind of database to the other."""

import codecs
import json

import pytest

from stores.stored import ask, contents, fill, is_empty, shown, team_on
from support import QUESTION, travel_team
from teamtape import RunStatus, SessionNotFoundError, SqliteDb, StorageError, tool
from teamtape.testing import ScriptedModel


@pytest.fixture
def move(db, other_db, tmp_path):
    def move(session_id):
        db.export_session(session_id, tmp_path / "out" / "session.jsonl")
        assert other_db.import_session(tmp_path / "out" / "session.jsonl") == session_id

    return move


def test_a_session_moves_and_goes_on(team, db, other_db, move):
    fill(team)
    move("s")
    assert shown(other_db, "s") == shown(db, "s")
    before = contents(other_db)
    move("s")
    assert contents(other_db) == before
    there = team_on(other_db)
    assert there.continue_run(other_db.get_turns("s")[0].current, regenerate=True).metrics.model_calls == 1
    assert ask(there, "Rome").turn == 4


def test_a_fork_takes_along_what_it_needs_and_no_more(team, db, other_db, move, tmp_path):
    fill(team)
    move("fork")
    assert shown(other_db, "fork") == shown(db, "fork")
    assert [session.session_id for session in other_db.get_sessions()] == ["fork"]
    text = (tmp_path / "out" / "session.jsonl").read_text()
    assert "東京" in text and "Lagos" not in text
    other_db.delete_session("fork")
    assert is_empty(other_db)


@pytest.mark.parametrize("order", [("s", "fork"), ("fork", "s")], ids="-".join)
def test_a_source_and_its_fork_move_in_either_order(team, db, other_db, move, order):
    fill(team)
    for name in order:
        move(name)
    assert [shown(other_db, name) for name in order] == [shown(db, name) for name in order]
    assert contents(other_db, ["events", "texts", "turns"]) == contents(db, ["events", "texts", "turns"])


def test_an_export_restores_a_deleted_session(team, db, tmp_path):
    fill(team)
    before = shown(db, "s"), shown(db, "fork")
    db.export_session("s", tmp_path / "s.jsonl")
    db.delete_session("s")
    db.import_session(tmp_path / "s.jsonl")
    assert (shown(db, "s"), shown(db, "fork")) == before


def test_a_later_export_adds_its_turns_unless_both_went_on(team, db, other_db, move):
    ask(team, "Paris")
    move("s")
    ask(team, "Oslo")
    team.fork_session("s", new_session_id="fork")
    with pytest.raises(StorageError, match=r"line \d+: this needs a later state of session 's'"):
        move("fork")
    move("s")
    assert shown(other_db, "s") == shown(db, "s")
    ask(team, "Lagos"), ask(team_on(other_db), "Rome")
    before = contents(other_db)
    with pytest.raises(StorageError, match=r"line \d+: session 's' went on differently"):
        move("s")
    assert contents(other_db) == before


@pytest.mark.parametrize(
    ("there", "message"),
    [({"session_id": "s"}, "line 1: .* another session 's'"), ({"session_id": "t", "run_id": "r"}, "another run 'r'")],
)
def test_a_clash_stores_nothing(team, other_db, move, there, message):
    ask(team, "Paris", run_id="r")
    ask(team_on(other_db), "Oslo", **there)
    before = contents(other_db)
    with pytest.raises(StorageError, match=message):
        move("s")
    assert contents(other_db) == before


def test_a_paused_run_is_approved_where_it_was_moved_to(inline, db, other_db, move):
    @tool(requires_confirmation=True)
    def get_weather(city: str) -> str:
        return "Rain."

    paused = travel_team(ScriptedModel(), db, weather=get_weather).run(QUESTION, session_id="s")
    move("s")
    paused.requirements[0].confirm()
    done = travel_team(ScriptedModel(), other_db, weather=get_weather).continue_run(paused)
    assert (done.status, done.metrics.model_calls) == (RunStatus.completed, 6)


def test_a_failed_export_leaves_the_old_file(team, db, tmp_path):
    (path := tmp_path / "s.jsonl").write_text("old")
    with pytest.raises(SessionNotFoundError):
        db.export_session("s", path)
    ask(team, "Paris", user_id="ann")
    with pytest.raises(SessionNotFoundError):
        db.export_session("s", path, user_id="bob")
    with pytest.raises(StorageError, match="Cannot write"):
        db.export_session("s", path / "below.jsonl")
    assert path.read_text() == "old"


@pytest.fixture
def exported(inline, tmp_path):
    db = SqliteDb(tmp_path / "source.db")
    ask(team_on(db), "東京\u2028")
    db.export_session("s", tmp_path / "s.jsonl")
    return (tmp_path / "s.jsonl").read_bytes(), shown(db, "s")


def without_line(data, number):
    lines = data.splitlines(keepends=True)
    del lines[number]
    return b"".join(lines)


RESAVED = {
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": bytes.strip,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "respaced": lambda data: "\n".join(json.dumps(json.loads(x), sort_keys=True) for x in data.splitlines()).encode(),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_file_reads_like_a_clean_one(exported, tmp_path, how):
    (tmp_path / "s.jsonl").write_bytes(RESAVED[how](exported[0]))
    db = SqliteDb(tmp_path / "new.db")
    assert shown(db, db.import_session(tmp_path / "s.jsonl")) == exported[1]


BAD = {
    "line 1: the file is empty": lambda data: b"",
    "line 1: this is not the start of a session": lambda data: b'{"question": "?"}\n',
    "line 1: the file was written by a newer teamtape": lambda data: data.replace(b'"format":2', b'"format":99'),
    "line 3: .* this line was changed": lambda data: data.replace(b"Tell", b"Yell", 1),
    "line 3: .* this line was changed,": lambda data: data.replace(b"Tell", b"\xffell", 1),
    "line 4: .* the one before it is missing": lambda data: without_line(data, 3),
    "line 2: .* not a JSON object": lambda data: data.replace(b'{"session":', b"{session:", 1),
    r"line \d+: .* cut short after this line": lambda data: without_line(data, -1),
    r"line \d+: .* cut short": lambda data: data[:-50],
    r"line \d+: there is more after the end": lambda data: data + data,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_line(exported, tmp_path, message):
    (tmp_path / "s.jsonl").write_bytes(BAD[message](exported[0]))
    with pytest.raises(StorageError, match=message):
        SqliteDb(tmp_path / "new.db").import_session(tmp_path / "s.jsonl")
    assert not (tmp_path / "new.db").exists()
