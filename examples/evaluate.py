"""Is a supervisor worth its cost? Sequential against hierarchical, on 24 model-made sums in data/orders.csv.

    python examples/evaluate.py                    # a scripted model, so no key is needed
    python examples/evaluate.py --model gpt-5.4    # reads OPENAI_API_KEY and OPENAI_BASE_URL

The scripted clerk overlooks vouchers until it is told, so its scores show the tool and say nothing of real models.
With --db FILE the evaluations are kept, and running this again pays for nothing.
"""

import argparse
import re
from pathlib import Path

from teamtape import Agent, Decision, Hierarchical, OpenAIChat, Sequential, SqliteDb, Team, Verdict
from teamtape.evaluation import evaluate_protocols, number
from teamtape.testing import ScriptedModel

ORDERS = Path(__file__).parent / "data" / "orders.csv"


def script(request):
    """Plays the clerk, the auditor and the supervisor."""
    role, told = request.messages[0].content, request.messages[-1].content
    question = re.search(r"I buy .*?\?", told)[0]
    price = sum(int(count) * int(each) for count, each in re.findall(r"(\d+) \w+ at (\d+)", question))
    voucher = sum(map(int, re.findall(r"voucher for (\d+)", question)))
    if role.startswith("You are clerk"):
        return f"Total: {price - voucher if 'Deduct' in told else price}"
    if role.startswith("You are auditor"):
        right = f"Total: {price - voucher}" in told
        return Verdict(approved=right, feedback="" if right else "Deduct the voucher.")
    if "no work yet" in told:
        return Decision(action="delegate", assignee="clerk", reason="Nothing is priced yet.")
    if "is unreviewed" in told:
        return Decision(action="delegate", assignee="auditor", reason="The total is unchecked.")
    if "is rejected" in told:
        return Decision(action="revise", assignee="clerk", reason="The auditor found a fault.")
    return Decision(action="finish", reason="The auditor agrees.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="the id of a real model")
    parser.add_argument("--db", type=SqliteDb, help="a SQLite file; by default a temporary one")
    arguments = parser.parse_args()

    team = Team(
        name="till",
        model=OpenAIChat(arguments.model) if arguments.model else ScriptedModel(script),
        members=[
            Agent(name="clerk", role="Prices orders.", instructions="End with a line such as 'Total: 12'."),
            Agent(name="auditor", role="Checks the clerk's total."),
        ],
        reviewer="auditor",
        db=arguments.db,
    )
    contest = evaluate_protocols(
        team,
        ORDERS,
        name="orders",
        protocols=[Sequential(), Hierarchical()],
        id="order",
        input="question",
        target="total",
        scorers={"correct": number(after="Total:")},
        budget={"max_model_calls": 500},
    )
    print(contest)

    wrong = [item for item in contest["sequential"].items if not item.scores.get("correct")]
    for item in wrong[:3]:
        print(f"Sequential answered {item.id} with {item.content!r}, and the total is {item.target}.")


if __name__ == "__main__":
    main()
