"""Reads a reply of the Responses API."""

from teamtape.models.base import OnText
from teamtape.models.faults import Complaint, is_error
from teamtape.models.replies import CutShort, Finish, ReplyReader, TooLarge, read_usage
from teamtape.schema.base import Json, as_text
from teamtape.schema.chat import ModelReply, ModelRequest
from teamtape.schema.sizes import MAX_REPLY_CHARS


class ResponsesReader(ReplyReader):
    def __init__(self, request: ModelRequest, owner: str, on_text: OnText | None) -> None:
        super().__init__(request, owner, on_text)
        self._response: Json = None
        self._items: list[Json] = []
        self._item_chars = 0
        self._streamed: list[str] = []

    def read_whole(self, body: Json) -> None:
        if is_error(body):
            raise Complaint.from_body(body)
        if (status := body.get("status")) in ("failed", "cancelled", "queued", "in_progress"):
            raise Complaint(200, f"the response's status is {status}")
        if not isinstance(body["output"], list):
            raise ValueError("no output")
        # Some servers close a stream with an empty output, having sent the items one by one.
        if body["output"]:
            self._items, self._item_chars = [], 0
            for item in body["output"]:
                self._keep(item)
        if not self._streamed:
            self._written("".join(map(_text_of, self._items)))
        self._response, self.ended = body, True

    def read_event(self, event: Json) -> None:
        match event.get("type") or "":
            case "response.output_text.delta" | "response.refusal.delta":
                if piece := self._written(event["delta"]):
                    self._streamed.append(piece)
            case "response.output_item.done":
                self._keep(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                response = event["response"]
                defaults = {"status": response.get("status") or kind.removeprefix("response.")}
                self.read_whole(response | defaults | {"output": response.get("output") or []})
            case _ if is_error(event):
                raise Complaint.from_body(event)
            case kind if kind.endswith(".delta"):
                self._count(len(event.get("delta") or ""))

    def reply(self) -> ModelReply:
        if self._response is None:
            raise CutShort
        calls = [
            self._call(item.get("call_id"), item.get("name"), item.get("arguments"), {})
            for item in self._items
            if item.get("type") == "function_call"
        ]
        text = "".join(map(_text_of, self._items)) or "".join(self._streamed)
        usage = read_usage(self._response.get("usage"), "input_tokens", "output_tokens")
        return self._reply(text, calls, self._outline(), self._finish(), usage)

    def _keep(self, item: Json) -> None:
        whole = item if item.get("type") == "reasoning" else item.get("arguments") or _text_of(item)
        self._item_chars += len(as_text(whole))
        if self._item_chars > MAX_REPLY_CHARS:
            raise TooLarge
        self._items.append(item)

    def _finish(self) -> Finish:
        if any(part.get("type") == "refusal" for item in self._items for part in _parts_of(item)):
            return "refusal"
        if all(each.get("status") != "incomplete" for each in (self._response, *self._items)):
            return "stop"
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        return "content_filter" if reason == "content_filter" else "length"

    def _outline(self) -> dict[str, Json]:
        """Reasoning has to go back in its place, before the item that followed it and with that item's id.

        Text and calls are in the message already, so only their places are kept.
        """
        outline: list[Json] = []
        for item in self._items:
            kind = item.get("type")
            # With store=false, reasoning that has only an id refers to nothing, and the server refuses it.
            if kind == "reasoning" and (item.get("encrypted_content") or item.get("content")):
                outline.append(item)
            elif kind in ("message", "function_call"):
                place = {key: item[key] for key in ("type", "id", "phase") if item.get(key)}
                outline.append(place | {"chars": len(_text_of(item))} if kind == "message" else place)
        if any(item["type"] == "reasoning" for item in outline):
            return {"output": outline}
        phases = [item["phase"] for item in outline if "phase" in item]
        return {"phase": phases[-1]} if phases else {}


def _parts_of(item: Json) -> list[Json]:
    content = (item.get("content") or []) if item.get("type") == "message" else []
    return [{"text": content}] if isinstance(content, str) else content


def _text_of(item: Json) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts_of(item))
