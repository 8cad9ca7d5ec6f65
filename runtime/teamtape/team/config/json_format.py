"""JSON as nodes. The standard library checks the syntax, and a second pass finds the lines."""

import json
import re
from collections.abc import Iterator

from teamtape.team.config.nodes import Node, error_at, mapping

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s\[\]{},:"]+')

Token = tuple[str, int]


def parse(file: str, text: str) -> Node:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise error_at(file, error.lineno, f"this is not valid JSON: {_explained(error)}.") from None
    except ValueError:
        raise error_at(file, 0, "it holds a number that is too long to read.") from None
    tokens = _tokens(text)
    return _node(file, tokens, "the file", *next(tokens))


def _explained(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "it has no comments, though YAML and TOML do"
    if before.endswith(",") and after.startswith(("}", "]")):
        return f"remove the comma before {after[0]}"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _tokens(text: str) -> Iterator[Token]:
    line = 1
    for token in _TOKEN.findall(text):
        if token == "\n":
            line += 1
        else:
            yield token, line


def _until(closer: str, tokens: Iterator[Token]) -> Iterator[Token]:
    while (token := next(tokens))[0] != closer:
        yield token


def _node(file: str, tokens: Iterator[Token], key: str, first: str, line: int) -> Node:
    if first == "{":
        entries = [_node(file, tokens, json.loads(name), next(tokens)[0], at) for name, at in _until("}", tokens)]
        return Node(mapping(entries), file, line, key)
    if first == "[":
        return Node([_node(file, tokens, key, *token) for token in _until("]", tokens)], file, line, key)
    return Node(json.loads(first), file, line, key, None if first.startswith('"') else first)
