"""Protocols decide who acts next, what each member sees, and when to stop. See docs/protocols.md."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.protocols.broadcast import Broadcast as Broadcast
    from teamtape.protocols.context import Context as Context
    from teamtape.protocols.coordinate import Coordinate as Coordinate
    from teamtape.protocols.debate import Debate as Debate
    from teamtape.protocols.failure import Retry as Retry
    from teamtape.protocols.graph import END as END, Edge as Edge, Graph as Graph
    from teamtape.protocols.handoff import Handoff as Handoff
    from teamtape.protocols.hierarchical import Hierarchical as Hierarchical
    from teamtape.protocols.interface import (
        Abort as Abort,
        Ask as Ask,
        Finish as Finish,
        Moves as Moves,
        Protocol as Protocol,
        Refuse as Refuse,
        Roster as Roster,
        Route as Route,
        View as View,
    )
    from teamtape.protocols.router import Router as Router
    from teamtape.protocols.sequential import Sequential as Sequential
    from teamtape.protocols.tasks import Tasks as Tasks
    from teamtape.schema.chat import ToolSpec as ToolSpec
    from teamtape.schema.steps import SELF as SELF, SUPERVISOR as SUPERVISOR, Move as Move, Step as Step

__getattr__, __dir__ = lazy_names(__name__)
__all__ = __dir__()
