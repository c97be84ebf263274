"""Temporary folders that the next run clears, if the run that made them was killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "shapelog-"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder. It holds a lock, which the kernel lets go of however this process ends."""
    parent = parent or Path(tempfile.gettempdir())
    _clear_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, folder)
        lock = stack.enter_context((folder / ".new").open("wb"))
        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is cleared
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / ".new").rename(folder / _lock_name())
        yield folder


def _lock_name() -> str:
    """On a shared disk, one machine may not see another's locks."""
    return f".in-use-on-{socket.gethostname()}"


def _clear_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _lock_name()).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                _remove(folder)


def _remove(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)  # an overlay closes its work folder to everyone
    shutil.rmtree(folder, ignore_errors=True)
