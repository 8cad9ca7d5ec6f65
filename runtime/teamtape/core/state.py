"""A run, as its events leave it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from teamtape.core.ids import child_id, split_id
from teamtape.core.merge import applied, combined, merged
from teamtape.schema import events as ev
from teamtape.schema.base import Json, digest, json_or, too_deep
from teamtape.schema.chat import Message, ToolCall
from teamtape.schema.steps import SELF, Step, StopReason, Verdict

_read_arguments = json.JSONDecoder(parse_constant=str).decode


class Origin(NamedTuple):
    """The step that paid for a result. `position` pins how much of its tape counts, if it is another run's."""

    run_id: str
    step: int
    position: int | None = None

    @property
    def child(self) -> str:
        return child_id(self.run_id, self.step)

    def pinned(self, fork: ev.Fork) -> "Origin":
        return self if self.position is not None else self._replace(position=fork.position)


class Lookup(NamedTuple):
    """The run whose recorded results may answer another's asks."""

    fork: ev.Fork
    base: "RunState"
    by_content: bool


class UserMessage(NamedTuple):
    """Words that the user added after the question."""

    text: str
    place: ev.Place
    answer: str | None = None


@dataclass(slots=True)
class CallState:
    """One tool call in a model's reply."""

    call: ToolCall
    number: int
    run_id: str
    step: int
    attempts: int = 0
    open: bool = False
    """An intent is on the tape, and no outcome."""
    shown: tuple[dict[str, Json], ...] = ()
    """The arguments that a person was shown, each time that it was held."""
    held: ev.ToolHeld | None = None
    resolution: ev.Resolution | None = None
    resolved_at: float | None = None
    resolved_hold: int = 0
    resolved_kind: str | None = None
    """Set from a person's decision until it is acted on."""
    confirmed: dict[str, Json] | None = None
    """The arguments that a person confirmed. The confirmation covers exactly these."""
    edited: dict[str, Json] | None = None
    """The arguments that a person put in place of the model's."""
    ended: ev.ToolEnded | None = None
    reported: tuple[ev.UsageReported, ...] = ()
    inherited_key: str | None = None
    """Set if the fork's source began this call. Completing it is the same call, not a new one."""

    @property
    def idempotency_key(self) -> str:
        return self.inherited_key or digest(self.run_id, self.step, self.number)

    @property
    def holds(self) -> int:
        return len(self.shown)

    def requirement_id(self, hold: int) -> str:
        return digest(self.run_id, self.step, self.number, hold)

    @property
    def arguments(self) -> dict[str, Json] | None:
        """Those that it runs with, or None if the model did not write a JSON object."""
        if self.edited is not None:
            return dict(self.edited)
        value = json_or(self.call.arguments or "{}", decode=_read_arguments)
        return value if isinstance(value, dict) and not too_deep(value) else None


@dataclass(slots=True)
class Exchange:
    """One reply of the run's own model, and its tool calls."""

    replied: ev.Replied
    run_id: str
    attempts: int
    calls: list[CallState]
    discarded: ev.Discarded | None = None


