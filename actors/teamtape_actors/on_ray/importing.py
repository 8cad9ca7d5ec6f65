"""The import hook that serves a driver's modules in an actor."""

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from teamtape.schema.errors import ConfigurationError
from teamtape_actors.on_ray.sources import Reload, Source, read_shipment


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
