"""Large tool results, and requests that a server finds too long."""

import re

import pytest

from conversations.chatting import limited, lines, tokens
from support import http_model, said, speaker
from teamtape import Agent, Compaction, RunStatus, Team
from teamtape.testing import ScriptedModel, call

PAGE = "start " + "x" * 300_000 + " the Needle is 42 " + "y" * 300_000 + " end"


def fetch():
    return PAGE


def fetching(request):
    return call("fetch") if lines(request)[-1] == "Read." else "Short."


def reference(request):
    return re.search(r'read_tool_result with id "(\w+)"', said(request))[1]


def test_a_long_result_is_stored_whole_and_read_in_parts(runtime, server, db):
    def script(request):
        last = lines(request)[-1]
        if last.startswith("start") or last == "Again.":
            wanted = [{"search": "needle"}, {"offset": len(PAGE) - 5}, {"search": "pin"}, {"offset": -1}, {"id": "no"}]
            return [call("read_tool_result", **{"id": reference(request)} | each) for each in wanted]
        return fetching(request)

    server.script = script
    agent = Agent(
        model=http_model(server), tools=[fetch], max_tool_result_chars=1000, add_history_to_context=True, db=db
    )
    run = agent.run("Read.", session_id="s")
    shown = lines(server.requests[1])[-1]
    assert shown.startswith("start") and shown.endswith(" end") and 900 < len(shown) <= 1000
    assert (db.get_run(run.run_id).tools[0].result, run.metrics.tool_calls, run.warnings) == (PAGE, 1, [])
    agent.run("Again.", session_id="s")
    for request in (server.requests[2], server.requests[4]):
        found, end, missing, negative, unknown = lines(request)[-5:]
        assert "the Needle is 42" in found and end.startswith("y end\n") and "not found" in missing
        assert negative.startswith("Error:") and unknown.startswith("Error:")
    assert max(map(tokens, server.requests)) < 1000 and server.rejected == []


def test_paging_and_searching_miss_nothing(inline, server):
    text = "".join(f"line {number} {'hit' * (number % 7 == 0)}\n" for number in range(300))

    def script(request):
        if len(request.messages) == 2:
            return call("read")
        more = re.search(r"offset=(\d+)", lines(request)[-1])
        if more or len(request.messages) == 4:
            return call(
                "read_tool_result", id=reference(request), offset=more and int(more[1]), search=lines(request)[0][1:]
            )
        return "Done."

    def read():
        return text

    server.script = script
    agent = Agent(model=http_model(server), tools=[read], max_tool_result_chars=500)
    assert "".join(each.result.rpartition("\n[")[0] for each in agent.run(".").tools[1:]) == text
    found = "".join(each.result for each in agent.run(".HIT").tools[1:])
    assert {int(number) for number in re.findall(r"line (\d+) hit", found)} == set(range(0, 300, 7))


def test_members_inherit_the_option_and_their_answers_are_results_too(runtime, server):
    def script(request):
        if speaker(request) == "reader":
            return call("fetch") if len(request.messages) == 2 else PAGE
        if len(request.messages) == 2:
            return call("delegate_task_to_member", member_id="reader", task="Read.")
        return call("read_tool_result", id=reference(request), search="needle") if len(request.messages) == 4 else "Ok."

    server.script = script
    run = Team([Agent(name="reader", tools=[fetch])], model=http_model(server), max_tool_result_chars=600).run("Go.")
    assert run.member_responses[0].content == PAGE and "Needle is 42" in lines(server.requests[-1])[-1]
    assert max(map(tokens, server.requests)) < 600


def refusals(server, most=8000):
    return sum(tokens(request) > most for request in server.requests)


def test_a_request_is_made_to_fit_and_the_limit_is_remembered(runtime, server, db):
    def build():
        return Agent(model=http_model(server), tools=[fetch], add_history_to_context=True, db=db)

    server.script, agent = limited(fetching, 8000), build()
    agent.run("I am Ann.", session_id="s")
    run = agent.run("Read.", session_id="s")
    assert (run.content, run.tools[0].result, run.steps[0].dropped_turns) == ("Short.", PAGE, 0)
    assert run.steps[0].cut_chars == len(PAGE) - len(lines(server.requests[-1])[-1]) and "not shown" in run.warnings[0]
    assert lines(server.requests[-1])[0] == "I am Ann." and tokens(server.requests[-1]) > 4000
    found = refusals(server)
    assert agent.run("Read.", session_id="other").content == "Short."
    fresh = build()
    fresh.instructions = "Another team, which knows only what the session tells it."
    assert fresh.run("More.", session_id="s").content == "Short." and lines(server.requests[-1])[0] == "I am Ann."
    assert (refusals(server), server.rejected) == (found, [])


def test_a_growing_chat_is_refused_once(inline, server, db):
    server.script = limited(lambda request: "Fine.", 1000)
    agent = Agent(model=http_model(server), db=db, add_history_to_context=True, num_history_runs=100)
    runs = [agent.run(f"{number} " + "la " * 100, session_id="s") for number in range(40)]
    assert refusals(server, 1000) == 1 and runs[-1].steps[0].dropped_turns > 25
    assert lines(server.requests[-1])[-3].startswith("38 ") and runs[-1].warnings == []


def test_with_compaction_a_huge_result_is_cut_before_it_is_sent(inline, server, db):
    server.script = limited(fetching, 8000)
    agent = Agent(
        model=http_model(server), db=db, tools=[fetch], add_history_to_context=True, compaction=Compaction(6000)
    )
    runs = [agent.run(text, session_id="s") for text in ("Read.", "More.", "And more.")]
    assert refusals(server) == 0 and [run.metrics.model_calls for run in runs] == [2, 2, 1]
    assert [len(run.warnings) for run in runs] == [1, 1, 0]


def test_a_question_that_passes_max_tokens_alone_keeps_its_history(inline, server, db):
    agent = Agent(model=http_model(server), add_history_to_context=True, compaction=Compaction(1000), db=db)
    server.script = ["Short."]
    runs = [agent.run(text, session_id="s") for text in ("I am Ann.", "la " * 3000)]
    assert (lines(server.requests[-1]), runs[1].warnings) == (["I am Ann.", "Short.", runs[1].input], [])


def test_a_fallback_gets_the_request_whole(inline, server):
    server.script = limited(fetching, 8000)
    model = http_model(server, fallbacks=[ScriptedModel(lambda request: str(len(lines(request)[-1])))])
    run = Agent(model=model, tools=[fetch]).run("Read.")
    assert (run.content, run.warnings, refusals(server)) == (str(len(PAGE)), [], 1)


@pytest.mark.parametrize("compaction", [None, Compaction(6000)])
def test_a_question_that_is_too_long_fails_whole_and_spoils_no_later_turn(inline, server, db, compaction):
    server.script = limited(fetching, 8000)
    agent = Agent(model=http_model(server), db=db, add_history_to_context=True, compaction=compaction)
    agent.run("I am Ann.", session_id="s")
    run = agent.run(PAGE, session_id="s")
    assert run.status is RunStatus.error and "too long" in run.error and run.metrics.model_calls <= 3
    assert agent.run("Hi.", session_id="s").steps[0].dropped_turns == 0
