"""The real engine on a clock, a network and a disk that a seed controls. There are no threads, so a seed replays."""

import asyncio
import contextvars
import itertools
import json
import selectors
import sqlite3
from collections import Counter

from teamtape.engine.platform import Settings
from teamtape.mail.sender import Unreachable
from teamtape.session.group_commit import GroupCommit
from teamtape.stores import formats, sql
from teamtape_actors import actor_class
from teamtape_actors.client import Client
from teamtape_actors.session import SessionActor

PROCESS = contextvars.ContextVar("process", default=None)
RESTART_SECONDS = 2


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where another loop would sleep, this one moves its clock."""

    def __init__(self):
        self.now = 0.0
        loop = self

        class Skipping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "Deadlock: nothing is left that could happen."
                loop.now += timeout
                return []

        super().__init__(Skipping())
        self.set_task_factory(self._task)

    def time(self):
        return self.now

    def _task(self, loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        context = options.get("context")
        if process := PROCESS.get() if context is None else context.get(PROCESS):
            process.adopt(task)
        return task


class Process:
    """One incarnation of an actor or a driver, and the engine's `Platform` as that incarnation sees it."""

    generation = 0

    def __init__(self, site, address):
        self.site, self.address, self.alive, self.tasks = site, address, True, {}
        self.harmed = False

    def adopt(self, task):
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        if not self.alive:
            task.cancel()

    def run(self, coroutine):
        return start(coroutine, self)

    def kill(self):
        self.alive, self.harmed = False, True
        for task in list(self.tasks):
            task.cancel()

    async def exchange(self, address, sender, token, number, mail):
        if not self.alive:
            raise asyncio.CancelledError
        # Mail that has left is the network's, and may arrive after its sender's death.
        reply = await asyncio.shield(start(self.site.carry(address, sender, token, number, mail)))
        if reply is None:
            raise Unreachable("lost")
        return reply

    def pack(self, value):
        self.site.world.packed.append(value)
        return str(len(self.site.world.packed) - 1)

    def unpack(self, text):
        return self.site.world.packed[int(text)]

    async def offload(self, function, *arguments):
        return function(*arguments)

    async def place(self, request):
        return (self.site.start(request.name if request.role == "member" else request.role, request.role),)

    async def spawn(self, role, like):
        return self.site.start(f"isolated {next(self.site.numbers)}", role)

    async def retire(self, address):
        self.site.processes.pop(address).kill()


def start(coroutine, process=None):
    context = contextvars.Context()
    context.run(PROCESS.set, process)
    return asyncio.get_running_loop().create_task(coroutine, context=context)


class Site:
    """A driver and its actors."""

    def __init__(self, world):
        self.world, self.processes, self.numbers = world, {}, itertools.count()
        self.driver = Process(self, "driver")
        self.client = Client(self.driver, Settings())
        self.moving = asyncio.Event()
        self.moving.set()

    def start(self, address, role):
        if self.driver.alive and not (address in self.processes and self.processes[address].alive):
            process = self.processes[address] = Process(self, address)
            process.role, world = role, self.world
            process.actor = (
                SessionActor(
                    open_tape=lambda location: GroupCommit(location, world.connect, asyncio.get_running_loop().time)
                )
                if address == "session"
                else actor_class(role)(lambda actor: process)
            )
            process.actor.mailbox.context.run(PROCESS.set, process)
        return address

    def crash(self, address):
        if process := self.processes.get(address):
            process.kill()
            asyncio.get_running_loop().call_later(
                RESTART_SECONDS, self.start, address, process.role, context=contextvars.Context()
            )

    def crash_all(self):
        for process in [self.driver, *self.processes.values()]:
            process.kill()

    def stall(self, seconds):
        self.moving.clear()
        for process in self.processes.values():
            process.harmed = True
        asyncio.get_running_loop().call_later(seconds, self.moving.set)

    async def travel(self):
        await self.world.delay()
        await self.moving.wait()

    async def carry(self, address, sender, token, number, mail):
        await self.travel()
        if (target := self.processes.get(address)) is None or not target.alive:
            return None
        chance, noise = self.world.chance, self.world.noise
        if len(mail) > 2 and chance.random() < noise:
            start(self.repeat(target, sender, token, mail))
        call = target.run(target.actor.mailbox.exchange(sender, token, number, mail))
        await asyncio.wait([call])
        await self.travel()
        return None if call.cancelled() or chance.random() < noise / 4 else call.result()

    async def repeat(self, target, sender, token, mail):
        await asyncio.sleep(self.world.chance.choice([0, 0.01, 0.1, 3]))
        await self.travel()
        target.run(target.actor.mailbox.exchange(sender, token, -1, mail))


class World:
    """The database, which outlives every site."""

    def __init__(self, chance, noise, at_boundary):
        self.chance, self.noise, self.at_boundary = chance, noise, at_boundary
        self.packed, self.sites = [], []
        self.committed = Counter()  # Events by kind, and replies by their request.
        self.sql = sqlite3.connect(":memory:", isolation_level=None)
        for statement in formats.migrations("sqlite", 0):
            self.sql.execute(statement.replace("{t}", "t"))

    def new_site(self):
        self.sites.append(Site(self))
        return self.sites[-1]

    async def delay(self):
        slow = self.chance.random() < self.noise
        await asyncio.sleep(self.chance.uniform(0, 0.5) if slow else self.chance.uniform(0.001, 0.002))

    async def connect(self, location, write):
        return Connection(self)


class Connection(sql.Connection):
    """Nothing suspends between `begin` and `commit`, so one in-memory connection can serve every session actor."""

    def __init__(self, world):
        self.world, self.events, self.open = world, [], False

    async def begin(self, write, locks=()):
        await self.world.delay()
        self.world.sql.execute("BEGIN")
        self.events, self.open = [], True

    async def fetch(self, statement, values=()):
        return self.world.sql.execute(statement.replace("{t}", "t"), values).fetchall()

    async def execute_many(self, statement, rows):
        self.world.sql.executemany(statement.replace("{t}", "t"), rows)
        if "_events" in statement:
            self.events += [event for row in rows for event in json.loads(row[-1])]

    async def commit(self):
        world, process = self.world, PROCESS.get()
        if self.events:
            world.at_boundary("before commit")
        self.open = False
        if process and not process.alive:
            world.sql.execute("ROLLBACK")
        else:
            world.sql.execute("COMMIT")
            world.committed.update(event["t"] for event in self.events)
            world.committed.update(event["request"] for event in self.events if event["t"] == "replied")
            if self.events:
                world.at_boundary("after commit")
        await asyncio.sleep(0)

    async def close(self):
        if self.open:
            self.world.sql.execute("ROLLBACK")
            self.open = False

    def is_current(self):
        return True
