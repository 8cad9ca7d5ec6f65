"""A team taken apart into digests, so that a refusal to go on can say which part has changed."""

from collections.abc import Iterator
from typing import Any

from teamtape.core.structured import Form
from teamtape.engine.blueprint import Blueprint
from teamtape.engine.client import Lineup
from teamtape.evaluation.lasting import lasting_fingerprints
from teamtape.schema.events import read_definition
from teamtape.tools import Tool

Parts = dict[str, dict[str, str]]
"""For each member's path, the digest of each of its parts."""


def parts_of(lineup: Lineup, format_1: bool = False) -> Parts:
    values = {(path, part): value for path, each in _paths(lineup) for part, value in _parts(each).items() if value}
    if format_1:
        values |= {key: value.as_in_format_1() for key, value in values.items() if isinstance(value, Tool)}
    parts: Parts = {}
    for (path, part), digest in lasting_fingerprints(values).items():
        parts.setdefault(path, {})[part] = digest
    return parts


def _paths(lineup: Lineup, above: str = "") -> Iterator[tuple[str, Blueprint]]:
    yield (path := above + lineup.blueprint.name), lineup.blueprint
    for member in lineup.members.values():
        yield from _paths(member, f"{path} > ")


def _parts(blueprint: Blueprint) -> dict[str, Any]:
    """These names are stored. Limits are among them since a run that one stopped is never run again."""
    if blueprint.function is not None:
        return {"code": [blueprint.function]}
    definition, roster = read_definition(blueprint.definition), blueprint.roster
    hooks = (blueprint.pre_hooks, blueprint.post_hooks, blueprint.tool_hooks)
    return {
        "system prompt": definition.system,
        "model": blueprint.model,
        "summary_instructions": blueprint.summary_instructions,
        "session_state": blueprint.session_state,
        "limits": blueprint.limits.chosen(),
        "output_schema": blueprint.output_schema and Form.of(blueprint.output_schema).text,
        "hooks": any(hooks) and hooks,
        "protocol": definition.outline.protocol and [blueprint.protocol],
        "order of members": list(definition.outline.members),
        "reviewer": roster.reviewer and [roster.reviewer, roster.require_approval],
        **{f"tool {name}": tool for name, tool in blueprint.tools.items()},
    }


def changes(then: Parts, now: Parts) -> Iterator[str]:
    yield from (f"{path} is gone" for path in then if path not in now)
    yield from (f"{path} is new" for path in now if path not in then)
    for path in (path for path in now if path in then):
        old, new = then[path], now[path]
        differing = [part for part in old | new if old.get(part) != new.get(part)]
        if then.keys() != now.keys() and "order of members" in differing:
            differing.remove("order of members")
        if differing:
            yield f"{path} differs in its {', '.join(differing)}"
