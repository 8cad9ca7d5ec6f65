"""Sessions, and what each action does to them."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from generated import behaviour, program as p
from generated.behaviour import line
from generated.model.records import Brief, Failure, Shared, Step, Turn, Work
from generated.model.runs import GoingBack, Run
from generated.model.state import ABSENT, Clash, Warnings, applied, merge

_STATUS = {"finished": "COMPLETED", "error": "ERROR"}


@dataclass(eq=False)
class TopRun:
    name: str
    session: str
    question: str
    turn: int
    slot: int
    """Its place among its turn's answers. It replaces the answer that is there."""
    run: Run
    limit: p.Limit | None = None
    status: str = "RUNNING"
    failure: Failure | None = None
    session_then: "Session | None" = None
    """The session as it was when this run completed."""

    def __post_init__(self) -> None:
        self.work: Work[Step] = self.run.work()

    @property
    def waits(self) -> bool:
        return self.status != "COMPLETED" and self.failure is None


@dataclass
class Session:
    turns: int = 0
    runs: list[TopRun] = field(default_factory=list)
    answers: dict[tuple[int, int], TopRun] = field(default_factory=dict)
    """By turn and slot."""
    authors: dict[int, str | None] = field(default_factory=dict)
    state: p.State = field(default_factory=dict)
    written_in: dict[str, int] = field(default_factory=dict)
    """The turn that last wrote each key."""

    def up_to(self, turn: int, state: p.State) -> "Session":
        return Session(
            turn,
            [top for top in self.runs if top.turn <= turn and not top.waits],
            {place: top for place, top in self.answers.items() if place[0] <= turn},
            {number: author for number, author in self.authors.items() if number <= turn},
            dict(state),
            dict.fromkeys(state, turn),
        )

    def history(self) -> list[Turn]:
        """Each turn's answers, or else its run that is paused."""
        turns = {place: top.run.turn for place, top in self.answers.items()}
        answered = {turn for turn, _ in turns}
        unfinished = [top for top in self.runs if top.status == "PAUSED" and top.turn not in answered]
        turns |= {(top.turn, 0): top.run.unfinished_turn for top in unfinished}
        return [replace(turns[place], number=place[0]) for place in sorted(turns)]

    def write(self, key: str, value: Any, turn: int) -> None:
        if self.written_in.get(key, 0) <= turn:
            self.state, self.written_in[key] = applied(self.state, {key: value}), turn

    def keep(self, top: TopRun, only: bool = False) -> Warnings:
        """Make the run an answer to its turn, and its writes the session's."""
        rivals = sorted(place for place in self.answers if place[0] == top.turn)
        rival = self.answers.get((top.turn, top.slot), self.answers[rivals[-1]]) if rivals else None
        self.answers = {place: each for place, each in self.answers.items() if not (only and place in rivals)}
        self.answers[top.turn, top.slot], self.authors[top.turn] = top, top.run.author
        known, warnings = rival.run.state if rival else top.run.start, []
        for key, value in top.run.writes.items():
            before, now, writer = known.get(key, ABSENT), self.state.get(key, ABSENT), self.written_in.get(key)
            if self.turns == 1 or writer is None or (now == before and writer <= top.turn):
                self.write(key, value, top.turn)
            elif not (rival and value == before):
                try:
                    if rival:  # What it added is mixed with other turns' writes, and cannot be taken out.
                        raise Clash
                    self.write(key, merge(before, [now, value]), max(writer, top.turn))
                except Clash:
                    self.write(key, value, top.turn)
                    warnings.append(("other turn", key))
        return warnings


