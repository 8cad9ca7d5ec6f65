"""What tools, members and hooks give arrives whole."""

import contextvars
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, Field, field_validator

from support import heard_text, http_model, said
from teamtape import Agent, Image, OpenAIChat, OpenAIResponses, RunContext, Team
from teamtape.testing import ScriptedModel, call

PICTURE = "data:image/png;base64,iVBORw0KGgo="


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
def test_invariant_11_a_tools_image_goes_as_an_image_in_regenerations_too(runtime, server, kind):
    def plot() -> dict:
        return {"title": "Load", "chart": Image(url=PICTURE)}

    server.script = [call("plot"), "Flat."]
    agent = Agent(model=http_model(server, kind), tools=[plot])
    run = agent.run("How is the load?")
    agent.continue_run(run, regenerate=True)
    assert run.tools[0].result == {"title": "Load", "chart": "[image 1]"}
    for request in server.requests[1:]:
        assert [part.url for each in request.messages for part in each.parts if isinstance(part, Image)] == [PICTURE]
        assert "base64" not in said(request)


def blocking_words(brief):
    yield "Hello, "
    brief.session_state["said"] = True
    yield "world."


async def async_words(brief):
    for word in blocking_words(brief):
        yield word


@pytest.mark.parametrize("member", [blocking_words, async_words])
def test_invariant_11_a_generator_member_runs_and_streams(runtime, member):
    team = Team([member], protocol="sequential")
    events = list(team.run("Greet.", stream=True))
    for run in (team.run("Greet."), events[-1]):
        assert (run.content, run.session_state) == ("Hello, world.", {"said": True})
    assert heard_text(events, member.__name__) == "Hello, world."


def test_a_generator_of_values_gives_a_list_and_one_that_fails_withdraws_its_text(inline):
    def rows(brief):
        yield from ({"n": n} for n in range(2))

    async def broken(brief):
        yield "Half"
        raise SystemExit("Gone.")

    assert Team([rows], protocol="sequential").run("Go.").content == [{"n": 0}, {"n": 1}]
    events = list(Team([broken], protocol="sequential").run("Go.", stream=True))
    assert heard_text(events, "broken") == "" and "Gone." in events[-1].error


class Line(BaseModel):
    cents: float
    note: str = Field("", alias="memo")

    @field_validator("cents")
    @classmethod
    def from_euros(cls, value):
        return value * 100


class Bill(BaseModel):
    lines: list[Line]
    working: str = Field("", exclude=True)
    payer: str = Field("", serialization_alias="paidBy")
    due: datetime.date | None = None


def annotate(bill):
    bill.lines[1].note, bill.due = "checked", datetime.date(2030, 1, 2)


def reorder(bill):
    bill.lines.reverse()


def drop(bill):
    del bill.lines[0]


def round_up(bill):
    bill.lines[0].cents += 1


def add_line(bill):
    bill.lines.append(Line(cents=5, memo="tip"))


@pytest.mark.parametrize("edit", [annotate, reorder, drop, round_up, add_line])
def test_invariant_11_a_post_hooks_edit_changes_only_what_it_edits(runtime, edit):
    written = '{"lines": [{"cents": 2, "memo": "tea"}, {"cents": 3}], "working": "2 + 3", "payer": "table 4"}'
    edit(wanted := Bill.model_validate_json(written))
    hooks = [lambda run_output: edit(run_output.content)]
    agent = Agent(model=ScriptedModel([written]), output_schema=Bill, post_hooks=hooks)
    run = agent.run("The bill.")
    assert repr(run.content) == repr(agent.get_run_output(run.run_id).content) == repr(wanted)


def in_german(run_input):
    run_input.additional_instructions = f"{run_input.additional_instructions or ''} In German.".strip()


def says_whether_german(request):
    if request.tools and request.tool_choice == "auto" and request.messages[-1].role == "user":
        return call("delegate_task_to_member", member_id="member", task="Answer.")
    return f"{said(request).count('In German.')}"


@pytest.mark.parametrize("protocol", ["coordinate", "sequential", "route"])
def test_invariant_11_a_pre_hooks_instructions_arrive_in_every_kind_of_run(runtime, protocol):
    model = ScriptedModel(says_whether_german)
    team = Team([Agent(name="member")], model=model, protocol=protocol, pre_hooks=[in_german])
    first = team.run("Hello.")
    forks = [
        {"regenerate": True},
        {"regenerate": True, "additional_instructions": "Shorter."},
        {"rerun": "member"},
        {"rerun": "member", "additional_instructions": "Shorter."},
        {"continue_from": "last_user"},
        {"input": "And then?"},
    ]
    assert first.member_responses[0].content == "1"
    assert [run.content for run in (first, *(team.continue_run(first, **fork) for fork in forks))] == ["1"] * 7


def test_a_hook_that_returns_its_change_is_told_that_this_does_nothing(inline):
    def shout(run_output):
        return run_output.content.upper()

    run = Agent(model=ScriptedModel(["Hi."]), post_hooks=[shout, lambda run_output: run_output]).run("Go.")
    assert run.warnings == ["What the hook shout returned is ignored. A hook changes run_output, or raises StopRun."]


TENANT = contextvars.ContextVar("tenant", default="unset")


def test_invariant_12_no_run_sees_a_callers_context_variables(runtime):
    def whose(run_context: RunContext) -> str:
        from runs.test_nothing_lost import TENANT

        seen = TENANT.get()
        TENANT.set(run_context.run_id)
        return seen

    agent = Agent(model=ScriptedModel([call("whose"), "Done."]), tools=[whose])

    def ask(name):
        TENANT.set(name)
        return agent.run("Whose?").tools[0].result

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcdef")) == ["unset"] * 6
