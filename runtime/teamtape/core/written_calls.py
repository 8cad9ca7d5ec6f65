"""Tool calls that a model wrote as text, because it or its server's parser missed the format."""

import re
from collections.abc import Collection
from contextlib import suppress

from teamtape.core.structured import Mismatch, OutputSchema
from teamtape.schema.base import Json, json_or

# The marks of Qwen and Hermes, Mistral, Llama, DeepSeek and gpt-oss, at the start of a line.
_MARK = re.compile(
    r"^\s*(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=|<function_calls>|<\uff5ctool.calls.begin|<\|channel\|>)",
    re.MULTILINE,
)
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_CALL_KEYS = {"name", "arguments", "parameters", "args", "id", "type"}


def call_written_in(text: str, tools: Collection[str], output_schema: OutputSchema | None = None) -> str | None:
    """The tool's name, if the reply is such a call. One that is quoted amid prose, or in a block of code, is not."""
    if not tools:
        return None
    if (mark := _MARK.search(text)) and not text.count("```", 0, mark.start()) % 2:
        rest = text[mark.start() : mark.end() + 200]
        return next((name for name in sorted(tools) if re.search(rf"\b{re.escape(name)}\b", rest)), None)
    text = text.strip()
    if not text.startswith(("{", "[", "```")):
        return None
    value = json_or(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
    name = _name_in(value[0] if isinstance(value, list) and value else value)
    if name not in tools:
        return None
    if output_schema:
        with suppress(Mismatch):
            output_schema.read(text)
            return None  # The user asked for a value of this shape.
    return name


def _name_in(call: Json) -> str | None:
    if not isinstance(call, dict):
        return None
    if isinstance(call.get("function"), dict):
        return _name_in(call["function"])
    is_call = call.keys() <= _CALL_KEYS and call.keys() & {"arguments", "parameters", "args"}
    return name if is_call and isinstance(name := call.get("name"), str) else None
