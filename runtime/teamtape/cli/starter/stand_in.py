"""Plays the model's part, so that the project runs with no key.

Once you have a real model, delete this file and the `stand-in` and `careful` entries in team.yaml.
"""

import re

from teamtape.schema.chat import ModelReply, ModelRequest, ToolCall
from teamtape.testing import ScriptedModel, call


async def reply(request: ModelRequest) -> ModelReply | str:
    """Ask each member, call each tool, and report the results. An instruction that names a topic keeps only that.

    It looks up the first city that a question names, which is a slip if the question names two.
    """
    results = [message.content or "" for message in request.messages if message.role == "tool"]
    last = request.messages[-1]
    if results and last.role == "user":
        topics = [topic for topic in ("weather", "population") if topic in (last.content or "").lower()]
        if kept := [result for result in results if any(topic in result for topic in topics)]:
            return " ".join(kept)
    return await ScriptedModel().respond(request)


async def careful_reply(request: ModelRequest) -> ModelReply | str | ToolCall:
    """The same, but it reads to the end of the question, and looks up the last city."""
    last = request.messages[-1]
    cities = re.findall(r"\b(?:in|to|of) ([A-Z]\w+)", last.content or "")
    tools = [tool.name for tool in request.tools if "city" in tool.parameters.get("properties", {})]
    if cities and tools and last.role == "user":
        return call(tools[0], city=cities[-1])
    return await reply(request)
