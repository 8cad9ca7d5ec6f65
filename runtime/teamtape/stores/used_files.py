"""Which file each SqliteDb has run on, so that it does not carry on in another as if nothing had happened."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from teamtape.schema.errors import TeamtapeError
from teamtape.schema.location import Location
from teamtape.stores.sqlite_files import inode, replaced_error

# By the location's id, since a new SqliteDb for the same path starts afresh.
_inodes: dict[int, tuple[int, "weakref.ref[Location]"]] = {}


def check(location: Location) -> None:
    if (used := _inodes.get(id(location))) and inode(location.target) != used[0]:
        raise replaced_error(location.target)


@contextmanager
def using(location: Location) -> Iterator[None]:
    check(location)
    try:
        yield
    except TeamtapeError:
        check(location)  # A run that has lost its file may fail in other ways first.
        raise
    key = id(location)
    if location.kind == "sqlite" and key not in _inodes and (found := inode(location.target)) is not None:
        _inodes[key] = found, weakref.ref(location, lambda _: _inodes.pop(key, None))


def forget_all() -> None:
    _inodes.clear()
