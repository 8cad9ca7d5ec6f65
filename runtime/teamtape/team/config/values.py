"""Nodes as the values that a constructor's annotations ask for, so a new keyword needs nothing here."""

import dataclasses
import functools
import inspect
import operator
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from teamtape.protocols.context import OTHERS
from teamtape.team.config.imports import import_object, is_import_path
from teamtape.team.config.nodes import Node, Seconds, folded, same_name

_VERBATIM = ("contains",)
"""Text to look for in an output, which may well be a member's name in another case."""
_TAKES_SECONDS = re.compile(r"(.*_)?(timeout|seconds|delay)")


@dataclasses.dataclass(frozen=True)
class Reader:
    folder: Path
    members: Collection[str] = ()
    """Text that is one of these names, in any letter case, is given its spelling."""
    special: Callable[[Node, str], Any] = lambda node, name: node.plain()
    """Reads a value whose annotation does not say how."""

    def imported(self, node: Node) -> Any:
        with node.blamed():
            return import_object(node.word(), self.folder)

    def path(self, node: Node) -> Path:
        return self.folder / Path(node.word()).expanduser()

    def keywords(self, fields: Mapping[str, Node], kinds: Mapping[str, Any]) -> dict[str, Any]:
        """A key with no value is as good as left out, and one that says `null` is None if that is allowed."""
        return {
            name: self.value(node, kinds[name], name)
            for name, node in fields.items()
            if node.value is not None or (node.says_none() and type(None) in _options(kinds[name]))
        }

    def instance(self, node: Node, kind: type, fields: Mapping[str, Node] | None = None) -> Any:
        kinds = parameters(kind)
        keywords = self.keywords(node.fields(kinds) if fields is None else fields, kinds)
        for name, parameter in inspect.signature(kind).parameters.items():
            if name in kinds and parameter.default is parameter.empty and name not in keywords:
                raise node.error(f"{node.key} needs the key {name!r}.")
        with node.blamed():
            try:
                return kind(**keywords)
            except ValidationError as error:
                fault = error.errors()[0]
                where, is_missing = ".".join(map(str, fault["loc"])), fault["type"] == "missing"
                problem = f"{node.key} needs a value for {where}" if is_missing else f"{where} is not allowed"
                raise node.error(f"{problem}. {fault['msg']}.") from None

    def value(self, node: Node, annotation: Any, name: str) -> Any:
        options = _options(annotation)
        takes_text = any(each is str or get_origin(each) is Literal for each in options)
        if type(None) in options and (node.value is None or (node.says_none() and not takes_text)):
            return None
        options = [each for each in options if each is not type(None)]
        if isinstance(node.value, dict):
            return self._from_mapping(node, options, name)
        listed = next((each for each in options if _is_a(each, Iterable) and not _is_a(each, (str, Mapping))), None)
        if listed and not _is_record(listed) and (isinstance(node.value, list) or len(options) == 1):
            return self._from_list(node, listed, name)
        return self._from_scalar(node, options, name)

    def _from_list(self, node: Node, listed: Any, name: str) -> tuple[Any, ...]:
        return tuple(self.value(item, (*get_args(listed), Any)[0], name) for item in node.items())

    def _from_mapping(self, node: Node, options: list[Any], name: str) -> Any:
        records = [each for each in options if _is_record(each)]
        by_member = any(same_name(key, [*self.members, OTHERS]) for key in node.entries())
        for record in records:
            if len(node.entries()) == 1 and (inner := node.get(record.__name__)) and not by_member:
                return self.instance(inner, record)
        mapped = next((each for each in options if _is_a(each, Mapping)), None)
        if records and not (mapped and by_member):
            return self.instance(node, records[0])
        if mapped:
            kind = (Any, *get_args(mapped))[-1]
            if kind is Any and len(options) == 1:
                return node.plain()
            if kind is Any:
                # One setting for all, or a mapping of such settings by member.
                kind = functools.reduce(operator.or_, [each for each in options if each is not mapped])
            return {self._spelt(key): self.value(item, kind, name) for key, item in node.entries().items()}
        return self._from_scalar(node, options, name)

    def _from_scalar(self, node: Node, options: list[Any], name: str) -> Any:
        words = [word for each in options if get_origin(each) is Literal for word in get_args(each)]
        records = {each.__name__.lower(): each for each in options if _is_record(each)}
        calls = any(_is_a(each, Callable) for each in options)
        if Any in options or object in options or (calls and isinstance(node.value, dict)):
            return self._untyped(node, name)
        if calls and (is_import_path(node.word()) or not (words or str in options)):
            return self.imported(node)
        if words and str not in options:
            word = node.choice([*words, *records])
            return self.instance(node, records[word], {}) if word in records else word
        if bool in options and (len(options) == 1 or folded(node.text()) in ("true", "false", "yes", "no")):
            return node.coerced(bool)
        if Path in options or (name == "cwd" and str in options):
            return self.path(node)
        if str in options:
            return node.text() if name in _VERBATIM else self._spelt(node.text())
        if float in options:
            return node.coerced(Seconds if _TAKES_SECONDS.fullmatch(name) else float)
        if int in options:
            return node.coerced(int)
        if records or all(_is_a(each, Mapping) for each in options):
            raise node.mismatch("a mapping of keys to values")
        if listed := next((each for each in options if _is_a(each, Iterable) and not _is_a(each, Mapping)), None):
            return self._from_list(node, listed, name)
        return self._untyped(node, name)

    def _untyped(self, node: Node, name: str) -> Any:
        if isinstance(node.value, list):
            return [self._untyped(item, name) for item in node.value]
        value = self.special(node, name)
        return self._spelt(value) if isinstance(value, str) else value

    def _spelt(self, text: str) -> str:
        return same_name(text, self.members) or text


def parameters(kind: type) -> dict[str, Any]:
    """The keywords of a class, with their annotations."""
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    try:
        hints = typing.get_type_hints(kind if dataclasses.is_dataclass(kind) else kind.__init__)
    except NameError:
        hints = {}
    declared = inspect.signature(kind).parameters.values()
    named = [each.name for each in declared if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {name: hints.get(name, Any) for name in named}


def _options(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [option for each in get_args(annotation) for option in _options(each)]
    return [annotation]


def _is_a(annotation: Any, base: Any) -> bool:
    kind = get_origin(annotation) or annotation
    return isinstance(kind, type) and issubclass(kind, base)


def _is_record(annotation: Any) -> bool:
    return isinstance(annotation, type) and (dataclasses.is_dataclass(annotation) or issubclass(annotation, BaseModel))
