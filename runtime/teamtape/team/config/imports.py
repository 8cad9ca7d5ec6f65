"""Import paths such as `tools:get_weather`, looked up beside a file first."""

import importlib
import importlib.machinery
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from teamtape.schema.base import digest
from teamtape.schema.errors import ConfigurationError, nearest


def is_import_path(text: str) -> bool:
    return re.fullmatch(r"(?:.+\.py|[\w.]+):[\w.]+", text) is not None


def has_module(path: str, folder: Path) -> bool:
    where = path.rpartition(":")[0]
    if where.endswith(".py"):
        return True
    top = where.partition(".")[0]
    beside = top and importlib.machinery.PathFinder.find_spec(top, [str(folder)])
    return bool(beside or top in sys.modules or (top and importlib.util.find_spec(top)))


def import_object(path: str, folder: Path) -> Any:
    """`module:name` or `folder/file.py:name`."""
    if not is_import_path(path):
        raise ConfigurationError(f"{path[:80]!r} is not an import path. Write module:name, as in tools:get_weather.")
    where, _, names = path.rpartition(":")
    found: Any = _module(where, folder.resolve())
    for name in names.split("."):
        if not hasattr(found, name):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ConfigurationError(f"{where} has no {name!r}. {nearest(name, public)}")
        found = getattr(found, name)
    return found


def _module(where: str, folder: Path) -> ModuleType:
    top, dot, rest = where.partition(".")
    if where.endswith(".py"):
        if not (file := (folder / where).resolve()).is_file():
            raise ConfigurationError(f"There is no file {file}.")
        folder, top, dot, rest = file.parent, file.stem, "", ""
    name = top
    try:
        name = _own_name(top, folder) + dot + rest
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(f"There is no module {where!r}, in {folder} or installed.") from None
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(str(folder))]
        at = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise ConfigurationError(f"Importing {where} raised {type(error).__name__}: {error}{at}") from error


def _own_name(top: str, folder: Path) -> str:
    """The name under which the folder's module is imported. It is the plain one unless another module has that."""
    importlib.invalidate_caches()
    if not top or (beside := importlib.machinery.PathFinder.find_spec(top, [str(folder)])) is None:
        return top
    # It stays there: actors are sent this path, and a tool may import its neighbours when it is called.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    spec = None if top in sys.modules else importlib.util.find_spec(top)
    taken = spec.origin if spec else getattr(sys.modules.get(top), "__file__", None)
    if beside.origin is None or (taken and Path(taken).resolve() == Path(beside.origin).resolve()):
        return top
    name = f"{top}_{digest(beside.origin)[:8]}"
    if name not in sys.modules:
        _load(name, beside.origin)
    return name


def _load(name: str, file: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
