"""Messages that the user sends into a run."""

import asyncio
import contextlib
import random

import pytest

from conversations.chatting import echo, lines
from protocols.cases import CASES, QUESTION
from support import heard_text, http_model, run_script, said, speaker, wait_until
from teamtape import Agent, InputCheckError, Resource, RunContext, RunNotFoundError, RunStatus, Sequential, Team, tool
from teamtape.protocols import Ask, Debate, Finish
from teamtape.testing import ScriptedModel, call


def sending_at(server, number, send):
    """Wraps a script, so that the message is sent while the model is at its `number`-th request."""

    def wrap(script):
        async def wrapped(request):
            if request is server.requests[min(number, len(server.requests) - 1)] and len(server.requests) > number:
                await send()
            reply = script(request)
            return await reply if asyncio.iscoroutine(reply) else reply

        return wrapped

    return wrap


def test_a_message_from_another_process_is_in_the_next_request(runtime, server, db, ledger, tmp_path):
    def look():
        ledger.add("looking")
        ledger.wait_at()
        return "Seen."

    server.script = lambda request: echo(request) if len(request.messages) > 2 else call("look")
    agent = Agent(model=http_model(server), tools=[look], db=db, add_history_to_context=True)
    agent.submit("Look.", run_id="r", session_id="s")
    wait_until(ledger.entries)
    source = "import sys, teamtape as t; print(t.Agent(db=t.SqliteDb(sys.argv[1])).send('r', 'Hurry.'))"
    assert run_script(tmp_path, source, db.db_file)[0] == "True\n"
    ledger.open()
    run = agent.wait_run("r")
    assert (run.content, run.metrics.model_calls, run.warnings) == ("About Hurry.", 2, [])
    assert not agent.send("r", "Too late.")
    assert agent.continue_run(run, regenerate=True).content == "About Hurry."
    assert agent.continue_run(run, continue_from="last_user").metrics.model_calls == 1
    agent.run("Next", session_id="s")
    assert lines(server.requests[-1]) == ["Look.", "call look", "Seen.", "Hurry.", "About Hurry.", "Next"]
    assert [point.label for point in agent.checkpoints("r")][2] == "after the user's message"
    assert agent.continue_run(run, continue_from=4).content == "About Seen."


def test_an_answer_that_missed_a_message_is_withdrawn(runtime, server, db):
    def sign(run_output):
        run_output.content += "!"

    agent = Agent(model=http_model(server), db=db, post_hooks=[sign])
    server.script = sending_at(server, 0, lambda: agent.asend("r", "Tokyo"))(echo)
    *events, run = agent.run("Paris", run_id="r", stream=True)
    assert (run.content, heard_text(events)) == ("About Tokyo!", "About Tokyo")
    assert [message.content for message in run.messages[1:]] == ["Paris", "Tokyo", "About Tokyo!"]
    assert heard_text(list(agent.watch("r"))[:-1]) == "About Tokyo"
    assert [event.event for event in events].count("run_ended") == 1


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_whoever_answers_has_seen_a_message_sent_at_any_call(inline, server, db, name):
    def model(script):
        scripts.append(script)
        return http_model(server)

    scripts = []
    team = CASES[name].build(model=model, db=db)
    server.script = scripts[0]
    calls = team.run(QUESTION).metrics.model_calls
    for number in range(calls):
        server.requests.clear()
        server.script = sending_at(server, number, lambda run_id=f"r{number}": team.asend(run_id, "Mind the gap."))(
            scripts[0]
        )
        run = team.run(QUESTION, run_id=f"r{number}").raise_for_status()
        counts = [said(request).count("Mind the gap.") for request in server.requests]
        work = [
            count
            for count, request in zip(counts, server.requests, strict=True)
            if speaker(request) not in ("reviewer", "supervisor")
        ]
        assert (max(counts), work[-1], run.warnings, server.rejected) == (1, 1, [], []), number
        assert [message.content for message in run.messages].count("Mind the gap.") == 1
        assert run.messages[-1].content == run.content and run.approved is not False
        assert db.get_run(run.run_id).content == run.content


def test_a_member_that_answers_again_keeps_its_tool_results_and_is_reviewed_again(runtime, server, db, ledger):
    def book():
        ledger.add("booked")
        return "Booked."

    def script(request):
        if speaker(request) == "reviewer":
            return {"approved": True, "feedback": "fine: " + said(request).rpartition("review:\n")[2][:11]}
        return echo(request) if len(request.messages) > 2 else call("book")

    members = [Agent(name="clerk", tools=[book]), Agent(name="reviewer")]
    team = Team(members, protocol=Sequential(), reviewer="reviewer", model=http_model(server), db=db)
    server.script = sending_at(server, 2, lambda: team.asend("r", "Aisle"))(script)
    run = team.run("Book.", run_id="r")
    assert (run.content, run.verdict.feedback, ledger.entries()) == ("About Aisle", "fine: About Aisle", ["booked"])
    assert lines(server.requests[3]) == ["Book.", "call book", "Booked.", "Aisle"]
    again = team.continue_run(run, rerun="reviewer")
    assert (again.content, ledger.entries()) == ("About Aisle", ["booked"])


