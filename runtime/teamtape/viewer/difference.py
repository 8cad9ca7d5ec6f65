"""The difference between two texts."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

# Chinese and Japanese put no spaces between words, so each of their characters stands alone.
_WORDS = re.compile(r"\d+(?:[.,]\d+)+|[^\W\u2e80-\u9fff\uf900-\ufaff]+|\s+|.", re.DOTALL)
_LINE_ENDS = re.compile(r"(?<=\n)")
_SENTENCE_ENDS = re.compile(r"(?<=[.!?] )|(?<=[。！？])")
_MOST_PIECES = 2000
"""Matching takes quadratic time, so a longer text is matched by lines or sentences, and only their changes by words."""


class Piece(NamedTuple):
    before: str
    after: str


def difference(before: str, after: str) -> list[Piece]:
    """The two texts, cut so that each piece is either the same in both or changed."""
    return [Piece(before, after)] if before == after else _joined(_cut(before, after, (_LINE_ENDS, _SENTENCE_ENDS)))


def _cut(before: str, after: str, ends: tuple[re.Pattern[str], ...]) -> list[Piece]:
    if before == after:
        return [Piece(before, after)] if before else []
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    if pieces := _matched(old, new):
        return pieces
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    start, end = "".join(old[:head]), "".join(old[len(old) - tail :])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    middle = _matched(old, new) or _by_parts("".join(old), "".join(new), ends)
    return [piece for piece in (Piece(start, start), *middle, Piece(end, end)) if any(piece)]


def _shared_start(old: list[str], new: list[str]) -> int:
    return next((place for place, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _by_parts(before: str, after: str, ends: tuple[re.Pattern[str], ...]) -> list[Piece]:
    if not ends or not (parts := _matched(ends[0].split(before), ends[0].split(after))):
        return [Piece(before, after)]
    return [piece for part in parts for piece in _cut(*part, ends[1:])]


def _matched(old: list[str], new: list[str]) -> list[Piece] | None:
    if max(len(old), len(new)) > _MOST_PIECES:
        return None
    changes = SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes()
    return [Piece("".join(old[a:b]), "".join(new[c:d])) for _, a, b, c, d in changes]


def _joined(pieces: list[Piece]) -> list[Piece]:
    """A lone space or character that happens to match would only chop one change into two."""
    joined: list[Piece] = []
    for piece in pieces:
        if piece.before != piece.after and len(joined) > 1 and len(joined[-1].before) == 1:
            between, earlier = joined.pop(), joined.pop()
            piece = Piece(earlier.before + between.before + piece.before, earlier.after + between.after + piece.after)
        joined.append(piece)
    return joined
