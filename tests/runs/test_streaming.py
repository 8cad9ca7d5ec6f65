import asyncio
import os
import signal

import pytest

from support import POPULATION, QUESTION, WEATHER, await_until, heard_text, http_model, speaker, travel_team, wait_until
from teamtape import Agent, Model, ModelError, OpenAIChat, OpenAIResponses, RunOutput, RunStatus, Sequential, Team, tool
from teamtape.blocking import home_loop
from teamtape.events import Paused, Reviewed, Routed, TextDelta, TextDiscarded, ToolCallCompleted, ToolCallStarted
from teamtape.schema.chat import Message, ModelReply
from teamtape.testing import ScriptedModel


def text_of(events, member):
    return "".join(event.content for event in events if isinstance(event, TextDelta) and event.member == member)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def shape(run):
    return (
        [(m.role, m.content, [(c.name, c.arguments) for c in m.tool_calls]) for m in run.messages],
        [(step.kind, step.member, step.output) for step in run.steps],
        (run.metrics.model_calls, run.metrics.total_tokens),
        [shape(member) for member in getattr(run, "member_responses", [])],
    )


@pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses])
async def test_a_stream_tells_all_and_leaves_the_same_tape(runtime, server, db, api):
    team = travel_team(http_model(server, api), db)
    *events, run = [event async for event in team.arun(QUESTION, stream=True)]
    assert [text_of(events, name) for name in ("weather-agent", "population-agent")] == [WEATHER, POPULATION]
    assert text_of(events, "travel-team") == run.content == f"{WEATHER} {POPULATION}"
    assert [event.to for event in of_kind(events, Routed)] == ["weather-agent", "population-agent"]
    assert {(e.member, e.tool_args["city"]) for e in of_kind(events, ToolCallStarted)} == {
        *(("weather-agent", "Paris"), ("population-agent", "Paris"))
    }
    assert {event.result for event in of_kind(events, ToolCallCompleted)} == {WEATHER, POPULATION}
    assert all(body["stream"] for body in server.bodies)
    assert shape(db.get_run(run.run_id)) == shape(await team.arun(QUESTION))

    *events, again = team.continue_run(run, regenerate=True, stream=True)
    assert {event.member for event in events} == {"travel-team"} and text_of(events, "travel-team") == again.content


def test_verdicts_and_pauses_are_streamed(runtime, db):
    def reviewer(brief):
        return True

    agent = Agent(name="clerk", tools=[tool(lambda city: "ok", name="pay", requires_confirmation=True)])
    team = Team(members=[agent, reviewer], reviewer="reviewer", protocol=Sequential(), model=ScriptedModel(), db=db)
    *events, paused = team.run("Pay Paris.", stream=True)
    assert [(event.member, event.tool_name) for event in of_kind(events, Paused)] == [("clerk", "pay")]
    paused.requirements[0].confirm()
    *events, done = team.continue_run(paused, stream=True)
    assert [event.verdict for event in of_kind(events, Reviewed)] == [done.verdict]


class Writer(Model):
    """Writes its words one at a time, and can wait or break off after the first."""

    id, retry_delay = "writer", 0.001

    def __init__(self, ledger, words, break_off=False):
        self.ledger, self.words, self.break_off = ledger, words, break_off

    async def respond(self, request, on_text=None):
        self.ledger.add("attempt")
        self.ledger.add(os.getpid(), "processes")
        for number, word in enumerate(self.words):
            on_text(word)
            await asyncio.sleep(0)
            if number == 0 and self.break_off and len(self.ledger.entries()) == 1:
                raise ModelError("The stream broke off.", "transient")
            if number == 0:
                await self.ledger.await_at()
        return ModelReply(message=Message.of("assistant", "".join(self.words)))


def test_text_arrives_as_it_is_written_and_a_broken_stream_is_discarded(runtime, db, ledger):
    events = []
    for event in Agent(model=Writer(ledger, ["One ", "two."], break_off=True), db=db).run("Go.", stream=True):
        events.append(event)
        if len(of_kind(events, TextDelta)) == 2:
            ledger.open()
    heard = [getattr(event, "content", None) for event in events if isinstance(event, TextDelta | TextDiscarded)]
    assert (heard, events[-1].content) == (["One ", None, "One ", "two."], "One two.")


def test_a_slow_listener_loses_only_text_and_never_stalls_the_run(runtime, db, ledger):
    ledger.open()
    agent = Agent(model=Writer(ledger, ["x" * 1000] * 3000), db=db)
    events = agent.run("Go.", stream=True, run_id="r")
    next(events)
    wait_until(lambda: db.get_run("r").status is RunStatus.completed)
    *rest, ended, run = events
    assert len(text_of(rest, "agent")) < len(run.content) == 3_000_000
    assert ended.status is RunStatus.completed
    assert isinstance(rest[-1], TextDiscarded) and "fell behind" in rest[-1].reason


def test_invariant_11_many_small_pieces_outlast_a_stalled_driver(runtime, db, ledger):
    ledger.open()
    words = [f"{number} " for number in range(12_000)]
    agent = Agent(model=Writer(ledger, words), db=db, post_hooks=[lambda: ledger.open("written")])
    events = agent.run("Go.", stream=True)
    next(events)
    if runtime == "ray":
        home_loop().call_soon_threadsafe(ledger.wait_at, "written")
    ledger.wait_at("written")
    assert heard_text(events) == "".join(words)


def test_text_that_a_crash_cut_off_is_withdrawn(on_ray, db, ledger):
    member = Agent(name="writer", model=Writer(ledger, ["One ", "two."]))
    events = []
    for event in Team([member], protocol="sequential", db=db).run("Go.", stream=True):
        events.append(event)
        if isinstance(event, TextDelta) and len(ledger.entries()) == 1:
            os.kill(ledger.entries("processes")[0], signal.SIGKILL)
        elif isinstance(event, TextDelta):
            ledger.open()
    assert (heard_text(events, "writer"), len(ledger.entries())) == ("One two.", 2)


async def test_leaving_a_stream_only_detaches(runtime, db, ledger):
    agent = Agent(model=Writer(ledger, ["One ", "two."]), db=db)
    stream = agent.arun("Go.", stream=True, run_id="r")
    async for event in stream:
        if isinstance(event, TextDelta):
            break
    await stream.aclose()
    ledger.open()
    assert (await agent.await_run("r")).content == "One two."


async def test_a_listener_attaches_to_a_run_under_way(runtime, server, db, ledger):
    default = ScriptedModel()

    async def script(request):
        if speaker(request) == "weather-agent":
            await ledger.await_at()
        return await default.respond(request)

    server.script = script
    team = travel_team(http_model(server), db)
    await team.asubmit(QUESTION, run_id="r")
    await await_until(lambda: len(server.requests) == 4)
    events = []
    async for event in team.awatch("r"):
        events.append(event)
        if text_of(events, "population-agent"):
            ledger.open()
    assert isinstance(events[-1], RunOutput)
    assert (text_of(events, "weather-agent"), text_of(events, "travel-team")) == (WEATHER, events[-1].content)
    assert len(of_kind(events, Routed)) == 2
