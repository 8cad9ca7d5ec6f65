"""The adapters against llama.cpp and a real model. The model is tiny, so these assert structure, not wording."""

import json

import pytest

from models.wire import QUESTION, after
from teamtape.schema.chat import Message, ModelRequest

pytestmark = [pytest.mark.local_model, pytest.mark.timeout(600)]


async def test_a_tool_call_and_then_an_answer(local_model_url, api, ask):
    model = api("smollm2", base_url=local_model_url, temperature=0)
    first = await ask(model)
    assert [(call.name, list(json.loads(call.arguments))) for call in first.message.tool_calls] == [
        ("get_weather", ["city"])
    ]
    ask.heard.clear()
    answer = await ask(model, after(first))
    assert (answer.finish, answer.message.tool_calls) == ("stop", ())
    assert answer.message.content
    assert answer.usage.input_tokens > first.usage.input_tokens > 0
    if ask.streamed:
        assert len(ask.heard) > 1
        assert "".join(ask.heard) == answer.message.content


async def test_a_reply_cut_off_by_the_cap_is_named(local_model_url, api, ask):
    model = api("smollm2", base_url=local_model_url, temperature=0, max_output_tokens=3)
    assert (await ask(model, ModelRequest(messages=QUESTION.messages))).finish == "length"


async def test_a_request_past_the_context_is_named(local_model_url, api, ask):
    request = ModelRequest(messages=(Message.of("user", "word " * 9000),))
    assert (await ask.error(api("smollm2", base_url=local_model_url), request)).fault == "context"
