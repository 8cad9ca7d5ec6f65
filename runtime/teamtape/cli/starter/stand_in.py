"""Plays the model's part, so that the project runs with no key.

Once you have a real model, delete this file and the `stand-in` entry in team.yaml.
"""

from teamtape.schema.chat import ModelReply, ModelRequest
from teamtape.testing import ScriptedModel


async def reply(request: ModelRequest) -> ModelReply | str:
    """Ask each member, call each tool, and report the results. An instruction that names a topic keeps only that."""
    results = [message.content or "" for message in request.messages if message.role == "tool"]
    last = request.messages[-1]
    if results and last.role == "user":
        topics = [topic for topic in ("weather", "population") if topic in (last.content or "").lower()]
        if kept := [result for result in results if any(topic in result for topic in topics)]:
            return " ".join(kept)
    return await ScriptedModel().respond(request)
