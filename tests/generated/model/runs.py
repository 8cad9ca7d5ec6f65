"""One run of an agent or a team: hooks, the protocol, and then the schema and the review."""

import copy
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from generated import behaviour
from generated.behaviour import line
from generated.model.calls import call_function, call_tools
from generated.model.protocols import PROTOCOLS, count_votes, latest
from generated.model.records import (
    GIVEN,
    MEMBER,
    SELF,
    TOP,
    Brief,
    Failure,
    Place,
    Request,
    Shared,
    Step,
    Turn,
    Work,
    in_order,
    together,
)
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
    words: str = ""
    """The user's own, which stay."""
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
    given: Shown = ()
    """A conversation that came with the question."""
    system: str = ""
    """That conversation's system message."""
    back: GoingBack = field(default_factory=GoingBack)

    def __post_init__(self) -> None:
        self.member = self.lineage[-1]
        self.steps: list[Step] = []
        self._batch: dict[int, Run | Step] = {}
        """The members that are being asked, and the steps of those that have finished."""
        self._asked: Sequence[Request] = ()
        self._is_delegating = False
        self._before_batch = Checkpoint(0, {}, [])
        self._has_handed_in = False
        """Its team already has its writes up to an earlier answer."""
        self.rounds_left = getattr(self.member, "debate_rounds", 0)
        self._replying: Step | None = None
        self.own_results: list[str] = []
        self.lines: list[str] = []
        self.writes: Writes = {}
        self.warnings: Warnings = []
        self.own_warnings: Warnings = []
        """A fork does not repeat these."""
        self.checkpoints = [Checkpoint(0, {}, [])]
        self.instructions = self.computed_instructions = ""
        self.inbox = list(self.brief.messages)
        """Every message of the user's that has come, of which its pre-hook has `received` so many."""
        self.received = self._supervised = 0
        self._sent_back_at: int | None = None
        """Where in its transcript a reply was sent back for its form."""
        self.heard: list[str] = []
        self._in_lines = 0
        """How many of those are in its transcript."""
        self.is_checked = not self.member.pre_hook
        self.is_one_of_several = False
        self.uninstructed = ""
        """A member's question without the team's instructions and steering, which history leaves out."""
        self.output: Any = None
        self.author: str | None = None
        self.stop_reason = "finished"
        self.wrote_answer = False
        self._steer_next = self.back.kept is not None and bool(self.back.steering or self.back.words)

    @property
    def state(self) -> State:
        return applied(self.start, self.writes)

    @property
    def turn(self) -> Turn:
        answer = [line("assistant", self.output)] * bool(self.output)
        return replace(self._turn(self.unsteered, answer, self.members_turns), author=self.author)

    @property
    def unfinished_turn(self) -> Turn:
        if not self.is_checked:
            run = copy.copy(self)
            run.is_checked, run.question, run.given = True, self._edited(self.question), self._edited_conversation()
            return replace(run.unfinished_turn, is_unchecked=True)
        unheard = [line("user", self._edited(text)) for text in self.inbox[self.received :]]
        ending = [*unheard, line("assistant", self.members_results)]
        lines = [*self.unsteered, *self._open_lines(), *(line("user", text) for text in self.heard[self._in_lines :])]
        return replace(self._turn(lines, ending, self.members_turns + self._turns_in_batch), is_unchecked=bool(unheard))

    def _turn(self, lines: list[str], ending: list[str], members: list[tuple[str, Turn]]) -> Turn:
        asked = self.question if self.member.pre_hook == "edit" else self.uninstructed or self.question
        question, said = line("user", asked), [line("user", text) for text in self.heard]
        return Turn((question, *lines, *ending), (question, *said, *ending), members, self.given)

    def _open_lines(self) -> list[str]:
        """The rest of the batch of calls that is under way. A call that has not finished has a result with no marks."""
        if step := self._replying:
            reply = step.reply
            count = len(reply.calls) + len(reply.delegates) + bool(reply.plans) + bool(reply.transfers)
            return [line("calls"), *(line("tool", step.finished.get(number)) for number in range(count))]
        batch = [self._batch.get(len(self.steps) + number) for number in range(len(self._asked))]
        results = [line("tool", each.said if isinstance(each, Step) else "") for each in batch]
        if any(request.by_leader or (request.again and not self._is_delegating) for request in self._asked):
            done = [each.said for each in (*self.steps, *batch) if isinstance(each, Step) and each.member != SELF]
            return [line("tool", done)] if self.member.protocol == "tasks" else results
        return [line("calls"), *results] if self._is_delegating else []

    @property
    def unsteered(self) -> list[str]:
        return [each for each in self.lines if not each.startswith("user: #steer")]

    @property
    def members_turns(self) -> list[tuple[str, Turn]]:
        """A run that goes on from another stands for both."""
        gone_on = [each.again for each in (*(step.request for step in self.steps), *self._asked) if each]
        return [each for step in self.steps if step not in gone_on for each in step.turns]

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
        if self.member.history and self.shared.program.compacts:
            count = sys.maxsize
        past = [(turn.number, *each) for turn in self.shared.past for each in (*turn.members, (top, turn))]
        runs = enumerate([*past, *((math.inf, *each) for each in self.earlier)])
        own = {
            Place(number, TOP if whose == top else MEMBER, order): turn
            for order, (number, whose, turn) in runs
            if whose == name
        }
        # A turn that it answered itself ends as the user saw it end, after the team's schema and hooks.
        for place, told in self.brief.history.items():
            if (mine := [each for each in own if each.turn == place.turn]) and self.brief.authors.get(place) == name:
                last = own[mine[-1]]
                own[mine[-1]] = replace(
                    last, transcript=(*last.transcript[:-1], told[-1]), conversation=(*last.conversation[:-1], told[-1])
                )
        before = [place for place in own if place.turn < math.inf]
        return {place: turn for place, turn in own.items() if place not in before[:-count]} if count else {}

    def _told(self) -> dict[Place, Shown]:
        """By its team, or with a question. A turn that it answered itself is shown once, as its own."""
        own, told = self._history(), self.brief.history.items()
        answered = {(place.turn, TOP, turn.transcript[-1]) for place, turn in own.items()}
        turns = {place: turn for place, turn in told if (place.turn, place.rank, turn[-1]) not in answered}
        turns |= {place._replace(rank=GIVEN): turn.given for place, turn in own.items() if turn.given}
        return turns | ({Place(math.inf, GIVEN, 0): self.given} if self.given else {})

    def work(self) -> Work[Step]:
        """Raises `Failure` if the run ends without an answer."""
        self._pre_hook()
        if self.member.computes_instructions:
            self.computed_instructions = behaviour.instructions(self.state)
        if source := self.back.regenerates:
            self._keep_all_but_answer(source)
            chosen = yield from self.reply(summary=True)
        else:
            chosen = yield from PROTOCOLS[getattr(self.member, "protocol", "coordinate")](self)
            if chosen.transfer:
                return chosen
        return (yield from self.finish(chosen))

    def finish(self, chosen: Step) -> Work[Step]:
        """No answer stands that has missed a message."""
        while True:
            self._steer()
            rewrites = self.member.schema and not isinstance(chosen.output, dict)
            if not rewrites and chosen.heard >= len(self.heard):
                yield from self._review(chosen, may_ask=False)
            # A message that the team first hears of when it rewrites the answer goes only to that.
            is_late = rewrites and self.member.protocol != "hierarchical" and chosen.heard >= len(self.heard)
            while self._has_missed(chosen) and not is_late:
                chosen = yield from self._answer_again(chosen)
            if chosen.member != SELF:
                self.author = chosen.member
            unheard = self.back.steering and chosen in (self.back.kept or ())
            if unheard or (self.member.schema and not isinstance(chosen.output, dict)):
                chosen = yield from self.reply(summary=True)
            yield from self._review(chosen)
            if not self._has_missed(chosen):
                break
        if self.member.post_hook != "refuse":
            self._hear()
        self._before_post_hook = dict(self.writes)
        self._post_hook(chosen.output)
        self.own_warnings += [("not kept", step.member) for step in self.steps if step.lost_writes]
        self.wrote_answer, self.chosen = chosen.member == SELF, chosen
        return chosen

    def _pre_hook(self) -> None:
        name, self.is_checked = self.member.name, True
        if self.member.pre_hook and self.brief.history:
            self.brief = replace(self.brief, history={})
            self.own_warnings.append(("not shown", name))
        if self.given or any(turn.is_unchecked for turn in self._history().values()):
            self._hooked("")
            self.given = self._edited_conversation()
        if self.member.pre_hook == "edit":
            self.question += f" #pre.{name}"
            self.brief = Brief(self.question)
        elif self.member.pre_hook == "instruct" and not self.back.steering:
            self.instructions = f"#rule.{name}"
        elif self.member.pre_hook == "write":
            self.writes |= attempt(self.state, lambda state: behaviour.sign(state, f"pre:{name}"))[1]

    def _hooked(self, text: str) -> str:
        """A message of the user's other than the question."""
        self.own_warnings += [("hook's change", "pre")] * (self.member.pre_hook == "write")
        return self._edited(text)

    def _edited(self, text: str) -> str:
        return text + f" #pre.{self.member.name}" * (self.member.pre_hook == "edit")

    def _edited_conversation(self) -> Shown:
        return tuple(line("user", self._edited(each)) if "user:" in each else each for each in self.given)

    def _post_hook(self, output: Any) -> None:
        name = self.member.name
        if self.member.post_hook == "refuse":
            raise Failure("aborted", f"#refuse.{name}")
        if self.member.post_hook == "write":
            self.writes |= attempt(self.state, lambda state: behaviour.sign(state, f"post:{name}"))[1]
        self.output = behaviour.edited(output, name) if self.member.post_hook == "edit" else output

    def _keep_all_but_answer(self, source: "Run") -> None:
        self.checkpoints, self.lines, self.author = source.checkpoints, source.unsteered, source.author
        self.heard, self._in_lines = list(source.heard), len(source.heard)
        steps, writes, warnings = source.checkpoints[-1]
        self.steps, self.writes, self.warnings = source.steps[:steps], self.writes | writes, list(warnings)
        self.lines += [line("user", self.back.steering)] * bool(self.back.steering)

    def _review(self, work: Step, may_ask: bool = True) -> Work[None]:
        team = self.member
        if not (isinstance(team, Team) and team.reviewer) or (self.back.regenerates and not team.requires_approval):
            return
        name, place = team.reviewer.name, self.steps.index(work)
        verdict = next((step for step in self.steps[place:] if step.member == name), None)
        if verdict is None and not may_ask:
            return
        if verdict is None:
            before = [step for step in self.steps[:place] if step.member != name and step.ok and not step.transfer]
            [verdict] = yield from self.ask([Request(name, sees=[*latest(before), work])])
        self.stop_reason = "finished" if verdict.output["approved"] else "rejected"
        if team.requires_approval and not verdict.output["approved"]:
            raise Failure("rejected", verdict.output)

    # The run's own model.

    def reply(self, summary: bool = False) -> Work[Step]:
        """One reply, with its tools called. The protocol reports what comes of its other calls."""
        key = (summary, *self.steps)
        if step := self._taken(SELF, key, len(self.steps)):
            self.writes |= step.writes
        else:
            self._steer()
            while not step or (not step.reply and self._has_missed(step)):
                if step:
                    self._withdraw(step)
                self._hear()
                step = Step(SELF, key, heard=len(self.heard))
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
        if agent.broken_json_first and self._sent_back_at is None:
            self._sent_back_at = len(self.lines)
            self._hear()
            step.heard, shown = len(self.heard), self._call_model()
        step.output = behaviour.answer(agent.name, shown, agent.reviews, agent.schema)
        self.shared.outcome.streamed.append((agent.name, behaviour.as_text(step.output)))

    def _call_model(self) -> Shown:
        name, lines = self.member.name, list(self.lines)
        if (at := self._sent_back_at) is not None:
            lines[at:at] = [line("assistant", behaviour.broken_json(self.member)), line("user")]
        earlier = in_order(self._told() | {place: turn.transcript for place, turn in self._history().items()})
        system = line("system", self.instructions, self.computed_instructions, self.system)
        shown = self.shared.request(name, (system, *earlier, line("user", self.question), *lines))
        self.shared.spent["max_model_calls"] += 1
        self.shared.at_call(self)
        return shown

    def _steer(self) -> None:
        if self._steer_next and len(self.steps) >= len(self.back.kept or ()):
            self.inbox += [self.back.words] * bool(self.back.words)
            self.lines += [line("user", self.back.steering)] * bool(self.back.steering)
            self._steer_next = False

    def _receive(self) -> None:
        self.heard += map(self._hooked, self.inbox[self.received :])
        self.received = len(self.inbox)

    def _hear(self) -> None:
        self._receive()
        self.lines += [line("user", text) for text in self.heard[self._in_lines :]]
        self._in_lines = len(self.heard)

    def pass_on_messages(self) -> None:
        """To the members that were paused."""
        self._receive()
        for run in self._batch.values():
            if isinstance(run, Run):
                run.inbox = list(self.heard)
                run.pass_on_messages()

    def take_members_writes(self) -> None:
        """What the member at work has finished, when the run is interrupted."""
        for run in self._batch.values():
            if isinstance(run, Run):
                run.take_members_writes()
                self.writes |= run.writes

    def supervise(self) -> None:
        self._receive()
        self._supervised = len(self.heard)

    @property
    def has_unseen_messages(self) -> bool:
        return self._seen < len(self.inbox)

    @property
    def _seen(self) -> int:
        """A member that failed may have seen some all the same."""
        counts = (step.run._seen if step.run and not step.ok else step.heard for step in self.steps)
        return max([self._supervised, *counts])

    def _has_missed(self, step: Step) -> bool:
        """A run learns of a message when it starts a call or completes. One that its post-hook refuses does neither."""
        reviewer = getattr(self.member, "reviewer", None)
        if self.member.post_hook != "refuse" or (
            reviewer and not (self.steps and self.steps[-1].member == reviewer.name)
        ):
            self._receive()
        return step.heard < len(self.heard)

    def _withdraw(self, step: Step) -> None:
        """Its listener is told to discard the text."""
        if run := step.run:
            if run._is_alone(run.chosen):
                run._withdraw(run.chosen)
            return
        text = (self.member.name if step.member == SELF else step.member, behaviour.as_text(step.output))
        if text in self.shared.outcome.streamed:
            self.shared.outcome.streamed.remove(text)

    def _is_alone(self, step: Step) -> bool:
        """A debate withdraws its answers by itself, when it votes again."""
        return step.member == SELF or self.member.protocol != "debate"

    def _answer_again(self, step: Step) -> Work[Step]:
        """An answer that somebody has looked at stays in the transcript."""
        if step.member == SELF:
            if len(self.lineage) == 1:  # The reviewer has seen it, so it is written afresh.
                self._withdraw(step)
                self._sent_back_at = None
            return (yield from self.reply(summary=True))
        if self.member.protocol == "debate" and step in self.steps[self._before_batch.steps :]:
            yield from self._ask_batch_again()
            return (yield from count_votes(self))
        request = replace(step.request, again=step)
        is_latest = step is self.steps[-1] and self.member.protocol != "hierarchical"
        if is_latest and self.lines[-2:] == [line("calls"), line("tool", step.said)]:
            [again] = yield from self._ask_batch_again()
        else:
            [again] = yield from self.delegate([replace(request, by_leader=False)])
        if not again.ok:
            raise Failure("aborted", again.error)
        return again

    def _ask_batch_again(self) -> Work[list[Step]]:
        """The calls stay in the transcript, and get the new results."""
        first, writes, warnings = self._before_batch
        old, self.steps, self.writes, self.warnings = (
            self.steps[first:],
            self.steps[:first],
            dict(writes),
            list(warnings),
        )
        for step in old:
            if step.ok and self._has_missed(step):
                self._withdraw(step)
        del self.lines[-len(old) :], self.checkpoints[-1]
        in_place = not self._has_handed_in
        steps = yield from self.ask([replace(step.request, again=step, in_place=in_place) for step in old])
        self.report(*(step.said for step in steps))
        return steps

    def going_on(self, shared: Shared, state: State, messages: Sequence[str], in_place: bool) -> "Run":
        """A member's run, after its answer has been withdrawn."""
        run = copy.copy(self)
        run.shared, run.checkpoints, run._batch = shared, list(self.checkpoints), {}
        run.lines, run.steps, run.heard, run.inbox = (
            list(self.lines),
            list(self.steps),
            list(self.heard),
            list(messages),
        )
        if in_place:
            run.writes, run.warnings, run.own_warnings = (
                dict(self._before_post_hook),
                list(self.warnings),
                list(self.own_warnings),
            )
            run.own_results = list(self.own_results)
        else:
            run.start, run.writes, run.warnings, run.own_warnings, run.own_results = state, {}, [], [], []
            run._before_batch, run._has_handed_in = Checkpoint(self._before_batch.steps, {}, []), True
        return run

    def tell(self, text: Any) -> None:
        self._steer()
        self._hear()
        self.lines.append(line("user", text))

    def report(self, *results: Any) -> None:
        """End a batch of calls with these results. A fork can start here."""
        self.lines += [line("tool", result) for result in results]
        self.checkpoints.append(Checkpoint(len(self.steps), dict(self.writes), list(self.warnings)))

    # Members.

    def delegate(self, requests: Sequence[Request]) -> Work[list[Step]]:
        """Members that the protocol asks appear in the transcript as if the leader had delegated to them."""
        self._steer()
        self._hear()
        self._is_delegating = True
        steps = yield from self.ask(requests)
        self._is_delegating = False
        self.lines.append(line("calls"))
        self.report(*(step.said for step in steps))
        return steps

    def ask(self, requests: Sequence[Request]) -> Work[list[Step]]:
        def asking(place: int, request: Request) -> Work[Step]:
            step = self._batch[place] = yield from self._ask(request, place, state)
            if step.request is None:
                step.heard, step.request = len(step.run.inbox) if step.run and step.ok else heard, request
            return step

        self._receive()
        state, heard, self._asked = self.state, len(self.heard), requests
        self._before_batch = Checkpoint(len(self.steps), dict(self.writes), list(self.warnings))
        steps = yield from together([asking(*each) for each in enumerate(requests, len(self.steps))])
        writes, clashes = merged(state, [step.writes for step in steps])
        self.steps, self._batch, self._asked = self.steps + steps, {}, ()
        self.writes |= writes
        self.warnings += [*clashes, *(warning for step in steps for warning in step.warnings)]
        return steps

    def _ask(self, request: Request, place: int, state: State) -> Work[Step]:
        if request.again and not (request.again.ok and self._has_missed(request.again)):
            return request.again
        written = {key for step in self.steps for key in step.writes}
        key = (request.task, request.feedback, list(request.sees), state, written)
        if not request.again and (step := self._taken(request.member, key, place)):
            return step
        if request.member in self.back.corrections:
            output, replaced = self.back.corrections.pop(request.member)
            return Step(request.member, key, output=output, writes=replaced.writes if replaced.key == key else {})
        member, brief = self.member_named(request.member), self._brief(request)
        if isinstance(member, Function):
            return replace(call_function(member, brief, state, self.shared), key=key)
        told = (brief.question, brief.task, brief.outputs, brief.feedback, [seen.said for seen in request.sees])
        question = " ".join(behaviour.marks(*told, brief.instructions))
        run = Run((*self.lineage, member), self.shared, brief, question, state)
        run.uninstructed = " ".join(behaviour.marks(*told))
        run.earlier = [*self.earlier, *self.members_turns]
        run.is_one_of_several = self.is_one_of_several or len(self._asked) > 1
        if old := request.again and request.again.run:
            run = old.going_on(self.shared, state, self.heard, request.in_place)
        step, self._batch[place] = Step(member.name, key, run=run), run
        try:
            last = yield from (run.finish(old.chosen) if old else run.work())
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
            " ".join([back.steering * steered, self.instructions, self.system, outer.instructions]),
            {} if request.by_leader and self.member.protocol != "route" else self._conversation(),
            tuple(self.heard),
            outer.authors | {place: turn.author for place, turn in self._history().items()},
        )

    def _conversation(self) -> dict[Place, Shown]:
        return self._told() | {place: turn.conversation for place, turn in self._history().items()}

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
