"""What a member is told, as a `Brief` and as a prompt."""

from collections.abc import Sequence

from teamtape.core.forks import steering_for
from teamtape.core.state import RunState, StepState
from teamtape.protocols.interface import is_work
from teamtape.schema.base import Json, as_text
from teamtape.schema.codec import decode_specs
from teamtape.schema.steps import SELF, SUPERVISOR, Brief, Step


def brief_for(run: RunState, step: StepState, outer: Brief | None) -> Brief:
    """`outer` is what this run was told, if it is a member's. A nested team passes that on."""
    plan = step.plan
    seen = [run.steps[number].public(run.run_id) for number in plan.sees]
    shown = _capped(seen, plan.max_chars, spare=plan.reviews)
    works = [seen for seen in shown if is_work(seen, run.definition.reviewer) and plan.reviews in (None, seen.id)]
    outputs = {seen.member: seen.output for seen in shown if seen.ok and seen.member and seen.member != SUPERVISOR}
    outer = outer or Brief(input=run.input, images=run.started.images)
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
        session_state=run.session_state(step.group),
    )


def _capped(steps: list[Step], max_chars: int | None, spare: int | None) -> list[Step]:
    """Share the room out evenly; what a short output leaves goes to the longer ones. Work under review stays whole."""
    if max_chars is None:
        return steps
    texts = {step.id: as_text(step.output) for step in steps if step.ok and step.id != spare}
    room, clipped = max_chars, {}
    for left, (number, text) in zip(range(len(texts), 0, -1), sorted(texts.items(), key=_length), strict=True):
        share = room // left
        if len(text) > share:
            mark = f" [cut from {len(text)} characters]"
            clipped[number] = (text[: max(0, share - len(mark))] + mark)[:share]
        room -= min(len(text), share)
    return [step.model_copy(update={"output": clipped[step.id]}) if step.id in clipped else step for step in steps]


def _length(item: tuple[int, str]) -> int:
    return len(item[1])


def prompt(brief: Brief, reviewing: bool) -> Json:
    """The brief as a user's message. It always holds the user's question, since a leader's task may be useless."""
    question = as_text(brief.input)
    reviewed = (
        next((step.id for step in reversed(brief.steps) if step.output == brief.work), None) if reviewing else None
    )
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
