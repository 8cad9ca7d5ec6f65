"""`optimize`: racing variants of a team's file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from teamtape.cli import datasets
from teamtape.cli.options import Exit, LimitOption, UsageError, Word, flag, flag_of
from teamtape.cli.work import Work
from teamtape.schema.errors import ConfigurationError
from teamtape.team.config.building import team_from_nodes
from teamtape.team.config.nodes import error_at
from teamtape.team.config.reading import read_file
from teamtape.team.config.spaces import Overrides, overridden, read_space
from teamtape.team.team import Team

_USAGE = "Give one data set, as in: teamtape optimize questions.jsonl --space space.yaml"


def optimize(
    work: Work,
    space: Annotated[Path, flag("--space FILE", "The settings to try, as overrides of the team's file.")],
    words: datasets.DatasetArgument = None,
    name: Annotated[Word, flag("--name NAME", "What to store it as. By default DATASET-SPACE.")] = None,
    scorer: Annotated[
        Word,
        flag("--scorer NAME", "contains (the default), exact_match, number, regex or module:name."),
    ] = None,
    score: datasets.ScoreOption = None,
    cost_weight: Annotated[float, flag("--cost-weight X", "How much score one unit of cost is worth.")] = 0,
    holdout: Annotated[float, flag("--holdout SHARE", "The share of rows kept for confirming the winner.")] = 0.25,
    seed: Annotated[int, flag("--seed N", "Shuffles the rows.")] = 0,
    *,
    rows: datasets.RowOptions,
    batch: datasets.BatchOptions,
    limit: LimitOption = None,
    retry_failed: datasets.RetryFailedOption = False,
) -> None:
    """Find the settings that give the best score for their cost.

    Candidates race on growing samples of rows. The winner is compared with the team's file as it is, on rows that did
    not choose it. The same command again finishes what is missing.

    \b
    A space has a list of values for each path, and its every combination is a candidate:
      protocol: [coordinate, sequential]
      members.weather-agent.model: [small, large]
    """
    dataset = datasets.take_dataset(work, words, True, _USAGE)
    build, candidates = _candidates(work, space)
    from teamtape import evaluation
    from teamtape.evaluation.datasets.rows import MissingColumnError

    how = rows.keywords(work) | batch.keywords(work) | datasets.given({"scorer": score})
    how |= {"scorers": datasets.scorers_named(work, [scorer] if scorer else None), "limits": work.limits(limit)}
    how |= {"cost_weight": cost_weight, "holdout": holdout, "seed": seed, "retry_failed": retry_failed}
    try:
        found = evaluation.optimize(
            build, dataset, name=name or f"{Path(dataset).stem}-{space.stem}", space=candidates, **how
        )
    except MissingColumnError as error:
        raise datasets.missing_column(error) from None
    except ConfigurationError as error:
        if error.option not in ("holdout", "cost_weight"):
            raise
        problem = error.problem.removeprefix(error.option).removeprefix("=").lstrip()
        raise ConfigurationError(f"{flag_of(error.option)} {problem}", advice=error.advice) from None
    work.out.result(found.to_dict(), str(found))
    if not found.complete:
        work.out.note("To go on, repeat this command, with a larger --budget if that was spent.")
    raise typer.Exit(Exit.finished if found.complete else Exit.stopped)


def _candidates(work: Work, space: Path) -> tuple[Callable[..., Team], list[dict[str, Any]]]:
    """The first is the file as it is. So it is the baseline, and wins a tie."""
    db = work.target.team.db
    if (file := work.target.file) is None:
        raise UsageError("A space overrides a team's file, and this team is in Python. For it, call optimize() there.")
    root, baseline = read_file(file), Overrides()
    # A report shows settings as plain values, and errors need their lines.
    by_settings = {"{}": baseline}
    for overrides in read_space(space):
        if overridden(root, overrides).plain() != root.plain():
            by_settings.setdefault(json.dumps({path: node.plain() for path, node in overrides.items()}), overrides)
    if len(by_settings) == 1:
        raise error_at(str(space), 0, f"no candidate differs from {file}.")

    def build(**settings: Any) -> Team:
        overrides = by_settings[label := json.dumps(settings)]
        try:
            team: Team = team_from_nodes(overridden(root, overrides), file, Team, Team, {"db": db})
        except ConfigurationError as error:
            if not overrides or error.problem.startswith(f"{space},"):
                raise
            line = min(node.line for node in overrides.values())
            raise error_at(str(space), line, f"{label} does not fit {error.problem}", error.advice) from None
        return team

    return build, [json.loads(each) for each in by_settings]
