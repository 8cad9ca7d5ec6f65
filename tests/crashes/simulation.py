"""One run through one schedule of faults, checked against the same run without them."""

import asyncio
import itertools
import logging
import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

from crashes.simulated_world import PROCESS, VirtualLoop, World
from protocols.cases import CASES, QUESTION
from teamtape import RunContext, RunStatus, Sequential, SqliteDb, Team, blocking, tool
from teamtape.core.replay import ReplayedRuns
from teamtape.core.reuse import request_digest
from teamtape.schema.messages import ReadRun
from teamtape.testing import ScriptedModel

SHAPES = [*CASES, "parallel", "nested"]
ACTORS = ["session", "team", "researcher", "writer", "reviewer", "supervisor"]
FAULTS = [*ACTORS, "everything", "stall"]
STALL_SECONDS = 14


@dataclass(frozen=True)
class Schedule:
    shape: str
    idempotent: bool = False
    faults: tuple = ()
    """Pairs of a boundary's number and what happens there."""
    noise: float = 0
    """The chance that a batch of mail is late, and that it comes twice."""
    seed: int = 0
    shapes = SHAPES

    def trial(self):
        return Trial(self)

    @classmethod
    def at_random(cls, seed):
        chance = random.Random(seed)
        shape = chance.choice(cls.shapes)
        boundaries = len(baseline(shape, cls).boundaries)
        faults = [(chance.randrange(boundaries + 5), chance.choice(FAULTS)) for _ in range(chance.randint(1, 3))]
        return cls(shape, chance.random() < 0.5, tuple(faults), chance.choice([0, 0.05, 0.3]), seed)


@dataclass
class Outcome:
    answer: object = None
    calls: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    boundaries: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    actors: set = field(default_factory=set)
    pauses: int = 0
    committed: Counter = field(default_factory=Counter)


class Trial:
    current = None

    def __init__(self, schedule):
        self.schedule, self.outcome = schedule, Outcome()
        self.expected = baseline(schedule.shape, type(schedule)) if schedule.faults or schedule.noise else None
        self.team = self.make_team()
        self.stalled = False

    def make_team(self):
        return team_of(self.schedule.shape, self.schedule.idempotent)

    def result_of(self, requirement):
        return "cloudy"

    def boundary(self, kind):
        number = len(self.outcome.boundaries)
        self.outcome.boundaries.append((kind, asyncio.get_running_loop().time()))
        site = self.world.sites[-1]
        for fault in [fault for at, fault in self.schedule.faults if at == number]:
            if fault == "everything":
                site.crash_all()
            elif fault == "stall":
                site.stall(STALL_SECONDS)
                self.stalled = True
                self.trouble.set()
            else:
                site.crash(fault)

    async def step(self, kind):
        self.boundary(kind)
        await self.world.delay()

    def check(self, holds, problem):
        if not holds:
            self.outcome.problems.append(problem)

    async def model_call(self, request):
        name, committed = request_digest({}, request), self.world.committed
        self.outcome.calls.append((name, PROCESS.get()))
        self.check(committed["granted"] >= len(self.outcome.calls), "a model was called before its grant was stored")
        # A stalled owner may hold a grant from before, which makes its call one that was in flight.
        if self.expected and not self.stalled:
            wanted = sum(each == name for each, _ in self.expected.calls)
            self.check(committed[name] < wanted, "a committed model call was repeated")
        await self.step("model call")

    async def effect(self, key):
        self.check(self.world.committed["tool_started"] > len(self.outcome.effects), "a tool ran before its intent")
        await self.step("before effect")
        self.outcome.effects.append(key)
        await self.step("after effect")

    def site(self):
        site = self.world.sites[-1]
        return site if site.driver.alive and site.moving.is_set() else self.world.new_site()

    async def call(self, make):
        """Make a call as a service would that is restarted when it dies, and failed over when it stalls."""
        while True:
            site = self.site()
            self.trouble.clear()
            calling = site.driver.run(make())
            trouble = asyncio.create_task(self.trouble.wait())
            await asyncio.wait([calling, trouble], return_when=asyncio.FIRST_COMPLETED)
            trouble.cancel()
            if calling.done() and not calling.cancelled():
                return calling.result()
            self.left_waiting.append(calling)

    async def finish(self, make):
        run = await self.call(make)
        while run.status is RunStatus.paused:
            self.outcome.pauses += 1
            self.check(not self.schedule.idempotent, "it paused, though its tools are idempotent")
            # A person looks at the outside world once things have settled, and says what happened.
            await asyncio.sleep(2 * STALL_SECONDS)
            for requirement in run.requirements:
                happened = requirement.idempotency_key in self.outcome.effects
                requirement.provide_result(self.result_of(requirement)) if happened else requirement.confirm()
            run = await self.call(lambda run=run: self.team.acontinue_run(run))
        return run

    async def converse(self):
        run = await self.finish(lambda: self.team.arun(QUESTION, run_id="r"))
        return (run.status, run.content, [(step.member, step.output) for step in run.steps])

    async def play(self):
        schedule, self.trouble, self.left_waiting = self.schedule, asyncio.Event(), []
        self.world = World(random.Random(schedule.seed), schedule.noise, self.boundary)
        self.world.new_site()
        self.outcome.answer = await self.converse()
        if schedule.faults or schedule.noise:
            await asyncio.sleep(3 * STALL_SECONDS)  # Whoever was stalled wakes up, and late mail arrives.
        for calling in self.left_waiting:
            self.check(calling.done(), "a caller was left waiting")
            self.check(not calling.done() or calling.cancelled() or calling.result(), "a caller got nothing")
        self.outcome.committed = self.world.committed
        self.outcome.actors = set(self.world.sites[0].processes)

    def compare_effects(self):
        outcome, expected = self.outcome, self.expected
        self.check(len(set(outcome.effects)) == len(expected.effects), "an effect was lost, or happened twice anew")
        self.check(
            self.schedule.idempotent or len(outcome.effects) == len(set(outcome.effects)), "an effect happened twice"
        )

    def compare(self):
        outcome, expected = self.outcome, self.expected
        self.check(outcome.answer == expected.answer, f"the answer differs: {outcome.answer}")
        self.compare_effects()
        wanted = Counter(name for name, _ in expected.calls)
        spared = Counter(name for name, process in outcome.calls if not process.harmed)
        self.check(spared <= wanted, "a process that never died paid for one call twice")
        self.check(self.world.committed["replied"] == len(expected.calls), "the tape holds another number of replies")


