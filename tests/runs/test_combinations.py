"""Forks of forks, and forks that meet hooks, schemas and pauses."""

import uuid

import pytest
from pydantic import BaseModel, Field, field_validator

from support import QUESTION, http_model, said, speaker, travel_team
from teamtape import (
    Agent,
    ConfigurationError,
    InputCheckError,
    Limits,
    ModelError,
    OutputCheckError,
    RunNotContinuableError,
    RunStatus,
    Sequential,
    Team,
    tool,
)
from teamtape.events import TextDelta, TextDiscarded
from teamtape.testing import ScriptedModel, call


def payer(ledger, name="payer"):
    """It sends a letter, and then pays, which needs a confirmation."""

    def send() -> str:
        ledger.add("sent")
        return "Sent."

    @tool(requires_confirmation=True)
    def pay() -> str:
        ledger.add("paid")
        return "Paid."

    return Agent(name=name, model=ScriptedModel([call("send"), call("pay"), "Done."]), tools=[send, pay])


def confirmed(team, paused, **options):
    return team.continue_run(paused, requirements=[each.confirm() for each in paused.requirements], **options)


def test_a_schemas_validators_and_aliases_apply_once(runtime, db):
    class Share(BaseModel):
        fraction: float = Field(validation_alias="percent")
        reasoning: str = Field(exclude=True)

        @field_validator("fraction")
        @classmethod
        def from_percent(cls, value):
            return {50: value / 100}[value]

    agent = Agent(model=ScriptedModel([{"percent": 50, "reasoning": "Half."}]), output_schema=Share, db=db)
    run = agent.run("How much?")
    assert (run.content.fraction, run.content.reasoning, run.metrics.model_calls) == (0.5, "Half.", 1)
    agent.model = ScriptedModel([{"percent": 7, "reasoning": ""}])
    assert "a validator raised KeyError" in agent.run("How much?").error


def test_invariant_8_a_nested_teams_pre_hook_covers_all_that_its_members_see(inline, db, ledger):
    def redact(run_input):
        run_input.input_content = run_input.input_content.replace("4111", "****")

    def echo(brief):
        return brief.model_dump_json()

    inner = Team([payer(ledger), echo], name="inner", protocol=Sequential(), pre_hooks=[redact])
    leader = ScriptedModel([call("delegate_task_to_member", member_id="inner", task="Charge 4111."), "Done."])
    team = Team([inner], model=leader, db=db)
    seen = confirmed(team, team.run("My card is 4111.")).member_responses[0].content
    assert "Charge ****." in seen and "4111" not in seen


@pytest.mark.parametrize("summary", [None, "Be brief."])
def test_steering_is_always_heard(inline, server, db, summary):
    team = travel_team(http_model(server), db, summary_instructions=summary)
    first = team.run(QUESTION)
    for source in (first, team.continue_run(first, regenerate=True, input="Old steering.")):
        ways = [{"continue_from": point.message_index} for point in team.checkpoints(source.run_id)]
        for way in [*ways, {"fork": True}]:
            steering = f"Steer {uuid.uuid4()}."
            team.continue_run(source, additional_instructions=steering, **way).raise_for_status()
            assert steering in said(server.requests[-1]), way
    assert server.rejected == []
    with pytest.raises(ValueError, match="Steering goes to the members named in rerun"):
        team.continue_run(first, outputs={"weather-agent": "Sunny."}, additional_instructions="Lost?")


def test_a_follow_ups_members_remember_its_source(inline, server, db):
    member = Agent(name="friend", add_history_to_context=True)
    team = Team([member], protocol=Sequential(), model=http_model(server), db=db)
    run = team.run("One")
    for text in ("Two", "Three"):
        run = team.continue_run(run, input=text)
    team.continue_run(run, rerun="friend")
    for request in server.requests[-2:]:
        assert [message.content for message in request.messages if message.role == "user"] == ["One", "Two", "Three"]


def test_invariant_3_a_fork_of_a_refused_fork_repeats_no_write(inline, db, ledger):
    def guard(run_input):
        if run_input.additional_instructions:
            raise InputCheckError("No steering.")

    team = Team([payer(ledger)], protocol=Sequential(), pre_hooks=[guard], db=db)
    refused = team.continue_run(team.run("Go."), fork=True, additional_instructions="Hurry.")
    assert confirmed(team, team.continue_run(refused, fork=True)).content == "Done."
    assert ledger.entries() == ["sent", "paid"]