def test_a_runs_resource_opens_again_after_a_message_at_the_last_moment(inline, server, db):
    @contextlib.contextmanager
    def connection():
        yield
        closed.append(True)

    def write(run_context: RunContext):
        return "Written."

    closed, dependencies = [], {"connection": Resource(connection, scope="run")}
    agent = Agent(model=http_model(server), tools=[write], dependencies=dependencies, db=db)
    script = lambda request: call("write") if request.messages[-1].role == "user" else "Done."  # noqa: E731
    server.script = sending_at(server, 1, lambda: agent.asend("r", "Again."))(script)
    run = agent.run("Write.", run_id="r")
    assert (len(run.tools), closed, run.warnings) == (2, [True, True], [])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("at", [0, 1], ids=["before its tool", "during its answer"])
def test_going_back_to_a_message_redoes_what_a_member_did_after_it(runtime, server, db, ledger, nested, at):
    def note(text: str, run_context: RunContext):
        ledger.add(text)
        run_context.session_state["notes"].append(text)

    def script(request):
        asked = [each.content for each in request.messages if each.role == "user"]
        done = sum(each.role == "tool" for each in request.messages)
        return call("note", text=asked[done]) if done < len(asked) else f"Take {len(server.requests)}"

    clerk = Agent(name="clerk", tools=[note])
    member = Team([clerk], name="inner", protocol="sequential") if nested else clerk
    team = Team([member], protocol="handoff", model=http_model(server), session_state={"notes": []}, db=db)
    server.script = sending_at(server, at, lambda: team.asend("r", "More"))(script)
    run = team.run("Go", run_id="r")
    again = team.continue_run(run, continue_from="last_user")
    assert (again.content, again.metrics.model_calls) == (f"Take {len(server.requests)}", 2)
    assert (ledger.entries(), again.session_state["notes"]) == (["Go", "More", "More"], ["Go", "More"])
    steered = team.continue_run(again, continue_from="last_user", additional_instructions="Briefly")
    assert steered.status is RunStatus.completed and "Briefly" in said(server.requests[-1])
    assert ledger.entries().count("Go") == 1
    assert team.continue_run(run, continue_from=len(run.messages)).content == run.content


def test_every_voter_hears_a_late_message_and_the_votes_are_counted_again(runtime, server, db):
    def script(request):
        if "Tokyo" not in said(request):
            return "Answer: France"
        return "Answer: China" if speaker(request) == "a" else "Answer: Japan"

    team = Team([Agent(name=name) for name in "abc"], protocol=Debate(rounds=0), model=http_model(server), db=db)
    server.script = sending_at(server, 2, lambda: team.asend("r", "I meant Tokyo."))(script)
    run = team.run("Where is Paris?", run_id="r")
    assert (run.content, run.steps[-1].reason) == ("Answer: Japan", "The answer of b has 2 of 3 votes.")
    assert run.metrics.model_calls == 6


def test_a_fork_after_a_message_repeats_no_call_from_before_it(inline, server, db, ledger):
    def charge():
        ledger.add("charged")
        return "Charged."

    team = Team([Agent(tools=[charge])], protocol="handoff", model=http_model(server), db=db)
    script = lambda request: echo(request) if len(request.messages) > 2 else call("charge")  # noqa: E731
    server.script = sending_at(server, 1, lambda: team.asend("r", "Thanks"))(script)
    run = team.run("Pay.", run_id="r")
    assert (team.continue_run(run, continue_from="last_user").content, ledger.entries()) == (
        "About Thanks",
        ["charged"],
    )
    assert [point.label for point in team.checkpoints("r")] == [
        "after the question",
        "after the user's message",
        "after the answer",
    ]


@pytest.mark.parametrize("nested", [False, True])
def test_a_member_that_answers_again_does_not_undo_what_others_wrote(inline, server, db, nested):
    def note(text: str, run_context: RunContext):
        run_context.session_state["log"].append(text)

    def script(request):
        if request.messages[-1].role == "tool":
            return "Answer: yes"
        return call("note", text="again" if request.messages[-1].content == "More." else speaker(request))

    class FirstOfTwo:
        def decide(self, view):
            return Finish(0) if len(view.steps) == 2 else [Ask(view.members[len(view.steps)])]

    first, second = (Agent(name=name, tools=[note]) for name in "ab")
    members = [Team([first], name="inner", protocol="sequential") if nested else first, second]
    team = Team(members, protocol=FirstOfTwo(), model=http_model(server), session_state={"log": []}, db=db)
    server.script = sending_at(server, 3, lambda: team.asend("r", "More."))(script)
    run = team.run("Go.", run_id="r")
    assert (run.session_state, run.warnings) == ({"log": ["a", "b", "again"]}, [])


