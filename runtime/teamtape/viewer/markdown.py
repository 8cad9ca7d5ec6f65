"""An answer's Markdown as a tree, from which the page builds elements. No HTML is made, here or there."""

from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

from teamtape.schema.base import Json

_DEEPEST = 20
_LONGEST = 100_000
_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": _DEEPEST + 2}).enable(["table", "strikethrough"])
_PLAIN = {"paragraph_open", "paragraph_close", "text", "softbreak"}


def markdown(answer: Json) -> list[Json] | None:
    """Nodes are strings, or have a `tag` and `children`. None if the answer is better shown as it was written."""
    if not isinstance(answer, str) or len(answer) > _LONGEST:
        return None
    tokens = list(_flat(_PARSER.parse(answer)))
    if all(token.type in _PLAIN for token in tokens):
        return None
    open_nodes: list[list[Json]] = [[]]
    for token in tokens:
        if token.hidden:  # The paragraphs of a tight list.
            continue
        if token.nesting < 0:
            open_nodes.pop()
        elif token.nesting == 0:
            open_nodes[-1].append(_leaf(token))
        elif len(open_nodes) > _DEEPEST:
            return None  # The parser silently drops what lies much deeper.
        else:
            children: list[Json] = []
            open_nodes[-1].append({"tag": token.tag, "children": children, **_attributes(token)})
            open_nodes.append(children)
    return open_nodes[0]


def _flat(tokens: Iterable[Token]) -> Iterator[Token]:
    for token in tokens:
        yield from (token.children or ()) if token.type == "inline" else (token,)


def _leaf(token: Token) -> Json:
    match token.type:
        case "fence" | "code_block":
            return {"tag": "pre", "children": [token.content]}
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "softbreak" | "hardbreak" | "hr":
            return {"tag": token.tag, "children": []}
        case "image":
            # Fetching it would tell its host what the model put into the address.
            address = str(token.attrs["src"])
            return {"tag": "a", "href": _safe(address), "children": [f"Image: {token.content or address}"]}
    return token.content


def _attributes(token: Token) -> dict[str, Json]:
    if token.tag == "a":
        return {"href": _safe(str(token.attrs["href"]))}
    if "style" in token.attrs:
        return {"align": str(token.attrs["style"]).removeprefix("text-align:")}
    return {"start": token.attrs["start"]} if "start" in token.attrs else {}


def _safe(address: str) -> str | None:
    """A relative address would lead into the viewer itself."""
    try:
        parts = urlsplit(address)
    except ValueError:
        return None
    return address if parts.scheme == "mailto" or (parts.scheme in ("http", "https") and parts.netloc) else None
