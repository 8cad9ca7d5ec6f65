"""Odd replies, and what the adapters make of them."""

import json

import pytest

from models import wire
from models.wire import QUESTION, after, call_item, calls, completion, either, function, message_item, response
from teamtape.models import OpenAIChat, OpenAIResponses
from teamtape.schema.base import MAX_REPLY_CHARS
from teamtape.schema.chat import Usage
from teamtape.testing import ModelServer

PARIS = '{"city": "Paris"}'


async def test_text_is_returned_and_heard_with_no_provider_data(raw, model, ask):
    raw.handler = wire.says("Il fait 18 °C ☀")
    reply = await ask(model)
    assert (reply.message.content, reply.finish, reply.message.provider_data) == ("Il fait 18 °C ☀", "stop", None)
    assert ask.heard == (["Il fait 18 °C ☀"] if ask.streamed else [])


@pytest.mark.parametrize(("sent", "text"), [({"city": "Paris"}, PARIS), ("", "{}"), (None, "{}"), ({}, "{}")])
async def test_arguments_become_text(raw, model, ask, sent, text):
    raw.handler = calls(("a", "get_weather", sent))
    reply = await ask(model)
    assert [(call.id, call.arguments, call.provider_data) for call in reply.message.tool_calls] == [("a", text, None)]
    assert reply.finish == "stop"


@pytest.mark.parametrize("arguments", ['{"city": "Par', "[1]", '{"city": NaN}'])
async def test_a_broken_call_is_kept_but_goes_back_valid(raw, api, model, ask, arguments):
    raw.handler = calls(("a", "functions.天气", arguments))
    reply = await ask(model)
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == [("functions.天气", arguments)]
    with ModelServer(["fine"]) as strict:
        await ask(api("m", base_url=strict.url), after(reply))
    assert json.loads(strict.requests[0].messages[1].tool_calls[0].arguments) == {"invalid_arguments": arguments}


@pytest.mark.parametrize("ids", [("", ""), (None, None), ("a", "a"), ("a", "b"), ("x" * 999, 7)])
async def test_call_ids_are_unique_across_the_transcript(raw, model, ask, ids):
    raw.handler = calls(*[(id, "get_weather", PARIS) for id in ids])
    first = await ask(model)
    second = await ask(model, after(first))
    made = {call.id for reply in (first, second) for call in reply.message.tool_calls}
    assert len(made) == 4
    assert all(0 < len(id) < 40 for id in made)


HALF = ("a", "get_weather", '{"city": "Pa')
REFUSAL = message_item("") | {"content": [{"type": "refusal", "refusal": "So"}]}


def incomplete(reason):
    details = {"reason": reason}
    return response(message_item("So"), call_item(*HALF), status="incomplete", incomplete_details=details)


@pytest.mark.parametrize(
    ("finish", "chat", "responses"),
    [
        ("length", completion("length", content="So", tool_calls=[function(*HALF)]), incomplete("max_output_tokens")),
        ("content_filter", completion("content_filter", content="So"), incomplete("content_filter")),
        ("refusal", completion(refusal="So"), response(REFUSAL)),
    ],
)
async def test_an_unfinished_reply_is_named_and_holds_no_call(raw, model, ask, finish, chat, responses):
    raw.handler = either(chat, responses)
    reply = await ask(model)
    assert (reply.finish, reply.message.content, reply.message.tool_calls) == (finish, "So", ())


async def test_an_empty_reply_is_empty_and_can_be_sent_back(raw, api, model, ask):
    raw.handler = either(completion(content=None), response())
    reply = await ask(model)
    assert reply.message.parts == ()
    with ModelServer(["fine"]) as strict:
        assert (await ask(api("m", base_url=strict.url), after(reply))).message.content == "fine"


async def test_text_is_made_storable(raw, model, ask):
    raw.handler = wire.says("a\0b\ud83d")
    assert (await ask(model)).message.content == "a\ufffdb\ufffd"


async def test_chat_content_may_be_a_list_of_parts(raw, ask):
    raw.handler = completion(content=[{"type": "thinking", "thinking": []}, {"type": "text", "text": "Sunny."}])
    assert (await ask(OpenAIChat("m", base_url=raw.url))).message.content == "Sunny."


@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        ((10, 3, 4), Usage(input_tokens=10, output_tokens=3, cached_tokens=4)),
        ((0, 0, 0), None),
        ((None, "many", -1), None),
    ],
)
async def test_usage_is_what_the_server_counted(raw, model, ask, counts, usage):
    given, written, cached = counts[0], counts[1], {"cached_tokens": counts[2]}
    raw.handler = either(
        completion(usage={"prompt_tokens": given, "completion_tokens": written, "prompt_tokens_details": cached}),
        response(usage={"input_tokens": given, "output_tokens": written, "input_tokens_details": cached}),
    )
    assert (await ask(model)).usage == usage


