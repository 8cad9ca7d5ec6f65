"""Messages as input, edits, and instructions from a function."""

import pytest

from conversations.chatting import echo, lines
from support import http_model, said, speaker, travel_team
from teamtape import Agent, Image, InputCheckError, Message, OutputCheckError, RunContext, RunStatus, Team
from teamtape.testing import ScriptedModel, call

RIVER = [("user", "Name a river."), ("assistant", "The Aura."), ("user", "How long is it?")]


@pytest.fixture
def agent(inline, server, db):
    server.script = echo
    return Agent(model=http_model(server), add_history_to_context=True, db=db)


@pytest.mark.parametrize("form", [dict, Message])
def test_a_conversation_keeps_its_roles_and_stays_in_history(runtime, server, db, form):
    server.script = echo
    agent = Agent(model=http_model(server), add_history_to_context=True, db=db)
    given = [form(role=role, content=text) for role, text in [("system", "Use km."), *RIVER]]
    run = agent.run(given, session_id="s", run_id="r")
    assert [(each.role, each.content) for each in server.requests[0].messages[1:]] == RIVER
    assert server.requests[0].messages[0].content.endswith("Use km.")
    assert (run.input, run.messages[:-1]) == ("How long is it?", list(server.requests[0].messages))
    assert agent.run(given, session_id="s", run_id="r") == run
    agent.continue_run(run, regenerate=True)
    assert server.requests[1] == server.requests[0]
    agent.run("Thanks", session_id="s")
    assert lines(server.requests[2]) == [*(text for _, text in RIVER), "About How long is it?", "Thanks"]


def test_a_conversation_may_hold_calls_and_images(agent, server):
    made = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    agent.run(
        [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": None, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "c1", "content": "A cat."},
            {"role": "user", "content": [{"type": "text", "text": "This one?"}, picture]},
        ]
    )
    assert (lines(server.requests[0]), server.rejected) == (["Look.", "call look", "A cat.", "This one?"], [])
    assert server.requests[0].messages[-1].parts[1] == Image(url="data:image/png;base64,AAAA")


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ([{"role": "assistant", "content": "Hi"}], "last message"),
        ([{"role": "user", "content": " "}], "last message"),
        ([{"role": "user", "content": "Hi"}, "Hello"], "Message 1 .* needs content"),
        ([{"role": "user", "parts": [{"path": __file__}]}], "Message 0 .* cannot be read"),
        ([{"role": "user", "content": 7}], "Message 0 .* cannot be read"),
        ([{"role": "user", "content": [{"type": "audio"}]}], "Message 0 .* cannot be read"),
        ([{"role": "tool", "content": "x", "tool_call_id": "c"}, {"role": "user", "content": "Hi"}], "no call"),
        (
            [{"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}]}, {"role": "user", "content": "Hi"}],
            "no result",
        ),
    ],
)
def test_a_broken_conversation_is_refused_and_stores_nothing(agent, given, problem):
    with pytest.raises(ValueError, match=problem):
        agent.run(given)
    assert agent.db.get_sessions() == []


def test_other_data_with_a_role_stays_data(agent):
    staff = [{"name": "a", "role": "user"}, {"name": "b", "role": "admin", "content": "x"}]
    assert agent.run(staff).input == staff


def test_members_and_hooks_see_a_given_conversation(runtime, server):
    def guard(run_input):
        if any("secret" in message.content for message in run_input.messages):
            raise InputCheckError("No secrets.")

    def last(brief):
        return [message.content for message in brief.history]

    team = Team([Agent(name="first"), last], protocol="sequential", model=http_model(server), pre_hooks=[guard])
    run = team.run([{"role": role, "content": text} for role, text in RIVER])
    assert (run.content, lines(server.requests[0])) == (["Name a river.", "The Aura."], [text for _, text in RIVER])
    assert team.run([{"role": "user", "content": text} for text in ("A secret.", "Hi")]).error == "No secrets."


def test_a_given_conversation_is_no_way_around_a_pre_hook(runtime, server, db):
    def hide(run_input):
        run_input.input_content = run_input.input_content.replace("Aura", "*").replace("river", "[river]")

    server.script = echo
    agent = Agent(model=http_model(server), pre_hooks=[hide], add_history_to_context=True, db=db)
    agent.continue_run(
        agent.run([{"role": role, "content": text} for role, text in RIVER], session_id="s"), regenerate=True
    )
    agent.run("Thanks", session_id="s")
    assert [lines(request)[:2] for request in server.requests] == [["Name a [river].", "The Aura."]] * 3


def test_an_edit_takes_the_place_of_its_turn(runtime, server, db):
    team = travel_team(http_model(server), db, add_history_to_context=True)
    runs = [team.run(f"How is {city}?", session_id="s") for city in ("Oslo", "Paris", "Lima")]
    edited = team.continue_run(runs[1], edit="How is Tokyo?")
    assert "Oslo" in said(server.requests[-1]) and not {"Paris", "Lima"} & set(said(server.requests[-1]).split())
    assert (edited.turn, edited.input, edited.forked_from_run_id) == (2, "How is Tokyo?", runs[1].run_id)
    assert edited.content.startswith("Tokyo is") and edited.metrics.reused.model_calls == 0
    assert team.continue_run(edited, rerun="weather-agent").content == edited.content
    team.run("How is Bern?", session_id="s")
    asked = [each.content[7:-1] for each in server.requests[-1].messages if each.role == "user"]
    assert asked == ["Oslo", "Tokyo", "Lima", "Bern"]
    team.select_run(runs[1].run_id)
    assert db.get_turns("s")[1].input == "How is Paris?"


