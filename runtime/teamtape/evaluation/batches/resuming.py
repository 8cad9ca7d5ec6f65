"""Storing a new evaluation's rows, or making sure that a known name still means the same evaluation."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from teamtape.engine.spec import Spec, SpecTree
from teamtape.evaluation.batches.fingerprints import exact_fingerprints, stable_fingerprints
from teamtape.evaluation.datasets.cases import Cases
from teamtape.evaluation.datasets.rows import column_key
from teamtape.schema.base import Json
from teamtape.schema.errors import Advice, ConfigurationError, logger
from teamtape.schema.events import read_definition
from teamtape.schema.masking import secrets_among
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import Case, Heading
from teamtape.team.specs import compaction_settings
from teamtape.tools import Tool

_EXAMPLES = 3
_PYTHON = "{}.{}".format(*sys.version_info)

Parts = dict[str, dict[str, str]]
"""For each member's path, the digest of each of its parts, so that a refusal can say which has changed."""


@dataclass
class Definition:
    """What must stay the same for an evaluation to go on."""

    tree: SpecTree
    terms: dict[str, Json]
    """The arguments that shape its answers."""
    others: dict[str, Any] = field(default_factory=dict)
    """Its simulated user and its environment."""

    @cached_property
    def found(self) -> Parts:
        """The state before anything has run. Batches that share their tools all read this before the first starts."""
        return self.state()

    def setup(self) -> dict[str, Json]:
        setup = {
            "parts": self.parts(),
            "states": [self.found],
            "terms": self.terms,
            "python": _PYTHON,
            "indexed": True,
        }
        return dict(json.loads(json.dumps(setup)))

    def parts(self, format_1: bool = False) -> Parts:
        """Without the variables that the code is seen to write to."""
        values = self._values()
        if format_1:
            values |= {key: value.as_in_format_1() for key, value in values.items() if isinstance(value, Tool)}
        return _by_path(stable_fingerprints(values))

    def state(self) -> Parts:
        """With all that the code can reach, as that is now."""
        values = {key: value for key, value in self._values().items() if key[1] != "model"}
        for path, spec in _paths(self.tree):
            plain = {name: value for name, value in spec.dependencies.items() if not any(secrets_among({name: value}))}
            values |= {(path, "dependencies"): plain} if plain else {}
        return _by_path(exact_fingerprints(values))

    def _values(self) -> dict[tuple[str, str], Any]:
        trees = [
            ("", self.tree),
            *((f"the {role} ", each) for role, each in self.others.items() if isinstance(each, SpecTree)),
        ]
        specs = [named for above, tree in trees for named in _paths(tree, above)]
        values = {(path, part): value for path, spec in specs for part, value in _parts(spec).items() if value}
        return values | {(f"the {role}", "code"): [each] for role, each in self.others.items() if callable(each)}


async def create_or_resume(
    db: Db, wanted: Heading, cases: Cases, definition: Definition, accept_changes: bool, judges: list[str]
) -> bool:
    """Whether the evaluation existed before. A refusal changes nothing."""
    stored, known = await evaluations.create(db, wanted), 0
    if existed := stored.key != wanted.key:
        _check_terms(stored, wanted)
        setup = wanted.setup | {"indexed": stored.setup.get("indexed", False)}
        if not accept_changes:
            _check_team(stored, wanted, definition)
            setup["states"] = stored.setup.get("states", setup["states"])
        known = await _check_rows(db, stored, cases)
        # Format 1 knew a judge by other code, so it cannot be told whether this is the same.
        keep = [] if "states" in stored.setup else [name for name in judges if name in stored.scorers]
        for name in keep:
            logger.warning(
                "%s keeps the verdicts that %s gave in an earlier release, even if it has changed.", stored.name, name
            )
        await evaluations.revise(db, stored.key, scorers=wanted.scorers, repeats=wanted.repeats, setup=setup, keep=keep)
    for page in cases.pages(evaluations.PAGE) if known < cases.count else ():
        await evaluations.add_cases(db, stored.key, page)
    return existed


async def note_state(db: Db, name: str, definition: Definition) -> None:
    """Tools fill caches and count calls. So the state that a pass leaves is as good as the one that the first found."""
    if (stored := next(iter(await evaluations.read_headings(db, [name])), None)) is None:
        return
    if (now := definition.state()) not in (states := stored.setup["states"]):
        await evaluations.revise(db, stored.key, scorers={}, setup=stored.setup | {"states": [states[0], now]})


def _refusal(stored: Heading, what: str, more: str = "") -> ConfigurationError:
    """`more` is further advice, in which `{accept}` stands for the way to accept changes."""
    reuse = "" if stored.regenerated_from else ", with {reuse} to pay only for what changed"
    advice = f"Give this one a new name{reuse}.{more}"
    sources = (
        ("reuse=True", "--reuse-all") if stored.part_of else (f"reuse={stored.name!r}", f"--reuse {stored.name!r}")
    )
    in_python = advice.format(reuse=sources[0], accept="accept_changes=True")
    at_terminal = advice.format(reuse=sources[1], accept="--accept-changes")
    whole = f"search {stored.part_of!r}" if stored.part_of else f"evaluation {stored.name!r}"
    problem = f"The {whole} cannot go on, because {what}."
    return ConfigurationError(problem, advice=Advice(in_python, at_terminal))


