"""Reasoning that a model writes between think tags, kept apart from its answer.

A tag counts where a model puts one: at the start of the reply or of a line, outside code fences. Anywhere else it is
prose about the tag.
"""

import json
import re
from collections.abc import Callable

from teamtape.schema.base import is_json
from teamtape.schema.chat import Message, Text

_OPENING = re.compile(r"\s*<(think|thinking)>")
_OPENING_OR_FENCE = re.compile(r"^ {0,3}(?:<(think|thinking)>|(```|~~~))", re.MULTILINE)
# Some chat templates put the opening tag into the prompt, so that the reply holds only the closing one.
_ONLY_CLOSING = re.compile(r"(?:^ *|(?<=[^\s`'\"(>]))</think>\s*(?=[^\s`'.,)])|</think> *\n\s*(?=\S)", re.MULTILINE)
_MENTION = re.compile(r" ?(and|or|/|,|\.\.\.|…) ?")
_PROSE = re.compile(r" [a-z]|[,:.]")
_BLANK = re.compile(r"\s*")
_TAG = "<thinking"
_MAY_BE_A_TAG = re.compile(r"\n {0,3}(<[a-z]*)?\Z|</?think")
_MAY_BE_AN_END = re.compile(r"<(/[a-z]{0,8})?\Z")
_TAIL_CHARS = 16


def without_reasoning(message: Message) -> Message:
    if not (text := message.content) or "think" not in text:
        return message
    answer, thoughts, _ = _split(text, whole=True)
    if not thoughts:
        return message
    parts = (*([Text(text=answer)] if answer else []), *(part for part in message.parts if not isinstance(part, Text)))
    reasoning = "\n\n".join(filter(None, [message.reasoning, *map(str.strip, thoughts)]))
    return message.model_copy(update={"parts": parts, "reasoning": reasoning or None})


def _split(text: str, whole: bool) -> tuple[str, list[str], bool]:
    """The answer, the thoughts, and whether the text ends inside one."""
    kept: list[str] = []
    thoughts: list[str] = []
    start = position = 0
    if closing := _closing_without_opening(text):
        thoughts.append(text[: closing.start()])
        start = position = closing.end()
    while opening := (position == start and _OPENING.match(text, start)) or _next_opening(text, position):
        tag, position = f"</{opening[1]}>", opening.end()
        end = text.find(tag, position)
        if _MENTION.fullmatch(text, position, end) if end >= 0 else whole and _PROSE.match(text, position):
            continue
        if end < 0 and whole and text[start : opening.start()].strip():
            break  # After words of the answer, a tag that is never closed is one of them.
        kept.append(text[start : opening.start()])
        if end < 0:
            return "".join(kept), [*thoughts, text[position:]], True
        thoughts.append(text[position:end])
        blank = _BLANK.match(text, end + len(tag))
        start = position = blank.end() if blank else end
    return "".join([*kept, text[start:]]), thoughts, False


def _next_opening(text: str, position: int) -> re.Match[str] | None:
    fence = None
    for found in _OPENING_OR_FENCE.finditer(text, position):
        if found[1] and fence is None:
            return found
        if found[2] and fence in (None, found[2]):
            fence = None if fence else found[2]
    return None


def _closing_without_opening(text: str) -> re.Match[str] | None:
    if "</think>" not in text or (closing := _ONLY_CLOSING.search(text)) is None:
        return None
    before = text[: closing.start()]
    is_quoted = before.count("```") % 2 or is_json(text, json.JSONDecoder(strict=False).decode)
    return None if "<think>" in before or is_quoted else closing


class AnswerStream:
    """Passes on a reply's answer and its reasoning as they are written, and holds back what may yet be either."""

    def __init__(
        self, on_text: Callable[[str], None], on_reasoning: Callable[[str], None], on_withdrawn: Callable[[], None]
    ) -> None:
        self._on_text, self._on_reasoning, self._on_withdrawn = on_text, on_reasoning, on_withdrawn
        self._written: list[str] = []
        self._sent: list[str] = []
        self._thoughts: list[str] = []
        self._tail = ""
        self._holding, self._thinking = True, False
        self._unread = 0

    def think(self, piece: str) -> None:
        """Reasoning that the server sends apart from the text."""
        self._thoughts.append(piece)
        self._on_reasoning(piece)

    def write(self, piece: str) -> None:
        self._written.append(piece)
        recent = self._tail + piece
        self._tail = recent[-_TAIL_CHARS:]
        # Reading the whole text again for each token would take quadratic time.
        if self._thinking:
            self._unread -= len(piece)
            if "</think" in recent or self._unread < 0:
                self._read_again()
        elif self._holding or (("<" in recent or piece.endswith(" ")) and _MAY_BE_A_TAG.search(recent)):
            self._read_again()
        elif piece:
            self._send(piece)

    def close(self, message: Message) -> None:
        """Make what was passed on equal to the reply's answer and reasoning."""
        self._catch_up(message.content or "", message.reasoning or "")

    def _read_again(self) -> None:
        self._written = ["".join(self._written)]
        answer, thoughts, self._thinking = _split(text := self._written[0], whole=False)
        self._unread = len(text) // 100
        if self._thinking:
            last = _MAY_BE_AN_END.sub("", thoughts[-1])
            may_be_prose = answer.strip() or len(last) <= len(" and ") or _PROSE.match(last)
            thoughts[-1] = "" if may_be_prose else last
        shown = answer
        if not self._thinking:
            # What would be hidden if the text went on to open a thought is held back until that is known.
            start = next((size for size in range(len(_TAG), 0, -1) if text.endswith(_TAG[:size])), 0)
            shown = _split(text + _TAG[start:] + ">", whole=False)[0][: len(answer)]
        self._holding = shown != answer or not answer or text.rstrip().endswith(("</think>", "</thinking>"))
        self._catch_up(shown, "\n\n".join(filter(None, map(str.strip, thoughts))) or "".join(self._thoughts))

    def _catch_up(self, answer: str, reasoning: str) -> None:
        sent, thought = "".join(self._sent), "".join(self._thoughts)
        if not (answer.startswith(sent) and reasoning.startswith(thought)):
            self._on_withdrawn()
            sent = thought = ""
        self._sent, self._thoughts = [sent], [thought]
        if rest := reasoning[len(thought) :]:
            self.think(rest)
        if rest := answer[len(sent) :]:
            self._send(rest)

    def _send(self, text: str) -> None:
        self._sent.append(text)
        self._on_text(text)
