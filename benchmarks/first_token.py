"""How much later an agent's first token reaches a listener than it reaches a bare SDK client."""

import asyncio
import statistics
import tempfile
import time

import common
import openai

from teamtape import Agent, OpenAIChat, SqliteDb
from teamtape.events import TextDelta

SAMPLES, WARM_UP = 100, 10


async def milliseconds_until(is_token, open_stream):
    began, first = time.perf_counter(), None
    async for item in await open_stream():
        if first is None and is_token(item):
            first = time.perf_counter()
    return 1000 * (first - began)


async def main(url, folder):
    agent = Agent(model=OpenAIChat("m", base_url=url), db=SqliteDb(f"{folder}/tape.db"))
    client = openai.AsyncOpenAI(base_url=url, api_key="none")

    async def through_teamtape():
        return agent.arun("Hello", stream=True)

    def through_sdk():
        return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}], stream=True)

    bare, ours = [], []
    for _ in range(WARM_UP + SAMPLES):
        bare.append(await milliseconds_until(lambda chunk: chunk.choices[0].delta.content, through_sdk))
        ours.append(await milliseconds_until(lambda event: isinstance(event, TextDelta), through_teamtape))
    await client.close()
    bare, ours = bare[WARM_UP:], ours[WARM_UP:]
    print(f"ms, median (range) of {SAMPLES}: SDK {common.spread(bare)}; teamtape {common.spread(ours)}")
    common.judge("ms later", statistics.median(ours) - statistics.median(bare), at_most=20)


if __name__ == "__main__":
    with common.model_server(0.05) as url, tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(url, folder))
