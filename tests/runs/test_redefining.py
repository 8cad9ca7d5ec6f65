"""Invariant 12: what is in the driver at a call is what runs."""

import importlib
import sys
import textwrap
import types

import pytest

from support import said
from teamtape import Agent, Hierarchical, Sequential, Team, tool
from teamtape.testing import ScriptedModel, call


def caller(function, **arguments):
    def script(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call(function.__name__, **arguments)

    return Agent(model=ScriptedModel(script), tools=[function])


@pytest.fixture
def cell(monkeypatch):
    """Runs text as a notebook does, and returns the notebook."""
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)

    def run(text):
        exec(textwrap.dedent(text), vars(notebook))
        return notebook

    return run


def test_invariant_12_a_redefined_cell_takes_effect(runtime, cell):
    notebook = cell("""
        RATE, SEEN = 2, []
        class Tax:
            def of(self, n): return 0
        def base(): return 10
        def price() -> str:
            SEEN.append(1)
            return str(base() * RATE + Tax().of(1))
        def count() -> str: return str(len(SEEN))
    """)
    agent = caller(notebook.price)
    changes = [
        "",
        "RATE = 3",
        "def base(): return 20",
        "class Tax:\n def of(self, n): return 1",
        "Tax.of = lambda *_: 2",
    ]
    assert [cell(text) and agent.run("x").content for text in changes] == ["20", "30", "60", "61", "62"]
    assert caller(notebook.count).run("x").content == "5"


def test_invariant_12_a_reloaded_module_takes_effect(runtime, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    helper, shop = f"helper_{runtime}", f"shop_{runtime}"

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)

    def write_shop(word):
        head = f"import threading, {helper}\nLOCK = threading.Lock()\n"
        write(shop, f"{head}def stock() -> str:\n    with LOCK: return {word!r} + {helper}.unit()\n")

    write(helper, "def unit(): return 'kg'")
    write_shop("old")
    module = importlib.import_module(shop)
    agent = caller(module.stock)
    assert agent.run("x").content == "oldkg"
    for unit in ("lb", "kg"):
        write(helper, f"def unit(): return {unit!r}")
        importlib.reload(sys.modules[helper])
        assert agent.run("x").content == f"old{unit}"
    write_shop("new")
    importlib.reload(module)
    assert [each.run("x").content for each in (caller(module.stock), agent)] == ["newkg", "oldkg"]


TYPES = """
    import dataclasses, enum, typing, typing_extensions, pydantic
    from dataclasses import dataclass, field
    T = typing.TypeVar("T")
    class Size(enum.Enum):
        small = "s"
    @dataclass(frozen=True, slots=True)
    class Item:
        size: Size
        count: int = 1
    @dataclass
    class Crate(typing.Generic[T]):
        content: T
        tags: list[str] = field(default_factory=list)
        inner: "Crate[T] | None" = None
        kind: typing.ClassVar[str] = "crate"
    class Point(typing.NamedTuple):
        item: Item
        y: int = 0
    class Label(typing_extensions.TypedDict):
        item: Item
        note: typing_extensions.NotRequired[str]
    class Box(pydantic.BaseModel, typing.Generic[T]):
        value: T
    class Tree(pydantic.BaseModel):
        item: Item
        branches: "list[Branch]" = []
    class Branch(pydantic.BaseModel):
        tree: Tree
    @pydantic.dataclasses.dataclass
    class Checked:
        item: Item
    def ship(crate: Crate[Item], point: Point, label: Label, box: Box[Item], tree: Tree, checked: Checked) -> str:
        items = [crate.inner.content, point.item, label["item"], box.value, tree.branches[0].tree.item, checked.item]
        kinds = [isinstance(*pair) for pair in [(crate, Crate), (point, Point), (box, Box[Item]), (tree, Tree)]]
        return str(items == [Item(Size.small)] * 6 and all(kinds) and crate.tags == [] and point.y == 0)
"""
ITEM = {"size": "s"}
TREE = {"item": ITEM, "branches": [{"tree": {"item": ITEM}}]}


