"""What 1,000 calls of `wait_run` and `watch` cost their process while nothing happens."""

import asyncio
import contextlib
import tempfile
import time

import common

WAITERS, SECONDS = 1000, 10


async def main(url, folder):
    team = common.travel_team(url, f"{folder}/tape.db")
    runs = await asyncio.gather(*(team.asubmit(common.question(number)) for number in range(WAITERS)))

    async def watch(run_id):
        async for _ in team.awatch(run_id):
            pass

    for name, wait in (("wait_run", team.await_run), ("watch", watch)):
        waiting = asyncio.gather(*(wait(run.run_id) for run in runs), return_exceptions=True)
        await asyncio.sleep(SECONDS)  # Each first reads its run.
        began = time.process_time()
        await asyncio.sleep(SECONDS)
        common.judge(f"{name}, % of a core", 100 * (time.process_time() - began) / SECONDS, at_most=5)
        waiting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await waiting


if __name__ == "__main__":
    with common.model_server(3600) as url, tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(url, folder))
