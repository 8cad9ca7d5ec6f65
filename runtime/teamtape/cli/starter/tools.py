"""The members' tools. A model sees each one's name, docstring and parameters."""

from teamtape import tool

# Made up for the example: the weather, and the people in millions.
CITIES = {
    "paris": ("cloudy", 2.1),
    "tokyo": ("rainy", 14.2),
    "cairo": ("sunny", 10.3),
    "oslo": ("snowy", 0.7),
    "lima": ("foggy", 10.1),
    "sydney": ("windy", 5.5),
}


def look_up(city: str) -> tuple[str, float]:
    if city.lower() not in CITIES:
        raise ValueError(f"I know only these cities: {', '.join(map(str.title, CITIES))}.")
    return CITIES[city.lower()]


@tool(idempotent=True)
def get_weather(city: str) -> str:
    """The weather in a city now."""
    return f"The weather in {city} is {look_up(city)[0]}."


@tool(idempotent=True)
def get_population(city: str) -> str:
    """How many people live in a city."""
    return f"The population of {city} is {look_up(city)[1]} million."
