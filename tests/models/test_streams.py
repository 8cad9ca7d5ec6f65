"""What can go wrong only in a stream."""

import asyncio
import json

import httpx2
import openai
import pytest

from models import wire
from models.wire import QUESTION, Caller, chunk, fixed, function, open_stream, sse, stream, text_event
from teamtape.models import OpenAIChat, OpenAIResponses

PARIS, LAGOS = '{"city": "Paris"}', '{"city": "Lagos"}'


@pytest.fixture
def ask():
    return Caller(streamed=True)


@pytest.fixture
def chat(raw):
    return OpenAIChat("m", base_url=raw.url)


def part(id, name, arguments, index=None):
    return function(id, name, arguments) | ({} if index is None else {"index": index})


def in_halves(id, arguments, index):
    return [part(id, "w", "", index), part(None, None, arguments[:5], index), part(None, None, arguments[5:], index)]


PARALLEL_CALLS = {
    "proper": in_halves("a", PARIS, 0) + in_halves("b", LAGOS, 1),
    "interleaved": [
        each for pair in zip(in_halves("a", PARIS, 0), in_halves("b", LAGOS, 1), strict=True) for each in pair
    ],
    "all index 0": in_halves("a", PARIS, 0) + in_halves("b", LAGOS, 0),
    "no index": in_halves("a", PARIS, None) + in_halves("b", LAGOS, None),
    "no index or id": in_halves("", PARIS, None) + in_halves("", LAGOS, None),
    "one index and id": [part("a", "w", PARIS, 0), part("a", "w", LAGOS, 0)],
    "name in every fragment": [
        part(id, "w", piece, 0) for id, text in (("a", PARIS), ("b", LAGOS)) for piece in (text[:5], text[5:], "")
    ],
    "index counts fragments": [
        part("a", "w", "", 0),
        part("", "", PARIS, 1),
        part("b", "w", "", 2),
        part("", "", LAGOS, 3),
    ],
}


@pytest.mark.parametrize("style", PARALLEL_CALLS)
async def test_parallel_calls_stay_apart(raw, chat, ask, style):
    raw.handler = stream(*[chunk(tool_calls=[each]) for each in PARALLEL_CALLS[style]], chunk("tool_calls"), "[DONE]")
    calls = (await ask(chat)).message.tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("w", PARIS), ("w", LAGOS)]
    assert calls[0].id != calls[1].id


async def test_a_nested_object_starts_no_new_call(raw, chat, ask):
    pieces = ['{"a": "{}', "{}", '", "b": ', '{"c": 1}', "}"]
    raw.handler = stream(*[chunk(tool_calls=[part("a", "w", piece, 0)]) for piece in pieces], "[DONE]")
    assert [call.arguments for call in (await ask(chat)).message.tool_calls] == ["".join(pieces)]


async def test_a_running_total_of_usage_counts_once(raw, chat, ask):
    chunks = [chunk(content="x", usage={"prompt_tokens": 9, "completion_tokens": total}) for total in (1, 2, 3)]
    raw.handler = stream(*chunks, chunk("stop"), "[DONE]")
    usage = (await ask(chat)).usage
    assert (usage.input_tokens, usage.output_tokens) == (9, 3)


async def test_a_first_chunk_without_choices_is_ignored(raw, chat, ask):
    raw.handler = stream({"choices": [], "prompt_filter_results": []}, {}, chunk("stop", content="Hi"))
    assert (await ask(chat)).message.content == "Hi"


async def test_reasoning_is_joined_and_not_heard(raw, chat, ask):
    raw.handler = stream(
        chunk(reasoning_content="Let me "), chunk(reasoning_content="see."), chunk("stop", content="Hi")
    )
    assert (await ask(chat)).message.provider_data["reasoning_content"] == "Let me see."
    assert ask.heard == ["Hi"]


async def test_items_count_when_the_last_event_repeats_none(raw, ask):
    done = {"type": "response.output_item.done", "item": wire.call_item("a", "w", PARIS)}
    raw.handler = stream({"type": "keepalive"}, done, {"type": "response.completed", "response": {"output": None}})
    assert (await ask(OpenAIResponses("m", base_url=raw.url))).message.tool_calls[0].arguments == PARIS


