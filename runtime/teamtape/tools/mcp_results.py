"""The result of an MCP call as a tool's result."""

import base64
import contextlib
import json
from typing import Any

from mcp import types

from teamtape.schema.base import Json, as_text
from teamtape.schema.chat import Image

# Model servers refuse a request that holds any other.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def value_of(result: types.CallToolResult) -> Any:
    """Its text, or its structured content if it has no other. With images, a list of the texts and the images."""
    if not result.content and result.structured_content is not None:
        return result.structured_content
    parts = _parts(result, [_image(block) or _text(block) for block in result.content])
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return parts if len(parts) > 1 else parts[0]


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(_parts(result, [_text(block) for block in result.content]))


def _parts(result: types.CallToolResult, blocks: list[Any]) -> list[Any]:
    structured = result.structured_content
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    return blocks if structured is None or _repeats(texts, structured) else [*blocks, as_text(structured)]


def _repeats(texts: list[str], structured: Json) -> bool:
    """Whether the texts hold all of the structured content, as the protocol recommends."""
    if any(_spells(text, structured) for text in texts):
        return True
    # The Python SDK puts what is no object under "result", and gives each item of a list a text of its own.
    if isinstance(structured, dict) and list(structured) == ["result"]:
        return _repeats(texts, structured["result"])
    return isinstance(structured, list) and 0 < len(texts) == len(structured) and all(map(_spells, texts, structured))


def _spells(text: str, value: Json) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return bool(text == value or json.loads(text) == value)
    return False


def _image(block: types.ContentBlock) -> Image | None:
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.ImageContent | types.BlobResourceContents) and content.mime_type in _IMAGE_TYPES:
        data = content.data if isinstance(content, types.ImageContent) else content.blob
        return Image(url=f"data:{content.mime_type};base64,{data}")
    return None


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[link to {block.name}: {block.uri}]" + (f" {block.description}" if block.description else "")
    if not isinstance(block, types.EmbeddedResource):
        return f"[{block.mime_type}, not shown]"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    kind = (resource.mime_type or "").partition(";")[0]
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        with contextlib.suppress(ValueError):
            return base64.b64decode(resource.blob).decode()
    return f"[file {resource.uri}, not shown]"
