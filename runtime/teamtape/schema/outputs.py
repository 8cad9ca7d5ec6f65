"""What callers get back. Each is built afresh from the tape, so changing one changes nothing else."""

import importlib
from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SerializeAsAny

from teamtape.schema.base import Json, as_released
from teamtape.schema.chat import Image, Message
from teamtape.schema.errors import RunFailedError
from teamtape.schema.events import ANSWERED, Edit, RequirementKind, Resolution, RunKind, RunStatus
from teamtape.schema.files import File
from teamtape.schema.steps import Step, StopReason, Verdict


class Output(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Spend(Output):
    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cost: float | None = None
    """None if no call had prices."""
    duration: float = 0
    estimated: bool = False
    """Whether some tokens were estimated, because the server reported none."""
    cached_tokens: int = 0
    """How many of the input tokens came from a provider's cache."""
    reasoning_tokens: int = 0
    """How many of the output tokens were thinking."""

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "cached_tokens", "reasoning_tokens")


class Metrics(Spend):
    """What a run spent, its members included. `reused` is what it took from other runs."""

    reused: Spend = Field(default_factory=Spend)


class ToolExecution(Output):
    """One tool call: its arguments, its result or error, and any decision that a person made about it."""

    run_id: str
    member: str
    tool_call_id: str
    tool_name: str
    tool_args: dict[str, Json]
    idempotency_key: str
    attempts: int = 0
    done: bool = False
    result: Json = None
    error: str | None = None
    resolution: Resolution | None = None
    resolved_at: float | None = None


class Requirement(Output):
    """Something that a paused run waits for. Settle it, then pass it or its run to `continue_run`."""

    id: str
    kind: RequirementKind
    member: str
    tool_name: str
    tool_args: dict[str, Json]
    idempotency_key: str = ""
    reason: str = ""
    earlier: list[ToolExecution] = Field(default_factory=list)
    """Calls to this tool that the runs this one was forked from already made."""
    resolution: Resolution | None = None

    @property
    def needs_confirmation(self) -> bool:
        """Whether it is an unresolved confirmation or unknown outcome."""
        return self.resolution is None and self.kind != "external_execution"

    @property
    def needs_external_execution(self) -> bool:
        """Whether it is still waiting for the caller to provide the tool's result."""
        return self.resolution is None and self.kind == "external_execution"

    @property
    def member_agent_name(self) -> str:
        """agno's name for `member`."""
        return self.member

    @property
    def tool_execution(self) -> Self:
        """The requirement itself, so that agno's `tool_execution.tool_name` and `.tool_args` work."""
        return self

    def confirm(
        self, by: str | None = None, note: str | None = None, *, tool_args: Mapping[str, object] | None = None
    ) -> Self:
        """Let the tool run, or after an unknown outcome, run again. `tool_args` replaces the model's arguments."""
        if self.kind == "external_execution":
            raise ValueError(f"{self.tool_name} is for the caller to execute: use provide_result() or reject().")
        if tool_args is not None:
            self.tool_args = dict(tool_args)
        self.resolution = Resolution(decision="confirmed", by=by, note=note)
        return self

    def reject(self, note: str | None = None, by: str | None = None) -> Self:
        """Do not run the tool. The model is told, with `note` if given."""
        self.resolution = Resolution(decision="rejected", by=by, note=note)
        return self

    def provide_result(self, result: object, by: str | None = None) -> Self:
        """Give the tool's result yourself. The tool does not run."""
        # It must convert as a tool's own result does. That layer is above this one, so it is loaded only when needed.
        converted = importlib.import_module("teamtape.tools.conversion").to_json(result)
        self.resolution = Resolution(decision="provided", by=by, result=converted)
        return self

    def set_external_execution_result(self, result: object) -> Self:
        """agno's name for `provide_result`."""
        return self.provide_result(result)


class RunInput(Output):
    """What a pre-hook is shown. It may change the first two fields."""

    input_content: Json
    additional_instructions: str | None = None
    images: tuple[Image, ...] = Field(default=(), frozen=True)
    files: tuple[File, ...] = Field(default=(), frozen=True)
    messages: tuple[Message, ...] = Field(default=(), frozen=True)
    """The conversation that the caller gave before the question."""

    def __fingerprint_state__(self) -> dict[str, Json]:
        return as_released(self, "images", "files", "messages")


