"""The travel workload, and ways to measure all of our processes."""

import contextlib
import resource
import sqlite3
import statistics
import subprocess
import sys
import urllib.request
from collections import Counter
from pathlib import Path

import psutil

LEAD = "Delegate weather to weather-agent and population to population-agent, and sum up in one sentence."
ROLES = {"weather-agent": "Answers weather questions.", "population-agent": "Answers population questions."}
LONG_PREAMBLE = "Follow the house style in every answer that you give. " * 370
PARTS = {"::TeamActor": "team", "::MemberActor": "members", "::SessionActor": "session", "postgres": "PostgreSQL"}


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return f"{city} is cloudy."


def get_population(city: str) -> str:
    """Population of a city."""
    return f"{city} has 2.1 million people."


TOOLS = {"weather-agent": get_weather, "population-agent": get_population}


def question(number):
    return f"What's the weather and population of City{number}?"


def check(number, answer):
    if any(tool(f"City{number}") not in (answer or "") for tool in TOOLS.values()):
        sys.exit(f"Wrong answer for City{number}: {answer!r}")


def travel_team(url, db, tools=TOOLS, preamble="", **options):
    from teamtape import Agent, OpenAIChat, SqliteDb, Team

    members = [
        Agent(name=name, role=role, instructions=preamble or None, tools=[tools[name]]) for name, role in ROLES.items()
    ]
    model = OpenAIChat(id="m", base_url=url)
    db = SqliteDb(db) if isinstance(db, str | Path) else db
    return Team(members, name="travel-team", instructions=preamble + LEAD, model=model, db=db, **options)


def allow_many_files():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextlib.contextmanager
def model_server(latency=0.0, tokens=0, spread=0.0):
    allow_many_files()
    command = [sys.executable, str(Path(__file__).with_name("instant_server.py")), *map(str, (latency, tokens, spread))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def calls_answered(url):
    with urllib.request.urlopen(f"{url}/calls") as reply:
        return int(reply.read())


def by_part(measure):
    """Over this process and all below it, Ray's included, but not the model server."""
    found = Counter(driver=measure(psutil.Process()))
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "instant_server.py" not in (command := " ".join(process.cmdline())):
                found[next((part for mark, part in PARTS.items() if mark in command), "Ray")] += measure(process)
    return found


def cpu_by_part():
    """With that of children that have ended, as PostgreSQL's do with their connections."""
    return by_part(lambda process: sum(process.cpu_times()[:4]))


def memory_mb():
    """Proportional set size, so that pages which processes share count once."""
    return by_part(lambda process: process.memory_full_info().pss).total() / 1e6


def stored_bytes(db_file):
    with contextlib.closing(sqlite3.connect(db_file)) as db:
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return db.execute(f"SELECT (page_count - freelist_count) * page_size FROM {pragmas}").fetchone()[0]


def spread(values, digits=1):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def judge(what, value, at_most=None, at_least=None):
    met = value <= at_most if at_least is None else value >= at_least
    target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    print(f"{what}: {value:.2f}; target {target}: {'met' if met else 'MISSED'}", flush=True)
    return met
