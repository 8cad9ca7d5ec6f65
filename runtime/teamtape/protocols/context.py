"""What each member is shown of the run so far."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from teamtape.protocols.interface import Ask, Protocol, Roster, View
from teamtape.protocols.settings import (
    OTHERS,
    Settings,
    by_member,
    check_members,
    member_names,
    one_of,
    per_member,
    whole_number,
)
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.steps import SUPERVISOR, Step


@dataclass(frozen=True)
class Context(Settings):
    """What a member sees besides the user's question, its task and its feedback."""

    sees: str | Sequence[str] | None = None
    """`"everything"`, `"latest"`, `"nothing"`, or a list of members. None leaves it to the protocol."""
    max_chars: int | None = None
    """A cap on the total size of the outputs shown. Work under review is never cut."""

    def __post_init__(self) -> None:
        if isinstance(self.sees, list | tuple):
            self._keep(sees=member_names("Context: sees", self.sees))
        elif self.sees is not None:
            what = "Context: sees, unless it is a list of members,"
            self._keep(sees=one_of(what, self.sees, ("everything", "latest", "nothing"), "sees"))
        if self.max_chars is not None:
            self._keep(max_chars=whole_number("Context", "max_chars", self.max_chars, least=1))

    def steps(self, view: View, default: Sequence[int] = ()) -> tuple[int, ...]:
        """The ids for `Ask.sees`."""
        if self.sees is None:
            return tuple(default)
        if self.sees == "everything":
            return tuple(step.id for step in view.steps if step.member in view.members)
        if self.sees == "nothing":
            return ()
        return standing(view.steps, view.members if self.sees == "latest" else self.sees)


_UNSET = Context()
_SHOW_NOTHING = ("coordinate", "route")
"""The protocols whose members see no output unless `sees` is given."""


def standing(steps: Sequence[Step], members: Collection[str]) -> tuple[int, ...]:
    """Each member's latest output, and its failure if that came later. So it does not grow as a run goes on."""
    own = [step for step in steps if step.member in members]
    last = {step.member: step.id for step in own}
    last_output = {step.member: step.id for step in own if step.ok}
    return tuple(sorted({*last.values(), *last_output.values()}))


def _as_context(value: object) -> Context:
    if isinstance(value, Context):
        return value
    if isinstance(value, Mapping):
        return Context(**value)
    if value is None or isinstance(value, str | list | tuple):
        return Context(value)
    raise ConfigurationError(f"A context is a Context, a word or a list of members, and not {value!r}.")


@dataclass(frozen=True)
class BuiltIn(Settings, Protocol):
    """What the built-in protocols share: `context=`, for all members or as a dict by member."""

    context: Context | str | Sequence[str] | Mapping[str, Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._keep(context=per_member("context", self.context, Context, _as_context))

    def _context_of(self, member: str) -> Context:
        contexts = by_member(self.context)
        shared: Context = contexts.get(OTHERS) or Context()
        own: Context = contexts.get(member, shared)
        return Context(shared.sees if own.sees is None else own.sees, own.max_chars or shared.max_chars)

    def _has_context(self) -> bool:
        """Whether it asks for anything to be shown or cut."""
        return any(each.sees not in (None, "nothing") or each.max_chars for each in by_member(self.context).values())

    def _ask(self, view: View, member: str, task: str = "", *, sees: Sequence[int] | None = None, **ask: Any) -> Ask:
        """`sees` is what the member is shown unless the user chose otherwise; without it, the latest outputs."""
        default = standing(view.steps, view.members) if sees is None else sees
        return self._in_context(view, Ask(member, task, default, **ask))

    def _in_context(self, view: View, ask: Ask) -> Ask:
        if self.context == _UNSET:
            return ask
        context = self._context_of(ask.who)
        return replace(ask, sees=context.steps(view, ask.sees), max_chars=context.max_chars)

    def _check_team(self, roster: Roster, *, needs_leader: bool = False, asks_reviewer: bool = False) -> None:
        if needs_leader and not roster.has_model:
            raise ConfigurationError(
                f"The {self.name} protocol needs a leader. Pass model=, or choose another protocol."
            )
        if not roster.workers:
            raise ConfigurationError(f"The {self.name} protocol needs a member other than the reviewer.")
        self._check_context(roster, asks_reviewer)

    def _check_context(self, roster: Roster, asks_reviewer: bool = False) -> None:
        asked = [*(roster.members if asks_reviewer else roster.workers), *[SUPERVISOR] * self.supervised]
        contexts = by_member(self.context)
        check_members("context", (name for name in contexts if name != OTHERS), asked, "context")
        for context in contexts.values():
            if isinstance(context.sees, tuple):
                check_members("Context: sees", context.sees, roster.members, "context")
        blind = ("nothing", (), None) if self.name in _SHOW_NOTHING else ("nothing", ())
        for key, context in contexts.items():
            covered = [self._context_of(name) for name in asked if key in (name, OTHERS)]
            if context.max_chars and not self.supervised and all(each.sees in blind for each in covered):
                self._warn(
                    "max_chars has no effect where no output is shown. Give the Context a sees= that shows some."
                )
