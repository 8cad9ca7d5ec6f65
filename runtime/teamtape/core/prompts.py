"""What a run's own model is sent, and what a member is told, as a `Brief` and as a prompt."""

from collections.abc import Sequence

from teamtape.core import transcript
from teamtape.core.clipping import clipped_message
from teamtape.core.forks import steering_for
from teamtape.core.history import dialogue, shortened, uncovered
from teamtape.core.state import RunState, StepState
from teamtape.core.structured import OutputSchema
from teamtape.protocols.delegation import DELEGATE, delegate_tool
from teamtape.protocols.interface import is_work
from teamtape.schema.base import Json, as_text
from teamtape.schema.chat import Message, ModelRequest, Text, ToolSpec
from teamtape.schema.codec import decode_specs
from teamtape.schema.history import EarlierTurn, Shortening
from teamtape.schema.steps import SELF, SUPERVISOR, Brief, Step

CALLED_IN_SUMMARY = "The model called a tool when it was asked only for the answer."


def kept_turns(earlier: Sequence[EarlierTurn], count: int) -> list[EarlierTurn]:
    """The latest so many turns, and any summary."""
    turns = [number for number, turn in enumerate(earlier) if not turn.summary]
    dropped = set(turns[: max(0, len(turns) - count)])
    return [turn for number, turn in enumerate(earlier) if number not in dropped]


def own_messages(run: RunState, step: StepState) -> list[Message]:
    """What follows the question, less what a summary covers."""
    covers = run.compaction.covers if run.compactions and run.compaction else None
    return [entry.message for entry in uncovered(transcript.entries(run, step), covers.place if covers else None)]


def request_for(
    run: RunState,
    step: StepState,
    earlier: Sequence[EarlierTurn],
    outer_offers: Sequence[ToolSpec] = (),
    output_schema: OutputSchema | None = None,
    shortening: Shortening | None = None,
) -> ModelRequest:
    system, own = transcript.system_message(run), own_messages(run, step)
    if shortening:
        earlier = [
            shortened(dialogue(turn) if shortening.dialogue_only else turn, shortening.max_chars) for turn in earlier
        ]
        own = [clipped_message(each, shortening.max_chars) if each.role == "tool" else each for each in own]
    messages = [
        *([system] if system.content else []),
        *(message for turn in earlier for message in turn.messages),
        transcript.question(run),
        *own,
    ]
    schema = output_schema.schema if output_schema else None
    if not step.plan.summary:
        tools = (*run.definition.tools, *decode_specs(step.plan.offers), *outer_offers)
        # A first miss before any call may be "Let me look that up", and enforcing the schema then invents an answer.
        misses = sum(bool(each.discarded and each.discarded.retort) for each in step.exchanges) if schema else 0
        needs_schema = misses > 1 or (misses > 0 and any(each.calls for each in run.steps))
        return ModelRequest(messages=tuple(messages), tools=tools, output_schema=schema, needs_schema=needs_schema)
    if any(exchange.discarded and exchange.discarded.reason == CALLED_IN_SUMMARY for exchange in step.exchanges):
        return ModelRequest(messages=tuple(_without_calls(messages)), output_schema=schema)
    # The same tools as before, so that the provider's cache still knows the prompt's prefix.
    tools = (*run.definition.tools, *_offered_before(run), *outer_offers)
    choice = "none" if tools else "auto"
    return ModelRequest(messages=tuple(messages), tools=tools, tool_choice=choice, output_schema=schema)  # type: ignore[arg-type]


def _offered_before(run: RunState) -> tuple[ToolSpec, ...]:
    offers = [step.plan.offers for step in run.steps if step.plan.member == SELF and step.plan.offers]
    specs = decode_specs(offers[-1] if offers else None)
    members = tuple(name for name in run.definition.outline.members if name != SUPERVISOR)
    if members and not any(spec.name == DELEGATE for spec in specs):
        return (*specs, delegate_tool(members))
    return specs


