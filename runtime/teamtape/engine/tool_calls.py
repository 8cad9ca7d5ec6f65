"""Tool calls: checked, confirmed, announced on the tape, and only then made."""

import asyncio
import copy
from collections.abc import Sequence

from teamtape.core.state import CallState, StepState
from teamtape.engine.draft import Draft
from teamtape.engine.run import PAUSED, Run, describe, gravest, halting
from teamtape.schema.base import Json, as_text
from teamtape.schema.errors import StopRun
from teamtape.schema.events import NO_CHANGE, Delta, Ended, RequirementKind, ToolEnded, ToolHeld, ToolStarted
from teamtape.schema.sizes import MAX_RESULT_CHARS
from teamtape.tools import ArgumentError, OutcomeUnknown, RunContext, Tool

_GRACE_SECONDS = 30
"""How long an async write may go on once its run has stopped. Cutting it off would lose its outcome."""
_REMEMBERED = 10_000

Execution = asyncio.Task[tuple[ToolEnded, Exception | None]]


async def settle_calls(run: Run, step: StepState, calls: Sequence[CallState], offered: set[str]) -> Ended | None:
    """Calls that can see the session's state go one after the other, so that each sees the last one's changes."""
    tools = run.blueprint.tools
    stateful = [call for call in calls if call.call.name in tools and tools[call.call.name].takes_context]
    jobs = [_settle(run, step, call, offered) for call in calls if not any(call is other for other in stateful)]
    return await run.together([*jobs, _in_order(run, step, stateful, offered)] if stateful else jobs)


async def _in_order(run: Run, step: StepState, calls: Sequence[CallState], offered: set[str]) -> Ended | None:
    halts: list[Ended | None] = []
    for call in calls:
        halts.append(await halting(_settle(run, step, call, offered)))
        if halts[-1] not in (None, PAUSED):
            break
    return gravest(halts)


async def _settle(run: Run, step: StepState, call: CallState, offered: set[str]) -> Ended | None:
    def close(**result: Json) -> Ended | None:
        run.journal.record(ToolEnded(step=step.id, call=call.number, attempt=0, **result))
        return None

    if (tool := run.blueprint.tools.get(call.call.name)) is None:
        known = ", ".join([*run.blueprint.tools, *sorted(offered)]) or "none"
        return close(error=f"there is no tool named {call.call.name!r}. The tools are: {known}.")
    try:
        arguments = tool.check(call.call.arguments)
    except ArgumentError as error:
        return close(error=str(error))
    decided = call.resolution if call.resolved_kind else None
    if decided and decided.decision == "provided":
        return close(output=decided.result)
    if decided and decided.decision == "rejected":
        unsure = " An earlier attempt may have taken effect." if call.open else ""
        return close(
            error=f"a person rejected this call.{unsure}" + (f" Their note: {decided.note}" if decided.note else "")
        )
    if call.held:
        return PAUSED
    if call.open and (earlier := run.services.executions.get(call.idempotency_key)):
        return await _await_outcome(run, call, tool, arguments, earlier)
    if call.open and not (tool.idempotent or run.blueprint.retry_unknown or call.resolved_kind == "unknown_outcome"):
        return _hold(run, call, "unknown_outcome", arguments, "It was running when its run was interrupted.")
    if tool.permission and tool.permission not in run.scope.permissions:
        unsure = " An earlier attempt may have taken effect." if call.open else ""
        return close(error=f"this run does not have the permission {tool.permission!r}.{unsure}")
    if tool.requires_confirmation and not (call.confirmed and call.shown == arguments):
        return _hold(run, call, "confirmation", arguments)
    if tool.external_execution:
        return _hold(run, call, "external_execution", arguments)
    return await _execute(run, step, call, tool, arguments)


def _hold(run: Run, call: CallState, kind: RequirementKind, arguments: dict[str, Json], reason: str = "") -> Ended:
    run.journal.record(ToolHeld(step=call.step, call=call.number, kind=kind, arguments=arguments, reason=reason))
    return PAUSED


