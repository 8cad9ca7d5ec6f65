"""A model that follows a script, with no server."""

import asyncio
import copy
from typing import Any, Self

from teamtape.models.base import OnText
from teamtape.models.options import SettableModel
from teamtape.models.replies import with_unique_ids
from teamtape.schema.base import Json
from teamtape.schema.chat import ModelReply, ModelRequest
from teamtape.testing.script import Script, checked, play, words
from teamtape.tools.fingerprint import fingerprint


class ScriptedModel(SettableModel):
    """Replies as its script says. Each actor gets a copy, so a reply may depend only on the request.

    The script is one of:

    - a function of the `ModelRequest`, sync or async, which returns a reply or raises `ModelError`;
    - a list of replies, from which each turn takes the first, then the second, and so on; the last repeats;
    - nothing: the model calls each tool once, delegates to each member, and answers with the results.

    A reply is text, a `call(...)`, a list of calls, a dict or pydantic model (sent as JSON), or a `ModelReply`.
    The keywords are `prices`, `retries`, `retry_delay`, `fallbacks`, `max_concurrency` and `max_output_tokens`.
    """

    def __init__(self, script: Script = None, id: str = "scripted", **options: Any) -> None:
        self.script = script
        super().__init__(id, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, checked(value) if name == "script" else value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r})"

    async def respond(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        reply = await play(self.script, request)
        if on_text is not None:
            for word in words(reply.message.content):
                on_text(word)
                await asyncio.sleep(0)  # lets the listener have each word before the next
        calls = with_unique_ids(reply.message.tool_calls, request.messages)
        if calls == reply.message.tool_calls:
            return reply
        return reply.model_copy(update={"message": reply.message.model_copy(update={"tool_calls": calls})})

    def describe(self) -> dict[str, Json]:
        return super().describe() | {"script": fingerprint(self.script)}

    def resolved(self) -> Self:
        if not self.fallbacks:
            return self
        model = copy.copy(self)
        model.fallbacks = tuple(fallback.resolved() for fallback in self.fallbacks)
        return model

    def secrets(self) -> tuple[str, ...]:
        return tuple(secret for fallback in self.fallbacks for secret in fallback.secrets())
