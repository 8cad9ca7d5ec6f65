"""The user's code around a run: the hooks before and after it, and the functions that give its instructions."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from teamtape.core.edits import Answer
from teamtape.core.forks import asks_the_same, steers_named_members
from teamtape.core.history import unchecked_messages, with_text
from teamtape.core.replay import ReplayedRuns
from teamtape.core.report import output_of
from teamtape.core.state import RunState, StepState, unfinished
from teamtape.core.structured import Mismatch
from teamtape.engine.run import Run, describe, halting
from teamtape.engine.spec import Hook
from teamtape.schema.base import MAX_INPUT_CHARS, Json, as_text, digest
from teamtape.schema.chat import Image, Message
from teamtape.schema.errors import ForgottenDependency, StopRun
from teamtape.schema.events import NO_CHANGE, Checked, Ended, Heard, Instructed, RunStatus
from teamtape.schema.files import File
from teamtape.schema.messages import ReadRun
from teamtape.schema.outputs import RunInput
from teamtape.tools import call_by_name, declares, name_of, to_json
from teamtape.tools.context import TrackedState

HOOK_PARAMETERS = ("run_context", "session_state", "user_id", "metadata")
_NOT_SHOWN = "History leaves out a message that never reached its run's pre-hooks, since this run has none to check it."


class _HookFailed(Exception):
    pass


async def check_input(run: Run) -> Ended | None:
    state = run.state
    if not run.spec.pre_hooks:
        if unchecked_messages(run.history) and _NOT_SHOWN not in state.warnings:
            run.warnings.append(_NOT_SHOWN)
        return None
    if "pre" in state.checks:
        return None
    await run.journal.commit()
    run_input = RunInput(
        input_content=copy.deepcopy(state.input),
        additional_instructions=state.steering,
        images=state.started.images,
        files=state.started.files,
        messages=state.started.messages,
    )
    try:
        fields = await _call_hooks(run, run.spec.pre_hooks, state.session_state(0), run_input=run_input)
        question, wanted = to_json(run_input.input_content), to_json(run_input.additional_instructions)
        warnings = list(fields["warnings"])
        fields |= {"messages": await _passed_messages(run, warnings), "earlier": await _passed_history(run, warnings)}
        fields["warnings"] = tuple(dict.fromkeys(warnings))
    except (_HookFailed, ValueError) as failure:
        return unfinished("error", str(failure))
    steering, instructions = _steering_and_instructions(state, as_text(wanted) if wanted else None)
    replacement = None if (question, steering) == (state.input, state.steering) else ((question, steering),)
    run.journal.record(Checked(stage="pre", replacement=replacement, instructions=instructions, **fields))
    return None


def _steering_and_instructions(state: RunState, wanted: str | None) -> tuple[str | None, str | None]:
    """Hooks may rewrite the user's steering. What they add where steering would not reach the answer is for all."""
    if state.steering is None:
        return None, wanted
    if wanted and steers_named_members(state.fork) and state.steering in wanted:
        return state.steering, wanted.replace(state.steering, "", 1).strip() or None
    return wanted, None


async def _passed(run: Run, text: str, *key: str, **attached: Any) -> tuple[str, tuple[str, ...]]:
    """Other words of the user's pass the pre-hooks as a question does, or they would be a way around them."""
    run_input = RunInput(input_content=text, **attached)
    fields = await _call_hooks(run, run.spec.pre_hooks, run.state.session_state(), *key, run_input=run_input)
    lost = ["What a pre-hook changes in session_state is kept only for the question, and not for other messages."]
    return as_text(to_json(run_input.input_content)), (*fields["warnings"], *lost * (fields["state"] is not NO_CHANGE))


async def _passed_messages(run: Run, warnings: list[str]) -> tuple[Message, ...] | None:
    """The given conversation, if the pre-hooks change it."""
    messages = []
    for number, message in enumerate(run.state.given):
        if message.role == "user" and message.content:
            text, more = await _passed(run, message.content, "given", str(number))
            warnings += more
            message = with_text(message, text)
        messages.append(message)
    return None if tuple(messages) == run.state.given else tuple(messages)


async def _passed_history(run: Run, warnings: list[str]) -> dict[str, str]:
    """A message that is refused is left out. If it stopped the run, it would stop every later turn too."""
    passed = {}
    for name, message in unchecked_messages(run.history).items():
        images, files = ([part for part in message.parts if isinstance(part, kind)] for kind in (Image, File))
        try:
            passed[name], more = await _passed(run, message.content or "", name, images=images, files=files)
        except (StopRun, _HookFailed) as refusal:
            more = (f"A pre-hook refused a message of an earlier, unfinished turn, so it is left out: {refusal}",)
        warnings += more
    return passed


async def hear(run: Run, step: StepState | None = None) -> Ended | None:
    """Take in the messages that the user has sent."""
    async with run.lock:
        for name, message in list(run.state.inbox.items()):
            text = message.text
            warnings: tuple[str, ...] = ()
            if run.spec.pre_hooks:
                await run.journal.commit()
                try:
                    text, warnings = await _passed(run, text, name)
                except (_HookFailed, ValueError) as failure:
                    return unfinished("error", str(failure))
                except StopRun:
                    run.journal.record(Heard(id=name))  # So that the run can go on without it.
                    raise
            run.journal.record(
                Heard(id=name, text=text, answer=message.answer, step=step.id if step else None, warnings=warnings)
            )
    return None