def _check_terms(stored: Heading, wanted: Heading) -> None:
    if stored.regenerated_from != wanted.regenerated_from:
        origin = f"regenerating {stored.regenerated_from!r}" if stored.regenerated_from else "evaluate()"
        raise ConfigurationError(f"The name {stored.name!r} is taken by an evaluation made by {origin}.")
    if stored.part_of != wanted.part_of:
        taker = f"a part of {stored.part_of!r}" if stored.part_of else "an evaluation"
        raise ConfigurationError(f"The name {stored.name!r} is taken by {taker}.")
    if stored.team != wanted.team:
        raise _refusal(stored, f"it is of {stored.team!r}, and this is {wanted.team!r}")
    then, now = stored.setup["terms"], wanted.setup["terms"]
    found = [f"{name} was {then.get(name)!r} and is now {now[name]!r}" for name in now if then.get(name) != now[name]]
    if wanted.repeats < stored.repeats:
        found.append(f"it has {stored.repeats} repeats, which can be raised but not lowered")
    if found:
        raise _refusal(stored, "; ".join(found), " To go on with the old one, give the arguments that it had.")


def _check_team(stored: Heading, wanted: Heading, definition: Definition) -> None:
    found = list(team_changes(stored.setup["parts"], wanted.setup["parts"]))
    if found and not any(team_changes(stored.setup["parts"], definition.parts(format_1=True))):
        began = "The evaluation %r began when models were sent only part of a tool's docstring."
        logger.warning(f"{began} Its remaining items get all of it.", stored.name)
        return
    states, [now] = stored.setup.get("states", ()), wanted.setup["states"]
    if not found and states and now not in states:
        found = [f"{change}, or in a variable that this reads" for change in team_changes(states[-1], now)]
    if found:
        advice = " If its answers so far still hold for this team, pass {accept}."
        if (python := stored.setup["python"]) != _PYTHON:
            advice += f" It began on Python {python}, whose code looks different from that of {_PYTHON}."
        raise _refusal(stored, f"the team has changed: {'; '.join(found)}", advice)


async def _check_rows(db: Db, stored: Heading, cases: Cases) -> int:
    """The number of stored rows, all of which are among the cases, unchanged."""
    count, wrong, examples = 0, 0, list[str]()
    async for old in evaluations.stored_cases(db, stored.key):
        count += 1
        if (new := cases.find(old.id)) != old and (change := _row_change(old, new, cases)):
            wrong += 1
            examples += [change] if wrong <= _EXAMPLES else []
    if wrong:
        more = f"; and {wrong - _EXAMPLES:,} more" if wrong > _EXAMPLES else ""
        raise _refusal(stored, f"the data set has changed: {'; '.join(examples)}{more}")
    return count


def _row_change(old: Case, new: Case | None, cases: Cases) -> str | None:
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


def _by_path(digests: dict[tuple[str, str], str]) -> Parts:
    parts: Parts = {}
    for (path, part), digest in digests.items():
        parts.setdefault(path, {})[part] = digest
    return parts


def _paths(tree: SpecTree, above: str = "") -> Iterator[tuple[str, Spec]]:
    yield (path := above + tree.spec.name), tree.spec
    for member in tree.members.values():
        yield from _paths(member, f"{path} > ")


def _parts(spec: Spec) -> dict[str, Any]:
    """These names are stored. Limits are among them since a run that one stopped is never run again."""
    if spec.function is not None:
        return {"code": [spec.function]} | ({"input_schema": spec.input_schema.text} if spec.input_schema else {})
    definition, roster = read_definition(spec.definition), spec.roster
    hooks = (spec.pre_hooks, spec.post_hooks, spec.tool_hooks)
    added = {
        "instructions": spec.instructions,
        "compaction": compaction_settings(spec),
        "max_tool_result_chars": definition.max_tool_result_chars,
    }
    return {
        **{name: value for name, value in added.items() if value},
        "system prompt": definition.system,
        "model": spec.model,
        "summary_instructions": spec.summary_instructions,
        "session_state": spec.session_state,
        "limits": spec.limits.chosen(),
        "output_schema": spec.output_schema and spec.output_schema.text,
        "hooks": any(hooks) and hooks,
        "protocol": definition.outline.protocol and [spec.protocol],
        "order of members": list(definition.outline.members),
        "reviewer": roster.reviewer and [roster.reviewer, roster.require_approval],
        **{f"tool {name}": tool for name, tool in spec.tools.items()},
    }


def team_changes(then: Parts, now: Parts) -> Iterator[str]:
    yield from (f"{path} is gone" for path in then if path not in now)
    yield from (f"{path} is new" for path in now if path not in then)
    for path in (path for path in now if path in then):
        old, new = then[path], now[path]
        differing = [part for part in old | new if old.get(part) != new.get(part)]
        if then.keys() != now.keys() and "order of members" in differing:
            differing.remove("order of members")
        if differing:
            yield f"{path} differs in its {', '.join(differing)}"
