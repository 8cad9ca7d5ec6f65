"""A second question while the first is under way."""

import os
import signal

import pytest

from conversations.chatting import echo, lines
from support import http_model, said, start_script, wait_until
from teamtape import Agent, InputCheckError, RunContext, RunStatus, SessionBusyError, Team, tool
from teamtape.testing import ScriptedModel, call


@pytest.fixture
def agent(server, db, ledger):
    """It notes each question in the state, and takes its time over one that ends in "slowly"."""

    def note(text: str, run_context: RunContext):
        run_context.session_state["notes"].append(text)
        return "Noted."

    @tool(requires_confirmation=True)
    def refund():
        return "Refunded."

    async def script(request):
        question = [message.content for message in request.messages if message.role == "user"][-1]
        if request.messages[-1].role == "user":
            return call("refund") if question == "refund" else call("note", text=question)
        if question.endswith("slowly"):
            ledger.add(question)
            await ledger.await_at()
        return f"Done {question}"

    server.script = script
    options = {"session_state": {"notes": []}, "add_history_to_context": True, "num_history_runs": 9}
    yield Agent(model=http_model(server), tools=[note, refund], db=db, **options)
    ledger.open()


def questions(request):
    return [message.content for message in request.messages if message.role == "user"]


def test_a_queue_keeps_its_order_and_each_run_sees_the_one_before(runtime, agent, server, ledger, db):
    agent.submit("a slowly", session_id="s")
    wait_until(ledger.entries)
    queued = [agent.submit(text, session_id="s", if_busy="queue", session_state={text: 1}) for text in "bcd"]
    assert agent.cancel_run(queued[1].run_id) and agent.send(queued[2].run_id, "e")
    assert len(server.requests) == 2 and "b" not in db.get_session("s").session_state
    ledger.open()
    second, cancelled, last = [agent.wait_run(run.run_id) for run in queued]
    assert (second.session_state, cancelled.status) == ({"notes": ["a slowly", "b"], "b": 1}, RunStatus.cancelled)
    assert last.session_state == db.get_session("s").session_state == {"notes": ["a slowly", "b", "e"], "b": 1, "d": 1}
    assert questions(server.requests[-1]) == ["a slowly", "b", "d", "e"] and last.warnings == []
    agent.continue_run(second, regenerate=True)
    assert questions(server.requests[-1]) == ["a slowly", "b"]
    before = db.get_session("s")
    db.rebuild_indexes()
    assert db.get_session("s") == before


def test_reject_stores_nothing_and_a_paused_run_holds_up_nobody(runtime, agent, ledger, db):
    paused = agent.run("refund", session_id="s")
    first = agent.submit("a slowly", session_id="s", if_busy="reject")
    with pytest.raises(SessionBusyError, match=first.run_id):
        agent.run("b", session_id="s", if_busy="reject")
    assert db.get_session("s").turns == 2
    ledger.open()
    for if_busy in ("queue", "interrupt"):
        assert agent.run("c", session_id="s", if_busy=if_busy).content == "Done c"
    assert db.get_run(paused.run_id).is_paused
    with pytest.raises(ValueError, match="if_busy='wait' must be one of"):
        agent.run("d", if_busy="wait")


def test_an_interrupted_run_leaves_its_question_its_work_and_its_state(runtime, agent, server, ledger, db):
    first = agent.submit("a slowly", session_id="s")
    wait_until(ledger.entries)
    agent.submit("b", session_id="s", if_busy="queue")
    last = agent.run("c", session_id="s", if_busy="interrupt")
    note = "[This turn was interrupted, and has no answer.]"
    assert lines(server.requests[-1])[:7] == ["a slowly", "call note", "Noted.", note, "b", note, "c"]
    assert (agent.wait_run(first.run_id).status, server.rejected) == (RunStatus.cancelled, [])
    assert last.session_state == db.get_session("s").session_state == {"notes": ["a slowly", "c"]}
    ledger.open()
    agent.continue_run(first, fork=True)
    agent.run("d", session_id="s")
    assert lines(server.requests[-1])[3] == "Done a slowly"
    assert db.get_session("s").session_state == {"notes": ["a slowly", "c", "d"]}


def test_the_next_turn_is_told_of_a_paused_one_until_that_has_an_answer(runtime, agent, server, db):
    paused = agent.run("refund", session_id="s")
    second = agent.run("b", session_id="s")
    told = lines(server.requests[-1])
    assert told[:2] == ["refund", "call refund"] and "refund({}) waits for a person" in told[3]
    paused.requirements[0].confirm()
    assert agent.continue_run(paused).status is RunStatus.completed
    agent.continue_run(second, regenerate=True)
    assert lines(server.requests[-1]) == told
    agent.run("c", session_id="s")
    assert (lines(server.requests[-1])[:4], server.rejected) == (
        ["refund", "call refund", "Refunded.", "Done refund"],
        [],
    )
    assert [turn.current.status for turn in db.get_turns("s")] == [RunStatus.completed] * 3


def test_the_next_turn_is_told_what_an_unfinished_member_did(inline, server, db, ledger):
    def book(run_context: RunContext):
        run_context.session_state["seat"] = "4A"
        return "Seat 4A."

    async def script(request):
        if request.messages[-1].role == "tool":
            ledger.add("booked")
            await ledger.await_at()
        return call("book") if lines(request) == ["Book."] else "Fine."

    server.script = script
    members = [Agent(name="clerk", tools=[book])]
    team = Team(members, protocol="handoff", model=http_model(server), add_history_to_context=True, db=db)
    team.submit("Book.", session_id="s")
    wait_until(ledger.entries)
    team.run("Stop.", session_id="s", if_busy="interrupt")
    ledger.open()
    assert "clerk called book({}): Seat 4A." in lines(server.requests[-1])[1]
    assert db.get_session("s").session_state == {"seat": "4A"}


