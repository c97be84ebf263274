"""Writing files whole or not at all, and noticing when they change."""

import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from shapelog._util.errors import ShapeLogError, first_line

T = TypeVar("T")


def until_changed(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Remembers what a function found in a file or folder, for as long as that stays the same."""
    remembered = functools.lru_cache(maxsize=8192)(lambda path, _: read(path))

    @functools.wraps(read)
    def lookup(path: Path) -> T:
        try:
            status = path.stat()
        except OSError:  # which reading it will explain
            return read(path)
        return remembered(path, (status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size))

    return lookup


def _cannot_write(path: Path, error: OSError) -> ShapeLogError:
    cause = os.strerror(error.errno) if error.errno else first_line(error)
    return ShapeLogError(f"cannot write {path}: {cause}; make room or choose another place")


def prepare_folder(folder: Path) -> None:
    """Create a folder and prove that it takes files, before any long work depends on it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder, prefix=".").close()
    except FileExistsError as error:
        raise ShapeLogError(f"{folder} is a file; name a folder instead") from error
    except OSError as error:
        raise _cannot_write(folder, error) from error


def prepare_file(path: Path) -> None:
    """Proves that `atomic` can write this file, before any long work depends on it."""
    if path.is_dir():
        raise ShapeLogError(f"{path} is a folder; name a file instead")
    is_stream = path.parent in (Path("/dev"), Path("/dev/fd"))  # even if redirected to a file
    if is_stream or (path.exists() and not path.is_file()):  # `atomic` would replace it
        raise ShapeLogError(f"{path} is a pipe or a device; name a file instead")
    prepare_folder(behind_links(path).parent)


def behind_links(path: Path) -> Path:
    """Where a write to this path lands."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`, which takes its place once the body has finished."""
    target = behind_links(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        try:
            yield draft
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            if target.exists():
                with suppress(PermissionError):  # some file systems have no modes
                    shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from error
