import functools
import sys
import threading
import types

import pytest

from teamtape.tools import fingerprint

SOURCE = """
import dataclasses, enum, functools, json, logging, re
from pydantic import BaseModel, Field

RATES = {"EUR": 1.1}
WORD = re.compile("a+")
UNUSED = "unused"
logger = logging.getLogger("shop")

class Size(enum.Enum):
    small = "S"

class Order(BaseModel):
    count: int = Field(ge=0)

@dataclasses.dataclass
class Till:
    fee: int = 5

    def total(self):
        return self.fee + 6

@functools.cache
def helper(n):
    return helper(n - 1) if n else [RATES[code] for code in {"EUR", "USD"}]

def make(factor):
    def price(order=None, extra=7):
        logger.info(json.dumps(helper(2)))  # a comment
        return factor * Till().total() * 8, Order, Size, WORD, taxes.vat()
    return price

price = make(9)
"""


def load(source, filename="shop.py", vat=20):
    taxes = types.ModuleType("taxes")
    taxes.__file__ = "taxes.py"
    exec(f"def vat(): return {vat}", vars(taxes))
    namespace = {"__name__": "__main__", "taxes": taxes}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["price"]


def test_moving_code_or_changing_what_it_does_not_use_changes_nothing():
    moved = "\n\n" + SOURCE.replace("a comment", "another").replace('"unused"', "0")
    assert fingerprint(load(moved, "elsewhere/store.py")) == fingerprint(load(SOURCE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("* 8", "* 80"), ("* 8", "+ 8"), ("extra=7", "extra=70"), ("make(9)", "make(90)"), ("1.1", "1.2")],
        *[("n - 1", "n - 2"), ("+ 6", "+ 60"), ("= 5", "= 50"), ("ge=0", "ge=1"), ('"S"', '"s"'), ("a+", "b+")],
    ],
)
def test_a_change_to_anything_it_reaches_counts(old, new):
    assert fingerprint(load(SOURCE.replace(old, new))) != fingerprint(load(SOURCE))


def test_a_function_reached_through_the_users_module_counts():
    assert fingerprint(load(SOURCE, vat=21)) != fingerprint(load(SOURCE))


class Account:
    __slots__ = ("balance",)

    def __init__(self, balance):
        self.balance = balance

    def read(self):
        return self.balance


def test_unlike_values_differ_and_equal_ones_do_not():
    def values():
        methods = [Account(1).read, Account(2).read, functools.partial(max, 1), functools.partial(min, 1)]
        return [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 23}, {12: 3}, 10**5000, int, list[int], *methods]

    digests = [fingerprint(value) for value in values()]
    assert len(set(digests)) == len(digests)
    assert digests == [fingerprint(value) for value in values()]
    assert fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2, "a": 1})


def test_describe_stands_in_for_an_objects_attributes():
    class Described:
        def __init__(self, id, key):
            self.id, self.key = id, key

        def describe(self):
            return {"id": self.id}

    assert fingerprint(Described("a", "k1")) == fingerprint(Described("a", "k2")) != fingerprint(Described("b", "k1"))


def test_opaque_objects_differ_only_by_identity():
    one, other = threading.Lock(), threading.Lock()
    assert fingerprint(one) == fingerprint(other)
    assert fingerprint(one, identity=True) == fingerprint(one, identity=True) != fingerprint(other, identity=True)


def test_cycles_and_deep_or_shared_data_end():
    def tangle(leaf):
        shared, deep = [leaf], []
        for _ in range(60):
            shared = [shared, shared]
        for _ in range(sys.getrecursionlimit() * 2):
            deep = [deep]
        whole = [shared, deep]
        whole.append(whole)
        return whole

    assert fingerprint(tangle(1)) == fingerprint(tangle(1)) != fingerprint(tangle(2))
