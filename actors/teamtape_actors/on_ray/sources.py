"""The driver's own modules, for nodes that cannot see its disk: gathering them, and serving them in an actor."""

import base64
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from teamtape.schema.errors import ConfigurationError

_NEVER = sys.stdlib_module_names | {"__main__", "sitecustomize", "teamtape", "teamtape_actors"}
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = Path(os.__file__).parent
# Modules that are not loaded go along only in case a tool imports one later, so they must not weigh mail down.
_MOST_UNLOADED_BYTES = 2_000_000


class Source(NamedTuple):
    file: str
    text: bytes | None
    """None for a package that is only a folder."""
    is_package: bool


class Shipment(NamedTuple):
    sources: Mapping[str, Source]
    text: str
    """The sources as they are mailed, after their digest."""

    @classmethod
    def of(cls, sources: Mapping[str, Source]) -> "Shipment":
        if not sources:
            return cls({}, "")
        plain = [(name, *sources[name]) for name in sorted(sources)]
        name = hashlib.blake2b(repr(plain).encode(), digest_size=8).hexdigest()
        return cls(sources, f"{name}:{base64.b64encode(zlib.compress(pickle.dumps(plain))).decode()}")

    @property
    def digest(self) -> str:
        return self.text[: self.text.find(":") + 1]


def read_shipment(text: str) -> dict[str, Source]:
    plain = pickle.loads(zlib.decompress(base64.b64decode(text.partition(":")[2])))
    return {name: Source(*fields) for name, *fields in plain}


@cache
def is_own(path: str) -> bool:
    """Whether a file or folder is the user's, and not part of Python or of an installed package."""
    return not (_INSTALLED.intersection(Path(path).parts) or Path(path).is_relative_to(_STANDARD_LIBRARY))


@cache
def is_unimportable(name: str) -> bool:
    """A module that was loaded from a path, as test runners and plugins are, cannot be imported by its name."""
    top, fields = name.partition(".")[0], vars(sys.modules[name])
    file = fields.get("__file__")
    if not isinstance(file, str) or fields.get("__name__") != name or "-packages" in file or top in _NEVER:
        return False
    finders: list[Any] = [finder for finder in sys.meta_path if "editable" in repr(finder).lower()]
    return not any(finder.find_spec(top, None) for finder in [importlib.machinery.PathFinder, *finders])


class Gatherer:
    """Files are read again only when a module has been loaded or reloaded."""

    def __init__(self) -> None:
        self._loaded: dict[str, tuple[object, Source]] = {}
        self._first: Shipment | None = None
        self._whole = self._additions = Shipment.of({})

    def whole(self) -> Shipment:
        modules = _loaded_modules()
        specs = {name: vars(module).get("__spec__") for name, module in modules.items()}
        kept = {name: entry for name, entry in self._loaded.items() if name in specs and entry[0] is specs[name]}
        if self._first is None or not len(kept) == len(specs) == len(self._loaded):
            # A module stays as it was first read, since the driver does not see later edits either.
            self._loaded = {name: kept.get(name) or (specs[name], _source_of(modules[name])) for name in modules}
            loaded = {name: source for name, (_, source) in self._loaded.items()}
            self._whole = Shipment.of(_neighbours(loaded) | loaded)
            first = self._first = self._first or self._whole
            added = {name: new for name, new in self._whole.sources.items() if first.sources.get(name) != new}
            self._additions = Shipment.of(added)
        return self._whole

    def additions(self) -> Shipment:
        """What an actor may lack even though it has been sent a team."""
        self.whole()
        return self._additions


class Reload(NamedTuple):
    number: int
    """Counts this driver's reloads, of all modules."""
    source: Source
    in_place: bool
    """It was reloaded, and not removed and imported again."""


class Reloads:
    """The modules that the driver has loaded anew, for its actors to do the same."""

    def __init__(self) -> None:
        self.modules: dict[str, Reload] = {}
        self._known: dict[str, tuple[types.ModuleType, object]] = {}
        self._loaded = self._count = 0

    def count(self) -> int:
        """How many there have been. This is asked before each run."""
        if len(sys.modules) != self._loaded or any(map(self._is_new, self._known)):
            self._loaded = len(sys.modules)
            # Python moves a module to the end once it has run, so this is the order in which they were reloaded.
            for name, module in _loaded_modules().items():
                if name in self._known and self._is_new(name):
                    self._count += 1
                    self.modules.pop(name, None)
                    self.modules[name] = Reload(self._count, _source_of(module), module is self._known[name][0])
                self._known[name] = module, module.__spec__
        return self._count

    def _is_new(self, name: str) -> bool:
        spec = self._known[name][1]
        return getattr(sys.modules.get(name), "__spec__", spec) is not spec


def _loaded_modules() -> dict[str, types.ModuleType]:
    found, compiled = {}, set()
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        # An alias is left out, such as the one that multiprocessing gives to the script.
        if top in _NEVER or not isinstance(module, types.ModuleType) or vars(module).get("__name__") != name:
            continue
        file = vars(module).get("__file__")
        if not isinstance(file, str) or not is_own(file) or is_unimportable(name):
            continue
        if file.endswith(".py"):
            found[name] = module
        else:
            compiled.add(top)
    # A package with compiled parts cannot travel as text, and must be installed on the nodes.
    return {name: module for name, module in found.items() if name.partition(".")[0] not in compiled}


