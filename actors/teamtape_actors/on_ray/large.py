"""Large texts, bytes and pickles. Each goes into Ray's object store once, and mail carries only its digest."""

import hashlib
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from teamtape.schema.errors import ClusterError

LARGE = 100_000
"""From this size on, Ray itself would use the store."""
_MOST_CACHED = 200_000_000
_FIND_SECONDS = 60


@dataclass(eq=False)
class Stored:
    """It stays in the store for as long as this is held."""

    name: str
    reference: Any
    original: object


class Store:
    """The driver's side. The session actor at `holder` passes its references on."""

    def __init__(self, holder: str, tell: Callable[[int, dict[str, Any]], object]) -> None:
        self.holder, self._tell = holder, tell
        self._by_name: weakref.WeakValueDictionary[str, Stored] = weakref.WeakValueDictionary()
        self._by_id: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()
        self._told: set[str] = set()
        self._version = 0

    def put(self, value: str | bytes, is_users: bool) -> Stored:
        """What the user holds is known again by its id, without hashing it."""
        if (stored := self._by_id.get(id(value))) is None:
            data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
            name = type(value).__name__ + hashlib.blake2b(data, digest_size=16).hexdigest()
            if (stored := self._by_name.get(name)) is None:
                stored = self._by_name[name] = Stored(name, ray.put(value), value if is_users else None)
                self._told.discard(name)
                if is_users:
                    self._by_id[id(value)] = stored
        return stored

    def names(self) -> set[str]:
        return set(self._by_name)

    def publish(self, again: bool = False) -> None:
        references = {name: stored.reference for name, stored in self._by_name.items()}
        if references.keys() != self._told or (again and references):
            self._told, self._version = set(references), self._version + 1
            self._tell(self._version, references)


class Fetcher:
    """An actor's side. It blocks."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._cached: OrderedDict[str, str | bytes] = OrderedDict()
        self._lock = threading.Lock()

    def shared(self, holder: str, name: str) -> str | bytes:
        """The runs that are given one text share one copy of it."""
        with self._lock:
            value = self._cached[name] = self._cached.pop(name, "") or self.fetch(holder, name)
            while len(self._cached) > 1 and sum(map(len, self._cached.values())) > _MOST_CACHED:
                self._cached.popitem(last=False)
            return value

    def retain(self, names: set[str]) -> None:
        with self._lock:
            for name in self._cached.keys() - names:
                del self._cached[name]

    def fetch(self, holder: str, name: str) -> Any:
        give_up = time.monotonic() + _FIND_SECONDS
        while time.monotonic() < give_up:
            # The driver's word may be on its way, or the holder may be restarting.
            with suppress(RayError, TimeoutError, ValueError):
                actor = ray.get_actor(holder, self._namespace)
                found: list[Any] = actor.control.remote("find_object", name).future().result(_FIND_SECONDS)
                if found:
                    return found[0].future().result(_FIND_SECONDS)
            time.sleep(0.05)
        raise ClusterError("A large value of the driver's is no longer in Ray's object store.")
