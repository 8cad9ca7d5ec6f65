import datetime
import enum
import functools
import json
import math
from collections.abc import Generator, Iterable
from typing import Annotated, Literal, NamedTuple, NotRequired, Unpack

import jsonschema
import pytest
from pydantic import BaseModel, Field, validate_call
from typing_extensions import TypedDict

from teamtape import Agent, RunContext, tool
from teamtape.schema.errors import ConfigurationError
from teamtape.testing import ScriptedModel, call
from teamtape.tools import ArgumentError
from teamtape.tools.signature import SchemaSignature


class Size(enum.Enum):
    small = "S"
    large = "L"


class Filters(TypedDict):
    since: datetime.date
    town: NotRequired[str]


class Crate(NamedTuple):
    size: "Size"


def subtract(a: int, b: int = 1):
    return a - b


@functools.wraps(subtract)
def by_position(*args):
    return subtract(*args)


@functools.wraps(subtract)
def with_a_supplied(b):
    return subtract(100, b)


@functools.wraps(by_position)
def stacked(*args, **kwargs):
    return by_position(*args, **kwargs)


def total(start: int = 100, *numbers: int, times: int = 1):
    return (start + sum(numbers)) * times


def years(**days: datetime.date):
    return {name: day.year for name, day in days.items()}


def search(**filters: Unpack[Filters]):
    return [filters["since"].year, list(filters)]


def mean(numbers: Iterable[int] | None, more: Generator[int, None, None]):
    return sum(numbers) / len(list(numbers)) + next(more)


def only_small(sizes: list[Literal[Size.small]]):
    return sizes[0].name


def containers(pair: tuple[int, str], tags: set[str], data: bytes, names: dict[int, str]):
    return repr([pair, tags, data, names])


def odd_names(self, function, /, schema, from_: int = Field(alias="from"), **func):
    return [self, function, schema, from_, func]


class Trip(BaseModel):
    from_: str = Field("home", alias="from")


@validate_call
def depart(from_: str = Field(alias="from")):
    return from_


def grid(cells: dict[tuple[int, int], str], floors: dict[Literal[1, 2], str]):
    return cells[0, 1] + floors[2]


CALLS = [
    (Trip, {"from": "Ghent"}, {"from": "Ghent"}),
    (grid, {"cells": {"[0, 1]": "a"}, "floors": {"2": "b"}}, "ab"),
    (total, {"numbers": [1, 2], "times": 2}, 206),
    (total, {}, 100),
    (years, {"born": "1990-05-01"}, {"born": 1990}),
    (search, {"since": "2030-01-02"}, [2030, ["since"]]),
    (by_position, {"a": 5}, 4),
    (stacked, {"b": 2, "a": 5}, 3),
    (with_a_supplied, {"b": 2}, 98),
    (functools.update_wrapper(functools.partial(subtract, 9), subtract), {"b": 2}, 7),
    (mean, {"numbers": [1, 3], "more": [10]}, 12),
    (only_small, {"sizes": ["S"]}, "small"),
    (
        containers,
        {"pair": [1, "a"], "tags": ["t"], "data": "d", "names": {"1": "n"}},
        "[(1, 'a'), {'t'}, b'd', {1: 'n'}]",
    ),
    (odd_names, {"self": 1, "function": 2, "schema": 3, "from_": 4, "func": 5}, [1, 2, 3, 4, {"func": 5}]),
    (math.sqrt, {"x": 4}, 2),
]


def test_invariant_11_every_signature_that_is_accepted_can_be_called(runtime):
    tools = [tool(function, name=f"tool{number}") for number, (function, _, _) in enumerate(CALLS)]
    calls = []
    for each, (_, arguments, _) in zip(tools, CALLS, strict=True):
        jsonschema.validate(arguments, {"additionalProperties": False, **each.spec.parameters})
        calls.append(call(each.name).model_copy(update={"arguments": json.dumps(arguments)}))

    run = Agent(model=ScriptedModel([calls, "Done."]), tools=tools).run("Go.")

    assert [each.error or each.result for each in run.tools] == [result for _, _, result in CALLS]


async def test_a_function_under_validate_call_gets_its_aliases():
    assert await tool(depart).call(tool(depart).check('{"from": "Ghent"}'), RunContext()) == "Ghent"


