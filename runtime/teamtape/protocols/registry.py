"""Protocols by name."""

from enum import StrEnum
from typing import Any

from teamtape.protocols.broadcast import Broadcast
from teamtape.protocols.coordinate import Coordinate
from teamtape.protocols.debate import Debate
from teamtape.protocols.graph import Graph
from teamtape.protocols.handoff import Handoff
from teamtape.protocols.hierarchical import Hierarchical
from teamtape.protocols.interface import Protocol
from teamtape.protocols.router import Router
from teamtape.protocols.sequential import Sequential
from teamtape.protocols.tasks import Tasks
from teamtape.schema.errors import ConfigurationError, nearest

_KINDS = (Coordinate, Sequential, Hierarchical, Router, Broadcast, Tasks, Handoff, Graph, Debate)
BUILT_IN: dict[str, type[Protocol]] = {kind.name: kind for kind in _KINDS}


class TeamMode(StrEnum):
    """The protocols that agno also has, for `mode=`."""

    coordinate = "coordinate"
    route = "route"
    broadcast = "broadcast"
    tasks = "tasks"


def as_protocol(given: Any) -> Any:
    """A protocol, from a protocol or from a built-in one's name in any letter case."""
    if isinstance(given, str):
        name = given.strip().lower()
        if name not in BUILT_IN:
            raise ConfigurationError(f"There is no protocol {given!r}. {nearest(name, BUILT_IN)}")
        return BUILT_IN[name]()
    if isinstance(given, type) and hasattr(given, "decide"):
        raise ConfigurationError(f"protocol takes an instance: write {given.__name__}(), with the parentheses.")
    if not callable(getattr(given, "decide", None)):
        raise ConfigurationError(f"A protocol is a name, or an object with a decide(view) method, and not {given!r}.")
    return given


def protocol_name(protocol: Any) -> str:
    return str(getattr(protocol, "name", "") or type(protocol).__name__)
