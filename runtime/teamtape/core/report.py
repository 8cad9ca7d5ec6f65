"""A folded run as the output that callers hold."""

import json

from teamtape.core import transcript
from teamtape.core.budget import BATCH
from teamtape.core.ids import parent_id
from teamtape.core.library import Library
from teamtape.core.metrics import metrics_of
from teamtape.core.state import RunState
from teamtape.core.tree import children, family, held_calls
from teamtape.protocols.interface import is_work, verdict_on
from teamtape.schema.base import Json
from teamtape.schema.events import Ended, RunStatus
from teamtape.schema.outputs import Requirement, RunOutput, TeamRunOutput, ToolExecution
from teamtape.schema.steps import SUPERVISOR, Step, Verdict

_LEFT_BEHIND = Ended(status=RunStatus.stopped, stop_reason="aborted", error="Its team went on without it.")


def output_of(library: Library, run: RunState | None = None) -> RunOutput:
    """The output of the bundle's run, or of one of its members' runs."""
    top = library.top
    return _output(library, run or top, None if run in (None, top) else top.ended)


def _output(library: Library, run: RunState, parent_ended: Ended | None) -> RunOutput:
    ended = _end_of(run, parent_ended)
    members = member_outputs(library, run, ended)
    steps, turn, fork = run.public_steps(), run.started.turn, run.fork
    status = ended.status if ended else RunStatus.running
    answered = status is RunStatus.completed
    verdict = _verdict(run, steps)
    source = fork.source or fork.base if fork and turn and fork.mode != "reuse" else None
    if answered and library.bundle.replaced and run.run_id == library.bundle.tapes[-1].run_id:
        status = RunStatus.regenerated
    fields = {
        "run_id": run.run_id,
        "session_id": library.bundle.session_id,
        "parent_run_id": parent_id(run.run_id),
        "name": run.name,
        "kind": run.definition.outline.kind,
        "user_id": turn.user_id if turn else None,
        "metadata": turn.metadata if turn else {},
        "created_at": run.created_at,
        "turn": turn.number if turn else None,
        "status": status,
        "stop_reason": ended.stop_reason if ended else None,
        "input": run.input,
        "content": ended.output if ended and answered else None,
        "partial": None if answered else _partial(run, steps, members),
        "error": ended.error if ended else None,
        "fatal": ended.fatal if ended else False,
        "batch_budget_spent": ended is not None and ended.holder == BATCH,
        "messages": transcript.messages(run),
        "steps": _with_stops(run, steps),
        "rounds": run.round,
        "verdict": verdict,
        "approved": verdict.approved if verdict else None,
        "metrics": metrics_of(library, run),
        "forked_from_run_id": source,
        "forked_from_message_index": fork.message_index if fork and source else None,
        "regenerated_from": source if fork and fork.mode == "regenerate" else None,
        "session_state": run.session_state(),
        "requirements": _requirements(library, run) if _may_go_on(run, ended) else [],
        "tools": _executions(run),
        "warnings": _warnings(library, run, members, answered),
    }
    if is_team := run.definition.outline.kind == "team":
        by_supervisor = {number for number in members if run.steps[number].plan.member == SUPERVISOR}
        fields["member_responses"] = [output for number, output in members.items() if number not in by_supervisor]
        fields["supervisor_responses"] = [output for number, output in members.items() if number in by_supervisor]
    output = (TeamRunOutput if is_team else RunOutput).model_validate(fields)
    if (post := run.checks.get("post")) and post.edits:
        output._edits = post.edits
    return output


def _warnings(library: Library, run: RunState, members: dict[int, RunOutput], answered: bool) -> list[str]:
    found = [warning for member in members.values() for warning in member.warnings]
    if answered and any(member.error is not None for member in members.values()):
        taken_up = {step.plan.resumes for step in run.steps}
        for step, child in children(library, run):
            failed = step.result and step.result.error is not None and step.id not in taken_up
            if failed and (keys := [*child.changes().put, *child.changes().drop]):
                found.append(f"{child.name} failed, so its changes to session_state are not kept: {keys}.")
    return list(dict.fromkeys([*found, *run.warnings, *run.changes_by_steps()[1]]))


def _may_go_on(run: RunState, ended: Ended | None) -> bool:
    return ended is None or (ended.status is not RunStatus.cancelled and ended is not _LEFT_BEHIND)


