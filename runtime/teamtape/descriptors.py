"""The limit on a process's open files, which every connection counts against."""

import errno
import os
import sys
from contextlib import suppress


def limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def allow_many_files() -> None:
    """Raise it as far as the system allows. The usual 1,024 would be the most clients that a server could have."""
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def exhausted(error: OSError | None = None) -> str | None:
    """Words for an error, if that is its cause. Libraries hide it, so without one, this tries for itself."""
    try:
        if error:
            raise error
        for descriptor in os.pipe():
            os.close(descriptor)
    except OSError as found:
        if found.errno in (errno.EMFILE, errno.ENFILE):
            return f"the process has run out of file descriptors, of which it may have {limit()}. Raise `ulimit -n`"
    return None
