"""Who is in a team, and whether they can work together."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from teamtape.engine.functions import brief_parameter
from teamtape.protocols.interface import Roster
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.events import RunKind
from teamtape.schema.names import check_id, nearest
from teamtape.schema.steps import SELF, SUPERVISOR
from teamtape.team.options import Configured, Function
from teamtape.tools import check_parameters, name_of

Member = Configured | Function


class Organised(Configured):
    """The part of a team that says how its members work together."""

    members: list[Member]
    protocol: Any
    allowed_protocols: Mapping[str, Any]
    reviewer: str | None
    require_reviewer_approval: bool

    def roster(self, has_model: bool) -> Roster:
        """Raises `ConfigurationError` if the members cannot be a team."""
        members = _by_name(self.name, self.members)
        if self.reviewer is not None and self.reviewer not in members:
            raise ConfigurationError(
                f"The reviewer {self.reviewer!r} is not a member of {self.name}. {nearest(self.reviewer, members)}"
            )
        if self.require_reviewer_approval and self.reviewer is None:
            raise ConfigurationError(f"{self.name} requires a reviewer's approval, but has none. Pass reviewer=.")
        return Roster(
            members=tuple(members),
            reviewer=self.reviewer,
            require_approval=self.require_reviewer_approval,
            has_model=has_model,
            roles={name: role_of(member) for name, member in members.items()},
            kinds={name: kind_of(member) for name, member in members.items()},
        )


def member_name(member: Member) -> str:
    return member.name if isinstance(member, Configured) else name_of(member)


def kind_of(member: Member) -> RunKind:
    if isinstance(member, Configured):
        return "team" if isinstance(member, Organised) else "agent"
    return "function"


def role_of(member: Member) -> str:
    if isinstance(member, Configured):
        return member.role or member.description or ""
    documented = inspect.isroutine(member) and inspect.getdoc(member)
    return documented.partition("\n")[0] if documented else ""


def check_member(member: object) -> None:
    if isinstance(member, Configured):
        return
    if not callable(member) or isinstance(member, type):
        raise ConfigurationError(f"A member is an Agent, a Team or a function, and not {member!r}.")
    check_parameters(member, [brief_parameter(member), "run_context"], "member")


def _by_name(team: str, members: Sequence[Member]) -> dict[str, Member]:
    if not members:
        raise ConfigurationError(f"{team} has no members. Pass members=[...], or use an Agent.")
    named: dict[str, Member] = {}
    for member in members:
        check_member(member)
        check_id(name=(name := member_name(member)))
        if name == "<lambda>":
            raise ConfigurationError("A function member is named after itself, and a lambda has no name. Use def.")
        if name in (SELF, SUPERVISOR):
            raise ConfigurationError(
                f"{name!r} is reserved, and cannot name a member. A supervisor goes in Hierarchical(supervisor=...)."
            )
        if name in named:
            raise ConfigurationError(f"Two members of {team} are named {name!r}. Give each a name of its own.")
        named[name] = member
    return named
