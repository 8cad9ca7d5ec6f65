"""A team taken apart into digests, so that a refusal to go on can say which part has changed."""

from collections.abc import Iterator
from typing import Any

from teamtape.core.structured import OutputSchema
from teamtape.engine.spec import Spec, SpecTree
from teamtape.evaluation.stable_fingerprint import stable_fingerprints
from teamtape.schema.events import read_definition
from teamtape.tools import Tool

Parts = dict[str, dict[str, str]]
"""For each member's path, the digest of each of its parts."""


def parts_of(tree: SpecTree, format_1: bool = False) -> Parts:
    values = {(path, part): value for path, each in _paths(tree) for part, value in _parts(each).items() if value}
    if format_1:
        values |= {key: value.as_in_format_1() for key, value in values.items() if isinstance(value, Tool)}
    parts: Parts = {}
    for (path, part), digest in stable_fingerprints(values).items():
        parts.setdefault(path, {})[part] = digest
    return parts


def _paths(tree: SpecTree, above: str = "") -> Iterator[tuple[str, Spec]]:
    yield (path := above + tree.spec.name), tree.spec
    for member in tree.members.values():
        yield from _paths(member, f"{path} > ")


def _parts(spec: Spec) -> dict[str, Any]:
    """These names are stored. Limits are among them since a run that one stopped is never run again."""
    if spec.function is not None:
        return {"code": [spec.function]}
    definition, roster = read_definition(spec.definition), spec.roster
    hooks = (spec.pre_hooks, spec.post_hooks, spec.tool_hooks)
    return {
        "system prompt": definition.system,
        "model": spec.model,
        "summary_instructions": spec.summary_instructions,
        "session_state": spec.session_state,
        "limits": spec.limits.chosen(),
        "output_schema": spec.output_schema and OutputSchema.of(spec.output_schema).text,
        "hooks": any(hooks) and hooks,
        "protocol": definition.outline.protocol and [spec.protocol],
        "order of members": list(definition.outline.members),
        "reviewer": roster.reviewer and [roster.reviewer, roster.require_approval],
        **{f"tool {name}": tool for name, tool in spec.tools.items()},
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
