"""A local page that shows what teams did, why, and at what cost. Unless it is given `Actions`, it only reads."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.viewer.actions import Actions as Actions
    from teamtape.viewer.server import serve as serve, viewing as viewing

__getattr__, __dir__ = lazy_names(__name__)
__all__ = __dir__()
