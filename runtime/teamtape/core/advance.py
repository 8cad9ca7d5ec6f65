"""What happens next in a run: the protocol's move, checked, or once it has finished, the engine's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from teamtape.core.state import RunState, StepState, unfinished
from teamtape.core.structured import Mismatch, OutputSchema
from teamtape.core.transcript import ENGINE, NEW_MESSAGE
from teamtape.protocols.interface import Abort, Ask, Finish, Refuse, Roster, View, is_work, verdict_on
from teamtape.schema.base import Json, as_text
from teamtape.schema.codec import encode_specs
from teamtape.schema.events import Decided, Ended, Finishing, Plan, Reopened
from teamtape.schema.steps import SELF, SUPERVISOR, Step, StopReason, Verdict

Next = Decided | Finishing | Reopened | Ended


@dataclass(frozen=True)
class Rules:
    decide: Callable[[View], Any]
    roster: Roster
    supervised: bool = False
    output_schema: OutputSchema | None = None
    summary_instructions: str | None = None
    outer_offers: frozenset[str] = frozenset()
    """Moves that the protocol above offers to this run. Making one ends it."""
    name_model: Callable[[Any], str] = str


class BadMove(Exception):
    pass


def advance(run: RunState, rules: Rules, question: Json) -> Next:
    """Call this only when no ask is outstanding, so that the order of the mail never changes an answer."""
    steps = run.public_steps()
    if run.finishing or run.regenerating:
        return _close(run, rules, steps)
    if steps and steps[-1].member == SELF:
        outward = tuple(move for move in steps[-1].moves if move.name in rules.outer_offers)
        if outward:
            return Ended(output=steps[-1].output, moves=outward)
    view = View(
        **vars(rules.roster),
        input=question,
        steps=steps,
        round=run.round,
        session_state=run.session_state(),
        previous=run.started.turn.previous if run.started.turn else None,
    )
    try:
        return _accept(run, rules, view, rules.decide(view))
    except BadMove as error:
        return unfinished("error", f"The protocol made a move that cannot be carried out: {error}")
    except Exception as error:
        return unfinished("error", f"The protocol raised {type(error).__name__}: {error}")


def _accept(run: RunState, rules: Rules, view: View, moves: object) -> Next:
    if isinstance(moves, Abort):
        if moves.stop_reason not in get_args(StopReason) or moves.stop_reason == "finished":
            raise BadMove(f"{moves.stop_reason!r} is no reason to abort.")
        return unfinished(moves.stop_reason, moves.reason)
    if isinstance(moves, Finish):
        step = _step(view, moves.step.id if isinstance(moves.step, Step) else moves.step)
        if not step.ok:
            why = f"{step.member} failed: {step.error}" if step.error else "A refusal is no answer."
            return unfinished("error", why)
        return Finishing(step=step.id if step.reviews is None else step.reviews, reason=moves.reason)
    if isinstance(moves, Ask | Refuse):
        moves = [moves]
    if not isinstance(moves, Sequence) or not moves or not all(isinstance(move, Ask | Refuse) for move in moves):
        raise BadMove(f"decide() must return Finish, Abort or a list of Ask and Refuse, and returned {moves!r}.")
    round = view.round + (bool(view.steps) and any(isinstance(move, Ask) and move.new_round for move in moves))
    if round > (limit := run.terms.limits.get("max_rounds", round)):
        return unfinished("max_rounds", f"Stopped at max_rounds={limit:g}.", holder=run.path)
    return Decided(plans=tuple(_plan(rules, view, move, round) for move in moves))


def _step(view: View, number: object) -> Step:
    if not isinstance(number, int) or not 0 <= number < len(view.steps):
        raise BadMove(f"there is no step {number!r}.")
    return view.steps[number]


def _plan(rules: Rules, view: View, move: Ask | Refuse, round: int) -> Plan:
    if isinstance(move, Refuse):
        return Plan(reason=move.reason, answers=move.answers, round=round)
    if move.who == SELF and not (view.has_model or move.model):
        raise BadMove("it asks SELF, and the team has no model. Pass model=.")
    if move.who not in (*view.members, SELF) and not (move.who == SUPERVISOR and rules.supervised):
        raise BadMove(f"{move.who!r} is not one of the members ({', '.join(view.members)}).")
    if move.resumes is not None and _step(view, move.resumes).member != move.who:
        raise BadMove(f"step {move.resumes} is not {move.who}'s to resume.")
    sees = {_step(view, number).id for number in move.sees}
    schema, reviews = move.schema, None
    if move.who == view.reviewer:
        if (work := view.work) is None:
            raise BadMove("it asks the reviewer, and there is no work to review.")
        schema, reviews = Verdict, work.id
        sees.add(work.id)
    return Plan(
        member=move.who,
        task=as_text(move.task or ""),
        sees=tuple(sorted(sees)),
        feedback=move.feedback,
        output_schema=None if schema is None else OutputSchema.of(schema).text,
        enforce=move.enforce or reviews is not None,
        model=None if move.model is None else rules.name_model(move.model),
        offers=encode_specs(move.offers) if move.offers and reviews is None else None,
        answers=move.answers,
        round=round,
        reason=move.reason,
        decided_by=move.decided_by,
        max_chars=move.max_chars,
        reviews=reviews,
        resumes=move.resumes,
    )


def _close(run: RunState, rules: Rules, steps: Sequence[Step]) -> Next:
    """The gates between the protocol's finish and the answer. Forks and resumed runs pass the same ones."""
    chosen = run.answer_step
    summarised = chosen is not None and run.steps[chosen].plan.summary
    if run.regenerating and run.fork and (chosen is None or (run.steering and chosen < run.fork.cut.steps)):
        task = run.steering or rules.summary_instructions
        return _engine_asks(run, member=SELF, summary=True, task=task, reason="The answer is regenerated.")
    assert chosen is not None
    if run.steps[chosen].heard < len(run.heard) and steps[chosen].ok:
        return _answer_again(run, run.steps[chosen])
    steering = run.steering if run.steers_transcript else None
    if rules.summary_instructions and not summarised:
        task = "\n\n".join(filter(None, [rules.summary_instructions, steering]))
        return _engine_asks(run, member=SELF, summary=True, task=task, reason="The team has summary_instructions.")
    if steering and chosen < run.inherited:
        # The fork kept all that the protocol needed, so nobody has heard the steering yet.
        return _engine_asks(run, member=SELF, summary=True, reason="The fork is steered.")
    answer = steps[chosen]
    if answer.error is not None:
        return unfinished("error", answer.error)
    output = answer.output
    if rules.output_schema:
        try:
            plan = run.steps[chosen].plan
            outline = run.definition.outline.members.get(plan.member or "")
            was_read = plan.member == SELF or plan.output_schema or (outline and outline.output_schema)
            output = (rules.output_schema.read_again if was_read else rules.output_schema.read)(output)
        except Mismatch as mismatch:
            if summarised or not rules.roster.has_model:
                return unfinished("error", f"The answer does not fit the output_schema: {mismatch}.")
            return _engine_asks(run, member=SELF, summary=True, reason="The answer does not fit the output_schema.")
    return _review(run, rules.roster, steps, chosen) or _verdict(rules.roster, steps, chosen, output, _author(run))


