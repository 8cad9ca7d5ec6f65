"""A conversation that the caller gives as a run's input, in the form of Chat Completions or as `Message`s."""

from typing import Any

from pydantic import ValidationError

from teamtape.schema.base import Json, as_text
from teamtape.schema.chat import Image, Message, Text, ToolCall
from teamtape.schema.files import File

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PART_FIELDS = {*Text.model_fields, *Image.model_fields, *File.model_fields}


def opening_of(given: Json) -> dict[str, Any]:
    """The fields of `Started` that an input stands for. Raises `ValueError` for a conversation that none can answer."""
    if not (listed := messages_in(given)):
        return {"input": given, "messages": (), "images": (), "files": ()}
    *earlier, last = messages = [_message(number, each) for number, each in enumerate(listed)]
    _check_calls(messages)
    if last.role != "user" or not any(not isinstance(part, Text) or part.text.strip() for part in last.parts):
        raise ValueError("The last message of a conversation is the question: it is the user's, and not empty.")
    return {
        "input": last.content or "",
        "messages": tuple(earlier),
        "images": tuple(part for part in last.parts if isinstance(part, Image)),
        "files": tuple(part for part in last.parts if isinstance(part, File)),
    }


def messages_in(given: Json) -> list[Json]:
    """The items of an input that is a conversation, and none of any other."""
    listed = given if isinstance(given, list) else [given]
    return listed if any(map(_is_message, listed)) and (listed is given or given["role"] == "user") else []


def _is_message(value: Json) -> bool:
    """Other data may have a `role` too, such as a list of staff."""
    return (
        isinstance(value, dict)
        and value.get("role") in _ROLES
        and bool(value.keys() & {"content", "parts", "tool_calls"})
    )


def _message(number: int, given: Json) -> Message:
    if not _is_message(given):
        raise ValueError(f"Message {number} of the conversation needs content, and a role out of: {', '.join(_ROLES)}.")
    try:
        if "parts" in given:
            # A `File` would read a path, and this may be JSON from anybody.
            if any(not part.keys() <= _PART_FIELDS for part in given["parts"]):
                raise TypeError
            message = Message.model_validate(given)
        else:
            message = Message(
                role="system" if given["role"] == "developer" else given["role"],
                parts=_parts(given.get("content")),
                tool_calls=tuple(map(_call, given.get("tool_calls") or ())),
                tool_call_id=given.get("tool_call_id"),
            )
    except ValidationError as error:
        fault = error.errors()[0]
        problem = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except KeyError as error:
        problem = f"it lacks {error}"
    except (TypeError, AttributeError):
        problem = "its content is not text, or a list of parts of the type text or image_url, or a call is no object"
    else:
        if any(isinstance(part, File) and part.url for part in message.parts):
            problem = "it holds a file by its address. Pass that in files="
        elif message.role == "system" and not all(isinstance(part, Text) for part in message.parts):
            problem = "a system message holds only text"
        else:
            return message
    raise ValueError(f"Message {number} of the conversation cannot be read: {problem}.")


def _parts(content: Json) -> tuple[Text | Image, ...]:
    if content is None or isinstance(content, str):
        return () if content is None else (Text(text=content),)
    parts: list[Text | Image] = []
    for part in content:
        if part["type"] not in ("text", "image_url"):
            raise TypeError
        parts.append(Text(text=part["text"]) if part["type"] == "text" else Image(**part["image_url"]))
    return tuple(parts)


def _call(given: Json) -> ToolCall:
    function = given.get("function", given)
    return ToolCall(id=given["id"], name=function["name"], arguments=as_text(function.get("arguments", "{}")))


def _check_calls(messages: list[Message]) -> None:
    waiting: set[str] = set()
    for number, message in enumerate(messages):
        if message.role == "tool" and message.tool_call_id not in waiting:
            raise ValueError(f"Message {number} of the conversation is the result of no call just before it.")
        if message.role != "tool" and waiting:
            raise ValueError(f"The call {min(waiting)!r} in the conversation has no result before message {number}.")
        waiting = (waiting - {message.tool_call_id}) | {call.id for call in message.tool_calls}
