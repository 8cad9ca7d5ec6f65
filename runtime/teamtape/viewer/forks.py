"""Two runs side by side: by default a fork and its source."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from teamtape.core.forks import source_of
from teamtape.core.report import output_of
from teamtape.schema.base import Json
from teamtape.schema.outputs import RunOutput, TeamRunOutput
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import NotFound, Query, shown
from teamtape.viewer.summaries import Found, find_run, summary
from teamtape.viewer.timeline import placed_activities, timeline_of

# Chinese and Japanese put no spaces between words, so each of their characters stands alone.
_WORDS = re.compile(r"\d+(?:[.,]\d+)+|[^\W\u2e80-\u9fff\uf900-\ufaff]+|\s+|.", re.DOTALL)
_MOST_PIECES = 2000
"""Matching takes quadratic time, so longer texts are compared line by line, and still longer ones not at all."""


class Piece(NamedTuple):
    before: str
    after: str


async def diff_view(tapes: Tapes, query: Query) -> Json:
    second = await find_run(tapes, query.text("id"), query.optional("session"))
    fork = second.replay.top.fork
    if (other := query.optional("against") or (fork.source or fork.base if fork else None)) is None:
        raise NotFound("This run is no fork, so it has no source to be compared with.")
    in_same_session = source_of(fork) is not None and not query.optional("against")
    first = await find_run(tapes, other, second.session.session_id if in_same_session else None)
    before, after = output_of(first.replay), output_of(second.replay)
    return {
        "sides": [await _side(tapes, first, before), await _side(tapes, second, after)],
        "answer": difference(shown(before.content) or "", shown(after.content) or ""),
        "members": _members(before, after),
    }


async def _side(tapes: Tapes, found: Found, output: RunOutput) -> Json:
    about = await summary(tapes, found, output)
    return about | {"timeline": timeline_of(found.replay, placed_activities(found.replay), about["status"])}


def _members(before: RunOutput, after: RunOutput) -> list[Json]:
    """Each member's last word in the two runs."""
    old, new = _last_words(before), _last_words(after)
    return [
        {
            "name": name,
            "asked": [name in old, name in new],
            "reused": name in new and new[name].parent_run_id != after.run_id,
            "pieces": difference(_said(old.get(name)), _said(new.get(name))),
        }
        for name in old | new
    ]


def _last_words(run: RunOutput) -> dict[str, RunOutput]:
    return {member.name: member for member in run.member_responses} if isinstance(run, TeamRunOutput) else {}


def _said(member: RunOutput | None) -> str:
    if member is None:
        return ""
    return shown(member.content) or "" if member.error is None else f"Error: {member.error}"


def difference(before: str, after: str) -> list[Piece]:
    """The two texts, cut so that each piece is either the same in both or changed."""
    if before == after:
        return [Piece(before, after)]
    for old, new in (_WORDS.findall(before), _WORDS.findall(after)), (before.splitlines(True), after.splitlines(True)):
        if max(len(old), len(new)) <= _MOST_PIECES:
            changes = SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes()
            return _joined([Piece("".join(old[a:b]), "".join(new[c:d])) for _, a, b, c, d in changes])
    return [Piece(before, after)]


def _joined(pieces: list[Piece]) -> list[Piece]:
    """A lone space or character that happens to match would only chop one change into two."""
    joined: list[Piece] = []
    for piece in pieces:
        if piece.before != piece.after and len(joined) > 1 and len(joined[-1].before) == 1:
            between, earlier = joined.pop(), joined.pop()
            piece = Piece(earlier.before + between.before + piece.before, earlier.after + between.after + piece.after)
        joined.append(piece)
    return joined
