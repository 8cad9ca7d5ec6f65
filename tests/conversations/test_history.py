"""Who is shown which earlier turns."""

import pytest

from conversations.chatting import echo, lines
from protocols.cases import CASES, QUESTION
from support import http_model, said, speaker
from teamtape import Agent, Compaction, SqliteDb, Team
from teamtape.protocols import Ask, Finish
from teamtape.stores.db import replay_run
from teamtape.testing import call


@pytest.mark.parametrize("name", CASES)
def test_whoever_answers_sees_the_conversation(inline, server, db, name):
    def model(script):
        server.script = script
        return http_model(server)

    team = CASES[name].build(model=model, db=db)
    team.add_history_to_context = True
    first = team.run(f"{QUESTION} My booking is B-5520.", session_id="s")
    server.requests.clear()
    team.run(QUESTION, session_id="s").raise_for_status()
    unaware = {speaker(request) for request in server.requests if "B-5520" not in said(request)}
    assert unaware <= ({"researcher", "writer"} if name in ("coordinate", "tasks") else set())
    members = [each for each in server.requests if speaker(each) not in (team.name, *unaware)]
    assert all(lines(each)[:2] == [first.input, first.content] for each in members) and server.rejected == []


def test_a_member_with_history_sees_each_turn_once_and_its_own_calls(runtime, server, db):
    def look_up():
        return "card 4421"

    def script(request):
        last = request.messages[-1].content
        if speaker(request) == "front":
            return call("transfer_to_member", member_id="billing") if "refund" in last else "Hello."
        return call("look_up") if "refund" in last else "Billing here."

    server.script = script
    members = [Agent(name="front"), Agent(name="billing", tools=[look_up], add_history_to_context=True)]
    team = Team(members, protocol="handoff", model=http_model(server), add_history_to_context=True, db=db)
    for text in ("Hi", "A refund.", "Which card?"):
        team.run(text, session_id="s")
    seen = lines(server.requests[-1])
    assert "A refund." in seen.pop(2)
    assert seen == ["Hi", "Hello.", "call look_up", "card 4421", "Billing here.", "Which card?"]


def test_a_member_with_pre_hooks_is_not_shown_what_never_passed_them(runtime, server, db):
    def hide(run_input):
        run_input.input_content = run_input.input_content.replace("4421", "####")

    server.script = echo
    team = Team(
        [Agent(name="clerk", pre_hooks=[hide])],
        protocol="handoff",
        model=http_model(server),
        add_history_to_context=True,
        compaction=Compaction(400),
        db=db,
    )
    first, second = [team.run(text, session_id="s") for text in ("Card 4421." + " la" * 200, "Hello.")]
    assert not any("4421" in said(request) for request in server.requests)
    assert first.warnings == [] and "clerk is not shown the team's conversation" in second.warnings[0]


def test_a_members_own_history_has_no_steering_and_no_replaced_answer(inline, server, db):
    server.script = lambda request: f"Answer {len(server.requests)}"
    members = [Agent(name="clerk", add_history_to_context=True)]
    team = Team(members, protocol="sequential", model=http_model(server), add_history_to_context=True, db=db)
    steered = team.continue_run(team.run("One", session_id="s"), rerun="clerk", additional_instructions="Shout.")
    team.continue_run(steered, regenerate=True)
    team.run("Two", session_id="s")
    assert lines(server.requests[-1]) == ["One", "Answer 3", "Two"]


def test_a_members_token_window_bounds_the_teams_conversation_too(inline, server, db):
    server.script = ["Fine."]
    members = [Agent(name="small", add_history_to_context=True, max_history_tokens=200), Agent(name="large")]
    team = Team(members, protocol="sequential", model=http_model(server), add_history_to_context=True, db=db)
    for number in range(4):
        team.run(f"{number}" + " la" * 100, session_id="s")
    small, large = (sum(map(len, lines(request)[:-1])) for request in server.requests[-2:])
    assert 300 < small < 800 < large


def test_a_run_keeps_its_history_when_the_option_is_turned_off(inline, server, db):
    server.script = echo
    agent = Agent(model=http_model(server), add_history_to_context=True, db=db)
    agent.run("Ann", session_id="s")
    stopped = agent.run("Who?", session_id="s", limits={"max_model_calls": 0})
    agent.add_history_to_context = False
    run = agent.continue_run(stopped, extend_limits={"max_model_calls": 1})
    agent.continue_run(agent.continue_run(run, regenerate=True), edit="Who?")
    agent.run("Next", session_id="s")
    assert [lines(request) for request in server.requests[1:]] == [["Ann", "About Ann", "Who?"]] * 3 + [["Next"]]


class Twice:
    def decide(self, view):
        order = [["clerk", "other"], ["clerk"]]
        if len(view.steps) == 3:
            return Finish(2)
        return [Ask(name, task=f"step {len(view.steps)}") for name in order[bool(view.steps)]]


def test_a_member_that_is_asked_again_sees_its_own_earlier_work(runtime, server, db):
    def look_up():
        return "card 4421"

    server.script = lambda request: (
        "Done." if speaker(request) == "other" or len(request.messages) > 2 else call("look_up")
    )
    members = [
        Agent(name="clerk", tools=[look_up], add_history_to_context=True, num_history_runs=1),
        Agent(name="other"),
    ]
    team = Team(members, protocol=Twice(), model=http_model(server), db=db)
    run = team.run("Go.", session_id="s")
    assert lines(server.requests[-1])[1:4] == ["call look_up", "card 4421", "Done."]
    seen = server.requests[-1]
    team.continue_run(run, continue_from=5)
    assert server.requests[-1] == seen


async def test_a_follow_up_obeys_the_window_and_reads_no_more_for_a_long_chain(inline, server, db, tmp_path):
    server.script = echo
    agent = Agent(model=http_model(server), add_history_to_context=True, num_history_runs=2, db=db)
    runs = [await agent.arun("0", session_id="s")]
    for number in range(1, 9):
        runs.append(await agent.acontinue_run(runs[-1], input=str(number)))
        if number == 6:
            runs[-1] = await agent.acontinue_run(runs[-1], regenerate=True, input="again")
    assert lines(server.requests[-1]) == ["6", "About again", "7", "About 7", "8"]
    assert len((await replay_run(db, runs[-1].run_id, None, None)).rows) == 2
    await db.aexport_session("s", tmp_path / "s.jsonl")
    agent.db = SqliteDb(tmp_path / "other.db")
    await agent.db.aimport_session(tmp_path / "s.jsonl")
    await agent.acontinue_run(runs[-1], regenerate=True)
    assert server.requests[-1] == server.requests[-2]
    agent.add_history_to_context = False
    await agent.acontinue_run(runs[-1], input="9")
    assert lines(server.requests[-1])[::2] == list("0123456789")


@pytest.mark.parametrize("calls", [1, 150])
def test_one_large_turn_does_not_erase_history(inline, server, db, calls):
    def fetch():
        return "x" * (40_000 // calls)

    server.script = lambda request: [call("fetch")] * calls if lines(request)[-1] == "Read." else "Short."
    agent = Agent(model=http_model(server), db=db, tools=[fetch], add_history_to_context=True, max_history_tokens=4000)
    for text in ("I am Ann.", "Read.", "More."):
        run = agent.run(text, session_id="s")
    seen = lines(server.requests[-1])
    assert (seen[:3], seen[-2:], server.rejected) == (["I am Ann.", "Short.", "Read."], ["Short.", "More."], [])
    assert len(said(server.requests[-1])) < 16_000 and run.steps[0].cut_chars > 30_000
    assert "was not shown" in run.warnings[0]
