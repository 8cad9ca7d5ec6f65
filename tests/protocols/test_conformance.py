"""Every protocol, built in or not, keeps the engine's invariants, on both runtimes."""

import re
import uuid

import pytest
from pydantic import BaseModel

from protocols.cases import CASES, QUESTION, look_up, script
from protocols.members import asked
from support import Ledger, http_model, said, speaker
from teamtape import (
    Hierarchical,
    Limits,
    ModelError,
    OpenAIResponses,
    OutputCheckError,
    Prices,
    RunStatus,
    SqliteDb,
    Team,
    tool,
)
from teamtape.testing import ModelServer

pytestmark = pytest.mark.usefixtures("runtime")
# For what only the pure core decides, and for sweeps whose single steps other tests take on Ray.
inline_only = pytest.mark.parametrize("runtime", ["inline"], indirect=True)


class Note(BaseModel):
    text: str


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    """One for all, since on Ray each database has a process."""
    return SqliteDb(db_file=tmp_path_factory.mktemp("conformance") / "tape.db")


@pytest.fixture
def server():
    with ModelServer(script) as server:
        yield server
    assert server.rejected == []


@pytest.fixture
def build(case, server, db):
    def build(tools=(look_up,), model=None, **options):
        return case.build(lambda _: model or http_model(server), tools, db, **options)

    return build


def counted_tool(ledger: Ledger, **options):
    async def look_up(city: str) -> str:
        """The weather in a city."""
        ledger.add(city)
        return "cloudy"

    return tool(**options)(look_up)


def jobs(case):
    """How often the researcher works, and so calls its tool. A bid is no work."""
    return case.asked.count("researcher") - (case is CASES["auction"])


def speakers_since(server, count):
    return [speaker(request) for request in server.requests[count:]]


async def test_it_answers_and_reads_back_the_same(case, build, server, db):
    run = await build(model=http_model(server, OpenAIResponses)).arun(QUESTION)
    assert (run.status, run.stop_reason, run.content) == (RunStatus.completed, "finished", case.answer)
    assert (asked(run), run.rounds) == (case.asked, case.rounds)
    assert run.metrics.model_calls == len(server.requests) == case.calls
    assert all(step.reason for step in run.steps if step.member != "self")
    assert (run.messages[-1].role, run.messages[-1].content) == ("assistant", case.answer)
    assert (await db.aget_run(run.run_id)).model_dump() == run.model_dump()


async def test_written_before_acted_on(build, server, db):
    run_id, unwritten = uuid.uuid4().hex, []

    async def checking(request):
        """Whatever result a request carries must be in the database by now."""
        stored = (await db.aget_run(run_id)).model_dump_json()
        carried = re.findall(r"cloudy|(?:revised )?draft of \w+|facts<|Try harder", said(request))
        unwritten.extend(result for result in carried if result not in stored)
        return await script(request)

    async def look_up(city: str) -> str:
        """The weather in a city."""
        member = next(run for run in reversed((await db.aget_run(run_id)).member_responses) if run.tools)
        return "cloudy" if (member.tools[-1].attempts, member.tools[-1].done) == (1, False) else "no intent"

    server.script = checking
    run = await build([look_up]).arun(QUESTION, run_id=run_id)
    intents = {execution.result for member in run.member_responses for execution in member.tools}
    assert (run.status, unwritten, intents) == (RunStatus.completed, [], {"cloudy"})


@inline_only
async def test_it_can_be_stopped_before_every_model_call_and_pays_once(case, build, server, ledger):
    team = build([counted_tool(ledger)], limits=Limits(max_model_calls=0))
    run = await team.arun(QUESTION)
    for allowed in range(case.calls):
        assert (run.status, run.stop_reason, run.content) == (RunStatus.stopped, "max_model_calls", None)
        assert len(server.requests) == allowed
        run = await team.acontinue_run(run, extend_limits=Limits(max_model_calls=allowed + 1))
    assert (run.content, len(server.requests), len(ledger.entries())) == (case.answer, case.calls, jobs(case))


@pytest.mark.parametrize(
    ("limit", "low"), [("max_steps", 0), ("max_tool_calls", 0), ("max_tokens", 1), ("max_cost", 1e-9)]
)
@pytest.mark.slow
async def test_it_stops_at_a_limit_and_goes_on_at_no_repeated_cost(case, build, server, ledger, limit, low):
    priced = http_model(server, prices=Prices(input=1, output=1))
    team = build([counted_tool(ledger)], priced, limits=Limits(**{limit: low}))
    run = await team.arun(QUESTION)
    assert (run.status, run.stop_reason, run.content) == (RunStatus.stopped, limit, None)
    assert limit in run.error
    run = await team.acontinue_run(run, extend_limits=Limits(**{limit: 100_000}))
    assert (run.content, len(server.requests), len(ledger.entries())) == (case.answer, case.calls, jobs(case))


