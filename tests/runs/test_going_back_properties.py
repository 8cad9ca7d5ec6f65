"""Random walks over run, regenerate, rerun, fork and select, checked against a plain model of history."""

import copy
import itertools
import random

import pytest

from support import http_model, speaker, travel_team
from teamtape import ModelError, RunStatus
from teamtape.testing import ScriptedModel

WINDOW = 3
WAYS = [
    {"regenerate": True},
    {"regenerate": True, "additional_instructions": "Steer."},
    {"regenerate": True, "replace_original": False},
    {"rerun": "weather-agent"},
    {"outputs": {"population-agent": "Many."}},
    {"continue_from": "last_user"},
    {"continue_from": "last_user", "additional_instructions": "Steer."},
]


class Walk:
    def __init__(self, seed, server, db):
        self.random, self.server = random.Random(seed), server
        self.team = travel_team(http_model(server), db, add_history_to_context=True, num_history_runs=WINDOW)
        self.numbers, self.failing, self.default = itertools.count(), False, ScriptedModel()
        self.turns = {"root": []}  # For each session and turn, the run in each slot.
        self.visible = {"root": []}
        self.runs = {}  # For each run: its turn, its slot, the history it saw, and its output.
        server.script = self.script

    async def script(self, request):
        reply = await self.default.respond(request)
        if speaker(request) != "travel-team" or reply.message.tool_calls:
            return reply
        return ModelError("no", "invalid") if self.failing else f"Answer {next(self.numbers)}."

    def history(self, session):
        kept = [run_id for slots in self.turns[session] for run_id in slots.values()]
        return [self.runs[run_id][3].content for run_id in kept[-WINDOW:]]

    def note(self, session, run, turn, slot, expected):
        sent = self.server.requests[-1].messages
        assert [m.content for m in sent if m.role == "assistant" and m.content] == expected
        assert [m.content for m in sent if m.content == "Steer."] in ([], ["Steer."])
        assert run.status is (RunStatus.error if self.failing else RunStatus.completed)
        self.runs[run.run_id] = (turn, slot, expected, run)
        self.visible[session].append(run.run_id)
        if not self.failing:
            self.turns[session][turn][slot] = run.run_id
            self.turns[session][turn] = dict(sorted(self.turns[session][turn].items()))

    def step(self):
        session = self.random.choice(sorted(self.turns))
        action = self.random.choice(["run", "run", "back", "back", "back", "select", "fork_session"])
        self.failing = self.random.random() < 0.15
        if action == "run" or not self.visible[session]:
            expected = self.history(session)
            self.turns[session].append({})
            run = self.team.run(f"How is City{next(self.numbers)}?", session_id=session)
            return self.note(session, run, len(self.turns[session]) - 1, 0, expected)
        source = self.random.choice(self.visible[session])
        turn, slot, saw, output = self.runs[source]
        if action == "back":
            way = self.random.choice(WAYS)
            if output.content and slot not in self.turns[session][turn]:
                slot = min(self.turns[session][turn])
            run = self.team.continue_run(run_id=source, session_id=session, **way)
            self.note(session, run, turn, next(self.numbers) + 1 if "replace_original" in way else slot, saw)
        elif action == "select" and output.content:
            self.team.select_run(source, session_id=session)
            self.turns[session][turn] = {slot: source}
        elif action == "fork_session":
            fork = self.team.fork_session(session, new_session_id=f"fork{next(self.numbers)}")
            self.turns[fork], self.visible[fork] = copy.deepcopy(self.turns[session]), list(self.visible[session])
        return None

    def check_sessions(self):
        for session, turns in self.turns.items():
            stored = [run for run in self.team.db.get_session(session).runs if run.parent_run_id is None]
            assert [run.run_id for run in stored] == self.visible[session]
            kept = {run_id for slots in turns for run_id in slots.values()}
            assert {run.run_id for run in stored if run.status is RunStatus.completed} == kept
            for run in stored:
                assert unchanging(run) == unchanging(self.runs[run.run_id][3])


def unchanging(run):
    return run.model_dump(exclude={"status": True, "session_id": True, "member_responses": {"__all__": {"session_id"}}})


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_sources_never_change_transcripts_pair_up_and_history_matches(inline, server, db, seed):
    walk = Walk(seed, server, db)
    for _ in range(40):
        walk.step()
    walk.check_sessions()
    assert server.rejected == []
