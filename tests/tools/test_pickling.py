"""Tools are built in one process and called in another."""

import json
import os
import subprocess
import sys

MODULE = """
import threading
from teamtape.tools import tool

LOCK = threading.Lock()  # This cannot be pickled, so whatever uses it must travel by name.

@tool(idempotent=True)
def decorated(n: int):
    with LOCK:
        return n + 1

def plain(n: int):
    with LOCK:
        return n + 2

class Till:
    @tool
    def method(self, n: int):
        with LOCK:
            return n + 3
"""

DRIVER = """
from __future__ import annotations
import dataclasses, enum, functools, sys
from pydantic import BaseModel
from ray import cloudpickle
from teamtape.tools import RunContext, as_tools, tool
import shop

@tool(timeout=3)
def annotated(n: Count, context: RunContext, order: Order | None = None):
    return 5 if n is Count.one and context.user_id == "ada" and "a" in {"a", "b", "c"} else None

class Count(enum.IntEnum):
    one = 1

class Order(BaseModel):
    count: Count

@dataclasses.dataclass
class Adder:
    amount: int

    def add(self, n: int):
        return Order(count=n).count + self.amount

@tool
def recursive(n: int):
    return recursive(n - 1) if n else 7

tools = as_tools([shop.decorated, shop.plain, shop.Till().method, annotated, Adder(5).add, recursive])
sys.stdout.buffer.write(cloudpickle.dumps([(each, each.fingerprint()) for each in tools]))
"""

ACTOR = """
import asyncio, json, pickle, sys
from teamtape.tools import RunContext

print(json.dumps({
    tool.name: [asyncio.run(tool.call(tool.check('{"n": 1}'), RunContext(user_id="ada"))), tool.fingerprint() == before]
    for tool, before in pickle.load(sys.stdin.buffer)
}))
"""


def test_tools_from_a_script_or_a_module_work_and_keep_their_fingerprint_in_another_process(tmp_path):
    for name, source in {"shop": MODULE, "driver": DRIVER, "actor": ACTOR}.items():
        (tmp_path / f"{name}.py").write_text(source)

    def run(script, seed, given=b""):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, script], cwd=tmp_path, env=environment, input=given)

    results = json.loads(run("actor.py", "2", run("driver.py", "1")))
    expected = {"decorated": 2, "plain": 3, "method": 4, "annotated": 5, "add": 6, "recursive": 7}
    assert results == {name: [result, True] for name, result in expected.items()}
