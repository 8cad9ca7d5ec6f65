import asyncio
import contextvars
import dataclasses
import datetime
import decimal
import functools
import http
import itertools
import json
import subprocess
import sys
import threading

import pytest
from pydantic import BaseModel

from teamtape.tools import call_by_name, call_user, conversion, declares, is_async, to_json, tool


async def echo(value):
    return value


class Echo:
    async def __call__(self, value):
        return value


@pytest.mark.parametrize(
    ("function", "awaits"),
    [(echo, True), (functools.partial(echo), True), (Echo(), True), (tool(echo), True), (lambda v: echo(v), False)],
)
async def test_every_kind_of_callable_gives_its_result(function, awaits):
    assert is_async(function) == awaits
    assert await call_user(function, 7) == 7


async def test_a_blocking_function_sees_context_variables_and_threads_are_reused():
    user = contextvars.ContextVar("user")
    user.set("ada")
    assert await call_user(user.get) == "ada"
    before = set(threading.enumerate())
    for _ in range(50):
        await call_user(user.get)
    assert set(threading.enumerate()) <= before


def test_a_thousand_blocked_tools_neither_starve_another_nor_block_exit():
    script = """
import asyncio, sys, threading
from teamtape.tools import call_user

async def main():
    blocked = [asyncio.create_task(call_user(threading.Event().wait)) for _ in range(1000)]
    print(await asyncio.create_task(call_user(threading.active_count)))

asyncio.run(main())
print(*{"mcp", "docstring_parser", "jsonschema", "ray"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split() == ["1002"]


@pytest.mark.parametrize("kind", [SystemExit, StopIteration, asyncio.CancelledError, BaseException])
async def test_exceptions_that_would_end_the_loop_become_ordinary(kind):
    def blocking():
        raise kind

    async def waiting():
        raise kind

    for function in (blocking, waiting):
        with pytest.raises(RuntimeError, match=kind.__name__):
            await call_user(function)


async def test_real_cancellation_passes_through():
    started = asyncio.Event()

    async def wait():
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(call_user(wait))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_function_is_given_only_what_it_declares():
    offered = {"a": 1, "b": 2}
    assert await call_by_name(lambda b, /, c=3: (b, c), offered) == (2, 3)
    assert await call_by_name(lambda **given: given, offered) == offered
    assert declares(echo, "value")
    assert not declares(echo, "row")


class Receipt(BaseModel):
    at: datetime.date
    data: bytes = b"ok"


@dataclasses.dataclass
class Basket:
    items: set[str]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Receipt(at=datetime.date(2030, 1, 2)), {"at": "2030-01-02", "data": "ok"}),
        (Receipt(at=datetime.date(2030, 1, 2), data=b"\xff"), {"at": "2030-01-02", "data": "/w=="}),
        (Basket({"b", "a"}), {"items": ["a", "b"]}),
        ({1: decimal.Decimal("1.10"), (1, 2): http.HTTPStatus.OK}, {"1": "1.10", "[1, 2]": 200}),
        ([float("nan"), float("-inf"), True], ["NaN", "-Infinity", True]),
        ((number for number in range(2)), [0, 1]),
        ("a\0\ud800", "a\ufffd\ufffd"),
        (ValueError("why"), "why"),
    ],
)
def test_results_become_json(value, expected):
    assert json.loads(json.dumps(to_json(value), allow_nan=False)) == expected


def test_endless_results_end(monkeypatch):
    loop = []
    loop.append(loop)
    assert to_json(loop) == ["<circular reference>"]
    monkeypatch.setattr(conversion, "MAX_ITEMS", 10)
    with pytest.raises(ValueError, match="more than 10 items"):
        to_json(itertools.count())
