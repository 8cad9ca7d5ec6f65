"""Each protocol, as a plain function that returns the step with the answer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from generated import behaviour
from generated.model.records import SELF, Failure, Request, Step, Work

if TYPE_CHECKING:
    from generated.model.runs import Run


def latest(steps: Sequence[Step]) -> list[Step]:
    """Each member's latest output, and its failure if that came later."""
    last = {step.member: step for step in steps}
    last_output = {step.member: step for step in steps if step.ok}
    return [step for step in steps if step.member != SELF and step in (last[step.member], last_output.get(step.member))]


def _names(run: "Run") -> list[str]:
    return [member.name for member in run.member.members]


def _delegations(run: "Run", step: Step) -> list[Request]:
    made = sum(each.reply is not None for each in run.steps) - 1
    tasks = (behaviour.task(run.member.name, made, place) for place in range(len(step.reply.delegates)))
    return [Request(name, task, by_leader=True) for name, task in zip(step.reply.delegates, tasks, strict=True)]


def _abort_on_failure(steps: Sequence[Step]) -> None:
    for step in steps:
        if not step.ok:
            raise Failure("aborted", step.error)


def _answered(steps: Sequence[Step]) -> list[Step]:
    if not any(step.ok for step in steps):
        raise Failure("aborted", [step.error for step in steps])
    return [step for step in steps if step.ok]


def coordinate(run: "Run") -> Work[Step]:
    while (step := (yield from run.reply())).reply:
        if step.transfer:
            run.report("Noted.")
            break
        steps = yield from run.ask(_delegations(run, step))
        run.report(*(each.said for each in steps))
    return step


def route(run: "Run") -> Work[Step]:
    choice = yield from run.reply()
    [step] = yield from run.ask(_delegations(run, choice))
    run.report(step.said)
    _abort_on_failure([step])
    return step


def sequential(run: "Run") -> Work[Step]:
    team, feedback, work = run.member, "", None
    for _ in range(2):  # A team that reworks has max_rounds=2.
        for name in _names(run):
            [step] = yield from run.delegate([Request(name, sees=latest(run.steps), feedback=feedback)])
            if not team.skips_failures:
                _abort_on_failure([step])
            work = step if step.ok else work
        if work is None:
            raise Failure("aborted", step.error)
        if team.reviewer is None:
            return work
        [verdict] = yield from run.delegate([Request(team.reviewer.name, sees=latest(run.steps))])
        if verdict.output["approved"] or not team.reworks:
            return work
        feedback = verdict.output["feedback"]
    raise Failure("max_rounds")


def broadcast(run: "Run") -> Work[Step]:
    _answered((yield from run.delegate([Request(name) for name in _names(run)])))
    return (yield from run.reply())


def hierarchical(run: "Run") -> Work[Step]:
    for place, [name] in enumerate(run.member.waves):
        yield from run.delegate([Request(name, behaviour.task(run.member.name, 0, place), latest(run.steps))])
        run.supervise()
    if not (work := [step for step in run.steps if step.ok]):
        raise Failure("aborted", "#nothing")
    return work[-1]


def tasks(run: "Run") -> Work[Step]:
    plan = yield from run.reply()
    done: list[Step] = []
    wave: list[Step] = []
    for number, names in enumerate(plan.reply.plans):
        wanted = [(name, behaviour.task(run.member.name, number, place)) for place, name in enumerate(names)]
        wave = yield from run.ask([Request(name, task, wave, by_leader=True) for name, task in wanted])
        done += wave
        if not all(step.ok for step in wave):
            break
    run.report([step.said for step in done])
    if errors := [step.error for step in done if not step.ok]:
        run.tell(errors)
    return (yield from run.reply())


def handoff(run: "Run") -> Work[Step]:
    name, task = run.previous or _names(run)[0], ""
    while True:
        [step] = yield from run.delegate([Request(name, task, latest(run.steps))])
        _abort_on_failure([step])
        if not step.transfer:
            return step
        name, task = step.transfer


def graph(run: "Run") -> Work[Step]:
    for names in run.member.waves:
        steps = yield from run.delegate([Request(name, sees=latest(run.steps)) for name in names])
        _abort_on_failure(steps)
    return steps[-1]


def debate(run: "Run") -> Work[Step]:
    yield from run.delegate([Request(name) for name in _names(run)])
    return (yield from count_votes(run))


def count_votes(run: "Run") -> Work[Step]:
    while True:
        votes, camps = _answered(list({step.member: step for step in run.steps}.values())), {}
        for step in votes:
            camps.setdefault(behaviour.vote(step.output), []).append(step)
        if len(camps) == 1 or not run.rounds_left:
            break
        run.rounds_left -= 1
        yield from run.delegate([Request(step.member, sees=votes) for step in votes])
    leading = [camp[0] for camp in camps.values() if len(camp) == max(map(len, camps.values()))]
    if len(leading) == 1 or not run.member.leader_breaks_ties:
        return leading[0]
    run.tell("It is a tie.")
    return (yield from run.reply())


PROTOCOLS: dict[str, Callable[["Run"], Work[Step]]] = {
    each.__name__: each
    for each in (coordinate, route, sequential, broadcast, hierarchical, tasks, handoff, graph, debate)
}
