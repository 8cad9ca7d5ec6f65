import base64
import collections
import dataclasses
import datetime
import decimal
import io
import pathlib
import re
import sqlite3
import threading
import types
from typing import Any

import attrs
import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pytest
from pydantic import BaseModel, Field, field_serializer

from teamtape import Agent, Image, tool
from teamtape.testing import ScriptedModel, call
from teamtape.tools import to_json

Stop = collections.namedtuple("Stop", "town units")
SALES = pd.DataFrame({"town": ["Ghent", "Ghent", "Turku"], "year": [1, 2, 1], "units": [1, 2, 5]})


class Account:
    def __init__(self):
        self.owner, self.api_key, self._balance, self._pin = "Ada", "sk-1", 5, "1234"
        self.headers = {"Authorization": "Bearer sk-1", "Accept": "*/*"}

    @property
    def balance(self):
        return self._balance


class Slotted:
    __slots__ = ("_hidden", "unset", "x")

    def __init__(self):
        self.x = self._hidden = 1


class Money:
    cents = 150

    def __str__(self):
        return "1.50 EUR"


class Basket:
    def __len__(self):
        return 2

    def __iter__(self):
        return iter("ab")


@attrs.define
class Login:
    user: str
    pin: str = attrs.field(repr=False)


@dataclasses.dataclass
class Box:
    item: Any


class Report(BaseModel):
    body: Any = Field(serialization_alias="Body")
    cover: Image | None = None
    pages: int = 1

    @field_serializer("pages")
    def _in_words(self, pages):
        return f"{pages} page"


def query(sql, row_factory=None):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = row_factory
    return connection.execute(sql)


def written(text):
    buffer = io.StringIO()
    buffer.write(text)
    return buffer


def closed_file():
    with open(__file__) as file:
        return file


class Broken:
    def tolist(self):
        raise OSError("The device is gone.")


RESULTS = {
    "frame": (lambda: pd.DataFrame({"n": [2**60 + 1], "x": [0.5]}), [{"n": 2**60 + 1, "x": 0.5}]),
    "filtered": (lambda: SALES[SALES.units > 2][["town"]], [{"index": 2, "town": "Turku"}]),
    "empty": (lambda: SALES[:0], {"columns": ["town", "year", "units"], "rows": []}),
    "repeated column": (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, 2]]}),
    "missing": (
        lambda: pd.DataFrame({"at": [pd.NaT], "n": pd.array([pd.NA], "Int64"), "kind": pd.Categorical(["a"])}),
        [{"at": None, "n": None, "kind": "a"}],
    ),
    "two levels": (lambda: SALES[2:].groupby(["town", "year"]).units.sum(), [{"town": "Turku", "year": 1, "units": 5}]),
    "pivot": (
        lambda: SALES[2:].pivot(index="town", columns="year", values="units"),
        {"columns_by": ["year"], "table": [{"town": "Turku", "1": 5}]},
    ),
    "series": (
        lambda: [pd.Series([1]), SALES.units, SALES[["units"]].sum()],
        [[1], {"units": [1, 2, 5]}, {"units": 8}],
    ),
    "polars": (lambda: pl.DataFrame({"day": [datetime.date(2031, 4, 9)]}), [{"day": "2031-04-09"}]),
    "polars column": (lambda: pl.Series("n", range(99)), {"n": list(range(99))}),
    "times": (
        lambda: [np.array([["2031-04-09", "NaT"]], "datetime64[ns]"), np.array(5, "timedelta64[ns]")],
        [[["2031-04-09T00:00:00.000000000", None]], "5 nanoseconds"],
    ),
    "structured": (
        lambda: np.ma.array([(1, 2.5)], mask=[(0, 1)], dtype=[("id", int), ("kg", float)]),
        [{"id": 1, "kg": None}],
    ),
    "numbers": (lambda: [np.array(3), np.longdouble(1.5), np.ma.array([1, 2], mask=[0, 1])], [3, "1.5", [1, None]]),
    "cursor": (lambda: query("select 'Ghent' as town"), [{"town": "Ghent"}]),
    "row": (
        lambda: query("select 1 as id, 2 as id", sqlite3.Row).fetchone(),
        {"columns": ["id", "id"], "rows": [[1, 2]]},
    ),
    "named tuple": (lambda: Stop("Ghent", 1), {"town": "Ghent", "units": 1}),
    "object": (
        Account,
        {"owner": "Ada", "api_key": "***", "balance": 5, "headers": {"Authorization": "***", "Accept": "*/*"}},
    ),
    "other objects": (
        lambda: [Slotted(), Login("ada", "1234"), types.SimpleNamespace(a=1), Basket(), written("a,b")],
        [{"x": 1}, {"user": "ada", "pin": "***"}, {"a": 1}, ["a", "b"], "a,b"],
    ),
    "own text": (
        lambda: [Money(), decimal.Decimal("1.10"), pathlib.PurePosixPath("/a"), datetime.timedelta(hours=1), 1j],
        ["1.50 EUR", "1.10", "/a", "1:00:00", "1j"],
    ),
    "unknown to pydantic": (lambda: Report(body=pd.NaT), {"body": None, "cover": None, "pages": 1}),
    "in a model": (
        lambda: Report(body=Box([Stop("Ghent", 1), Slotted(), SALES[["year"]][:1]])),
        {
            "Body": {"item": [{"town": "Ghent", "units": 1}, {"x": 1}, [{"year": 1}]]},
            "cover": None,
            "pages": "1 page",
        },
    ),
}


