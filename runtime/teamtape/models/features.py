"""Which optional features a request uses, and what each server has shown of them."""

from collections.abc import Collection

from teamtape.models.faults import Complaint
from teamtape.models.servers import Feature
from teamtape.schema.base import Json, digest, is_json
from teamtape.schema.chat import ModelReply

_refused: set[tuple[str, Feature, str | None]] = set()
_ignoring_schemas: set[str] = set()


class Features:
    """The optional features of one request to one model."""

    def __init__(self, model: str, lacking: Collection[Feature] = ()) -> None:
        self._model, self._lacking = model, lacking
        self._used: dict[Feature, Json] = {}

    def use(self, feature: Feature, subject: Json = None) -> bool:
        """Whether the request should use the feature. A refusal may concern only this `subject`."""
        if feature in self._lacking or self._is_refused(feature, subject):
            return False
        self._used[feature] = subject
        return True

    def lack(self, feature: Feature) -> None:
        self._lacking = {*self._lacking, feature}

    def either(self, one: Feature, other: Feature) -> Feature:
        """Of two ways to say one thing, the one to use. A refusal counts for more than what was taken for known."""
        ranked = sorted((one, other), key=lambda each: (self._is_refused(each), each in self._lacking))
        self._used[ranked[0]] = None
        return ranked[0]

    def _is_refused(self, feature: Feature, subject: Json = None) -> bool:
        return bool(_refused) and any((self._model, feature, scope) in _refused for scope in (None, digest(subject)))

    @property
    def ignores_schemas(self) -> bool:
        return self._model in _ignoring_schemas

    def learn_from_reply(self, reply: ModelReply) -> None:
        """A server that enforces a schema sends only JSON. Others take the field and never tell the model."""
        text = reply.message.content if reply.finish == "stop" and not reply.message.tool_calls else None
        if Feature.native_schema in self._used and text and not is_json(text):
            _ignoring_schemas.add(self._model)

    def learn_from_complaint(self, complaint: Complaint) -> Feature | None:
        """The feature of this request that the server complains of, if any."""
        if complaint.status not in (400, 404, 422, 500, 501):
            return None
        for feature, subject in self._used.items():
            if complaint.says(feature.signs):
                # A server that dislikes one schema, or one session's reasoning, may well take others.
                is_particular = feature is Feature.stored_reasoning or "invalid schema" in complaint.words.lower()
                _refused.add((self._model, feature, digest(subject) if is_particular else None))
                return feature
        return None
