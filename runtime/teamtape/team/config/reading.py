"""From a path to nodes, whatever the file's encoding and line ends."""

import codecs
import os
import re
from pathlib import Path

from teamtape.team.config.nodes import Node, error_at

MAX_FILE_BYTES = 1_000_000
SUFFIXES = (".yaml", ".yml", ".json", ".toml")

# UTF-32 comes first, because its mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UP_TO_VALUE = re.compile(r"^[ \xa0-]*+(?:[\w\"'.-]++[ \xa0]*+[:=][ \xa0]*+)?", re.MULTILINE)


def read_file(path: str | os.PathLike[str]) -> Node:
    name, suffix = os.fspath(path), Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise error_at(name, 0, "the name of a team's file ends in .yaml, .yml, .json or .toml.")
    text = _as_meant(read_text(name))
    if not text.strip():
        raise error_at(name, 0, "the file is empty. It needs the key 'team'.")
    # Imported one by one, since commands that only read have no time to spare.
    if suffix == ".json":
        from teamtape.team.config.json_format import parse
    elif suffix == ".toml":
        from teamtape.team.config.toml_format import parse
    else:
        from teamtape.team.config.yaml_format import parse
    try:
        return parse(name, text)
    except RecursionError:
        raise error_at(name, 0, "its values are nested too deeply to read.") from None


def read_text(name: str) -> str:
    return _decoded(name, _content(name))


def _as_meant(text: str) -> str:
    """Undo what copying from a page or a chat adds, and keep every line's number."""
    lines = text.rstrip().split("\n")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("```") and lines[-1] == "```":
        text = "\n" * (first + 1) + "\n".join(lines[first + 1 : -1]) + "\n"
    return _UP_TO_VALUE.sub(lambda start: start[0].replace("\xa0", " "), text)


def _content(name: str) -> bytes:
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise error_at(name, 0, f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise error_at(name, 0, f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    return content


def _decoded(name: str, content: bytes) -> str:
    marked = next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), None)
    # Without a mark, the zero half of an ASCII character gives UTF-16 away.
    encoding = marked or {0: "utf-16-be", 1: "utf-16-le"}.get(content[:2].find(b"\0"), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise error_at(name, line, f"the text is not valid {encoding.upper()}. Save the file as UTF-8.") from None
    # DOS ends a file with Ctrl-Z, and text mode on Windows can double the CR of a CRLF.
    return re.sub(r"\r\r\n|\r\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
