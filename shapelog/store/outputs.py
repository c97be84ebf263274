"""Checking the file that an output flag names, before any work is done."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from shapelog._util.atomic import behind_links, prepare_file
from shapelog._util.errors import ShapeLogError
from shapelog.store.log_file import open_log
from shapelog.store.places import STATUS_FOLDER


def prepare_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Check where a file that is not a log is to go. `inputs` are what the same command reads.

    Beside logs, the file would break their table.
    """
    if _is_log(path):
        raise ShapeLogError(f"{path} is a log, and would be lost; name another file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise ShapeLogError(f"this command reads {path}, which would be lost; name another file")
    folder = behind_links(path).parent
    if (folder / STATUS_FOLDER).is_dir():
        raise ShapeLogError(f"{folder} is a logs folder; write {path.name} somewhere else")
    prepare_file(path)


def _is_log(path: Path) -> bool:
    with contextlib.suppress(ShapeLogError):
        if path.is_file():
            with open_log(path):
                return True
    return False
