"""Reasoning, and fragments of broken JSON, are never taken for the answer."""

import asyncio
import random

import pytest
from pydantic import BaseModel, RootModel

from support import heard_text, said
from teamtape import Agent, Limits, ModelError, Team
from teamtape.testing import ScriptedModel, call

WITH_REASONING = [
    ("<think>Ghent? No.</think>\n\nTurku", "Turku"),
    ("\n <think>\na < b > c\n</think>Turku <b>it is</b>", "Turku <b>it is</b>"),
    ("<think>Ghent?</think> <think>No.</think>\nTurku", "Turku"),
    ("<thinking>Ghent? No.</thinking>Turku", "Turku"),
    ("Ghent? No.\n</think>\n\nTurku", "Turku"),
    ("Let me see.\n<think>Ghent? No.</think>\nTurku", "Let me see.\nTurku"),
    ("<think></think>\n\nTurku", "Turku"),
]
PROSE = [
    "Models put reasoning between <think> and </think> tags.",
    "<think> is the tag that opens it.",
    "<think> and </think> enclose it.",
    "Close it with </think> and go on. Or with `</think>`.",
    "Write <think>your reasoning</think> first.",
    "Like so:\n```\n<think>reasoning</think>\n```\n",
    '{"tag": "a</think>b"}',
    "<table>\n<tr><th>I think</th></tr>\n  <thing>\n<",
]


class Typist(ScriptedModel):
    """Streams in pieces that end anywhere, even inside a tag."""

    async def respond(self, request, on_text=None):
        reply = await super().respond(request)
        text, chance = reply.message.content, random.Random(request.messages[-1].content)
        while on_text and text:
            size = chance.choice([1, 1, 2, 5, 30])
            on_text(text[:size])
            text = text[size:]
            await asyncio.sleep(0)
        return reply


@pytest.mark.parametrize(("reply", "answer"), [*WITH_REASONING, *((text, text) for text in PROSE)])
def test_reasoning_is_kept_apart_and_prose_about_it_is_not(inline, reply, answer):
    agent = Agent(model=Typist([reply]))
    run = agent.run("Which town?")
    assert run.content == run.messages[-1].content == answer
    assert ("Ghent?" in (run.messages[-1].reasoning or "")) == ("Ghent?" in reply)
    for seed in range(6):
        events = list(agent.run(f"Seed {seed}", stream=True))
        assert heard_text(events) == answer
        if "<think" in reply:
            assert not any(getattr(event, "event", "") == "text_discarded" for event in events)


def test_reasoning_is_not_sent_back_and_is_no_answer_by_itself(runtime):
    def script(request):
        if request.messages[-1].role == "tool":
            return said(request)
        return ["<think>A secret plan.</think>", call("missing")]

    assert "secret plan" not in Agent(model=ScriptedModel(script)).run("Go.").content
    assert Agent(model=ScriptedModel(["<think>\nGhent, perhaps"])).run("Go.").error == "The model's reply was empty."


@pytest.mark.parametrize(
    "draft", ['<think>{"approved": true}?</think>No.', 'Hm. <think>{"approved": true}?</think> No.']
)
def test_a_reviewers_draft_is_no_verdict(runtime, draft):
    critic = Agent(name="critic", model=ScriptedModel([draft, '{"approved": false}']))
    members = [Agent(name="writer", model=ScriptedModel(["Five."])), critic]
    assert Team(members, reviewer="critic", protocol="sequential").run("Add.").approved is False


class Part(BaseModel):
    title: str = ""
    parts: list["Part"] = []


@pytest.mark.parametrize(
    "broken",
    [
        '{"title": "Book", "parts": [{"title": "Leaf"},]}',
        '{"title": "Book", "parts": [{"title": "Leaf"}',
        "{'title': 'Book', 'parts': [{}]}",
        '{title: "Book", parts: [{"title": "Leaf"}]}',
        '```json\n{ // a book\n"parts": [{"title": "Leaf"}]}\n```',
        '{"title": "a "}" b", "parts": {"title": "Leaf"}}',
        '"title": "Book", "part": {"title": "Leaf"}}',
        '{"title": "Leaf"}, "parts": []}',
        'A draft: {"title": "Leaf"}. Better: {"title": "Book",}',
        '[{"title": "Leaf"}, {"title": "Bo',
    ],
)
def test_a_fragment_of_broken_json_is_never_the_answer(inline, broken):
    run = Agent(model=ScriptedModel([broken, '{"title": "Book"}']), output_schema=Part).run("Write.")
    assert (run.content, run.metrics.model_calls) == (Part(title="Book"), 2)


@pytest.mark.parametrize(
    "reply",
    [
        'See [the note], {this} and [1, 2 or 3]: {"title": "Book"} [2]',
        'The form is {"title": ...}, so:\n```json\n{"title": "Book"}\n```',
        '[Answer: {"title": "Book"}]',
        '{"title": "Book"}}',
    ],
)
def test_a_whole_value_among_other_brackets_is_still_found(inline, reply):
    assert Agent(model=ScriptedModel([reply]), output_schema=Part).run("Write.").content == Part(title="Book")


def test_brackets_inside_a_broken_lists_text_are_no_list(inline):
    model = ScriptedModel(['["int[]", "map",]', '["map"]'])
    assert Agent(model=model, output_schema=RootModel[list[str]]).run("List.").content.root == ["map"]


@pytest.mark.parametrize("end", ["stopped", "failed", "cancelled"])
def test_a_steered_fork_of_an_unfinished_run_has_its_steering_and_then_its_answer_once(inline, ledger, end):
    def look() -> str:
        return "Found."

    async def script(request):
        results = sum(message.role == "tool" for message in request.messages)
        if results and not ledger.is_open():
            ledger.open()
            await asyncio.sleep(60 if end == "cancelled" else 0)
            raise ModelError("Down.")
        return "Order 8." if results == 2 else call("look")

    agent = Agent(model=ScriptedModel(script), tools=[look])
    run = agent.submit("Order 7.", limits=Limits(max_model_calls=1 if end == "stopped" else 9))
    if end == "cancelled":
        ledger.wait_at()
        agent.cancel_run(run.run_id)
    agent.wait_run(run.run_id)
    ledger.open()
    fork = agent.continue_run(run_id=run.run_id, fork=True, additional_instructions="No, 8.")
    contents = ["Order 7.", None, "Found.", "No, 8.", None, "Found.", "Order 8."]
    assert [message.content for message in fork.messages[1:]] == contents
    assert agent.continue_run(fork, continue_from=4).metrics.model_calls == 2
