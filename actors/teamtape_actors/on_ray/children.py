"""A process that a tool forks must not keep its actor's sockets open, or nobody would notice the actor's death."""

import os
import stat
from contextlib import suppress

_inodes: dict[int, int] = {}
"""By descriptor. A number may have been closed since, and used again for something that the child needs."""


def keep_sockets_from_children() -> None:
    """Those that are open as an actor starts are Ray's."""
    for name in os.listdir("/dev/fd") if hasattr(os, "register_at_fork") else ():
        with suppress(OSError):
            if int(name) > 2 and stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                keep_from_children(int(name))


def keep_from_children(descriptor: int) -> None:
    if not _inodes:
        os.register_at_fork(after_in_child=_let_go)
    os.set_inheritable(descriptor, False)
    _inodes[descriptor] = os.fstat(descriptor).st_ino


def _let_go() -> None:
    # Replaced and not closed, since the objects that own the numbers will close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, inode in _inodes.items():
        with suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
