from pydantic import Field

from teamtape.schema.base import Record


class Location(Record):
    """Where a tape is kept."""

    kind: str
    target: str = Field(repr=False)
    """A path, or an address that may hold a password."""
    table: str = "teamtape"
    retry_seconds: float = 30
