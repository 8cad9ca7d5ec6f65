"""Checkpoints: the places where a run can be cut."""

from teamtape.core import transcript
from teamtape.core.state import RunState
from teamtape.schema.errors import Advice, RunNotContinuableError
from teamtape.schema.events import Cut, RunStatus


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


def before_answer(source: RunState) -> tuple[int, Cut]:
    lines = transcript.entries(source)
    index = transcript.answer_start(lines)
    has_facts = any(step.result and step.result.error is None and step.is_member for step in source.steps)
    has_facts |= any(call.ended for step in source.steps for call in step.calls)
    has_answer = any(not entry.steering for entry in lines[index:])
    if not (has_facts or has_answer or source.regenerating):
        problem = f"Run {source.run_id} holds no answer and no results, so there is nothing to regenerate from."
        ways = ("Call continue_run without regenerate", "Use teamtape resume")
        if source.status is RunStatus.cancelled:
            ways = ("Call continue_run with fork=True", "Use teamtape resume --fork")
        raise RunNotContinuableError(problem, advice=Advice(*(f"{way} to go on with it." for way in ways)))
    summary = next((step.id for step in source.steps if step.plan.summary), len(source.steps))
    cut = lines[index].cut if index < len(lines) else None
    if cut is None or cut.steps > summary:
        cut = Cut(steps=summary)
    return len(transcript.preamble(source)) + index, cut


def heard_before(source: RunState, index: int) -> int:
    """How many of the user's later messages are among so many messages."""
    return sum(entry.heard for entry in transcript.entries(source)[: index - len(transcript.preamble(source))])


def steps_across(source: RunState, index: int) -> tuple[int, ...]:
    """If the last of so many messages is one that the user sent, the members' steps that went on with it."""
    kept = transcript.entries(source)[: index - len(transcript.preamble(source))]
    if not (kept and kept[-1].heard):
        return ()
    count = sum(entry.heard for entry in kept)
    begun = source.steps[: source.heard[count - 1].place[0]]
    return tuple(step.id for step in begun if step.is_member and step.heard >= count)


def _after_last_user(source: RunState, places: dict[int, Cut]) -> int:
    first = min(places)
    after = max((first + index for index, entry in enumerate(transcript.entries(source), 1) if entry.heard), default=0)
    return min((place for place in places if place >= after), default=max(places))


def at_index(source: RunState, at: int | str) -> tuple[int, Cut]:
    places = cuts(source)
    first, length = min(places), len(transcript.messages(source))
    wanted = _after_last_user(source, places) if isinstance(at, str) else at
    if not first <= wanted <= length:
        earlier = " To go further back, fork the run that it follows up." if source.prelude and wanted < first else ""
        allowed = f"{at} is out of range: this run allows {first} to {length}.{earlier}"
        ways = [f" To replace the question, use {way}." * (wanted == first - 1) for way in ("edit=", "--edit")]
        advice = Advice(f"continue_from={allowed}{ways[0]}", f"--from {allowed}{ways[1]}")
        raise RunNotContinuableError("", advice=advice)
    index = max(place for place in places if place <= wanted)
    return index, places[index]
