"""A user's function that names something of ours, or holds it, has that in its fingerprint.

`record` wrote the committed values with the release of format 1.
"""

import importlib
import json
from pathlib import Path

import teamtape
from teamtape.testing import ScriptedModel
from teamtape.tools import fingerprint

FILE = Path(__file__).with_name("tapes") / "format1" / "public_fingerprints.json"
MODULES = ["", ".events", ".evaluation", ".models", ".protocols", ".testing", ".tracing", ".viewer"]


def held_objects():
    model, db = ScriptedModel(), teamtape.SqliteDb("/data/tape.db")
    agent = teamtape.Agent(name="a", model=model, db=db)
    return {
        "a SqliteDb": db,
        "a PostgresDb": teamtape.PostgresDb("postgresql://127.0.0.1/tape"),
        "an Agent": agent,
        "a Team": teamtape.Team([agent], model=model),
        "an OpenAIChat": teamtape.OpenAIChat("m", base_url="http://127.0.0.1:1/v1"),
        "an OpenAIResponses": teamtape.OpenAIResponses("m", base_url="http://127.0.0.1:1/v1"),
        "an AzureOpenAI": teamtape.AzureOpenAI("m", azure_endpoint="http://127.0.0.1:1", api_version="v"),
        "a Message": teamtape.Message.of("user", "Hello."),
        "a Limits": teamtape.Limits(max_steps=3),
        "a Prices": teamtape.Prices(input=1, output=2),
    }


def fingerprints():
    modules = [importlib.import_module(f"teamtape{suffix}") for suffix in MODULES]
    named = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: fingerprint([value]) for name, value in (named | held_objects()).items()}


def record():
    assert not FILE.exists()
    FILE.write_text(json.dumps(fingerprints(), indent=1) + "\n")
