"""A program is one agent or team, and the actions that a user takes with it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

State = dict[str, Any]
Shown = tuple[str, ...]
"""A line for each message: its role, and the marks in it."""
View = Literal["whole", "dialogue", "marks"]
"""How much of its earlier turns is compared in a member's request, under compaction.

A team that shows its members the conversation summarises only the dialogue. That summary repeats the turns which a
member with history answered itself, so there only the set of marks is fixed.
"""


@dataclass(frozen=True)
class Tool:
    effect: str
    """A key of `behaviour.EFFECTS`, or one of `behaviour.OTHER_TOOLS`."""
    gate: Literal["requires_confirmation", "external_execution"] | None = None
    needs_permission: bool = False
    wrapper: Literal["partial", "wraps"] | None = None
    is_async: bool = False

    @property
    def name(self) -> str:
        parts = [self.effect, self.gate, self.needs_permission and "permit", self.wrapper, self.is_async and "async"]
        return "_".join(filter(None, parts))


@dataclass(frozen=True)
class Call:
    tool: Tool
    amount: int
    """Its argument. No two calls in a program have the same."""


@dataclass(frozen=True)
class Reply:
    """A reply with calls. A model makes its replies in order, and then answers."""

    calls: tuple[Call, ...] = ()
    delegates: tuple[str, ...] = ()
    plans: tuple[tuple[str, ...], ...] = ()
    """Waves of tasks, by member. Each task depends on the whole wave before."""
    transfers: str | None = None


@dataclass(frozen=True, kw_only=True)
class Function:
    name: str
    style: Literal["plain", "async", "generator", "async_generator"] = "plain"
    effect: str | None = None
    fails: bool = False
    reviews: bool = False
    transfers: str | None = None


@dataclass(frozen=True, kw_only=True)
class Agent:
    name: str
    replies: tuple[Reply, ...] = ()
    fails: bool = False
    """Its model raises when it should answer."""
    reviews: bool = False
    schema: bool = False
    thinks: bool = False
    broken_json_first: bool = False
    history: int = 0
    """How many turns it is sent. In a program that compacts, any number means all of them."""
    computes_instructions: bool = False
    pre_hook: Literal["edit", "instruct", "write"] | None = None
    post_hook: Literal["edit", "write", "refuse"] | None = None
    tool_hook: Literal["stamp", "audit", "blocking_audit"] | None = None


@dataclass(frozen=True, kw_only=True)
class Team(Agent):
    protocol: str
    members: tuple["Member", ...]
    waves: tuple[tuple[str, ...], ...] = ()
    """The layers of a graph, or the members that a supervisor picks, one after another."""
    reviewer: "Member | None" = None
    requires_approval: bool = False
    reworks: bool = False
    skips_failures: bool = False
    debate_rounds: int = 0
    leader_breaks_ties: bool = False


Member = Function | Agent | Team


@dataclass(frozen=True)
class Limit:
    """Each time that the run stops at it, the user raises it by `step`."""

    name: Literal["max_model_calls", "max_tool_calls"]
    first: int
    step: int


@dataclass(frozen=True, kw_only=True)
class Action:
    session: str
    stream: bool = False
    gives_dependency: bool = True
    meanwhile: "Meanwhile | None" = None


@dataclass(frozen=True)
class Meanwhile:
    """A model call is held until the user has taken these actions."""

    who: str
    call: int
    """Which of that agent's calls in the action, from 1."""
    actions: tuple["Ask | Send", ...]


@dataclass(frozen=True, kw_only=True)
class Ask(Action):
    run: str
    state: State | None = None
    permitted: bool = True
    limit: Limit | None = None
    if_busy: Literal["parallel", "queue", "interrupt", "reject"] = "parallel"
    gives_conversation: bool = False


@dataclass(frozen=True, kw_only=True)
class Send(Action):
    run: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Resume(Action):
    run: str
    decisions: dict[int, str] = field(default_factory=dict)
    """By the call's amount: confirm, edit, edit_in_place, edit_wrongly, reject or provide."""


@dataclass(frozen=True, kw_only=True)
class Fork(Action):
    run: str
    source: str
    steered: bool = False
    keeps_source: bool = False


@dataclass(frozen=True, kw_only=True)
class Regenerate(Fork):
    pass


@dataclass(frozen=True, kw_only=True)
class Rerun(Fork):
    member: str


@dataclass(frozen=True, kw_only=True)
class Correct(Fork):
    member: str


