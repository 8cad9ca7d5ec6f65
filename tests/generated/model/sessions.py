"""Sessions, and what each action does to them."""

import copy
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from generated import behaviour, program as p
from generated.behaviour import line
from generated.model.records import Brief, Failure, Interrupted, Shared, Step, Turn, Work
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
    session_before: "Session | None" = None
    """The session as it was when its turn began."""
    is_shown_unanswered: bool = False
    """It was interrupted, or a question came while it was paused. It stays in history until its turn has an answer."""
    failure: Failure | None = None
    session_then: "Session | None" = None
    """The session as it was when this run completed."""

    def __post_init__(self) -> None:
        self.work: Work[Step] = self.run.work()

    @property
    def waits(self) -> bool:
        return self.status not in ("COMPLETED", "CANCELLED") and self.failure is None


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

    @property
    def last_author(self) -> str | None:
        return self.authors[max(self.authors)] if self.authors else None

    def history(self) -> list[Turn]:
        """Each turn's answers, or else its run that is paused or was interrupted."""
        for top in self.runs:
            top.is_shown_unanswered |= top.status in ("PAUSED", "CANCELLED")
        turns = {place: top.run.turn for place, top in self.answers.items()}
        answered = {turn for turn, _ in turns}
        unfinished = [top for top in self.runs if top.is_shown_unanswered and top.turn not in answered]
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
        return self.take_writes(top, rival)

    def take_writes(self, top: TopRun, rival: TopRun | None = None) -> Warnings:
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
        self._queue: list[tuple[TopRun, p.Ask, p.Outcome]] = []
        self.calls: list[tuple[str, int, bool]] = []
        """The last action's model calls: whose, its number, and whether other members were at work."""

    def perform(self, action: p.Action) -> p.Outcome:
        if self.program.built_per_request:
            self._notes = {}
        self.calls, outcome = [], p.Outcome()
        self._perform(action, outcome)
        while self._queue:
            top, ask, result = self._queue.pop(0)
            session = self.sessions[top.session]
            top.run.start, top.run.shared.past, top.run.previous = session.state, session.history(), session.last_author
            top.session_before = session.up_to(top.turn - 1, session.state)
            self._go_on(top, ask, result)
        for other in outcome.meanwhile:
            outcome.requests += other.requests
            outcome.tools_run += other.tools_run
            other.requests, other.tools_run = [], []
        outcome.requests.sort()
        outcome.tools_run.sort()
        if outcome.status != "PAUSED":
            outcome.session_state = self.sessions[action.session].state
            outcome.kept = sorted(top.name for top in self.sessions[action.session].answers.values())
        return copy.deepcopy(outcome)

    def _perform(self, action: p.Action, outcome: p.Outcome) -> None:
        session = self.sessions.setdefault(action.session, Session())
        is_busy = any(top.status == "RUNNING" for top in session.runs)
        match action:
            case p.Ask(if_busy="reject") if is_busy:
                outcome.raised = "SessionBusyError"
            case p.Ask(if_busy="queue") if is_busy:
                self._queue.append((self._add(self._new_turn(session, action)), action, outcome))
            case p.Ask():
                self._go_on(self._add(self._new_turn(session, action)), action, outcome)
            case p.Send():
                outcome.accepted = (top := self.runs[action.run]).status in ("RUNNING", "PAUSED")
                top.run.inbox += [action.text] * outcome.accepted
            case p.Fork():
                self._go_on(self._add(self._fork(session, action)), action, outcome)
            case p.Resume() if "edit_wrongly" in action.decisions.values():
                outcome.raised = "ValueError"
            case p.Resume():
                self._settle(self.runs[action.run].run.shared, action.decisions)
                self._go_on(self.runs[action.run], action, outcome)
            case p.Select():
                outcome.warnings = sorted(session.keep(self.runs[action.run], only=True))
            case p.ForkSession(before=str()):
                top = self.runs[action.before]
                self.sessions[action.session] = top.session_before.up_to(top.turn - 1, top.session_before.state)
            case p.ForkSession(up_to=None):
                source = self.sessions[action.source]
                self.sessions[action.session] = source.up_to(source.turns, source.state)
            case p.ForkSession():
                top = self.runs[action.up_to]
                self.sessions[action.session] = top.session_then.up_to(top.turn, top.run.state)

    def _add(self, top: TopRun) -> TopRun:
        self.runs[top.name] = top
        self.sessions[top.session].runs.append(top)
        return top

    def _new_turn(self, session: Session, action: p.Ask) -> TopRun:
        session.turns, before = session.turns + 1, session.state
        for key, value in behaviour.DEFAULT_STATE.items():
            if key not in session.written_in:
                session.write(key, value, 0)
        for key, value in (action.state or {}).items():
            session.write(key, value, session.turns)
        before = {key: value for key, value in session.state.items() if key not in (action.state or {})} | before
        then = session.up_to(session.turns - 1, before)
        question = f"#{action.run}" + f" #file.{action.run}" * bool(self.program.attaches)
        shared = Shared(action.permitted, f"#tenant.{action.session}", session.history(), self.program)
        run = Run((self.program.top,), shared, Brief(question), question, session.state, session.last_author)
        if action.gives_conversation:
            (_, run.system), *others = behaviour.given(action.run)
            run.given = tuple(line(*each) for each in others)
        return TopRun(action.run, action.session, question, session.turns, 0, run, action.limit, session_before=then)

    def _fork(self, session: Session, action: p.Fork) -> TopRun:
        source = self.runs[action.source]
        old, question, turn, slot = source.run, source.question, source.turn, source.slot
        shared = Shared(old.shared.permitted, f"#tenant.{action.session}", old.shared.past, self.program)
        if isinstance(action, p.Edit):
            question = re.sub(r"#q\d+", f"#{action.run}", question)
        run = Run(old.lineage, shared, Brief(question), question, old.start, old.previous, old.chain)
        run.given, run.system = old.given, old.system
        if isinstance(action, p.FollowUp):
            session.turns += 1
            question, turn, slot = f"#{action.run}", session.turns, 0
            shared.past = [*shared.past, replace(old.turn, number=source.turn)]
            run = Run(old.lineage, shared, Brief(question), question, old.state, old.author, (*old.chain, old.turn))
        else:
            run = replace(run, back=_going_back(old, action))
            slots = [place[1] for place in session.answers if place[0] == turn]
            slot = len(self.runs) if action.keeps_source else slot if slot in slots or not slots else min(slots)
        then = source.session_before if turn == source.turn else session.up_to(turn - 1, run.start)
        return TopRun(action.run, action.session, question, turn, slot, run, session_before=then)

    def _settle(self, shared: Shared, decisions: dict[int, str]) -> None:
        for held in shared.held:
            held.decision = decisions.get(held.call.amount)
        shared.held = [held for held in shared.held if held.decision is None]

    def _go_on(self, top: TopRun, action: p.Action, outcome: p.Outcome) -> None:
        run, shared, session = top.run, top.run.shared, self.sessions[top.session]
        shared.outcome, shared.notes, shared.has_dependency = outcome, self._notes, action.gives_dependency
        made, top.status = Counter[str](), "RUNNING"

        def at_call(caller: Run) -> None:
            made[name := caller.member.name] += 1
            self.calls.append((name, made[name], caller.is_one_of_several))
            if (meanwhile := action.meanwhile) and (meanwhile.who, meanwhile.call) == (name, made[name]):
                for other in meanwhile.actions:
                    outcome.meanwhile.append(p.Outcome())
                    if getattr(other, "if_busy", None) == "interrupt":
                        raise Interrupted
                    self._perform(other, outcome.meanwhile[-1])

        shared.at_call = at_call
        run.pass_on_messages()
        try:
            top.status = next(top.work)
            outcome.stop_reason = "error" if top.status == "ERROR" else None
        except Interrupted:
            self._cancel(top, outcome)
            for queued, _, result in self._queue:
                self._cancel(queued, result)
            self._queue.clear()
            self._perform(action.meanwhile.actions[-1], outcome.meanwhile[-1])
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
            outcome.warnings += _unseen(run) if top.status not in ("COMPLETED", "CANCELLED") else []
            outcome.state, outcome.warnings = run.state, sorted({*run.warnings, *run.own_warnings, *outcome.warnings})
        outcome.status = top.status
        outcome.waiting = sorted((held.member, held.call.tool.name, held.call.amount) for held in shared.held)
        outcome.model_calls, outcome.tool_calls = shared.spent["max_model_calls"], shared.spent["max_tool_calls"]
        outcome.reported = shared.spent["functions"] * self.program.functions_report
        outcome.streamed = sorted(outcome.streamed) if action.stream else []

    def _cancel(self, top: TopRun, outcome: p.Outcome) -> None:
        top.status = outcome.status = "CANCELLED"
        session, outcome.warnings = self.sessions[top.session], _unseen(top.run)
        if all(turn != top.turn for turn, _ in session.answers):  # A fork that does not complete replaces nothing.
            top.run.take_members_writes()
            outcome.warnings = session.take_writes(top)
        outcome.stop_reason, outcome.state = "cancelled", top.run.state


def _unseen(run: Run) -> Warnings:
    return [("unseen", "messages")] * run.has_unseen_messages


def _going_back(source: Run, action: p.Fork) -> GoingBack:
    back = GoingBack(steering=f"#steer.{action.run}" * action.steered)
    match action:
        case p.Regenerate():
            back.regenerates = source
        case p.ContinueFrom():
            back.kept = source.steps[: source.checkpoints[action.batches].steps]
            back.words = f"#say.{action.run}" * action.adds_words
        case p.Edit():
            back.kept = []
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
    followed = run.chain[-1:] if run.member.history else run.chain  # The others are history.
    chain = [each for turn in followed for each in (*turn.given, *turn.transcript)]
    outcome.messages = (*chain, *run.given, line("user", run.question), *run.lines, line("assistant", run.output))
    # An edited answer has no reasoning, which could hold what the hook removed.
    outcome.reasoning = ["#draft"] * (run.member.thinks and run.wrote_answer and run.member.post_hook != "edit")
    outcome.own_calls = [amount for step in run.steps for amount in step.amounts]