def _source_of(module: types.ModuleType) -> Source:
    file, loader = vars(module)["__file__"], vars(module).get("__loader__")
    try:
        # Through its loader, which can also read from a zip file.
        text = loader.get_data(file) if loader and hasattr(loader, "get_data") else Path(file).read_bytes()
    except OSError:
        text = b"raise ImportError('Its file was gone from the driver by the time it was to be sent.')"
    return Source(os.path.abspath(file), text, "__path__" in vars(module))


def _neighbours(loaded: Mapping[str, Source]) -> dict[str, Source]:
    """The modules beside the script and beside those loaded, and the folders that hold them."""
    found: dict[str, Source] = {}
    folders = dict.fromkeys((folder, "") for folder in _script_folders())
    for name, source in sorted(loaded.items()):
        folder = Path(source.file).parent.parent if source.is_package else Path(source.file).parent
        while name := name.rpartition(".")[0]:
            found.setdefault(name, Source(str(folder / "__init__.py"), None, True))
            folders[str(folder), f"{name}."] = None
            folder = folder.parent
        folders[str(folder), ""] = None
    room = _MOST_UNLOADED_BYTES
    for path, prefix in folders:
        for name, file in _modules_in(Path(path), prefix) if is_own(path) else ():
            if name not in found and name not in loaded and _would_import(name, file):
                with suppress(OSError):
                    if (size := file.stat().st_size) <= room:
                        found[name], room = Source(str(file), file.read_bytes(), file.stem == "__init__"), room - size
    return found


def _script_folders() -> list[str]:
    """Under `python -m` and in a notebook, the first folder of the import path stands in for the script's."""
    path = [folder for folder in map(os.path.abspath, sys.path) if is_own(folder)]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    beside = script and str(Path(script).resolve().parent)
    return [folder for folder in path if folder in (path[0], beside)]


def _would_import(name: str, file: Path) -> bool:
    """A file must not stand in for another module of its name, which the driver would import in its place."""
    top = name.partition(".")[0]
    if top in _NEVER:
        return False
    spec = getattr(sys.modules.get(top), "__spec__", None) or importlib.machinery.PathFinder.find_spec(top)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and file.is_relative_to(os.path.abspath(place)) for place in places)


def _modules_in(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    try:
        entries = sorted(entry for entry in folder.iterdir() if entry.stem.isidentifier())
    except OSError:
        return
    for entry in entries:
        if entry.suffix == ".py" and entry.stem not in ("__init__", "__main__"):
            yield prefix + entry.stem, entry
        elif not entry.suffix and os.path.isfile(entry / "__init__.py"):
            yield prefix + entry.name, entry / "__init__.py"
            yield from _modules_in(entry, f"{prefix}{entry.name}.")


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, source: Source) -> None:
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._source.file

    def get_data(self, path: str) -> bytes:
        return (self._source.text or b"") if path == self._source.file else Path(path).read_bytes()


class MailedModules(importlib.abc.MetaPathFinder):
    def __init__(self, shared: bool) -> None:
        """An actor that is `shared` between drivers never lets one's module replace another's."""
        self._shared = shared
        self._sources: dict[str, Source] = {}
        self._received: set[str] = set()
        self._reloads: dict[str, Reload] = {}
        self._lock = threading.Lock()

    def receive(self, shipment: str, reloads: Mapping[str, Reload]) -> None:
        with self._lock:
            if shipment and (digest := shipment.partition(":")[0]) not in self._received:
                self._add(read_shipment(shipment), reloads)
                self._received.add(digest)
            if (shipment or reloads) and self not in sys.meta_path:
                sys.meta_path.insert(0, self)
            if not self._shared:  # A driver with other code gets other detached actors.
                self._reload(reloads)

    def _add(self, sources: dict[str, Source], reloads: Mapping[str, Reload]) -> None:
        changed = [name for name, source in sources.items() if self._sources.get(name, source) != source]
        if changed and self._shared:
            raise ConfigurationError(
                f"This detached actor already has another version of the module {changed[0]}. "
                "Build the team again after importing it, or use another namespace."
            )
        for name in set(changed) - reloads.keys() - self._reloads.keys():
            sys.modules.pop(name, None)
        self._sources |= sources

    def _reload(self, reloads: Mapping[str, Reload]) -> None:
        """As the driver did, and in its order, so that modules which import these see what they see there."""
        known = self._reloads
        new = {name: each for name, each in reloads.items() if name not in known or known[name].number < each.number}
        self._reloads |= new
        if new:
            importlib.invalidate_caches()
        for name in [name for name, each in new.items() if not each.in_place]:
            sys.modules.pop(name, None)
        for name in [name for name in new if name in sys.modules]:
            try:
                importlib.reload(sys.modules[name])
            except Exception:  # Whatever needs it imports it again, and reports the error.
                sys.modules.pop(name, None)

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        reload = self._reloads.get(fullname)
        if (source := reload.source if reload else self._sources.get(fullname)) is None:
            return None
        # The node's own copy is better if it is the same, since its data files lie beside it.
        if (here := PathFinder.find_spec(fullname, path)) and _is_same(here, source):
            if not (reload and here.origin):
                return here
            # Not through its bytecode, which passes for current after an edit of equal length in the same second.
            source = source._replace(file=here.origin)
        folders = [str(Path(source.file).parent)] if source.is_package else None
        return importlib.util.spec_from_file_location(
            fullname, source.file, loader=_Loader(source), submodule_search_locations=folders
        )


def _is_same(spec: ModuleSpec, source: Source) -> bool:
    if spec.origin is None:
        return source.text is None
    with suppress(OSError):
        return Path(spec.origin).read_bytes() == source.text
    return False
