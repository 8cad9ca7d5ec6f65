"""Function members."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Generator
from typing import Any

from teamtape.core.state import unfinished
from teamtape.core.structured import Mismatch
from teamtape.engine.run import Run, TextSender, describe
from teamtape.engine.spec import Hook
from teamtape.schema.base import MAX_RESULT_CHARS, as_text, digest, valid_text
from teamtape.schema.errors import ForgottenDependency, StopRun
from teamtape.schema.events import Ended
from teamtape.schema.live import EventPlace
from teamtape.schema.steps import Move
from teamtape.tools import call_by_name, call_user, declares, to_json
from teamtape.tools.calling import parameters_of
from teamtape.tools.conversion import VALIDATED_TWICE, changed_by_validators, check_length


def brief_parameter(function: Hook) -> str:
    """A member takes its brief in its first parameter, whatever that is called."""
    return next((name for name in parameters_of(function) if name != "run_context"), "brief")


async def call_function(run: Run) -> Ended:
    function, brief = run.spec.function, run.brief
    assert function is not None and brief is not None
    await run.journal.commit()
    # A stream takes a generator for a model call that opens with the run.
    place, yielded = EventPlace(run.journal.position, 0, step=0) if run.journal.position else None, None
    state, context = run.tracked_state(brief.session_state), None
    told: dict[str, Any] = {"session_state": state}
    if run.history.turns or run.state.heard:
        told["history"] = tuple(message for turn in run.history.turns for message in turn.messages)
        added = [brief.instructions, *(each.text for each in run.state.heard)]
        told["instructions"] = "\n\n".join(filter(None, added)) or None
        told["work"] = next((each.answer for each in reversed(run.state.heard) if each.answer), brief.work)
    brief = brief.model_copy(update=told, deep=True)
    if schema := run.spec.input_schema:
        try:
            brief = brief.model_copy(update={"input": schema.instance(schema.read_input(brief.input))})
        except Mismatch as mismatch:
            return unfinished("error", f"The input does not fit the input_schema: {mismatch}.")
    offered: dict[str, Any] = {brief_parameter(function): brief}
    try:
        if declares(function, "run_context"):
            run.check_dependencies(function)
            context = offered["run_context"] = await run.context(digest(run.state.run_id), state)
        returned = await call_by_name(function, offered)
        if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            returned, yielded = await _generated(run, returned, place)
        if context:
            state.adopt(context)
        moves = _moves(run, returned)
        output, change = None if moves else to_json(returned, limit=MAX_RESULT_CHARS), state.changes()
        run.warnings += [f"{run.state.name}: {warning}" for warning in state.warnings]
        if changed_by_validators(returned):
            run.warnings.append(f"{run.state.name}: {VALIDATED_TWICE}")
        if moves:
            return Ended(moves=moves, state=change)
        if (size := len(as_text(output))) > MAX_RESULT_CHARS:
            return unfinished("error", f"Its result has {size:,} characters, and the limit is {MAX_RESULT_CHARS:,}.")
        output = run.output_schema.read(output) if run.output_schema else output
        return Ended(output=output, state=change, yielded=bool(yielded) and output == yielded)
    except (StopRun, ForgottenDependency):
        raise
    except Mismatch as mismatch:
        wanted = run.output_schema.schema.get("title", "schema") if run.output_schema else ""
        return unfinished("error", f"Its result is not the {wanted} that it was asked for: {mismatch}.")
    except Exception as error:
        return unfinished("error", describe(error))


async def _generated(run: Run, generator: Any, place: EventPlace | None) -> tuple[Any, str]:
    """Its result, and the text that it yielded, which is streamed if there is a `place`."""
    sender, items, chars = place and TextSender(run, place), [], 0
    returned: list[Any] = []
    try:
        async with contextlib.aclosing(
            generator if inspect.isasyncgen(generator) else _each(generator, returned)
        ) as each:
            while taken := await call_user(_next, each):
                items += taken
                check_length(items)
                if isinstance(text := taken[0], str) and text:
                    if (chars := chars + len(text)) > MAX_RESULT_CHARS:
                        raise ValueError(f"It yielded more than {MAX_RESULT_CHARS:,} characters, which is the limit.")
                    if sender:
                        sender.send(valid_text(text))
    except Exception:
        if chars and sender:
            sender.withdraw("The member failed.")
        raise
    finally:
        if sender:
            sender.flush()
    return _result(run, items, returned), valid_text("".join(item for item in items if isinstance(item, str)))


def _result(run: Run, items: list[Any], returned: list[Any]) -> Any:
    """A generator's text, joined. If it yielded anything else, its moves or the list of its items."""
    if returned and returned[0] is not None:
        return returned[0]
    others = [item for item in items if not isinstance(item, str)]
    if others and all(isinstance(item, Move) for item in others):
        return others
    wanted = run.output_schema.schema.get("type") if run.output_schema else None
    if len(others) == 1 and run.output_schema and wanted != "array":
        return others[0]  # It wrote as it worked, and then gave the value that it was asked for.
    text = "" if others else "".join(items)
    return items if others or (wanted == "array" and not text.lstrip().startswith("[")) else text


async def _next(generator: AsyncGenerator[Any, None]) -> list[Any]:
    """In a list, since an item may be None or awaitable."""
    async for item in generator:
        return [item]
    return []


async def _each(generator: Generator[Any, None, Any], returned: list[Any]) -> AsyncGenerator[Any, None]:
    """A blocking generator's items. It runs on a thread, since its body is the member's work."""

    def step() -> list[Any]:
        try:
            return [next(generator)]
        except StopIteration as stop:
            returned.append(stop.value)
            return []

    while taken := await call_user(step):
        yield taken[0]


def _moves(run: Run, returned: Any) -> tuple[Move, ...]:
    moves = returned if isinstance(returned, list | tuple) else [returned]
    if not moves or not all(isinstance(move, Move) for move in moves):
        return ()
    offered = [spec.name for spec in run.offers]
    for move in moves:
        if move.name not in offered:
            raise ValueError(f"the move {move.name!r} is not on offer. On offer: {', '.join(offered) or 'none'}.")
    return tuple(
        Move(id=digest(run.state.run_id, number), name=move.name, arguments=to_json(move.arguments, lenient=True))
        for number, move in enumerate(moves)
    )