async def instruct(run: Run) -> Ended | None:
    """Call the functions that give instructions, once. Another attempt at the same question sees the same text."""
    state, spec = run.state, run.spec
    if not spec.instructions or state.instructed:
        return None
    before = state.base.instructed if state.base and asks_the_same(state.fork) else None
    if before and before.source == spec.instructions_source and not run.new_dependencies:
        run.journal.record(before)
        return None
    await run.journal.commit()
    texts, tracked = [], run.tracked_state(state.session_state(0))
    for function in spec.instructions:
        try:
            texts.append(
                _as_instructions(await call_by_name(function, await _offered(run, [function], tracked, "instructions")))
            )
            if tracked.changes() is not NO_CHANGE:
                raise ValueError("it changed session_state, which only tools and hooks may")
        except (StopRun, ForgottenDependency):
            raise
        except Exception as error:
            return unfinished("error", f"The instructions from {name_of(function)} failed with {describe(error)}")
    run.journal.record(Instructed(text="\n\n".join(filter(None, texts)), source=spec.instructions_source))
    return None


def _as_instructions(returned: object) -> str:
    if isinstance(returned, list | tuple) and all(isinstance(line, str) for line in returned):
        returned = "\n".join(f"- {line}" for line in returned)
    if not isinstance(returned, str | None):
        raise TypeError(f"it must return text or a list of texts, and returned a {type(returned).__name__}")
    if returned and len(returned) > MAX_INPUT_CHARS:
        raise ValueError(f"it returned {len(returned):,} characters, and the limit is {MAX_INPUT_CHARS:,}")
    return returned or ""


async def _offered(run: Run, functions: Sequence[Hook], state: TrackedState, *key: str) -> dict[str, Any]:
    offered = {"session_state": state, "user_id": run.scope.user_id, "metadata": run.scope.metadata}
    if not any(declares(function, "run_context") for function in functions):
        return offered
    run.check_dependencies(functions)
    return offered | {"run_context": await run.context(digest(run.state.run_id, *key), state)}


async def check_output(run: Run, ended: Ended) -> Ended:
    if not run.spec.post_hooks or ended.status is not RunStatus.completed or ended.moves:
        return ended
    checked = await halting(_post_hooks(run, ended))
    assert checked is not None
    return checked if checked.status is RunStatus.completed else checked.model_copy(update={"withheld": True})


async def _post_hooks(run: Run, ended: Ended) -> Ended:
    await run.journal.commit()
    snapshot, output_schema = (await run.journal.ask(ReadRun)).snapshot, run.output_schema
    assert snapshot is not None
    replay = ReplayedRuns(snapshot)
    output = output_of(replay, replay.run(run.state.run_id))
    output.status, output.stop_reason, output.partial = ended.status, ended.stop_reason, None
    output.content = output_schema.instance(ended.output) if output_schema else copy.deepcopy(ended.output)
    answer = Answer(ended.output, output.content, functools.partial(to_json, lenient=True))
    try:
        fields = await _call_hooks(run, run.spec.post_hooks, run.state.session_state(), run_output=output)
        if answer.is_changed(output.content):
            written = (
                output_schema.read_again(answer.patched(output.content)) if output_schema else to_json(output.content)
            )
            fields["replacement"] = (written,)
            if output_schema:
                fields["edits"] = tuple(answer.edits(output_schema.instance(written), output.content))
            ended = ended.model_copy(update={"output": written})
    except _HookFailed as failure:
        return unfinished("error", str(failure))
    except Mismatch as mismatch:
        return unfinished("error", f"A post-hook changed the answer so that it misses the output_schema: {mismatch}.")
    except ValueError as error:
        return unfinished("error", f"A post-hook changed the answer to something that cannot be stored. {error}")
    run.journal.record(Checked(stage="post", **fields))
    return ended


async def _call_hooks(
    run: Run, hooks: Sequence[Hook], before: dict[str, Json], *key: str, **offered: Any
) -> dict[str, Any]:
    """The fields of a `Checked`. A hook that breaks stops the run too: a guardrail must not fail open."""
    [(shown_as, shown)] = offered.items()
    state, hook, warnings = run.tracked_state(before), hooks[0], []
    try:
        offered |= await _offered(run, hooks, state, shown_as, *key)
        for hook in hooks:
            if _looks_meant(await call_by_name(hook, offered), shown, state):
                warnings.append(
                    f"What the hook {name_of(hook)} returned is ignored. A hook changes {shown_as}, or raises StopRun."
                )
            if context := offered.get("run_context"):
                state.adopt(context)
        change = state.changes()
    except (StopRun, ForgottenDependency):
        raise
    except Exception as error:
        raise _HookFailed(f"The hook {name_of(hook)} raised {describe(error)}") from None
    return {"state": change, "warnings": (*warnings, *(f"A hook: {warning}" for warning in state.warnings))}


def _looks_meant(returned: Any, shown: BaseModel, state: dict[str, Json]) -> bool:
    """Whether a hook's result looks like a new input, a new answer or a refusal."""
    if any(returned is each for each in (shown, state, *vars(shown).values(), *state.values())):
        return False
    return returned is False or isinstance(returned, str | dict | BaseModel)
