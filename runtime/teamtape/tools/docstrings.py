"""A docstring as a tool's description and its parameters' descriptions, with nothing left out."""

import functools
import inspect
import re
import types
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from teamtape.schema.base import valid_text
from teamtape.tools.calling import UserFunction, innermost

# Stands where an entry was taken out. `valid_text` leaves none in the docstring itself.
_GAP = "\0"
_TITLE = r"(?:Other )?(?:Args|Arguments|Param(?:eter)?s|Attributes?|Receives?)"
_EMPTY_SECTION = re.compile(
    rf"^{_TITLE}:[\s\0]*(?:\Z|^(?=[^\s\0]))|^{_TITLE} *\n-+[\s\0]*(?:\Z|^(?=\w[\w ]*\n-+ *$))", re.MULTILINE
)
# In a documented type, these add nothing to the schema of an annotated parameter.
_TYPE_WORDS = (
    "str string int integer float number bool boolean list array sequence iterable tuple set dict dictionary mapping "
    "object obj class any none union literal of or to strings ints integers floats numbers dicts"
)


def docstring_of(function: Any) -> str:
    # A partial has a docstring of its own only if one was assigned.
    function = innermost(function, lambda each: isinstance(each, functools.partial) and vars(each).get("__doc__"))
    method = type(function).__call__
    texts = [method.__doc__ if isinstance(method, types.FunctionType) and method.__doc__ else function.__doc__]
    if isinstance(function, type) and isinstance(constructor := vars(function).get("__init__"), types.FunctionType):
        texts.append(constructor.__doc__)
    return valid_text("\n\n".join(inspect.cleandoc(text) for text in texts if text))


def read_docstring(
    function: UserFunction, parameters: Mapping[str, inspect.Parameter], hidden: Collection[str]
) -> tuple[str, dict[str, str]]:
    """The description, and the descriptions of `parameters`.

    The description is the docstring less the entries of `parameters`, and of the `hidden` names that no model fills.
    """
    text = docstring_of(function)
    if (parsed := _parsed(text)) is None:
        return text, {}
    described: dict[str, str] = {}
    for entry in reversed(parsed.params):
        name = entry.arg_name.strip("-+*•`\\ ")
        if name in hidden or (name in parameters and not described.get(name)):
            words = (entry.description or "").split()
            text, kind = _without_entry(text, name, words)
            if name in parameters:
                described[name] = " ".join([*words, f"({kind})"] if _says_more(kind, parameters[name]) else words)
    rest = re.sub(r"\n{3,}", "\n\n", _EMPTY_SECTION.sub("", text).replace(_GAP + "\n", "").replace(_GAP, "")).strip()
    # Stored request digests depend on the parser's spacing, so its text is used wherever it is complete.
    opening = (parsed.description or "").strip()
    return opening if Counter(rest.split()) <= Counter(opening.split()) else rest, described


def read_opening(function: UserFunction) -> tuple[str, dict[str, str]]:
    """The part of a docstring that format 1 sent, which the digests of its evaluations cover."""
    if (parsed := _parsed(text := docstring_of(function))) is None:
        return text, {}
    described = {each.arg_name: " ".join(each.description.split()) for each in parsed.params if each.description}
    return (parsed.description or "").strip(), described


def _parsed(text: str) -> Any:
    if "\n" not in text and not text.startswith(":"):
        return None
    import docstring_parser

    try:
        return docstring_parser.parse(text)
    except (docstring_parser.ParseError, IndexError):
        return None


def _without_entry(text: str, name: str, words: list[str]) -> tuple[str, str]:
    """The text less one parameter's entry, in any style, and the type that the entry gave."""
    name, body = re.escape(name), r"\s+".join(map(re.escape, words))
    entry = rf"^ *(?:[:@](?!type)\w+ +([^:\n]*?)|[-+*•`\\ ]*)\b{name}\b[*`]*((?: *[(:?].*?)??)\s*?{body} *$"
    kinds: list[str] = []
    for pattern in (entry, rf"^[:@]type +{name}:(.*(?:\n +\S.*)*)"):
        if matches := list(re.finditer(pattern, text, re.MULTILINE)):
            found = matches[-1]
            text = text[: found.start()] + _GAP + text[found.end() :]
            kinds += [re.sub(r"^\((.*)\)$", r"\1", kind.strip(": \n")) for kind in found.groups() if kind]
    return text, " ".join(" ".join(kinds).split())


def _says_more(kind: str, parameter: inspect.Parameter) -> bool:
    """Whether a documented type, such as `{"C", "F"}` or `int, in cents`, holds what the signature does not."""
    known = f"optional required default defaults to {parameter.default!r}"
    if parameter.annotation is not parameter.empty:
        known += f" {parameter.annotation!r} {_TYPE_WORDS}"
    return not set(re.findall(r"\w+", kind.lower())) <= set(re.findall(r"\w+", known.lower()))
