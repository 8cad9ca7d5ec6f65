"""Tool calls and function members."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from generated import behaviour
from generated.behaviour import line
from generated.model.records import Brief, Held, Shared, Step, Work, together
from generated.model.state import KeysCollide, attempt
from generated.program import Call, Function, State

if TYPE_CHECKING:
    from generated.model.runs import Run


def call_tools(run: "Run", step: Step, calls: Sequence[Call]) -> Work[None]:
    def calling(number: int) -> Work[tuple[int, str]]:
        amount, step.finished[number] = yield from _call_tool(run, step, calls[number])
        return amount, step.finished[number]

    audited = any("audit" in (owner.tool_hook or "") for owner in run.lineage)
    on_state = [n for n, call in enumerate(calls) if audited or call.tool.effect in (*behaviour.EFFECTS, "lookup")]
    for amount, result in (yield from together([calling(n) for n in range(len(calls))], queued=on_state)):
        step.amounts.append(amount)
        step.results.append(result)


def _call_tool(run: "Run", step: Step, call: Call) -> Work[tuple[int, str]]:
    """The amount that counts, and what the model is told."""
    shared, tool, amount, preface = run.shared, call.tool, call.amount, ""
    if tool.needs_permission and not shared.permitted:
        return amount, behaviour.PERMISSION
    if tool.gate:
        shared.held.append(held := Held(run.member.name, call))
        while held.decision is None:
            yield "PAUSED"
        if held.decision in ("reject", "provide"):
            return amount, f"#{held.decision}{amount}"
        if held.decision != "confirm":
            amount, preface = amount + behaviour.EDITED, "#changed"
    while tool.effect == "lookup" and not shared.has_dependency:
        yield "ERROR"
    shared.spent["max_tool_calls"] += 1
    shared.outcome.tools_run.append((run.member.name, tool.name, amount))
    try:
        result, writes, warnings = attempt(run.state, lambda state: _with_hooks(run, call, amount, state))
    except (RuntimeError, KeysCollide) as error:
        run.own_results.append(str(error))
        return amount, f"{preface} {error}"
    run.own_results.append(result)
    run.writes |= writes
    step.writes |= writes
    run.own_warnings += warnings
    return amount, f"{preface} {result}"


def _with_hooks(run: "Run", call: Call, amount: int, state: State) -> str:
    match effect := call.tool.effect:
        case "echo":
            result = f"#echo{amount}"
        case "lookup":
            result = f"{run.shared.tenant} {behaviour.REGION}"
        case "note":
            result = behaviour.note(run.shared.notes.setdefault(run.member.name, []), amount)
        case "relay" if call.tool.gate:  # A person has confirmed this very amount.
            run.shared.outcome.tools_run.append((run.member.name, "pay", amount))
            result = "#paid"
        case "relay" | "overpay":
            raise RuntimeError("The tool that it calls needs a confirmation.")
        case _:
            result = behaviour.change_state(effect, state, amount)
    for owner in reversed(run.lineage):
        if owner.tool_hook == "stamp":
            result += f" #stamp.{owner.name}"
        elif owner.tool_hook:
            behaviour.sign(state, f"{owner.name}:{amount}")
    return result


def call_function(member: Function, brief: Brief, state: State, shared: Shared) -> Step:
    told = (brief.question, brief.task, brief.outputs, brief.feedback, brief.instructions, brief.messages)
    shown = (*brief.conversation, line("brief", *told), f"state: {behaviour.short_hash(state)}")
    shown = shared.request(member.name, shown)
    shared.spent["functions"] += 1
    if member.fails:
        return Step(member.name, error=[f"#fail.{member.name}"])
    step = Step(member.name)
    if member.effect:
        amount = int(member.name[1:])
        _, step.writes, step.warnings = attempt(state, lambda draft: behaviour.EFFECTS[member.effect](draft, amount))
    if member.transfers:
        step.transfer = (member.transfers, behaviour.task(member.name, 0, 0))
    else:
        step.output = behaviour.answer(member.name, shown, member.reviews)
        if "generator" in member.style:
            shared.outcome.streamed.append((member.name, step.output))
    return step
