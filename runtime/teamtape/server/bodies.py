"""What a request may say. It can name no user, permission, dependency, path or address, and no model of its own."""

from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import (
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from teamtape.core.conversation import messages_in
from teamtape.schema.base import MAX_ID_CHARS, Json
from teamtape.schema.chat import Image, Message, Part, Text, ToolCall
from teamtape.schema.files import File
from teamtape.server.errors import HttpError

B = TypeVar("B", bound=BaseModel)

Id = Annotated[str, StringConstraints(min_length=1, max_length=MAX_ID_CHARS)]
# An id that a request chooses must fit into the path of a later one.
NewId = Annotated[Id, StringConstraints(pattern=r"^[^/\x00-\x1f]*[^/.\x00-\x1f][^/\x00-\x1f]*$")]
DataUrl = Annotated[str, Field(description="A `data:` URL. An address or a path is refused.")]

_FROM_AUTHENTICATE = "It comes from the server's authentication alone."
_FORBIDDEN = {
    **dict.fromkeys(("user_id", "permissions", "dependencies", "may_approve", "by"), _FROM_AUTHENTICATE),
    "extend_limits": "Only the server's own code can raise a limit.",
    **dict.fromkeys(("model", "base_url", "api_key"), "The server chooses its models."),
    **dict.fromkeys(("path", "filepath", "url", "file_id"), "Send the content itself."),
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_forbidden(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name in _FORBIDDEN and name not in cls.model_fields:
                raise ValueError(f"A request cannot give {name}. {_FORBIDDEN[name]}")
        return given

    def keywords(self, *leaving_out: str) -> dict[str, Any]:
        """The fields that were given, for the Python call that has the same names."""
        given = self.model_fields_set.difference(leaving_out)
        return {name: value for name, value in self if name in given and value is not None}


def _data_of(url: str, what: str) -> str:
    if not url.startswith("data:"):
        raise HttpError(
            422, "invalid_request", f"Send {what} as a data: URL. A request cannot give an address or path."
        )
    return url


def image_of(url: str, detail: Literal["auto", "low", "high"] = "auto") -> Image:
    return Image(url=_data_of(url, "an image"), detail=detail)


class FileContent(Body):
    name: Id
    data: Base64Bytes = Field(description="A PDF or a text file, in base64.")

    def file(self) -> File:
        return File(content=self.data, name=self.name)


class TextPart(Body):
    model_config = ConfigDict(extra="ignore")
    type: Literal["text"]
    text: str

    def part(self) -> Part:
        return Text(text=self.text)


class ImageUrl(Body):
    url: DataUrl
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl

    def part(self) -> Part:
        return image_of(self.image_url.url, self.image_url.detail)


class FileData(Body):
    filename: Id = "file"
    file_data: DataUrl


class FilePart(Body):
    type: Literal["file"]
    file: FileData

    def part(self) -> Part:
        data = _data_of(self.file.file_data, "a file").partition(",")[2]
        return validated(FileContent, {"name": self.file.filename, "data": data}, "file_data").file()


class CalledFunction(BaseModel):
    name: str
    arguments: str


class EarlierCall(BaseModel):
    id: str
    function: CalledFunction


class ChatMessage(Body):
    """A message as OpenAI's clients write it. They send a reply back whole, with fields that are empty or their own."""

    model_config = ConfigDict(extra="ignore")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]] | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    parts: None = Field(default=None, description="Refused. Give `content`.")

    def message(self) -> Message:
        parts = (
            [Text(text=self.content)] if isinstance(self.content, str) else [each.part() for each in self.content or ()]
        )
        calls = (ToolCall(id=each.id, **dict(each.function)) for each in self.tool_calls or ())
        role = "system" if self.role == "developer" else self.role
        return Message(role=role, parts=tuple(parts), tool_calls=tuple(calls), tool_call_id=self.tool_call_id)


def validated(kind: type[B], given: Json, *place: str | int) -> B:
    """For a part of a body whose type shows only from its content."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = [{**problem, "loc": ("body", *place, *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None


def input_of(given: Json) -> Any:
    """A conversation becomes `Message`s here, since `run` would let its parts name files and addresses."""
    listed = enumerate(messages_in(given))
    return [validated(ChatMessage, each, "input", number).message() for number, each in listed] or given


class Delivery(Body):
    stream: bool = Field(default=False, description="Answer with server-sent events.")
    background: bool = Field(default=False, description="Answer with 202 as soon as the run is on the tape.")
    limits: dict[str, float | None] | None = Field(default=None, description="These only tighten the team's.")

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.stream and self.background:
            raise ValueError("Give stream or background, not both. A run goes on when its stream is closed.")
        return self


class RunBody(Delivery):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "What is the weather in Paris?"}]})
    input: Json = Field(description="The question, as text or any JSON, or a conversation as a list of messages.")
    session_id: NewId | None = None
    run_id: NewId | None = Field(default=None, description="A request that is repeated with its id runs once.")
    if_busy: Literal["queue", "parallel", "interrupt", "reject"] = "queue"
    metadata: dict[str, Json] | None = None
    session_state: dict[str, Json] | None = None
    protocol: str | None = Field(default=None, description="One of the team's `allowed_protocols`.")
    images: list[DataUrl] = []
    files: list[FileContent] = []


class Ruling(Body):
    id: Id = Field(description="That of one of the run's `requirements`.")
    decision: Literal["confirmed", "rejected", "provided"]
    note: str | None = Field(default=None, description="Why it is confirmed or rejected.")
    tool_args: dict[str, Json] | None = Field(default=None, description="Confirmed in place of the model's.")
    result: Json = Field(default=None, description="What is provided as the tool's result.")

    @model_validator(mode="after")
    def _nothing_unused(self) -> Self:
        used = {"confirmed": ("note", "tool_args"), "rejected": ("note",), "provided": ("result",)}[self.decision]
        if unused := self.keywords("id", "decision", *used):
            raise ValueError(f"{min(unused)} has no effect on a call that is {self.decision}.")
        return self


class ContinueBody(Delivery):
    model_config = ConfigDict(json_schema_extra={"examples": [{"regenerate": True}]})
    session_id: Id | None = Field(default=None, description="A forked session that shows the run.")
    regenerate: bool = False
    rerun: str | StrictInt | list[str | StrictInt] | None = None
    outputs: dict[str, Json] | None = Field(default=None, description="Corrections. They need `may_approve`.")
    edit: Json = Field(default=None, description="Another question in place of the run's.")
    continue_from: Literal["end", "last_user"] | int = "end"
    fork: bool = False
    input: Json = None
    additional_instructions: str | None = None
    replace_original: bool | None = None
    new_run_id: NewId | None = None
    model_name: Id | None = Field(default=None, description="One of the server's `models`, in place of the team's.")
    requirements: list[Ruling] = Field(default=[], description="Settling them needs `may_approve`.")


class MessageBody(Body):
    text: str


class ForkBody(Body):
    up_to_run_id: Id | None = None
    before_run_id: Id | None = None
    new_session_id: NewId | None = None
