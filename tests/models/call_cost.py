"""Prints the client's CPU time for one model call, through the adapters and through the openai SDK."""

import asyncio
import json
import multiprocessing
import statistics
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

import aiohttp
import httpx2
import openai

from teamtape.models import OpenAIChat, OpenAIResponses
from teamtape.schema.chat import Message, ModelRequest, ToolSpec
from teamtape.testing import ModelServer

IN_FLIGHT, CALLS_EACH, ROUNDS = 50, 10, 5
TOOL = {"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}, "required": ["city"]}}
MESSAGES = [("system", "You answer questions on the weather. " * 8), ("user", "What is the weather in Paris?")]


def serve(pipe: Connection) -> None:
    with ModelServer() as server:
        pipe.send(server.url)
        pipe.recv()


async def milliseconds_a_call(call: Callable[[], Awaitable[object]]) -> float:
    async def repeat(times: int) -> None:
        for _ in range(times):
            await call()

    await asyncio.gather(*[repeat(1) for _ in range(IN_FLIGHT)])
    start = time.process_time()
    await asyncio.gather(*[repeat(CALLS_EACH) for _ in range(IN_FLIGHT)])
    return (time.process_time() - start) * 1000 / (IN_FLIGHT * CALLS_EACH)


async def compare(url: str) -> None:
    request = ModelRequest(messages=[Message.of(*each) for each in MESSAGES], tools=[ToolSpec(**TOOL)])
    messages = [{"role": role, "content": text} for role, text in MESSAGES]
    body = {"model": "m", "messages": messages, "tools": [{"type": "function", "function": TOOL}]}
    chat, responses = (api("m", base_url=url).resolved() for api in (OpenAIChat, OpenAIResponses))
    sdk = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=openai.DefaultAioHttpClient())

    plain = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)

    async def raw(client: openai.AsyncOpenAI) -> object:
        path, content = f"{url}/chat/completions", json.dumps(body).encode()
        response = await client.post(path, content=content, cast_to=httpx2.Response, stream=True)
        return json.loads(await response.aread())

    async def bare() -> object:
        async with session.post(f"{url}/chat/completions", json=body) as response:
            return await response.json()

    clients = {
        "SDK, typed create": lambda: sdk.chat.completions.create(**body),
        "SDK, low-level post": lambda: sdk.post("/chat/completions", body=body, cast_to=object),
        "SDK, raw post": lambda: raw(sdk),
        "SDK, raw post, httpx2": lambda: raw(plain),
        "bare aiohttp": bare,
        "OpenAIChat": lambda: chat.respond(request),
        "OpenAIChat, streamed": lambda: chat.respond(request, lambda text: None),
        "OpenAIResponses": lambda: responses.respond(request),
    }
    async with sdk, plain, aiohttp.ClientSession() as session:
        rounds = [{name: await milliseconds_a_call(call) for name, call in clients.items()} for _ in range(ROUNDS)]
    for name in clients:
        print(f"{name:22}{statistics.median(each[name] for each in rounds):.2f} ms")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    asyncio.run(compare(ours.recv()))