def test_the_active_member_may_still_pass_control(runtime, server, db):
    def script(request):
        wants_refund = speaker(request) == "front" and "refund" in said(request)
        return call("transfer_to_member", member_id="billing") if wants_refund else speaker(request)

    team = Team([Agent(name="front"), Agent(name="billing")], protocol="handoff", model=http_model(server), db=db)
    server.script = sending_at(server, 0, lambda: team.asend("r", "A refund, please."))(script)
    assert team.run("Hello", run_id="r").content == "billing"
    assert lines(server.requests[-1])[-1] == "A refund, please."


def test_a_function_finds_the_message_in_its_brief(runtime, db, ledger):
    def worker(brief):
        ledger.add(brief.instructions)
        ledger.wait_at()
        return f"Told: {brief.instructions}"

    team = Team([worker], protocol="sequential", db=db)
    team.submit("Go.", run_id="r")
    wait_until(ledger.entries)
    assert team.send("r", "Gently.")
    ledger.open()
    assert (team.wait_run("r").content, ledger.entries()) == ("Told: Gently.", [None, "Gently."])


@tool(requires_confirmation=True)
def refund():
    return "Refunded."


@pytest.mark.parametrize("fork", [False, True])
def test_a_paused_member_gets_the_message_after_its_call(runtime, server, db, fork):
    server.script = lambda request: echo(request) if len(request.messages) > 2 else call("refund")
    team = Team([Agent(name="clerk", tools=[refund])], protocol="sequential", model=http_model(server), db=db)
    paused = team.run("Refund.")
    assert team.send(paused.run_id, "By cheque.") and db.get_run(paused.run_id).is_paused
    paused = team.continue_run(paused, fork=True) if fork else paused
    paused.requirements[0].confirm()
    assert team.continue_run(paused).content == "About By cheque."
    assert [lines(request) for request in server.requests[1:]] == [
        ["Refund.", "call refund", "Refunded.", "By cheque."]
    ]


def test_messages_pass_the_pre_hooks(runtime, server, db):
    def guard(run_input):
        if "forbidden" in run_input.input_content:
            raise InputCheckError("Not that.")
        run_input.input_content = run_input.input_content.replace("1234", "####")

    server.script = lambda request: echo(request) if len(request.messages) > 2 else call("refund")
    agent = Agent(model=http_model(server), tools=[refund], pre_hooks=[guard], db=db)
    paused = agent.run("Refund.")
    assert agent.send(paused.run_id, "Something forbidden.") and agent.send(paused.run_id, "Card 1234.")
    paused.requirements[0].confirm()
    stopped = agent.continue_run(paused)
    assert (stopped.status, stopped.error) == (RunStatus.stopped, "Not that.")
    assert agent.continue_run(stopped).content == "About Card ####."
    assert not any("forbidden" in said(request) or "1234" in said(request) for request in server.requests)


def test_a_run_that_meets_its_limit_says_that_a_message_is_unseen(inline, server, db):
    agent = Agent(model=http_model(server), db=db)
    server.script = sending_at(server, 0, lambda: agent.asend("r", "Tokyo"))(echo)
    stopped = agent.run("Paris", run_id="r", limits={"max_model_calls": 1})
    assert stopped.stop_reason == "max_model_calls" and "before it saw 1 of the messages" in stopped.warnings[0]
    done = agent.continue_run(stopped, extend_limits={"max_model_calls": 2})
    assert (done.content, done.warnings) == ("About Tokyo", [])


def test_a_bad_message_or_another_users_run_is_refused(inline, db):
    agent = Agent(model=ScriptedModel([call("refund")]), tools=[refund], db=db)
    run = agent.run("Refund.", user_id="ann")
    for text in ("", " ", None, 7, "x" * 4_000_001):
        with pytest.raises(ValueError, match="message"):
            agent.send(run.run_id, text)
    with pytest.raises(RunNotFoundError):
        agent.send(run.run_id, "Hi", user_id="bob")
    assert not agent.send(agent.cancel_run(run.run_id) and run.run_id, "Hi")


async def test_each_message_sent_at_a_random_moment_is_refused_or_seen_once(runtime, db):
    async def script(request):
        await asyncio.sleep(0.002)
        return " ".join(each.content for each in request.messages if each.role == "user")

    agent, chance = Agent(model=ScriptedModel(script), db=db), random.Random(0)

    async def one(number):
        async def send(text):
            await asyncio.sleep(chance.random() ** 3 * 0.3)
            return [text] * await agent.asend(run.run_id, text, session_id=run.session_id)

        run = await agent.asubmit("go")
        accepted = await asyncio.gather(*(send(f"m{number}.{each}") for each in range(5)))
        answer = (await agent.await_run(run.run_id)).content
        assert sorted(answer.split()[1:]) == sorted(text for texts in accepted for text in texts)

    await asyncio.gather(*map(one, range(20)))
