"""Where the current turn begins in a request. Scripts keep no state, so this is all they go by."""

import json

from teamtape.schema.base import Json
from teamtape.schema.chat import Message, ModelRequest


def current_turn(request: ModelRequest) -> tuple[Message, ...]:
    """The messages after the last answer: the question, the calls made for it, and any steering."""
    for index in reversed(range(len(request.messages))):
        if _is_answer(request.messages[index], request.output_schema):
            return request.messages[index + 1 :]
    return request.messages


def _is_answer(message: Message, schema: dict[str, Json] | None) -> bool:
    """A reply that is empty or misses the schema ends no turn, since the model is asked again."""
    if message.role != "assistant" or message.tool_calls or not (text := message.content):
        return False
    if schema is None:
        return True
    from jsonschema import Draft202012Validator

    try:
        return Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False
