"""A run, with its answer, timeline, decisions and budgets, and two runs side by side."""

import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from starlette.exceptions import HTTPException

from teamtape.core.budget import Account
from teamtape.core.forks import source_of
from teamtape.core.ids import path_and_ancestors, split_id
from teamtape.core.replay import ReplayedRuns, children, family
from teamtape.core.report import output_of
from teamtape.core.state import RunState, StepState
from teamtape.schema.base import Json
from teamtape.schema.limits import Limits
from teamtape.schema.outputs import Requirement, RunOutput, TeamRunOutput
from teamtape.schema.steps import SELF, SUPERVISOR, Step
from teamtape.stores.reading import Found
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import Query, shown, snippet
from teamtape.viewer.sessions import find_run, read_turns, summary
from teamtape.viewer.timeline import Placed, placed_activities, timeline_of

# Chinese and Japanese put no spaces between words, so each of their characters stands alone.
_WORDS = re.compile(r"\d+(?:[.,]\d+)+|[^\W\u2e80-\u9fff\uf900-\ufaff]+|\s+|.", re.DOTALL)
_MOST_PIECES = 2000
"""Matching takes quadratic time, so longer texts are compared line by line, and still longer ones not at all."""


async def run_view(tapes: Tapes, query: Query) -> Json:
    session, row, replay = found = await find_run(tapes, query.text("id"), query.optional("session"))
    output, placed = output_of(replay), placed_activities(replay)
    about = await summary(tapes, found, output)
    return about | {
        "protocol": replay.top.definition.outline.protocol,
        "input": shown(output.input),
        "answer": shown(output.content),
        "partial": shown(output.partial),
        "error": output.error,
        "state": shown(output.session_state or None),
        "requirements": [_requirement(each) for each in output.requirements],
        "timeline": timeline_of(replay, placed, about["status"]),
        "decisions": list(_decisions(replay, replay.top, _bars_of_steps(placed))),
        "budgets": _budgets(replay),
        "attempts": (await read_turns(tapes, session, row.turn, row.turn))[0],
    }


def _requirement(requirement: Requirement) -> Json:
    about = requirement.model_dump(include={"id", "kind", "member", "tool_name", "reason"})
    return about | {"arguments": shown(requirement.tool_args)}


def _bars_of_steps(placed: list[Placed]) -> dict[object, str]:
    """The bar that stands for each member's run, by its id; for each reply, by its identity; and for a step's latest
    attempt that gave no reply, by run and step."""
    bars: dict[object, str] = {}
    for _, activity, _ in placed:
        if activity.kind == "run":
            bars[activity.run_id] = activity.id
        elif activity.replied:
            bars[id(activity.replied)] = activity.id
        elif activity.kind == "model":
            bars[activity.run_id, activity.step] = activity.id
    return bars


def _decisions(
    replay: ReplayedRuns, run: RunState, bars: dict[object, str], above: tuple[int, ...] = ()
) -> Iterator[Json]:
    """A run's asks, refusals and stops. A nested team's follow the ask that started it."""
    members = {step.id: child for step, child in children(replay, run)}
    for step in output_of(replay, run).steps:
        path = (*above, step.id)
        about = _decision(run, step) | {"depth": len(above), "path": path, "key": f"{step.kind} {path}"}
        if step.kind == "ask":
            about |= _result(run, run.steps[step.id], members.get(step.id), bars)
            about["reused"] = split_id(run.steps[step.id].origin.run_id)[0] != replay.top.run_id
        yield about
        if (child := members.get(step.id)) and child.definition.outline.kind == "team":
            yield from _decisions(replay, child, bars, path)


def _decision(run: RunState, step: Step) -> dict[str, Json]:
    plain = step.model_dump(include={"id", "kind", "reason", "round", "done", "verdict"})
    return plain | {
        "member": run.name if step.member == SELF else step.member,
        "decided_by": run.name if step.decided_by == SELF else step.decided_by,
        "supervises": step.member == SUPERVISOR,
        **{name: snippet(getattr(step, name)) for name in ("task", "feedback", "output", "error")},
        "moves": [move.name for move in step.moves],
    }


def _result(run: RunState, step: StepState, child: RunState | None, bars: dict[object, str]) -> dict[str, Json]:
    key = child.run_id if child else id(step.exchanges[-1].replied) if step.exchanges else (run.run_id, step.id)
    return {"bar": bars.get(key), "corrected": bool(step.result and step.result.corrected)}


def _budgets(replay: ReplayedRuns) -> list[Json]:
    """The run's limits, and those that its members set themselves, with the use that the engine counted."""
    top = replay.top
    # The index forgets a run's accounts once it completes, so they are added up again.
    accounts: defaultdict[str, Account] = defaultdict(Account)
    for row in replay.rows[top.run_id]:
        for event in row.events:
            amounts = accounts[row.path].charge(event)
            for holder in path_and_ancestors(row.path):
                accounts[holder].add(amounts)
    own = [run for run in family(replay, top) if split_id(run.run_id)[0] == top.run_id]
    return [_budget(run, accounts[run.path]) for run in own if run is top or run.terms.limits]


def _budget(run: RunState, account: Account) -> Json:
    limits, used = run.terms.limits, account.spent | {"max_rounds": run.round, "timeout_seconds": run.duration}
    names = [name for name in Limits.model_fields if name in limits or (not run.path and used.get(name))]
    return {
        "member": run.name if run.path else None,
        "limits": [{"name": name, "limit": limits.get(name), "used": used.get(name, 0)} for name in names],
    }


class Piece(NamedTuple):
    before: str
    after: str


async def diff_view(tapes: Tapes, query: Query) -> Json:
    """By default, a fork and its source."""
    second = await find_run(tapes, query.text("id"), query.optional("session"))
    fork = second.replay.top.fork
    if (other := query.optional("against") or (fork.source or fork.base if fork else None)) is None:
        raise HTTPException(404, "This run is no fork, so it has no source to be compared with.")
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