def test_a_class_is_read_in_its_own_module():
    assert tool(Crate).spec.parameters["$defs"]["Size"]["enum"] == ["S", "L"]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (years, '{"born": "soon"}', "arguments. born: Input should be a valid date"),
        (mean, '{"numbers": [1, "x"], "more": []}', "numbers.1: Input should be a valid integer"),
        (search, "{}", "since: Field required"),
        (functools.partial(years, born=datetime.date.min), '{"born": "1990-05-01"}', "born: no such parameter"),
    ],
)
def test_wrong_arguments_are_refused_before_the_call(function, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        tool(function).check(arguments)


@pytest.mark.parametrize("annotation", [type[int], set[Trip]])
def test_a_parameter_that_no_json_could_fill_is_refused_when_the_agent_is_built(annotation):
    def make(kind: annotation): ...

    with pytest.raises(ConfigurationError, match="cannot fill: kind"):
        Agent(model=ScriptedModel(), tools=[make])


def test_a_wrapper_that_hides_its_parameters_is_warned_of(caplog):
    def wrapper(*args, **kwargs): ...

    assert tool(wrapper).spec.parameters == {"type": "object", "properties": {}, "additionalProperties": True}
    assert "functools.wraps" in caplog.text


def documented(docstring):
    def convert(unit: str, run_context, digits: Annotated[int, "How many."] = 2, note=None, **options): ...

    convert.__doc__ = docstring
    spec = tool(convert).spec
    return spec.description, spec.parameters["properties"]["unit"].get("description")


@pytest.mark.parametrize(
    ("docstring", "description", "unit"),
    [
        (
            "Go.\n\nArgs:\n    unit: C.\n\nNever twice.\n\nReturns:\n    K.",
            "Go.\n\nNever twice.\n\nReturns:\n    K.",
            "C.",
        ),
        ("Go.\n\nArgs:\n    - unit (str): C.", "Go.", "C."),
        (
            "Go.\n\nArgs:\n    unit: C.\n    **options: Any.\n    old: Gone.",
            "Go.\n\nArgs:\n    **options: Any.\n    old: Gone.",
            "C.",
        ),
        ("Go.\n\nArgs:\n    digits: At most 5.", "Go.\n\ndigits: At most 5.", None),
        (
            "Go.\n\nParameters\n----------\nunit : {'C', 'F'}\n    It.\n\nNotes\n-----\nUTC.",
            "Go.\n\nNotes\n-----\nUTC.",
            "It. ({'C', 'F'})",
        ),
        (
            "Go.\n\n:param unit: C.\n:type unit: ISO code\n:raises KeyError: No.",
            "Go.\n\n:raises KeyError: No.",
            "C. (ISO code)",
        ),
        ("Go.\n\n@param unit: C.\n@return: K.", "Go.\n\n@return: K.", "C."),
        (":returns: The time.", ":returns: The time.", None),
    ],
)
def test_invariant_11_all_of_a_docstring_reaches_the_model(docstring, description, unit):
    assert documented(docstring) == (description, unit)


@pytest.mark.parametrize(
    "entries",
    [
        "Args:\n    unit (str, optional): In\n        C.\n    run_context: Ours.\n    digits (int): How many.",
        "Parameters\n----------\nunit : string\n    In C.\ndigits : int, default 2\nrun_context\n    Ours.",
        ":param str unit: In\nC.\n:param run_context: Ours.",
        "@param unit: In C.\n@type unit: str",
    ],
)
def test_a_docstring_of_parameters_alone_keeps_the_text_that_stored_digests_cover(entries):
    assert documented(f"Go.\n\n\n  On.\n\n{entries}") == ("Go.\n\nOn.", "In C.")


ORDER = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"default": 4}}, "required": ["a"]}


def test_a_schema_stands_in_for_the_annotations():
    def order(a: "Unknown", b, context: RunContext):  # noqa: F821
        """Order.

        Args:
            a: How many.
            context: Ours.
        """

    signature = SchemaSignature(order, {"$ref": "#/$defs/order", "$defs": {"order": ORDER}})

    assert (signature.description, signature.context_names) == ("Order.\n\nArgs:\n    a: How many.", ["context"])
    assert signature.convert({"a": 1}) == {"a": 1, "b": 4}
    for arguments, message in [({"a": "1"}, "not of type"), ({"a": 1, "context": 2}, "context: no such parameter")]:
        with pytest.raises(ArgumentError, match=message):
            signature.check(arguments)


@pytest.mark.parametrize(
    ("function", "schema", "message"),
    [
        (subtract, {"type": "array"}, 'must be "object"'),
        (subtract, {"a": {"type": "integer"}}, 'under "properties"'),
        (subtract, {"properties": {"a": {"type": "int"}}}, r"at \$.properties.a.type"),
        (subtract, {"properties": {"a": {"$ref": "#/$defs/gone"}}}, "leads to nothing"),
        (subtract, {"properties": {"a": {}}}, "needs 'a'"),
        (subtract, {"anyOf": [ORDER, {"required": ["b"]}]}, "needs 'a'"),
        (subtract, {**ORDER, "additionalProperties": {}}, r"needs \*\*kwargs"),
        (lambda a: a, ORDER, "no parameter 'b'"),
        (functools.partial(subtract, b=1), ORDER, "'b' is filled already"),
    ],
)
def test_a_schema_that_is_flawed_or_does_not_fit_its_function_is_refused(function, schema, message):
    with pytest.raises(ConfigurationError, match=message):
        SchemaSignature(function, schema)
