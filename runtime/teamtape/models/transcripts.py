"""A transcript in a form that its server takes. The tape keeps it as it was."""

import re
from collections.abc import Sequence
from itertools import pairwise

from teamtape.models.features import Features
from teamtape.models.replies import with_unique_ids
from teamtape.models.servers import Feature
from teamtape.schema.base import digest
from teamtape.schema.chat import Message, Part, Text

_USUAL_ID = re.compile(r".{1,40}")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_BETWEEN = Message.of("assistant", "I have the results.")
_PARAGRAPH = Text(text="\n\n")


def for_server(messages: Sequence[Message], features: Features) -> Sequence[Message]:
    messages = _without_repeated_ids(messages)
    if (ids := [call.id for message in messages for call in message.tool_calls]) and not all(
        map(_SHORT_ID.fullmatch, ids)
    ):
        messages = _with_ids(messages, _USUAL_ID if features.use(Feature.long_call_ids) else _SHORT_ID)
    if not features.use(Feature.roles_in_any_order):
        if ids and not features.use(Feature.tool_messages):
            messages = [_in_words(message) for message in messages]
        messages = _alternating(messages)
    return messages


def with_results_shown(messages: Sequence[Message]) -> Sequence[Message]:
    """For an API that takes only text from a tool. No message may come between the results of one reply's calls."""
    shown: list[Message] = []
    held: list[Part] = []
    for message, following in pairwise([*messages, None]):
        assert message is not None
        shown.append(message)
        if message.role == "tool":
            held += [part for part in message.parts if not isinstance(part, Text)]
            if held and not (following and following.role == "tool"):
                shown.append(Message(role="user", parts=tuple(held)))
                held = []
    return shown


def _without_repeated_ids(transcript: Sequence[Message]) -> Sequence[Message]:
    """Turns that never saw each other can meet in history."""
    ids = [call.id for message in transcript for call in message.tool_calls]
    if len(ids) == len(set(ids)):
        return transcript
    repaired: list[Message] = []
    renamed: dict[str | None, str] = {}
    for message in transcript:
        if message.tool_calls:
            calls = with_unique_ids(message.tool_calls, repaired)
            renamed = {old.id: new.id for old, new in zip(message.tool_calls, calls, strict=True)}
            message = message.model_copy(update={"tool_calls": calls})
        elif message.tool_call_id in renamed:
            message = message.model_copy(update={"tool_call_id": renamed[message.tool_call_id]})
        repaired.append(message)
    return repaired


def _with_ids(messages: Sequence[Message], form: re.Pattern[str]) -> Sequence[Message]:
    """Each server makes ids in a form of its own, and may refuse another's."""
    renamed = {
        call.id: digest(call.id)[:9] for each in messages for call in each.tool_calls if not form.fullmatch(call.id)
    }
    if not renamed:
        return messages

    def changed(message: Message) -> Message:
        calls = tuple(call.model_copy(update={"id": renamed.get(call.id, call.id)}) for call in message.tool_calls)
        answered = message.tool_call_id and renamed.get(message.tool_call_id, message.tool_call_id)
        return message.model_copy(update={"tool_calls": calls, "tool_call_id": answered})

    return list(map(changed, messages))


def _in_words(message: Message) -> Message:
    if message.role == "tool":
        return Message(role="user", parts=(Text(text=f"Result {message.tool_call_id}:\n"), *message.parts))
    calls = [f"\nI asked {call.name} for result {call.id}, with {call.arguments}" for call in message.tool_calls]
    return Message.of("assistant", "".join([message.content or "", *calls]).strip()) if calls else message


def _alternating(messages: Sequence[Message]) -> Sequence[Message]:
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and last.role == "tool" and message.role == "user":
            joined.append(_BETWEEN)
        elif last and last.role == message.role != "tool":
            parts = (*joined.pop().parts, *[_PARAGRAPH] * bool(last.parts and message.parts), *message.parts)
            message = message.model_copy(update={"parts": parts})
        joined.append(message)
    return joined
