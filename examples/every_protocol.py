"""One set of members under every built-in protocol, and what each costs. It needs no key.

Two scripts stand in for the models. Give the team and its members a real one, and nothing else changes.
"""

from teamtape import Agent, Team
from teamtape.protocols import END, Graph
from teamtape.testing import ScriptedModel, call

QUESTION = "Should we take the train or the plane from Paris to Lyon?"
NAMES = ["planner", "accountant", "ecologist"]

PROTOCOLS = {
    **{name: name for name in ["coordinate", "sequential", "hierarchical", "route", "broadcast", "tasks", "handoff"]},
    "graph": Graph([("planner", ["accountant", "ecologist"]), (["accountant", "ecologist"], END)]),
    "debate": "debate",
}


def adviser(name: str, role: str, opinion: str, passes_to: str | None = None) -> Agent:
    def script(request):
        if passes_to and any(tool.name == "transfer_to_member" for tool in request.tools):
            return call("transfer_to_member", member_id=passes_to)
        persuaded = "Answer: train" in request.messages[-1].content
        return f"Answer: {'train' if persuaded else opinion}"

    return Agent(name=name, role=role, model=ScriptedModel(script))


def leader(request):
    system, last = request.messages[0].content, request.messages[-1]
    if last.role == "tool":
        return "Take the train."
    if request.output_schema:  # it supervises
        unheard = [name for name in NAMES if f"\n{name}:\n" not in last.content]
        return {"action": "delegate", "assignee": unheard[0]} if unheard else {"action": "finish"}
    if request.tools[0].name == "plan_tasks":
        tasks = [{"id": name, "member_id": name, "task": QUESTION} for name in NAMES]
        return call("plan_tasks", tasks=[tasks[0], *(task | {"depends_on": ["planner"]} for task in tasks[1:])])
    chosen = ["accountant"] if "the one member best suited" in system else NAMES
    return [call("delegate_task_to_member", member_id=name, task=QUESTION) for name in chosen]


def main() -> None:
    team = Team(
        name="travel-desk",
        model=ScriptedModel(leader),
        members=[
            adviser("planner", "Knows the timetables.", "plane", passes_to="accountant"),
            adviser("accountant", "Knows the fares.", "train"),
            adviser("ecologist", "Knows the emissions.", "train"),
        ],
        allowed_protocols=PROTOCOLS,
    )
    print(f"{'protocol':<14}{'calls':>5}{'rounds':>8}  {'stop reason':<13}answer")
    for name in PROTOCOLS:
        run = team.run(QUESTION, protocol=name)
        print(f"{name:<14}{run.metrics.model_calls:>5}{run.rounds:>8}  {run.stop_reason:<13}{run.content}")


if __name__ == "__main__":
    main()
