"""Tool calls: checked, confirmed, announced on the tape, and only then made."""

import asyncio
import copy
import functools
from collections.abc import Sequence
from typing import Any

from teamtape import threads
from teamtape.core.clipping import READ_RESULT, part_of, read_arguments
from teamtape.core.state import CallState, StepState, unfinished
from teamtape.core.transcript import whole_result
from teamtape.engine.run import PAUSED, Run, describe, gravest, halting
from teamtape.schema.base import MAX_IMAGE_BYTES, MAX_RESULT_CHARS, Json, as_text
from teamtape.schema.chat import Image
from teamtape.schema.errors import ConfigurationError, ForgottenDependency, StopRun
from teamtape.schema.events import NO_CHANGE, Ended, RequirementKind, ToolEnded, ToolHeld, ToolStarted
from teamtape.schema.files import File
from teamtape.schema.masking import is_masked, masked
from teamtape.schema.messages import Deadline, ReadResult
from teamtape.tools import ArgumentError, OutcomeUnknown, RunContext, Tool
from teamtape.tools.context import TrackedState
from teamtape.tools.downloads import fetched
from teamtape.tools.references import may_touch_state, uses_environment

_GRACE_SECONDS = 30
"""How long an async write may go on once its run has stopped. Cutting it off would lose its outcome."""
_REMEMBERED = 10_000

Execution = asyncio.Task[tuple[ToolEnded, Exception | None]]


async def settle_calls(run: Run, step: StepState, calls: Sequence[CallState], offered: set[str]) -> Ended | None:
    """Calls that can see the session's state go one after the other, so that each sees the last one's changes."""
    tools, hooked = run.spec.tools, any(map(may_touch_state, run.spec.tool_hooks))
    stateful = [call for call in calls if (tool := tools.get(call.call.name)) and (hooked or tool.takes_context)]
    parts = [_settle(run, step, call, offered) for call in calls if not any(call is other for other in stateful)]
    return await run.together([*parts, _in_order(run, step, stateful, offered)] if stateful else parts)


async def _in_order(run: Run, step: StepState, calls: Sequence[CallState], offered: set[str]) -> Ended | None:
    """One that waits for a confirmation lets the others by. One that may still be running does not."""
    halts: list[Ended | None] = []
    for call in sorted(calls, key=lambda call: not call.open):
        halts.append(await halting(_settle(run, step, call, offered)))
        if halts[-1] not in (None, PAUSED) or call.open:
            break
    return gravest(halts)


async def _settle(run: Run, step: StepState, call: CallState, offered: set[str]) -> Ended | None:
    close = functools.partial(_close, run, call)
    if call.call.name == READ_RESULT and (most := run.state.definition.max_tool_result_chars):
        return await _read_result(run, call, most)
    if (tool := run.spec.tools.get(call.call.name)) is None:
        known = ", ".join([*run.spec.tools, *sorted(offered)]) or "none"
        return close(error=f"there is no tool named {call.call.name!r}. The tools are: {known}.")
    try:
        arguments = tool.check(call.call.arguments if call.edited is None else as_text(call.edited))
    except ArgumentError as error:
        return close(error=str(error))
    decided = call.resolution if call.resolved_kind else None
    if decided and decided.decision == "provided":
        return close(output=decided.result)
    unsure = " An earlier attempt may have taken effect." if call.open else ""
    if decided and decided.decision == "rejected":
        note = f" Their note: {decided.note}" if decided.note else ""
        return close(error=f"a person rejected this call.{unsure}{note}")
    if call.held:
        return PAUSED
    if call.open and (earlier := run.services.executions.get(_key(run, call))):
        return await _await_outcome(run, call, tool, arguments, earlier)
    if call.open and not (tool.idempotent or run.spec.retry_unknown or call.resolved_kind == "unknown_outcome"):
        return _hold(run, call, "unknown_outcome", arguments, "It was running when its run was interrupted.")
    if call.open and call.resolved_kind is None and run.has_hung(tool):
        return close(call.attempts, error=f"the tool did not finish within {tool.timeout:g} s.")
    if tool.permission and tool.permission not in run.scope.permissions:
        return close(error=f"this run does not have the permission {tool.permission!r}.{unsure}")
    if run.scope.read_only and _may_write_outside(run, tool):
        why = "needs a person" if tool.requires_confirmation or tool.external_execution else "may write"
        return unfinished("blocked", f"{run.spec.name} would call {tool.name}, which {why}.", holder="")
    if tool.requires_confirmation and call.confirmed != arguments:
        return _hold(run, call, "confirmation", arguments)
    if tool.external_execution:
        return _hold(run, call, "external_execution", arguments)
    if is_masked(as_text(run.journal.unmasked(arguments))):
        return close(error="its arguments held a model's key, which is not stored, and which this run no longer has.")
    return await _execute(run, step, call, tool, arguments)


def _may_write_outside(run: Run, tool: Tool) -> bool:
    if tool.requires_confirmation or tool.external_execution:
        return True
    is_inside = run.scope.environment and tool.takes_context and uses_environment(tool.function)
    return not (tool.idempotent or run.spec.retry_unknown or is_inside)


async def _read_result(run: Run, call: CallState, most: int) -> Ended | None:
    try:
        name, offset, search = read_arguments(call.arguments)
    except ArgumentError as error:
        return _close(run, call, error=str(error))
    if result := whole_result(run.state, name) or (await run.journal.ask(ReadResult, id=name)).text:
        return _close(run, call, output=part_of(result, offset, search, most))
    return _close(run, call, error=f"no recent result has the id {name!r}.")


