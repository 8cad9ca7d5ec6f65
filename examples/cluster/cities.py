"""The tools of batch.py. No other node needs this file: teamtape mails it to the actors."""

from teamtape import tool

CITIES = {"Paris": ("cloudy", 2.1), "Tokyo": ("sunny", 14.0), "Lagos": ("humid", 15.4), "Lima": ("misty", 10.1)}


@tool(idempotent=True)
def get_weather(city: str) -> str:
    """The current weather in a city."""
    return f"{city} is {CITIES[city][0]}."


@tool(idempotent=True)
def get_population(city: str) -> str:
    """The population of a city."""
    return f"{city} has {CITIES[city][1]} million people."
