"""Scoring an evaluation's items, with its judges' runs on its tape."""

import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from teamtape.agent import Agent
from teamtape.evaluation.batches.runner import Player, Runner, cause_of, copy_of
from teamtape.evaluation.batches.workers import work_through
from teamtape.evaluation.datasets.rows import Row
from teamtape.evaluation.results import conversation_of
from teamtape.evaluation.scorers import text_of
from teamtape.evaluation.scorers.judge import agent_of, asking, grade_of, question_of
from teamtape.evaluation.scoring import Scorer, score, stored_scores
from teamtape.schema.base import digest, valid_text
from teamtape.schema.messages import Start
from teamtape.schema.outputs import RunOutput
from teamtape.stores import evaluations
from teamtape.stores.evaluation_records import BUDGET, FATAL, Item, OtherRun, Result, StoredScore

_RUNS_AT_ONCE = 100
_MAX_ERROR_CHARS = 500


async def score_item(
    runner: Runner, item: Item, turns: Sequence[RunOutput], scorers: Mapping[str, Scorer], variant: str = ""
) -> Result:
    """`turns` end with the run that is scored. A `variant` of the item gets verdicts of its own."""
    result, taken = Result(item, {}, []), set(runner.heading.scorers)
    row, messages = Row(item.row, item.position), conversation_of(turns)
    for name, scorer in scorers.items():
        judging = _Judging(runner, item, name, turns if len(turns) > 1 else (), variant)
        token = asking.set(judging.ask)
        try:
            # The ready-made ones change nothing, and nobody reads the run after the last.
            is_safe = name == [*scorers][-1] or getattr(scorer, "__module__", "").startswith("teamtape.")
            run = turns[-1] if is_safe else turns[-1].model_copy(deep=True)
            given = await score(scorer, run, item.target, row, messages=messages, outcome=item.outcome)
            scores = stored_scores(name, given)
            if clashes := sorted(taken & {each.scorer for each in scores} - {name}):
                raise ValueError(f"It returned a score called {clashes[0]!r}, as another scorer's is.")
            taken.update(each.scorer for each in scores)
        except Exception as error:
            scores = [StoredScore(name, error=valid_text(f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARS]))]
        finally:
            asking.reset(token)
        said = "\n\n".join(judging.reasons) or None
        # Whatever the scorer made of a verdict that is still to come is no score.
        explained = [each._replace(explanation=each.explanation or said) for each in scores]
        result.scores[name] = [] if judging.is_held_up else explained
        result.others.extend(judging.runs)
    return result


class _Judging:
    """The verdicts that one scorer asks for on one item."""

    def __init__(self, runner: Runner, item: Item, scorer: str, turns: Sequence[RunOutput], variant: str) -> None:
        self._runner, self._item, self._scorer, self._turns = runner, item, scorer, turns
        self._variant = variant
        self._asked: Counter[str] = Counter()
        self.runs: list[OtherRun] = []
        self.reasons: list[str] = []
        self.is_held_up = False

    async def ask(self, agent: Agent, case: dict[str, Any]) -> RunOutput:
        runner, item = self._runner, self._item
        if agent not in runner.judges:
            runner.judges[agent] = Player(
                copy_of(agent, runner.db), offline=bool(runner.reuse and runner.reuse.offline)
            )
        if self._turns:
            said = [message for message in conversation_of(self._turns) if message.content or message.tool_calls]
            calls = [[f"{call.name}({call.arguments})" for call in message.tool_calls] for message in said]
            case = case | {
                "conversation": [
                    {"role": message.role, "content": message.content} | ({"calls": made} if made else {})
                    for message, made in zip(said, calls, strict=True)
                ]
            }
        player, question = runner.judges[agent], question_of(case)
        self._asked[
            asked := digest(
                player.tree.spec.definition, player.tree.spec.model and player.tree.spec.model.endpoint, question
            )
        ] += 1
        which = self._scorer, self._asked[asked], self._variant
        for attempt in itertools.count():
            run_id = f"{runner.run_id(item)}-judge-{digest(which, asked, attempt)[:10]}"
            command = Start(
                run_id=run_id,
                session_id=run_id,
                input=valid_text(question),
                metadata=runner.metadata(item) | {"scorer": self._scorer},
                sample=runner.sample(item, "judge", *which, attempt),
                reuse=runner.reuse and runner.reuse.model_copy(update={"force": ()}),
            )
            verdict = await runner.run(player, command)
            self.runs.append(OtherRun(run_id, "judge", verdict.metrics))
            # An earlier pass's reply that has no grade is asked for again, once in each pass.
            is_final = grade_of(verdict) is not None or run_id not in item.judge_run_ids
            if is_final or cause_of(verdict) in (BUDGET, FATAL, "offline"):
                break
        self.is_held_up |= cause_of(verdict) in (BUDGET, FATAL)
        if verdict.content:
            self.reasons += filter(None, [verdict.messages[-1].reasoning, text_of(verdict.content)])
        return verdict


async def score_from_tape(
    runner: Runner, scorers: Mapping[str, Scorer], typed: Callable[[RunOutput], RunOutput], concurrency: int
) -> None:
    """Score every answered item again. It reads their runs, so only a judge needs an actor."""

    async def jobs() -> AsyncIterator[tuple[Item, list[RunOutput | None]]]:
        async for page in evaluations.pages_of(runner.db, runner.heading.key, "answered"):
            for start in range(0, len(page), _RUNS_AT_ONCE):
                some = page[start : start + _RUNS_AT_ONCE]
                for item, last in zip(
                    some, await evaluations.read_outputs(runner.db, [item.run_id for item in some]), strict=True
                ):
                    yield item, [last]

    async def work(item: Item, turns: list[RunOutput | None]) -> Result:
        if item.earlier_run_ids:
            turns = [*await evaluations.read_outputs(runner.db, item.earlier_run_ids), *turns]
        if None in turns:
            lost = {name: [StoredScore(name, error="Its run has been deleted.")] for name in scorers}
            return Result(item, {name: lost[name] for name in scorers if name not in item.scores}, [])
        # Format 1 kept no judge's run, so its verdicts could only be paid for again.
        kept = {name for name in item.scores if agent_of(scorers.get(name)) and not item.judge_run_ids}
        due = {name: scorer for name, scorer in scorers.items() if name not in kept}
        return await score_item(runner, item, [typed(turn) for turn in turns if turn], due)

    await work_through(runner.db, runner.heading.key, jobs(), work, lambda: concurrency)
