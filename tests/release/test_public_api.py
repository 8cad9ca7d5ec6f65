"""A program written against a release keeps working. public_api.txt may gain words, and never lose one.

After adding a name, a parameter or a route, run this file to bring that list up to date.
"""

import enum
import importlib
import inspect
import re
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

from teamtape import Agent, SqliteDb
from teamtape.cli.main import _application
from teamtape.schema import outputs
from teamtape.server import create_app
from teamtape.testing import ScriptedModel

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".events", ".evaluation", ".models", ".protocols", ".server", ".testing", ".tracing", ".viewer"]
RETURNED = [outputs.Checkpoint, outputs.Metrics, outputs.Session, outputs.SessionTurn, outputs.ToolExecution]


def parameters(function):
    """Positional ones carry their place, and required ones a `!`."""
    words = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(each.annotation) is typing.Unpack:
            words += [f"{name}=" for name in typing.get_args(each.annotation)[0].__annotations__]
        elif each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and each.name != "self":
            required = "!" * (each.default is each.empty)
            words.append(
                f"{each.name}={required}" if each.kind is each.KEYWORD_ONLY else f"{place}:{each.name}{required}"
            )
    return words


def describe(name, value):
    if not isinstance(value, type):
        yield name, parameters(value) if inspect.isfunction(value) else []
        return
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("teamtape")]
    if issubclass(value, BaseModel | enum.Enum):
        yield name, list(value.model_fields if issubclass(value, BaseModel) else value.__members__)
    elif issubclass(value, Exception):
        yield name, [kind.__name__ for kind in value.__mro__[1:-3]]
    else:
        yield name, parameters(value.__init__) if inspect.isfunction(value.__init__) else []
    for attribute in sorted({each for kind in ours for each in vars(kind) if not each.startswith(("_", "model_"))}):
        member = getattr(value, attribute, None)
        if isinstance(member, property) or inspect.isfunction(member) or inspect.ismethod(member):
            yield f"{name}.{attribute}", [] if isinstance(member, property) else parameters(member)


def routes():
    """Each HTTP route with its parameters, and each JSON object with its fields. Required ones have a `!`."""
    document = create_app(Agent(model=ScriptedModel(), db=SqliteDb())).openapi()
    bodies = set()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            words = [f"{each['in']}:{each['name']}{'!' * each['required']}" for each in route.get("parameters", ())]
            body = re.findall(r"schemas/(\w+)", str(route.get("requestBody")))
            bodies.update(body)
            yield f"route.{method.upper()}:{path}", [*words, *(f"body:{name}" for name in body)]
    for name, schema in document["components"]["schemas"].items():
        required = schema.get("required", ()) if name in bodies else ()
        yield f"json.{name}", [field + "!" * (field in required) for field in schema.get("properties", ())]


def surface():
    found = dict(routes())
    for module in (importlib.import_module(f"teamtape{suffix}") for suffix in MODULES):
        for name in module.__all__:
            found.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    for kind in RETURNED:
        found.update(describe(kind.__name__, kind))
    for name, command in typer.main.get_command(_application("")).commands.items():
        found[f"command.{name}"] = [flag for parameter in command.params for flag in parameter.opts]
    return found


def test_public_names_and_signatures_are_pinned():
    pinned = {name: set(words) for name, *words in map(str.split, PINNED.read_text().splitlines())}
    current = {name: set(words) for name, words in surface().items()}
    assert {
        name: words - current.get(name, set())
        for name, words in pinned.items()
        if name not in current or words - current[name]
    } == {}
    assert current == pinned, "Something was added. If that is meant to be promised for good, run this file."


if __name__ == "__main__":
    PINNED.write_text("".join(" ".join([name, *words]) + "\n" for name, words in sorted(surface().items())))
