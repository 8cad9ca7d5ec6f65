"""A run's steps as chat messages, and the places where they can be cut."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from teamtape.core.clipping import READ_RESULT, result_id, with_reference
from teamtape.core.state import CallState, Exchange, RunState, StepState
from teamtape.protocols.delegation import DELEGATE
from teamtape.schema.base import as_text, digest
from teamtape.schema.chat import Message, Text, ToolCall
from teamtape.schema.events import Cut, Place, RunStatus
from teamtape.schema.steps import SELF, SUPERVISOR

ENGINE = "engine"
NEW_MESSAGE = "The user sent a message that the answer had not seen."


class Entry(NamedTuple):
    message: Message
    cut: Cut | None = None
    """What a fork keeps to have just the messages before this one, if it can."""
    steering: bool = False
    place: Place = (0, 0)
    heard: bool = False
    """It is a message that the user sent into the run."""
    answered: bool = False
    """It is an answer that the user had, and replied to with such a message."""


def place_of(cut: Cut) -> Place:
    return (cut.steps, 0) if cut.exchanges is None else (cut.steps - 1, cut.exchanges)


def given_messages(run: RunState) -> list[Message]:
    """The conversation that the caller gave before the question. Its system messages are in `run.instructions`."""
    return [message for message in run.given if message.role != "system"]


def question(run: RunState) -> Message:
    return Message(role="user", parts=(Text(text=as_text(run.input)), *run.started.images, *run.started.files))


def system_message(run: RunState) -> Message:
    system = run.definition.system
    added = [text for text in (run.instructed and run.instructed.text, run.instructions) if text]
    return Message.of("system", "\n\n".join([system, *added])) if added else _system_message(system)


@lru_cache(maxsize=256)
def _system_message(text: str) -> Message:
    return Message.of("system", text)


def preamble(run: RunState) -> list[Message]:
    """The messages up to and including the turn's question."""
    if run.definition.outline.kind == "function":
        return [question(run)]
    earlier = [message for turn in run.prelude for message in turn]
    return [system_message(run), *earlier, *given_messages(run), question(run)]


def entries(run: RunState, speaker: StepState | None = None) -> list[Entry]:
    """What follows the question: all of it, or what the model is sent for the step `speaker`."""
    return _Projection(run, speaker).build()


def closed_entries(run: RunState) -> list[Entry]:
    """Of a run that has no answer: every call gets a result, since a request may hold none without."""
    return _Projection(run, None, closed=True).build()


def whole_result(run: RunState, name: str) -> str | None:
    """A result that the transcript shows only in part."""
    projection = _Projection(run, None)
    projection.build()
    return projection.clipped.get(name)


def messages(run: RunState) -> list[Message]:
    return [*preamble(run), *(entry.message for entry in entries(run))]


def turn_messages(run: RunState) -> tuple[Message, ...]:
    """A finished run as later turns see it."""
    return (*given_messages(run), question(run), *(entry.message for entry in entries(run) if not entry.steering))


def answer_start(lines: Sequence[Entry]) -> int:
    """Where the trailing replies without calls begin, along with the steering that led to them."""
    index = len(lines)
    while index and (lines[index - 1].steering or is_answer(lines[index - 1].message)):
        index -= 1
    return index


def is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.tool_calls


def step_result(step: StepState) -> str:
    """What the team's model is told about a member's step. A failure is named as one."""
    if step.plan.member is None:
        return f"Refused: {step.plan.reason}"
    if step.result is None:
        return f"Error: {step.plan.member} did not finish."
    if step.result.error is not None:
        return f"Error: {step.plan.member} failed: {step.result.error}"
    calls = [f"Called {move.name}({as_text(move.arguments)})." for move in step.result.moves]
    said = [] if calls and not step.result.output else [as_text(step.result.output)]
    return "\n".join(said + calls)


def _steering_cut(run: RunState) -> Cut:
    """Steering follows what the fork kept. Of a step that the model had not finished, that is its replies so far."""
    assert run.fork is not None and run.base is not None
    cut = run.fork.cut
    if cut.exchanges is None:
        for step in run.base.steps[run.inherited : cut.steps]:
            if step.plan.member == SELF and (step.result is None or step.result.error is not None):
                return Cut(steps=step.id + 1, exchanges=len(step.exchanges))
    return cut