@pytest.mark.parametrize("case", [name for name in CASES if CASES[name].rounds > 1], indirect=True)
async def test_it_stops_at_max_rounds_with_its_partial_work(case, build, server):
    team = build(limits=Limits(max_rounds=1))
    run = await team.arun(QUESTION)
    assert (run.status, run.stop_reason, run.rounds, run.content) == (RunStatus.stopped, "max_rounds", 1, None)
    assert run.partial.startswith("draft of")
    run = await team.acontinue_run(run, extend_limits=Limits(max_rounds=2))
    assert (run.content, len(server.requests)) == (case.answer, case.calls)


async def test_the_timeout_ends_the_wait_for_a_hanging_model(case, build, server, ledger):
    async def hanging(request):
        await ledger.await_at()
        return await script(request)

    server.script = hanging
    team = build([counted_tool(ledger)], limits=Limits(timeout_seconds=0.05))
    run = await team.arun(QUESTION)
    assert (run.status, run.stop_reason, run.content) == (RunStatus.stopped, "timeout", None)
    server.script = script
    run = await team.acontinue_run(run, extend_limits=Limits(timeout_seconds=600))
    assert (run.content, len(ledger.entries())) == (case.answer, jobs(case))


async def test_a_confirmation_pauses_it_and_it_resumes(case, build, server, ledger):
    team = build([counted_tool(ledger, requires_confirmation=True)])
    run = await team.arun(QUESTION)
    for confirmed in range(jobs(case)):
        assert (run.status, run.content, len(ledger.entries())) == (RunStatus.paused, None, confirmed)
        (requirement,) = run.requirements
        assert (requirement.member, requirement.tool_args) == ("researcher", {"city": "Paris"})
        requirement.confirm()
        run = await team.acontinue_run(run)
    assert (run.content, len(server.requests), len(ledger.entries())) == (case.answer, case.calls, jobs(case))


async def test_regenerate_is_one_model_call_and_no_member(case, build, server, db, ledger):
    team = build([counted_tool(ledger)])
    first = await team.arun(QUESTION)
    again = await team.acontinue_run(first, regenerate=True, additional_instructions="Be brief.")
    assert speakers_since(server, case.calls) == ["desk"]
    assert server.requests[-1].messages[-1].content == "Be brief."
    assert again.content.startswith("summary of") and "facts<cloudy>" in again.content
    assert (again.metrics.model_calls, len(ledger.entries()), again.approved) == (1, jobs(case), None)
    assert [run.run_id for run in again.member_responses] == [run.run_id for run in first.member_responses]
    assert (await db.aget_run(first.run_id)).status is RunStatus.regenerated
    assert (await db.aget_run(again.run_id)).model_dump() == again.model_dump()


async def test_a_regenerated_answer_is_reviewed_once_and_replaces_only_by_success(build, server, db):
    team = build(review="Be kind.", require_reviewer_approval=True)
    first = await team.arun(QUESTION)
    assert (first.status, first.approved) == (RunStatus.completed, True)

    async def rejecting(request):
        return {"approved": False} if speaker(request) == "reviewer" else await script(request)

    server.script, before = rejecting, len(server.requests)
    refused = await team.acontinue_run(first, regenerate=True)
    assert speakers_since(server, before) == ["desk", "reviewer"]
    assert (refused.status, refused.stop_reason, refused.content) == (RunStatus.stopped, "rejected", None)
    assert (await db.aget_run(first.run_id)).status is RunStatus.completed

    server.script, before = script, len(server.requests)
    again = await team.acontinue_run(first, regenerate=True)
    assert (speakers_since(server, before), again.approved) == (["desk", "reviewer"], True)


@inline_only
async def test_work_that_is_never_approved_is_no_answer(build):
    team = build(review="Reject everything.", require_reviewer_approval=True, limits=Limits(max_rounds=2))
    run = await team.arun(QUESTION)
    assert (run.status, run.content, run.approved) == (RunStatus.stopped, None, False)
    assert run.stop_reason in ("rejected", "max_rounds")


