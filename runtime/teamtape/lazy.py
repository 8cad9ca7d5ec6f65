"""Packages whose names are imported on first use, so that an actor or a command loads only what it needs."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def lazy_names(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for the names that it imports under `if TYPE_CHECKING`."""
    blocks = [line.body for line in _statements(sys.modules[package]) if isinstance(line, ast.If)]
    return _importer(package, [line for block in blocks for line in block if isinstance(line, ast.ImportFrom)])


def _statements(module: Any) -> list[ast.stmt]:
    return list(ast.parse(module.__loader__.get_data(module.__file__)).body)


def _importer(package: str, imports: list[ast.ImportFrom]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    home_of = {each.name: "." * line.level + (line.module or "") for line in imports for each in line.names}

    def find(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(home_of[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return find, lambda: sorted(home_of)


@contextmanager
def lazy_sdk_types() -> Iterator[None]:
    """Importing openai builds all the classes of `openai.types`, which is most of its time. We use none of them."""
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
        lines = [line for line in _statements(module) if getattr(line, "module", "") != "__future__"]
        imports = [line for line in lines if isinstance(line, ast.ImportFrom) and line.module and line.level == 1]
        if imports != lines or any(each.name != each.asname for line in imports for each in line.names):
            return super().exec_module(module)  # It does more than gather names, so it has to run.
        find_name, list_names = _importer(self.name, imports)

        def find(name: str) -> Any:
            is_module = name[:1].islower() and importlib.util.find_spec(f".{name}", self.name)
            return importlib.import_module(f".{name}", self.name) if is_module else find_name(name)

        return vars(module).update(__getattr__=find, __dir__=list_names, __all__=list_names())
