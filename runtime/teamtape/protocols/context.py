"""What the built-in protocols share: checking their arguments, and choosing what each member is shown."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, TypeVar

from teamtape.protocols.interface import Ask, Protocol, Roster, View
from teamtape.schema.errors import ConfigurationError, logger, nearest, refuse_unknown
from teamtape.schema.steps import SUPERVISOR, Step

T = TypeVar("T")

OTHERS = "*"
"""In a setting given per member, the key for every member that is not named."""

# A protocol is checked each time that its team is built or changed, and should warn once.
_warned: "weakref.WeakValueDictionary[tuple[int, str], Settings]" = weakref.WeakValueDictionary()


class Settings:
    """The base of frozen dataclasses that check their own arguments."""

    if not TYPE_CHECKING:

        def __new__(cls, *_: Any, **given: Any) -> "Settings":
            refuse_unknown(cls.__name__, given, keywords(cls))
            return super().__new__(cls)

    def _keep(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _count(self, option: str, least: int = 0) -> None:
        value = getattr(self, option)
        number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
        if isinstance(number, bool) or not isinstance(number, int) or number < least:
            raise self._error(f"{option} must be a whole number of at least {least}, and is {value!r}.", option)
        self._keep(**{option: number})

    def _flag(self, option: str) -> None:
        if not isinstance(value := getattr(self, option), bool):
            raise self._error(f"{option} must be True or False, and is {value!r}.", option)

    def _error(self, problem: str, option: str | None = None) -> ConfigurationError:
        return ConfigurationError(f"{type(self).__name__}: {problem}", option=option)

    def _warn(self, *messages: str) -> None:
        for message in messages:
            if (id(self), message) not in _warned:
                _warned[id(self), message] = self
                logger.warning("%s: %s", type(self).__name__, message)


def keywords(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def one_of(what: str, value: object, words: Sequence[str], option: str) -> str:
    word = str(value).strip().lower()
    if not isinstance(value, str) or word not in words:
        raise ConfigurationError(f"{what} cannot be {value!r}. {nearest(word, words)}", option=option)
    return word


def member_name(what: str, value: object) -> str:
    """A member may be given by its name, or as itself."""
    name = value if isinstance(value, str) else getattr(value, "name", None) or getattr(value, "__name__", None)
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"{what} must be the name of a member, and is {value!r}.")
    return name


def member_names(what: str, value: object) -> tuple[str, ...]:
    """One member or a list of them, without repeats."""
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(member_name(what, each) for each in listed))


def check_members(what: str, names: Iterable[str], members: Sequence[str], option: str) -> None:
    for name in names:
        if name not in members:
            raise ConfigurationError(f"{what} cannot name {name!r}. {nearest(name, members)}", option=option)


def per_member(what: str, value: object, kind: type, read: Callable[[object], T]) -> T | dict[str, T]:
    """One setting for all, or a dict of them by member. A dict that holds a keyword of `kind` is one setting."""
    if not isinstance(value, Mapping) or any(key in keywords(kind) for key in value):
        return read(value)
    settings = {}
    for key, each in value.items():
        name = member_name(f"A key of {what}", key)
        try:
            settings[name] = read(each)
        except ConfigurationError as error:
            hint = f"If {name!r} is no member, it is no keyword either. {nearest(name, keywords(kind))}"
            raise ConfigurationError(f"{what} for {name!r}: {error} {hint}", option=what) from None
    return settings


def by_member(setting: Any) -> Mapping[str, Any]:
    """What `per_member` returned, always as a dict."""
    return setting if isinstance(setting, Mapping) else {OTHERS: setting}


def cycle_in(predecessors: Mapping[str, Sequence[str]]) -> str | None:
    """One cycle, written out for an error message, if there is any."""
    try:
        TopologicalSorter(predecessors).prepare()
    except CycleError as error:
        return " > ".join(error.args[1])
    return None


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
            self._count("max_chars", least=1)

    def steps(self, view: View, default: Sequence[int] = ()) -> tuple[int, ...]:
        """The ids of the steps that this context shows, to pass as `Ask.sees`."""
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


def rejection(view: View) -> Step | None:
    """The latest review, if it rejects and the author of that work has not answered since."""
    review = next((step for step in reversed(view.steps) if step.verdict), None)
    if review is None or review.verdict is None or review.verdict.approved:
        return None
    author = author_of(view, review)
    return None if any(step.ok and step.member == author for step in view.steps[review.id :]) else review


def author_of(view: View, review: Step) -> str | None:
    return None if review.reviews is None else view.steps[review.reviews].member


def feedback_in(review: Step | None) -> str | None:
    """Never empty for a rejection, so that a member can tell rework from a first attempt."""
    if review is None or review.verdict is None or review.verdict.approved:
        return None
    return review.verdict.feedback or "The reviewer rejected the work, and gave no reason."
