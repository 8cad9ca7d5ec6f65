"""Which features a program really uses, and a small sample that uses them all."""

import dataclasses
import functools
import itertools
import typing
from collections.abc import Iterator

from generated import behaviour, program as p
from generated.generating import DECISIONS, MEANWHILE, generate
from generated.model import expected
from generated.model.protocols import PROTOCOLS

_OUTCOMES = {
    *(f"status {each}" for each in ("COMPLETED", "PAUSED", "STOPPED", "ERROR", "CANCELLED")),
    *(f"warning {each}" for each in ("converted", "clash", "not kept", "other turn")),
    *(f"stop {each}" for each in ("max_model_calls", "max_tool_calls", "aborted", "rejected")),
    *(f"shown {each}" for each in ("#changed", "#permit", "#steer", "#rule", "#fixed", "#draft", "#fail", "#stamp")),
    *("nested team", "forgotten dependency", "settled in part", "overlapping runs", "streamed text"),
    *("earlier turns shown", "confirmed after a later call", "toolkit built again", "toolkit used again"),
}


def every_feature() -> set[str]:
    """A new record or field in `program.py` joins these by itself."""
    features = _OUTCOMES | {f"decision {each}" for each in DECISIONS}
    features |= {f"meanwhile {each}" for each in MEANWHILE}
    features |= {f"protocol={each}" for each in PROTOCOLS}
    features |= {f"effect={each}" for each in (*behaviour.EFFECTS, *behaviour.OTHER_TOOLS)}
    for record in vars(p).values():
        if dataclasses.is_dataclass(record) and record not in (p.Outcome, p.Action, p.Fork):
            features.add(record.__name__)
            for field in dataclasses.fields(record):
                literals = [
                    x for x in (field.type, *typing.get_args(field.type)) if typing.get_origin(x) is typing.Literal
                ]
                values = [value for each in literals for value in typing.get_args(each) if value != field.default]
                features |= {field.name, *(f"{field.name}={value}" for value in values)}
    return features


def features_used(program: p.Program) -> Iterator[str]:
    """A member counts only if it works, and a tool only if it runs or waits."""
    outcomes = expected(program)
    reached = {entry[0] for outcome in outcomes for entry in outcome.requests}
    reached |= {entry[1] for outcome in outcomes for entry in (*outcome.tools_run, *outcome.waiting)}
    for part in p.parts(program):
        if isinstance(part, p.Member | p.Tool) and not any(getattr(x, "name", "") in reached for x in p.parts(part)):
            continue
        yield type(part).__name__
        for name, value in p.chosen(part).items():
            if name == "dependency_as" and not any(
                "lookup" in entry[1] for each in outcomes for entry in each.tools_run
            ):
                continue
            yield from (name, f"{name}={value}" if isinstance(value, str) else name)
        if isinstance(part, p.Team) and part is not program.top:
            yield "nested team"
    if any(_overtaken(part, outcomes) for part in p.parts(program) if isinstance(part, p.Reply)):
        yield "confirmed after a later call"
    noted = [entry for outcome in outcomes for entry in set(outcome.tools_run) if entry[1] == "note"]
    if len(noted) > len(set(noted)):
        yield "toolkit built again" if program.built_per_request else "toolkit used again"
    waiting = {}
    for action, outcome in zip(program.actions, outcomes, strict=True):
        yield from _outcome_features(outcome)
        if isinstance(action, p.Resume):
            yield from (f"decision {each}" for each in action.decisions.values())
            if 0 < len(action.decisions) < len(waiting[action.run]):
                yield "settled in part"
        if outcome.status == "COMPLETED" and any(calls for run, calls in waiting.items() if run != action.run):
            yield "overlapping runs"
        if outcome.status:
            waiting[action.run] = set(outcome.waiting)
        for other, result in zip(action.meanwhile.actions if action.meanwhile else (), outcome.meanwhile, strict=True):
            yield f"meanwhile {getattr(other, 'if_busy', 'send')}"
            if result.status:
                waiting[other.run] = set(result.waiting)


def _overtaken(reply: p.Reply, outcomes: list[p.Outcome]) -> bool:
    ran = {amount for outcome in outcomes for _, _, amount in outcome.tools_run}
    tools = [call.tool for call in reply.calls if call.amount in ran and call.tool.effect in ("add", "append")]
    return any(a.gate and not b.gate and a.effect == b.effect for a, b in itertools.combinations(tools, 2))


def _outcome_features(outcome: p.Outcome) -> Iterator[str]:
    yield from (f"status {outcome.status}", f"stop {outcome.stop_reason}")
    yield from (f"stop {name}" for name, _ in outcome.stops)
    yield from (f"warning {kind}" for kind, _ in outcome.warnings)
    yield from (f"shown {mark.partition('.')[0]}" for mark in behaviour.marks(outcome.requests))
    if outcome.streamed:
        yield "streamed text"
    if outcome.status == "ERROR" and outcome.state is None:
        yield "forgotten dependency"
    if any(sum("#q" in line for line in shown) > 1 for _, shown in outcome.requests):
        yield "earlier turns shown"


@functools.cache
def quick_sample() -> list[int]:
    """The first seed that uses each feature."""
    missing, seeds = every_feature(), []
    for seed in range(1000):
        if not missing:
            break
        if found := missing.intersection(features_used(generate(seed))):
            missing -= found
            seeds.append(seed)
    return seeds
