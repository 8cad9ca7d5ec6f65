"""A summariser that loses nothing, so that a compacted request can be compared with the whole one.

Its summary is only the name of a file, which holds the lines that it was given. It needs the form in which
teamtape writes out a conversation: a paragraph for each message, which opens with the role.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from generated.behaviour import is_question, line
from generated.program import Shown

INSTRUCTIONS = "Keep every mark."
_NAME = re.compile(r"#summary\.\w+")


def lines_in(conversation: str) -> Shown:
    _, *pieces = re.split(r"(?:^|\n\n)(user|assistant|result): ", conversation)
    lines = []
    for role, text in zip(pieces[::2], pieces[1::2], strict=True):
        text, called, _ = text.partition("\nIt called ") if role == "assistant" else (text, "", "")
        lines.append(line("calls", text) if called else result_line(text) if role == "result" else line(role, text))
    return tuple(lines)


def result_line(text: str) -> str:
    return line("tool", text, "#changed" * bool(re.match(r".*person changed.*\n", text)))


def summarise(lines: Shown, folder: Path) -> str:
    text = json.dumps(expanded(lines, folder))
    name = f"#summary.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    # Whole or not at all, since another process may be reading the same summary.
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write(text)
    Path(file.name).replace(folder / name)
    return name


def expanded(lines: Iterable[str], folder: Path) -> Shown:
    """With each summary, and the reply that acknowledges it, replaced by what it stands for."""
    whole: list[str] = []
    repeated: list[str] = []
    for each in (rest := iter(lines)):
        if name := _NAME.search(each):
            whole += (covered := json.loads((folder / name[0]).read_text()))
            next(rest)
            # A summary that ends inside a turn is followed by that turn's question again.
            repeated = [] if covered[-1].startswith("assistant") else list(filter(is_question, covered))[-1:]
        elif each in repeated:
            repeated = []
        else:
            whole.append(each)
    return tuple(whole)
