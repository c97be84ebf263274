"""In a worker: build the overlaid view of the file system, and move into it."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from shapelog.process.contain import linux, mounts, renames
from shapelog.process.contain.layers import Layer
from shapelog.process.contain.ownership import foreign_paths

_DEVICES = {Path("/dev"), Path("/proc"), Path("/sys")}  # these hold no files, and stay as they are
_SHARED_MEMORY = Path("/dev/shm")  # which does hold files
_LARGEST_COPY = 64 << 20  # bytes of one file
_ALL_COPIES = 512 << 20


def enter(scratch: Path, places: Sequence[Path]) -> None:
    """`places` are where the program is likely to write. `scratch` becomes its temporary folder."""
    folder = Path.cwd()
    foreign = foreign_paths([folder, *places]) if os.geteuid() else []  # while owners still show
    unprivileged = linux.unshare_mounts()
    view = _View(scratch)
    for path in foreign if unprivileged else ():
        view.copy(path)
    view.cover(Path("/"))
    linux.bind(scratch / "tmp", view.inside(scratch))  # which also hides the layers
    linux.make_root(view.root)
    os.chdir(folder)
    renames.allow_across_overlays()


class _View:
    """It starts empty, and each path is added as an overlay or read-only, so a gap harms nothing.

    An overlay may have one more layer over the real folder, of copies in memory. They stand for
    what the kernel would not overlay, or would not copy up.
    """

    def __init__(self, scratch: Path) -> None:
        self.root, self._copies, self._scratch = scratch / "root", scratch / "copies", scratch
        self._mounts = mounts.file_systems()
        self._room = _ALL_COPIES
        for folder in (self.root, self._copies):
            folder.mkdir()
        linux.mount_tmpfs(self._copies)

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def _copy_of(self, path: Path) -> Path:
        return self._copies / path.relative_to("/")

    def copy(self, path: Path) -> bool:
        """Copies a link, a small file, or a folder without its contents. Says whether it could."""
        copy = self._copy_of(path)
        with contextlib.suppress(OSError):
            status = path.lstat()
            copy.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(copy):
                return True
            if stat.S_ISDIR(status.st_mode):
                copy.mkdir()
                return True
            is_plain = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
            if is_plain and status.st_size <= min(self._room, _LARGEST_COPY):
                self._room -= status.st_size
                shutil.copy2(path, copy, follow_symlinks=False)
                return True
        return False

    def cover(self, path: Path) -> None:
        """Adds a path, with all that is mounted beneath it."""
        if path in _DEVICES:
            linux.bind(path, self.inside(path))
            if path == _SHARED_MEMORY.parent and _SHARED_MEMORY.resolve() == _SHARED_MEMORY:
                self._cover_reachable(_SHARED_MEMORY)
            return
        beneath = {mount for mount in self._mounts if path in mount.parents}
        kind = mounts.file_system_of(path, self._mounts)
        if not (kind in mounts.TAKE_OVERLAYS and self._try_overlay(path)):
            if beneath and kind != "autofs" and os.access(path, os.R_OK):
                self._cover_entries(path)
                return
            if kind in mounts.TAKE_OVERLAYS and Path.cwd().is_relative_to(path):
                raise OSError(errno.ENOTSUP, f"{path} takes no overlay")
            linux.bind_read_only(path, self.inside(path), bool(beneath))
        for mount in beneath:
            if beneath.isdisjoint(mount.parents):
                self._cover_reachable(mount)

    def _try_overlay(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            self._overlay(path, real=True)
            return True
        return False

    def _cover_reachable(self, path: Path) -> None:
        if self._mounts.get(path) == "autofs" and not any(path in m.parents for m in self._mounts):
            return  # nothing is mounted there yet, and its daemon cannot mount into this view
        # Another mount may hide it, or another user's folder may hold it.
        if os.path.lexists(path) and os.path.lexists(self.inside(path)):
            self.cover(path)

    def _cover_entries(self, folder: Path) -> None:
        """Only root may overlay a folder with mounts beneath it, so its entries go one by one."""
        self.copy(folder)
        left = []
        for entry in folder.iterdir():
            if not self.copy(entry):
                self._copy_of(entry).touch()  # to mount the file itself on
                left.append(entry)
            elif stat.S_ISDIR(self._copy_of(entry).lstat().st_mode):
                left.append(entry)
        self._overlay(folder, real=False)
        for entry in left:
            self._cover_reachable(entry)

    def _overlay(self, folder: Path, real: bool) -> None:
        lower = [self._copy_of(folder)] if self._copy_of(folder).is_dir() else []
        if real:
            lower.append(folder)
        layer = Layer.create(self._scratch, folder)
        linux.mount_overlay(lower, layer.upper, layer.work, self.inside(folder))
