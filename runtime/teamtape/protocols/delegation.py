"""To a team's model, a member is a tool."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from teamtape.protocols.interface import Ask, Refuse
from teamtape.schema.base import Json, as_text
from teamtape.schema.chat import ToolSpec
from teamtape.schema.steps import SELF, Move

DELEGATE = "delegate_task_to_member"


def task_for(members: Sequence[str], task: str = "What the member should do.") -> dict[str, Json]:
    """The parameters by which a model gives a member a task."""
    return {"member_id": {"type": "string", "enum": list(members)}, "task": {"type": "string", "description": task}}


@lru_cache(maxsize=256)
def delegate_tool(members: tuple[str, ...]) -> ToolSpec:
    description = "Give a task to one member of the team, and get its result."
    parameters = {"type": "object", "properties": task_for(members), "required": ["member_id", "task"]}
    return ToolSpec(name=DELEGATE, description=description, parameters=parameters)


def with_names(arguments: Json, names: Mapping[str, str]) -> Json:
    """A move's arguments, with each member that is called by its id called by its name."""
    if names and isinstance(arguments, list):
        return [with_names(each, names) for each in arguments]
    if not (names and isinstance(arguments, dict)):
        return arguments
    named = {key: with_names(value, names) for key, value in arguments.items()}
    member = named.get("member_id")
    return named | {"member_id": names[member]} if isinstance(member, str) and member in names else named


def delegation(move: Move, members: Sequence[str]) -> Ask | Refuse:
    """The ask that a call to the delegate tool stands for, or why there is none."""
    member = move.arguments.get("member_id")
    if not isinstance(member, str) or member not in members:
        return Refuse(f"There is no member {member!r} to ask. The members are: {', '.join(members)}.", answers=move.id)
    task = as_text(move.arguments.get("task") or "")
    return Ask(member, task, answers=move.id, reason="The leader delegated.", decided_by=SELF)
