"""The request that a run's own model is sent."""

from collections.abc import Sequence

from teamtape.core import transcript
from teamtape.core.state import RunState, StepState
from teamtape.core.structured import OutputSchema
from teamtape.protocols.delegation import DELEGATE, delegate_tool
from teamtape.schema.chat import Image, Message, ModelRequest, Text, ToolSpec
from teamtape.schema.codec import decode_specs
from teamtape.schema.steps import SELF, SUPERVISOR

CALLED_IN_SUMMARY = "The model called a tool when it was asked only for the answer."


def earlier_turns(run: RunState, history: Sequence[Sequence[Message]]) -> list[Sequence[Message]]:
    return [*history, *run.prelude]


def request_for(
    run: RunState,
    step: StepState,
    earlier: Sequence[Sequence[Message]],
    outer_offers: Sequence[ToolSpec] = (),
    output_schema: OutputSchema | None = None,
) -> ModelRequest:
    system = transcript.system_message(run)
    messages = [
        *([system] if system.content else []),
        *(message for turn in earlier for message in turn),
        transcript.question(run),
        *(entry.message for entry in transcript.entries(run, step)),
    ]
    schema = output_schema.schema if output_schema else None
    if not step.plan.summary:
        tools = (*run.definition.tools, *decode_specs(step.plan.offers), *outer_offers)
        return ModelRequest(messages=tuple(messages), tools=tools, output_schema=schema)
    if any(exchange.discarded and exchange.discarded.reason == CALLED_IN_SUMMARY for exchange in step.exchanges):
        return ModelRequest(messages=tuple(_without_calls(messages)), output_schema=schema)
    # The same tools as before, so that the provider's cache still knows the prompt's prefix.
    tools = (*run.definition.tools, *_offered_before(run), *outer_offers)
    choice = "none" if tools else "auto"
    return ModelRequest(messages=tuple(messages), tools=tools, tool_choice=choice, output_schema=schema)  # type: ignore[arg-type]


def _offered_before(run: RunState) -> tuple[ToolSpec, ...]:
    offers = next(
        (step.plan.offers for step in reversed(run.steps) if step.plan.member == SELF and step.plan.offers), None
    )
    specs = decode_specs(offers)
    members = tuple(name for name in run.definition.outline.members if name != SUPERVISOR)
    if members and not any(spec.name == DELEGATE for spec in specs):
        return (*specs, delegate_tool(members))
    return specs


def _without_calls(messages: Sequence[Message]) -> list[Message]:
    """The same facts as plain text, for a model that will not leave tools alone."""
    plain: list[Message] = []
    calls: dict[str, str] = {}
    for message in messages:
        calls |= {call.id: f"{call.name}({call.arguments})" for call in message.tool_calls}
        if message.role == "tool":
            text = Text(text=f"Result of {calls.get(message.tool_call_id or '')}:\n{message.content}")
            message = Message(role="user", parts=(text, *(part for part in message.parts if isinstance(part, Image))))
        elif message.tool_calls:
            continue
        if plain and plain[-1].role == message.role == "user":
            # Some chat templates refuse two user messages in a row.
            message = Message(role="user", parts=(*plain.pop().parts, Text(text="\n\n"), *message.parts))
        plain.append(message)
    return plain
