"""The index by which runs are searched: each one's question and answer, without case.

It leaves out evaluations' runs, and replaced ones, so that a regeneration does not make it grow. A session's rows go as
soon as it is deleted, whatever else of it is spared.
"""

from teamtape.schema import events as ev
from teamtape.schema.base import Json, as_text

SEARCHED_CHARACTERS = 10_000
"""Of a question, and of an answer. A pasted document is not stored a second time."""

SAVE_WORDS = """INSERT INTO {t}_words (session, top, question, answer) VALUES (?,?,?,?)
    ON CONFLICT (session, top) DO UPDATE SET
    question = coalesce(excluded.question, {t}_words.question), answer = coalesce(excluded.answer, {t}_words.answer)"""
FORGET_WORDS = "DELETE FROM {t}_words WHERE session = ? AND top = ?"


def words_of(event: ev.Event) -> dict[str, str]:
    """The `question` or the `answer`, if this event of a top run sets one."""
    if isinstance(event, ev.Started):
        return {"question": _folded(event.input)}
    if isinstance(event, ev.Checked) and event.stage == "pre" and event.replacement:
        return {"question": _folded(event.replacement[0])}
    if isinstance(event, ev.Ended) and event.status is ev.RunStatus.completed and event.output is not None:
        return {"answer": _folded(event.output)}
    return {}


def _folded(value: Json) -> str:
    return as_text(value)[:SEARCHED_CHARACTERS].casefold()
