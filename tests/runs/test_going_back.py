import asyncio

import pytest

from support import POPULATION, QUESTION, WEATHER, http_model, said, speaker, travel_team
from teamtape import (
    Agent,
    Hierarchical,
    Limits,
    ModelError,
    RunContext,
    RunNotContinuableError,
    RunNotFoundError,
    RunStatus,
    Sequential,
    Team,
    Verdict,
)
from teamtape.testing import ScriptedModel, call


@pytest.fixture
def team(runtime, server, db):
    return travel_team(http_model(server), db, add_history_to_context=True)


@pytest.mark.parametrize(
    ("at", "index", "calls"), [("last_user", 2, 6), (2, 2, 6), (3, 2, 6), (4, 2, 6), (5, 5, 1), (6, 6, 0)]
)
def test_continue_from(team, server, at, index, calls):
    first = team.run(QUESTION)
    fork = team.continue_run(first, continue_from=at)
    assert (fork.forked_from_message_index, fork.metrics.model_calls) == (index, calls)
    assert (fork.content, len(server.requests), server.rejected) == (first.content, 6 + calls, [])
    assert (fork.forked_from_run_id, fork.regenerated_from) == (first.run_id, None)
    assert fork.metrics.model_calls + fork.metrics.reused.model_calls == 6
    assert fork.messages[:index] == first.messages[:index]
    assert team.get_run_output(first.run_id).status is RunStatus.regenerated


@pytest.mark.parametrize("at", ["last_user", 5, 6])
def test_a_steered_fork_tells_the_leader_and_not_history(team, server, at):
    first = team.run(QUESTION, session_id="s")
    server.script = lambda request: "Steered." if request.messages[-1].content == "Try harder." else "Not steered."
    fork = team.continue_run(first, continue_from=at, additional_instructions="Try harder.")
    assert fork.content == "Steered."
    assert fork.messages[fork.forked_from_message_index].content == "Try harder."
    team.run("Next?", session_id="s")
    assert "Steered." in said(server.requests[-1]) and "Try harder." not in said(server.requests[-1])


def test_an_agent_forks_between_its_tool_calls(runtime, db, ledger):
    def step(number: int) -> int:
        ledger.add(number)
        return number

    agent = Agent(model=ScriptedModel([call("step", number=1), call("step", number=2), "Done."]), tools=[step], db=db)
    first = agent.run("Go.")
    assert [point.message_index for point in agent.checkpoints(first.run_id)] == [2, 4, 6, 7]
    fork = agent.continue_run(first, continue_from=5)
    assert (fork.forked_from_message_index, fork.metrics.model_calls, ledger.entries()) == (4, 2, [1, 2, 2])
    keys = [[tool.idempotency_key for tool in run.tools] for run in (first, fork)]
    assert keys[0][0] == keys[1][0] and keys[0][1] != keys[1][1]


def test_checkpoints_say_what_a_fork_would_reuse(team):
    first = team.run(QUESTION)
    both = ["weather-agent", "population-agent"]
    assert [(p.message_index, p.label, p.reuses, p.reused.model_calls) for p in team.checkpoints(first.run_id)] == [
        (2, "after the question", [], 0),
        (5, "after the results of weather-agent, population-agent", both, 5),
        (6, "after the answer", both, 6),
    ]


def test_a_follow_up_is_a_new_turn_that_sees_its_source(runtime, server, db):
    team = travel_team(http_model(server), db)
    first = team.run(QUESTION, session_id="s")
    team.run("How is Lagos?", session_id="s")
    follow = team.continue_run(first, input="And Tokyo?")
    assert (follow.turn, follow.input, follow.forked_from_run_id) == (3, "And Tokyo?", first.run_id)
    assert follow.messages[:6] == first.messages and len(follow.messages) == 11
    assert first.content in said(server.requests[-1]) and "Lagos" not in said(server.requests[-1])
    assert team.get_run_output(first.run_id).status is RunStatus.completed
    assert team.continue_run(follow, continue_from="last_user").forked_from_message_index == 7
    assert team.continue_run(follow, regenerate=True).forked_from_message_index == 10
    assert first.content in said(server.requests[-1])
    with pytest.raises(ValueError, match="fork the run that it follows up"):
        team.continue_run(follow, continue_from=5)


def test_forking_a_stopped_run_pays_only_for_what_is_missing(team, server):
    stopped = team.run(QUESTION, limits=Limits(max_model_calls=3))
    before = team.get_run_output(stopped.run_id)
    fork = team.continue_run(stopped, fork=True)
    assert (fork.content, len(server.requests)) == (f"{WEATHER} {POPULATION}", 6)
    assert (fork.metrics.model_calls, fork.metrics.reused.model_calls) == (3, 3)
    assert team.get_run_output(stopped.run_id) == before


