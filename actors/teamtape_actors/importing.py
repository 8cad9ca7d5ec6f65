"""The import hook that serves a driver's modules in an actor."""

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from teamtape.schema.errors import ConfigurationError
from teamtape_actors.sources import Source, read_shipment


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
        self._lock = threading.Lock()

    def receive(self, shipment: str) -> None:
        digest = shipment.partition(":")[0]
        with self._lock:
            if digest in self._received:
                return
            sources = read_shipment(shipment)
            changed = [name for name, source in sources.items() if self._sources.get(name, source) != source]
            if changed and self._shared:
                raise ConfigurationError(
                    f"This detached actor already has another version of the module {changed[0]}. "
                    "Build the team again after importing it, or use another namespace."
                )
            for name in changed:  # The driver has reloaded it.
                sys.modules.pop(name, None)
            self._sources |= sources
            self._received.add(digest)
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if (source := self._sources.get(fullname)) is None:
            return None
        # The node's own copy is better if it is the same, since its data files lie beside it.
        if (here := PathFinder.find_spec(fullname, path)) and _is_same(here, source):
            return here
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
