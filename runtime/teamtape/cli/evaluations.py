"""`evals` and `delete-eval`. Neither needs the team's code or Ray."""

from typing import Annotated, Any

from teamtape.blocking import wait
from teamtape.cli.options import MostOption, UsageError, YesOption, argument, confirm_deletion
from teamtape.cli.output import Output, local_time
from teamtape.cli.target import Target, place_of
from teamtape.schema.errors import nearest
from teamtape.stores.evaluation_records import EvaluationInfo
from teamtape.stores.evaluations import read_headings, read_names


def facts_of(info: EvaluationInfo) -> dict[str, Any]:
    """An evaluation as `--json` gives it."""
    facts = info.model_dump(exclude={"key", "setup", "scorers"})
    return facts | {"failed": info.failed, "complete": not info.unfinished}


def list_evaluations(target: Target, out: Output, most: MostOption = 20) -> None:
    """List evaluations, newest first."""
    listed = target.db.get_evaluations(limit=most)
    if out.as_json:
        return out.json([facts_of(info) for info in listed])
    if not listed:
        return out.note(f"No evaluations in {place_of(target.db)}.")
    rows = []
    for info in listed:
        counts = [f"{count:,}" for count in (info.total, info.failed - info.unfinished, info.unfinished)]
        scores = ", ".join(f"{name} {score}" for name, score in info.scores.items())
        rows.append([info.name, local_time(info.created_at), info.team, *counts, scores])
    return out.table(["evaluation", "created", "team", "items", "failed", "not run", "scores"], rows)


def delete_evaluation(
    target: Target, out: Output, name: Annotated[str, argument("NAME", "Its whole name.")], yes: YesOption = False
) -> None:
    """Delete an evaluation or a search, and its runs, for good."""
    searches = {each.part_of for each in wait(read_headings(target.db)) if each.part_of}
    if name not in (stored := wait(read_names(target.db))) and name not in searches:
        raise UsageError(f"There is no evaluation {name!r} in {place_of(target.db)}. {nearest(name, stored)}")
    confirm_deletion(f"the evaluation {name!r}", yes)
    target.db.delete_evaluation(name)
    out.result({"name": name, "deleted": True}, f"Evaluation {name} is deleted.")
