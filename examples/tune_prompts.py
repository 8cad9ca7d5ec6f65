"""Tune one member's instructions with GEPA, an optimiser that knows nothing of the tape, and pay only for what differs.

    pip install gepa
    python examples/tune_prompts.py

It needs no key. The task model and the reflection model follow scripts, so the scores show the tool and say nothing of
real models. The saving comes from `reuse=True`: the reader is asked about each order once, whatever the clerk is told.
"""

import re
from types import SimpleNamespace

import gepa

from teamtape import Agent, Team, evaluate
from teamtape.evaluation import number
from teamtape.testing import ScriptedModel

FIRST_INSTRUCTIONS = "Give the order's total."
RULES = {"voucher": "Deduct a voucher.", "delivery": "Add the delivery.", "deposit": "Deduct a deposit."}


def orders(counts):
    """Each count gives a plain order, and one for each rule."""
    for count in counts:
        question = f"I buy {count} lamps at 12."
        yield {"input": question, "target": count * 12}
        for extra, sign in (("voucher", -1), ("delivery", 1), ("deposit", -1)):
            yield {"input": f"{question} There is a {extra} of 5.", "target": count * 12 + sign * 5}


def task_model(request):
    """The reader lists the figures, and the clerk adds them up. It follows only the rules that it has been given."""
    instructions, told = request.messages[0].content, request.messages[-1].content
    if instructions.startswith("You are reader"):
        count, price = re.search(r"(\d+) lamps at (\d+)", told).groups()
        extras = [f"{name}={amount}" for name, amount in re.findall(r"a (\w+) of (\d+)", told)]
        return " ".join([f"goods={int(count) * int(price)}", *extras])
    figures = {name: int(amount) for name, amount in re.findall(r"(\w+)=(\d+)", told)}
    total = figures.pop("goods")
    for name, amount in figures.items():
        if RULES[name] in instructions:
            total += amount if RULES[name].startswith("Add") else -amount
    return f"Total: {total}"


def reflection_model(prompt):
    """Adds the rule for the first wrong order that GEPA shows it."""
    instructions = prompt.split("```")[1].strip()
    missed = re.search(r"Wrong\. .* a (\w+) of", prompt)
    return f"```\n{instructions} {RULES[missed[1]] if missed else ''}\n```"


class TeamAdapter:
    """GEPA's `GEPAAdapter`. A candidate is the clerk's instructions, and each batch is an evaluation on one tape."""

    propose_new_texts = None  # GEPA's own proposer asks the reflection model.

    def __init__(self, model):
        self.model, self.evaluations = model, []

    def evaluate(self, batch, candidate, capture_traces=False):
        members = [
            Agent(name="reader", role="Lists an order's figures."),
            Agent(name="clerk", role="Prices orders.", instructions=candidate["clerk"]),
        ]
        team = Team(members, name="till", model=self.model, protocol="sequential")  # No db, so the tape is temporary.
        # GEPA may put a row into a batch twice, and wants a score for each.
        rows = {row["input"]: row for row in batch}
        done = evaluate(
            team,
            list(rows.values()),
            name=f"gepa-{len(self.evaluations)}",
            scorers={"correct": number(after="Total:")},
            reuse=True,
            progress=False,
        )
        self.evaluations.append(done)
        by_input = {item.input: item for item in done.items}
        items = [by_input[row["input"]] for row in batch]
        return gepa.EvaluationBatch(
            outputs=[item.content for item in items],
            scores=[item.scores.get("correct", 0.0) for item in items],
            trajectories=items if capture_traces else None,
        )

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        records = [
            {
                "Inputs": item.input,
                "Generated Outputs": item.content or item.error,
                "Feedback": "Right." if score else f"Wrong. The total is {item.target} for: {item.input}",
            }
            for item, score in zip(eval_batch.trajectories, eval_batch.scores, strict=True)
        ]
        return dict.fromkeys(components_to_update, records)


def main(model=None):
    adapter = TeamAdapter(model or ScriptedModel(task_model))
    result = gepa.optimize(
        seed_candidate={"clerk": FIRST_INSTRUCTIONS},
        trainset=list(orders([1, 2])),
        valset=list(orders([3, 4])),
        adapter=adapter,
        reflection_lm=reflection_model,
        reflection_minibatch_size=4,
        max_metric_calls=60,
        logger=SimpleNamespace(log=lambda message: None),
    )
    scores = result.val_aggregate_scores
    paid = sum(each.metrics.model_calls for each in adapter.evaluations)
    reused = sum(each.metrics.reused.model_calls for each in adapter.evaluations)
    print(f"Best instructions: {result.best_candidate['clerk']}")
    print(f"Score on the validation rows: {scores[0]:.2f} before, {scores[result.best_idx]:.2f} after.")
    print(f"Task model calls: {paid} paid, {paid + reused} from scratch.")


if __name__ == "__main__":
    main()
