"""Small data sets and teams for the evaluation tests."""

from teamtape import Team
from teamtape.evaluation import contains

TRAVEL = {"input": "question", "target": "sky", "id": "city", "scorers": [contains()]}


def cities(count):
    """The travel team says that every city is cloudy, so it is wrong about every fourth."""
    return [
        {
            "city": f"Town{number}",
            "question": f"What's the weather and population of Town{number}?",
            "sky": "cloudy" if number % 4 else "sunny",
        }
        for number in range(count)
    ]


def team_of(*members, db, **options):
    return Team(name="desk", members=list(members), protocol="sequential", db=db, **options)


def echo(brief):
    return brief.input


def same(run, target):
    return run.content == target


def words(*texts):
    return [{"input": text, "target": text} for text in texts]
