"""Which actions a run allows, and what the page says of each beforehand. None is offered that is bound to fail."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException

from teamtape.core import checkpoint
from teamtape.core.changes import obstacles
from teamtape.core.replay import held_calls
from teamtape.core.report import output_of
from teamtape.core.targets import step_name, targets
from teamtape.engine.spec import SpecTree
from teamtape.models.base import Model
from teamtape.schema.base import Json
from teamtape.schema.errors import RunNotContinuableError
from teamtape.schema.events import RunStatus, read_definition
from teamtape.schema.outputs import Metrics
from teamtape.stores import reading
from teamtape.stores.reading import Found
from teamtape.stores.tapes import Tapes
from teamtape.team.calls import spec_tree
from teamtape.team.runnable import Runnable
from teamtape.viewer import forecast
from teamtape.viewer.query import Query, shown
from teamtape.viewer.sessions import find_run

_FINISHED = ("completed", "regenerated", "stopped", "error", "cancelled")


class Offers:
    def __init__(self, team: Runnable[Any], models: Mapping[str, Model]) -> None:
        self._team, self._models = team, models

    def of_team(self) -> Json:
        return {"name": self._team.name}

    async def of_run(self, tapes: Tapes, run_id: str, session_id: str, status: str) -> Json:
        """`status` is the page's, which tells a run that is interrupted from one that is running."""
        session, row, replay = found = await find_run(tapes, run_id, session_id)
        if reason := self._out_of_reach(found):
            return {"offered": [], "note": reason}
        run, is_own, is_finished = replay.top, row.session == session.key, status in _FINISHED
        answers = await tapes.answers(session, row.turn)
        tree, note = self._tree(found)
        works = tree is not None and note is None
        goes_on = works and is_own and self._has_its_model(found)
        if works and is_own and not goes_on and not is_finished:
            note = "It was forked with a model that the viewer was not given, so it cannot go on from here."
        has_aborted = run.ended is not None and run.ended.stop_reason == "aborted"
        offered = {
            "regenerate": is_finished and tree and (tree.spec.model or self._models) and _has_material(found),
            "edit": works and status != "running",
            "steps": works and is_finished,
            "keep": run.status is RunStatus.completed and set(answers.values()) != {run_id},
            "settle": goes_on and status != "cancelled" and any(held_calls(replay, run)),
            "resume": goes_on and (status in ("interrupted", "error") or has_aborted),
            "cancel": is_own and not is_finished,
            "watch": status == "running",
        }
        return {
            "offered": [name for name, is_offered in offered.items() if is_offered],
            "note": note,
            "team": self._team.name,
            "fixed_steps": [step.id for step in run.steps if forecast.is_regenerated_answer(run, step)],
        }

    def _out_of_reach(self, found: Found) -> str | None:
        if found.row.batch:
            return "An evaluation's runs cannot be changed here, since its scores rest on them."
        if (maker := found.replay.top.name) != self._team.name:
            return f"The viewer acts for {self._team.name}, and this is a run of {maker}."
        if "/" in found.row.run_id or not found.row.run_id.strip("."):
            return "This run's id cannot be a part of an address. Use the command line to act on it."
        return None

    def _tree(self, found: Found) -> tuple[SpecTree | None, str | None]:
        """The team as it would work on this run, and why its members cannot, if that is so."""
        run = found.replay.top
        try:
            tree = spec_tree(self._team, run.started.turn.protocol if run.started.turn else None)
        except ValueError as error:
            return None, str(error)
        then, now = run.definition.outline, read_definition(tree.spec.definition).outline
        problems = list(obstacles(found.replay, run, then, now))
        if not problems and then.protocol != now.protocol:  # A regeneration's own steps need no protocol.
            problems.append(f"the protocol of {then.name} was {then.protocol} and is now {now.protocol}")
        if missing := set(run.terms.dependencies).difference(tree.spec.dependencies):
            problems.append(f"it was given the dependencies {', '.join(sorted(missing))}, which are never stored")
        return tree, f"Its steps cannot run from here, because {'; '.join(problems)}." if problems else None

    def _has_its_model(self, found: Found) -> bool:
        fork, own = found.replay.top.fork, spec_tree(self._team).spec.model
        return not (fork and fork.model) or self._model_of(found) is not None or bool(own and own.id == fork.model)

    def _model_of(self, found: Found) -> str | None:
        """A fork that was made with another model needs it again to go on."""
        fork = found.replay.top.fork
        return next((name for name, model in self._models.items() if fork and model.id == fork.model), None)

    async def preview(self, tapes: Tapes, query: Query) -> Json:
        """What a form starts with, and what its action will reuse."""
        found = await find_run(tapes, query.text("id"), query.optional("session"))
        replay, run, action = found.replay, found.replay.top, query.text("action")
        output = output_of(replay)
        about: dict[str, Json] = {"is_under_way": run.status in reading.UNDER_WAY}
        if action == "regenerate":
            spec = spec_tree(self._team).spec
            return about | {
                "reused": forecast.of_regeneration(replay),
                "models": list(self._models),
                "own_model": spec.model and spec.model.id,
                "reviewer": spec.roster.reviewer if spec.roster.require_approval else None,
            }
        if action == "edit":
            return about | _editable(run.started.input)
        if action in ("rerun", "correct"):
            return about | _step(found, query.text("step"), "again" if action == "rerun" else "corrected")
        waiting = {each.id: each for each in output.requirements}
        if (wanted := query.optional("requirement")) is not None:
            if wanted not in waiting:
                raise HTTPException(404, "This call no longer waits.")
            about |= waiting[wanted].model_dump(include={"kind", "tool_name"})
            about |= {"arguments": shown(waiting[wanted].tool_args), "earlier": len(waiting[wanted].earlier)}
        return about | {"spent": _all_calls(output.metrics), "model_name": self._model_of(found)}

    async def of_session(self, tapes: Tapes, query: Query) -> Json:
        """Whether a question may be added to it."""
        session = await reading.session_or_raise(tapes, query.text("id"), None)
        rows = await reading.rows_of_turns(tapes, session, 1, 1)
        is_evaluation = any(row.batch and row.session == session.key for row in rows)
        return {"is_open": not is_evaluation, "user": session.user_id}


def _has_material(found: Found) -> bool:
    with suppress(RunNotContinuableError):
        return bool(checkpoint.before_answer(found.replay.top))
    return False


def _all_calls(metrics: Metrics) -> Json:
    return {name: getattr(metrics, name) + getattr(metrics.reused, name) for name in ("model_calls", "tool_calls")}


def _editable(value: Json) -> dict[str, Json]:
    return {"text": shown(value) or "", "is_json": not isinstance(value, str | None)}


def _step(found: Found, given: str, fate: forecast.Fate) -> dict[str, Json]:
    """`given` is a path of ids, such as 1/0."""
    replay, numbers = found.replay, given.split("/")
    try:
        name = "/".join(step_name(int(number)) for number in numbers)
        [(path, _, step)] = targets(replay, replay.top, name)
    except ValueError:
        raise HTTPException(404, "This run has no such step.") from None
    result = step.result
    said = [{"name": move.name, "arguments": move.arguments} for move in result.moves] if result else []
    steps = list(forecast.of_change(replay, replay.top, path, fate))
    about = {"name": name, "steps": steps, "goes_further": forecast.goes_further(replay, path)}
    return about | _editable(said or (result.output if result else None))
