"""A copy-on-write view of the files, kept by shapelog where the kernel gives no overlay.

Paths are plain strings here, because one is resolved for each file that the program looks at.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shapelog.process.contain.layers import entries_beneath

_MOST_LINKS = 40


def failure(code: int) -> OSError:
    """The error with which a system call is to fail."""
    return OSError(code, os.strerror(code))


class Place(NamedTuple):
    """Where a path leads in the view."""

    path: str  # as the program knows it, without links
    actual: str  # where its file is
    is_private: bool
    is_diverted: bool  # whether the kernel, given the program's own words, would go elsewhere

    @property
    def is_device(self) -> bool:
        return _is_device(self.path)


def _is_device(path: str) -> bool:
    """These hold no files, and what their links mean depends on who asks."""
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not _within(path, "/dev/shm")


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


class PrivateFiles:
    """Once the program has changed a path, it and all beneath it are private.

    A private path's file lies under `scratch/files`. If none lies there, it has been deleted. The
    program's temporary folder is private where it stands.
    """

    def __init__(self, scratch: Path) -> None:
        self._root, self._temporary = str(scratch / "files"), str(scratch / "tmp")
        self._changed: dict[str, set[str]] = {}  # the private names in each real folder
        self._claim(self._temporary)

    def _claim(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        self._changed.setdefault(folder, set()).add(name)

    def _private(self, path: str) -> str:
        return path if _within(path, self._temporary) else self._root + path

    def as_known(self, actual: str) -> str:
        """The path by which the program knows a file that it has open."""
        return actual.removeprefix(self._root) or "/" if _within(actual, self._root) else actual

    def find(self, path: str, follow: bool = True) -> Place:
        """Resolves an absolute path. `follow` is about a link in its last part."""
        known = self.as_known(path)
        parts, diverted = known.split("/")[::-1], known != path
        here = actual = private_from = ""
        links = 0
        while parts:
            name = parts.pop()
            if name in ("", "."):
                continue
            if name == "..":
                parts += here.split("/")[-2::-1] if here else []
                here = actual = private_from = ""
                continue
            folder, here = here, f"{here}/{name}"
            if not private_from and name in self._changed.get(folder, ()):
                private_from = here
            actual = self._private(here) if private_from else here
            diverted |= actual != here
            if _is_device(here):
                here = actual = "/".join([here, *parts[::-1]])
                break
            if not (follow or any(parts)):
                break
            try:
                target = os.readlink(actual)
            except OSError:
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise failure(errno.ELOOP)
            parts += os.path.join(folder + "/", target).split("/")[::-1]
            here = actual = private_from = ""
        return Place(here or "/", actual or "/", bool(private_from), diverted)

    def is_merged(self, place: Place) -> bool:
        """Whether it is a real folder with private entries."""
        return not place.is_private and place.path.rstrip("/") in self._changed

    def names(self, place: Place) -> list[str]:
        """What a folder holds."""
        folder = place.path.rstrip("/")
        changed = set() if place.is_private else self._changed.get(folder, set())
        private = [name for name in changed if os.path.lexists(self._private(f"{folder}/{name}"))]
        return [name for name in os.listdir(place.actual) if name not in changed] + sorted(private)

    def _prepare(self, place: Place) -> str:
        """Where a real path's private file is to lie."""
        if place.is_device:
            raise failure(errno.EPERM)
        private = self._private(place.path)
        os.makedirs(os.path.dirname(private), exist_ok=True)
        return private

    def _check_folder(self, place: Place) -> None:
        """Fails as a change to the real folder's entries would."""
        folder = os.path.dirname(place.path)
        if not stat.S_ISDIR(os.stat(folder).st_mode):
            raise failure(errno.ENOTDIR)
        if not os.access(folder, os.W_OK):
            raise failure(errno.EACCES)

    def for_creating(self, place: Place) -> str:
        """Where to make a new entry."""
        if place.is_private:
            return place.actual
        if os.path.lexists(place.actual):
            raise failure(errno.EEXIST)
        self._check_folder(place)
        private = self._prepare(place)
        self._claim(place.path)
        return private

    def for_changing(self, place: Place, contents: bool = True) -> str:
        """Where the private copy of an entry is, which is made if need be."""
        if place.is_private:
            return place.actual
        private = self._prepare(place)
        try:
            self._copy(place, private, contents)
        except OSError:
            _discard(private, keep_folders=True)
            raise
        self._claim(place.path)
        return private

    def _copy(self, place: Place, private: str, contents: bool = True) -> None:
        mode = os.lstat(place.actual).st_mode
        if stat.S_ISDIR(mode):
            os.makedirs(private, exist_ok=True)
            for name in self.names(place):
                self.for_changing(self.find(f"{place.path}/{name}", follow=False))
        elif not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise failure(errno.EPERM)
        elif contents:
            shutil.copy2(place.actual, private, follow_symlinks=False)
        else:
            Path(private).touch(stat.S_IMODE(mode))

    def remove(self, place: Place, as_folder: bool) -> None:
        if place.is_private:
            (os.rmdir if as_folder else os.unlink)(place.actual)
            return
        self._check_removable(place, as_folder)
        _discard(self._prepare(place))
        self._claim(place.path)

    def _check_removable(self, place: Place, as_folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(place.actual).st_mode) != as_folder:
            raise failure(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self.names(place):
            raise failure(errno.ENOTEMPTY)
        self._check_folder(place)

    def rename(self, source: Place, target: Place) -> None:
        is_folder = stat.S_ISDIR(os.lstat(source.actual).st_mode)
        if source.path == target.path:
            return
        if _within(target.path, source.path):
            raise failure(errno.EINVAL)
        if not source.is_private:
            self._check_folder(source)
        moved = self.for_changing(source)
        if not target.is_private and os.path.lexists(target.actual):
            self.remove(target, is_folder)
            target = self.find(target.path, follow=False)
        os.rename(moved, self.for_creating(target))

    def written(self) -> Iterator[tuple[Path, Path]]:
        """Everything private but folders: the path that the program used, and where it is."""
        return entries_beneath(Path(self._root), Path("/"))

    def deletions(self) -> int:
        """How many real paths the view lacks, of which a whole folder counts as one."""
        paths = (f"{folder}/{name}" for folder, names in self._changed.items() for name in names)
        gone = {p for p in paths if os.path.lexists(p) and not os.path.lexists(self._private(p))}
        return sum(os.path.dirname(path) not in gone for path in gone)


def _discard(private: str, keep_folders: bool = False) -> None:
    if os.path.isdir(private) and not os.path.islink(private):
        if not keep_folders:
            shutil.rmtree(private)
    else:
        Path(private).unlink(missing_ok=True)
