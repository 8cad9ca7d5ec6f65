"""Importing openai builds all the classes of `openai.types`, which is most of its time. We use none of them."""

import ast
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from teamtape.lazy import lazy_names


@contextmanager
def lazy_types() -> Iterator[None]:
    """The packages of `openai.types` that are imported in this block load each of their names on first use."""
    sys.meta_path.insert(0, _LazyLoader)
    try:
        yield
    finally:
        sys.meta_path.remove(_LazyLoader)


class _LazyLoader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("openai.types") else None
        if not (spec and spec.submodule_search_locations and type(spec.loader) is SourceFileLoader):
            return None
        spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        homes: dict[str, str] = defaultdict(str)
        for line in ast.parse(self.get_data(self.path)).body:
            match line:
                case ast.ImportFrom(module="__future__"):
                    pass
                case ast.ImportFrom(str(home), names, 1) if all(each.name == each.asname for each in names):
                    homes[f".{home}"] += "".join(f" {each.name}" for each in names)
                case _:  # It does more than gather names, so it has to run.
                    super().exec_module(module)
                    return
        find_name, list_names = lazy_names(self.name, homes)

        def find(name: str) -> Any:
            is_module = name[:1].islower() and importlib.util.find_spec(f".{name}", self.name)
            return importlib.import_module(f".{name}", self.name) if is_module else find_name(name)

        vars(module).update(__getattr__=find, __dir__=list_names, __all__=list_names())