def _without_calls(messages: Sequence[Message]) -> list[Message]:
    """The same facts as plain text, for a model that will not leave tools alone."""
    plain: list[Message] = []
    calls: dict[str, str] = {}
    for message in messages:
        calls |= {call.id: f"{call.name}({call.arguments})" for call in message.tool_calls}
        if message.role == "tool":
            text = Text(text=f"Result of {calls.get(message.tool_call_id or '')}:\n{message.content}")
            message = Message(
                role="user", parts=(text, *(part for part in message.parts if not isinstance(part, Text)))
            )
        elif message.tool_calls:
            continue
        if plain and plain[-1].role == message.role == "user":
            # Some chat templates refuse two user messages in a row.
            message = Message(role="user", parts=(*plain.pop().parts, Text(text="\n\n"), *message.parts))
        plain.append(message)
    return plain


def brief_for(run: RunState, step: StepState, outer: Brief | None) -> Brief:
    """`outer` is what this run was told, if it is a member's. A nested team passes that on."""
    plan = step.plan
    seen = [run.steps[number].public(run.run_id) for number in plan.sees]
    shown = _capped(seen, plan.max_chars, spare=plan.reviews)
    works = [seen for seen in shown if is_work(seen, run.definition.reviewer) and plan.reviews in (None, seen.id)]
    outputs = {seen.member: seen.output for seen in shown if seen.ok and seen.member and seen.member != SUPERVISOR}
    outer = outer or Brief(input=run.input, images=run.started.images, files=run.started.files)
    # A leader, supervisor or member who wrote the task knew the outer one. A protocol's fixed text does not.
    relayed = plan.task and plan.decided_by != "protocol"
    return Brief(
        input=outer.input,
        task=plan.task if relayed else "\n\n".join(filter(None, [outer.task, plan.task])),
        outputs=outer.outputs | outputs,
        feedback=outer.feedback if plan.feedback is None else plan.feedback,
        work=works[-1].output if works else outer.work,
        steps=tuple(shown),
        round=plan.round,
        instructions="\n\n".join(filter(None, [run.instructions, steering_for(run, step) or outer.instructions]))
        or None,
        offers=tuple(spec.name for spec in decode_specs(plan.offers)),
        images=outer.images,
        files=outer.files,
        session_state=run.session_state(step.group),
    )


def _capped(steps: list[Step], max_chars: int | None, spare: int | None) -> list[Step]:
    """Share the room out evenly; what a short output leaves goes to the longer ones. Work under review stays whole."""
    if max_chars is None:
        return steps
    texts = {step.id: as_text(step.output) for step in steps if step.ok and step.id != spare}
    room, clipped = max_chars, {}
    for served, (number, text) in enumerate(sorted(texts.items(), key=lambda item: len(item[1]))):
        share = room // (len(texts) - served)
        if len(text) > share:
            mark = f" [cut from {len(text)} characters]"
            clipped[number] = (text[: max(0, share - len(mark))] + mark)[:share]
        room -= min(len(text), share)
    return [step.model_copy(update={"output": clipped[step.id]}) if step.id in clipped else step for step in steps]


def prompt(brief: Brief, reviewing: bool) -> Json:
    """The brief as a user's message. It always holds the user's question, since a leader's task may be useless."""
    question = as_text(brief.input)
    reviewed = next((step.id for step in reversed(brief.steps) if reviewing and step.output == brief.work), None)
    told = {step.member for step in brief.steps}
    outer = [f"{name}:\n{as_text(output)}" for name, output in brief.outputs.items() if name not in told]
    sections = {
        "Your task": brief.task if brief.task != question else "",
        "What has happened so far": "\n\n".join([*outer, *_told(brief.steps, leave_out=reviewed)]),
        "The work to review": as_text(brief.work) if reviewing else "",
        "Feedback to address": brief.feedback,
        "Further instructions": brief.instructions,
    }
    parts = [f"{title}:\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([f"The user's request:\n{question}", *parts]) if parts else brief.input


def _told(steps: Sequence[Step], leave_out: int | None) -> list[str]:
    lines = []
    for step in steps:
        who = "leader" if step.member == SELF else step.member
        if step.kind == "refuse":
            lines.append(f"A move was refused: {step.reason}")
        elif step.error is not None:
            lines.append(f"{who} failed: {step.error}")
        elif step.id != leave_out:
            calls = "".join(f"\n{move.name}({as_text(move.arguments)})" for move in step.moves)
            lines.append(f"{who}:\n{as_text(step.output) if step.output or not calls else ''}{calls}")
    return lines
