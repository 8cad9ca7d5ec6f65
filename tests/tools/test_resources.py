import asyncio
import contextlib
import functools
import threading

import pytest
from ray import cloudpickle

from teamtape.schema.errors import ConfigurationError
from teamtape.tools import Resource, ResourcePool
from teamtape.tools.resources import RunResources

OPENED = []


def connect(address):
    OPENED.append(address)
    yield address


def resource_for(address):
    return Resource(lambda: connect(address))


async def test_a_resource_built_again_for_each_request_is_opened_once():
    OPENED.clear()
    pool = ResourcePool()
    for address in ["a", "a", "b", "a"]:
        assert await RunResources(pool).resolve({"db": resource_for(address), "n": 1}) == {"db": address, "n": 1}
    await pool.close()
    assert OPENED == ["a", "b"]


def test_the_key_survives_pickling_and_tells_opaque_objects_apart():
    resource = Resource(functools.partial(contextlib.nullcontext, "a"))
    assert cloudpickle.loads(cloudpickle.dumps(resource)).key == resource.key
    assert len({resource_for(threading.Lock()).key for _ in range(20)}) == 20


async def test_it_opens_once_and_in_one_task_though_its_first_caller_is_cancelled():
    opening, may_open = asyncio.Event(), asyncio.Event()
    tasks = []

    async def open_pool():
        tasks.append(asyncio.current_task())
        opening.set()
        await may_open.wait()
        yield "pool"
        tasks.append(asyncio.current_task())

    pool = ResourcePool()
    first, *others = [asyncio.create_task(RunResources(pool).resolve({"db": Resource(open_pool)})) for _ in range(4)]
    await opening.wait()
    first.cancel()
    may_open.set()

    assert await asyncio.gather(*others) == [{"db": "pool"}] * 3
    await pool.close()
    entered, left = tasks
    assert entered is left


async def test_a_failed_open_is_tried_again():
    failures = [SystemExit(), OSError("down")]

    async def flaky():
        if failures:
            raise failures.pop()
        return contextlib.nullcontext("up")

    pool, dependencies = ResourcePool(), {"db": Resource(flaky)}
    for expected in (OSError, RuntimeError):
        with pytest.raises(expected):
            await RunResources(pool).resolve(dependencies)
    assert await RunResources(pool).resolve(dependencies) == {"db": "up"}
    await pool.close()


async def test_closing_goes_newest_first_and_past_a_failure(caplog):
    closed = []

    def manager(name):
        yield
        closed.append(name)
        raise OSError("password=hunter2")

    pool = ResourcePool()
    await RunResources(pool).resolve({name: Resource(functools.partial(manager, name)) for name in "ab"})
    await pool.close()
    assert closed == ["b", "a"]
    assert "OSError" in caplog.text
    assert "hunter2" not in caplog.text


async def test_mistaken_factories_are_explained():
    with pytest.raises(ConfigurationError, match=r"not Resource\(open_pool\(\)\)"):
        Resource(contextlib.contextmanager(connect)("a"))
    with pytest.raises(ConfigurationError, match="returned a dict"):
        await RunResources(ResourcePool()).resolve({"db": Resource(dict)})


async def test_only_so_many_resources_of_objects_made_for_one_request_stay_open():
    closed = []

    def manager(box):
        yield box
        closed.append(box)

    pool, kept = ResourcePool(in_driver=True), {"box": Resource(functools.partial(manager, ["kept"]))}
    await RunResources(pool).resolve(kept)
    for number in range(100):
        await (run := RunResources(pool)).resolve({"box": Resource(functools.partial(manager, [number]))})
        await run.close(None)
    assert closed == [[number] for number in range(35)]
    await pool.close()
