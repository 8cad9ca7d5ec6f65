import datetime
import pickle
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from models.wire import CITY, QUESTION, after
from teamtape.schema.chat import Message, ModelReply, ModelRequest, ToolSpec
from teamtape.schema.errors import ConfigurationError, ModelError
from teamtape.testing import ScriptedModel, call
from teamtape.testing.scripted_model import guess_arguments


class Stop(BaseModel):
    day: datetime.date
    next: "Stop | None"
    detours: list["Stop"] = Field(max_length=0)


class Plan(BaseModel):
    summary: str
    code: str = Field(min_length=3, max_length=3)
    mood: Literal["calm", "busy"]
    score: float = Field(gt=0, lt=1)
    days: int = Field(ge=5)
    pair: tuple[int, bool]
    stops: list[Stop] = Field(min_length=2)


def changed(request, *more, **fields):
    return request.model_copy(update={"messages": (*request.messages, *more), **fields})


async def text_of(model, request):
    return (await model.respond(request)).message.content


def named(reply):
    return [(each.name, each.arguments) for each in reply.message.tool_calls]


async def test_by_default_an_agent_calls_its_tool_and_answers_with_the_result():
    model = pickle.loads(pickle.dumps(ScriptedModel()))
    first = await model.respond(QUESTION)
    assert named(first) == [("get_weather", '{"city":"Paris"}')]
    assert first == await model.respond(QUESTION)
    assert first.usage.estimated and first.usage.input_tokens > 0
    assert await text_of(model, after(first)) == "Sunny."
    assert await text_of(model, changed(after(first), Message.of("user", "Shout."))) == "Sunny. [steered: Shout.]"
    assert named(await model.respond(changed(QUESTION, tool_choice="none"))) == []


async def test_by_default_a_leader_delegates_to_each_member():
    fields = {"member_id": {"enum": ["a", "b"]}, "task": {"type": "string"}}
    tool = ToolSpec(name="delegate_task_to_member", parameters={"properties": fields, "required": list(fields)})
    reply = await ScriptedModel().respond(ModelRequest(messages=(Message.of("user", "Go"),), tools=(tool,)))
    assert [arguments for _, arguments in named(reply)] == [f'{{"member_id":"{id}","task":"Go"}}' for id in "ab"]


@pytest.mark.parametrize(
    ("question", "city"),
    [("Task: May I visit New York? Say so.", "New York"), ("Weather of City12?", "City12"), ("rain in oslo?", "oslo")],
)
def test_an_argument_is_the_questions_subject(question, city):
    assert guess_arguments(CITY, question) == {"city": city}


async def test_by_default_an_output_schema_is_filled():
    request = ModelRequest(messages=(Message.of("user", "A busy trip"),), output_schema=Plan.model_json_schema())
    assert Plan.model_validate_json(await text_of(ScriptedModel(), request)).mood == "busy"


async def test_a_list_starts_again_with_each_turn_and_its_last_reply_repeats():
    model = ScriptedModel([[call("w", name="x"), call("w", name="y")], "Done."])
    first = await model.respond(QUESTION)
    answer = await model.respond(after(first))
    assert answer.message.content == "Done."
    assert await text_of(model, changed(after(first), Message.of("user", "Steer."))) == "Done."
    assert await text_of(model, after(first, after(first))) == "Done."
    next_turn = await model.respond(after(answer, after(first)))
    assert named(next_turn) == named(first) == [("w", '{"name":"x"}'), ("w", '{"name":"y"}')]
    assert len({each.id for reply in (first, next_turn) for each in reply.message.tool_calls}) == 4


@pytest.mark.parametrize("bad", ["", "prose", {"town": "Paris"}])
async def test_a_list_moves_on_when_the_model_is_asked_again(bad):
    model, request = ScriptedModel([bad, {"city": "Paris"}]), changed(QUESTION, output_schema=CITY)
    assert await text_of(model, after(await model.respond(request), request)) == '{"city":"Paris"}'


async def test_a_function_may_be_async_and_is_streamed_by_the_word():
    async def script(request):
        return f"You said:  {request.messages[0].content[:4]}\n"

    heard = []
    await ScriptedModel(script).respond(QUESTION, heard.append)
    assert heard == ["You", " said:", "  What", "\n"]


async def test_a_whole_reply_is_kept_but_its_calls_get_ids():
    scripted = ModelReply(message=Message(role="assistant", tool_calls=(call("w"),)))
    reply = await ScriptedModel(lambda request: scripted).respond(QUESTION)
    assert reply.message.tool_calls[0].id
    assert reply.usage is None


async def test_faults_and_mistakes_are_raised():
    with pytest.raises(ModelError, match="Busy"):
        await ScriptedModel([ModelError("Busy", "transient")]).respond(QUESTION)
    with pytest.raises(TypeError, match="got None"):
        await ScriptedModel(lambda request: None).respond(QUESTION)
    with pytest.raises(RuntimeError, match="ran out"):
        await ScriptedModel(lambda request: next(iter([]))).respond(QUESTION)
    with pytest.raises(ConfigurationError, match="list"):
        ScriptedModel("Hello")
    with pytest.raises(ConfigurationError, match="'retries'"):
        ScriptedModel(retrys=1)


def test_the_description_follows_the_script():
    scripts = [None, ["a"], ["b"], [call("w", x=1)], [call("w", x=2)], lambda request: "a", lambda request: "b"]
    assert len({ScriptedModel(script).describe()["script"] for script in scripts}) == len(scripts)
    assert ScriptedModel(["a"], retries=0).describe() == ScriptedModel(["a"]).describe()
