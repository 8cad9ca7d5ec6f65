"""Models that follow a script, and recorded runs, for tests and examples that need no key."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names
from teamtape.testing.scripted_model import ScriptedModel, call

if TYPE_CHECKING:
    from teamtape.evaluation.replaying import areplay, replay
    from teamtape.testing.server import ModelServer

__all__ = ["ModelServer", "ScriptedModel", "areplay", "call", "replay"]

# Every actor that unpickles a ScriptedModel imports this package, and has no use for a web server.
__getattr__, _ = lazy_names(__name__)
