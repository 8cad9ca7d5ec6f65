"""From a seed to a program. The model is asked only which actions are possible next."""

import itertools
import random
from dataclasses import replace
from typing import Any, TypeVar

from generated import program as p
from generated.model.protocols import PROTOCOLS
from generated.model.records import SELF
from generated.model.sessions import TopRun, World

T = TypeVar("T")

# How often each is drawn.
WRITES = {"add": 5, "count": 2, "append": 6, "clear": 1, "put": 3, "label": 3, "drop": 1}
WRITES |= {"decimal": 0.5, "tuple": 0.5, "number_key": 0.5}
TOOLS = WRITES | {"collide": 0.7, "crash": 1.5, "echo": 4, "lookup": 3, "note": 6, "relay": 1.5, "overpay": 1}
DECISIONS = {"confirm": 5, "edit": 2, "edit_in_place": 1, "edit_wrongly": 0.5, "reject": 1.5, "provide": 1}
ACTIONS = {p.Ask: 4, p.Regenerate: 2, p.Rerun: 2, p.Correct: 1.5, p.ContinueFrom: 2, p.FollowUp: 1}
ACTIONS |= {p.Select: 1.5, p.ForkSession: 1, p.Edit: 1.5, p.Send: 0.3}
MEANWHILE = {"send": 6, "queue": 2, "interrupt": 2, "reject": 0.5, "parallel": 0.5}
_MAX_ACTIONS = 10


def generate(seed: int) -> p.Program:
    draw = _Members(seed)
    top = draw.team(depth=0) if draw.chance(0.8) else draw.agent(is_top=True)
    program = p.Program(seed=seed, top=top, built_per_request=draw.chance(0.5))
    program = replace(program, attaches=draw.maybe(0.3, "text", "pdf"), reasoning_field=draw.chance(0.4))
    if draw.chance(0.25):  # A PDF counts as so many tokens that a question alone could pass the limit.
        program = replace(program, compacts=True, top=replace(top, history=1), attaches=program.attaches and "text")
    else:
        program = replace(program, cuts_results=draw.chance(0.2))
    actions = _Actions(program).all()
    # Once usage is reported, a limit on model calls also holds up members and tools, which the model does not know.
    is_limited = any(isinstance(part, p.Limit) and part.name == "max_model_calls" for part in p.parts(actions))
    program = replace(program, actions=actions, functions_report=not is_limited and draw.chance(0.5))
    return replace(program, dependency_as=draw.maybe(0.5, "resource", "run_resource", "large"))


