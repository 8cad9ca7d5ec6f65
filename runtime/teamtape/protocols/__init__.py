"""Protocols decide who acts next, what each member sees, and when to stop. See docs/protocols.md."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.protocols.broadcast import Broadcast
    from teamtape.protocols.context import Context
    from teamtape.protocols.coordinate import Coordinate
    from teamtape.protocols.debate import Debate
    from teamtape.protocols.edges import END, Edge
    from teamtape.protocols.failure import Retry
    from teamtape.protocols.graph import Graph
    from teamtape.protocols.handoff import Handoff
    from teamtape.protocols.hierarchical import Hierarchical
    from teamtape.protocols.interface import Abort, Ask, Finish, Moves, Protocol, Refuse, Roster, Route, View
    from teamtape.protocols.router import Router
    from teamtape.protocols.sequential import Sequential
    from teamtape.protocols.tasks import Tasks
    from teamtape.schema.chat import ToolSpec
    from teamtape.schema.steps import SELF, SUPERVISOR, Move, Step

_HOMES = {
    ".broadcast": "Broadcast",
    ".context": "Context",
    ".coordinate": "Coordinate",
    ".debate": "Debate",
    ".edges": "END Edge",
    ".failure": "Retry",
    ".graph": "Graph",
    ".handoff": "Handoff",
    ".hierarchical": "Hierarchical",
    ".interface": "Abort Ask Finish Moves Protocol Refuse Roster Route View",
    ".router": "Router",
    ".sequential": "Sequential",
    ".tasks": "Tasks",
    "..schema.chat": "ToolSpec",
    "..schema.steps": "SELF SUPERVISOR Move Step",
}

__all__ = [
    "END",
    "SELF",
    "SUPERVISOR",
    "Abort",
    "Ask",
    "Broadcast",
    "Context",
    "Coordinate",
    "Debate",
    "Edge",
    "Finish",
    "Graph",
    "Handoff",
    "Hierarchical",
    "Move",
    "Moves",
    "Protocol",
    "Refuse",
    "Retry",
    "Roster",
    "Route",
    "Router",
    "Sequential",
    "Step",
    "Tasks",
    "ToolSpec",
    "View",
]

__getattr__, __dir__ = lazy_names(__name__, _HOMES)