def test_forking_a_failed_run_tries_the_failed_member_again(runtime, server, db):
    members = [Agent(name=name) for name in ("first", "second")]
    team = Team(members=members, protocol=Sequential(), model=http_model(server), db=db)
    server.script = lambda request: ModelError("no", "invalid") if speaker(request) == "second" else "One."
    failed = team.run("Go.")
    server.script = ["Two."]
    for done in (team.continue_run(failed, fork=True), team.continue_run(failed)):
        assert [member.content for member in done.member_responses] == ["One.", "Two."]
    assert [speaker(request) for request in server.requests] == ["first", "second", "second", "second"]


def test_rerun_asks_one_member_and_the_summary(team, server):
    first = team.run(QUESTION)
    again = team.continue_run(first, rerun="weather-agent", additional_instructions="In Celsius.")
    assert [speaker(request) for request in server.requests[6:]] == ["weather-agent", "weather-agent", "travel-team"]
    assert ["In Celsius." in said(request) for request in server.requests[6:]] == [True, True, False]
    assert again.member_responses[1] == first.member_responses[1]
    assert again.member_responses[0].parent_run_id == again.run_id
    assert [step.reused for step in again.steps[:4]] == [True, False, True, False]
    assert (again.metrics.model_calls, again.metrics.reused.model_calls, server.rejected) == (3, 3, [])

    both = team.continue_run(again, rerun=["weather-agent", "population-agent"])
    assert both.metrics.model_calls == 5
    assert team.continue_run(both, regenerate=True).member_responses == both.member_responses


def test_a_person_corrects_a_member(team, server):
    first = team.run(QUESTION)
    fixed = team.continue_run(first, outputs={"weather-agent": "Paris is sunny."})
    assert (fixed.content, fixed.metrics.model_calls) == (f"Paris is sunny. {POPULATION}", 1)
    assert fixed.member_responses[0].content == "Paris is sunny."
    assert team.continue_run(fixed, rerun="population-agent").content == fixed.content


@pytest.mark.parametrize("protocol", ["sequential", "hierarchical"])
def test_rerunning_the_writer_keeps_the_research_and_reviews_again(runtime, db, ledger, protocol):
    def researcher(brief):
        ledger.add("researcher")
        return "facts"

    def writer(brief):
        ledger.add("writer")
        return f"{brief.outputs['researcher']}, {brief.instructions}"

    def reviewer(brief):
        ledger.add("reviewer")
        return Verdict(approved="None" not in brief.work)

    def supervisor(brief):
        waiting = [name for name in ("researcher", "writer", "reviewer") if name not in brief.outputs]
        return {"action": "delegate", "assignee": waiting[0]} if waiting else {"action": "finish"}

    chosen = Sequential() if protocol == "sequential" else Hierarchical(supervisor=supervisor)
    team = Team(members=[researcher, writer, reviewer], reviewer="reviewer", protocol=chosen, db=db)
    first = team.run("Write.")
    again = team.continue_run(first, rerun="writer", additional_instructions="briefly")
    assert (first.approved, again.approved, again.content) == (False, True, "facts, briefly")
    assert ledger.entries()[3:] == ["writer", "reviewer"]
    assert team.continue_run(again, outputs={"writer": "None of that"}).approved is False
    assert ledger.entries()[5:] == ["reviewer"]


def test_a_correction_of_the_reviewer_must_be_a_verdict(inline, db):
    def writer(brief):
        return "draft"

    def reviewer(brief):
        return False

    team = Team(members=[writer, reviewer], reviewer="reviewer", protocol=Sequential(), db=db)
    first = team.run("Write.", session_id="s")
    with pytest.raises(ValueError, match="correction of reviewer"):
        team.continue_run(first, outputs={"reviewer": "fine"})
    assert team.continue_run(first, outputs={"reviewer": Verdict(approved=True)}).approved is True
    assert len(db.get_turns("s")[0].alternatives) == 1


async def test_several_regenerations_at_once_and_choosing_one(team, server):
    first = await team.arun(QUESTION, session_id="s")
    forks = await asyncio.gather(
        *(team.acontinue_run(first, regenerate=True, model=ScriptedModel([f"Answer {n}."])) for n in range(3))
    )
    for chosen in (forks[1], first):
        assert (await team.aselect_run(chosen.run_id)).status is RunStatus.completed
        [turn] = await team.db.aget_turns("s")
        assert (turn.input, turn.current.run_id, len(turn.alternatives)) == (QUESTION, chosen.run_id, 3)
        assert len(await team.db.aget_runs(status="regenerated")) == 3
    await team.aselect_run(forks[2].run_id)
    await team.arun("Next?", session_id="s")
    assert "Answer 2." in said(server.requests[-1]) and "Answer 1." not in said(server.requests[-1])