class Watched(ScriptedModel):
    async def respond(self, request, on_text=None):
        await Trial.current.model_call(request)
        return await super().respond(request, on_text)

    def describe(self):
        return {}


@cache
def team_of(shape, idempotent):
    @tool(idempotent=idempotent)
    async def look_up(city: str, run_context: RunContext) -> str:
        await Trial.current.effect(run_context.idempotency_key)
        return "cloudy"

    options = {"model": Watched, "tools": [look_up], "db": SqliteDb("simulated.db")}
    if shape == "parallel":
        team = CASES["broadcast"].build(**options | {"tools": [look_up, tool(look_up, name="check_again")]})
        team.members[1].tools = [look_up]
        return team
    if shape == "nested":
        inner = CASES["broadcast"].build(**options, name="inner")
        return Team([inner], protocol=Sequential(), summary_instructions="Sum up.", model=inner.model, db=inner.db)
    return CASES[shape].build(**options)


@cache
def baseline(shape, kind=Schedule):
    outcome = simulate(kind(shape))
    assert outcome.answer[0] is RunStatus.completed and outcome.effects and not outcome.problems, outcome
    return outcome


class _Errors(logging.Handler):
    def __init__(self, problems):
        super().__init__(logging.ERROR)
        self.problems = problems

    def emit(self, record):
        self.problems.append(f"logged: {self.format(record)}")


def simulate(schedule):
    trial, loop = schedule.trial(), VirtualLoop()
    Trial.current = trial
    random.seed(schedule.seed)  # The engine's jitter.

    async def client():
        return PROCESS.get().site.client

    async def ask_session_actor(request):
        return await (await client()).ask(request)

    async def replay(team, run_id, session_id, user_id):
        read = ReadRun(db=team.db._location, session_id=session_id, run_id=run_id)
        return ReplayedRuns((await ask_session_actor(read)).snapshot)

    logger, errors = logging.getLogger("teamtape"), _Errors(trial.outcome.problems)
    logger.addHandler(errors)
    with (
        mock.patch.object(blocking, "_at_home", lambda: True),
        mock.patch("teamtape.team.calls.current_client", client),
        mock.patch("teamtape.team.calls.read_run", replay),
        mock.patch("teamtape.team.runnable.ask_session_actor", ask_session_actor),
    ):
        try:
            loop.run_until_complete(asyncio.wait_for(trial.play(), 2000))
            if trial.expected:
                trial.compare()
        except Exception as error:
            trial.outcome.problems.append(f"raised {error!r}")
        finally:
            logger.removeHandler(errors)
            _end(trial, loop)
    return trial.outcome


def _end(trial, loop):
    trial.world.at_boundary = lambda kind: None
    for site in trial.world.sites:
        site.crash_all()
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
    loop.close()
    trial.world.sql.close()


def every_boundary(shape, kinds, every_part=True, schedule=Schedule):
    """Each part crashed at each boundary of these kinds."""
    clean = baseline(shape, schedule)
    numbers = [number for number, (kind, _) in enumerate(clean.boundaries) if kind in kinds]
    faults = [fault for fault in FAULTS if fault in clean.actors or fault not in ACTORS]
    pairs = itertools.product(numbers, faults) if every_part else zip(numbers, itertools.cycle(faults))
    for count, (number, fault) in enumerate(pairs):
        yield schedule(shape, idempotent=(count + number) % 3 == 0, faults=((number, fault),))


def failures(schedules):
    return [(schedule, problems) for schedule in schedules if (problems := simulate(schedule).problems)]
