"""Making a run its turn's answer, and its changes to the state the session's."""

from teamtape.core.library import Library
from teamtape.core.merge import MISSING, Clash, merge_values, same, written
from teamtape.schema.base import Json
from teamtape.schema.events import Delta, Ended, Selected
from teamtape.stores.rows import RunRow, SessionRow
from teamtape.stores.tapes import Tapes


async def selection(tapes: Tapes, session: SessionRow, run: RunRow, ended: Ended, only: bool = False) -> Selected:
    """Other turns may have written the same keys since this run started. No write is lost without a warning."""
    delta = ended.state
    selected = Selected(turn=run.turn, run_id=run.run_id, slot=run.slot, only=only, by=ended.by, state=delta)
    if not (delta.put or delta.drop) or session.turns == 1:
        return selected
    answers = await tapes.answers(session, run.turn)
    replaced = await tapes.run(answers.get(run.slot) or answers[max(answers)]) if answers else None
    known = Library(await tapes.bundle(session, replaced or run)).top
    expected = known.session_state() if replaced else known.starting_state()
    current, writers = session.current_state(), session.writers()
    skipped, warnings = set(), []
    merged: dict[str, Json] = {}
    for key in (*delta.put, *delta.drop):
        before, theirs, ours = expected.get(key, MISSING), current.get(key, MISSING), written(delta, key)
        if key not in writers or (same(before, theirs) and writers[key] <= run.turn):
            continue
        if replaced and same(before, ours):
            skipped.add(key)  # The session has this change already, and more on top of it.
            continue
        before = delta.defaults.get(key, MISSING) if before is MISSING else before
        try:
            if replaced:
                raise Clash
            if (value := merge_values([(before, theirs), (before, ours)])) is not MISSING:
                merged[key] = value
                skipped.add(key)
        except Clash:
            kept = "The session keeps that value" if writers[key] > run.turn else "This run's value replaces that"
            warnings.append(f"Another turn changed session_state[{key!r}] without this run seeing it. {kept}.")
    put = {key: value for key, value in delta.put.items() if key not in skipped}
    state = Delta(put=put, drop=tuple(key for key in delta.drop if key not in skipped))
    return selected.model_copy(update={"state": state, "merged": merged, "warnings": tuple(warnings)})
