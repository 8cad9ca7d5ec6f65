"""How long the viewer takes to open a long session against a short one, in Chromium.

python benchmarks/viewer.py [--longest 10000] [--repeats 15]
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import statistics
import sys
import tempfile

import common
from long_sessions import in_parallel
from playwright.sync_api import Browser, sync_playwright

import teamtape
from teamtape.viewer import viewing

SHORTEST = 10
CHROMIUM = ("chromium", "chromium-browser", "google-chrome")
PAGES = {"the session": "#/session?id=s", "its last run": "#/run?id=last&session=s"}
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


def milliseconds_to_open(browser: Browser, address: str, turns: int) -> float:
    """In a new tab with nothing cached."""
    with browser.new_page() as page:
        page.add_init_script(STOPWATCH)
        page.goto(address)
        milliseconds = page.evaluate("window.drawn")
        if common.question(turns) not in (shown := page.inner_text("main")):
            sys.exit(f"The page lacks the last turn: {shown!r}")
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, default=10_000, help="how many turns the long session has")
    parser.add_argument("--repeats", type=int, default=15)
    given = parser.parse_args()
    program = next(filter(None, map(shutil.which, CHROMIUM)), None) or sys.exit("Chromium is not on the PATH.")
    sizes = (SHORTEST, given.longest)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        teamtape.connect(inline=True)
        with common.model_server() as url:
            for size in sizes:
                fill(url, f"{folder}/{size}.db", size)
        teamtape.disconnect()

        sites = {size: stack.enter_context(viewing(teamtape.SqliteDb(f"{folder}/{size}.db"))) for size in sizes}
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=program, args=["--disable-gpu"]
        )
        print(f"medians of {given.repeats}; load average {os.getloadavg()[0]:.1f}")
        for name, route in PAGES.items():
            # The lengths take turns, so that drift in the machine cancels out.
            rounds = [
                [milliseconds_to_open(browser, sites[size] + route, size) for size in sizes]
                for _ in range(given.repeats)
            ]
            short, long = zip(*rounds, strict=True)
            print(f"{name}, ms: {common.spread(short, 0)} at {SHORTEST} turns, {common.spread(long, 0)} at {sizes[1]}")
            common.judge("  longest to shortest", statistics.median(long) / statistics.median(short), at_most=1.5)


if __name__ == "__main__":
    main()