async def test_missing_usage_is_left_for_the_engine_to_estimate(model, ask):
    assert (await ask(model)).usage is None


async def test_a_reply_past_the_limit_is_refused(raw, model, ask):
    raw.handler = wire.says("x" * (MAX_REPLY_CHARS + 1))
    error = await ask.error(model)
    assert (error.fault, "4,000,000" in str(error), ask.heard) == ("invalid", True, [])


async def test_chat_reasoning_goes_back_only_to_its_model(raw, api, ask):
    raw.expects_vendor_fields = True
    signed = function("a", "get_weather", PARIS, extra_content={"google": {"thought_signature": "c2ln"}})
    turn = {"content": None, "reasoning_content": "Hm.", "reasoning_details": [{"data": "x"}], "tool_calls": [signed]}
    raw.handler = completion(**turn)
    request = after(await ask(OpenAIChat("m", base_url=raw.url)))
    raw.handler = wire.says("Sunny.")
    await ask(OpenAIChat("m", base_url=raw.url), request)
    assert raw.bodies[-1]["messages"][1] == {"role": "assistant", **turn}
    await ask(api("other", base_url=raw.url), request)
    assert not any(trace in json.dumps(raw.bodies[-1]) for trace in ("Hm.", "c2ln", "reasoning_details"))


def reasoning(id):
    return {"type": "reasoning", "id": id, "summary": [], "encrypted_content": f"sealed-{id}"}


async def test_reasoning_items_go_back_in_place_and_only_to_their_model(raw, api, ask):
    items = [
        reasoning("rs_1"),
        message_item("Looking. ", id="msg_1", phase="commentary"),
        call_item("a", "get_weather", PARIS, id="fc_1"),
        reasoning("rs_2"),
        message_item("Once more.", id="msg_2"),
        call_item("b", "get_weather", PARIS, id="fc_2"),
    ]
    raw.handler = response(*items)
    reply = await ask(OpenAIResponses("m", base_url=raw.url))
    assert reply.message.content == "Once more."
    assert not any(text in json.dumps(reply.message.provider_data) for text in ("Once more", "Paris"))
    raw.handler = wire.says("Sunny.")
    await ask(OpenAIResponses("m", base_url=raw.url), after(reply))
    assert raw.bodies[-1]["input"][1:-2] == items
    await ask(api("other", base_url=raw.url), after(reply))
    assert not any(trace in json.dumps(raw.bodies[-1]) for trace in ("sealed", "fc_1", "msg_1"))


@pytest.mark.parametrize("items", [[reasoning("rs_1")], [{"type": "reasoning", "id": "rs_1"}, message_item("Hi")]])
async def test_reasoning_that_the_server_would_refuse_stays_out(raw, ask, items):
    raw.handler = response(*items)
    model = OpenAIResponses("m", base_url=raw.url)
    await ask(model, after(await ask(model, QUESTION)))
    assert "rs_1" not in json.dumps(raw.bodies[-1])


async def test_a_message_keeps_its_phase(raw, ask):
    raw.handler = response(message_item("Hi", id="msg_1", phase="final_answer"))
    model = OpenAIResponses("m", base_url=raw.url)
    await ask(model, after(await ask(model)))
    assert raw.bodies[-1]["input"][1]["phase"] == "final_answer"


@pytest.mark.parametrize(("written", "finish"), [(19, "stop"), (20, "length"), (21, "stop")])
async def test_a_response_that_ends_exactly_at_the_cap_was_cut_off(raw, ask, written, finish):
    raw.handler = response(call_item(*HALF), usage={"input_tokens": 1, "output_tokens": written})
    reply = await ask(OpenAIResponses("m", base_url=raw.url, max_output_tokens=20))
    assert (reply.finish, bool(reply.message.tool_calls)) == (finish, finish == "stop")


async def test_reasoning_that_is_refused_is_left_out_of_that_session_only(raw, ask):
    model, sessions = OpenAIResponses("m", base_url=raw.url), {}
    for id in ("rs_stale", "rs_good"):
        raw.handler = response(reasoning(id), call_item("a", "get_weather", PARIS, id="fc_1"))
        sessions[id] = after(await ask(model))
    raw.handler = wire.fixed({"error": {"code": "invalid_encrypted_content", "message": "Not verified."}}, 400)
    error = await ask.error(model, sessions["rs_stale"])
    assert (error.fault, error.retry_after) == ("transient", 0)
    raw.handler = wire.says("Sunny.")
    for request in sessions.values():
        await ask(model, request)
    assert [[item["id"] for item in body["input"] if "id" in item] for body in raw.bodies[-2:]] == [
        [],
        ["rs_good", "fc_1"],
    ]
