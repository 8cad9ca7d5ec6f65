"""Storing a new evaluation's rows, or making sure that a known name still means the same evaluation."""

import json
import logging
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from teamtape.engine.spec import SpecTree
from teamtape.evaluation.cases import Cases
from teamtape.evaluation.definition import Parts, changes, parts_of
from teamtape.evaluation.rows import column_key
from teamtape.schema.base import Json
from teamtape.schema.errors import Advice, ConfigurationError
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import Case, Heading

_PAGE = 1000
_EXAMPLES = 3
_PYTHON = "{}.{}".format(*sys.version_info)


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """An evaluation as the caller describes it now."""

    name: str
    team: str
    tree: SpecTree
    parts: Parts
    terms: dict[str, Json]
    """The arguments that shape its answers, by name."""
    repeats: int
    scorers: dict[str, str]
    regenerated_from: str | None = None
    reused_from: str | None = None
    accept_changes: bool = False

    def setup(self) -> dict[str, Json]:
        setup: dict[str, Json] = json.loads(json.dumps({"parts": self.parts, "terms": self.terms, "python": _PYTHON}))
        return setup


async def enrol(db: Db, proposal: Proposal, cases: Cases) -> bool:
    """Whether the evaluation existed before. A refused proposal changes nothing."""
    now, key = time.time(), secrets.token_hex(6)
    fields = {name: value for name, value in vars(proposal).items() if name in Heading.model_fields}
    stored = await evaluations.create(
        db, Heading(**fields, key=key, created_at=now, updated_at=now, setup=proposal.setup())
    )
    known = 0
    if existed := stored.key != key:
        _check_setup(stored, proposal)
        known = await _check_rows(db, stored, cases)
        await evaluations.revise(
            db, stored.key, scorers=proposal.scorers, repeats=proposal.repeats, setup=proposal.setup()
        )
    for page in cases.pages(_PAGE) if known < cases.count else ():
        await evaluations.add_cases(db, stored.key, page)
    return existed


def _refusal(stored: Heading, what: str, more: str = "") -> ConfigurationError:
    """`more` is further advice, in which `{accept}` stands for the way to accept changes."""
    reuse = "" if stored.regenerated_from else ", with {reuse} to pay only for what changed"
    advice = f"Give this one a new name{reuse}.{more}"
    in_python = advice.format(reuse=f"reuse={stored.name!r}", accept="accept_changes=True")
    at_terminal = advice.format(reuse=f"--reuse {stored.name!r}", accept="--accept-changes")
    problem = f"The evaluation {stored.name!r} cannot go on, because {what}."
    return ConfigurationError(problem, advice=Advice(in_python, at_terminal))


def _check_setup(stored: Heading, proposal: Proposal) -> None:
    if stored.regenerated_from != proposal.regenerated_from:
        origin = f"regenerating {stored.regenerated_from!r}" if stored.regenerated_from else "evaluate()"
        raise ConfigurationError(f"The name {stored.name!r} is taken by an evaluation made by {origin}.")
    if stored.team != proposal.team:
        raise _refusal(stored, f"it is of {stored.team!r}, and this is {proposal.team!r}")
    then, now = stored.setup["terms"], proposal.setup()["terms"]
    found = [f"{name} was {then.get(name)!r} and is now {now[name]!r}" for name in now if then.get(name) != now[name]]
    if proposal.repeats < stored.repeats:
        found.append(f"it has {stored.repeats} repeats, which can be raised but not lowered")
    if found:
        raise _refusal(stored, "; ".join(found), " To go on with the old one, give the arguments that it had.")
    if not proposal.accept_changes and (found := list(changes(stored.setup["parts"], proposal.parts))):
        if not any(changes(stored.setup["parts"], parts_of(proposal.tree, format_1=True))):
            logging.getLogger("teamtape").warning(
                "The evaluation %r began when models were sent only part of a tool's docstring. "
                "Its remaining items get all of it.",
                stored.name,
            )
            return
        advice = " If its answers so far still hold for this team, pass {accept}."
        if (python := stored.setup["python"]) != _PYTHON:
            advice += f" It began on Python {python}, whose code looks different from that of {_PYTHON}."
        raise _refusal(stored, f"the team has changed: {'; '.join(found)}", advice)


async def _check_rows(db: Db, stored: Heading, cases: Cases) -> int:
    """The number of stored rows, all of which are among the cases, unchanged."""
    position, wrong = 0, 0
    examples: list[str] = []
    while page := await evaluations.read_cases(db, stored.key, after=position, limit=_PAGE):
        position = page[-1][0]
        for _, old in page:
            if (new := cases.find(old.id)) != old and (change := _change(old, new, cases)):
                wrong += 1
                examples += [change] if wrong <= _EXAMPLES else []
    if wrong:
        more = f"; and {wrong - _EXAMPLES:,} more" if wrong > _EXAMPLES else ""
        raise _refusal(stored, f"the data set has changed: {'; '.join(examples)}{more}")
    return position


def _change(old: Case, new: Case | None, cases: Cases) -> str | None:
    if new is None:
        return f"the row {old.id!r}, whose input was {json.loads(old.input)!r:.60}, was edited or removed"
    if differing := list(_differing(old, new)):
        place = cases.place(new.id)
        return f"the row {new.id!r}{f' ({place})' if place else ''} has another {differing[0]}"
    return None


def _differing(old: Case, new: Case) -> Iterator[str]:
    """The order of keys, and the spelling of columns' names, make no difference."""
    for role, before, after in zip(("input", "target", "session_state"), old[1:4], new[1:4], strict=True):
        if json.loads(before) != json.loads(after):
            yield role
    then, now = ({column_key(name): value for name, value in json.loads(case.data).items()} for case in (old, new))
    yield from (f"value for {name!r}" for name in then | now if then.get(name) != now.get(name))
