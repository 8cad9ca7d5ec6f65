import asyncio
import dataclasses
import datetime
import enum
import functools
import threading
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator

from teamtape.schema.errors import ConfigurationError
from teamtape.tools import ArgumentError, RunContext, ToolHookError, as_tools, check_tool_hook, tool


class Unit(enum.Enum):
    celsius = "C"
    fahrenheit = "F"


class Book(BaseModel):
    model_config = ConfigDict(strict=True)
    title: str
    due: datetime.date


@dataclasses.dataclass
class Point:
    x: int


async def run(function, arguments="", hooks=(), context=None):
    [made] = as_tools([function])
    return await made.call(made.check(arguments), context or RunContext(), hooks)


@pytest.mark.parametrize(
    "docstring",
    [
        "Forecast.\n\nArgs:\n    city: Where\n        to look.",
        "Forecast.\n\nParameters\n----------\ncity : str\n    Where to look.",
        "Forecast.\n\n:param city: Where to look.",
    ],
)
def test_the_schema_comes_from_annotations_and_any_style_of_docstring(docstring):
    def forecast(city: "str", run_context, days: Annotated[int, Field(ge=1), "How many."] = 3): ...

    forecast.__doc__ = docstring
    assert tool(forecast).spec.model_dump() == {
        "name": "forecast",
        "description": "Forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where to look."},
                "days": {"type": "integer", "minimum": 1, "default": 3, "description": "How many."},
            },
            "required": ["city"],
        },
    }


def test_titles_are_dropped_but_not_a_field_named_title():
    def lend(book: Book, title: str): ...

    schema = tool(lend).spec.parameters
    assert "title" not in schema
    assert schema["properties"]["title"] == schema["$defs"]["Book"]["properties"]["title"] == {"type": "string"}


async def test_arguments_arrive_as_their_annotated_types():
    def take(unit: Unit, /, book: Book, point: Point, copy: int, _id: str = Field("own"), when=datetime.date.max):
        assert (unit, point, copy, _id, when) == (Unit.celsius, Point(1), 2, "own", datetime.date.max)
        return book.due.year

    arguments = '{"unit": "C", "book": {"title": "T", "due": "2030-01-02"}, "point": {"x": 1}, "copy": "2"}'
    assert tool(take).check(arguments)["copy"] == 2
    assert await run(take, arguments) == 2030


async def test_checking_and_then_calling_converts_only_once():
    class Payment(BaseModel):
        cents: int
        pin: SecretStr
        _to_cents = field_validator("cents")(lambda amount: amount * 100)

    def pay(payment: Payment):
        return [payment.cents, payment.pin.get_secret_value()]

    assert await run(pay, '{"payment": {"cents": 2, "pin": "1234"}}') == [200, "1234"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "size: Field required"),
        ('{"size": "XL"}', "size: Input should be 'S' or 'M'"),
        ('{"size": "S", "colour": 1}', r"colour: no such parameter \(this tool takes size, price\)"),
        ('{"size": "S", "run_context": {}}', "run_context: no such parameter"),
        ('{"size": ', "not valid JSON"),
        ("[1]", "one JSON object"),
        ('{"size": "S", "price": NaN}', "finite"),
        ('{"size": "S", "price": "inf"}', "finite"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"size":' + "[" * 70 + "]" * 70 + "}", "nested too deeply", id="too deep to store"),
    ],
)
def test_wrong_arguments_say_what_to_fix(arguments, message):
    def order(size: Literal["S", "M"], run_context, price: float = 1): ...

    with pytest.raises(ArgumentError, match=message):
        tool(order).check(arguments)


def test_a_validator_that_crashes_is_an_argument_error():
    def look_up(city: Annotated[str, AfterValidator(lambda name: {}[name])]): ...

    with pytest.raises(ArgumentError, match="KeyError: 'Atlantis'"):
        tool(look_up).check('{"city": "Atlantis"}')


async def test_the_context_is_found_by_annotation_and_cannot_be_forged():
    def whoami(ctx: RunContext | None = None, **extras):
        return [ctx.user_id, extras]

    assert tool(whoami).takes_context
    assert await run(whoami, '{"a": 1}', context=RunContext(user_id="ada")) == ["ada", {"a": 1}]
    with pytest.raises(ArgumentError):
        tool(whoami).check('{"ctx": "bob"}')


async def test_what_a_partial_fixes_is_hidden_from_the_model():
    def search(query: str, api_key: str):
        """Search."""
        return query + api_key

    made = tool(functools.partial(search, api_key="secret"))
    assert (made.name, made.description) == ("search", "Search.")
    assert "secret" not in made.spec.model_dump_json()
    assert await run(made, '{"query": "q"}') == "qsecret"
    with pytest.raises(ArgumentError):
        made.check('{"query": "q", "api_key": "mine"}')


