"""Where a run can be forked, and the fork that an order asks for."""

from teamtape.core import transcript
from teamtape.core.fold import begin
from teamtape.core.library import Library
from teamtape.core.metrics import metrics_of
from teamtape.core.report import member_outputs
from teamtape.core.reuse import corrected
from teamtape.core.state import RunState
from teamtape.core.structured import Mismatch
from teamtape.schema.errors import RunNotContinuableError
from teamtape.schema.events import Cut, Fork, RunStatus
from teamtape.schema.names import nearest
from teamtape.schema.orders import Branch
from teamtape.schema.outputs import Checkpoint
from teamtape.schema.steps import SUPERVISOR


def cuts(run: RunState) -> dict[int, Cut]:
    """Each number of messages that a fork can keep, in order, with the steps that it takes to have them."""
    start, lines = len(transcript.preamble(run)), transcript.entries(run)
    found = {start: Cut()} | {start + index: entry.cut for index, entry in enumerate(lines) if entry.cut}
    calls = sum(len(entry.message.tool_calls) for entry in lines)
    paired = calls == sum(entry.message.role == "tool" for entry in lines)
    if lines and paired:
        last = run.steps[-1] if run.steps else None
        if last and last.result and last.result.error is not None and not last.is_member:
            found[start + len(lines)] = Cut(steps=len(run.steps), exchanges=len(last.exchanges))
        else:
            found[start + len(lines)] = Cut(steps=len(run.steps))
    return found


def fork_for(library: Library, source: RunState, order: Branch) -> Fork:
    fields = {"base": source.run_id, "position": library.position(source.run_id), "model": order.model}
    if order.follow_up and source.status is RunStatus.completed:
        return Fork(mode="follow_up", message_index=len(transcript.messages(source)), **fields)  # type: ignore[arg-type]
    if order.follow_up:
        raise RunNotContinuableError(
            f"Run {source.run_id} is {source.status.name}, and a follow-up needs a completed run. "
            "Go on with it first, or steer a fork of it with fork=True and additional_instructions=."
        )
    fork = Fork(mode="branch", steering=order.steering, **fields)  # type: ignore[arg-type]
    if order.at == "rerun":
        _check_members(source, [*order.rerun, *order.outputs])
        _check_corrections(source, order)
        return fork.model_copy(update={"mode": "rerun", "rerun": order.rerun, "outputs": order.outputs})
    if order.at == "end":
        index, cut = None, Cut(steps=len(source.steps))
        if source.status is RunStatus.completed:
            index = len(transcript.messages(source))
    elif order.at == "regenerate":
        index, cut = _before_answer(source)
        fork = fork.model_copy(update={"mode": "regenerate"})
    else:
        index, cut = _at_index(source, order.at)
    return _shortened(source, fork.model_copy(update={"cut": cut, "message_index": index}))


def _check_members(source: RunState, names: list[str]) -> None:
    asked = list(dict.fromkeys(step.plan.member or "" for step in source.steps if step.is_member))
    for name in names:
        if name not in asked:
            known = [member for member in asked if member != SUPERVISOR]
            raise ValueError(f"Run {source.run_id} did not ask a member named {name!r}. {nearest(name, known)}")


def _check_corrections(source: RunState, order: Branch) -> None:
    """A person's output must have the form that the member was asked for."""
    for name, output in order.outputs.items():
        plan = next(step.plan for step in reversed(source.steps) if step.plan.member == name)
        try:
            corrected(source, plan, output)
        except Mismatch as mismatch:
            raise ValueError(f"The correction of {name} does not have the form asked of it: {mismatch}.") from None


def _before_answer(source: RunState) -> tuple[int, Cut]:
    lines = transcript.entries(source)
    index = transcript.answer_start(lines)
    has_facts = any(step.result and step.result.error is None and step.is_member for step in source.steps) or any(
        call.ended for step in source.steps for call in step.calls
    )
    has_answer = any(not entry.steering for entry in lines[index:])
    if not (has_facts or has_answer or source.regenerating):
        raise ValueError(
            f"Run {source.run_id} holds no answer and no results, so there is nothing to regenerate from. "
            "Call continue_run without regenerate to go on with it."
        )
    summary = next((step.id for step in source.steps if step.plan.summary), len(source.steps))
    cut = lines[index].cut if index < len(lines) else None
    if source.fork and source.fork.mode == "regenerate":
        cut = source.fork.cut
    elif cut is None or cut.steps > summary:
        cut = Cut(steps=summary)
    return len(transcript.preamble(source)) + index, cut


def _at_index(source: RunState, at: int | str) -> tuple[int, Cut]:
    places = cuts(source)
    first, length = min(places), len(transcript.messages(source))
    wanted = first if isinstance(at, str) else at
    if not first <= wanted <= length:
        earlier = " To go further back, fork the run that it follows up." if source.prelude and wanted < first else ""
        raise ValueError(f"continue_from={at} is out of range: this run allows {first} to {length}.{earlier}")
    index = max(place for place in places if place <= wanted)
    return index, places[index]


def _shortened(source: RunState, fork: Fork) -> Fork:
    """Regenerating a regeneration keeps nothing of it, so refer past it and let no chain build up."""
    earlier = source.fork
    if earlier and earlier.mode == fork.mode == "regenerate":
        return fork.model_copy(update={"source": source.run_id, "base": earlier.base, "position": earlier.position})
    return fork


def checkpoints_of(library: Library) -> list[Checkpoint]:
    source = library.top
    said = transcript.messages(source)
    found: list[Checkpoint] = []
    for index, cut in cuts(source).items():
        fork = Fork(mode="regenerate", base=source.run_id, position=library.position(source.run_id), cut=cut)
        kept = begin("", source.started.model_copy(update={"fork": fork}), 0, source)
        members = member_outputs(library, kept, None)
        names = [call.call.name for step in kept.steps for call in step.calls if call.ended]
        names += [output.name for output in members.values()]
        last = said[index - 1]
        if not found:
            label = "after the question"
        elif last.role == "tool":
            new = names[len(found[-1].reuses) :]
            label = f"after the results of {', '.join(dict.fromkeys(new)) or 'the calls'}"
        else:
            label = "after the answer" if last.role == "assistant" else "after the instruction"
        found.append(
            Checkpoint(message_index=index, label=label, reuses=names, reused=metrics_of(library, kept).reused)
        )
    return found
