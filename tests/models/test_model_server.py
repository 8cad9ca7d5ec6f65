import asyncio
import json
import threading
from typing import get_args

import aiohttp
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from models.wire import QUESTION, after, call_item, function, until
from teamtape.models import OpenAIChat
from teamtape.schema.chat import Message, ModelReply, Usage
from teamtape.schema.errors import ModelError, ModelFault
from teamtape.testing import ModelServer, call

USER = {"role": "user", "content": "Hi"}
USAGE = Usage(input_tokens=9, output_tokens=2, cached_tokens=1)
FINISHES = ["stop", "length", "content_filter", "refusal"]
STREAM_EVENT = TypeAdapter(ResponseStreamEvent)


async def post(server, body):
    path = "/responses" if "input" in body else "/chat/completions"
    async with aiohttp.ClientSession() as session, session.post(server.url + path, json={"model": "m"} | body) as reply:
        return reply.status, await reply.text()


async def test_the_default_part_is_played_over_http(api, ask):
    with ModelServer(api_key="sk-right") as server:
        model = api("m", base_url=server.url, api_key="sk-right")
        first = await ask(model)
        assert (await ask(model, after(first))).message.content == "Sunny."
        server.script = ["Changed my mind."]
        assert (await ask(model)).message.content == "Changed my mind."
        assert (await ask.error(api("m", base_url=server.url, api_key="sk-wrong"))).fault == "fatal"
    assert server.requests == [QUESTION, after(first), QUESTION]
    assert (server.headers[0]["authorization"], len(server.bodies), len(server.rejected)) == ("Bearer sk-right", 3, 1)
    assert ask.heard == (["Sunny.", "Changed", " my", " mind."] if ask.streamed else [])


@pytest.mark.parametrize("finish", FINISHES)
async def test_a_whole_reply_arrives_as_it_is(api, ask, finish):
    reply = ModelReply(message=Message.of("assistant", "So far"), finish=finish, usage=USAGE)
    with ModelServer([reply]) as server:
        assert await ask(api("m", base_url=server.url)) == reply


@pytest.mark.parametrize("fault", get_args(ModelFault))
async def test_a_scripts_fault_arrives_as_that_fault(api, ask, fault):
    wait = 1.5 if fault in ("transient", "rate_limit") else None
    with ModelServer([ModelError("Scripted", fault, wait)]) as server:
        error = await ask.error(api("m", base_url=server.url))
    assert (error.fault, error.retry_after, "Scripted" in str(error)) == (fault, wait, True)


@pytest.mark.parametrize(
    "line",
    [["Two calls.", call("w", x=1), call("w", x=2)]]
    + [ModelReply(message=Message.of("assistant", "So far"), finish=finish, usage=USAGE) for finish in FINISHES],
)
async def test_replies_fit_the_sdks_types(line):
    async def events(body):
        lines = (await post(server, body | {"stream": True}))[1].splitlines()
        return [each.removeprefix("data: ") for each in lines if each.startswith("data: {")]

    with ModelServer([line]) as server:
        ChatCompletion.model_validate_json((await post(server, {"messages": [USER]}))[1], strict=True)
        Response.model_validate_json((await post(server, {"input": "Hi"}))[1], strict=True)
        chunks = await events({"messages": [USER], "stream_options": {"include_usage": True}})
        assert [ChatCompletionChunk.model_validate_json(each, strict=True) for each in chunks][-1].usage
        assert [STREAM_EVENT.validate_json(each, strict=True) for each in await events({"input": "Hi"})][-1].response


def test_the_sdk_can_use_the_server():
    with ModelServer([["Two words", call("w", x=1)]]) as server, openai.OpenAI(base_url=server.url, api_key="k") as sdk:
        with sdk.chat.completions.stream(model="m", messages=[USER]) as stream:
            message = stream.get_final_completion().choices[0].message
        with sdk.responses.stream(model="m", input="Hi") as stream:
            response = stream.get_final_response()
    assert message.content == response.output_text == "Two words"
    assert message.tool_calls[0].function.arguments == response.output[1].arguments == '{"x":1}'


def chat_body(calls, results):
    asked = [{"role": "assistant", "tool_calls": [function(*each) for each in calls]}] if calls else []
    return {"messages": [USER, *asked, *[{"role": "tool", "tool_call_id": id, "content": "x"} for id in results]]}


def responses_body(calls, results):
    outputs = [{"type": "function_call_output", "call_id": id, "output": "x"} for id in results]
    return {"input": [USER, *[call_item(*each) for each in calls], *outputs]}


@pytest.mark.parametrize("body", [chat_body, responses_body])
@pytest.mark.parametrize(
    ("calls", "results", "fields", "reason"),
    [
        ([("a", "w", "{}")], [], {}, "no result"),
        ([], ["a"], {}, "no such call"),
        ([("a", "w", "{}")] * 2, ["a", "a"], {}, "used twice"),
        ([("a", "w", "{")], ["a"], {}, "not valid JSON"),
        ([("a", "w w", "{}")], ["a"], {}, "tool name"),
        ([], [], {"tools": None}, "null"),
        ([], [], {"tool_choice": "none"}, "tool_choice"),
        ([], [], {"tools": [{"type": "function"}]}, "malformed"),
    ],
)
async def test_what_the_real_api_refuses_is_refused(body, calls, results, fields, reason):
    with ModelServer() as server:
        status, text = await post(server, body(calls, results) | fields)
    assert (status, server.requests, server.rejected) == (400, [], [json.loads(text)["error"]["message"]])
    assert reason in text


async def test_a_blocked_script_stalls_no_other_request():
    release = threading.Event()
    with ModelServer(lambda request: str(release.wait())) as server:
        model = OpenAIChat("m", base_url=server.url)
        blocked = asyncio.gather(*[model.respond(QUESTION) for _ in range(50)])
        await until(lambda: server.open_requests == 50)
        server.script = lambda request: "Through."
        assert (await model.respond(QUESTION)).message.content == "Through."
        release.set()
        assert {reply.message.content for reply in await blocked} == {"True"}
    assert (server.open_requests, server.peak_requests) == (0, 51)


async def test_a_bug_in_the_script_fails_the_test():
    with pytest.raises(ZeroDivisionError), ModelServer(lambda request: 1 / 0) as server:
        await post(server, {"input": "Hi"})
