"""What the adapters send. The `raw` fixture checks every request against the openai SDK's types."""

import json

import pytest
from pydantic import BaseModel

from models import wire
from models.sdk_types import is_valid_request
from models.wire import CITY, QUESTION, fixed
from teamtape.models import OpenAIChat, OpenAIResponses
from teamtape.models.schemas import native_format
from teamtape.schema.chat import Image, Message, ModelRequest, Text, ToolCall
from teamtape.testing import ModelServer

PICTURE = Image(url="data:image/png;base64,AAAA", detail="low")
STRUCTURED = ModelRequest(messages=QUESTION.messages, output_schema=CITY)


def calling(*ids):
    return Message(role="assistant", tool_calls=tuple(ToolCall(id=id, name="w", arguments="{}") for id in ids))


async def received(api, ask, request):
    with ModelServer(["ok"]) as server:
        await ask(api("m", base_url=server.url), request)
    assert is_valid_request(server.bodies[0])
    return server.requests[0]


async def test_a_whole_conversation_arrives_as_it_is(api, ask):
    messages = (
        Message.of("system", "Be brief."),
        Message(role="user", parts=(Text(text="Where is this?"), PICTURE)),
        calling("a", "b").model_copy(update={"parts": (Text(text="Looking."),)}),
        Message.of("tool", "Paris", "a"),
        Message.of("tool", "", "b"),
        Message.of("assistant", "Paris."),
        Message.of("user", "谢谢"),
    )
    request = ModelRequest(messages=messages, tools=QUESTION.tools, tool_choice="none")
    assert await received(api, ask, request) == request


async def test_an_image_from_a_tool_reaches_the_model(api, ask):
    result = Message(role="tool", parts=(Text(text="A map."), PICTURE), tool_call_id="a")
    request = ModelRequest(messages=(*QUESTION.messages, calling("a", "b"), result, Message.of("tool", "x", "b")))
    assert PICTURE in [part for message in (await received(api, ask, request)).messages for part in message.parts]


async def test_turns_that_used_the_same_call_id_can_share_a_history(api, ask):
    turn = (*QUESTION.messages, calling("a"), Message.of("tool", "Sunny", "a"))
    messages = (await received(api, ask, ModelRequest(messages=turn * 2))).messages
    assert messages[2].tool_call_id == "a" != messages[5].tool_call_id


async def test_unset_fields_are_left_out(raw, api, model):
    await model.respond(ModelRequest(messages=QUESTION.messages, tool_choice="none"))
    assert set(raw.bodies[0]) == (
        {"model", "messages"} if api is OpenAIChat else {"model", "input", "store", "include"}
    )
    assert raw.bodies[0].get("store", False) is False
    assert "authorization" not in raw.requests[0].headers


@pytest.mark.parametrize(
    ("kind", "options", "fields"),
    [
        (OpenAIChat, {"max_output_tokens": 9, "seed": 0}, {"max_tokens": 9, "seed": 0}),
        (OpenAIChat, {"max_tokens": 9, "reasoning_effort": "low"}, {"max_tokens": 9, "reasoning_effort": "low"}),
        (OpenAIResponses, {"max_tokens": 9, "top_p": 0.5}, {"max_output_tokens": 9, "top_p": 0.5}),
        (
            OpenAIResponses,
            {"reasoning_effort": "low", "extra_body": {"reasoning": {"summary": "auto"}, "user": "u"}},
            {"reasoning": {"effort": "low", "summary": "auto"}, "user": "u"},
        ),
    ],
)
async def test_settings_reach_the_server(raw, ask, kind, options, fields):
    headers = {"default_headers": {"X-A": "1", "X-B": "old"}, "extra_headers": {"x-b": "new"}}
    await ask(kind("m", base_url=raw.url, api_key="key\n", temperature=0, **headers, **options))
    assert raw.bodies[0].items() >= (fields | {"temperature": 0}).items()
    assert [raw.requests[0].headers[name] for name in ("authorization", "x-a", "x-b")] == ["Bearer key", "1", "new"]


