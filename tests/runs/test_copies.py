"""Invariant 12: an object in the driver is one object in an actor, for as long as it lives."""

import collections
import contextlib
import functools
import gc
import os
import threading
import weakref

import pytest

from support import wait_until
from teamtape import Agent, Resource, Team, tool
from teamtape.testing import ScriptedModel, call


def relay(name):
    """A model that passes the question to a tool, and answers with the result."""

    def script(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call(name, text=last.content)

    return ScriptedModel(script)


def desk(function, **options):
    return Agent(model=relay("note"), tools=[tool(function, name="note")], **options)


class Notes:
    def __init__(self, items=None):
        self.items, self.prefix = [] if items is None else items, ""
        self.tools = [self.note]  # A cycle through a list, which takes no weak reference.

    def note(self, text: str) -> str:
        self.items.append(text)
        return self.prefix + "".join(self.items)


def note_in(items, text: str) -> str:
    items.append(text)
    return "".join(items)


def closure_over(items):
    def note(text: str) -> str:
        return note_in(items, text)

    return note


def note_in_dependency(text: str, run_context) -> str:
    return note_in(run_context.dependencies["items"], text)


def opened_for(items):
    return Resource(lambda: contextlib.nullcontext(items))


WAYS = {
    "toolkit": lambda items, text: desk(Notes(items).note, instructions=text).run(text),
    "closure": lambda items, text: desk(closure_over(items), name=text).run(text),
    "partial": lambda items, text: desk(functools.partial(note_in, items)).run(text),
    "dependency": lambda items, text: desk(note_in_dependency, dependencies={"items": items}).run(text),
    "call": lambda items, text: desk(note_in_dependency).run(text, dependencies={"items": items}),
    "resource": lambda items, text: desk(note_in_dependency).run(text, dependencies={"items": opened_for(items)}),
}


@pytest.mark.parametrize("way", WAYS)
def test_invariant_12_objects_that_look_alike_stay_apart(runtime, way):
    assert [WAYS[way]([], "a").content for _ in range(2)] == ["a", "a"]


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_invariant_12_one_object_is_one_copy_however_it_arrives(runtime, kind):
    items = kind()
    ways = [WAYS[name] for name in WAYS if name != "resource"]
    assert [way(items, text).content for way, text in zip(ways, "abcde", strict=True)][-1] == "abcde"


def test_invariant_12_a_tool_and_a_hook_share_a_variable_across_rebuilds(runtime):
    count = 0

    def tally():
        nonlocal count
        count += 1

    def note(text: str) -> str:
        return str(count)

    agent = desk(note, pre_hooks=[tally])
    assert agent.run("a").content == "1"
    agent.instructions = "Be brief."
    assert agent.run("a").content == "2"


@pytest.mark.slow
def test_invariant_12_a_copy_outlasts_hundreds_of_other_teams(on_ray):
    agent = desk(Notes().note)
    agent.run("a")
    for batch in range(9):
        # Members that are never asked still take a place among the team actor's parcels.
        members = [Agent(name=f"m{number}", instructions=str(batch)) for number in range(30)]
        nested = [Team([Agent(name="a")], name=each.name, instructions=each.instructions) for each in members]
        assert Team(nested, model=ScriptedModel(["Done."])).run("Go.").content == "Done."
    assert agent.run("b").content == "ab"


def test_invariant_12_a_changed_original_reaches_its_copy(runtime):
    notes = Notes()
    agent = desk(notes.note)
    assert agent.run("a").content == "a"
    notes.prefix = ">"
    assert agent.run("b").content == ">ab"
    notes.items = ["x"]
    assert agent.run("c").content == ">xc"
    notes.items[:] = ["y"]
    assert agent.run("d").content == ">yd"


def test_invariant_12_rows_in_two_large_collections_stay_the_same_rows(runtime):
    rows = [{"id": number, "seen": ""} for number in range(300)]
    index = {row["id"]: row for row in rows}

    def note(text: str) -> str:
        index[7]["seen"] += text
        return rows[7]["seen"] + str(rows[8]["id"])

    agent = desk(note)
    assert [agent.run(text).content for text in "ab"] == ["a8", "ab8"]
    rows[8]["id"] = 9
    assert agent.run("c").content == "abc9"


def test_invariant_12_a_change_too_large_to_watch_is_sent_with_a_call(runtime):
    table = list(range(30_000))

    def note(text: str, run_context) -> str:
        return str(run_context.dependencies["table"][5])

    agent = desk(note)
    assert agent.run("a", dependencies={"table": table}).content == "5"
    table[5] = 6
    assert agent.run("a", dependencies={"table": table}).content == "6"


def test_a_team_that_can_no_longer_be_pickled_runs_as_it_was_and_warns(on_ray, caplog):
    notes = Notes()
    agent = desk(notes.note, dependencies={"locks": (locks := [])})
    agent.run("a")
    locks.append(threading.Lock())
    assert agent.run("b").content == "ab"
    assert "runs as it was before" in caplog.text


class Mortal(Notes):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    def __del__(self):
        self.ledger.add(os.getpid(), "deaths")

    def where(self) -> int:
        return os.getpid()

    def open(self):
        yield
        self.ledger.add("closed")


@pytest.mark.slow
def test_invariant_12_copies_go_when_their_originals_do(runtime, ledger):
    def pid_of_run(toolkit):
        team = Team([Agent(name="a", tools=[toolkit.where])], model=ScriptedModel(), protocol="sequential")
        return team.run("Go.").member_responses[0].tools[0].result

    kept = desk(Notes().note)
    kept.run("a")
    toolkit = Mortal(ledger)
    pid, original = pid_of_run(toolkit), weakref.ref(toolkit)
    del toolkit
    wait_until(lambda: gc.collect() >= 0 and original() is None and pid in ledger.entries("deaths"))
    assert kept.run("b").content == "ab"


def test_a_resource_closes_once_the_object_of_its_factory_has_gone(on_ray, ledger):
    def note(text: str, run_context) -> str:
        return text

    desk(note).run("a", dependencies={"it": Resource(Mortal(ledger).open)})
    wait_until(lambda: gc.collect() >= 0 and ledger.entries() == ["closed"])


@pytest.mark.slow
def test_invariant_12_a_member_that_is_moved_keeps_its_ray_options(on_ray, ledger):
    import ray

    @tool(idempotent=True)
    def migrate() -> str:
        ledger.add(os.environ.get("TARGET"))
        if len(ledger.entries()) <= 2:
            os._exit(1)
        return "Done."

    # It holds most of the memory, so that a second actor which asked for the same would wait for ever.
    options = {
        "runtime_env": {"env_vars": {"TARGET": "staging"}},
        "memory": int(ray.cluster_resources()["memory"] * 0.6),
    }
    run = Team([Agent(name="m", tools=[migrate], ray_options=options)], model=ScriptedModel()).run("Go.")
    assert (run.status.name, ledger.entries()) == ("completed", ["staging"] * 3)
