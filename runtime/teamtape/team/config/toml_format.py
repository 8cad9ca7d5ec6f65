"""TOML as nodes. The standard library reads the values, and knows no lines, so keys are looked up in the text."""

import bisect
import re
import tomllib
from collections import defaultdict

from teamtape.schema.base import Json
from teamtape.team.config.nodes import FileError, Node, error_at

_SKIPPED = r'#.*|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{3,5}' + r"|'''[\s\S]*?'{3,5}"
_WORD = r"""[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+'"""
_TOKEN = re.compile(rf"{_SKIPPED}|(?P<word>{_WORD})(?P<is_key>(?=[ \t]*+[=.\]]))?")


def parse(file: str, text: str) -> Node:
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _explained(file, text, str(error)) from None
    except ValueError:
        raise error_at(file, 0, "it holds a number that is too long to read.") from None
    return _Lines(file, text).node(values, "the file", 1)


def _explained(file: str, text: str, message: str) -> FileError:
    problem, _, where = message.rpartition(" (at ")
    lines = text.rstrip("\n").split("\n")
    line = min(len(lines), int(found[1]) if (found := re.match(r"line (\d+)", where)) else len(lines))
    if problem.startswith("Cannot overwrite") and (key := re.match(r"\s*([\w.\"'-]+)\s*=", lines[line - 1])):
        return error_at(file, line, f"{key[1]!r} is repeated. Keep one of them.")
    advice = ' Text needs quotes, as in "90s".' if problem.startswith(("Invalid value", "Expected newline")) else ""
    return error_at(file, line, f"this is not valid TOML: {problem}.{advice}")


class _Lines:
    """A key is taken to be at its first unclaimed mention from its table's line on."""

    def __init__(self, file: str, text: str) -> None:
        self._file = file
        self._mentions: dict[str, list[int]] = defaultdict(list)
        line, position = 1, 0
        for token in _TOKEN.finditer(text):
            if token["is_key"] is not None:
                line, position = line + text.count("\n", position, token.start()), token.start()
                self._mentions[token["word"].strip("\"'")].append(line)

    def _claim(self, key: str, start: int) -> int:
        lines = self._mentions[key]
        index = bisect.bisect_left(lines, start)
        return lines.pop(index) if index < len(lines) else start

    def node(self, value: Json, key: str, line: int) -> Node:
        if isinstance(value, dict):
            value = {name: self.node(item, name, self._claim(name, line)) for name, item in value.items()}
        elif isinstance(value, list):
            value = self._items(value, key, line)
        elif not isinstance(value, str | int | float):
            value = value.isoformat()
        return Node(value, self._file, line, key)

    def _items(self, values: list[Json], key: str, line: int) -> list[Node]:
        items = []
        for value in values:
            item = self.node(value, key, line)
            # A table in a list has no key of its own, so it is where its first entry is.
            first = next(iter(item.value.values()), item) if isinstance(item.value, dict) else item
            items.append(Node(item.value, self._file, line := first.line, key))
        return items
