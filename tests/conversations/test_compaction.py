"""Summaries of a conversation that has grown too long."""

import re

import pytest

from conversations.chatting import limited, lines, tokens
from support import heard_text, http_model, said, speaker
from teamtape import Agent, Compaction, ConfigurationError, File, ModelError, RunStatus, Team, evaluate
from teamtape.testing import ScriptedModel, call

FILLER = " la" * 100


def facts(request):
    return re.findall(r"fact\d+", said(request))


def is_summary(request):
    return request.messages[0].content.startswith("Summarise")


def script(request):
    """The summariser keeps every fact."""
    return " ".join(["Kept:", *facts(request)]) if is_summary(request) else f"Fine.{FILLER}"


def summaries(server):
    return [request for request in server.requests if is_summary(request)]


def is_each_summarised_once(server):
    whole = [fact for request in summaries(server) for fact in re.findall(r"fact\d+ la", said(request))]
    return 0 < len(whole) == len(set(whole))


def numbered(*numbers):
    return [f"fact{number}" for number in numbers]


@pytest.fixture
def agent(server, db):
    server.script = limited(script, 1000)
    return Agent(model=http_model(server), add_history_to_context=True, compaction=Compaction(800), db=db)


def chat(runnable, numbers, session_id="s"):
    return [runnable.run(f"fact{number}{FILLER}", session_id=session_id).raise_for_status() for number in numbers]


def test_a_summary_is_paid_once_and_shared_by_later_turns_and_forks(runtime, agent, server, db):
    runs = chat(agent, range(14))
    made = [run for run in runs if run.steps[0].kind == "compact"]
    assert len(made) == len(summaries(server)) == len(server.requests) - 14 == 3
    assert [run.metrics.model_calls for run in made] == [2] * 3 and not any(run.warnings for run in runs)
    assert facts(server.requests[-1]) == numbered(*range(14)) and max(map(tokens, server.requests)) <= 800
    for fork in ({"regenerate": True}, {"continue_from": "last_user"}, {"edit": made[-1].input}):
        again = agent.continue_run(made[-1], **fork)
        assert (again.metrics.model_calls, facts(server.requests[-1])) == (1, numbered(*range(made[-1].turn)))
    agent.run("fact14", session_id=agent.fork_session("s"))
    assert facts(server.requests[-1]) == numbered(*range(15)) and is_each_summarised_once(server)
    assert [turn.input for turn in db.get_turns("s")] == [run.input for run in runs]


def test_an_edit_of_a_summarised_turn_is_not_hidden_by_the_summary(inline, agent, server):
    runs = chat(agent, range(9))
    agent.continue_run(runs[1], edit="fact99")
    chat(agent, [9])
    assert facts(server.requests[-1]) == numbered(0, 99, *range(2, 10))
    agent.continue_run(runs[8], regenerate=True)
    assert facts(server.requests[-1]) == numbered(*range(9))


@pytest.mark.parametrize("history", [True, False])
def test_follow_ups_share_a_summary_that_the_session_does_not_take_for_its_own(inline, agent, server, history):
    agent.add_history_to_context = history
    run, _ = chat(agent, [0, 50])
    for number in range(1, 12):
        run = agent.continue_run(run, input=f"fact{number}{FILLER}")
    assert facts(server.requests[-1]) == numbered(*range(12)) and is_each_summarised_once(server)
    chat(agent, [12])
    assert facts(server.requests[-1]) == (numbered(0, 50, *range(1, 13)) if history else ["fact12"])


def test_a_long_past_is_summarised_in_parts_and_a_window_still_holds(inline, agent, server):
    agent.compaction = None
    chat(agent, range(20))
    agent.compaction = Compaction(800)
    chat(agent, [20])
    assert facts(server.requests[-1]) == numbered(*range(21)) and max(map(tokens, server.requests)) <= 800
    chat(
        Agent(
            model=agent.model, add_history_to_context=True, num_history_runs=1, compaction=Compaction(800), db=agent.db
        ),
        [21],
    )
    assert facts(server.requests[-1]) == numbered(20, 21)


def test_a_summary_of_a_narrower_window_does_not_stand_for_all_history(inline, agent, server):
    agent.num_history_runs = 6
    chat(agent, range(3, 15))
    narrow = Agent(
        model=agent.model, add_history_to_context=True, num_history_runs=2, compaction=Compaction(300), db=agent.db
    )
    assert chat(narrow, [15])[0].steps[0].kind == "compact"
    chat(Agent(model=agent.model, add_history_to_context=True, compaction=Compaction(800), db=agent.db), [16])
    assert facts(server.requests[-1]) == numbered(*range(3, 17))