@pytest.mark.parametrize("head", ["", "from __future__ import annotations"])
def test_invariant_12_the_scripts_types_work_as_parameters_and_schemas(runtime, cell, head):
    notebook = cell(head + textwrap.dedent(TYPES))
    crate, held = {"content": ITEM, "inner": {"content": ITEM}}, {"item": ITEM}
    agent = caller(notebook.ship, crate=crate, point=[ITEM], label=held, box={"value": ITEM}, tree=TREE, checked=held)
    assert agent.run("x").content == "True"

    for schema, reply in [(notebook.Tree, TREE), (notebook.Box[notebook.Tree], {"value": TREE})]:

        def check(run_output, schema=schema):
            assert isinstance(run_output.content, schema)

        run = Agent(model=ScriptedModel([reply]), output_schema=schema, post_hooks=[check]).run("x")
        assert run.content == schema.model_validate(reply), run.error


def test_invariant_12_a_changed_setting_takes_effect(runtime):
    def refund(run_context) -> str:
        return f"{run_context.session_state['cart']} {run_context.dependencies['shop']['name']}"

    agent = caller(gated := tool(refund))
    agent.session_state, agent.dependencies = {"cart": {"items": []}}, {"shop": {"name": "a"}}
    assert agent.run("x").content == "{'items': []} a"
    agent.session_state["cart"]["items"].append(1)
    assert agent.run("x").content == "{'items': [1]} a"
    agent.dependencies["shop"]["name"] = "b"
    assert agent.run("x").content == "{'items': [1]} b"
    gated.requires_confirmation = True
    assert agent.run("x").status.name == "paused"
    gated.name = "repay"
    agent.model.script = lambda request: request.tools[0].name
    assert agent.run("x").content == "repay"
    agent.model.script = ["Closed."]
    assert agent.run("x").content == "Closed."


def test_invariant_12_a_changed_supervisor_takes_effect(runtime, ledger):
    def script(request):
        ledger.add(said(request))
        return {"action": "abort", "reason": "No."}

    boss = Agent(name="boss", instructions=["Old rule."], model=ScriptedModel(script))
    team = Team([Agent(name="a")], model=ScriptedModel(), protocol=Hierarchical(supervisor=boss))
    team.run("x")
    boss.instructions.append("New rule.")
    team.run("x")
    assert "New rule." not in ledger.entries()[0]
    assert "New rule." in ledger.entries()[-1]


def test_a_team_is_built_again_for_the_users_changes_and_not_for_its_tools(inline):
    builds = []

    class Counted(Sequential):
        def check(self, roster):
            builds.append(roster)

    class Till:
        def __init__(self):
            self.rate, self.count, self.log = 1, 0, []

        def ring(self) -> int:
            self.count += 1
            self.log.append(self.count)
            return self.rate

    till = Till()
    team = Team([Agent(name="a", tools=[till.ring])], model=ScriptedModel(), protocol=Counted())
    builds.clear()
    team.continue_run(team.run("Ring."), rerun="a")
    assert (till.log, len(builds)) == ([1, 2], 1)
    till.rate = 2
    team.run("Ring.")
    assert len(builds) == 2


def test_a_cached_helper_of_the_script_works(runtime, cell):
    notebook = cell("""
        import functools
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        def tenth() -> int:
            return fibonacci(10)
    """)
    assert caller(notebook.tenth).run("Go.").content == "55"


def test_private_attributes_proxies_and_deleted_class_attributes_are_followed(runtime, cell):
    notebook = cell("""
        import types, pydantic
        class Tenant(pydantic.BaseModel):
            _name: str = "acme"
        class Settings:
            override = "old"
        tenant, rates = Tenant(), {"vat": 1}
        read_only = types.MappingProxyType(rates)
        def look() -> str:
            return f"{tenant._name} {read_only['vat']} {getattr(Settings, 'override', 'gone')}"
    """)
    agent, seen = caller(notebook.look), []
    for change in ("pass", "tenant._name = 'globex'", "rates['vat'] = 2", "del Settings.override"):
        cell(change)
        seen.append(agent.run("Go.").content)
    assert seen == ["acme 1 old", "globex 1 old", "globex 2 old", "globex 2 gone"]
