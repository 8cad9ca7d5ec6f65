"""Every protocol, with a scripted team that it takes to a known answer.

    team = CASES["debate"].build(model=ScriptedModel, tools=[look_up], db=db)

`model` turns the one async script into a `Model`, and may wrap it. The researcher calls each of `tools` once each
time it works, with "Paris" for every required parameter. Replies depend only on the request.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from support import ROOT, said, speaker
from teamtape import Agent, Hierarchical, Sequential, Team, tool
from teamtape.protocols import END, Debate, Edge, Graph
from teamtape.testing import ScriptedModel, call

QUESTION = "Write a note on Paris."
FACTS = "facts<cloudy>"
DRAFT = f"draft of {FACTS}"
REVISED = f"revised {DRAFT}"
_OFFERED = ("delegate_task_to_member", "transfer_to_member", "plan_tasks")


@tool(idempotent=True)
async def look_up(city: str) -> str:
    """The weather in a city."""
    return "cloudy"


def defined_in(source, name):
    namespace = {"__name__": f"source_of_{name}"}
    exec(source, namespace)
    return namespace[name]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


Auction = defined_in((ROOT / "examples/auction.py").read_text(), "Auction")
Blackboard = defined_in((ROOT / "examples/blackboard.py").read_text(), "Blackboard")
RoundRobin = defined_in(
    next(block for block in python_blocks("docs/protocols.md") if "class RoundRobin" in block), "RoundRobin"
)


def _results(request):
    return [message.content for message in request.messages if message.role == "tool"]


def _offers(request, name):
    return any(spec.name == name for spec in request.tools)


def _researcher(request):
    if request.output_schema:
        return {"confidence": 0.9, "price": 1}
    own = [spec for spec in request.tools if spec.name not in _OFFERED]
    if own and not _results(request):
        return [call(spec.name, **dict.fromkeys(spec.parameters.get("required", ()), "Paris")) for spec in own]
    facts = f"facts<{', '.join(_results(request))}>"
    return call("transfer_to_member", member_id="writer", task=facts) if _offers(request, _OFFERED[1]) else facts


def _writer(request):
    if request.output_schema:
        return {"confidence": 0.5, "price": 1}
    facts = re.search(r"facts<.*?>", said(request))
    return f"{'revised ' * ('Feedback to address' in said(request))}draft of {facts[0] if facts else 'nothing'}"


def _reviewer(request):
    work = said(request).partition("The work to review:")[2]
    if "Reject everything" in said(request) or ("Want a revision" in said(request) and "revised" not in work):
        return {"approved": False, "feedback": "Try harder."}
    return {"approved": True}


def _supervisor(request):
    author, judged = re.search(r"(?:latest work is by (\w+)(?:, and is (\w+))?|no work yet)", said(request)).groups()
    if author != "writer":
        return {"action": "delegate", "assignee": "writer" if author else "researcher", "reason": "It is next."}
    if judged == "unreviewed":
        return {"action": "delegate", "assignee": "reviewer", "reason": "It needs a review."}
    if judged == "rejected":
        return {"action": "revise", "assignee": "writer", "reason": "It was rejected."}
    return {"action": "finish", "reason": "It is done."}


def _leader(request):
    results = _results(request)
    if request.tool_choice != "none":
        if _offers(request, "plan_tasks") and not results:
            research = {"id": "facts", "member_id": "researcher", "task": "Research."}
            writing = {"id": "note", "member_id": "writer", "task": "Write.", "depends_on": ["facts"]}
            return call("plan_tasks", tasks=[research, writing])
        if _offers(request, _OFFERED[0]) and len(results) < 2:
            member, task = ("writer", f"Write up {results[0]}") if results else ("researcher", "Research.")
            return call("delegate_task_to_member", member_id=member, task=task)
    summary = f"summary of {' | '.join(' '.join(result.split()) for result in results)}"
    return {"text": summary} if request.output_schema else summary


async def script(request):
    parts = {"researcher": _researcher, "writer": _writer, "reviewer": _reviewer, "supervisor": _supervisor}
    return parts.get(speaker(request), _leader)(request)


@dataclass(frozen=True)
class Case:
    protocol: Callable[[], object]
    answer: str
    calls: int
    """Model calls, with one tool and no added reviewer."""
    asked: str
    """The members, in the order asked."""
    rounds: int = 1
    rerun: str = "writer"
    rerun_calls: int = 1
    """What asking the member `rerun` again costs."""

    @property
    def reviews(self):
        """Whether the team has a reviewer of its own, which rejects the first draft."""
        return "reviewer" in self.asked

    def build(self, model=ScriptedModel, tools=(look_up,), db=None, *, review=None, name="desk", **options):
        """`review` gives the team a reviewer with these instructions. Other keywords go to `Team`."""
        members = [
            Agent(name="researcher", role="Finds facts.", tools=list(tools)),
            Agent(name="writer", role="Writes notes."),
        ]
        if review or self.reviews:
            members.append(Agent(name="reviewer", instructions=review or "Want a revision."))
            options["reviewer"] = "reviewer"
        return Team(members, name=name, protocol=self.protocol(), model=model(script), db=db, **options)


def _looping_graph():
    back = Edge("reviewer", "writer", when="rejected", max_times=2)
    return Graph([("researcher", "writer"), ("writer", "reviewer"), back, Edge("reviewer", END, when="approved")])


def _blackboard():
    conditions = {"researcher": lambda board: not board, "writer": lambda board: "researcher" in board}
    return Blackboard(conditions, goal=lambda board: "writer" in board)


_BOTH = "researcher writer"
_REWORKED = "researcher writer reviewer writer reviewer"

CASES = {
    "coordinate": Case(lambda: "coordinate", f"summary of {FACTS} | {DRAFT}", 6, _BOTH, rerun_calls=2),
    "sequential": Case(lambda: Sequential(rework_to="writer"), REVISED, 6, _REWORKED, rounds=2, rerun_calls=4),
    "hierarchical": Case(Hierarchical, REVISED, 12, _REWORKED, rounds=2, rerun_calls=8),
    "route": Case(lambda: "route", FACTS, 3, "researcher", rerun="researcher", rerun_calls=2),
    "broadcast": Case(lambda: "broadcast", f"summary of {FACTS} | draft of nothing", 4, _BOTH, rerun_calls=2),
    "tasks": Case(lambda: "tasks", f"summary of researcher: {FACTS} writer: {DRAFT}", 5, _BOTH, rerun_calls=2),
    "handoff": Case(lambda: "handoff", DRAFT, 3, _BOTH),
    "graph": Case(_looping_graph, REVISED, 6, _REWORKED, rounds=2, rerun_calls=4),
    "debate": Case(lambda: Debate(rounds=1), FACTS, 6, f"{_BOTH} {_BOTH}", rounds=2, rerun_calls=4),
    "blackboard": Case(_blackboard, DRAFT, 3, _BOTH),
    "auction": Case(Auction, FACTS, 4, f"{_BOTH} researcher"),
    "round_robin": Case(RoundRobin, DRAFT, 6, f"{_BOTH} {_BOTH}", rounds=2, rerun_calls=4),
}