async def test_rerun_pays_only_for_what_depends_on_the_member(case, build, server):
    team = build()
    first = await team.arun(QUESTION)
    again = await team.acontinue_run(first, rerun=case.rerun)
    assert (again.content, asked(again)) == (case.answer, case.asked)
    assert again.metrics.model_calls == len(server.requests) - case.calls == case.rerun_calls
    assert again.metrics.reused.model_calls == case.calls - case.rerun_calls
    assert speakers_since(server, case.calls)[0] == case.rerun


@inline_only
async def test_a_fork_at_any_checkpoint_reaches_the_same_answer(case, build):
    team = build()
    first = await team.arun(QUESTION)
    for checkpoint in (await team.acheckpoints(first.run_id))[:-1]:
        fork = await team.acontinue_run(first, continue_from=checkpoint.message_index, replace_original=False)
        assert (fork.content, asked(fork)) == (case.answer, case.asked), checkpoint
        assert fork.metrics.model_calls + fork.metrics.reused.model_calls == case.calls, checkpoint


@inline_only
async def test_the_past_is_fixed(build, server):
    team = build(add_history_to_context=True)
    first = await team.arun(QUESTION)
    second = await team.arun("And now a later question.", session_id=first.session_id)
    await team.acontinue_run(first, regenerate=True)
    assert "later question" not in said(server.requests[-1])
    await team.acontinue_run(second, regenerate=True)
    assert first.content in said(server.requests[-1])


async def test_failure_never_looks_like_an_answer(case, build, server):
    async def failing(request):
        if speaker(request) in ("researcher", "writer"):
            raise ModelError("The well is dry.")
        return await script(request)

    server.script = failing
    run = await build(limits=Limits(max_steps=8)).arun(QUESTION)
    assert {response.status for response in run.member_responses} == {RunStatus.error}
    assert all("The well is dry." in step.error for step in run.steps if step.member in ("researcher", "writer"))
    if run.status is RunStatus.completed:
        # Only a leader may go on to answer, and it has been told.
        assert run.steps[-2].member == "self"
        assert "researcher failed" in run.content
    else:
        assert (run.status, run.content, run.partial) == (RunStatus.stopped, None, None)
        assert run.stop_reason == "max_steps" or "The well is dry." in run.error


async def test_the_output_schema_and_hooks_hold_on_forks(case, build, ledger):
    async def note_input(run_input):
        ledger.add(run_input.additional_instructions, "inputs")

    async def sign(run_output):
        if ledger.is_open("refuse"):
            raise OutputCheckError("Not this time.")
        run_output.content = Note(text=f"{run_output.content.text} (checked)")

    team = build(output_schema=Note, pre_hooks=[note_input], post_hooks=[sign])
    first = await team.arun(QUESTION)
    forks = [
        {"regenerate": True, "additional_instructions": "Be brief."},
        {"rerun": case.rerun},
        {"continue_from": "last_user"},
    ]
    for run in [first, *[await team.acontinue_run(first, **fork) for fork in forks]]:
        assert isinstance(run.content, Note), run.error
        assert run.content.text.count("(checked)") == 1
    assert ledger.entries("inputs") == [None, "Be brief.", None, None]
    ledger.open("refuse")
    refused = await team.acontinue_run(first, regenerate=True)
    assert (refused.status, refused.content, refused.error) == (RunStatus.stopped, None, "Not this time.")


async def test_it_nests_and_spends_from_its_parent(case, build, server, db):
    async def publisher(brief):
        return f"published {brief.outputs['desk']}"

    outer = Team([build(), publisher], name="paper", protocol="sequential", db=db, limits=Limits(max_model_calls=2))
    run = await outer.arun(QUESTION)
    assert (run.stop_reason, len(server.requests)) == ("max_model_calls", 2)
    run = await outer.acontinue_run(run, extend_limits=Limits(max_model_calls=case.calls))
    assert (run.content, run.metrics.model_calls) == (f"published {case.answer}", case.calls)
    assert asked(run.member_responses[0]) == case.asked


@inline_only
async def test_a_task_from_the_team_above_reaches_whoever_acts_first(build, server, db):
    async def editor(brief):
        if brief.outputs:
            return {"action": "finish"}
        return {"action": "delegate", "assignee": "desk", "task": "Cover the left bank only."}

    await Team([build()], name="paper", protocol=Hierarchical(editor), db=db).arun(QUESTION)
    assert "Cover the left bank only." in said(server.requests[0])
