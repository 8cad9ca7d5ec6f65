"""Making a request that is too long fit, at the least loss."""

from bisect import bisect_left
from collections.abc import Callable

from teamtape.core.clipping import FEWEST_CHARS
from teamtape.schema.history import Shortening

Size = Callable[[int, Shortening | None], int]
"""The request's tokens, without so many of its oldest turns, and shortened so."""

SHORTEST = Shortening(max_chars=FEWEST_CHARS, dialogue_only=True)
_RECENT_TURNS = 3


def fit(size: Size, turns: int, tokens: int) -> tuple[int, Shortening | None]:
    """How many turns to leave out, and how to shorten the rest. It may still be too long, if nothing more can go.

    A text that takes more than a quarter of the room is cut before any turn goes, and is cut further to keep the
    latest few. So one large turn does not push out all the others.
    """
    all_but_recent = max(0, turns - _RECENT_TURNS)
    plain = size(all_but_recent, Shortening(max_chars=FEWEST_CHARS)) > tokens

    def longest(dropped: int, most: int) -> Shortening | None:
        """The highest cap on a text with which it fits."""
        caps = range(FEWEST_CHARS, max(most, FEWEST_CHARS) + 1)
        over = bisect_left(caps, True, key=lambda cap: size(dropped, shortening(cap)) > tokens)
        return shortening(caps[over - 1]) if over else None

    def shortening(cap: int | None) -> Shortening:
        return Shortening(max_chars=cap, dialogue_only=plain)

    least = longest(all_but_recent, tokens) or shortening(FEWEST_CHARS)
    dropped = bisect_left(range(turns), True, key=lambda dropped: size(dropped, least) <= tokens)
    for whole in (None, shortening(None)):
        if size(dropped, whole) <= tokens:
            return dropped, whole
    return dropped, longest(dropped, tokens * 4) or SHORTEST
