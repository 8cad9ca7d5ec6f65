"""Who has spent what, and whether more may be spent."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from teamtape.schema import events as ev
from teamtape.schema.chat import Image, Message, Text, ToolSpec
from teamtape.schema.events import Event
from teamtape.schema.files import PDF, File
from teamtape.schema.limits import Caps, Denial
from teamtape.schema.steps import SELF, StopReason

BATCH = "batch"
"""The holder of a batch's budget."""
_TOKENS_PER_IMAGE = 800
# Counted in `spent`, beside the amounts that have limits.
_REPORTS, _UNPRICED = "reports", "unpriced_reports"

Amounts = dict[str, float]


@dataclass(slots=True)
class Account:
    """One run's budget. What its descendants spend is entered here too."""

    limits: Caps = field(default_factory=dict)
    spent: Amounts = field(default_factory=dict)
    reserved: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The tokens and cost held for each step's call in flight. They are part of `spent`."""

    def charge(self, event: Event) -> Amounts:
        """What one of this run's own events adds to `spent`, here and above."""
        match event:
            case ev.Granted():
                # A reservation that is still open was lost in a crash, and stays spent.
                self.reserved[str(event.step)] = (event.tokens, event.cost)
                return {"max_model_calls": 1, "max_tokens": event.tokens, "max_cost": event.cost}
            case ev.Replied():
                tokens, cost = self.reserved.pop(str(event.step), (0, 0))
                used = event.usage.input_tokens + event.usage.output_tokens
                return {"max_tokens": used - tokens, "max_cost": (event.cost or 0) - cost}
            case ev.UsageReported():
                used = event.usage.input_tokens + event.usage.output_tokens
                marks: Amounts = {_REPORTS: 1, _UNPRICED: int(event.cost is None)}
                return {"max_model_calls": event.calls, "max_tokens": used, "max_cost": event.cost or 0} | marks
            case ev.AttemptFailed():
                tokens, cost = self.reserved.pop(str(event.step), (0, 0))
                return {"max_tokens": -tokens, "max_cost": -cost}
            case ev.ToolStarted():
                return {"max_tool_calls": 1}
            case ev.Decided():
                return {"max_steps": counted_steps(event)}
        return {}

    def add(self, amounts: Amounts) -> None:
        for name, amount in amounts.items():
            if amount:
                self.spent[name] = self.spent.get(name, 0) + amount

    def refusal(self, event: Event, holder: str) -> Denial | None:
        whose = "the batch's " if holder == BATCH else ""
        for name, wanted in _needs(event, bool(self.spent.get(_REPORTS))):
            if (limit := self.limits.get(name)) is None:
                continue
            spent, message = self.spent.get(name, 0), f"Stopped at {whose}{name}={limit:g}."
            if spent + wanted > limit if wanted else spent >= limit:
                return Denial(reason=name, holder=holder, message=message)
            if name == "max_cost" and self.spent.get(_UNPRICED):
                why = "Usage was reported without a price. Pass cost=, or a listed model=, to report_usage."
                return Denial(reason=name, holder=holder, message=f"{message} {why}")
        return None


def _needs(event: Event, has_reports: bool) -> list[tuple[StopReason, int]]:
    """Counts must fit whole. For tokens and cost, which are known only afterwards, some room must be left."""
    if isinstance(event, ev.Granted):
        return [("max_model_calls", 1), ("max_tokens", 0), ("max_cost", 0)]
    # Code that calls models itself asks for no grant, so once some has, every member and tool needs room.
    room: list[tuple[StopReason, int]] = (
        [("max_model_calls", 0), ("max_tokens", 0), ("max_cost", 0)] if has_reports else []
    )
    return [("max_steps", counted_steps(event)) if isinstance(event, ev.Decided) else ("max_tool_calls", 1), *room]


def counted_steps(decided: ev.Decided) -> int:
    return sum(plan.member != SELF for plan in decided.plans)


def is_paid(event: Event) -> bool:
    """A recorded reply costs a batch nothing. A run's limits count it, so that the run ends as a fresh one would."""
    return not (isinstance(event, ev.Granted | ev.Replied) and event.reused)


def needs_grant(event: Event) -> bool:
    """Whether the event starts something, and so takes effect only if the session actor allows it."""
    if isinstance(event, ev.Decided):
        return counted_steps(event) > 0
    return isinstance(event, ev.Granted | ev.ToolStarted)


def estimate_tokens(messages: Iterable[Message], tools: Iterable[ToolSpec] = ()) -> int:
    """About four bytes a token, which also suits scripts that take several bytes a character."""
    size = sum(len(spec.name) + len(spec.description) + len(str(spec.parameters)) for spec in tools)
    for message in messages:
        size += 16 + sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
        for part in message.parts:
            if isinstance(part, Text):
                size += len(part.text.encode(errors="replace"))
            elif isinstance(part, File) and part.media_type != PDF:
                size += part.size
            else:  # A PDF is mostly fonts and pictures, and few of its bytes become tokens.
                size += max(4 * _TOKENS_PER_IMAGE, 0 if isinstance(part, Image) else part.size // 10)
    return size // 4