def test_a_text_file_counts_in_full(inline, agent, server):
    agent.run("fact0", session_id="s", files=[File(content="fact1" + " la" * 900, name="a.txt")])
    chat(agent, [2, 3])
    assert facts(server.requests[-1]) == numbered(*range(4)) and max(map(tokens, server.requests)) <= 800


def test_a_long_run_is_compacted_between_its_calls(runtime, agent, server):
    def read(page: int):
        return f"fact{page}{FILLER}"

    def reading(request):
        done = len(facts(request))
        return script(request) if is_summary(request) or done >= 20 else [call("read", page=done + n) for n in (0, 1)]

    server.script, agent.tools = limited(reading, 1000), [read]
    *events, run = agent.run("Read it all.", session_id="s", stream=True)
    assert (heard_text(events), heard_text(list(agent.watch(run.run_id))[:-1])) == (run.content, run.content)
    assert facts(server.requests[-1]) == numbered(*range(20)) and "Read it all." in lines(server.requests[-1])
    assert (len(run.tools), len(run.messages), server.rejected) == (20, 33, [])
    assert run.metrics.model_calls == len(server.requests) == 11 + (made := len(summaries(server))) and made > 1
    assert agent.continue_run(run, regenerate=True).metrics.model_calls == 1
    agent.run("Thanks.", session_id="s")
    assert facts(server.requests[-1]) == numbered(*range(20)) and is_each_summarised_once(server)
    before = len(server.requests)
    agent.continue_run(run, continue_from=8)
    assert facts(server.requests[before]) == numbered(*range(4))


@pytest.mark.parametrize("own_history", [False, True])
@pytest.mark.slow
def test_a_team_without_a_leader_summarises_once_for_its_members(runtime, server, db, own_history):
    server.script = limited(script, 2000)
    model = http_model(server)
    members = [Agent(name=name, model=model, add_history_to_context=own_history) for name in ("a", "b")]
    team = Team(members, protocol="sequential", add_history_to_context=True, compaction=Compaction(1600), db=db)
    runs = chat(team, range(16))
    for name in "ab":
        last = [each for each in server.requests if not is_summary(each) and speaker(each) == name][-1]
        assert set(facts(last)) == set(numbered(*range(16)))
    assert sum(run.metrics.model_calls for run in runs) == 32 + len(summaries(server))
    assert own_history or is_each_summarised_once(server)
    assert len(summaries(server)) <= (12 if own_history else 5) and max(map(tokens, server.requests)) <= 1600


def test_the_summariser_has_its_own_model_and_is_budgeted(inline, agent, server):
    agent.compaction = Compaction(800, ScriptedModel(lambda request: request.messages[0].content), "Say this.")
    chat(agent, range(5))
    stopped = agent.run(f"fact5{FILLER}", session_id="s", limits={"max_model_calls": 1})
    assert (stopped.stop_reason, stopped.steps[0].output) == ("max_model_calls", "Say this.")
    done = agent.continue_run(stopped, extend_limits={"max_model_calls": 2})
    assert (done.status, done.metrics.model_calls) == (RunStatus.completed, 2)
    assert lines(server.requests[-1])[0].endswith("Say this.")


@pytest.mark.parametrize("reply", [ModelError("down", "invalid"), " "])
def test_a_run_says_that_its_compaction_failed(inline, agent, server, reply):
    agent.compaction = Compaction(800, ScriptedModel([reply]))
    run = chat(agent, range(6))[-1]
    assert "Compaction failed" in run.warnings[0] and run.steps[0].error and run.steps[1].dropped_turns == 1
    assert facts(server.requests[-1]) == numbered(*range(1, 6)) and run.metrics.model_calls == 2


def test_a_context_that_is_smaller_than_max_tokens_is_found_once(inline, agent, server):
    agent.compaction = Compaction(100_000)
    chat(agent, range(20))
    assert facts(server.requests[-1]) == numbered(*range(20))
    assert sum(tokens(request) > 1000 for request in server.requests) == 1


def test_a_long_given_conversation_is_summarised_and_an_evaluation_reuses_that(inline, agent, server):
    given = [{"role": ("user", "assistant")[n % 2], "content": f"fact{n}{FILLER}"} for n in range(15)]
    first = evaluate(agent, [{"input": given}], name="first")
    assert facts(server.requests[-1]) == numbered(*range(15)) and first.metrics.model_calls > 1
    again = evaluate(agent, [{"input": given}], name="again", reuse="first")
    assert (again.metrics.model_calls, again.metrics.reused.model_calls) == (0, first.metrics.model_calls)


@pytest.mark.parametrize("given", [{"max_tokens": 0}, {"max_tokens": "9"}, {"max_tokens": 9, "model": "gpt"}])
def test_bad_settings_are_refused(given):
    with pytest.raises(ConfigurationError, match=list(given)[-1]):
        Compaction(**given)
