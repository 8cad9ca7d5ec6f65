"""A folded run as the output that callers hold."""

import json
from collections.abc import Iterator, Sequence

from teamtape.core import forks, transcript
from teamtape.core.budget import BATCH
from teamtape.core.checkpoint import cuts
from teamtape.core.fold import begin
from teamtape.core.ids import SEPARATOR, parent_id
from teamtape.core.replay import ReplayedRuns, children, family, held_calls
from teamtape.core.state import CallState, Exchange, RunState
from teamtape.core.targets import correction_warnings
from teamtape.protocols.interface import is_work, verdict_on
from teamtape.schema import outputs as out
from teamtape.schema.base import Json
from teamtape.schema.chat import Usage
from teamtape.schema.events import Ended, RunStatus, UsageReported
from teamtape.schema.steps import SUPERVISOR, Step, Verdict

_Charge = tuple[int, Usage, float | None]
"""Model calls, their tokens, and their cost."""
_LEFT_BEHIND = Ended(status=RunStatus.stopped, stop_reason="aborted", error="Its team went on without it.")


def output_of(replay: ReplayedRuns, run: RunState | None = None) -> out.RunOutput:
    """The output of the snapshot's run, or of one of its members' runs."""
    top = replay.top
    return _output(replay, run or top, None if run in (None, top) else top.ended)


def _output(replay: ReplayedRuns, run: RunState, parent_ended: Ended | None) -> out.RunOutput:
    ended = _end_of(run, parent_ended)
    members = member_outputs(replay, run, ended)
    steps, turn, fork = run.public_steps(), run.started.turn, run.fork
    status = ended.status if ended else RunStatus.running
    answered = status is RunStatus.completed
    verdict = _verdict(run, steps)
    source = forks.source_of(fork) if turn else None
    if answered and replay.snapshot.replaced and run.run_id == replay.snapshot.tapes[-1].run_id:
        status = RunStatus.regenerated
    fields = {
        "run_id": run.run_id,
        "session_id": replay.snapshot.session_id,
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
        "metrics": metrics_of(replay, run),
        "forked_from_run_id": source,
        "forked_from_message_index": fork.message_index if fork and source else None,
        "regenerated_from": source if forks.is_regeneration(fork) else None,
        "session_state": run.session_state(),
        "requirements": _requirements(replay, run) if _may_go_on(run, ended) else [],
        "tools": _executions(run),
        "warnings": _warnings(replay, run, members, answered),
    }
    if is_team := run.definition.outline.kind == "team":
        by_supervisor = {number for number in members if run.steps[number].plan.member == SUPERVISOR}
        fields["member_responses"] = [output for number, output in members.items() if number not in by_supervisor]
        fields["supervisor_responses"] = [output for number, output in members.items() if number in by_supervisor]
    output = (out.TeamRunOutput if is_team else out.RunOutput).model_validate(fields)
    if (post := run.checks.get("post")) and post.edits:
        out.edits_of(output).extend(post.edits)
    return output


def _warnings(replay: ReplayedRuns, run: RunState, members: dict[int, out.RunOutput], answered: bool) -> list[str]:
    found = [warning for member in members.values() for warning in member.warnings]
    if answered and any(member.error is not None for member in members.values()):
        taken_up = {step.plan.resumes for step in run.steps}
        for step, child in children(replay, run):
            failed = step.result and step.result.error is not None and step.id not in taken_up
            if failed and (keys := [*child.changes().put, *child.changes().drop]):
                found.append(f"{child.name} failed, so its changes to session_state are not kept: {keys}.")
    found += correction_warnings(replay, run) if answered and not run.path else ()
    return list(dict.fromkeys([*found, *run.warnings, *run.changes_by_steps()[1], *_losses(replay, run)]))


