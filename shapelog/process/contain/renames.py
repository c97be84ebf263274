"""In a worker: letting Python rename across the view's mounts, as it could without them.

The kernel refuses to rename from one overlay to another, and without root it refuses to rename
a folder that existed before the run. `mv` copies instead, and so does this.
"""

import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def allow_across_overlays() -> None:
    os.rename = _or_copy(os.rename)
    os.replace = _or_copy(os.replace)


def _or_copy(rename: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rename)
    def rename_or_copy(src: Any, dst: Any, **descriptors: Any) -> None:
        try:
            rename(src, dst, **descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV or descriptors:
                raise
            _move(Path(os.fsdecode(src)), Path(os.fsdecode(dst)), rename)

    return rename_or_copy


def _move(source: Path, target: Path, rename: Callable[..., None]) -> None:
    """The last step is a true rename, so that it fails where one would."""
    is_folder = source.is_dir() and not source.is_symlink()
    with tempfile.TemporaryDirectory(dir=target.parent) as beside:
        copy = Path(beside, "copy")
        if is_folder:
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
        rename(copy, target)
    if is_folder:
        shutil.rmtree(source)
    else:
        source.unlink()