class RunOutput(Output):
    """A run's status, answer (`content`), messages, steps and metrics, as of when it was read from the tape."""

    run_id: str
    session_id: str
    parent_run_id: str | None = None
    name: str
    kind: RunKind
    user_id: str | None = None
    metadata: dict[str, Json] = Field(default_factory=dict)
    created_at: float = 0
    turn: int | None = None
    status: RunStatus
    stop_reason: StopReason | None = None
    input: Json = None
    content: Json = None
    partial: Json = None
    error: str | None = None
    fatal: bool = False
    """In an evaluation: a model failed in a way that needs a person, such as a bad key or a spent quota."""
    batch_budget_spent: bool = False
    """In an evaluation: the limit that stopped it is the whole evaluation's `budget`, and not its own."""
    messages: list[Message] = Field(default_factory=list)
    steps: list[Step] = Field(default_factory=list)
    rounds: int = 1
    verdict: Verdict | None = None
    approved: bool | None = None
    metrics: Metrics = Field(default_factory=Metrics)
    forked_from_run_id: str | None = None
    forked_from_message_index: int | None = None
    regenerated_from: str | None = None
    session_state: dict[str, Json] = Field(default_factory=dict)
    requirements: list[Requirement] = Field(default_factory=list)
    tools: list[ToolExecution] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    """What was changed or lost on the way, in this run or a member's, though the run went on."""
    _edits: list[Edit] = PrivateAttr(default_factory=list)

    @property
    def agent_name(self) -> str | None:
        """`name`, or None for a team's run."""
        return None if self.kind == "team" else self.name

    @property
    def team_name(self) -> str | None:
        """`name` for a team's run, and otherwise None."""
        return self.name if self.kind == "team" else None

    @property
    def is_paused(self) -> bool:
        """Whether the run is waiting for its `requirements`."""
        return self.status is RunStatus.paused

    @property
    def active_requirements(self) -> list[Requirement]:
        """The requirements that are not resolved yet."""
        return [each for each in self.requirements if each.resolution is None]

    @property
    def last_checkpoint_at_message_index(self) -> int | None:
        """The most messages that a fork can keep, which is up to the first call that has no result."""
        last, waiting = None, 0
        for count, message in enumerate(self.messages, 1):
            waiting += len(message.tool_calls) - (message.role == "tool")
            last = last if waiting else count
        return last

    def raise_for_status(self) -> Self:
        """Raise `RunFailedError` unless the run has an answer."""
        if self.status not in ANSWERED:
            cause = f": {self.error}" if self.error else "."
            raise RunFailedError(f"Run {self.run_id} of {self.name} has no answer; it is {self.status.name}{cause}")
        return self


def edits_of(output: RunOutput) -> list[Edit]:
    """What post-hooks set in its structured answer. Not an attribute, since those are public for good."""
    return output._edits


class TeamRunOutput(RunOutput):
    """A team's run, with the runs of its members and its supervisor."""

    member_responses: list[SerializeAsAny[RunOutput]] = Field(default_factory=list)
    supervisor_responses: list[SerializeAsAny[RunOutput]] = Field(default_factory=list)


class SessionInfo(Output):
    session_id: str
    user_id: str | None = None
    created_at: float
    updated_at: float
    turns: int
    forked_from_session_id: str | None = None


class Session(SessionInfo):
    """A conversation, with its state and all its runs."""

    session_state: dict[str, Json] = Field(default_factory=dict)
    runs: list[SerializeAsAny[RunOutput]] = Field(default_factory=list)
    """Top runs and members' runs, oldest first."""

    @property
    def session_data(self) -> dict[str, Json]:
        """`session_state` and, for a forked session, `forked_from_session_id`, in a dict as in agno."""
        source = {"forked_from_session_id": self.forked_from_session_id} if self.forked_from_session_id else {}
        return {"session_state": self.session_state, **source}


class SessionTurn(Output):
    """One question. `current` is the answer that history keeps, or while there is none, the latest attempt."""

    number: int
    input: Json
    current: SerializeAsAny[RunOutput]
    alternatives: list[SerializeAsAny[RunOutput]] = Field(default_factory=list)


class Checkpoint(Output):
    """A place to fork: pass `message_index` as `continue_from`."""

    message_index: int
    label: str
    reuses: list[str]
    """The members and tools whose results a fork here keeps."""
    reused: Spend
