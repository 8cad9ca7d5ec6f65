"""`output_schema` and `input_schema` of any type that pydantic validates."""

import enum
import json
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypedDict

from models.imitations import Anthropic, Google
from support import heard_text, http_model, run_script
from teamtape import Agent, ConfigurationError, OpenAIChat, OpenAIResponses, Team, evaluate
from teamtape.protocols import Ask, Finish
from teamtape.testing import ModelServer, ScriptedModel


class Item(BaseModel):
    name: str
    value: int = 0


@dataclass
class Point:
    x: int
    y: int


class Size(TypedDict):
    width: int


class Mood(enum.Enum):
    calm = "calm"
    cross = "cross"


class Order(BaseModel):
    sku: str
    count: int = Field(gt=0)


ITEMS, ITEMS_JSON = (
    [Item(name="a", value=1), Item(name="b}", value=2)],
    [{"name": "a", "value": 1}, {"name": "b}", "value": 2}],
)
slow_on_ray = pytest.mark.parametrize(
    "runtime", ["inline", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])], indirect=True
)
ANSWERS = [
    (list[Item], json.dumps(ITEMS_JSON), ITEMS),
    (list[Item], "Here you are: []", []),
    (Point, '{"x": 1, "y": 2}', Point(1, 2)),
    (Size, '{"width": 3}', {"width": 3}),
    (Literal["yes", "no"], "no\n", "no"),
    (Literal["7", 8], '"7"', "7"),
    (Mood, "cross", Mood.cross),
    (int, "```json\n0\n```", 0),
    (int | str, '"12"', "12"),
    (str, r'"\"Quoted\""', '"Quoted"'),
    (Item | Point, '{"x": 1, "y": 2}', Point(1, 2)),
    (Item | None, "null", None),
    (dict[str, int] | int, '{"value": 3}', {"value": 3}),
    ({"type": "array", "items": {"type": "integer"}}, "[1]", [1]),
]


def test_the_answer_is_an_instance_of_any_type(runtime, db):
    for kind, reply, wanted in ANSWERS:
        agent = Agent(model=ScriptedModel([reply]), output_schema=kind, db=db)
        run = agent.run("Go.").raise_for_status()
        assert (run.content, type(run.content), run.metrics.model_calls) == (wanted, type(wanted), 1), kind
        assert agent.get_run_output(run.run_id).content == wanted


def test_an_answer_of_the_wrong_type_is_asked_for_again(inline):
    run = Agent(model=ScriptedModel(["maybe", "yes"]), output_schema=Literal["yes", "no"]).run("Well?")
    assert (run.content, run.metrics.model_calls) == ("yes", 2)


@pytest.mark.parametrize("option", ["output_schema", "input_schema"])
@pytest.mark.parametrize("given", [ModelServer, "Item", Item(name="a"), {"type": "nothing"}, [Item]])
def test_what_is_no_schema_is_refused(option, given):
    with pytest.raises(ConfigurationError, match=option):
        Agent(**{option: given})


@pytest.mark.parametrize(
    "api", [OpenAIChat, OpenAIResponses, *(pytest.param(api, marks=pytest.mark.slow) for api in (Anthropic, Google))]
)
def test_a_strict_server_gets_an_object_and_the_caller_does_not(inline, api):
    values = iter([ITEMS_JSON, ITEMS_JSON, 42, "no", {"x": 1, "y": 2}])

    def script(request):
        assert request.output_schema["type"] == "object"
        [key] = request.output_schema["required"]
        return json.dumps({key: next(values)}, indent=1)

    is_openai = api in (OpenAIChat, OpenAIResponses)
    with (ModelServer if is_openai else api)(script) as server:
        model = http_model(server, api) if is_openai else server.model()
        assert Agent(model=model, output_schema=list[Item]).run("Go.").content == ITEMS
        for kind, wanted in [(list[Item], ITEMS), (int, 42), (Literal["yes", "no"], "no"), (Item | Point, Point(1, 2))]:
            *events, run = Agent(model=model, output_schema=kind).run("Go.", stream=True)
            assert (run.content, run.metrics.model_calls) == (wanted, 1)
            assert heard_text(events) == run.messages[-1].content
    assert not server.rejected
    assert not is_openai or all('"strict": true' in json.dumps(body) for body in server.bodies)


def test_a_schema_that_is_told_in_words_is_not_wrapped(inline):
    with ModelServer(['```json\n{"value": 3}\n```']) as server:
        model = http_model(server, structured_output="instruction")
        assert Agent(model=model, output_schema=dict[str, int] | int).run("Go.").content == {"value": 3}
    assert '"required"' not in server.requests[0].messages[0].content


@slow_on_ray
def test_a_post_hook_changes_a_list_and_a_number(runtime):
    def reverse(run_output):
        run_output.content.reverse()
        run_output.content[0].x = 9

    def add_one(run_output):
        run_output.content += 1

    points = ScriptedModel(['[{"x": 1, "y": 2}, {"x": 3, "y": 4}]'])
    run = Agent(model=points, output_schema=list[Point], post_hooks=[reverse]).run("Go.")
    assert run.content == [Point(9, 4), Point(1, 2)]
    doubled = Annotated[int, AfterValidator(lambda number: 2 * number)]
    assert Agent(model=ScriptedModel(["5"]), output_schema=doubled, post_hooks=[add_one]).run("Go.").content == 11


