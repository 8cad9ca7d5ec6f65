"""How long the viewer takes to open a long session against a short one, and to search many runs, in Chromium.

python benchmarks/viewer.py [--longest 10000] [--runs 100000] [--repeats 15]

The PostgreSQL server is that of the tests, so this needs the `dev` extra and PostgreSQL's programs.
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import sqlite3
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import common
from long_sessions import in_parallel
from playwright.sync_api import Browser, sync_playwright

import teamtape
from teamtape.models import ModelRequest
from teamtape.stores.db import Db
from teamtape.testing import ScriptedModel
from teamtape.viewer import viewing

SHORTEST = 10
CHROMIUM = ("chromium", "chromium-browser", "google-chrome")
PAGES = {"the session": "#/session?id=s", "its last run": "#/run?id=last&session=s"}
SEEDS = 1000
# By table, the columns in which a copied row differs from its seed.
DIFFERING = {
    "sessions": ("key", "session_id", "created_at", "updated_at"),
    "runs": ("run_id", "session", "created_at"),
    **dict.fromkeys(("turns", "events", "words"), ("session",)),
}
# Each with what the page must then show.
SEARCHES = {
    "the latest runs": ("#/runs", "Ticket"),
    "by status": ("#/runs?status=error", "Ticket"),
    "by user": ("#/runs?user=user-7", "user-7"),
    "by a team that has none": ("#/runs?team=nobody", "No run matches"),
    "by time": ("#/runs?before=2001-01-01T00:00", "No run matches"),
    "by a common word": ("#/runs?q=parcel", "Ticket"),
    "by a word of the oldest run": ("#/runs?q=timbuktu", "Timbuktu"),
    "by a word that none has": ("#/runs?q=zanzibar", "No run matches"),
    "the inbox": ("#/inbox", "Nothing waits"),
    "the sessions": ("#/", "Ticket"),
}
# Timed by the page, from the start of navigation to the frame after its content came, so that driving it adds nothing.
STOPWATCH = """window.drawn = new Promise((resolve) => {
    const painted = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
    new MutationObserver(() => document.querySelector("main .card") && painted())
        .observe(document, { childList: true, subtree: true });
})"""


def fill(url: str, db_file: str, turns: int) -> None:
    team = common.travel_team(url, db_file, add_history_to_context=True)
    asyncio.run(in_parallel(lambda n: team.arun(common.question(n), session_id="s"), turns - 1, turns // 50 + 1))
    last = team.run(common.question(turns), session_id="s", run_id="last")
    common.check(turns, last.content)


def answer(request: ModelRequest) -> str:
    if "00:" in (question := request.messages[-1].content or ""):
        raise ValueError("No reply.")
    return f"About {question} " + "Your parcel left our warehouse and should arrive within three days. " * 7


def copying(count: int) -> Iterator[str]:
    """The statements that copy a tape's rows until it has `count` runs, each copy ten minutes older."""
    for table, columns in DIFFERING.items():
        yield f"CREATE TEMP TABLE seed AS SELECT * FROM teamtape_{table}"
        for copy in range(1, count // SEEDS):
            change = {"key": f"+ {copy}", "session": f"+ {copy}", "id": f"|| '-{copy}'", "at": f"- {copy * 600}"}
            changes = ", ".join(f"{name} = {name} {change[name.rpartition('_')[2]]}" for name in columns)
            yield "CREATE TEMP TABLE copied AS SELECT * FROM seed"
            yield f"UPDATE copied SET {changes}"
            yield f"INSERT INTO teamtape_{table} SELECT * FROM copied"
            yield "DROP TABLE copied"
        yield "DROP TABLE seed"


def on_sqlite(db_file: str, statements: Iterable[str]) -> None:
    with contextlib.closing(sqlite3.connect(db_file)) as db:
        db.executescript(f"BEGIN; {';'.join(statements)}; COMMIT")


def on_postgres(url: str, statements: Iterable[str]) -> None:
    import asyncpg

    async def execute() -> None:
        connection = await asyncpg.connect(url)
        await connection.execute(";".join(statements))
        await connection.execute("VACUUM ANALYZE")  # As autovacuum would have, while the runs were made.
        await connection.close()

    asyncio.run(execute())


def fill_with_runs(db: Db, execute: Callable[[Iterable[str]], None], count: int) -> None:
    """Runs of a session each, with answers of 500 characters. A thousand are made, and their rows are then copied."""
    teamtape.connect(inline=True)
    agent = teamtape.Agent(name="desk", model=ScriptedModel(answer, retries=0), db=db)
    asyncio.run(in_parallel(lambda n: agent.arun(f"Ticket {n}: where is it?", user_id=f"user-{n % 50}"), SEEDS))
    teamtape.disconnect()
    execute(copying(count))
    teamtape.connect(inline=True)
    agent.run("Ticket from Timbuktu: where is it?", run_id="oldest")
    teamtape.disconnect()
    execute(["UPDATE teamtape_runs SET created_at = 1e9 WHERE run_id = 'oldest'"])


def milliseconds_to_open(browser: Browser, address: str, expected: str) -> float:
    """In a new tab with nothing cached."""
    with browser.new_page() as page:
        page.add_init_script(STOPWATCH)
        page.goto(address)
        milliseconds = page.evaluate("window.drawn")
        if expected not in (shown := page.inner_text("main")):
            sys.exit(f"The page lacks {expected!r}: {shown!r}")
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, default=10_000, help="how many turns the long session has")
    parser.add_argument("--runs", type=int, default=100_000, help="how many runs are searched")
    parser.add_argument("--repeats", type=int, default=15)
    given = parser.parse_args()
    program = next(filter(None, map(shutil.which, CHROMIUM)), None) or sys.exit("Chromium is not on the PATH.")
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from stores.postgres_server import PostgresServer

    sizes = (SHORTEST, given.longest)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        teamtape.connect(inline=True)
        with common.model_server() as url:
            for size in sizes:
                fill(url, f"{folder}/{size}.db", size)
        teamtape.disconnect()
        url = stack.enter_context(PostgresServer()).url
        searched = {"SQLite": teamtape.SqliteDb(f"{folder}/runs.db"), "PostgreSQL": teamtape.PostgresDb(url)}
        fill_with_runs(searched["SQLite"], partial(on_sqlite, f"{folder}/runs.db"), given.runs)
        fill_with_runs(searched["PostgreSQL"], partial(on_postgres, url), given.runs)

        sites = {size: stack.enter_context(viewing(teamtape.SqliteDb(f"{folder}/{size}.db"))) for size in sizes}
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=program, args=["--disable-gpu"]
        )
        print(f"medians of {given.repeats}; load average {os.getloadavg()[0]:.1f}")
        for name, route in PAGES.items():
            # The lengths take turns, so that drift in the machine cancels out.
            rounds = [
                [milliseconds_to_open(browser, sites[size] + route, common.question(size)) for size in sizes]
                for _ in range(given.repeats)
            ]
            short, long = zip(*rounds, strict=True)
            print(f"{name}, ms: {common.spread(short, 0)} at {SHORTEST} turns, {common.spread(long, 0)} at {sizes[1]}")
            common.judge("  longest to shortest", statistics.median(long) / statistics.median(short), at_most=1.5)
        for kind, db in searched.items():
            site = stack.enter_context(viewing(db))
            for name, (route, expected) in SEARCHES.items():
                times = [milliseconds_to_open(browser, site + route, expected) for _ in range(given.repeats)]
                print(f"{name}, ms: {common.spread(times, 0)} at {given.runs} runs in {kind}")


if __name__ == "__main__":
    main()
