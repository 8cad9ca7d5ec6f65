"""The report of `team.check()`, as data and as text."""

from collections.abc import Iterable, Iterator, Sequence

from teamtape.protocols.interface import Route
from teamtape.schema.base import Record
from teamtape.schema.events import RunKind
from teamtape.schema.limits import Caps
from teamtape.terminal import counted, safe


class ToolReport(Record):
    member: str
    """The path from the top team, such as `desk/researcher`."""
    name: str
    idempotent: bool
    permission: str | None
    requires_confirmation: bool
    external_execution: bool
    retried_blindly: bool
    """It is not idempotent, and `on_unknown_outcome="retry"` runs it again after a crash all the same."""

    @property
    def lacks(self) -> list[str]:
        has = {
            "idempotency": self.idempotent,
            "a permission": self.permission is not None,
            "a confirmation": self.requires_confirmation or self.external_execution,
        }
        return [safeguard for safeguard, present in has.items() if not present]


class ProtocolReport(Record):
    name: str
    routes: list[Route]
    """Who acts next in each state. Empty if the protocol has no `check`."""
    rejections: str | None
    """Where rejected work goes, or None without a reviewer."""


class MemberReport(Record):
    name: str
    kind: RunKind
    model: str | None
    protocol: ProtocolReport | None
    reviewer: str | None
    require_reviewer_approval: bool
    limits: Caps
    """Those that bind it, its teams' included. A missing name means no limit."""
    worst_case_model_calls: int | None
    """With its members' calls and all retries. None if nothing bounds it."""
    worst_case_tool_calls: int | None
    members: list["MemberReport"]


class Report(MemberReport):
    """Print it, or assert on its fields in a test."""

    allowed_protocols: dict[str, ProtocolReport]
    durable: bool
    db: str | None
    tools: list[ToolReport]
    warnings: list[str]

    def __str__(self) -> str:
        lines = [*_member_lines(self, None)]
        for name, protocol in self.allowed_protocols.items():
            lines += ["", f"A request may choose {name!r}: {protocol.name}", *_indented(_protocol_lines(protocol))]
        tools = "Tools (one that only reads needs no safeguard):" if self.tools else "Tools: none"
        lines += ["", f"Log: durable, in {self.db}" if self.durable else "Log: temporary, not durable"]
        lines += ["", tools, *_indented(_columns(map(_tool_row, self.tools)))]
        if self.warnings:
            lines += ["", "Warnings:", *_indented(f"- {warning}" for warning in self.warnings)]
        return safe("\n".join(lines))


def _member_lines(member: MemberReport, team: MemberReport | None) -> Iterator[str]:
    facts = [member.kind, member.protocol.name if member.protocol else None, member.model and f"model {member.model}"]
    if team and member.name == team.reviewer:
        facts.append("reviewer, whose approval is required" if team.require_reviewer_approval else "reviewer")
    yield f"{member.name}: {', '.join(filter(None, facts))}"
    if member.protocol:
        yield from _indented(_protocol_lines(member.protocol))
    if team is None or member.members or not member.limits.items() <= team.limits.items():
        limits = ", ".join(f"{name}={cap:.15g}" for name, cap in member.limits.items())
        yield f"  Limits: {limits or 'none'}"
        yield f"  Worst case: {_worst_case(member)}"
    if member.members:
        yield "  Members:"
        for each in member.members:
            yield from _indented(_indented(_member_lines(each, member)))


def _worst_case(member: MemberReport) -> str:
    bounds = {"model call": member.worst_case_model_calls, "tool call": member.worst_case_tool_calls}
    parts = [f"unlimited {noun}s" if most is None else counted(most, noun) for noun, most in bounds.items()]
    return f"{' and '.join(parts)}, members and retries included"


def _protocol_lines(protocol: ProtocolReport) -> Iterator[str]:
    yield "Routes:" if protocol.routes else "Routes: unknown, since the protocol has no check() that lists them"
    yield from _indented(_columns((route.when, f"-> {route.then}") for route in protocol.routes))
    yield f"Rejections: {protocol.rejections or 'none, since there is no reviewer'}"


def _tool_row(tool: ToolReport) -> tuple[str, str, str]:
    gaps = f"lacks {', '.join(tool.lacks)}" if tool.lacks else "has every safeguard"
    return tool.member, tool.name, gaps + ("; a crash may run it twice" if tool.retried_blindly else "")


def _columns(rows: Iterable[Sequence[str]]) -> list[str]:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
