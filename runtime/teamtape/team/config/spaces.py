"""A search's candidates, from a file of overrides. A path such as `members.writer.model` starts at the key `team`."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from teamtape.team.config.nodes import Node, folded, repeated, same_name, suggestion
from teamtape.team.config.reading import read_file

Overrides = dict[str, Node]
"""Values by path. Each keeps its own file and line, so a fault in it is reported there."""

_MOST = 999
"""With the baseline, as many as a search takes."""


def read_space(path: str | os.PathLike[str]) -> list[Overrides]:
    """A mapping gives every combination of its lists. A list, or the key `candidates`, gives each candidate whole."""
    root = read_file(path, "space", "a setting and its values, as in protocol: [coordinate, sequential]")
    if root.get("candidates"):
        root = root.fields(["candidates"], dict.fromkeys(root.entries(), "Move it into each candidate."))["candidates"]
        root = replace(root, value=root.items())
    if isinstance(root.value, list):
        count, found = len(root.value), (replace(each, key="a candidate").entries() for each in root.value)
    else:
        axes = dict[str, Node]()
        for axis in _axes(root, ""):
            if axes.setdefault(axis.key, axis) is not axis:
                raise repeated(axis, axes[axis.key])
        lists = [each.items() for each in axes.values()]
        count = math.prod(map(len, lists)) if lists else 0
        found = (dict(zip(axes, values, strict=True)) for values in itertools.product(*lists))
    if not 0 < count <= _MOST:
        raise root.error(f"the space has {count:,} candidates, and must have from 1 to {_MOST}.")
    return list(found)


def _axes(node: Node, above: str) -> Iterator[Node]:
    """Nested keys make a path too, which is how TOML reads one."""
    for key, each in node.entries().items():
        each = replace(each, key=above + key)
        if isinstance(each.value, dict) and each.value:
            yield from _axes(each, f"{each.key}.")
        elif not each.value and isinstance(each.value, dict | list | None):
            raise each.error(f"{each.key} needs a list of one or more values.")
        else:
            yield each


def overridden(root: Node, overrides: Overrides) -> Node:
    """The team's file with these values. Whether a last key is one of ours is found when the team is built."""
    # A whole value goes in before a part of it.
    for path in sorted(overrides, key=lambda path: path.count(".")):
        words, value = path.split("."), replace(overrides[path], key=path)
        if not all(map(str.strip, words)):
            raise value.error(f"{path!r} is not a path. Write keys and names between dots: members.writer.model")
        words = words if folded(words[0]) in ("team", "models") else ["team", *words]
        if [*map(folded, words[:2])] in (["team"], ["team", "db"]):
            raise value.error(f"{path} cannot be varied, since all candidates share one db.")
        root = _put(root, words, value)
    return root


def _put(node: Node, words: list[str], value: Node) -> Node:
    if not words:
        return replace(value, key=node.key)
    if folded(node.key) == "members" and not isinstance(node.value, str):
        return _put_in_members(node, words, value)
    if folded(node.key) == "protocol" and isinstance(node.value, str):
        node = replace(node, value={"name": node}, written=None)
    if not isinstance(node.value, dict | None):
        advice = " Vary the model under models, as in models.NAME.temperature." * (folded(node.key) == "model")
        raise value.error(f"{value.key} names nothing: {node.key} has no keys in {node.file}.{advice}")
    entries = node.entries()
    key, rest = _split(words, entries)
    if key is None and folded(node.key) == "models":
        raise value.error(f"{value.key} names nothing: there is no model {words[0]!r}. {suggestion(words[0], entries)}")
    inner = entries[key] if key else Node(None, value.file, value.line, words[0])
    return replace(node, value=entries | {key or words[0]: _put(inner, rest, value)}, written=None)


def _put_in_members(node: Node, words: list[str], value: Node) -> Node:
    members = list(node.items())
    places = {own.word(): n for n, each in enumerate(members) if (own := each.get("name") or each.get("id"))}
    name, rest = _split(words, places)
    if name is None:
        raise value.error(f"{value.key} names nothing: there is no member {words[0]!r}. {suggestion(words[0], places)}")
    members[places[name]] = _put(replace(members[places[name]], key=f"the member {name}"), rest, value)
    return replace(node, value=members)


def _split(words: list[str], known: Iterable[str]) -> tuple[str | None, list[str]]:
    """The known name that the path starts with, which may itself hold dots, and the rest of the path."""
    for count in range(len(words), 0, -1):
        if name := same_name(".".join(words[:count]), known):
            return name, words[count:]
    return None, words[1:]