def _losses(replay: ReplayedRuns, run: RunState) -> Iterator[str]:
    """What the run's model was not shown."""
    for step in (*run.compactions, *run.steps):
        if step.covers and step.result and step.result.error is not None:
            yield f"Compaction failed for {run.name}, so its requests were cut to fit instead. {step.result.error}"
        own = (each.replied.cut_chars for each in step.exchanges if each.run_id == run.run_id)
        if cut := max(own, default=0):
            who = "The summariser" if step.covers else "The model"
            yield f"{who} of {run.name} was not shown {cut:,} characters of long results or turns, which did not fit."
    is_over = run.ended and run.status is not RunStatus.paused and not run.ended.interrupted
    if (run.inbox or run.heard) and not run.path and is_over:
        steps = (step for each in family(replay, run) for step in each.steps)
        seen = max(
            (step.heard for step in steps if step.exchanges or (step.result and step.result.error is None)), default=0
        )
        if unseen := len(run.inbox) + len(run.heard) - seen:
            yield f"It ended before it saw {unseen} of the messages sent to it. Going on with it, or a fork, sees them."


def _may_go_on(run: RunState, ended: Ended | None) -> bool:
    return ended is None or (ended.status is not RunStatus.cancelled and ended is not _LEFT_BEHIND)


def _end_of(run: RunState, parent: Ended | None) -> Ended | None:
    """A member that was cut off, or that waits for what will never come, shares its team's end."""
    if parent is None or (run.ended and run.status is not RunStatus.paused):
        return run.ended
    if run.ended and _may_go_on(run, parent) and parent.status is not RunStatus.completed:
        return run.ended
    return _LEFT_BEHIND if parent.status is RunStatus.completed else parent


