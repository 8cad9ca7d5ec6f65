from typing import Unpack

from teamtape.schema.outputs import RunOutput
from teamtape.team.agno import check_keywords
from teamtape.team.options import Options
from teamtape.team.runnable import Runnable


class Agent(Runnable[RunOutput]):
    """A model with instructions and tools. It runs alone, or as a member of a team."""

    def __init__(self, **options: Unpack[Options]) -> None:
        check_keywords("Agent", options, Options.__annotations__)
        super().__init__(**options)
