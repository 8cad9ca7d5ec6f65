import threading

from teamtape import Verdict

# It cannot be pickled, so an actor can use these functions only by importing this module.
_LOCK = threading.Lock()


def get_weather(city: str) -> str:
    """Current weather in a city."""
    with _LOCK:
        return f"{city} is cloudy."


def writer(brief):
    return brief.outputs["research"] + (" Take a coat." if brief.feedback else "")


def reviewer(brief):
    return Verdict(approved="coat" in brief.work, feedback="Give advice.")
