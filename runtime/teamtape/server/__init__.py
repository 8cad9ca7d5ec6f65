"""Teams behind HTTP: an ASGI app with streams that resume, and deploys that lose no run."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.server.access import Caller as Caller
    from teamtape.server.app import create_app as create_app

__getattr__, __dir__ = lazy_names(__name__)
__all__ = __dir__()