@slow_on_ray
def test_members_answer_and_are_corrected_in_their_type(runtime, db):
    def total(brief):
        return sum(item["value"] for item in brief.work)

    lister = Agent(name="lister", model=ScriptedModel([json.dumps(ITEMS_JSON)]), output_schema=list[Item])
    team = Team([lister, total], protocol="sequential", output_schema=int, db=db)
    run = team.run("Go.")
    assert (run.content, run.member_responses[0].content) == (3, ITEMS)
    fork = team.continue_run(run, outputs={"lister": ITEMS[1:]})
    assert (fork.content, fork.member_responses[0].content) == (2, ITEMS[1:])
    with pytest.raises(ValueError, match="does not have the form"):
        team.continue_run(run, outputs={"lister": ITEMS[0]})


class AskForPoints:
    def decide(self, view):
        return Finish(0) if view.steps else [Ask("a", schema=list[Point])]


@slow_on_ray
def test_a_protocol_asks_for_any_type(runtime):
    member = Agent(name="a", model=ScriptedModel(['[{"x": 1}]', '[{"x": 1, "y": 2}]']))
    assert Team([member], protocol=AskForPoints()).run("Go.").content == [{"x": 1, "y": 2}]


def test_an_evaluation_scores_instances_and_resumes(inline, db):
    def second(run, target):
        return run.content[1].name == target

    agent = Agent(model=ScriptedModel([json.dumps(ITEMS_JSON)]), output_schema=list[Item], db=db)
    rows = [{"input": "Go.", "target": "b}"}, {"input": "Again.", "target": "a"}]
    for _ in range(2):
        assert evaluate(agent, rows, name="e", scorers=[second]).scores["second"].mean == 0.5
    assert len(db.get_runs()) <= 2


def priced(brief):
    return f"{type(brief.input).__name__}: {brief.input.count * 10}"


def test_function_members_get_the_input_as_an_instance(runtime, db):
    inner = Team([priced], name="inner", protocol="sequential")
    team = Team([inner], protocol="sequential", input_schema=Order, db=db)
    order = {"sku": "a", "count": 2}
    for given in (order, Order(**order), json.dumps(order)):
        run = team.run(given)
        assert (run.content, run.input) == ("Order: 20", order)
    assert team.run([{"role": "user", "content": json.dumps(order)}]).content == "Order: 20"
    assert team.continue_run(run, edit={"sku": "a", "count": 3}).content == "Order: 30"
    assert team.continue_run(run, input='{"sku": "a", "count": 4}').content == "Order: 40"


def test_bad_input_is_refused_before_anything_is_stored(inline, db):
    team = Team([priced], protocol="sequential", input_schema=Order, db=db)
    run, bad = team.run({"sku": "a", "count": 1}), {"sku": "a", "count": 0}
    calls = [
        lambda: team.run(bad),
        lambda: team.submit(bad),
        lambda: team.run([{"role": "user", "content": json.dumps(bad)}]),
        lambda: list(team.run(bad, stream=True)),
        lambda: team.continue_run(run, input=bad),
        lambda: team.continue_run(run, edit=bad),
        lambda: evaluate(team, [{"input": run.input}, {"input": bad}], name="e"),
    ]
    for refused in calls:
        with pytest.raises(ValueError, match="input_schema of team: count: Input should be greater than 0"):
            refused()
    with pytest.raises(ValueError, match="it is text, and not JSON"):
        team.run('Please order {"sku": "a", "count": 1}')
    assert [each.run_id for each in db.get_runs()] == [run.run_id] and len(db.get_sessions()) == 1


def test_an_instance_that_storing_would_change_is_refused(inline):
    class Order(BaseModel):
        dry_run: bool = Field(False, exclude=True)

    def place(brief):
        return brief.input.dry_run

    team = Team([place], protocol="sequential", input_schema=Order)
    with pytest.raises(ValueError, match="not the same once it is stored"):
        team.run(Order(dry_run=True))
    assert (team.run({"dry_run": True}).content, team.run(Order()).content) == (True, False)

    class Doubled(BaseModel):
        count: Annotated[int, AfterValidator(lambda number: 2 * number)]

    team = Team([priced], protocol="sequential", input_schema=Doubled)
    assert team.run({"count": 1}).content == "Doubled: 20"
    with pytest.raises(ValueError, match="Pass its data as a dict"):
        team.run(Doubled(count=1))


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ("- [ ] 2\n- [ ] 3", None),
        ("As shown in [1].", None),
        ("By [1], they are: [2, 3].", [2, 3]),
        ("So\n[]\nit is.", []),
    ],
)
def test_a_checkbox_or_a_citation_is_no_list(inline, reply, found):
    assert Agent(model=ScriptedModel([reply]), output_schema=list[int]).run("Which?").content == found


def test_a_pre_hook_that_spoils_the_input_fails_the_member(inline):
    def spoil(run_input):
        run_input.input_content = "Anything."

    run = Team([priced], protocol="sequential", input_schema=Order, pre_hooks=[spoil]).run({"sku": "a", "count": 1})
    assert run.content is None and "does not fit the input_schema" in run.error


@pytest.mark.slow
def test_types_of_the_main_script_reach_the_actors(tmp_path):
    source = """
        from __future__ import annotations
        from dataclasses import dataclass
        from teamtape import Team

        @dataclass
        class Point:
            x: int

        @dataclass
        class Line:
            ends: list[Point]

        def flip(brief):
            assert isinstance(brief.input, Line)
            return [Line(brief.input.ends[::-1])]

        team = Team([flip], protocol="sequential", input_schema=Line, output_schema=list[Line])
        print(team.run(Line([Point(1), Point(2)])).raise_for_status().content)
    """
    assert run_script(tmp_path, source)[0] == "[Line(ends=[Point(x=2), Point(x=1)])]\n"
