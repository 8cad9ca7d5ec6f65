"""This process's temporary folder, which goes when the process does, however it ends."""

import atexit
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

# Ray puts Unix sockets some 70 characters below, and such a path has room for 103.
_LONGEST_PARENT = 14
# It waits for the end of its input, which comes with ours. Our actors may write for a moment longer.
_REMOVE_LATER = 'trap "" INT TERM HUP; read _; sleep 2; rm -rf -- "$0"'

_folders: dict[tuple[int, str], Path] = {}


def scratch_folder(short: bool = False) -> Path:
    """With `short`, its path leaves room for a socket's, wherever TMPDIR is."""
    parent = tempfile.gettempdir()
    parent = "/tmp" if short and len(os.fsencode(parent)) > _LONGEST_PARENT and os.name == "posix" else parent
    if (key := (os.getpid(), parent)) not in _folders or not _folders[key].exists():
        _folders[key] = folder = Path(tempfile.mkdtemp(prefix="teamtape-", dir=parent))
        atexit.register(_remove, folder, os.getpid())
        with suppress(OSError):  # Without a shell, only an orderly exit removes it.
            _remove_when_ended(folder)
    return _folders[key]


def _remove_when_ended(folder: Path) -> None:
    """A signal skips `atexit`, and a library has no right to the application's handlers."""
    theirs, _ = os.pipe()  # Our end stays open. A forked child shares it, and may be using the folder too.
    try:
        # In the background of a shell that ends at once, so that it is no child of ours to wait for or to kill.
        command = ["sh", "-c", f"exec 3<&0; ({_REMOVE_LATER}) <&3 &", str(folder)]
        subprocess.run(
            command,
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            check=False,
        )
    finally:
        os.close(theirs)


def _remove(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
