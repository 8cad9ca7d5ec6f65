"""Protocols decide who acts next, what each member sees, and when to stop. See docs/protocols.md."""

from teamtape.protocols.coordinate import Coordinate
from teamtape.protocols.interface import Abort, Ask, Finish, Protocol, Refuse, Roster, Route, View
from teamtape.schema.chat import ToolSpec
from teamtape.schema.steps import SELF, SUPERVISOR, Move, Step

__all__ = [
    "SELF",
    "SUPERVISOR",
    "Abort",
    "Ask",
    "Coordinate",
    "Finish",
    "Move",
    "Protocol",
    "Refuse",
    "Roster",
    "Route",
    "Step",
    "ToolSpec",
    "View",
]
