"""Stored evaluations resume, and are reused, only while this release computes the digests that theirs did."""

import json
import shutil
import sys
from collections import Counter

import pytest

from release import public_fingerprints, stored_digests as recorded
from teamtape import SqliteDb, evaluate, load_evaluation

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python compiles to other code")


def test_fingerprints_and_digests_are_those_of_format_1(inline, tmp_path):
    now, then = recorded.digests(tmp_path), json.loads((recorded.FOLDER / "digests.json").read_text())
    # Format 1 did not show a follow-up's members the turn that it follows, so three requests have changed.
    requests = [Counter(each["broadcast"].pop("requests")) for each in (now, then)]
    rows = map(json.loads, (tmp_path / "broadcast.jsonl").read_text().splitlines())
    events = (event for row in rows if row.get("path") for event in row["events"])
    told = Counter(event["request"] for event in events if event["t"] == "replied" and event.get("history_turns"))
    assert (requests[0] - requests[1], (requests[1] - requests[0]).total(), told.total()) == (told, 3, 3)
    # The ready-made scorers have been corrected since. Their scores are made again anyway, as the next tests show.
    assert now["evaluation scorers"].pop().keys() == then["evaluation scorers"].pop().keys()
    assert now == then


def test_moving_a_public_name_changes_no_fingerprint():
    pinned, now = json.loads(public_fingerprints.FILE.read_text()), public_fingerprints.fingerprints()
    assert [name for name in pinned if now[name] != pinned[name]] == []


@pytest.fixture
def stored(inline, tmp_path):
    return SqliteDb(shutil.copy(recorded.FOLDER / "evaluations.db", tmp_path))


def test_a_half_done_evaluation_pays_only_for_the_rest_and_is_then_reused(stored):
    team = recorded.team_of("sequential", stored)
    assert load_evaluation("sequential", stored).metrics.model_calls == 8
    fresh = evaluate(team, recorded.ROWS, name="fresh")
    assert recorded.half_done(team).metrics.model_calls == fresh.metrics.model_calls
    again = evaluate(team, recorded.ROWS, name="again", reuse="sequential")
    assert (again.metrics.model_calls, again.metrics.reused.model_calls) == (0, fresh.metrics.model_calls)


def test_one_whose_tool_now_sends_more_of_its_docstring_goes_on_with_a_warning(stored, caplog):
    done = recorded.half_done(recorded.census(stored))
    assert (done.metrics.model_calls, done.scores["contains"].mean) == (6, 1)
    assert "only part of a tool's docstring" in caplog.text