@pytest.mark.parametrize("name", RESULTS)
def test_invariant_11_a_result_keeps_its_data_and_labels(name):
    make, expected = RESULTS[name]
    assert to_json(make()) == expected


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (object(), "object"),
        (query, "function"),
        (SALES.groupby("town"), "DataFrameGroupBy"),
        (closed_file(), "TextIOWrapper"),
        (Broken(), "Broken"),
        (Box(threading.Lock()), "lock"),
        (Report(body=threading.Event()), "Event"),
        (re.match("a+", "a" * 99), "Match"),
        (pl.LazyFrame({"a": [1]}), "LazyFrame"),
        (PIL.Image.new("L", (1, 1)), "Image"),
    ],
)
def test_invariant_11_an_object_without_data_is_refused_unless_it_is_only_stored(value, kind):
    with pytest.raises(ValueError, match=f"type {kind} cannot be shown"):
        to_json(value)
    assert to_json(value, lenient=True)


def test_what_is_stored_keeps_the_form_that_digests_cover():
    stored = [Stop("Ghent", 1), SALES.units, types.SimpleNamespace(a=1), pd.NaT, Slotted(), SALES[["year"]][:1]]
    assert to_json(stored, lenient=True) == [["Ghent", 1], [1, 2, 5], "namespace(a=1)", "NaT", {"x": 1}, [{"year": 1}]]


def test_objects_that_all_refer_to_each_other_end(monkeypatch):
    monkeypatch.setattr("teamtape.tools.conversion._MAX_OBJECTS", 100)
    people = [types.SimpleNamespace() for _ in range(20)]
    for person in people:
        person.friends = list(people)
    with pytest.raises(ValueError, match="more than 100 objects"):
        to_json(people)


def test_images_are_collected_from_any_depth():
    images, cover = [], Image(url="https://example.com/cover.png")

    result = to_json(Report(body=Box({"scan": PIL.Image.new("CMYK", (3, 2))}), cover=cover), attached=images)

    assert result == {"Body": {"item": {"scan": "[image 1]"}}, "cover": "[image 2]", "pages": "1 page"}
    assert PIL.Image.open(io.BytesIO(base64.b64decode(images[0].url.partition(",")[2]))).size == (3, 2)
    assert images[1:] == [cover]


def test_a_provided_result_is_converted_as_a_tools_own(runtime, db):
    class Item:
        def __init__(self, number):
            self.sku = f"item-{number}"

    def stock():
        return [Item(number) for number in range(2)]

    tools = [stock, tool(stock, name="ask", external_execution=True)]
    agent = Agent(model=ScriptedModel([[call("stock"), call("ask")], "Done."]), tools=tools, db=db)
    paused = agent.run("Count.")
    with pytest.raises(ValueError, match="type function"):
        paused.requirements[0].provide_result(stock)
    paused.requirements[0].provide_result(stock())

    shown = [message.content for message in agent.continue_run(paused).messages if message.role == "tool"]
    assert shown == ['[{"sku": "item-0"}, {"sku": "item-1"}]'] * 2