def test_forking_withdraws_a_confirmation_that_was_not_used_yet(inline, db, ledger):
    team = Team([payer(ledger)], protocol=Sequential(), db=db)
    stopped = confirmed(team, team.run("Go.", limits=Limits(max_tool_calls=1)))
    confirmed(team, team.continue_run(stopped, fork=True)).raise_for_status()
    with pytest.raises(RunNotContinuableError, match="Forked as"):
        team.continue_run(stopped, extend_limits=Limits(max_tool_calls=9))
    assert ledger.entries() == ["sent", "paid"]


def test_a_fork_of_a_paused_rerun_keeps_its_correction(inline, db, ledger):
    def writer(brief):
        return "By machine."

    team = Team([payer(ledger), writer], protocol=Sequential(), db=db)
    paused = team.continue_run(confirmed(team, team.run("Go.")), rerun="payer", outputs={"writer": "By hand."})
    assert confirmed(team, team.continue_run(paused, fork=True)).content == "By hand."


def test_a_pre_hook_that_varies_does_not_defeat_rerun(inline, db):
    def stamp(session_state):
        session_state["request"] = str(uuid.uuid4())

    team = travel_team(ScriptedModel(), db, pre_hooks=[stamp])
    assert team.continue_run(team.run(QUESTION), rerun="weather-agent").metrics.model_calls == 3


def test_an_unchecked_answer_is_never_partial_work(inline, db, ledger):
    def writer(brief):
        return "Rude."

    def refuse():
        raise OutputCheckError("No.")

    async def hang():
        await ledger.await_at()

    team = Team([writer], protocol=Sequential(), post_hooks=[refuse], db=db)
    failed = team.continue_run(team.run("Go."), regenerate=True, model=ScriptedModel([ModelError("down")]))
    team.post_hooks = [hang]
    late = team.run("Go.", limits=Limits(timeout_seconds=1))
    assert [(run.stop_reason, run.partial) for run in (failed, late)] == [("error", None), ("timeout", None)]


def test_a_stream_discards_the_draft_before_the_summary(inline, db):
    *events, run = travel_team(ScriptedModel(), db, summary_instructions="Be brief.").run(QUESTION, stream=True)
    text = ""
    for event in events:
        if event.member == "travel-team" and isinstance(event, TextDelta | TextDiscarded):
            text = text + event.content if isinstance(event, TextDelta) else ""
    assert text == run.content


def test_every_checkpoint_of_a_regenerated_stopped_run_works(inline, db):
    team = travel_team(ScriptedModel(), db, protocol=Sequential())
    summed = team.continue_run(team.run(QUESTION, limits=Limits(max_model_calls=3)), regenerate=True)
    for point in team.checkpoints(summed.run_id):
        team.continue_run(summed, continue_from=point.message_index).raise_for_status()


def test_going_on_after_a_hook_failed_leaves_a_skipped_member_skipped(inline, server, db):
    def broken():
        raise KeyError

    server.script = lambda request: ModelError("no") if speaker(request) == "second" else "One."
    members = [Agent(name="first"), Agent(name="second")]
    team = Team(members, protocol=Sequential(on_failure="skip"), model=http_model(server), post_hooks=[broken], db=db)
    failed = team.run("Go.")
    team.post_hooks = []
    assert (team.continue_run(failed).content, len(server.requests)) == ("One.", 2)


def test_a_turn_has_one_answer_after_one_was_selected(inline, db):
    team = travel_team(ScriptedModel(), db)
    first = team.run(QUESTION)
    team.select_run(team.continue_run(first, regenerate=True, replace_original=False).run_id)
    again = team.continue_run(first, regenerate=True)
    assert [run.run_id for run in db.get_runs(status=RunStatus.completed)] == [again.run_id]


def test_summary_instructions_need_a_model_before_anyone_is_paid(inline, db, ledger):
    with pytest.raises(ConfigurationError, match="no model to follow them"):
        Team([payer(ledger)], protocol=Sequential(), summary_instructions="Be brief.", db=db).run("Go.")
    assert ledger.entries() == []