def test_an_edit_keeps_attachments_and_what_it_follows_up(agent, server):
    first = agent.run("One", images=["data:image/png;base64,AAAA"])
    assert len(agent.continue_run(first, edit="Uno").messages[1].parts) == 2
    agent.continue_run(agent.continue_run(first, input="Two"), edit="Dos", additional_instructions="Briefly.")
    assert lines(server.requests[-1]) == ["One", "About One", "Dos", "Briefly."]


@pytest.mark.parametrize("other", [{"regenerate": True}, {"input": "x"}, {"continue_from": 2}, {"rerun": "a"}])
def test_an_edit_goes_with_no_other_fork(agent, other):
    with pytest.raises(ValueError, match="edit= starts the turn again"):
        agent.continue_run(agent.run("One"), edit="Two", **other)


@pytest.mark.parametrize(("at", "kept"), [("last_user", ["Paris"]), (3, ["Paris", "About Paris"])])
def test_words_at_a_checkpoint_stay_in_history_and_steering_does_not(agent, server, at, kept):
    fork = agent.continue_run(agent.run("Paris", session_id="s"), continue_from=at, input="Tokyo")
    assert lines(server.requests[-1]) == [*kept, "Tokyo"]
    agent.continue_run(fork, regenerate=True, input="Shorter")
    agent.run("Next", session_id="s")
    assert lines(server.requests[-1]) == [*kept, "Tokyo", "About Shorter", "Next"]


@pytest.mark.parametrize("protocol", [None, "sequential", "handoff", "reviewed"])
def test_words_after_the_answer_reply_to_what_the_user_was_told(runtime, server, db, protocol):
    def sign(run_output):
        run_output.content = run_output.content.replace("About", "On")

    def reviewer(brief):
        return True

    server.script, options = (
        echo,
        {"model": http_model(server), "post_hooks": [sign], "add_history_to_context": True, "db": db},
    )
    if protocol == "reviewed":
        talker = Team([Agent(), reviewer], protocol="sequential", reviewer="reviewer", **options)
    else:
        talker = Team([Agent()], protocol=protocol, **options) if protocol else Agent(**options)
    run = talker.run("Paris", session_id="s")
    fork = talker.continue_run(run, continue_from=len(run.messages), input="Shorter")
    assert (lines(server.requests[-1]), fork.content) == (["Paris", "On Paris", "Shorter"], "On Shorter")
    talker.run("Next", session_id="s")
    assert [line.replace("About", "On") for line in lines(server.requests[-1])] == [
        "Paris",
        "On Paris",
        "Shorter",
        "On Shorter",
        "Next",
    ]


def test_an_answer_that_a_hook_refused_is_not_one_that_the_user_had(agent, server):
    def refuse(run_output):
        if "Paris" in run_output.content:
            raise OutputCheckError("No.")

    agent.post_hooks = [refuse]
    agent.continue_run(agent.run("Paris", session_id="s"), continue_from=3, input="Tokyo")
    agent.run("Next", session_id="s")
    assert lines(server.requests[-1]) == ["Paris", "Tokyo", "About Tokyo", "Next"]


def test_a_session_forks_from_before_a_turn(runtime, server, db):
    def note(text: str, run_context: RunContext):
        run_context.session_state["notes"].append(text)

    server.script = lambda request: "Noted." if lines(request)[-1] == "null" else call("note", text=lines(request)[-1])
    agent = Agent(
        model=http_model(server), tools=[note], session_state={"notes": []}, add_history_to_context=True, db=db
    )
    first = agent.run("a", session_id="s", session_state={"mood": "calm"})
    second = agent.run("b", session_id="s", session_state={"mood": "cross", "new": 1})
    third = agent.continue_run(second, input="c")
    states = [db.get_session(agent.fork_session("s", before_run_id=run.run_id)).session_state for run in (first, third)]
    assert states == [{"notes": []}, {"notes": ["a", "b"], "mood": "cross", "new": 1}]
    other = agent.fork_session("s", before_run_id=agent.continue_run(second, regenerate=True).run_id)
    assert agent.run("z", session_id=other).session_state == {"notes": ["a", "z"], "mood": "calm"}
    assert [turn.input for turn in db.get_turns(other)] == ["a", "z"] and "b" not in lines(server.requests[-1])
    with pytest.raises(ValueError, match="not both"):
        agent.fork_session("s", before_run_id=first.run_id, up_to_run_id=first.run_id)


def test_instructions_are_computed_once_and_recorded(runtime, server, db, ledger):
    async def instructions(run_context):
        ledger.add(run_context.user_id)
        return [f"Call {len(ledger.entries())} for {run_context.session_state['name']}."]

    team = travel_team(http_model(server), db, instructions=instructions)
    stopped = team.run("How is Paris?", user_id="u", session_state={"name": "Ann"}, limits={"max_model_calls": 5})
    run = team.continue_run(stopped, extend_limits={"max_model_calls": 6})
    team.continue_run(run, regenerate=True)
    prompts = [each.messages[0].content for each in server.requests if speaker(each) == "travel-team"]
    assert [prompt.splitlines()[-1] for prompt in prompts] == ["- Call 1 for Ann."] * 3
    assert (db.get_run(run.run_id).messages[0].content, ledger.entries()) == (prompts[0], ["u"])
    assert team.continue_run(run, edit="How is Lima?").messages[0].content.endswith("Call 2 for Ann.")
    team.instructions = lambda: "New."
    assert team.continue_run(run, regenerate=True).messages[0].content.endswith("New.")


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: 7, "returned a int"),
        (lambda session_state: session_state.update(a=1), "changed"),
    ],
)
def test_instructions_that_fail_fail_the_run(inline, function, problem):
    run = Agent(model=ScriptedModel(), instructions=function).run("Hi")
    assert (run.status, run.metrics.model_calls) == (RunStatus.error, 0) and problem in run.error
