"""The main job: run, regenerate, inspect the session."""

import pytest

from support import POPULATION, QUESTION, WEATHER, http_model, travel_team
from teamtape import OpenAIChat, OpenAIResponses, RunStatus

STEER = "This time, only mention weather. Skip population."


@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses])
async def test_six_calls_and_then_one(runtime, server, db, api):
    team = travel_team(http_model(server, api), db)
    first = await team.arun(input=QUESTION, session_id="s1")
    assert (first.status, first.stop_reason) == (RunStatus.completed, "finished")
    assert first.content == f"{WEATHER} {POPULATION}"
    assert [message.role for message in first.messages] == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert (len(server.requests), first.metrics.model_calls, first.metrics.tool_calls) == (6, 6, 2)

    again = await team.acontinue_run(
        run_id=first.run_id, session_id="s1", regenerate=True, additional_instructions=STEER
    )
    assert (len(server.requests), server.rejected) == (7, [])
    assert STEER in again.content
    assert (again.metrics.model_calls, again.metrics.tool_calls) == (1, 0)
    assert (again.metrics.reused.model_calls, again.metrics.reused.tool_calls) == (5, 2)
    assert (again.forked_from_run_id, again.regenerated_from) == (first.run_id, first.run_id)
    assert again.forked_from_message_index == 5

    session = team.db.get_session(session_id="s1", session_type="team")
    assert [(run.name, run.status, run.parent_run_id) for run in session.runs] == [
        ("travel-team", RunStatus.regenerated, None),
        ("weather-agent", RunStatus.completed, first.run_id),
        ("population-agent", RunStatus.completed, first.run_id),
        ("travel-team", RunStatus.completed, None),
    ]