def _key(run: Run, call: CallState) -> str:
    """Among its actor's executions. A run of a deleted session may have had the same id."""
    return f"{run.scope.session_key} {call.idempotency_key}"


def _close(run: Run, call: CallState, attempt: int = 0, **result: Json) -> Ended | None:
    run.journal.record(ToolEnded(step=call.step, call=call.number, attempt=attempt, **result))
    return None


def _hold(run: Run, call: CallState, kind: RequirementKind, arguments: dict[str, Json], reason: str = "") -> Ended:
    run.journal.record(ToolHeld(step=call.step, call=call.number, kind=kind, arguments=arguments, reason=reason))
    return PAUSED


async def _execute(run: Run, step: StepState, call: CallState, tool: Tool, arguments: dict[str, Json]) -> Ended | None:
    hooks, context = run.spec.tool_hooks, RunContext(permissions=frozenset(run.scope.permissions))
    if tool.takes_context or tool.resources or hooks:
        run.check_dependencies((tool.function, hooks))
        state = run.tracked_state(run.state.session_state(step.group, *step.deltas()))
        try:
            context = await run.context(call.idempotency_key, state, dict(tool.resources), call)
        except Exception as error:
            return _close(run, call, error=describe(error))
    if tool.timeout is not None:
        run.notify(Deadline(key=call.idempotency_key, seconds=tool.timeout))  # It leaves while the intent is stored.
    run.services.open_writes += not tool.idempotent
    try:
        await run.journal.request(ToolStarted(step=step.id, call=call.number, executor=run.journal.writer))
        execution = asyncio.create_task(_call(run, step, call, tool, arguments, context))
        return await _await_outcome(run, call, tool, arguments, execution)
    finally:
        run.services.open_writes -= not tool.idempotent
        if tool.timeout is not None:
            run.notify(Deadline(key=call.idempotency_key))


async def _call(
    run: Run, step: StepState, call: CallState, tool: Tool, arguments: dict[str, Json], context: RunContext
) -> tuple[ToolEnded, Exception | None]:
    fields: dict[str, Any] = {"step": call.step, "call": call.number, "attempt": call.attempts}
    tracked = context.session_state
    attached: list[Image | File] = []
    try:
        given = run.journal.unmasked(copy.deepcopy(arguments))
        output = await tool.call(given, context, run.spec.tool_hooks, attached)
    except Exception as error:
        return ToolEnded(**fields, error=describe(error)), error
    if isinstance(tracked, TrackedState):
        try:
            tracked.adopt(context)
            change = tracked.changes()
        except Exception as error:
            return ToolEnded(**fields, error=f"the tool ran, but none of its changes is kept. {describe(error)}"), None
        if change is not NO_CHANGE:
            order = 1 + max((other.ended.order for other in step.calls if other.ended), default=0)
            fields |= {"state": change, "order": order}
        fields["warnings"] = tuple(f"{tool.name}: {warning}" for warning in tracked.warnings)
    images = tuple(each for each in attached if isinstance(each, Image))
    if problem := _too_large(output, images):
        return ToolEnded(**fields, error=f"the tool ran, but {problem}"), None
    try:
        files = await fetched([each for each in attached if isinstance(each, File)])
    except ConfigurationError as error:
        return ToolEnded(**fields, error=f"the tool ran, but its result cannot be used. {error}"), None
    return ToolEnded(
        **fields, output=output, images=images, files=tuple(_masked(each, run.journal.secrets) for each in files)
    ), None


def _masked(file: File, secrets: Sequence[str]) -> File:
    """The tape's masking cannot see through base64."""
    if secrets and (text := file.text) is not None and (hidden := masked(text, secrets)) != text:
        return File(content=hidden, name=file.name)
    return file


def _too_large(output: Json, images: Sequence[Image]) -> str | None:
    if (size := len(as_text(output))) > MAX_RESULT_CHARS:
        return f"its result has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}."
    if (size := sum(len(image.url) for image in images) * 3 // 4) > MAX_IMAGE_BYTES:
        return f"its images have {size:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}."
    return None


async def _await_outcome(
    run: Run, call: CallState, tool: Tool, arguments: dict[str, Json], execution: Execution
) -> Ended | None:
    repeatable = tool.idempotent or run.spec.retry_unknown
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
        return _close(run, call, call.attempts, error=f"the tool {late}.")
    run.services.executions.pop(_key(run, call), None)
    if execution.cancelled():
        return None  # An earlier attempt that was cut off. Whether to call again is decided afresh.
    ended, error = execution.result()
    if isinstance(error, ForgottenDependency):
        if repeatable:
            raise error
        return _hold(run, call, "unknown_outcome", arguments, f"It stopped part of the way. {error}")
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
        run.services.executions.pop(_key(run, call), None)
        return
    executions = run.services.executions
    if _key(run, call) in executions:
        return
    executions[_key(run, call)] = execution
    run.left.append(execution)
    threads.abandon(execution)
    if len(executions) > _REMEMBERED:
        for key in [key for key, task in executions.items() if task.done()][: _REMEMBERED // 2]:
            del executions[key]

    async def record_when_done() -> None:
        async with asyncio.timeout(None if tool.blocking else grace):
            ended, error = await execution
        if not isinstance(error, OutcomeUnknown | ForgottenDependency):
            await run.journal.record_late(ended)

    run.services.keep(asyncio.create_task(record_when_done()))