@dataclass(slots=True)
class StepState:
    id: int
    group: int
    """The id of the first step that was decided together with this one."""
    plan: ev.Plan
    origin: Origin
    exchanges: list[Exchange] = field(default_factory=list)
    attempts: int = 0
    """Model calls granted since the last reply."""
    discards: int = 0
    result: ev.Answered | None = None
    reopened: int = 0
    abandoned: bool = False
    """It was unfinished where a regeneration was cut, and stays so."""
    resumes: tuple[Origin, ...] = ()
    """Where it was left unfinished before, latest first. The work of the first member that began is taken up."""
    reused_from: int | None = None
    heard: int = 0
    """How many of the user's later messages it has been shown."""
    covers: ev.Compacting | None = None
    """Set for a compaction, whose `group` is the number of steps before it."""
    _public: Step | None = None

    @property
    def outstanding(self) -> bool:
        return self.plan.member is not None and self.result is None and not self.abandoned

    @property
    def is_member(self) -> bool:
        return self.plan.member not in (None, SELF)

    @property
    def calls(self) -> list[CallState]:
        return [call for exchange in self.exchanges for call in exchange.calls]

    def settle(self, result: ev.Answered | None) -> None:
        self.result, self._public = result, None

    def deltas(self) -> Iterator[ev.Delta]:
        """In the order in which they were made."""
        if self.exchanges:
            ended = [call.ended for call in self.calls if call.ended and call.ended.state is not ev.NO_CHANGE]
            yield from (each.state for each in sorted(ended, key=lambda each: each.order))
        if self.result:
            yield self.result.state

    def public(self, run_id: str) -> Step:
        if self._public is None:
            plan, result = self.plan, self.result
            judged = result is not None and result.error is None and plan.reviews is not None
            self._public = Step(
                **vars(plan),  # It takes those of the plan's fields that it has too.
                id=-1 if self.covers else self.id,
                kind="compact" if self.covers else "refuse" if plan.member is None else "ask",
                output=result.output if result else None,
                error=result.error if result else None,
                moves=result.moves if result else (),
                verdict=Verdict.model_validate(result.output) if result and judged else None,
                done=result is not None or plan.member is None,
                dropped_turns=max((exchange.replied.dropped_turns for exchange in self.exchanges), default=0),
                cut_chars=max((exchange.replied.cut_chars for exchange in self.exchanges), default=0),
                reused=self.origin.run_id != run_id,
            )
        return self._public


