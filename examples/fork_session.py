"""Branch a conversation. The fork shares the past, copies nothing, and goes its own way."""

from teamtape import Agent
from teamtape.testing import ScriptedModel


def plan(request):
    """Stands in for a model: it lists every stop that it has been told of."""
    return " > ".join(message.content for message in request.messages if message.role == "user")


planner = Agent(name="planner", model=ScriptedModel(plan), add_history_to_context=True)

first = planner.run("Paris", session_id="trip")
planner.run("Tokyo", session_id="trip")
whole = planner.fork_session("trip")
early = planner.fork_session("trip", up_to_run_id=first.run_id)

print("the original:      ", planner.run("Sydney", session_id="trip").content)
print("forked at its end: ", planner.run("Lagos", session_id=whole).content)
print("forked after Paris:", planner.run("Lima", session_id=early).content)