def member_outputs(replay: ReplayedRuns, run: RunState, ended: Ended | None) -> dict[int, out.RunOutput]:
    outputs = {}
    for step, child in children(replay, run):
        failure = step.result.error if step.result else None
        lost = Ended(status=RunStatus.error, stop_reason="error", error=failure) if failure else ended
        outputs[step.id] = _output(replay, child, lost)
    for step in run.steps:
        if step.is_member and step.result and step.id not in outputs:
            # A person's correction, or a member that could not even start.
            outline = run.definition.outline.members.get(step.plan.member or "")
            failed = step.result.error is not None
            outputs[step.id] = out.RunOutput(
                run_id=step.origin.child,
                session_id=replay.snapshot.session_id,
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


def _partial(run: RunState, steps: tuple[Step, ...], members: dict[int, out.RunOutput]) -> Json:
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
    """And with its compactions, each before the step that needed it."""
    listed = list(steps)
    extra = [(max(0, step.group - 1), step.public(run.run_id)) for step in run.compactions]
    for count, ended in run.stops:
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
            extra.append((count, stop))
    for inserted, (count, step) in enumerate(sorted(extra, key=lambda each: each[0])):
        listed.insert(count + inserted, step)
    return listed


def _executions(run: RunState) -> list[out.ToolExecution]:
    return [
        out.ToolExecution(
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


def _requirements(replay: ReplayedRuns, run: RunState) -> list[out.Requirement]:
    return [
        out.Requirement(
            id=call.requirement_id(call.holds),
            kind=call.held.kind,
            member=holder.name,
            tool_name=call.call.name,
            tool_args=json.loads(json.dumps(call.held.arguments)),
            idempotency_key=call.idempotency_key,
            reason=call.held.reason,
            earlier=_earlier_calls(replay, call.call.name),
        )
        for holder, call in held_calls(replay, run)
        if call.held
    ]


def _earlier_calls(replay: ReplayedRuns, tool: str) -> list[out.ToolExecution]:
    found = {
        execution.idempotency_key: execution
        for tape in replay.snapshot.tapes[:-1]
        for run in family(replay, replay.run(tape.run_id))
        for execution in _executions(run)
        if execution.tool_name == tool and execution.attempts
    }
    return list(found.values())


def metrics_of(replay: ReplayedRuns, run: RunState) -> out.Metrics:
    inside = run.run_id + SEPARATOR

    def is_own(run_id: str) -> bool:
        return run_id == run.run_id or run_id.startswith(inside)

    # Keyed, since a member that takes up an earlier attempt's work shows the same calls again.
    exchanges: dict[int, Exchange] = {}
    calls: dict[tuple[str, int, int], CallState] = {}
    unanswered: dict[tuple[str, int], int] = {}
    reused_seconds = run.reused_seconds
    reports: dict[int, tuple[str, UsageReported]] = {}
    for each in family(replay, run):
        reports |= {id(report): (each.run_id, report) for report in each.reported}
        for step in (*each.steps, *each.compactions):
            if step.attempts and is_own(step.origin.run_id):
                unanswered[step.origin.run_id, step.origin.step] = step.attempts
            for exchange in step.exchanges:
                exchanges |= {id(exchange.replied): exchange} if exchange.replied.request else {}
                calls |= {(call.run_id, call.step, call.number): call for call in exchange.calls}
        if each.fork and is_own(each.run_id):
            reused_seconds += sum(child.duration for _, child in children(replay, each) if not is_own(child.run_id))
    reports |= {id(report): (call.run_id, report) for call in calls.values() for report in call.reported}
    paid: list[_Charge] = []
    taken: list[_Charge] = []
    for exchange in exchanges.values():
        replied = exchange.replied
        is_paid = is_own(exchange.run_id) and not replied.reused
        (paid if is_paid else taken).append((max(1, exchange.attempts), replied.usage, replied.cost))
    for run_id, report in reports.values():
        (paid if is_own(run_id) else taken).append((report.calls, report.usage, report.cost))
    own_tools = sum(call.attempts for call in calls.values() if is_own(call.run_id))
    all_tools = sum(call.attempts for call in calls.values())
    reused = out.Spend(**_sum(taken, 0), tool_calls=all_tools - own_tools, duration=reused_seconds)
    return out.Metrics(
        **_sum(paid, sum(unanswered.values())),
        tool_calls=own_tools,
        duration=max(0, run.duration - run.reused_seconds),
        reused=reused,
    )


def _sum(charges: Sequence[_Charge], unanswered: int) -> dict[str, Json]:
    if not charges:
        return {"model_calls": unanswered}
    usages = [usage for _, usage, _ in charges]
    costs = [cost for _, _, cost in charges if cost is not None]
    input_tokens = sum(usage.input_tokens for usage in usages)
    output_tokens = sum(usage.output_tokens for usage in usages)
    return {
        "model_calls": unanswered + sum(calls for calls, _, _ in charges),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "cached_tokens": sum(usage.cached_tokens for usage in usages),
        "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages),
        "cost": sum(costs) if costs else None,
        "estimated": any(usage.estimated for usage in usages),
    }


def checkpoints_of(replay: ReplayedRuns) -> list[out.Checkpoint]:
    source = replay.top
    said = transcript.messages(source)
    found: list[out.Checkpoint] = []
    for index, cut in cuts(source).items():
        fork = forks.only_summary(source, replay.position(source.run_id), cut)
        kept = begin("", source.started.model_copy(update={"fork": fork}), 0, source)
        members = member_outputs(replay, kept, None)
        names = [call.call.name for step in kept.steps for call in step.calls if call.ended]
        names += [output.name for output in members.values()]
        last = said[index - 1]
        if not found:
            label = "after the question"
        elif last.role == "tool":
            new = names[len(found[-1].reuses) :]
            label = f"after the results of {', '.join(dict.fromkeys(new)) or 'the calls'}"
        else:
            label = "after the answer" if last.role == "assistant" else "after the instruction"
            if last.role == "user" and any(each.text == last.content for each in source.heard):
                label = "after the user's message"
        reused = metrics_of(replay, kept).reused
        found.append(out.Checkpoint(message_index=index, label=label, reuses=names, reused=reused))
    return found
