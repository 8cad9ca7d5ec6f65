"""Seeded sequences of running, going back, forking and deleting. No session is ever harmed by another's fate."""

import random

import pytest

from stores.stored import ask, is_empty, shown, team_on
from teamtape import Limits, RunStatus, SqliteDb

WAYS_BACK = [
    {"regenerate": True},
    {"regenerate": True, "replace_original": False},
    {"rerun": "weather-agent"},
    {"continue_from": "last_user"},
    {"input": "And Oslo?"},
]


def take_a_step(team, chance, names, number):
    name = chance.choice(names)
    run = chance.choice([run for run in team.db.get_session(name).runs if run.parent_run_id is None])
    action = chance.choice(["ask", "stop", "back", "back", "select", "fork", "fork"])
    if action == "ask":
        ask(team, f"City{number}", name, session_state={"step": number})
    elif action == "stop":
        team.run(f"Tell me of City{number}", session_id=name, limits=Limits(max_model_calls=3))
    elif action == "fork":
        up_to = chance.choice([None, run.run_id])
        names.append(team.fork_session(name, up_to_run_id=up_to, new_session_id=f"s{number}"))
    elif run.status is RunStatus.stopped:
        team.continue_run(run, **({"extend_limits": Limits(max_model_calls=20)} if name == "s" else {"fork": True}))
    elif action == "select":
        team.select_run(run.run_id, session_id=name)
    else:
        team.continue_run(run, **chance.choice(WAYS_BACK))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_sessions_read_the_same_after_deletions_moves_and_rebuilds(inline, tmp_path, seed):
    chance, names = random.Random(seed), ["s"]
    db, moved = SqliteDb(tmp_path / "tape.db"), SqliteDb(tmp_path / "moved.db")
    ask(team := team_on(db), "Paris")
    for number in range(20):
        take_a_step(team, chance, names, number)
    expected = {name: shown(db, name) for name in names}
    chance.shuffle(names)
    while names:
        db.export_session(name := names.pop(), tmp_path / "session.jsonl")
        moved.import_session(tmp_path / "session.jsonl")
        db.delete_session(name)
        if chance.random() < 0.5:
            db.rebuild_indexes()
        assert all(shown(db, other) == expected[other] for other in names)
    assert {name: shown(moved, name) for name in expected} == expected
    assert is_empty(db)
