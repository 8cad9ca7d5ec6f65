"""What many tests share: the travel team, and ways to see into and hold up other processes."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from teamtape import Agent, Message, Model, OpenAIChat, Team, tool
from teamtape.events import TextDelta, TextDiscarded
from teamtape.models import ModelReply

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
QUESTION = "What's the weather and population of Paris?"
PDF = b"%PDF-1.4\n\xe2\xe3\xcf\xd3 a page\n%%EOF\n"
WEATHER, POPULATION = "Paris is cloudy.", "Paris has 2.1 million people."


@tool(idempotent=True)
def get_weather(city: str) -> str:
    """Current weather in a city."""
    return f"{city} is cloudy."


@tool(idempotent=True)
def get_population(city: str) -> str:
    """Population of a city."""
    return f"{city} has 2.1 million people."


def http_model(server, kind=OpenAIChat, id="m", **options):
    return kind(id=id, base_url=server.url, **{"retry_delay": 0.001, **options})


def travel_team(model, db=None, weather=get_weather, population=get_population, **options):
    members = [
        Agent(name="weather-agent", role="Answers weather questions.", tools=[weather]),
        Agent(name="population-agent", role="Answers population questions.", tools=[population]),
    ]
    return Team(name="travel-team", model=model, members=members, db=db, **options)


def speaker(request):
    """The name of the team or agent that sent a request."""
    return request.messages[0].content.partition("\n")[0].removesuffix(".").split()[-1]


def said(request):
    return "\n".join(message.content or "" for message in request.messages)


def heard_text(events, member=None):
    """What a listener shows, if it forgets the text that is withdrawn."""
    text = ""
    for event in events:
        if isinstance(event, TextDelta | TextDiscarded) and member in (None, event.member):
            text = text + event.content if isinstance(event, TextDelta) else ""
    return text


def wait_until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "The condition never held."
        time.sleep(0.01)
    return result


async def await_until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


class Ledger:
    """Effects, and gates that hold work up, kept in files so that every process sees the same ones."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def add(self, entry, book="effects"):
        with (self.folder / book).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def entries(self, book="effects"):
        path = self.folder / book
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def open(self, gate="gate"):
        (self.folder / f"{gate}.open").touch()

    def is_open(self, gate="gate"):
        return (self.folder / f"{gate}.open").exists()

    def wait_at(self, gate="gate"):
        wait_until(lambda: self.is_open(gate), 120)

    async def await_at(self, gate="gate"):
        await await_until(lambda: self.is_open(gate), 120)


class Dictation(Model):
    """Writes its first word at once, and word n when the gate `word<n>` is open."""

    id = "dictation"

    def __init__(self, ledger, words):
        self.ledger, self.words = ledger, words

    async def respond(self, request, on_text=None):
        self.ledger.add(os.getpid(), "calls")
        for number, word in enumerate(self.words):
            if number:
                await self.ledger.await_at(f"word{number}")
            if on_text:
                on_text(word)
        return ModelReply(message=Message.of("assistant", "".join(self.words)))


def _import_path(folder):
    return os.pathsep.join(filter(None, [str(ROOT / folder), os.environ.get("PYTHONPATH")]))


def run_example(name, *arguments, folder=None, inline=True, **environment):
    """Starting Ray takes seconds, so most examples are run without it."""
    connect = "import runpy, sys, teamtape; teamtape.connect(inline=True); "
    prefix = ["-c", f"{connect}runpy.run_path(sys.argv.pop(1), None, '__main__')"] if inline else []
    command = [sys.executable, *prefix, ROOT / "examples" / name, *arguments]
    environment = os.environ | {"PYTHONPATH": _import_path("examples")} | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=150)


def start_script(folder, source, *arguments, name="script.py", **environment):
    """A driver in a process of its own, which can import this module."""
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, str(path), *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": _import_path("tests"), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def finish_script(process):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out, err


def run_script(folder, source, *arguments, **environment):
    return finish_script(start_script(folder, source, *arguments, **environment))


def list_price(model, provider, fresh=0, cached=0, written=0, output=0):
    """From the table's rates, which change with its releases and with the date."""
    import genai_prices

    rates = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_id=provider).model_price
    counts = {"input": fresh, "cache_read": cached, "cache_write": written, "output": output}
    return (
        sum(count * float(getattr(rates, f"{kind}_mtok", None) or rates.input_mtok) for kind, count in counts.items())
        / 1e6
    )
