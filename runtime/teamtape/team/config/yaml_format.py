"""YAML as nodes. Nothing is constructed from a tag, and aliases expand only so far."""

import re

import yaml

from teamtape.team.config.nodes import Node, error_at, mapping

MAX_VALUES = 100_000
MAX_CHARS = 4_000_000

_STANDARD = "tag:yaml.org,2002:"
_KINDS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge")


def parse(file: str, text: str) -> Node:
    try:
        # The loader in C overflows the stack on deep nesting, where this one raises.
        documents = [each for each in yaml.compose_all(text, yaml.SafeLoader) if each.value]
    except yaml.MarkedYAMLError as error:
        raise error_at(file, error.problem_mark.line + 1 if error.problem_mark else 0, _explained(error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise error_at(file, line, f"YAML does not allow the character U+{error.character:04X}.") from None
    if len(documents) > 1:
        raise error_at(file, documents[1].start_mark.line + 1, "a second document starts here. A file holds one team.")
    return _Expansion(file).node(documents[0], "the file", 1) if documents else Node(None, file, 1, "the file")


def _explained(error: yaml.MarkedYAMLError) -> str:
    """PyYAML's own message quotes the line, which may hold a secret."""
    if "'\\t'" in (error.problem or ""):
        return "YAML does not allow a tab here. Use spaces."
    within = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"this is not valid YAML: {error.problem}{within}."


class _Expansion:
    def __init__(self, file: str) -> None:
        self._file = file
        self._values = self._chars = 0

    def node(self, source: yaml.Node, key: str, line: int) -> Node:
        self._count(source, key, line)
        if (kind := source.tag.removeprefix(_STANDARD)) not in _KINDS:
            raise error_at(self._file, line, f"the tag {source.tag!r} is not supported. Write a plain value.")
        if isinstance(source, yaml.MappingNode):
            return Node(self._entries(source), self._file, line, key)
        if isinstance(source, yaml.SequenceNode):
            items = [self.node(item, key, item.start_mark.line + 1) for item in source.value]
            return Node(items, self._file, line, key)
        return Node(_scalar(kind, source.value), self._file, line, key, source.value)

    def _count(self, source: yaml.Node, key: str, line: int) -> None:
        self._values += 1
        self._chars += len(key) + (len(source.value) if isinstance(source, yaml.ScalarNode) else 0)
        if self._values > MAX_VALUES or self._chars > MAX_CHARS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARS:,} characters"
            raise error_at(self._file, line, f"with its aliases expanded, the file passes the limit of {limit}.")

    def _entries(self, source: yaml.MappingNode) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own = []
        for key, value in source.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise error_at(self._file, line, "a key must be a name. Put text that starts with { or [ in quotes.")
            node = self.node(value, key.value, line)
            if key.tag == f"{_STANDARD}merge":
                for each in node.items():
                    merged = each.entries() | merged
            else:
                own.append(node)
        return merged | mapping(own)


def _scalar(kind: str, text: str) -> str | float | bool | None:
    """As in YAML 1.2, where `no` is a word, `010` is ten and `1:30` is not ninety."""
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind == "int" and re.fullmatch(r"[+-]?\d{1,100}", text):
        return int(text)
    if kind == "float" and re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+)([eE][+-]?\d+)?", text):
        return float(text)
    return text
