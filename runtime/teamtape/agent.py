from typing import Unpack

from teamtape.schema.names import refuse_unknown
from teamtape.schema.outputs import RunOutput
from teamtape.team.check import review
from teamtape.team.check_report import Report
from teamtape.team.options import Options
from teamtape.team.printing.responses import Printable


class Agent(Printable[RunOutput]):
    """A model with instructions and tools. It runs alone, or as a member of a team."""

    def __init__(self, **options: Unpack[Options]) -> None:
        refuse_unknown("Agent", options, Options.__annotations__)
        super().__init__("agent", **options)

    def check(self) -> Report:
        """Limits, the worst case, the log and the tools' safeguards. It needs no key, and starts no Ray."""
        return review(self)
