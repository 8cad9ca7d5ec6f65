"""From a YAML, JSON or TOML file to nodes. Libraries read the syntax, and this adds the lines and the limits.

Each parser is imported when it is needed, since commands that only read have no time to spare.
"""

import bisect
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from teamtape.schema.base import Json, decoded
from teamtape.team.config.nodes import FileError, Node, error_at, repeated

if TYPE_CHECKING:
    import yaml

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_CHARS = 4_000_000
SUFFIXES = (".yaml", ".yml", ".json", ".toml")

_UP_TO_VALUE = re.compile(r"^[ \xa0-]*+(?:[\w\"'.-]++[ \xa0]*+[:=][ \xa0]*+)?", re.MULTILINE)


def read_file(path: str | os.PathLike[str], holds: str = "team", needs: str = "the key 'team'") -> Node:
    name, suffix = os.fspath(path), Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise error_at(name, 0, f"the name of a {holds}'s file ends in .yaml, .yml, .json or .toml.")
    text = _as_meant(read_text(name))
    if not text.strip():
        raise error_at(name, 0, f"the file is empty. It needs {needs}.")
    try:
        return {".json": _from_json, ".toml": _from_toml}.get(suffix, _from_yaml)(name, text)
    except RecursionError:
        raise error_at(name, 0, "its values are nested too deeply to read.") from None


