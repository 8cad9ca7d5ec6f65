"""A team taken apart into digests, so that a refusal to go on can say which part has changed."""

from collections.abc import Iterator, Mapping

from teamtape.core.structured import Form
from teamtape.engine.blueprint import Blueprint
from teamtape.engine.client import Lineup
from teamtape.schema.base import Json, digest
from teamtape.schema.events import read_definition
from teamtape.tools import fingerprint

Parts = dict[str, dict[str, str]]
"""For each member's path, the digest of each of its parts."""


def parts_of(lineup: Lineup, above: str = "") -> Parts:
    path = f"{above}{lineup.blueprint.name}"
    parts = {path: _own_parts(lineup.blueprint)}
    for member in lineup.members.values():
        parts |= parts_of(member, f"{path} > ")
    return parts


def _own_parts(blueprint: Blueprint) -> dict[str, str]:
    if blueprint.function is not None:
        return {"code": fingerprint(blueprint.function)}
    definition, roster = read_definition(blueprint.definition), blueprint.roster
    hooks = (blueprint.pre_hooks, blueprint.post_hooks, blueprint.tool_hooks)
    parts: dict[str, Json] = {
        "system prompt": definition.system,
        "model": definition.model,
        "summary_instructions": blueprint.summary_instructions,
        "session_state": blueprint.session_state,
        "limits": blueprint.limits.chosen(),
        "output_schema": blueprint.output_schema and Form.of(blueprint.output_schema).text,
        "hooks": any(hooks) and fingerprint(hooks),
        "protocol": definition.outline.protocol and fingerprint(blueprint.protocol),
        "order of members": list(definition.outline.members),
        "reviewer": roster.reviewer and [roster.reviewer, roster.require_approval],
    }
    parts |= {f"tool {name}": tool.fingerprint() for name, tool in blueprint.tools.items()}
    return {name: digest(value) for name, value in parts.items() if value}


def changes(then: Mapping[str, Mapping[str, str]], now: Parts) -> Iterator[str]:
    yield from (f"{path} is gone" for path in then if path not in now)
    yield from (f"{path} is new" for path in now if path not in then)
    for path in (path for path in now if path in then):
        old, new = then[path], now[path]
        differing = [part for part in {**old, **new} if old.get(part) != new.get(part)]
        if then.keys() != now.keys() and "order of members" in differing:
            differing.remove("order of members")
        if differing:
            yield f"{path} differs in its {', '.join(differing)}"