def test_the_sdk_type_check_can_fail():
    good = {"model": "m", "messages": [{"role": "tool", "content": "x", "tool_call_id": "a"}]}
    assert is_valid_request(good)
    assert not is_valid_request(good | {"tools": None})
    assert not is_valid_request(good | {"typo": 1})
    assert not is_valid_request(good | {"messages": [{"role": "tool", "content": "x"}]})


class Place(BaseModel):
    name: str
    note: str | None


class Trip(BaseModel):
    stops: list[Place]


class WithDefault(BaseModel):
    days: int = 1


class WithMapping(BaseModel):
    prices: dict[str, float]


def test_strict_mode_closes_every_object():
    schema = Trip.model_json_schema()
    format = native_format(schema)
    assert format["strict"]
    assert (
        format["schema"]["additionalProperties"] is format["schema"]["$defs"]["Place"]["additionalProperties"] is False
    )
    assert schema == Trip.model_json_schema()
    assert native_format(WithDefault.model_json_schema())["schema"]["required"] == ["days"]


@pytest.mark.parametrize("schema", [WithMapping.model_json_schema(), {"type": "array", "items": CITY}])
def test_a_schema_that_does_not_qualify_goes_unchanged(schema):
    assert native_format(schema).items() >= {"strict": False, "schema": schema}.items()


async def test_an_output_schema_is_native_by_default(api, ask):
    assert (await received(api, ask, STRUCTURED)).output_schema == CITY | {"additionalProperties": False}


async def test_an_output_schema_can_go_as_an_instruction(api, ask):
    request = STRUCTURED.model_copy(update={"messages": (Message.of("system", "Be brief."), *QUESTION.messages)})
    with ModelServer(["{}"]) as server:
        await ask(api("m", base_url=server.url, structured_output="instruction"), request)
    system, _question = server.requests[0].messages
    assert server.requests[0].output_schema is None
    assert system.content.startswith("Be brief.") and system.content.endswith(json.dumps(CITY))


def refusing(field, message):
    async def handle(request):
        refused = field in await request.text()
        return await (fixed({"error": {"message": message}}, 400) if refused else wire.says("ok"))(request)

    return handle


async def test_after_a_refused_schema_the_next_attempt_uses_words(raw, api, model, ask):
    raw.handler = refusing("json_schema", "This response_format type is unavailable")
    error = await ask.error(model, STRUCTURED)
    assert (error.fault, error.retry_after) == ("transient", 0)
    await ask(api("m", base_url=raw.url), STRUCTURED)
    assert "JSON Schema" in json.dumps(raw.bodies[-1])
    insisting = api("m", base_url=raw.url, structured_output="native")
    assert (await ask.error(insisting, STRUCTURED)).fault == "invalid"


async def test_one_refused_schema_leaves_others_native(raw, model, ask):
    raw.handler = refusing('"Trip"', "Invalid schema for response_format 'Trip'")
    await ask.error(model, STRUCTURED.model_copy(update={"output_schema": Trip.model_json_schema()}))
    await ask(model, STRUCTURED)
    assert "json_schema" in json.dumps(raw.bodies[-1])


@pytest.mark.parametrize(
    ("kind", "field", "message"),
    [
        (OpenAIChat, "stream_options", "Unrecognized request argument: stream_options"),
        (OpenAIResponses, '"include"', "Encrypted content is not supported with this model."),
    ],
)
async def test_a_refused_nicety_is_dropped(raw, kind, field, message):
    raw.handler = refusing(field, message)
    ask, model = wire.Caller(streamed=True), kind("m", base_url=raw.url)
    assert (await ask.error(model)).retry_after == 0
    assert (await ask(model)).message.content == "ok"


async def test_a_server_that_ignores_a_schema_is_also_told_in_words(raw, model, ask):
    for text in ('{"city": "Paris"}', "It is Paris.", "{}"):
        raw.handler = wire.says(text)
        await ask(model, STRUCTURED)
    assert ["JSON Schema" in json.dumps(body) for body in raw.bodies] == [False, False, True]
    assert "json_schema" in json.dumps(raw.bodies[-1])
