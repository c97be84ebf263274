"""The upper layer of one overlay, in which a contained program's writes land."""

import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_PREFIX = "layer-"


@dataclass(frozen=True)
class Layer:
    """The upper layer of one overlay, which holds what was written to it."""

    home: Path

    @classmethod
    def create(cls, scratch: Path, covered: Path) -> "Layer":
        layer = cls(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=scratch)))
        (layer.home / "covered").write_bytes(bytes(covered))
        layer.work.mkdir()
        layer.upper.mkdir()
        layer.upper.chmod(stat.S_IMODE(covered.stat().st_mode) | stat.S_IRWXU)
        return layer

    @classmethod
    def all_in(cls, scratch: Path) -> list["Layer"]:
        return [cls(home) for home in scratch.glob(f"{_PREFIX}*")]

    @property
    def upper(self) -> Path:
        return self.home / "upper"

    @property
    def work(self) -> Path:
        return self.home / "work"

    def entries(self) -> Iterator[tuple[Path, Path]]:
        """Everything in it but folders: the path that the program used, and where the entry is."""
        covered = Path(os.fsdecode((self.home / "covered").read_bytes()))
        return entries_beneath(self.upper, covered)


def entries_beneath(top: Path, covered: Path) -> Iterator[tuple[Path, Path]]:
    """Each entry but the folders, after the path beneath `covered` that it stands for."""
    for folder, subfolders, files in os.walk(top):
        for entry in (Path(folder, name) for name in (*subfolders, *files)):
            if entry.is_symlink() or not entry.is_dir():
                yield covered / entry.relative_to(top), entry
            else:
                entry.chmod(stat.S_IRWXU)  # the program may have closed it


def is_deletion(entry: Path) -> bool:
    """An overlay marks what was deleted with a character device."""
    return stat.S_ISCHR(entry.lstat().st_mode)
