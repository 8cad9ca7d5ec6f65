"""Protocols decide who acts next, what each member sees, and when to stop. See docs/protocols.md."""

from teamtape.protocols.context import Context
from teamtape.protocols.coordinate import Coordinate
from teamtape.protocols.failure import Retry
from teamtape.protocols.hierarchical import Hierarchical
from teamtape.protocols.interface import Abort, Ask, Finish, Protocol, Refuse, Roster, Route, View
from teamtape.protocols.sequential import Sequential
from teamtape.schema.chat import ToolSpec
from teamtape.schema.steps import SELF, SUPERVISOR, Move, Step

__all__ = [
    "SELF",
    "SUPERVISOR",
    "Abort",
    "Ask",
    "Context",
    "Coordinate",
    "Finish",
    "Hierarchical",
    "Move",
    "Protocol",
    "Refuse",
    "Retry",
    "Roster",
    "Route",
    "Sequential",
    "Step",
    "ToolSpec",
    "View",
]