def _answer_again(run: RunState, step: StepState) -> Next:
    """Whoever gave the answer had not seen the user's latest message."""
    last = run.steps[run.steps[-1].group :]
    if step.id >= last[0].id and (len(last) == 1 or all(each.is_member and each.plan.reviews is None for each in last)):
        return Reopened(step=step.id)
    # Later steps have used that answer, so it stays on the tape as it is.
    if not step.is_member:
        return _engine_asks(
            run, step.plan.task if step.plan.summary else None, member=SELF, summary=True, reason=NEW_MESSAGE
        )
    again = {"resumes": step.id, "amends": True, "answers": None, "offers": None, "round": run.round}
    return Decided(plans=(step.plan.model_copy(update=again | {"reason": NEW_MESSAGE}),))


def _author(run: RunState) -> str | None:
    """The member who answered, even if a summary then put that in other words."""
    if run.finishing is None:
        return run.base.ended.by if run.base and run.base.ended else None
    member = run.steps[run.finishing.step].plan.member
    return None if member == SELF else member


def _review(run: RunState, roster: Roster, steps: Sequence[Step], work: int) -> Next | None:
    if roster.reviewer is None or verdict_on(steps, work) or (run.regenerating and not roster.require_approval):
        return None
    last = steps[-1]
    if last.decided_by == ENGINE and last.reviews == work:
        return unfinished("error", f"The reviewer {roster.reviewer} failed: {last.error}")
    latest = {step.member: step.id for step in steps[:work] if is_work(step, roster.reviewer) and step.member != SELF}
    return _engine_asks(
        run,
        member=roster.reviewer,
        sees=(*sorted(latest.values()), work),
        reviews=work,
        output_schema=OutputSchema.of(Verdict).text,
        reason="The answer has not been reviewed.",
    )


def _verdict(roster: Roster, steps: Sequence[Step], work: int, output: Json, by: str | None) -> Ended:
    verdict = verdict_on(steps, work)
    if verdict is None or verdict.approved:
        return Ended(output=output, by=by)
    if roster.require_approval:
        return unfinished("rejected", f"The reviewer rejected the work: {verdict.feedback or 'no reason given.'}")
    return Ended(stop_reason="rejected", output=output, by=by)


def _engine_asks(run: RunState, task: str | None = None, **plan: Any) -> Decided:
    return Decided(plans=(Plan(task=task or "", round=run.round, decided_by=ENGINE, **plan),))
