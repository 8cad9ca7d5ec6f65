"""Go back to any point of a run, and pay only for what changes. A scripted model plays the team."""

from regenerate import QUESTION, get_population, get_weather

from teamtape import Agent, Team
from teamtape.testing import ScriptedModel

team = Team(
    name="travel-team",
    model=ScriptedModel(),
    members=[
        Agent(name="weather-agent", role="Answers weather questions.", tools=[get_weather]),
        Agent(name="population-agent", role="Answers population questions.", tools=[get_population]),
    ],
)

first = team.run(QUESTION)
print(f"{first.content}\n\nIt can be forked:")
for checkpoint in team.checkpoints(first.run_id):
    print(f"  continue_from={checkpoint.message_index}  {checkpoint.label}")

print(f"\n{'way back':<58}paid  reused")
for way in (
    {"continue_from": "last_user"},
    {"rerun": "weather-agent"},
    {"outputs": {"weather-agent": "Paris is sunny."}},
    {"regenerate": True},
):
    fork = team.continue_run(first, **way)
    [(keyword, value)] = way.items()
    print(f"{f'{keyword}={value!r}':<58}{fork.metrics.model_calls:>4}{fork.metrics.reused.model_calls:>8}")

[turn] = team.db.get_turns(first.session_id)
corrected = next(run for run in turn.alternatives if "sunny" in run.content)
print(f"\nHistory now keeps: {team.select_run(corrected.run_id).content}")