@dataclass(slots=True)
class RunState:
    run_id: str
    started: ev.Started
    created_at: float
    definition: ev.Definition
    terms: ev.Terms
    input: Json
    given: tuple[Message, ...] = ()
    """The conversation that the caller gave before the question."""
    steps: list[StepState] = field(default_factory=list)
    base: "RunState | None" = None
    """The run that this one was forked from, as it stood then."""
    prelude: tuple[tuple[Message, ...], ...] = ()
    """The earlier turns that a follow-up goes on from."""
    compactions: list[StepState] = field(default_factory=list)
    inbox: dict[str, ev.Sent] = field(default_factory=dict)
    """The user's messages that it has yet to hear, by id."""
    heard: list[UserMessage] = field(default_factory=list)
    taken: frozenset[str] = frozenset()
    """The ids of those that it has heard or refused."""
    instructed: ev.Instructed | None = None
    inherited: int = 0
    """How many steps were kept whole from `base`."""
    regenerating: bool = False
    """The protocol has no say: all there is to do is write the answer again."""
    looks_up: "Lookup | None" = None
    steering: str | None = None
    steers_transcript: bool = False
    """The steering is a message of the user's, after what the fork kept."""
    warnings: list[str] = field(default_factory=list)
    failures: tuple[ev.AttemptFailed, ...] = ()
    """Those after which its models gave a request up."""
    reported: tuple[ev.UsageReported, ...] = ()
    """By its function or its hooks. A tool's reports are with its call."""
    tools_since_pause: frozenset[str] = frozenset()
    """Those that have run since its own resources were last closed in good order."""
    checks: dict[str, ev.Checked] = field(default_factory=dict)
    finishing: ev.Finishing | None = None
    ended: ev.Ended | None = None
    stops: list[tuple[int, ev.Ended]] = field(default_factory=list)
    """Every end so far, after how many steps."""
    elapsed: float = 0
    """Active seconds before `active_since`."""
    reused_seconds: float = 0
    """The part of `elapsed` that did not pass, since replies were reused."""
    active_since: float = 0
    last_active: float = 0

    @property
    def name(self) -> str:
        return self.definition.outline.name

    @property
    def path(self) -> str:
        return split_id(self.run_id)[1]

    @property
    def fork(self) -> ev.Fork | None:
        return self.started.fork

    @property
    def instructions(self) -> str | None:
        """What the caller's system messages and its pre-hooks added for every model and member."""
        added = self.checks["pre"].instructions if "pre" in self.checks else None
        if not self.given:
            return added
        given = [message.content for message in self.given if message.role == "system"]
        return "\n\n".join(filter(None, [*given, added])) or None

    @property
    def compaction(self) -> StepState | None:
        """The latest that gave a summary. It covers all that those before it did."""
        return next((each for each in reversed(self.compactions) if each.result and each.result.error is None), None)

    def step(self, number: int) -> StepState:
        return self.steps[number] if number >= 0 else self.compactions[-1 - number]

    @property
    def status(self) -> ev.RunStatus:
        return self.ended.status if self.ended else ev.RunStatus.running

    @property
    def keeps_changes(self) -> bool:
        """Whether it ended so that its changes to the state can be the session's."""
        return self.ended is not None and (self.status is ev.RunStatus.completed or self.ended.interrupted)

    @property
    def round(self) -> int:
        return self.steps[-1].plan.round if self.steps else 1

    @property
    def duration(self) -> float:
        return self.elapsed + (0 if self.ended else max(0, self.last_active - self.active_since))

    @property
    def answer_step(self) -> int | None:
        """The step whose output is, or is to become, the answer."""
        for step in reversed(self.steps):
            if step.plan.summary and not step.abandoned:
                return step.id
        if self.finishing is None:
            return None
        chosen = self.finishing.step
        for step in self.steps[chosen:] if self.heard else ():
            if step.plan.amends and step.plan.resumes == chosen:
                chosen = step.id
        return chosen

    def outstanding(self) -> list[StepState]:
        return [step for step in self.steps if step.outstanding]

    def public_steps(self) -> tuple[Step, ...]:
        return tuple(step.public(self.run_id) for step in self.steps)

    def changes(self, before: int | None = None) -> ev.Delta:
        """The run's changes to the state, up to a step."""
        deltas = [pre.state] if (pre := self.checks.get("pre")) else []
        deltas.append(self.changes_by_steps(before)[0])
        if before is None and (post := self.checks.get("post")):
            deltas.append(post.state)
        if before is None and self.ended and (self.ended.interrupted or self.definition.outline.kind == "function"):
            deltas.append(self.ended.state)
        return combined(deltas)

    def changes_by_steps(self, before: int | None = None) -> tuple[ev.Delta, list[str]]:
        """Those that its hooks did not make, and a warning for each clash between parallel steps."""
        groups: dict[int, list[tuple[str, ev.Delta]]] = {}
        for step in self.steps[:before]:
            if (delta := combined(step.deltas())) is not ev.NO_CHANGE:
                who = step.plan.member if step.is_member else self.name
                groups.setdefault(step.group, []).append((f"{who} (step {step.id})", delta))
        total, clashes = ev.NO_CHANGE, []
        for writes in groups.values():
            delta = writes[0][1]
            if len(writes) > 1:
                so_far = combined([pre.state, total]) if (pre := self.checks.get("pre")) else total
                delta, found = merged(applied(self.starting_state(), so_far), writes)
                clashes += found
            total = combined([total, delta])
        return total, clashes

    def starting_state(self) -> dict[str, Json]:
        return {} if self.started.state == "{}" else json.loads(self.started.state)

    def session_state(self, before: int | None = None, *extra: ev.Delta) -> dict[str, Json]:
        changes = self.changes(before)
        return applied(self.starting_state(), combined([changes, *extra]) if extra else changes)


def is_orderly(ended: ev.Ended) -> bool:
    """It completed, or waits between calls for a person, a larger budget or a dependency. Its work so far stands."""
    if ended.status in (ev.RunStatus.completed, ev.RunStatus.paused):
        return True
    return ended.holder is not None and ended.stop_reason not in ("timeout", "cancelled")


def unfinished(reason: StopReason, error: str, holder: str | None = None, fatal: bool = False) -> ev.Ended:
    status = {"error": ev.RunStatus.error, "cancelled": ev.RunStatus.cancelled}.get(reason, ev.RunStatus.stopped)
    return ev.Ended(status=status, stop_reason=reason, error=error, holder=holder, fatal=fatal)
