"""A whole team on a real model. It is tiny, so these assert structure and not wording."""

import pytest
from pydantic import BaseModel

from teamtape import Agent, OpenAIChat, RunStatus, Team
from teamtape.events import TextDelta


@pytest.mark.local_model
@pytest.mark.timeout(600)
def test_run_stream_and_regenerate(on_ray, api, local_model_url, db, ledger):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        ledger.add(city)
        return f"{city} is cloudy."

    model = api("local", base_url=local_model_url, temperature=0, max_output_tokens=200)
    member = Agent(name="weather-agent", role="Answers weather questions.", tools=[get_weather])
    team = Team([member], model=model, db=db)

    *events, first = team.run("What is the weather in Paris?", stream=True)
    assert (first.status, first.error) == (RunStatus.completed, None)
    assert ledger.entries() == ["Paris"]
    assert [each.name for each in first.member_responses] == ["weather-agent"]
    written = [event.content for event in events if isinstance(event, TextDelta) and event.member == "team"]
    assert len(written) > 1 and "".join(written).endswith(first.content)

    again = team.continue_run(first, regenerate=True, additional_instructions="Say it in one short sentence.")
    assert (again.status, again.member_responses) == (RunStatus.completed, first.member_responses)
    assert again.content and again.metrics.tool_calls == 0
    assert ledger.entries() == ["Paris"]


@pytest.mark.local_model
@pytest.mark.timeout(600)
def test_an_agent_with_a_tool_and_an_output_schema(inline, local_model_url, ledger):
    class Forecast(BaseModel):
        weather: str

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        ledger.add(city)
        return f"{city} is cloudy."

    model = OpenAIChat("local", base_url=local_model_url, temperature=0, max_output_tokens=200)
    run = Agent(model=model, tools=[get_weather], output_schema=Forecast).run("What is the weather in Paris?")
    assert (run.error, set(ledger.entries())) == (None, {"Paris"})
    assert "cloudy" in run.content.weather.lower()
