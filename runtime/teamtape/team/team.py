"""A team: what it is built from. Its calls, which an agent shares, are in `runnable.py`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from teamtape.protocols.interface import Roster
from teamtape.protocols.registry import as_protocol
from teamtape.schema.errors import ConfigurationError, check_count, check_type
from teamtape.schema.outputs import TeamRunOutput
from teamtape.team.agno import check_keywords
from teamtape.team.options import TEAM_OPTIONS, Member, Options, member_name, no_members, roster_of
from teamtape.team.runnable import Runnable

_OWN_KEYWORDS = (
    "members",
    "protocol",
    "mode",
    "allowed_protocols",
    "reviewer",
    "require_reviewer_approval",
    *TEAM_OPTIONS,
)


class Team(Runnable[TeamRunOutput]):
    """A group of members, and a protocol that decides who works next. Building one starts no process."""

    _kind = "team"

    def __init__(
        self,
        members: Sequence[Member] = (),
        *,
        protocol: Any = None,
        mode: str | None = None,
        allowed_protocols: Mapping[str, Any] | Sequence[str] | None = None,
        reviewer: str | Member | None = None,
        require_reviewer_approval: bool = False,
        max_iterations: int | None = None,
        show_members_responses: bool = False,
        store_member_responses: bool = True,
        **options: Unpack[Options],
    ) -> None:
        check_keywords("Team", options, [*_OWN_KEYWORDS, *Options.__annotations__])
        check_type("members", members, list | tuple, "a list of agents, teams and functions")
        check_type("allowed_protocols", allowed_protocols, Mapping | list | tuple, "a dict from names to protocols")
        check_type("require_reviewer_approval", require_reviewer_approval, bool, "True or False")
        check_type("show_members_responses", show_members_responses, bool, "True or False")
        check_type("store_member_responses", store_member_responses, bool, "True or False")
        if max_iterations is not None:
            check_count("max_iterations", max_iterations)
        if protocol is not None and mode is not None:
            raise ConfigurationError("mode is agno's word for protocol. Pass one of them.")
        super().__init__(**options)
        if members == ():  # Left out, where an empty list is meant.
            raise no_members(self.name)
        self.members = list(members)
        self.max_iterations = max_iterations
        self.show_members_responses, self.store_member_responses = show_members_responses, store_member_responses
        self.protocol = as_protocol(protocol or mode or "coordinate")
        allowed = allowed_protocols or {}
        named = allowed if isinstance(allowed, Mapping) else {name: name for name in allowed}
        self.allowed_protocols = {name: as_protocol(each) for name, each in named.items()}
        self.reviewer = reviewer if reviewer is None or isinstance(reviewer, str) else member_name(reviewer)
        self.require_reviewer_approval = require_reviewer_approval
        # A team without a model may yet become a member of one that has, so that is checked at its first run.
        roster = self.roster(has_model=True)
        for each in (self.protocol, *self.allowed_protocols.values()):
            if check := getattr(each, "check", None):
                check(roster)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **keywords: Any) -> Self:
        """A team from a YAML, JSON or TOML file. Keywords are those of `Team`, and override the file's.

        The file may import Python modules, so trust it as you would a script.
        """
        from teamtape.team.config.building import team_from_file

        check_keywords("Team", keywords, [*_OWN_KEYWORDS, *Options.__annotations__])
        team: Self = team_from_file(path, cls, Team, keywords)
        return team

    def roster(self, has_model: bool) -> Roster:
        """The team as its protocol sees it. Raises `ConfigurationError` if the members cannot form a team."""
        return roster_of(self, has_model)
