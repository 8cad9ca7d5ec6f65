"""The main job: run, regenerate, inspect the session."""

import json
import subprocess
import sys
import urllib.request

import pytest

from support import POPULATION, QUESTION, SHARED, WEATHER, http_model, run_script, travel_team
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


def test_against_the_shared_server(on_ray, db):
    script = SHARED / "bench" / "model_server.py"
    if not script.exists():
        pytest.skip("shared data: ../shared is absent")
    with subprocess.Popen([sys.executable, str(script)], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()

            def calls():
                with urllib.request.urlopen(url.removesuffix("/v1") + "/stats") as reply:
                    return json.load(reply)

            team = travel_team(OpenAIChat(id="m", base_url=url), db)
            first = team.run(QUESTION)
            assert first.content == f"{WEATHER} {POPULATION}"
            assert calls() == {"leader_calls": 1, "member_calls": 2, "member_answers": 2, "leader_answers": 1}
            assert STEER in team.continue_run(first, regenerate=True, additional_instructions=STEER).content
            assert calls() == {"leader_calls": 1, "member_calls": 2, "member_answers": 2, "leader_answers": 2}
        finally:
            process.terminate()


def test_members_run_in_their_own_processes_and_regenerating_starts_none(server, db, tmp_path):
    source = """
        import json, os, sys
        import teamtape
        from support import QUESTION, travel_team

        def weather(city: str) -> int:
            return os.getpid()

        def population(city: str) -> int:
            return os.getpid()

        model = teamtape.OpenAIChat(id="m", base_url=sys.argv[1])
        team = travel_team(model, teamtape.SqliteDb("tape.db"), weather, population)
        if sys.argv[2] == "run":
            run = team.run(QUESTION, run_id="first")
        else:
            run = team.continue_run(run_id="first", regenerate=True)
        tools = [member.tools[0].result for member in run.member_responses]
        print(json.dumps([os.getpid(), tools, teamtape.actor_processes(), run.metrics.model_calls]))
    """
    driver, tools, actors, calls = json.loads(run_script(tmp_path, source, server.url, "run")[0])
    assert calls == 6
    assert len({driver, *tools, actors["team-0"], actors["session-0"]}) == 5
    assert sorted(tools) == sorted(pid for name, pid in actors.items() if name.startswith("member"))

    _, reused_tools, actors, calls = json.loads(run_script(tmp_path, source, server.url, "regenerate")[0])
    assert (calls, len(server.requests), reused_tools) == (1, 7, tools)
    assert sorted(actors) == ["session-0", "team-0"]


def test_a_session_reads_back_whole_without_ray(inline, server, db, tmp_path):
    team = travel_team(http_model(server), db)
    team.continue_run(team.run(QUESTION, session_id="s"), regenerate=True)
    source = """
        import sys
        from teamtape import SqliteDb

        print(SqliteDb("tape.db").get_session("s").model_dump_json())
        assert "ray" not in sys.modules
    """
    assert run_script(tmp_path, source)[0].strip() == db.get_session("s").model_dump_json()
    assert db.get_session("unknown") is None


@pytest.mark.parametrize("unix_socket", [True, False])
def test_the_story_with_and_without_the_unix_socket(tmp_path, unix_socket):
    source = f"""
        import psutil, teamtape
        from support import QUESTION, travel_team
        from teamtape.testing import ScriptedModel

        teamtape.connect(unix_socket={unix_socket})
        team = travel_team(ScriptedModel())
        first = team.run(QUESTION)
        again = team.continue_run(first, regenerate=True)
        actors = map(psutil.Process, teamtape.actor_processes().values())
        listening = {{any("@teamtape-" in each.laddr for each in actor.net_connections("unix")) for actor in actors}}
        print(first.metrics.model_calls, again.metrics.model_calls, listening)
    """
    assert run_script(tmp_path, source) == (f"6 1 {{{unix_socket}}}\n", "")
