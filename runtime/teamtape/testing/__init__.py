"""Models that follow a script, for tests and examples that need no key."""

from typing import TYPE_CHECKING, Any

from teamtape.testing.script import call
from teamtape.testing.scripted_model import ScriptedModel

if TYPE_CHECKING:
    from teamtape.testing.server import ModelServer

__all__ = ["ModelServer", "ScriptedModel", "call"]


def __getattr__(name: str) -> Any:
    # Every actor that unpickles a ScriptedModel imports this package, and has no use for a web server.
    if name == "ModelServer":
        from teamtape.testing.server import ModelServer

        return ModelServer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
