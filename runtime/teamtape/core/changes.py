"""Whether an unfinished run can go on under a team's present definition."""

from collections.abc import Iterator

from teamtape.core.replay import ReplayedRuns
from teamtape.core.state import RunState
from teamtape.schema.events import Outline
from teamtape.schema.steps import SELF


def obstacles(replay: ReplayedRuns, run: RunState, then: Outline, now: Outline) -> Iterator[str]:
    """Changed instructions, models and code are no obstacle: fixing those is often why a run is resumed."""
    if then.kind != now.kind:
        yield f"{then.name} was {_a(then.kind)} and is now {_a(now.kind)}"
        return
    if then.protocol != now.protocol and not run.regenerating:
        yield f"the protocol of {then.name} was {then.protocol} and is now {now.protocol}"
        return
    for step in run.outstanding():
        member = step.plan.member or ""
        if member == SELF:
            waiting = {call.call.name for call in step.calls if not call.ended}
            gone = sorted(waiting.intersection(then.tools).difference(now.tools))
            yield from (f"{then.name} no longer has the tool {name}" for name in gone)
        elif member not in now.members:
            yield f"{then.name} no longer has the member {member}"
        elif child := replay.child(step.origin):
            yield from obstacles(replay, child, child.definition.outline, now.members[member])


def _a(kind: str) -> str:
    return f"an {kind}" if kind == "agent" else f"a {kind}"
