"""What a launch review would ask of a team, answered without a key, a call or Ray."""

from collections.abc import Iterator, Mapping
from typing import Any

from teamtape.engine.blueprint import with_fallbacks
from teamtape.engine.client import Lineup
from teamtape.protocols.interface import Roster, Route
from teamtape.protocols.registry import protocol_name
from teamtape.schema.errors import ConfigurationError
from teamtape.schema.events import read_definition
from teamtape.schema.limits import Caps, tightened
from teamtape.team.check_report import MemberReport, ProtocolReport, Report, ToolReport
from teamtape.team.lineup import Inherited, everyone, lineup_of
from teamtape.team.options import Configured
from teamtape.team.roster import Organised
from teamtape.team.unused import unused_options

_WORST = ("worst_case_model_calls", "worst_case_tool_calls")
_LIFTED = {"max_model_calls": "model calls", "max_steps": "steps", "timeout_seconds": "time"}


def review(top: Configured) -> Report:
    """Raises `ConfigurationError` for whatever a run would refuse, a missing key aside."""
    offline = Inherited(offline=True)
    lineup = lineup_of(top, offline)
    allowed = top.allowed_protocols if isinstance(top, Organised) else {}
    others = {name: lineup_of(top, offline, protocol) for name, protocol in allowed.items()}
    caps = lineup.blueprint.limits.caps()
    report = _member(lineup, caps)
    # Another protocol may bring a supervisor, with a model and tools of its own.
    variants = [report, *(_member(other, caps) for other in others.values())]
    tools = {(tool.member, tool.name): tool for each in (lineup, *others.values()) for tool in _tools(each)}
    worst: dict[str, Any] = {name: _largest([getattr(each, name) for each in variants]) for name in _WORST}
    return Report(
        **dict(report) | worst,
        allowed_protocols={name: _protocol(other) for name, other in others.items()},
        durable=top._db is not None,
        db=None if top._db is None else repr(top._db),
        tools=list(tools.values()),
        warnings=list(
            dict.fromkeys([*_run_warnings(top, caps), *_model_warnings(lineup), *unused_options(top, lineup)])
        ),
    )


def _largest(bounds: list[int | None]) -> int | None:
    return None if None in bounds else max(bound or 0 for bound in bounds)


def _member(lineup: Lineup, caps: Caps) -> MemberReport:
    blueprint = lineup.blueprint
    family = [each.blueprint for each in everyone(lineup)]
    calls_models = any(each.model or each.spare_models for each in family)
    return MemberReport(
        name=blueprint.name,
        kind=read_definition(blueprint.definition).outline.kind,
        model=blueprint.model.id if blueprint.model else None,
        protocol=_protocol(lineup) if lineup.members else None,
        reviewer=blueprint.roster.reviewer,
        require_reviewer_approval=blueprint.roster.require_approval,
        limits=caps,
        worst_case_model_calls=_bound(caps, "max_model_calls") if calls_models else 0,
        worst_case_tool_calls=_bound(caps, "max_tool_calls") if any(each.tools for each in family) else 0,
        members=[_member(member, _caps_under(caps, member)) for member in lineup.members.values()],
    )


def _caps_under(caps: Caps, member: Lineup) -> Caps:
    """A member spends from its team, so only the limits that it spells out bind it further. Rounds are its own."""
    limits = member.blueprint.limits
    shared = {name: cap for name, cap in caps.items() if name != "max_rounds"}
    return tightened(shared, limits.chosen() | ({"max_rounds": limits.max_rounds} if member.members else {}))


def _bound(caps: Caps, name: str) -> int | None:
    """A model may always ask for one more call, so nothing short of the limit is a bound."""
    return int(caps[name]) if name in caps else None


def _protocol(lineup: Lineup) -> ProtocolReport:
    protocol, roster = lineup.blueprint.protocol, lineup.blueprint.roster
    check: Any = getattr(protocol, "check", lambda _: ())
    routes = [Route(*route) for route in check(roster) or ()]
    rejections = [route.then for route in routes if "reject" in route.when]
    return ProtocolReport(
        name=protocol_name(protocol),
        routes=[*routes, *_review_gate(roster)] if routes else [],
        rejections=_rejections(roster, rejections, known=bool(routes)),
    )


def _review_gate(roster: Roster) -> list[Route]:
    return [Route("it finishes with unreviewed work", roster.reviewer)] if roster.reviewer else []


def _rejections(roster: Roster, destinations: list[str], known: bool) -> str | None:
    if roster.reviewer is None:
        return None
    first = "; ".join(destinations) or ("nobody reworks it" if known else "the protocol does not say")
    end = "stops the run" if roster.require_approval else "still completes the run, with approved=False"
    return f"{first}. A rejection that stands {end}."


def _tools(lineup: Lineup, above: str = "") -> Iterator[ToolReport]:
    path = above + lineup.blueprint.name
    for tool in lineup.blueprint.tools.values():
        yield ToolReport(
            member=path,
            name=tool.name,
            idempotent=tool.idempotent,
            permission=tool.permission,
            requires_confirmation=tool.requires_confirmation,
            external_execution=tool.external_execution,
            retried_blindly=lineup.blueprint.retry_unknown and not (tool.idempotent or tool.external_execution),
        )
    for member in lineup.members.values():
        yield from _tools(member, f"{path}/")


def _run_warnings(top: Configured, caps: Mapping[str, float]) -> Iterator[str]:
    if top._db is None:
        yield "The log is temporary: nothing can be recovered or regenerated after the process ends. Give it a db."
    yield from (f"Nothing limits {what}: {name} is lifted." for name, what in _LIFTED.items() if name not in caps)


def _model_warnings(lineup: Lineup) -> Iterator[str]:
    for blueprint in (each.blueprint for each in everyone(lineup)):
        for first in filter(None, (blueprint.model, *blueprint.spare_models.values())):
            for model in with_fallbacks(first):
                try:
                    model.resolved()
                except ConfigurationError as error:
                    yield f"It cannot run here yet. {error}"