async def _execute(run: Run, step: StepState, call: CallState, tool: Tool, arguments: dict[str, Json]) -> Ended | None:
    context = RunContext()
    if tool.takes_context or tool.resources or run.blueprint.tool_hooks:
        state = Draft(run.state.session_state(step.batch, *step.deltas()))
        try:
            context = await run.context(call.idempotency_key, state, dict(tool.resources))
        except Exception as error:
            run.journal.record(ToolEnded(step=step.id, call=call.number, attempt=0, error=describe(error)))
            return None
    await run.journal.request(ToolStarted(step=step.id, call=call.number, executor=run.journal.writer))
    execution = asyncio.create_task(_call(run, call, tool, arguments, context))
    return await _await_outcome(run, call, tool, arguments, execution)


async def _call(
    run: Run, call: CallState, tool: Tool, arguments: dict[str, Json], context: RunContext
) -> tuple[ToolEnded, Exception | None]:
    where = {"step": call.step, "call": call.number, "attempt": call.attempts}
    draft = context.session_state
    try:
        output = await tool.call(copy.deepcopy(arguments), context, run.blueprint.tool_hooks)
        change = _changes(context, draft)
    except Exception as error:
        return ToolEnded(**where, error=describe(error)), error  # type: ignore[arg-type]
    if (size := len(as_text(output))) > MAX_RESULT_CHARS:
        problem = f"the tool ran, but its result has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}."
        return ToolEnded(**where, error=problem, state=change), None  # type: ignore[arg-type]
    return ToolEnded(**where, output=output, state=change), None  # type: ignore[arg-type]


def _changes(context: RunContext, draft: dict[str, Json]) -> Delta:
    if not isinstance(draft, Draft):
        return NO_CHANGE
    if context.session_state is not draft:  # The tool put a new dict in its place.
        replacement = dict(context.session_state)
        draft.clear()
        dict.update(draft, replacement)
    return draft.changes()


async def _await_outcome(
    run: Run, call: CallState, tool: Tool, arguments: dict[str, Json], execution: Execution
) -> Ended | None:
    repeatable = tool.idempotent or run.blueprint.retry_unknown
    try:
        await asyncio.wait([execution], timeout=tool.timeout)
    except asyncio.CancelledError:
        _leave(run, call, tool, execution, grace=0 if repeatable else _GRACE_SECONDS)
        raise
    if not execution.done():
        late = f"did not finish within {tool.timeout:g} s"
        if not repeatable:
            _leave(run, call, tool, execution, grace=0)
            return _hold(run, call, "unknown_outcome", arguments, f"It {late}.")
        execution.cancel()
        run.journal.record(
            ToolEnded(step=call.step, call=call.number, attempt=call.attempts, error=f"the tool {late}.")
        )
        return None
    run.services.executions.pop(call.idempotency_key, None)
    if execution.cancelled():
        return None  # An earlier attempt that was cut off. Whether to call again is decided afresh.
    ended, error = execution.result()
    if isinstance(error, OutcomeUnknown) and not repeatable:
        return _hold(run, call, "unknown_outcome", arguments, str(error))
    run.journal.record(ended.model_copy(update={"attempt": call.attempts}))
    if isinstance(error, StopRun):
        raise error
    return None


def _leave(run: Run, call: CallState, tool: Tool, execution: Execution, grace: float) -> None:
    """Stop waiting. A call that goes on is remembered, so it is not made again, and its outcome is recorded."""
    if not tool.blocking and not grace:
        execution.cancel()
        run.services.executions.pop(call.idempotency_key, None)
        return
    executions = run.services.executions
    if call.idempotency_key in executions:
        return
    executions[call.idempotency_key] = execution
    if len(executions) > _REMEMBERED:
        for key in [key for key, task in executions.items() if task.done()][: _REMEMBERED // 2]:
            del executions[key]

    async def record_when_done() -> None:
        async with asyncio.timeout(None if tool.blocking else grace):
            ended, error = await execution
        if not isinstance(error, OutcomeUnknown):
            await run.journal.record_late(ended)

    run.services.keep(asyncio.create_task(record_when_done()))