def test_paging(inline, db):
    agent = Agent(model=ScriptedModel(), db=db)
    for number in range(7):
        agent.run(f"Q{number}", session_id="long", user_id="u")
        agent.run("Hi", session_id=f"s{number}")
    assert [turn.input for turn in db.get_turns("long", offset=2, limit=3)] == ["Q2", "Q3", "Q4"]
    assert [turn.input for turn in db.get_turns("long", offset=-2)] == ["Q5", "Q6"]
    assert db.get_turns("long", offset=50) == db.get_turns("long", limit=0) == []
    assert [run.input for run in db.get_runs(user_id="u", limit=2, offset=1)] == ["Q5", "Q4"]
    assert [session.session_id for session in db.get_sessions(limit=2, offset=1)] == ["s5", "s4"]
    assert [(s.session_id, s.turns) for s in db.get_sessions(user_id="u")] == [("long", 7)]


def test_history_skips_what_did_not_finish_and_keeps_whole_turns(runtime, server, db):
    team = travel_team(http_model(server), db, add_history_to_context=True, num_history_runs=2)
    for city in ("Oslo", "Paris"):
        team.run(f"How is {city}?", session_id="s")
    team.run("How is Lima?", session_id="s", limits=Limits(max_model_calls=1))
    team.run("How is Tokyo?", session_id="s")
    team.run("How is Lagos?", session_id="s")

    def asked():
        return [m.content[7:-1] for m in server.requests[-1].messages if m.role == "user"]

    assert asked() == ["Paris", "Tokyo", "Lagos"]
    assert all("Tokyo" not in said(request) for request in server.requests[-5:-1])
    travel_team(http_model(server), db, add_history_to_context=True, max_history_tokens=150).run(
        "How is Quito?", session_id="s"
    )
    assert (asked(), server.rejected) == (["Lagos", "Quito"], [])
    travel_team(http_model(server), db).run("How is Bern?", session_id="s")
    assert asked() == ["Bern"]


def test_a_member_has_history_of_its_own(runtime, server, db):
    team = travel_team(http_model(server), db)
    team.members[0].add_history_to_context = True
    first = team.run("How is Paris?", session_id="s")
    team.run("How is Tokyo?", session_id="s")
    latest = {speaker(request): said(request) for request in server.requests}
    assert WEATHER in latest["weather-agent"] and POPULATION not in latest["weather-agent"]
    assert "Paris" not in latest["population-agent"] + latest["travel-team"]
    team.continue_run(first, rerun="weather-agent")
    assert "Tokyo" not in said(server.requests[-2])


def test_a_request_that_is_too_long_drops_the_oldest_turns(team, server):
    for city in ("Oslo", "Paris", "Tokyo"):
        team.run(f"How is {city}?", session_id="s")
    server.script = lambda request: ModelError("too long", "context") if "Paris" in said(request) else "Short."
    run = team.run("How is Lagos?", session_id="s")
    assert (run.content, run.steps[0].dropped_turns, server.rejected) == ("Short.", 2, [])
    assert "Tokyo" in said(server.requests[-1])
    assert "too long" in team.run("How is Paris?", session_id="s").error


def counting_team(db, **options):
    def weather(city: str, run_context: RunContext) -> str:
        run_context.session_state["weather"].append(city)
        run_context.session_state["last"] = "weather"
        return str(run_context.session_state["weather"])

    def population(city: str, run_context: RunContext) -> str:
        run_context.session_state["asked"] = run_context.session_state.get("asked", 0) + 1
        run_context.session_state["last"] = "population"
        run_context.session_state.pop("scratch", None)
        return "ok"

    return travel_team(ScriptedModel(), db, weather, population, session_state={"weather": []}, **options)


def test_parallel_writes_are_kept_and_the_member_asked_last_wins_a_key(runtime, db):
    team = counting_team(db)
    run = team.run("How is Paris?", session_id="s", session_state={"scratch": 1, "unit": "C"})
    assert run.session_state == {"weather": ["Paris"], "asked": 1, "last": "population", "unit": "C"}
    run = team.run("How is Tokyo?", session_id="s")
    assert run.session_state == {"weather": ["Paris", "Tokyo"], "asked": 2, "last": "population", "unit": "C"}
    assert db.get_session("s").session_state == run.session_state
    assert team.session_state == {"weather": []}


