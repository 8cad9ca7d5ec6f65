import asyncio
import io
import re

import pytest
from rich.console import Console

from support import POPULATION, QUESTION, WEATHER, await_until, travel_team
from teamtape import Agent, Model, ModelError, RunStatus, Team, Verdict, tool
from teamtape.testing import ScriptedModel

NASTY = "\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\u202e[bold red]x[/nothing] :smile:"
SPELT_OUT = r"\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\u202e[bold red]x[/nothing] :smile:"


def terminal():
    return Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=200, _environ={})


def test_without_a_terminal_it_prints_plain_lines_by_member(runtime, capsys):
    run = travel_team(ScriptedModel()).print_response(QUESTION, session_id="printed-" + runtime)
    lines = capsys.readouterr().out.splitlines()
    assert run.session_id == "printed-" + runtime
    assert "  weather-agent calls get_weather(city='Paris')" in lines
    assert f"  population-agent answers: {POPULATION}" in lines
    assert lines[-3] == f"{WEATHER} {POPULATION}"
    assert lines[-1].startswith("completed: 6 model calls, 2 tool calls")
    assert "\x1b" not in "".join(lines)


async def test_a_terminal_shows_text_while_it_is_being_written(inline, ledger):
    class Hesitant(Model):
        id = "hesitant"

        async def respond(self, request, on_text=None):
            on_text("So far " + NASTY)
            await ledger.await_at()
            return await ScriptedModel(["Done."]).respond(request)

    console = terminal()
    printing = asyncio.create_task(Agent(model=Hesitant()).aprint_response("Hi", console=console))
    await await_until(lambda: f"So far {SPELT_OUT}" in console.file.getvalue())
    ledger.open()
    assert (await printing).content == "Done."


@pytest.mark.parametrize("fails", [False, True])
def test_a_models_text_is_neither_control_nor_markup(inline, fails):
    def echo(text: str) -> str:
        return NASTY

    def reviewer(brief):
        return Verdict(approved=False, feedback=NASTY)

    model = ScriptedModel([ModelError(NASTY)]) if fails else ScriptedModel()
    team = Team([Agent(tools=[echo]), reviewer], reviewer="reviewer", protocol="sequential", model=model)
    team.print_response(NASTY, console=(console := terminal()))
    shown = console.file.getvalue()
    own_codes = r"\x1b\[[\d;]*m|\x1b\[\?25[hl]|\r?\x1b\[2K|\x1b\[1A|\r\x1b"
    assert not re.search("[\x07\x08\x9b\u202e]|\x1b]|\x1b\\[2J", re.sub(own_codes, "", shown))
    assert shown.count(SPELT_OUT) >= 2


def test_a_terminal_that_lacks_a_character_still_gets_the_answer(inline):
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    Agent(model=ScriptedModel(["Paris, 巴黎"])).print_response("Where?", console=Console(file=file))
    assert b"Paris, ??" in file.buffer.getvalue()


def test_a_pause_says_what_it_waits_for(inline, capsys):
    @tool(requires_confirmation=True)
    def book(city: str) -> str:
        return "Booked."

    run = Agent(name="clerk", model=ScriptedModel(), tools=[book]).print_response("Go to Rome", stream=False)
    first, second = capsys.readouterr().out.splitlines()
    assert run.status is RunStatus.paused and first.startswith("paused")
    assert second.endswith("clerk waits for approval of book(city='Rome')")