def _end_of(run: RunState, parent: Ended | None) -> Ended | None:
    """A member that was cut off, or that waits for what will never come, shares its team's end."""
    if parent is None or (run.ended and run.status is not RunStatus.paused):
        return run.ended
    if run.ended and _may_go_on(run, parent) and parent.status is not RunStatus.completed:
        return run.ended
    if parent.status is RunStatus.completed:
        return _LEFT_BEHIND
    return parent


def member_outputs(library: Library, run: RunState, ended: Ended | None) -> dict[int, RunOutput]:
    outputs = {}
    for step, child in children(library, run):
        failure = step.result.error if step.result else None
        lost = Ended(status=RunStatus.error, stop_reason="error", error=failure) if failure else ended
        outputs[step.id] = _output(library, child, lost)
    for step in run.steps:
        if step.is_member and step.result and step.id not in outputs:
            # A person's correction, or a member that could not even start.
            outline = run.definition.outline.members.get(step.plan.member or "")
            failed = step.result.error is not None
            outputs[step.id] = RunOutput(
                run_id=step.origin.child,
                session_id=library.bundle.session_id,
                parent_run_id=step.origin.run_id,
                name=step.plan.member or "",
                kind=outline.kind if outline else "function",
                status=RunStatus.error if failed else RunStatus.completed,
                stop_reason="error" if failed else "finished",
                content=step.result.output,
                error=step.result.error,
                metadata={"corrected": True} if step.result.corrected else {},
            )
    return dict(sorted(outputs.items()))


def _verdict(run: RunState, steps: tuple[Step, ...]) -> Verdict | None:
    if run.definition.reviewer is None:
        return None
    chosen = run.answer_step
    if chosen is None and not run.regenerating:
        chosen = next((step.id for step in reversed(steps) if is_work(step, run.definition.reviewer)), None)
    return None if chosen is None else verdict_on(steps, chosen)


def _partial(run: RunState, steps: tuple[Step, ...], members: dict[int, RunOutput]) -> Json:
    if any(each.ended and each.ended.withheld for each in (run, run.base or run)):
        return None
    for step in reversed(steps):
        if is_work(step, run.definition.reviewer):
            return step.output
    for state in reversed(run.steps):
        if state.id in members and members[state.id].partial is not None:
            return members[state.id].partial
        for exchange in reversed(state.exchanges):
            if text := exchange.replied.message.content:
                return text
            if results := [call.ended.output for call in exchange.calls if call.ended and call.ended.error is None]:
                return results[-1]
    return None


def _with_stops(run: RunState, steps: tuple[Step, ...]) -> list[Step]:
    listed = list(steps)
    for count, ended in reversed(run.stops):
        if ended.stop_reason is not None:
            by_protocol = ended.stop_reason in ("finished", "aborted") and not run.regenerating
            reason = ended.error or (run.finishing.reason if run.finishing else "") or ended.stop_reason
            stop = Step(
                id=-1,
                kind="stop",
                decided_by="protocol" if by_protocol else transcript.ENGINE,
                reason=reason,
                round=steps[count - 1].round if count else 1,
                output=ended.stop_reason,
                error=ended.error,
            )
            listed.insert(count, stop)
    return listed


def _executions(run: RunState) -> list[ToolExecution]:
    return [
        ToolExecution(
            run_id=call.run_id,
            member=run.name,
            tool_call_id=call.call.id,
            tool_name=call.call.name,
            tool_args=call.arguments or {},
            idempotency_key=call.idempotency_key,
            attempts=call.attempts,
            done=call.ended is not None,
            result=call.ended.output if call.ended else None,
            error=call.ended.error if call.ended else None,
            resolution=call.resolution,
            resolved_at=call.resolved_at,
        )
        for step in run.steps
        for call in step.calls
        if call.ended or call.attempts or call.holds
    ]


def _requirements(library: Library, run: RunState) -> list[Requirement]:
    return [
        Requirement(
            id=call.requirement_id(call.holds),
            kind=call.held.kind,
            member=holder.name,
            tool_name=call.call.name,
            tool_args=json.loads(json.dumps(call.held.arguments)),
            idempotency_key=call.idempotency_key,
            reason=call.held.reason,
            earlier=_earlier_calls(library, call.call.name),
        )
        for holder, call in held_calls(library, run)
        if call.held
    ]


def _earlier_calls(library: Library, tool: str) -> list[ToolExecution]:
    found = {
        execution.idempotency_key: execution
        for tape in library.bundle.tapes[:-1]
        for run in family(library, library.run(tape.run_id))
        for execution in _executions(run)
        if execution.tool_name == tool and execution.attempts
    }
    return list(found.values())