@dataclass(frozen=True, kw_only=True)
class ContinueFrom(Fork):
    batches: int
    """How many replies with calls are kept, with their results."""
    adds_words: bool = False


@dataclass(frozen=True, kw_only=True)
class Edit(Fork):
    pass


@dataclass(frozen=True, kw_only=True)
class FollowUp(Fork):
    pass


@dataclass(frozen=True, kw_only=True)
class Select(Action):
    run: str


@dataclass(frozen=True, kw_only=True)
class ForkSession(Action):
    source: str
    up_to: str | None = None
    before: str | None = None


@dataclass(frozen=True, kw_only=True)
class Program:
    seed: int
    top: Agent
    built_per_request: bool = False
    attaches: Literal["text", "pdf"] | None = None
    """Each question comes with a file of this kind."""
    reasoning_field: bool = False
    """Models that think do so in a field of the reply, and not between tags."""
    functions_report: bool = False
    """Each function member reports one token of usage."""
    dependency_as: Literal["resource", "run_resource", "large"] | None = None
    """How each call gives its dependency, if not as a short text."""
    compacts: bool = False
    """Questions and replies with calls are long, and requests are kept under `behaviour.MAX_TOKENS`."""
    cuts_results: bool = False
    """What `echo` returns is too long to be shown whole."""
    actions: tuple[Action, ...] = ()


@dataclass(kw_only=True)
class Outcome:
    """What one action did. Whatever may happen in parallel is sorted."""

    raised: str | None = None
    accepted: bool | None = None
    """What `send` returned."""
    faults: list[str] = field(default_factory=list)
    """Rules that were broken, where no exact result is predicted."""
    meanwhile: list["Outcome"] = field(default_factory=list)
    """Their requests and tools are listed with this action's."""
    requests: list[tuple[str, Shown]] = field(default_factory=list)
    """Each model call and each call of a function member: who it was, and what it was shown."""
    tools_run: list[tuple[str, str, int]] = field(default_factory=list)
    streamed: list[tuple[str, str]] = field(default_factory=list)
    stops: list[tuple[str, int]] = field(default_factory=list)
    """Each limit that was met on the way, and how much had been spent."""
    status: str | None = None
    stop_reason: str | None = None
    content: Any = None
    waiting: list[tuple[str, str, int]] = field(default_factory=list)
    model_calls: int = 0
    tool_calls: int = 0
    reported: int = 0
    # These are of a run that has ended, and waits for nothing.
    error: list[str] = field(default_factory=list)
    state: State | None = None
    warnings: list[tuple[str, str]] = field(default_factory=list)
    # These are of a run that has completed.
    messages: Shown = ()
    reasoning: list[str] = field(default_factory=list)
    own_calls: list[int] = field(default_factory=list)
    # These are of the session, which is not read while the run is paused.
    session_state: State | None = None
    kept: list[str] = field(default_factory=list)


def parts(value: object) -> Iterator[Any]:
    """Each record in a program, or in a part of one."""
    if is_dataclass(value):
        yield value
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for item in value:
            yield from parts(item)


def views(top: Agent) -> dict[str, View]:
    members = [part for part in parts(top) if isinstance(part, Member)]
    found: dict[str, View] = {member.name: "dialogue" for member in members}
    for owner in members[1:]:
        if getattr(owner, "history", 0):
            found |= {part.name: "marks" for part in parts(owner) if isinstance(part, Member)}
    if not isinstance(top, Team) or (top.protocol in ("coordinate", "tasks") and not top.reviewer):
        found[top.name] = "whole"
    return found


def chosen(record: Any) -> dict[str, Any]:
    """The fields that do not have their default."""
    return {each.name: value for each in fields(record) if (value := getattr(record, each.name)) != each.default}


def source(value: object, indent: str = "") -> str:
    """As Python, without the defaults."""
    inner = indent + "    "
    if is_dataclass(value):
        opening = f"{type(value).__name__}("
        items = [f"{name}={source(item, inner)}" for name, item in chosen(value).items()]
    elif isinstance(value, tuple):
        opening, items = "(", [source(item, inner) for item in value]
    else:
        return repr(value)
    line = opening + ", ".join(items) + ("," if opening == "(" and len(items) == 1 else "") + ")"
    if len(indent + line) <= 110 and "\n" not in line:
        return line
    return opening + "".join(f"\n{inner}{item}," for item in items) + f"\n{indent})"