def _answers_by_call(steps: Sequence[StepState]) -> dict[tuple[int, str], list[StepState]]:
    """By the step and the id of the call that they answer. An id that is used again means its latest call."""
    made_by: dict[str | None, int] = {}
    answers: dict[tuple[int, str], list[StepState]] = {}
    for step in steps:
        if step.plan.member == SELF:
            made_by |= {call.call.id: step.id for call in step.calls}
        elif (call_id := step.plan.answers) is not None and call_id in made_by:
            answers.setdefault((made_by[call_id], call_id), []).append(step)
    return answers


class _Projection:
    def __init__(self, run: RunState, speaker: StepState | None, closed: bool = False) -> None:
        self.run, self.speaker, self.closed = run, speaker, closed
        self.steps = run.steps if speaker is None else [*run.steps[: speaker.group], speaker]
        self.answers = _answers_by_call(self.steps)
        self.lines: list[Entry] = []
        self.kept = 0  # A fork needs this many steps to have the lines so far.
        self.shown: set[int] = set()
        self.last_spoken: int | None = None
        self.steer = run.steering if run.steers_transcript else None
        self.told = 0  # Of the user's later messages.
        self.place: Place = (0, 0)
        self.clipped: dict[str, str] = {}

    def build(self) -> list[Entry]:
        for _, members in groupby(self.steps, key=lambda step: step.group):
            group = list(members)
            # A summary first takes away the answer that it replaces, and then hears what came after that.
            self.place = (group[0].id, -1 if group[0].plan.summary else 0)
            self._hear(Cut(steps=self.kept))
            self._steer_before(group[0].id, 0)
            self._members([step for step in group if self._is_delegation(step)])
            for step in group:
                if step.plan.member == SELF:
                    self._own(step, alone=len(group) == 1)
        self.place = (len(self.run.steps), 0)
        self._hear(Cut(steps=self.kept))
        self._steer_before(len(self.run.steps), 0)
        if self.speaker is None:
            self._answer()
        return self.lines

    def _is_delegation(self, step: StepState) -> bool:
        hidden = step.plan.member == SUPERVISOR or step.plan.decided_by == ENGINE
        return step.is_member and not hidden and step.id not in self.shown

    def _add(self, message: Message, cut: Cut | None = None, steering: bool = False) -> None:
        self.lines.append(Entry(message, cut, steering, self.place))

    def _hear(self, cut: Cut | None) -> None:
        """Add the user's messages that came before this place."""
        while self.told < len(self.run.heard) and (heard := self.run.heard[self.told]).place <= self.place:
            # A member that went on with the message has one result, so a fork cannot keep that and leave this.
            members = (step for step in self.run.steps[: self.place[0]] if step.is_member)
            before = None if any(step.heard > self.told for step in members) else cut
            if heard.answer is not None:
                self.lines.append(Entry(Message.of("assistant", heard.answer), before, place=self.place, answered=True))
                before = None
            self.lines.append(Entry(Message.of("user", heard.text), before, place=self.place, heard=True))
            self.told += 1

    def _shown(self, result: str) -> str:
        if (most := self.run.definition.max_tool_result_chars) is None or len(result) <= most:
            return result
        self.clipped[name := result_id(result)] = result
        return with_reference(result, most, name)

    def _enter(self, step: StepState) -> Cut | None:
        """Count the step's whole batch as kept, and return the cut before it."""
        cut = Cut(steps=self.kept) if step.id >= self.kept else None
        end = step.id + 1
        while end < len(self.run.steps) and self.run.steps[end].group == step.group:
            end += 1
        self.kept = max(self.kept, end)
        return cut

    def _steer_before(self, step: int, exchange: int) -> None:
        if self.steer is not None:
            cut = _steering_cut(self.run)
            if (step, exchange) >= place_of(cut):
                self._add(Message.of("user", self.steer), cut, steering=True)
                self.steer = None

    def _members(self, steps: list[StepState]) -> None:
        """Members that the protocol asked appear as if the model had delegated to them."""
        if not steps:
            return
        calls = tuple(
            ToolCall(
                id=f"call_{digest(step.origin.run_id, step.origin.step)}",
                name=DELEGATE,
                arguments=json.dumps({"member_id": step.plan.member, "task": step.plan.task}, ensure_ascii=False),
            )
            for step in steps
        )
        self._add(Message(role="assistant", tool_calls=calls), self._enter(steps[0]))
        for call, step in zip(calls, steps, strict=True):
            if self.closed or not step.outstanding:
                self._add(Message.of("tool", self._shown(step_result(step)), call.id))
        self.last_spoken = None

    def _own(self, step: StepState, alone: bool) -> None:
        plan, live = step.plan, step is self.speaker
        if plan.summary and not (self.lines and self.lines[-1].steering and not plan.task):
            del self.lines[answer_start(self.lines) :]
        self.place = (step.id, 0)
        self._hear(Cut(steps=self.kept) if step.id >= self.kept else None)
        said = "\n\n".join(filter(None, [plan.task, plan.feedback]))
        stale_steering = plan.summary and step.id < self.run.inherited
        if said and not stale_steering:
            self._add(Message.of("user", said), self._enter(step), steering=plan.summary)
        shown = 0  # A fork keeps no discarded reply that came after its last message.
        for number, exchange in enumerate(step.exchanges):
            self.place = (step.id, number)
            inside = Cut(steps=step.id + 1, exchanges=shown) if alone else None
            if self.run.heard:
                self._hear(Cut(steps=self.kept) if step.id >= self.kept else inside)
            self._steer_before(step.id, number)
            if exchange.discarded is None:
                shown = number + 1
                self._add(exchange.replied.message, self._enter(step) or inside)
                self._results(step, exchange)
                self.last_spoken = step.id
            elif live and exchange.discarded.retort:
                self._add(Message.of("assistant", exchange.replied.message.content or ""))
                self._add(Message.of("user", exchange.discarded.retort))

    def _results(self, step: StepState, exchange: Exchange) -> None:
        for call in exchange.calls:
            if (text := self._result(step, call)) is not None:
                text = text if call.call.name == READ_RESULT else self._shown(text)
                if call.edited is not None:
                    text = f"A person changed the arguments of this call to {as_text(call.edited)}.\n{text}"
                attached = call.ended.images + call.ended.files if call.ended else ()
                self._add(Message(role="tool", parts=(Text(text=text), *attached), tool_call_id=call.call.id))

    def _result(self, step: StepState, call: CallState) -> str | None:
        if call.ended:
            return as_text(call.ended.output) if call.ended.error is None else f"Error: {call.ended.error}"
        if step.outstanding and not self.closed:
            return None
        if step.result is None or call.call.id not in {move.id for move in step.result.moves}:
            return "Error: the outcome of this call is unknown." if call.open else "Error: this call was not made."
        answers = self.answers.get((step.id, call.call.id), [])
        for answer in answers:
            self.shown.add(answer.id)
            self._enter(answer)
        if not self.closed and any(answer.outstanding for answer in answers):
            return None
        if len(answers) > 1:
            return "\n\n".join(f"{answer.plan.member}: {step_result(answer)}" for answer in answers)
        if answers:
            return step_result(answers[0])
        # No ask settles this move, so the engine does, once the run has moved on.
        if self.run.status is RunStatus.completed:
            return "Noted."
        later = self.run.steps[step.id + 1 : step.id + 2]
        if later and later[0].plan.summary and self.run.regenerating:
            return "Error: this call was not made."
        return "Noted." if later else "Error: this call was not made." if self.closed else None

    def _answer(self) -> None:
        """The transcript ends with the answer, whoever wrote it."""
        ended = self.run.ended
        if ended is None or ended.status is not RunStatus.completed or ended.moves:
            return
        answer = Message.of("assistant", as_text(ended.output))
        if self.last_spoken == self.run.answer_step and self.lines and is_answer(self.lines[-1].message):
            post = self.run.checks.get("post")
            if post and post.replacement:
                self.lines[-1] = self.lines[-1]._replace(message=answer)
        else:
            self._add(answer, Cut(steps=self.kept))