@pytest.mark.parametrize("how", ["reset", "clean end", "mid-event"])
async def test_a_dropped_stream_is_transient(raw, model, ask, how):
    async def drop(request):
        response = await open_stream(request)
        await response.write(sse(text_event(request, "Half")).encode())
        await wire.until(lambda: ask.heard)
        if how == "reset":
            request.transport.abort()
        elif how == "mid-event":
            await response.write(b'data: {"cho')
        return response

    raw.handler = drop
    assert ((await ask.error(model)).fault, ask.heard, len(raw.requests)) == ("transient", ["Half"], 1)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (sse({"error": {"message": "Oh no", "type": "server_error"}}), "transient"),
        (sse({"type": "error", "code": "rate_limit_exceeded", "message": "Oh no"}), "rate_limit"),
        ('error: {"code": 400, "type": "exceed_context_size_error", "message": "Oh no"}\n\n', "context"),
        ('event: error\ndata: {"message": "Oh no"}\n\ndata: [DONE]\n\n', "transient"),
        ("event: error\ndata: Oh no\n\ndata: [DONE]\n\n", "transient"),
    ],
)
async def test_an_error_in_the_stream_is_raised(raw, model, ask, text, fault):
    raw.handler = fixed(text, content_type="text/event-stream")
    error = await ask.error(model)
    assert (error.fault, "Oh no" in str(error)) == (fault, True)


@pytest.mark.parametrize("endless", ["events", "line"])
async def test_an_endless_stream_is_refused(raw, model, ask, endless):
    async def flood(request):
        response = await open_stream(request)
        while True:
            await response.write(
                (sse(text_event(request, "x" * 2**18)) if endless == "events" else "x" * 2**18).encode()
            )

    raw.handler = flood
    assert (await ask.error(model)).fault == "invalid"


async def test_a_stream_that_stays_open_after_its_end_holds_nothing_up(raw, chat, ask):
    async def linger(request):
        await (await open_stream(request)).write(sse(chunk("stop", content="Hi"), "[DONE]").encode())
        await asyncio.Event().wait()

    raw.handler = linger
    assert (await ask(chat)).message.content == "Hi"


async def test_a_server_that_ignores_the_stream_flag_is_heard_at_once(raw, model, ask):
    raw.handler = fixed({"choices": [{"message": {"content": "Hi"}}], "output": [wire.message_item("Hi")]})
    await ask(model)
    assert ask.heard == ["Hi"]


async def test_a_stream_under_another_content_type_is_read(raw, chat, ask):
    raw.handler = fixed(sse(chunk("stop", content="Hi")), content_type="text/plain")
    assert (await ask(chat)).message.content == "Hi"


async def test_a_listeners_exception_is_not_blamed_on_the_server(model):
    with pytest.raises(KeyError):
        await model.respond(QUESTION, lambda text: {}[text])


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
async def test_events_survive_any_split(ask, size):
    async def pieces(text):
        data = text.encode()
        for start in range(0, len(data), size):
            yield data[start : start + size]

    def model_that_gets(text):
        # A socket would join the pieces again.
        response = httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=pieces(text))
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: response))
        client = openai.AsyncOpenAI(base_url="http://127.0.0.1:1", api_key="none", http_client=http)
        return OpenAIChat("m", client_factory=lambda: client)

    first, second, last = (json.dumps(chunk(content=text), ensure_ascii=False) for text in ("晴", "a\nb", "error:"))
    second = second.replace(" ", "\ndata:", 1)
    text = f": ping\r\n\r\nevent: x\r\ndata: {first}\r\n\r\ndata:{second}\n\ndata: {last}"
    await ask.error(model_that_gets(text))
    assert ask.heard == ["晴", "a\nb", "error:"]
    assert (await ask(model_that_gets(f"\ufeffdata: {first}\n\n" + sse("[DONE]")))).message.content == "晴"
    assert "Oh no" in str(await ask.error(model_that_gets(text + '\n\nerror: "Oh no"\n\n' + sse("[DONE]"))))


@pytest.mark.parametrize(("server", "connections"), [("llama.cpp", 2), ("other", 1)])
async def test_a_connection_outlives_a_stream_except_at_llama_cpp(raw, chat, ask, server, connections):
    peers = set()

    async def handle(request):
        peers.add(request.transport.get_extra_info("peername"))
        response = await open_stream(request, Server=server)
        await response.write(sse(chunk(content="Hi")).encode())
        await wire.until(lambda: len(ask.heard) == len(raw.requests))
        await response.write_eof(sse("[DONE]").encode())
        return response

    raw.handler = handle
    await ask(chat)
    await ask(chat)
    assert len(peers) == connections
