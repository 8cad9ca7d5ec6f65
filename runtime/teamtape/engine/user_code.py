"""Function members, and the hooks before and after a run."""

import copy
from collections.abc import Sequence
from typing import Any

from teamtape.core.library import Library
from teamtape.core.report import output_of
from teamtape.core.state import unfinished
from teamtape.core.structured import Mismatch
from teamtape.engine.blueprint import Hook
from teamtape.engine.draft import Draft
from teamtape.engine.run import Run, describe, halting
from teamtape.schema.base import Json, as_text, digest
from teamtape.schema.errors import StopRun
from teamtape.schema.events import Checked, Delta, Ended, RunStatus
from teamtape.schema.mail import Read
from teamtape.schema.outputs import RunInput
from teamtape.schema.sizes import MAX_RESULT_CHARS
from teamtape.schema.steps import Move
from teamtape.tools import call_by_name, declares, name_of, to_json
from teamtape.tools.calling import parameters_of

HOOK_PARAMETERS = ("run_context", "session_state", "user_id", "metadata")


class _HookFailed(Exception):
    pass


def brief_parameter(function: Hook) -> str:
    """A member takes its brief in its first parameter, whatever that is called."""
    return next((name for name in parameters_of(function) if name != "run_context"), "brief")


async def call_function(run: Run) -> Ended:
    function, brief = run.blueprint.function, run.brief
    assert function is not None and brief is not None
    await run.journal.commit()
    state = Draft(brief.session_state)
    brief = brief.model_copy(update={"session_state": state}, deep=True)
    offered: dict[str, Any] = {brief_parameter(function): brief}
    try:
        if declares(function, "run_context"):
            offered["run_context"] = await run.context(digest(run.state.run_id), state)
        returned = await call_by_name(function, offered)
        change = state.changes()
        if moves := _moves(run, returned):
            return Ended(moves=moves, state=change)
        output = to_json(returned)
        if (size := len(as_text(output))) > MAX_RESULT_CHARS:
            return unfinished("error", f"Its result has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}.")
        return Ended(output=run.form.read(output) if run.form else output, state=change)
    except StopRun:
        raise
    except Mismatch as mismatch:
        wanted = run.form.schema.get("title", "schema") if run.form else ""
        return unfinished("error", f"Its result is not the {wanted} that it was asked for: {mismatch}.")
    except Exception as error:
        return unfinished("error", describe(error))


def _moves(run: Run, returned: Any) -> tuple[Move, ...]:
    moves = returned if isinstance(returned, list | tuple) else [returned]
    if not moves or not all(isinstance(move, Move) for move in moves):
        return ()
    offered = [spec.name for spec in run.offers]
    for move in moves:
        if move.name not in offered:
            raise ValueError(f"the move {move.name!r} is not on offer. On offer: {', '.join(offered) or 'none'}.")
    return tuple(
        Move(id=digest(run.state.run_id, number), name=move.name, arguments=to_json(move.arguments))
        for number, move in enumerate(moves)
    )


async def check_input(run: Run) -> Ended | None:
    state = run.state
    if not run.blueprint.pre_hooks or "pre" in state.checks:
        return None
    await run.journal.commit()
    given = (state.input, state.steering)
    run_input = RunInput(input_content=copy.deepcopy(state.input), additional_instructions=state.steering)
    try:
        change = await _call_hooks(run, run.blueprint.pre_hooks, state.session_state(0), run_input=run_input)
        checked = (to_json(run_input.input_content), to_json(run_input.additional_instructions))
    except (_HookFailed, ValueError) as failure:
        return unfinished("error", str(failure))
    run.journal.record(Checked(stage="pre", replacement=None if checked == given else (checked,), state=change))
    return None


async def check_output(run: Run, ended: Ended) -> Ended:
    if not run.blueprint.post_hooks or ended.status is not RunStatus.completed or ended.moves:
        return ended
    checked = await halting(_post_hooks(run, ended))
    assert checked is not None
    return checked if checked.status is RunStatus.completed else checked.model_copy(update={"withheld": True})


async def _post_hooks(run: Run, ended: Ended) -> Ended:
    await run.journal.commit()
    library = Library((await run.journal.ask(Read)).bundle)
    output = output_of(library, library.run(run.state.run_id))
    output.status, output.stop_reason, output.partial = ended.status, ended.stop_reason, None
    output.content = run.form.instance(ended.output) if run.form else copy.deepcopy(ended.output)
    unchanged = to_json(output.content)
    try:
        change = await _call_hooks(run, run.blueprint.post_hooks, run.state.session_state(), run_output=output)
        replacement: tuple[Json] | None = None
        if (content := to_json(output.content)) != unchanged:
            replacement = (run.form.read(content) if run.form else content,)
    except _HookFailed as failure:
        return unfinished("error", str(failure))
    except Mismatch as mismatch:
        return unfinished("error", f"A post-hook changed the answer so that it misses the output_schema: {mismatch}.")
    run.journal.record(Checked(stage="post", replacement=replacement, state=change))
    return ended.model_copy(update={"output": replacement[0]}) if replacement else ended


async def _call_hooks(run: Run, hooks: Sequence[Hook], before: dict[str, Json], **offered: Any) -> Delta:
    """A hook that breaks stops the run too: a guardrail must not fail open."""
    state, hook = Draft(before), hooks[0]
    try:
        if any(declares(hook, "run_context") for hook in hooks):
            offered["run_context"] = await run.context(digest(run.state.run_id, *offered), state)
        offered |= {"session_state": state, "user_id": run.scope.user_id, "metadata": run.scope.metadata}
        for hook in hooks:
            await call_by_name(hook, offered)
        return state.changes()
    except StopRun:
        raise
    except Exception as error:
        raise _HookFailed(f"The hook {name_of(hook)} raised {describe(error)}") from None
