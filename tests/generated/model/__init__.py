"""The right result of a program, computed with no actors, tape or concurrency, and nothing from teamtape."""

from generated.model.sessions import World
from generated.program import Outcome, Program


def expected(program: Program) -> list[Outcome]:
    world = World(program)
    return [world.perform(action) for action in program.actions]
