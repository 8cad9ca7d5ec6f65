"""One run of an agent or a team: hooks, the protocol, and then the schema and the review."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from generated import behaviour
from generated.behaviour import line
from generated.model.calls import call_function, call_tools
from generated.model.protocols import PROTOCOLS, latest
from generated.model.records import SELF, Brief, Failure, Place, Request, Shared, Step, Turn, Work, in_order, together
from generated.model.state import Warnings, Writes, applied, attempt, merged
from generated.program import Agent, Function, Member, Shown, State, Team


class Checkpoint(NamedTuple):
    steps: int
    writes: Writes
    warnings: Warnings


@dataclass
class GoingBack:
    """What a fork takes from its source, and what the user changes."""

    steering: str = ""
    regenerates: "Run | None" = None
    kept: Sequence[Step] | None = None
    """The first steps, which are taken as they are."""
    reusable: list[Step] = field(default_factory=list)
    rerun: str | None = None
    corrections: dict[str, tuple[Any, Step]] = field(default_factory=dict)
    """A person's output for each member, and the step that it replaces."""


@dataclass(eq=False)
class Run:
    lineage: tuple[Agent, ...]
    """The teams above it, and last its own agent or team."""
    shared: Shared
    brief: Brief
    question: str
    start: State
    previous: str | None = None
    """The member that answered the turn before."""
    chain: tuple[Turn, ...] = ()
    """The turns that a follow-up goes on from."""
    earlier: Sequence[tuple[str, Turn]] = ()
    """The members' runs that had ended in the same top run when this one was asked."""
    back: GoingBack = field(default_factory=GoingBack)

    def __post_init__(self) -> None:
        self.member = self.lineage[-1]
        self.steps: list[Step] = []
        self._batch: dict[int, Run | Step] = {}
        """The members that are being asked, and the steps of those that have finished."""
        self._asked: Sequence[Request] = ()
        self._is_delegating = False
        self._replying: Step | None = None
        self.own_results: list[str] = []
        self.lines: list[str] = []
        self.writes: Writes = {}
        self.warnings: Warnings = []
        self.own_warnings: Warnings = []
        """A fork does not repeat these."""
        self.checkpoints = [Checkpoint(0, {}, [])]
        self.instructions = ""
        self.output: Any = None
        self.author: str | None = None
        self.stop_reason = "finished"
        self.wrote_answer = False
        self._steer_next = self.back.kept is not None and bool(self.back.steering)

    @property
    def state(self) -> State:
        return applied(self.start, self.writes)

    @property
    def turn(self) -> Turn:
        question, answer = line("user", self.question), [line("assistant", self.output)] * bool(self.output)
        return Turn((question, *self.unsteered, *answer), (question, *answer), self.members_turns)

    @property
    def unfinished_turn(self) -> Turn:
        question, note = line("user", self.question), line("assistant", self.members_results)
        transcript = (question, *self.unsteered, *self._open_lines(), note)
        return Turn(transcript, (question, note), self.members_turns + self._turns_in_batch)

    def _open_lines(self) -> list[str]:
        """The rest of the batch of calls that is under way. A call that has not finished has a result with no marks."""
        if step := self._replying:
            reply = step.reply
            count = len(reply.calls) + len(reply.delegates) + bool(reply.plans) + bool(reply.transfers)
            return [line("calls"), *(line("tool", step.finished.get(number)) for number in range(count))]
        batch = [self._batch.get(len(self.steps) + number) for number in range(len(self._asked))]
        results = [line("tool", each.said if isinstance(each, Step) else "") for each in batch]
        if any(request.by_leader for request in self._asked):
            return [line("tool")] if self.member.protocol == "tasks" else results
        return [line("calls"), *results] if self._is_delegating else []

    @property
    def unsteered(self) -> list[str]:
        return [each for each in self.lines if not each.startswith("user: #steer")]

    @property
    def members_turns(self) -> list[tuple[str, Turn]]:
        return [each for step in self.steps for each in step.turns]

    @property
    def _turns_in_batch(self) -> list[tuple[str, Turn]]:
        batch = (self._batch[place] for place in sorted(self._batch))
        below = (each.turns if isinstance(each, Step) else each.members_turns + each._turns_in_batch for each in batch)
        return [turn for turns in below for turn in turns]

    @property
    def members_results(self) -> list[str]:
        return [result for each in (*self.steps, *self._batch.values()) for result in each.tool_results]

    @property
    def tool_results(self) -> list[str]:
        return [*self.own_results, *self.members_results]

    def _history(self) -> dict[Place, Turn]:
        """Its own earlier runs."""
        name, top, count = self.member.name, self.lineage[0].name, self.member.history or len(self.chain)
        past = [(turn.number, *each) for turn in self.shared.past for each in (*turn.members, (top, turn))]
        runs = enumerate([*past, *((math.inf, *each) for each in self.earlier)])
        own = {Place(number, whose == top, order): turn for order, (number, whose, turn) in runs if whose == name}
        before = [place for place in own if place.turn < math.inf]
        return {place: turn for place, turn in own.items() if place not in before[:-count]} if count else {}

    def _told_by_team(self) -> dict[Place, Shown]:
        """A turn that it answered itself is shown once, as its own."""
        answered = {(place.turn, turn.transcript[-1]) for place, turn in self._history().items()}
        turns = self.brief.history.items()
        return {place: turn for place, turn in turns if not (place.is_top and (place.turn, turn[-1]) in answered)}

    def work(self) -> Work[Step]:
        """Raises `Failure` if the run ends without an answer."""
        self._pre_hook()
        if source := self.back.regenerates:
            self._keep_all_but_answer(source)
            chosen = yield from self.reply(summary=True)
        else:
            chosen = yield from PROTOCOLS[getattr(self.member, "protocol", "coordinate")](self)
            if chosen.transfer:
                return chosen
            self.author = None if chosen.member == SELF else chosen.member
            unheard = self.back.steering and chosen in (self.back.kept or ())
            if unheard or (self.member.schema and not isinstance(chosen.output, dict)):
                chosen = yield from self.reply(summary=True)
        yield from self._review(chosen)
        self._post_hook(chosen.output)
        self.own_warnings += [("not kept", step.member) for step in self.steps if step.lost_writes]
        self.wrote_answer = chosen.member == SELF
        return chosen

    def _pre_hook(self) -> None:
        name = self.member.name
        if self.member.pre_hook == "edit":
            self.question += f" #pre.{name}"
            self.brief = Brief(self.question, history=self.brief.history)
        elif self.member.pre_hook == "instruct" and not self.back.steering:
            self.instructions = f"#rule.{name}"
        elif self.member.pre_hook == "write":
            self.writes |= attempt(self.state, lambda state: behaviour.sign(state, f"pre:{name}"))[1]

    def _post_hook(self, output: Any) -> None:
        name = self.member.name
        if self.member.post_hook == "refuse":
            raise Failure("aborted", f"#refuse.{name}")
        if self.member.post_hook == "write":
            self.writes |= attempt(self.state, lambda state: behaviour.sign(state, f"post:{name}"))[1]
        self.output = behaviour.edited(output, name) if self.member.post_hook == "edit" else output

    def _keep_all_but_answer(self, source: "Run") -> None:
        self.checkpoints, self.lines, self.author = source.checkpoints, source.unsteered, source.author
        steps, writes, warnings = source.checkpoints[-1]
        self.steps, self.writes, self.warnings = source.steps[:steps], self.writes | writes, list(warnings)
        self.lines += [line("user", self.back.steering)] * bool(self.back.steering)

    def _review(self, work: Step) -> Work[None]:
        team = self.member
        if not (isinstance(team, Team) and team.reviewer) or (self.back.regenerates and not team.requires_approval):
            return
        name, place = team.reviewer.name, self.steps.index(work)
        verdict = next((step for step in self.steps[place:] if step.member == name), None)
        if verdict is None:
            before = [step for step in self.steps[:place] if step.member != name and step.ok and not step.transfer]
            [verdict] = yield from self.ask([Request(name, sees=[*latest(before), work])])
        if not verdict.output["approved"]:
            self.stop_reason = "rejected"
            if team.requires_approval:
                raise Failure("rejected", verdict.output)

    # The run's own model.

    def reply(self, summary: bool = False) -> Work[Step]:
        """One reply, with its tools called. The protocol reports what comes of its other calls."""
        key = (summary, *self.steps)
        if step := self._taken(SELF, key, len(self.steps)):
            self.writes |= step.writes
        else:
            self._steer()
            step = Step(SELF, key)
            yield from self._fresh_reply(step, summary)
        self.steps.append(step)
        if step.reply:
            self.lines += [line("calls"), *(line("tool", result) for result in step.results)]
        return step

    def _fresh_reply(self, step: Step, summary: bool) -> Work[None]:
        agent, shown = self.member, self._call_model()
        made = self.lines.count(line("calls"))
        if made < len(agent.replies) and not summary:
            step.reply = agent.replies[made]
            step.transfer = step.reply.transfers and (step.reply.transfers, behaviour.task(agent.name, made, 0))
            self._replying = step
            yield from call_tools(self, step, step.reply.calls)
            self._replying = None
            return
        if agent.fails:
            raise Failure("error", f"#fail.{agent.name}")
        if agent.broken_json_first:
            shown = self._call_model(line("assistant", behaviour.broken_json(agent)), line("user"))
        step.output = behaviour.answer(agent.name, shown, agent.reviews, agent.schema)
        self.shared.outcome.streamed.append((agent.name, behaviour.as_text(step.output)))

    def _call_model(self, *retry: str) -> Shown:
        name = self.member.name
        earlier = in_order(self._told_by_team() | {at: turn.transcript for at, turn in self._history().items()})
        shown = (line("system", self.instructions), *earlier, line("user", self.question), *self.lines, *retry)
        self.shared.outcome.requests.append((name, shown))
        self.shared.spent["max_model_calls"] += 1
        return shown

    def _steer(self) -> None:
        if self._steer_next and len(self.steps) >= len(self.back.kept or ()):
            self.lines.append(line("user", self.back.steering))
            self._steer_next = False

    def tell(self, text: Any) -> None:
        self._steer()
        self.lines.append(line("user", text))

    def report(self, *results: Any) -> None:
        """End a batch of calls with these results. A fork can start here."""
        self.lines += [line("tool", result) for result in results]
        self.checkpoints.append(Checkpoint(len(self.steps), dict(self.writes), list(self.warnings)))

    # Members.

    def delegate(self, requests: Sequence[Request]) -> Work[list[Step]]:
        """Members that the protocol asks appear in the transcript as if the leader had delegated to them."""
        self._steer()
        self._is_delegating = True
        steps = yield from self.ask(requests)
        self._is_delegating = False
        self.lines.append(line("calls"))
        self.report(*(step.said for step in steps))
        return steps

    def ask(self, requests: Sequence[Request]) -> Work[list[Step]]:
        def asking(place: int, request: Request) -> Work[Step]:
            step = self._batch[place] = yield from self._ask(request, place, state)
            return step

        state, self._asked = self.state, requests
        steps = yield from together([asking(*each) for each in enumerate(requests, len(self.steps))])
        writes, clashes = merged(state, [step.writes for step in steps])
        self.steps, self._batch, self._asked = self.steps + steps, {}, ()
        self.writes |= writes
        self.warnings += [*clashes, *(warning for step in steps for warning in step.warnings)]
        return steps

    def _ask(self, request: Request, place: int, state: State) -> Work[Step]:
        written = {key for step in self.steps for key in step.writes}
        key = (request.task, request.feedback, list(request.sees), state, written)
        if step := self._taken(request.member, key, place):
            return step
        if request.member in self.back.corrections:
            output, replaced = self.back.corrections.pop(request.member)
            return Step(request.member, key, output=output, writes=replaced.writes if replaced.key == key else {})
        member, brief = self.member_named(request.member), self._brief(request)
        if isinstance(member, Function):
            return replace(call_function(member, brief, state, self.shared), key=key)
        told = (brief.question, brief.task, brief.outputs, brief.feedback, brief.instructions)
        question = " ".join(behaviour.marks(*told, [seen.said for seen in request.sees]))
        run = Run((*self.lineage, member), self.shared, brief, question, state)
        run.earlier = [*self.earlier, *self.members_turns]
        step, self._batch[place] = Step(member.name, key), run
        try:
            last = yield from run.work()
        except Failure as failure:
            step.error, step.turns, step.lost_writes = failure.marks, run.members_turns, bool(run.writes)
        else:
            step.output, step.transfer, step.writes = run.output, last.transfer, run.writes
            step.turns = [*run.members_turns, (member.name, run.turn)]
        step.warnings, step.tool_results = run.warnings + run.own_warnings, run.tool_results
        return step

    def _brief(self, request: Request) -> Brief:
        back, outer = self.back, self.brief
        steered = request.member == back.rerun or (back.kept is not None and not request.by_leader)
        return Brief(
            outer.question,
            request.task or outer.task,
            outer.outputs | {seen.member: seen.output for seen in request.sees if seen.ok},
            request.feedback or outer.feedback,
            " ".join([back.steering * steered, self.instructions, outer.instructions]),
            {} if request.by_leader and self.member.protocol != "route" else self._conversation(),
        )

    def _conversation(self) -> dict[Place, Shown]:
        return self._told_by_team() | {place: turn.conversation for place, turn in self._history().items()}

    def _taken(self, member: str, key: object, place: int) -> Step | None:
        """The source's step that stands for this one."""
        if place < len(self.back.kept or ()):
            return self.back.kept[place]
        step = next((old for old in self.back.reusable if (old.member, old.key) == (member, key)), None)
        if step:
            self.back.reusable.remove(step)
        return step

    def member_named(self, name: str) -> Member:
        return next(each for each in (*self.member.members, self.member.reviewer) if each.name == name)