def test_invariant_5_a_fork_starts_from_its_checkpoint_and_rewinds_nothing(runtime, db):
    team = counting_team(db)
    first, _, last = (team.run(f"How is {city}?", session_id="s") for city in ("Paris", "Tokyo", "Lagos"))
    for way in ({"regenerate": True}, {"continue_from": "last_user"}, {"rerun": "weather-agent"}):
        assert team.continue_run(first, **way).session_state == first.session_state
        assert db.get_session("s").session_state == last.session_state
    assert team.continue_run(last, continue_from="last_user").session_state["asked"] == 3


def test_calls_in_one_reply_see_each_others_state(runtime, db):
    async def add(item: str, run_context: RunContext) -> str:
        run_context.session_state["cart"].append(item)
        if item == "bad":
            raise ValueError("out of stock")
        return "added"

    model = ScriptedModel([[call("add", item=item) for item in ("tea", "bad", "jam")], "Done."])
    run = Agent(model=model, tools=[add], session_state={"cart": []}, db=db).run("Shop.")
    assert run.session_state == {"cart": ["tea", "jam"]}


def test_a_forked_session_shares_the_past_and_nothing_later(runtime, server, db):
    team = travel_team(http_model(server), db, add_history_to_context=True, num_history_runs=10)
    first = team.run("How is Paris?", session_id="s", user_id="u", session_state={"n": 1})
    again = team.continue_run(first, regenerate=True, input="Shorter.")
    second = team.run("How is Tokyo?", session_id="s", session_state={"n": 2})
    whole, early = team.fork_session(source_session_id="s"), team.fork_session("s", up_to_run_id=again.run_id)
    team.run("How is Lagos?", session_id="s")
    team.continue_run(second, regenerate=True, input="Only in the source.")

    def history(session_id):
        team.run("How is Quito?", session_id=session_id)
        return [m.content[7:-1] for m in server.requests[-1].messages if m.role == "user"], said(server.requests[-1])

    assert [db.get_session(name).session_state for name in (whole, early)] == [{"n": 2}, {"n": 1}]
    inherited = db.get_session(whole, user_id="u")
    assert inherited.forked_from_session_id == "s"
    assert [(run.run_id, run.status) for run in inherited.runs if not run.parent_run_id] == [
        *(
            (first.run_id, RunStatus.regenerated),
            (again.run_id, RunStatus.completed),
            (second.run_id, RunStatus.completed),
        )
    ]
    assert {run.session_id for run in inherited.runs} == {whole}
    assert history(early)[0] == ["Paris", "Quito"]

    redone = team.continue_run(run_id=again.run_id, session_id=whole, regenerate=True, input="Only in the fork.")
    assert (redone.session_id, redone.metrics.model_calls) == (whole, 1)
    cities, text = history(whole)
    assert cities == ["Paris", "Tokyo", "Quito"] and "Only in the fork." in text and "Only in the source." not in text
    cities, text = history("s")
    assert cities == ["Paris", "Tokyo", "Lagos", "Quito"] and "Only in the fork." not in text
    assert team.get_run_output(again.run_id).status is RunStatus.completed
    assert team.get_run_output(again.run_id, whole).status is RunStatus.regenerated
    with pytest.raises(RunNotFoundError):
        team.continue_run(run_id=second.run_id, session_id=early, regenerate=True)
    assert history(team.fork_session(whole))[0] == ["Paris", "Tokyo", "Quito", "Quito"]


def test_a_forked_session_takes_finished_runs_only(runtime, db, ledger):
    async def script(request):
        if "slow" in request.messages[-1].content:
            await ledger.await_at()
        return "Done."

    agent = Agent(model=ScriptedModel(script), db=db)
    stopped = agent.run("stopped", session_id="s", limits=Limits(max_model_calls=0))
    running = agent.submit("slow", session_id="s")
    fork = agent.fork_session("s")
    with pytest.raises(RunNotContinuableError, match="still running"):
        agent.fork_session("s", up_to_run_id=running.run_id)
    ledger.open()
    agent.wait_run(running.run_id)
    agent.continue_run(stopped, extend_limits=Limits(max_model_calls=1)).raise_for_status()
    assert [(run.input, run.status) for run in db.get_session(fork).runs] == [("stopped", RunStatus.stopped)]
    with pytest.raises(RunNotContinuableError, match="Pass fork=True"):
        agent.continue_run(run_id=stopped.run_id, session_id=fork)
    assert agent.continue_run(run_id=stopped.run_id, session_id=fork, fork=True).content == "Done."
    with pytest.raises(ValueError, match="already a session"):
        agent.fork_session("s", new_session_id=fork)
