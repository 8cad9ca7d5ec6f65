"""A local page that shows what teams did, why, and at what cost. It only reads."""

from teamtape.viewer.server import serve, viewing

__all__ = ["serve", "viewing"]
