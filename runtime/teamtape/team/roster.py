"""Who is in a team, and whether they can work together."""

import inspect
from collections.abc import Sequence
from typing import TypeGuard

from teamtape.engine.functions import brief_parameter
from teamtape.protocols.interface import Roster
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.events import RunKind
from teamtape.schema.names import check_id, nearest
from teamtape.schema.steps import SELF, SUPERVISOR
from teamtape.team.options import Configured, Function
from teamtape.tools import check_parameters, name_of

Member = Configured | Function


def is_team(member: object) -> TypeGuard[Configured]:
    return isinstance(member, Configured) and member._kind == "team"


def roster_of(team: Configured, has_model: bool) -> Roster:
    """Raises `ConfigurationError` if the members cannot be a team."""
    members = _by_name(team.name, team.members)
    if team.reviewer is not None and team.reviewer not in members:
        raise ConfigurationError(
            f"The reviewer {team.reviewer!r} is not a member of {team.name}. {nearest(team.reviewer, members)}",
            option="reviewer",
        )
    if team.require_reviewer_approval and team.reviewer is None:
        raise ConfigurationError(f"{team.name} requires a reviewer's approval, but has none. Pass reviewer=.")
    return Roster(
        members=tuple(members),
        reviewer=team.reviewer,
        require_approval=team.require_reviewer_approval,
        has_model=has_model,
        roles={name: role_of(member) for name, member in members.items()},
        kinds={name: kind_of(member) for name, member in members.items()},
    )


def member_name(member: Member) -> str:
    return member.name if isinstance(member, Configured) else name_of(member)


def kind_of(member: Member) -> RunKind:
    return member._kind if isinstance(member, Configured) else "function"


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
        raise ConfigurationError(f"{team} has no members. Pass members=[...], or use an Agent.", option="members")
    named: dict[str, Member] = {}
    for member in members:
        check_member(member)
        check_id(name=(name := member_name(member)))
        if name == "<lambda>":
            raise ConfigurationError(
                "A function member is named after itself, and a lambda has no name. Use def.", option="members"
            )
        if name in (SELF, SUPERVISOR):
            raise ConfigurationError(
                f"{name!r} is reserved, and cannot name a member. A supervisor goes in Hierarchical(supervisor=...).",
                option="members",
            )
        if name in named:
            raise ConfigurationError(
                f"Two members of {team} are named {name!r}. Give each a name of its own.", option="members"
            )
        named[name] = member
    return named
