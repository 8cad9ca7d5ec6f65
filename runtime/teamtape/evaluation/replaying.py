"""`teamtape.testing.replay`: a recorded run as a test that needs no key."""

import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from teamtape.blocking import at_home, blocking
from teamtape.core import forks
from teamtape.core.differences import exchanges_of, first_difference
from teamtape.core.replay import ReplayedRuns, family, held_calls
from teamtape.evaluation.batches.runner import Player, copy_of
from teamtape.schema.errors import check_type
from teamtape.schema.events import Resolution
from teamtape.schema.messages import Command, Resume, Reuse, Start
from teamtape.schema.outputs import RunOutput
from teamtape.scratch import scratch_folder
from teamtape.stores.db import SqliteDb
from teamtape.team import calls
from teamtape.team.runnable import Runnable


async def areplay(
    team: Runnable[Any],
    run_or_export: RunOutput | str | os.PathLike[str],
    *,
    dependencies: Mapping[str, Any] | None = None,
) -> RunOutput:
    """Run today's protocol, tools and hooks on the recorded model replies, and return the new output.

    It takes a run from the team's database, or the file of an exported session, whose turns it replays in order.
    Raises `AssertionError`, with a diff, at the first request that differs. It stores nothing, and calls no model.
    """
    check_type(
        "run_or_export", run_or_export, RunOutput | str | os.PathLike, "a run's output, or the path of an export"
    )
    return await at_home(_replay_all(team, run_or_export, dependencies))


replay = blocking(areplay)


async def _replay_all(team: Runnable[Any], given: RunOutput | str | os.PathLike[str], dependencies: Any) -> RunOutput:
    # On a copy of the session, whose file is left to the end of the process, since an actor still has it open.
    own = copy_of(team, db := SqliteDb(scratch_folder() / f"replay-{uuid.uuid4().hex}.db"))
    if isinstance(given, RunOutput):
        with tempfile.TemporaryDirectory() as folder:
            await team.db.aexport_session(given.session_id, export := Path(folder, "session.jsonl"))
            session_id, run_ids = await db.aimport_session(export), [given.run_id]
    else:
        session_id = await db.aimport_session(given)
        turns = [[turn.current, *turn.alternatives] for turn in await db.aget_turns(session_id)]
        run_ids = [min(attempts, key=lambda run: run.created_at or 0).run_id for attempts in turns]
    if not run_ids:
        raise ValueError(f"The session {session_id!r} has no run to replay.")
    for run_id in run_ids:
        output = await _replay(own, await calls.read_run(own, run_id, session_id, None), dependencies)
    return output


async def _replay(team: Runnable[Any], then: ReplayedRuns, dependencies: Any) -> RunOutput:
    old, started = then.top, then.top.started
    assert started.turn is not None
    if forks.asks_the_same(old.fork) or old.heard:
        what = "was sent messages while it ran" if old.heard else f"goes back into {forks.source_of(old.fork)}"
        raise ValueError(
            f"Run {old.run_id} {what}, which cannot be replayed. Replay a run that began with its question."
        )
    player = Player(team, started.turn.protocol, offline=True)
    session_id = await team.afork_session(then.snapshot.session_id, before_run_id=old.run_id)
    said = [message.model_dump(mode="json") for message in started.messages]
    shared: dict[str, Any] = {"run_id": uuid.uuid4().hex, "session_id": session_id, "reuse": Reuse(offline=True)}
    command: Command = Start(
        input=[*said, {"role": "user", "content": started.input}] if said else started.input,
        images=started.images,
        files=started.files,
        state={name: value for name, value in old.starting_state().items() if name in started.turn.given},
        metadata=started.turn.metadata,
        protocol=started.turn.protocol,
        permissions=old.terms.permissions,
        limits=dict(old.terms.limits),
        base=old.run_id,
        **shared,
    )
    while True:
        output: RunOutput = await calls.carry_out(
            team, calls.prepare(team, command, player.tree, dependencies), warn=False
        )
        now = await calls.read_run(team, output.run_id, session_id, None)
        if not (output.is_paused and (resolutions := _as_decided(then, now))):
            break
        command = Resume(resolutions=resolutions, **shared)
    if output.stop_reason == "offline":
        raise AssertionError(first_difference(then, now))
    made, recorded = (
        Counter(run.name for run in family(each, each.top) for _ in exchanges_of(run)) for each in (now, then)
    )
    for name in recorded - made:
        ending = f" It ended with: {output.error}" if output.error else ""
        raise AssertionError(f"{name} made {made[name]} of its {recorded[name]} recorded model calls.{ending}")
    if output.status is not old.status:
        raise AssertionError(
            f"The run is {output.status.name}, and the recorded one was {old.status.name}. {output.error or ''}"
        )
    return output


def _as_decided(then: ReplayedRuns, now: ReplayedRuns) -> dict[str, Resolution]:
    """What people decided about the calls that wait, each of which has the place and id that it had."""
    decided = {
        (run.path, call.step, call.number, call.call.id): call.resolution
        for run in family(then, then.top)
        for step in run.steps
        for call in step.calls
    }
    return {
        call.requirement_id(call.holds): resolution
        for run, call in held_calls(now, now.top)
        if call.holds == 1 and (resolution := decided.get((run.path, call.step, call.number, call.call.id)))
    }
