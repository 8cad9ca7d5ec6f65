"""Invariant 11, where two features meet."""

import sqlite3
from dataclasses import dataclass

from pydantic import BaseModel, field_validator

from support import heard_text, http_model
from teamtape import Agent, RunContext, Team, tool
from teamtape.testing import ScriptedModel, call


def agent_of(function, **options):
    return Agent(name="a", model=ScriptedModel([call(function.__name__), "Done."]), tools=[function], **options)


def test_a_correction_keeps_the_state_that_the_member_wrote(runtime):
    def pick(run_context: RunContext) -> None:
        run_context.session_state["cart"] = ["tea"]

    def checkout(brief):
        return brief.session_state.get("cart")

    team = Team([agent_of(pick), checkout], protocol="sequential")
    corrected = team.continue_run(team.run("Shop."), outputs={"a": "Picked."})
    assert (corrected.content, corrected.session_state) == (["tea"], {"cart": ["tea"]})


def test_a_tool_that_raises_loses_its_changes_though_a_hook_catches_it(runtime):
    def withdraw(run_context: RunContext) -> None:
        run_context.session_state["balance"] -= 10
        raise ValueError("Declined.")

    def forgive(function_call, arguments, run_context):
        try:
            return function_call(**arguments)
        except ValueError:
            run_context.session_state["failures"] = 1

    run = agent_of(withdraw, tool_hooks=[forgive], session_state={"balance": 100}).run("Go.")
    assert run.session_state == {"balance": 100, "failures": 1}


def test_an_instance_that_its_validators_change_again_is_warned_of(inline, caplog):
    class Money(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def from_euros(cls, euros):
            return euros * 100

    def price(brief):
        return Money(cents=2)

    team = Team([price], protocol="sequential", output_schema=Money)
    run = team.run("Price?")
    assert "validators change it again" in run.warnings[0]
    team.continue_run(run, outputs={"price": run.content})
    assert "The correction of price: its model's validators" in caplog.text


def test_a_secret_in_a_dependency_object_is_masked_in_errors(runtime):
    @dataclass
    class Settings:
        host: str
        password: str

    def connect(run_context: RunContext) -> None:
        raise OSError(f"Refused: {vars(run_context.dependencies['settings'])}")

    run = agent_of(connect).run("Go.", dependencies={"settings": Settings("db", "hunter2xyz")})
    assert run.tools[0].error == "OSError: Refused: {'host': 'db', 'password': '[secret]'}"


def test_a_key_is_masked_in_the_stream_as_in_the_answer(runtime, server):
    key = "sk-abc DEF ghi 123456"  # The server streams word by word.
    server.script = [f"The key is {key}, not sk-abc"]
    *events, run = Agent(name="a", model=http_model(server, api_key=key)).run("Key?", stream=True)
    assert heard_text(events) == run.content == "The key is [secret], not sk-abc"


def test_a_tag_that_opens_in_the_middle_of_an_answer_and_never_closes_is_text(runtime):
    text = "Start the prompt with\n<think>\nand the model will reason."
    *events, run = Agent(name="a", model=ScriptedModel([text])).run("How?", stream=True)
    assert heard_text(events) == run.content == text


def test_a_blocking_tool_may_return_a_sqlite_cursor(runtime):
    def query():
        return sqlite3.connect(":memory:").execute("SELECT 1 AS id")

    assert agent_of(query).run("Go.").tools[0].result == [{"id": 1}]


def test_a_misspelt_attribute_and_a_callable_toolkit_are_warned_of(inline, caplog):
    class Kit:
        def __call__(self) -> None: ...

        @tool
        def look(self) -> None: ...

    agent = Agent(model=ScriptedModel(), tools=[Kit()])
    agent.instruction = "Be brief."
    agent.run("Go.")
    assert "the option is instructions" in caplog.text and "A Kit can be called, so it is one tool" in caplog.text