class World:
    def __init__(self, program: p.Program) -> None:
        self.program = program
        self.sessions: dict[str, Session] = {}
        self.runs: dict[str, TopRun] = {}
        self._notes: dict[str, list[int]] = {}

    def perform(self, action: p.Action) -> p.Outcome:
        session, outcome = self.sessions.setdefault(action.session, Session()), p.Outcome()
        if self.program.built_per_request:
            self._notes = {}
        match action:
            case p.Ask():
                self._go_on(self._add(self._new_turn(session, action)), action, outcome)
            case p.Fork():
                self._go_on(self._add(self._fork(session, action)), action, outcome)
            case p.Resume() if "edit_wrongly" in action.decisions.values():
                outcome.raised = "ValueError"
            case p.Resume():
                self._settle(self.runs[action.run].run.shared, action.decisions)
                self._go_on(self.runs[action.run], action, outcome)
            case p.Select():
                outcome.warnings = sorted(session.keep(self.runs[action.run], only=True))
            case p.ForkSession(up_to=None):
                source = self.sessions[action.source]
                session = self.sessions[action.session] = source.up_to(source.turns, source.state)
            case p.ForkSession():
                top = self.runs[action.up_to]
                session = self.sessions[action.session] = top.session_then.up_to(top.turn, top.run.state)
        if outcome.status != "PAUSED":
            outcome.session_state = session.state
            outcome.kept = sorted(top.name for top in session.answers.values())
        return copy.deepcopy(outcome)

    def _add(self, top: TopRun) -> TopRun:
        self.runs[top.name] = top
        self.sessions[top.session].runs.append(top)
        return top

    def _new_turn(self, session: Session, action: p.Ask) -> TopRun:
        session.turns += 1
        for key, value in behaviour.DEFAULT_STATE.items():
            if key not in session.written_in:
                session.write(key, value, 0)
        for key, value in (action.state or {}).items():
            session.write(key, value, session.turns)
        previous = session.authors[max(session.authors)] if session.authors else None
        question = f"#{action.run}" + f" #file.{action.run}" * bool(self.program.attaches)
        shared = Shared(action.permitted, f"#tenant.{action.session}", session.history())
        run = Run((self.program.top,), shared, Brief(question), question, session.state, previous)
        return TopRun(action.run, action.session, question, session.turns, 0, run, action.limit)

    def _fork(self, session: Session, action: p.Fork) -> TopRun:
        source = self.runs[action.source]
        old, question, turn, slot = source.run, source.question, source.turn, source.slot
        shared = Shared(old.shared.permitted, f"#tenant.{action.session}", old.shared.past)
        run = Run(old.lineage, shared, Brief(question), question, old.start, old.previous, old.chain)
        if isinstance(action, p.FollowUp):
            session.turns += 1
            question, turn, slot = f"#{action.run}", session.turns, 0
            shared.past = [*shared.past, replace(old.turn, number=source.turn)]
            run = Run(old.lineage, shared, Brief(question), question, old.state, old.author, (*old.chain, old.turn))
        else:
            run = replace(run, back=_going_back(old, action))
            slots = [place[1] for place in session.answers if place[0] == turn]
            slot = len(self.runs) if action.keeps_source else slot if slot in slots or not slots else min(slots)
        return TopRun(action.run, action.session, question, turn, slot, run)

    def _settle(self, shared: Shared, decisions: dict[int, str]) -> None:
        for held in shared.held:
            held.decision = decisions.get(held.call.amount)
        shared.held = [held for held in shared.held if held.decision is None]

    def _go_on(self, top: TopRun, action: p.Action, outcome: p.Outcome) -> None:
        run, shared, session = top.run, top.run.shared, self.sessions[top.session]
        shared.outcome, shared.notes, shared.has_dependency = outcome, self._notes, action.gives_dependency
        try:
            top.status = next(top.work)
            outcome.stop_reason = "error" if top.status == "ERROR" else None
        except Failure as failure:
            top.status, top.failure = _STATUS.get(failure.stop_reason, "STOPPED"), failure
            outcome.stop_reason, outcome.error = failure.stop_reason, failure.marks
        except StopIteration:
            top.status, outcome.stop_reason = "COMPLETED", run.stop_reason
            outcome.warnings = session.keep(top)
            top.session_then = session.up_to(session.turns, session.state)
            _describe_answer(run, outcome)
        while top.limit and shared.spent[top.limit.name] > top.limit.first:
            outcome.stops.append((top.limit.name, top.limit.first))
            top.limit = replace(top.limit, first=top.limit.first + top.limit.step)
        if not top.waits:
            outcome.state, outcome.warnings = run.state, sorted({*run.warnings, *run.own_warnings, *outcome.warnings})
        outcome.status = top.status
        outcome.waiting = sorted((held.member, held.call.tool.name, held.call.amount) for held in shared.held)
        outcome.model_calls, outcome.tool_calls = shared.spent["max_model_calls"], shared.spent["max_tool_calls"]
        outcome.reported = shared.spent["functions"] * self.program.functions_report
        outcome.requests.sort()
        outcome.tools_run.sort()
        outcome.streamed = sorted(outcome.streamed) if action.stream else []


def _going_back(source: Run, action: p.Fork) -> GoingBack:
    back = GoingBack(steering=f"#steer.{action.run}" * action.steered)
    match action:
        case p.Regenerate():
            back.regenerates = source
        case p.ContinueFrom():
            back.kept = source.steps[: source.checkpoints[action.batches].steps]
        case p.Rerun() | p.Correct():
            last = {step.member: step for step in source.steps}
            again = [step for step in last.values() if not step.ok or step.member == action.member]
            if isinstance(action, p.Rerun):
                back.rerun = action.member
                again += [step for step in source.steps if step.member == action.member]
            else:
                output = behaviour.correction(source.member_named(action.member), action.run)
                back.corrections[action.member] = (output, last[action.member])
            back.reusable = [step for step in source.steps if step not in again]
    return back


def _describe_answer(run: Run, outcome: p.Outcome) -> None:
    # The schema's validator adds 1 to the score, and the user must see it applied once.
    outcome.content = run.output | {"score": run.output["score"] + 1} if run.member.schema else run.output
    chain = [each for turn in run.chain for each in turn.transcript]
    outcome.messages = (*chain, line("user", run.question), *run.lines, line("assistant", run.output))
    # An edited answer has no reasoning, which could hold what the hook removed.
    outcome.reasoning = ["#draft"] * (run.member.thinks and run.wrote_answer and run.member.post_hook != "edit")
    outcome.own_calls = [amount for step in run.steps for amount in step.amounts]