def test_interrupted_words_pass_the_hooks_before_they_stay_in_history(inline, server, db, ledger):
    async def guard(run_input):
        if not ledger.entries():
            ledger.add("checking")
            await ledger.await_at()
        if "secret" in run_input.input_content:
            raise InputCheckError("No.")
        run_input.input_content = run_input.input_content.replace("4421", "####")

    server.script = echo
    agent = Agent(model=http_model(server), pre_hooks=[guard], add_history_to_context=True, db=db)
    first = agent.submit("A secret.", session_id="s")
    wait_until(ledger.entries)
    agent.send(first.run_id, "Card 4421.")
    agent.submit("Queued.", session_id="s", if_busy="queue")
    assert "refused a message" in agent.run("Hi", session_id="s", if_busy="interrupt").warnings[0]
    agent.run("Bye", session_id="s")
    note = "[This turn was interrupted, and has no answer.]"
    kept = ["Card ####.", note, "Queued.", note, "Hi"]
    assert [lines(request) for request in server.requests] == [kept, [*kept, "About Hi", "Bye"]]

    unguarded = Agent(model=http_model(server), add_history_to_context=True, num_history_runs=9, db=db)
    assert "never reached" in unguarded.run("Again", session_id="s").warnings[0]
    assert questions(server.requests[-1]) == ["Hi", "Bye", "Again"]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("edit", ["A", "EDITED", "C", "END"]),
        ("fork", ["A", "B", "C", "END"]),
        ("fail", ["A", "B", "END"]),
        ("fork_session", ["A", "B", "END"]),
    ],
)
def test_a_question_interrupted_in_the_queue_stays_in_its_own_turn(runtime, server, db, ledger, hooked, then, expected):
    def shout(run_input):
        run_input.input_content = run_input.input_content.upper()

    async def script(request):
        if (question := request.messages[-1].content.lower()) == "a":
            ledger.add("asked")
            await ledger.await_at()
        return "" if (question, then) == ("c", "fail") else "Fine."

    server.script = script
    options = {"add_history_to_context": True, "num_history_runs": 9, "pre_hooks": [shout] * hooked}
    agent = Agent(model=http_model(server), db=db, **options)
    agent.submit("a", session_id="s")
    wait_until(ledger.entries)
    queued, session = agent.submit("b", session_id="s", if_busy="queue"), "s"
    third = agent.run("c", session_id="s", if_busy="interrupt")
    ledger.open()
    if then == "fork_session":
        session = agent.fork_session("s", before_run_id=third.run_id)
    elif then != "fail":
        agent.continue_run(run_id=queued.run_id, **({"edit": "edited"} if then == "edit" else {"fork": True}))
    assert agent.run("end", session_id=session).warnings == []
    assert questions(server.requests[-1]) == [text if hooked else text.lower() for text in expected]


def test_an_edit_of_a_question_that_never_left_the_queue_sees_the_turn_ahead(inline, agent, server, ledger):
    first = agent.submit("a slowly", session_id="s")
    queued = agent.submit("b", session_id="s", if_busy="queue")
    agent.cancel_run(queued.run_id)
    ledger.open()
    agent.wait_run(first.run_id)
    assert agent.continue_run(queued, edit="c").session_state == {"notes": ["a slowly", "c"]}
    assert questions(server.requests[-1]) == ["a slowly", "c"]


QUEUEING = """
    import sys, time, teamtape
    from teamtape.testing import ScriptedModel
    teamtape.connect(inline=True)
    agent = teamtape.Agent(model=ScriptedModel(lambda request: time.sleep(100)), db=teamtape.SqliteDb(sys.argv[1]))
    for text in "abc":
        agent.submit(text, run_id=text, session_id="s", if_busy="queue")
    time.sleep(100)
"""


@pytest.mark.parametrize("recovers", [True, False])
def test_a_queue_outlives_a_crash(inline, server, db, tmp_path, monkeypatch, recovers):
    process = start_script(tmp_path, QUEUEING, db.db_file)
    wait_until(lambda: db.get_run("c"))
    server.script = echo
    agent = Agent(model=http_model(server), add_history_to_context=True, db=db)
    agent.submit("d", run_id="d", session_id="s", if_busy="queue")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    monkeypatch.setattr("teamtape.session.busy.LEASE_SECONDS", 1.5)
    if recovers:
        agent.recover()
    else:
        monkeypatch.setattr("teamtape_actors.team._RECOVERY_SECONDS", 0.1)
    assert agent.wait_run("d").content == "About d"
    assert [lines(request)[-1] for request in server.requests] == (list("abcd") if recovers else ["d"])
    assert questions(server.requests[-1]) == list("abcd") and ("About c" in said(server.requests[-1])) == recovers


def test_waiting_in_the_queue_is_not_the_runs_time(inline, db, ledger):
    async def script(request):
        await ledger.await_at()
        return "Done."

    agent = Agent(model=ScriptedModel(script), db=db)
    first = agent.submit("a", session_id="s", limits={"timeout_seconds": 1.2})
    second = agent.submit("b", session_id="s", if_busy="queue", limits={"timeout_seconds": 1})
    assert agent.wait_run(first.run_id).stop_reason == "timeout"
    ledger.open()
    assert agent.wait_run(second.run_id).content == "Done."