class _Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def weighted(self, weights: dict[T, float]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def maybe(self, probability: float, *options: T) -> T | None:
        return self.choice(options) if self.chance(probability) else None


class _Members(_Dice):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._names, self._amounts = itertools.count(1), itertools.count(1)
        self._gates = self.choice([0, 0.2, 0.5])
        # Each program leans on two effects, so that its members often write to one key.
        favourites = self.sample(["add", "count", "append", "clear", "put", "label", "note", "lookup"], 2)
        self._writes, self._tools = (
            {effect: weight + 15 * (effect in favourites) for effect, weight in weights.items()}
            for weights in (WRITES, TOOLS)
        )

    def member(self, depth: int) -> p.Member:
        if depth < 3 and self.chance(0.16 / depth):
            return self.team(depth)
        return self.function() if self.chance(0.35) else self.agent()

    def function(self) -> p.Function:
        return p.Function(
            name=f"f{next(self._names)}",
            style=self.choice(["plain", "async", "generator", "async_generator"]),
            effect=self.weighted(self._writes) if self.chance(0.7) else None,
            fails=self.chance(0.05),
        )

    def agent(self, is_top: bool = False) -> p.Agent:
        replies = tuple(p.Reply(self._calls()) for _ in range(self.choice([1, 1, 2] if is_top else [0, 1, 1, 1, 2])))
        return p.Agent(name=f"a{next(self._names)}", replies=replies, fails=self.chance(0.06), **self._options())

    def reviewer(self) -> p.Member:
        name = f"r{next(self._names)}"
        if self.chance(0.3):
            return p.Function(name=name, reviews=True)
        return p.Agent(name=name, reviews=True, thinks=self.chance(0.5), broken_json_first=self.chance(0.25))

    def team(self, depth: int) -> p.Team:
        name, protocol = f"t{next(self._names)}", self.choice([*PROTOCOLS, "coordinate", "broadcast"])
        members = tuple(self.member(depth + 1) for _ in range(self.choice([2, 2, 3])))
        team = p.Team(name=name, protocol=protocol, members=members, **self._options())
        if self.chance(0.6 if protocol == "sequential" else 0.2):
            team = replace(team, reviewer=self.reviewer())
            # A supervisor cannot finish without the approval, and ours does not ask for it.
            team = replace(team, requires_approval=protocol != "hierarchical" and self.chance(0.4))
        return replace(team, **self._organised(team))

    def _organised(self, team: p.Team) -> dict[str, Any]:
        names = [member.name for member in team.members]
        match team.protocol:
            case "coordinate":
                return {"replies": tuple(self._delegation(team) for _ in range(self.choice([1, 1, 2])))}
            case "route":
                return {"replies": (p.Reply(delegates=(self.choice(names),)),)}
            case "tasks":
                return {"replies": (p.Reply(plans=self._waves(names)),)}
            case "graph":
                return {"waves": (*self._waves(names[:-1]), (names[-1],))}
            case "hierarchical":
                return {"waves": tuple((name,) for name in self.choices(names, k=self.randint(1, 3)))}
            case "handoff":
                pairs = enumerate(team.members, 1)
                return {"members": tuple(self._transferring(member, names[after:]) for after, member in pairs)}
            case "debate":
                return {"debate_rounds": self.randint(0, 1), "leader_breaks_ties": self.chance(0.5)}
            case "sequential" if team.reviewer:
                return {"reworks": self.chance(0.7)}
            case "sequential":
                return {"skips_failures": self.chance(0.6)}
        return {}

    def _delegation(self, team: p.Team) -> p.Reply:
        members = self.sample(team.members, self.randint(1, len(team.members)))
        # Two runs that use one toolkit at once would have no single right result.
        if self.chance(0.25) and not any(getattr(part, "effect", None) == "note" for part in p.parts(members[0])):
            members.append(members[0])
        return p.Reply(self._calls() if self.chance(0.4) else (), tuple(member.name for member in members))

    def _waves(self, names: list[str]) -> tuple[tuple[str, ...], ...]:
        cut = self.randint(1, len(names))
        return tuple(tuple(wave) for wave in (names[:cut], names[cut:]) if wave)

    def _transferring(self, member: p.Member, later: list[str]) -> p.Member:
        if not later or isinstance(member, p.Team) or self.chance(0.2):
            return member
        if isinstance(member, p.Function):
            return replace(member, style="plain", transfers=self.choice(later))
        return replace(member, replies=(*member.replies, p.Reply(transfers=self.choice(later))))

    def _options(self) -> dict[str, Any]:
        schema = self.chance(0.25)
        return {
            "schema": schema,
            "thinks": self.chance(0.25),
            "broken_json_first": schema and self.chance(0.4),
            "history": self.choice([0, 0, 1, 3]),
            "pre_hook": self.maybe(0.3, "edit", "instruct", "write"),
            "post_hook": self.maybe(0.3, *["edit"] * 5, *["write"] * 3, "refuse"),
            "tool_hook": self.maybe(0.2, "stamp", "audit", "blocking_audit"),
            "computes_instructions": self.chance(0.15),
        }

    def _calls(self) -> tuple[p.Call, ...]:
        if self.chance(self._gates / 3):  # The first waits, so it runs after the second, and on the same key.
            tool = self._tool(self.choice(["add", "append"]))
            gates = ("requires_confirmation", None)
            return tuple(p.Call(replace(tool, gate=gate), next(self._amounts)) for gate in gates)
        effects = [self.weighted(self._tools) for _ in range(self.randint(1, 3))]
        # Calls of a toolkit in one reply run in parallel, in no set order.
        effects = ["echo" if effect == "note" and "note" in effects[:n] else effect for n, effect in enumerate(effects)]
        return tuple(p.Call(self._tool(effect), next(self._amounts)) for effect in effects)

    def _tool(self, effect: str) -> p.Tool:
        if effect == "note":
            return p.Tool(effect)
        gate = self.maybe(self._gates, *["requires_confirmation"] * 5, "external_execution")
        return p.Tool(effect, gate, self.chance(0.15), self.maybe(0.35, "partial", "wraps"), self.chance(0.6))


class _Actions(_Dice):
    def __init__(self, program: p.Program) -> None:
        super().__init__(f"actions {program.seed}")
        self._program, self._world, self._numbers = program, World(program), itertools.count()
        # Going on after an error also tries failed members again, which the model does not know.
        self._may_forget = not any(_can_fail(part) for part in p.parts(program.top))

    def all(self) -> tuple[p.Action, ...]:
        actions: list[p.Action] = []
        wanted = self.randint(2, 5) + 2 * self._program.compacts
        while len(actions) < _MAX_ACTIONS:
            waiting = [top for top in self._world.runs.values() if top.waits]
            if waiting and (not wanted or self.chance(0.75)):
                top = self.choice(waiting)
                action = self._send(top) if not top.limit and self.chance(0.2) else self._resume(top)
            elif not wanted:
                break
            elif action := self._draw():
                wanted -= 1
            else:
                continue
            self._world.perform(action)
            if self._world.calls and self.chance(0.3) and (meanwhile := self._meanwhile(action)):
                # Its calls were known only once it had been tried.
                action, self._world = replace(action, meanwhile=meanwhile), World(self._program)
                if getattr(meanwhile.actions[-1], "if_busy", None) == "interrupt":
                    action = replace(action, stream=False)  # The held call's text races with the cancellation.
                for each in (*actions, action):
                    self._world.perform(each)
            actions.append(action)
        return tuple(actions)

    def _send(self, to: TopRun | p.Action) -> p.Send:
        return p.Send(session=to.session, run=getattr(to, "name", None) or to.run, text=f"#say{next(self._numbers)}")

    def _meanwhile(self, action: p.Action) -> p.Meanwhile | None:
        def ask(if_busy: str) -> p.Ask:
            return p.Ask(session=action.session, run=f"q{next(self._numbers)}", if_busy=if_busy)

        kind = self.weighted(MEANWHILE)
        # How far other members have come at that moment would depend on timing.
        calls = [call for call in self._world.calls if kind not in ("interrupt", "parallel") or not call[2]]
        # So would what a run that stops at a limit, and goes on, has been told by then.
        if not calls or self._world.runs[action.run].limit or not action.gives_dependency:
            return None
        if kind == "send":
            others = [self._send(action) for _ in range(self.choice([1, 1, 2]))]
        elif kind == "queue":
            others = [ask("queue") for _ in range(self.randint(1, 2))]
            others += [self._send(self.choice([action, *others]))] * self.chance(0.4)
        else:
            queues = kind == "interrupt" and self.chance(0.4)
            others = [*[ask("queue")] * queues, ask(kind)]
        return p.Meanwhile(*self.choice([*calls, calls[-1]])[:2], tuple(others))

    def _resume(self, top: TopRun) -> p.Resume:
        calls = list(dict.fromkeys(held.call for held in top.run.shared.held))
        decisions = {
            call.amount: self.choice(["provide", "provide", "reject"])
            if call.tool.gate == "external_execution"
            else self.weighted(DECISIONS)
            for call in self.sample(calls, self.randint(1, len(calls)) if calls else 0)
        }
        # Whether an error or a limit is met first would depend on timing.
        forgets = self._may_forget and not top.limit and top.status == "PAUSED" and self.chance(0.4)
        stream = self.chance(0.4)
        return p.Resume(
            session=top.session, run=top.name, decisions=decisions, stream=stream, gives_dependency=not forgets
        )

    def _draw(self) -> p.Action | None:
        """None if the kind of action that was drawn is not possible now."""
        sessions = self._world.sessions
        session = self.choice([*sessions, *list(sessions)[-1:]] or ["s0"])
        kind = p.Ask if self._program.compacts and self.chance(0.4) else self.weighted(ACTIONS)
        fields = {"session": session, "run": f"q{next(self._numbers)}", "stream": self.chance(0.4)}
        if kind is p.Ask:
            state = {"total": self.randint(2, 99)} if self.chance(0.15) else None
            # The model does not know how many summaries are made.
            name = self.choice(["max_model_calls", "max_tool_calls"][self._program.compacts :])
            limit = self.maybe(0.25, p.Limit(name, self.randint(0, 3), self.randint(2, 6)))
            fields["if_busy"] = self.maybe(0.2, "queue", "interrupt", "reject") or "parallel"
            fields["gives_conversation"] = self.chance(0.15)
            return p.Ask(**fields, state=state, permitted=self.chance(0.6), limit=limit)
        completed = [top for top in sessions[session].runs if top.status == "COMPLETED"] if sessions else []
        if not completed:
            return None
        source = self.choice(completed)
        if kind is p.Select:
            has_rival = sum(top.turn == source.turn for top in completed) > 1
            return p.Select(session=session, run=source.name) if has_rival else None
        if kind is p.ForkSession:
            end = self.maybe(0.6 * (source.session == session), {"up_to": source.name}, {"before": source.name})
            return p.ForkSession(session=f"s{len(sessions)}", source=session, **end or {})
        if kind is p.Send:
            return self._send(source)
        return self._fork(kind, source, fields | {"source": source.name})

    def _fork(self, kind: type[p.Fork], source: TopRun, fields: dict[str, Any]) -> p.Fork | None:
        fields["gives_dependency"] = not (self._may_forget and self.chance(0.25))
        # The model does not know at which place these forks hear their source's messages.
        if source.run.heard and kind in (p.ContinueFrom, p.Rerun, p.Correct):
            return None
        if kind is not p.FollowUp:
            fields |= {"steered": kind is not p.Correct and self.chance(0.5), "keeps_source": self.chance(0.2)}
            # Nothing says where history puts a given conversation that has two answers.
            fields["keeps_source"] &= not source.run.given
        if kind is p.ContinueFrom:
            fields |= {
                "batches": self.randrange(len(source.run.checkpoints)),
                "adds_words": not fields["steered"] and self.chance(0.5),
            }
        if kind in (p.Rerun, p.Correct):
            asked = [step.member for step in source.run.steps if step.member != SELF]
            if not (workers := [name for name in asked if not source.run.member_named(name).reviews]):
                return None
            fields["member"] = self.choice(workers)
        return kind(**fields)


def _can_fail(part: object) -> bool:
    return any(getattr(part, name, False) for name in ("fails", "requires_approval", "reworks")) or (
        getattr(part, "post_hook", None) == "refuse"
    )
