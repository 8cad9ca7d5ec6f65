"""What a server has shown that it cannot do, so that the next attempt from this process does not rely on it."""

import json
import re
from typing import Literal

from teamtape.models.faults import Complaint
from teamtape.schema.base import Json, digest
from teamtape.schema.chat import ModelReply

Feature = Literal["native output schemas", "usage in streams", "encrypted reasoning", "stored reasoning"]

_SIGNS: dict[Feature, str] = {
    "native output schemas": r"response_format|json_schema|text\.format|json mode|response.mime.type|grammar",
    "usage in streams": r"stream_options|include_usage",
    "encrypted reasoning": r"encrypted content is not supported|reasoning\.encrypted_content|\binclude\b(['\"`]| enc)",
    "stored reasoning": r"invalid_encrypted_content|item with id .{0,200} not found|without its required",
}
_refused: set[tuple[str, Feature, str | None]] = set()
_ignoring_schemas: set[str] = set()


class Features:
    """The optional features of one request to one model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._used: dict[Feature, Json] = {}

    def use(self, feature: Feature, subject: Json = None) -> bool:
        """Whether the request should use the feature. A refusal may concern only this `subject`."""
        if _refused and any((self._model, feature, scope) in _refused for scope in (None, digest(subject))):
            return False
        self._used[feature] = subject
        return True

    @property
    def ignores_schemas(self) -> bool:
        return self._model in _ignoring_schemas

    def learn_from_reply(self, reply: ModelReply) -> None:
        """A server that enforces a schema sends only JSON. Others take the field and never tell the model."""
        is_answer = reply.finish == "stop" and not reply.message.tool_calls
        if "native output schemas" in self._used and is_answer and (text := reply.message.content):
            try:
                json.loads(text)
            except (ValueError, RecursionError):
                _ignoring_schemas.add(self._model)

    def learn_from_complaint(self, complaint: Complaint) -> Feature | None:
        """The feature of this request that the server complains of, if any."""
        if complaint.status not in (400, 404, 422, 500, 501):
            return None
        for feature, subject in self._used.items():
            if re.search(_SIGNS[feature], complaint.gist):
                # A server that dislikes one schema, or one session's reasoning, may well take others.
                is_particular = feature == "stored reasoning" or "invalid schema" in complaint.gist
                _refused.add((self._model, feature, digest(subject) if is_particular else None))
                return feature
        return None