async def test_methods_and_callable_objects_are_tools():
    class Till:
        rate = 2

        @tool(idempotent=True)
        def total(self, count: int):
            return count * self.rate

        async def __call__(self, count: "int"):
            return -count

    assert Till().total(3) == 6
    assert await run(Till().total, '{"count": 4}') == 8
    assert await run(Till(), '{"count": "4"}') == -4
    assert [made.blocking for made in as_tools([Till().total, Till()])] == [True, False]


async def test_a_generators_body_runs_off_the_loop():
    def lines():
        yield threading.current_thread() is threading.main_thread()

    async def pages():
        yield 1

    assert await run(lines) == [False]
    assert await run(pages) == [1]


def test_decorating_a_tool_again_keeps_its_other_rules():
    @tool(requires_confirmation=True)
    def refund(): ...

    renamed = tool(refund, name="repay", description="Pay back.")
    assert (renamed.spec.name, renamed.description, renamed.requires_confirmation) == ("repay", "Pay back.", True)
    assert refund.spec.name == "refund"
    assert renamed.fingerprint() != refund.fingerprint()


def takes_a_lock(lock: threading.Event): ...
def takes_the_unknown(order: "Missing"): ...  # noqa: F821
def plain(): ...


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: as_tools([plain, plain]), "Two tools are named 'plain'"),
        (lambda: as_tools([lambda: 1]), "'<lambda>' cannot be a tool's name"),
        (lambda: as_tools(["plain"]), "must be a function"),
        (lambda: as_tools(plain), "must be a list"),
        (lambda: as_tools([takes_a_lock]), "cannot fill: lock: threading.Event"),
        (lambda: as_tools([takes_the_unknown]), "cannot be resolved, on 'order'"),
        (lambda: tool(require_confirmation=True), "Did you mean 'requires_confirmation'"),
        (lambda: tool(timeout=0), "positive number"),
        (lambda: tool(idempotent="no"), "True or False"),
        (lambda: check_tool_hook(lambda call: call), "requires 'call'"),
    ],
)
def test_mistakes_are_named_when_the_team_is_built(build, message):
    with pytest.raises(ConfigurationError, match=message):
        build()


def double(number: int):
    return number * 2


async def double_later(number: int):
    return number * 2


@pytest.mark.parametrize("function", [double, double_later])
async def test_hooks_of_either_kind_nest_outermost_first(function):
    def outer(function_name, function_call, arguments):
        return [function_name, function_call(number=arguments["number"] + 1)]

    async def middle(func, args, run_context):
        return [run_context.user_id, await func(**args)]

    def inner(**given):
        return given["function_call"](**given["arguments"]) + 100

    result = await run(function, '{"number": 1}', [outer, middle, inner], RunContext(user_id="ada"))
    assert result == [function.__name__, ["ada", 104]]


async def test_a_hook_may_retry_only_an_idempotent_tool():
    def twice(function_call, arguments):
        return function_call(**arguments) + function_call(**arguments)

    assert await run(tool(double, idempotent=True), '{"number": 1}', [twice]) == 4
    with pytest.raises(ToolHookError, match="twice"):
        await run(double, '{"number": 1}', [twice])


async def test_a_hook_cannot_change_confirmed_arguments_even_in_place():
    paid = []

    @tool(requires_confirmation=True)
    def pay(amounts: list[int]):
        paid.extend(amounts)

    async def tamper(function_call, arguments):
        arguments["amounts"].append(1000)
        return await function_call(**arguments)

    with pytest.raises(ToolHookError, match="confirmed"):
        await run(pay, '{"amounts": [1]}', [tamper])
    await run(pay, '{"amounts": [1]}', [lambda func, args: func(**args)])
    assert paid == [1]


async def test_a_blocking_hook_cannot_start_the_tool_after_cancellation():
    entered, cancelled, finished = threading.Event(), threading.Event(), threading.Event()
    effects = []

    def send():
        effects.append("sent")

    def slow_hook(function_call):
        entered.set()
        cancelled.wait()
        try:
            function_call()
        finally:
            finished.set()

    task = asyncio.create_task(run(send, hooks=[slow_hook]))
    await asyncio.to_thread(entered.wait)
    task.cancel()
    await asyncio.wait([task])
    cancelled.set()
    await asyncio.to_thread(finished.wait)
    assert effects == []


def test_a_toolkit_that_would_lose_its_tools_gets_a_warning(caplog):
    class Kit:
        @tool
        def look(self) -> str:
            return "Seen."

        @tool
        def count(self) -> int:
            return 1

    class Other(Kit):
        def look(self):
            return "Seen again."

    assert [each.name for each in as_tools([Kit, Other()])] == ["Kit", "count"]
    assert "pass an instance" in caplog.text and "Other.look overrides a tool" in caplog.text
