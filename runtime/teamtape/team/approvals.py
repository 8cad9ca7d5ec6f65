"""Confirmations whose arguments a person has edited. They are checked here, before anything is stored."""

import json
from collections.abc import Mapping

from teamtape.core.ids import SEPARATOR, child_id
from teamtape.core.merge import same
from teamtape.core.replay import ReplayedRuns, requirements_of
from teamtape.core.state import CallState, RunState
from teamtape.engine.spec import SpecTree
from teamtape.schema.base import Json
from teamtape.schema.events import Resolution
from teamtape.tools import ArgumentError, Tool


def with_checked_edits(
    resolutions: Mapping[str, Resolution], replay: ReplayedRuns, tree: SpecTree
) -> dict[str, Resolution]:
    """Each confirmation comes with its requirement's arguments, and keeps them only if they differ from the tape's."""
    known, checked = requirements_of(replay), dict(resolutions)
    for name, resolution in resolutions.items():
        if resolution.tool_args is not None and name in known:
            run, call, hold = known[name]
            edit = _edit(call, hold, resolution.tool_args, _tool_of(replay, tree, run, call))
            checked[name] = resolution.model_copy(update={"tool_args": edit})
    return checked


def _edit(call: CallState, hold: int, arguments: dict[str, Json], tool: Tool | None) -> dict[str, Json] | None:
    shown = call.shown[hold - 1]
    if same(arguments, shown):
        return None
    if call.open and hold == call.holds and call.held:
        raise ValueError(
            f"An earlier attempt at {call.call.name} may have taken effect, so its arguments cannot be changed. "
            "Confirm it as it is, reject it, or provide its result."
        )
    try:
        arguments = tool.check(json.dumps(arguments)) if tool else arguments
    except ArgumentError as error:
        raise ValueError(f"The edited call to {call.call.name} is refused, and still waits. {error}") from None
    return None if same(arguments, shown) else arguments


def _tool_of(replay: ReplayedRuns, tree: SpecTree, run: RunState, call: CallState) -> Tool | None:
    """None if the team no longer has it, which the session actor reports."""
    above, *numbers = run.run_id.split(SEPARATOR)
    for number in numbers:
        member = replay.run(above).steps[int(number)].plan.member or ""
        if member not in tree.members:
            return None
        above, tree = child_id(above, int(number)), tree.members[member]
    return tree.spec.tools.get(call.call.name)