def read_text(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise error_at(name, 0, f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise error_at(name, 0, f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    try:
        text = decoded(io.BufferedReader(io.BytesIO(content)), newline="").read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise error_at(name, line, f"the text is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
    # Some editors add a second mark, DOS ends a file with Ctrl-Z, and text mode on Windows can double a CRLF's CR.
    return re.sub(r"\r\r\n|\r\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def _as_meant(text: str) -> str:
    """Undo what copying from a page or a chat adds, and keep every line's number."""
    lines = text.rstrip().split("\n")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("```") and lines[-1] == "```":
        text = "\n" * (first + 1) + "\n".join(lines[first + 1 : -1]) + "\n"
    return _UP_TO_VALUE.sub(lambda start: start[0].replace("\xa0", " "), text)


def _mapping(nodes: Iterable[Node]) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    for node in nodes:
        if entries.setdefault(node.key, node) is not node:
            raise repeated(node, entries[node.key])
    return entries


_YAML_TAG = "tag:yaml.org,2002:"
_YAML_KINDS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge")


def _from_yaml(file: str, text: str) -> Node:
    import yaml

    try:
        # The loader in C overflows the stack on deep nesting, where this one raises.
        documents = [each for each in yaml.compose_all(text, yaml.SafeLoader) if each.value]
    except yaml.MarkedYAMLError as error:
        raise error_at(file, error.problem_mark.line + 1 if error.problem_mark else 0, _yaml_fault(error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise error_at(file, line, f"YAML does not allow the character U+{error.character:04X}.") from None
    if len(documents) > 1:
        raise error_at(file, documents[1].start_mark.line + 1, "a second document starts here. A file holds one team.")
    return _YamlNodes(file).node(documents[0], "the file", 1) if documents else Node(None, file, 1, "the file")


def _yaml_fault(error: "yaml.MarkedYAMLError") -> str:
    """PyYAML's own message quotes the line, which may hold a secret."""
    if "'\\t'" in (error.problem or ""):
        return "YAML does not allow a tab here. Use spaces."
    within = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"this is not valid YAML: {error.problem}{within}."


class _YamlNodes:
    """Nothing is constructed from a tag, and aliases expand only so far."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._values = self._chars = 0

    def node(self, source: "yaml.Node", key: str, line: int) -> Node:
        is_scalar = isinstance(source.value, str)
        self._values += 1
        self._chars += len(key) + (len(source.value) if is_scalar else 0)
        if self._values > MAX_VALUES or self._chars > MAX_CHARS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARS:,} characters"
            raise error_at(self._file, line, f"with its aliases expanded, the file passes the limit of {limit}.")
        if (kind := source.tag.removeprefix(_YAML_TAG)) not in _YAML_KINDS:
            raise error_at(self._file, line, f"the tag {source.tag!r} is not supported. Write a plain value.")
        if is_scalar:
            return Node(_yaml_scalar(kind, source.value), self._file, line, key, source.value)
        if source.id == "mapping":  # type: ignore[attr-defined]
            return Node(self._entries(source), self._file, line, key)
        return Node([self.node(item, key, item.start_mark.line + 1) for item in source.value], self._file, line, key)

    def _entries(self, source: "yaml.Node") -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own = []
        for key, value in source.value:
            line = key.start_mark.line + 1
            if not isinstance(key.value, str):
                raise error_at(self._file, line, "a key must be a name. Put text that starts with { or [ in quotes.")
            node = self.node(value, key.value, line)
            if key.tag == f"{_YAML_TAG}merge":
                for each in node.items():
                    merged = each.entries() | merged
            else:
                own.append(node)
        return merged | _mapping(own)


def _yaml_scalar(kind: str, text: str) -> str | float | bool | None:
    """As in YAML 1.2, where `no` is a word, `010` is ten and `1:30` is not ninety."""
    if kind == "bool" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind == "int" and re.fullmatch(r"[+-]?\d{1,100}", text):
        return int(text)
    if kind == "float" and re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+)([eE][+-]?\d+)?", text):
        return float(text)
    return None if kind == "null" else text


_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s\[\]{},:"]+')
_LONG_NUMBER = "it holds a number that is too long to read."


def _from_json(file: str, text: str) -> Node:
    """The standard library checks the syntax, and a second pass finds the lines. No token spans two."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise error_at(file, error.lineno, f"this is not valid JSON: {_json_fault(error)}.") from None
    except ValueError:
        raise error_at(file, 0, _LONG_NUMBER) from None
    tokens = ((token, line) for line, part in enumerate(text.split("\n"), 1) for token in _JSON_TOKEN.findall(part))

    def until(closer: str) -> Iterator[tuple[str, int]]:
        while (token := next(tokens))[0] != closer:
            yield token

    def node(key: str, first: str, line: int) -> Node:
        if first == "{":
            entries = [node(json.loads(name), next(tokens)[0], at) for name, at in until("}")]
            return Node(_mapping(entries), file, line, key)
        if first == "[":
            return Node([node(key, *token) for token in until("]")], file, line, key)
        return Node(json.loads(first), file, line, key, None if first.startswith('"') else first)

    return node("the file", *next(tokens))


def _json_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "it has no comments, though YAML and TOML do"
    if before.endswith(",") and after.startswith(("}", "]")):
        return f"remove the comma before {after[0]}"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


_TOML_SKIPPED = r'#.*|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{3,5}' + r"|'''[\s\S]*?'{3,5}"
_TOML_WORD = r"""[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+'"""
_TOML_TOKEN = re.compile(rf"{_TOML_SKIPPED}|(?P<word>{_TOML_WORD})(?P<is_key>(?=[ \t]*+[=.\]]))?")


def _from_toml(file: str, text: str) -> Node:
    """`tomllib` knows no lines, so a key is taken to be at its first unclaimed mention from its table's line on."""
    import tomllib

    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _toml_fault(file, text, str(error)) from None
    except ValueError:
        raise error_at(file, 0, _LONG_NUMBER) from None
    mentions = _toml_key_lines(text)

    def claim(key: str, start: int) -> int:
        index = bisect.bisect_left(lines := mentions[key], start)
        return lines.pop(index) if index < len(lines) else start

    def node(value: Json, key: str, line: int) -> Node:
        if isinstance(value, dict):
            value = {name: node(item, name, claim(name, line)) for name, item in value.items()}
        elif isinstance(value, list):
            value = list(items(value, key, line))
        elif not isinstance(value, str | int | float):
            value = value.isoformat()
        return Node(value, file, line, key)

    def items(values: list[Json], key: str, line: int) -> Iterator[Node]:
        for value in values:
            item = node(value, key, line)
            # A table in a list has no key of its own, so it is where its first entry is.
            first = next(iter(item.value.values()), item) if isinstance(item.value, dict) else item
            yield replace(item, line=(line := first.line))

    return node(values, "the file", 1)


def _toml_key_lines(text: str) -> dict[str, list[int]]:
    mentions = defaultdict(list)
    line, position = 1, 0
    for token in _TOML_TOKEN.finditer(text):
        if token["is_key"] is not None:
            line, position = line + text.count("\n", position, token.start()), token.start()
            mentions[token["word"].strip("\"'")].append(line)
    return mentions


def _toml_fault(file: str, text: str, message: str) -> FileError:
    problem, _, where = message.rpartition(" (at ")
    lines = text.rstrip("\n").split("\n")
    line = min(len(lines), int(found[1]) if (found := re.match(r"line (\d+)", where)) else len(lines))
    if problem.startswith("Cannot overwrite") and (key := re.match(r"\s*([\w.\"'-]+)\s*=", lines[line - 1])):
        return error_at(file, line, f"{key[1]!r} is repeated. Keep one of them.")
    advice = ' Text needs quotes, as in "90s".' if problem.startswith(("Invalid value", "Expected newline")) else ""
    return error_at(file, line, f"this is not valid TOML: {problem}.{advice}")
