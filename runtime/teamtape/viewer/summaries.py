"""Finding a run, and the few facts by which every page shows one."""

import time
from typing import NamedTuple

from teamtape.core.ids import split_id
from teamtape.core.replay import ReplayedRuns
from teamtape.schema.base import Json
from teamtape.schema.events import RunStatus
from teamtape.schema.outputs import RunOutput
from teamtape.session.opening import LEASE_SECONDS
from teamtape.stores.lookup import no_run, run_or_raise
from teamtape.stores.reading import session_of_run
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes
from teamtape.viewer.query import snippet


class Found(NamedTuple):
    session: SessionRow
    row: RunRow
    replay: ReplayedRuns


async def find_run(tapes: Tapes, run_id: str, session_id: str | None = None) -> Found:
    """A top run as its session shows it. A member's id finds its team's run."""
    top = split_id(run_id)[0]
    if (session_id := session_id or await session_of_run(tapes, top)) is None:
        raise no_run(run_id, None)
    return Found(*await run_or_raise(tapes, top, session_id, None))


async def status_of(tapes: Tapes, row: RunRow, status: RunStatus) -> str:
    """The tape calls a run whose owner died `running`. Its lease tells the two apart."""
    if status is not RunStatus.running:
        return status.name
    renewed = await tapes.lease(row.owner) if row.owner else None
    return "running" if renewed and time.time() - renewed < LEASE_SECONDS else "interrupted"


async def summary(tapes: Tapes, found: Found, output: RunOutput) -> dict[str, Json]:
    return {
        "id": output.run_id,
        "session": output.session_id,
        "turn": output.turn,
        "evaluation": found.row.batch,
        "name": output.name,
        "status": await status_of(tapes, found.row, output.status),
        "stop_reason": output.stop_reason,
        "approved": output.approved,
        "created_at": output.created_at,
        "input": snippet(output.input),
        "answer": snippet(output.content),
        "error": snippet(output.error),
        "metrics": output.metrics.model_dump(),
        "fork": _fork(found.replay),
    }


def _fork(replay: ReplayedRuns) -> Json:
    if (fork := replay.top.fork) is None:
        return None
    return {
        "mode": fork.mode,
        "source": fork.source or fork.base,
        "message_index": fork.message_index,
        "steering": snippet(fork.steering),
        "model": fork.model,
        "rerun": fork.rerun,
        "corrected": list(fork.outputs),
    }
