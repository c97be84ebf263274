"""Reading the rows of a log file or folder. Reading never changes a file."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError
from shapelog.store.copies import repeats
from shapelog.store.log_file import RowKind, read_file
from shapelog.store.places import log_files
from shapelog.store.schema import SCHEMA

_MOST_NOTES = 3


def files_of(path: Path) -> list[Path]:
    """What is read when `--logs` names this file or folder."""
    return log_files(path) if path.is_dir() else [path]


def read_rows(
    path: Path,
    columns: Sequence[str] = SCHEMA.names,
    ops: Collection[str] | None = None,
    kind: RowKind = RowKind.CALLS,
    runs: Collection[str] | None = None,
) -> pa.Table:
    """The rows of a log file or folder; with `ops` or `runs`, only those of these.

    A run of which the folder also holds a copy is read once.
    """
    files = files_of(path)
    if not files:
        raise ShapeLogError(f"{path} holds no logs; run `shapelog harvest`, or name other logs")
    copied = defaultdict(list)
    for repeat in repeats(files):
        if repeat.is_copy:
            copied[repeat.path].append(repeat.run)
    parts = []
    for file in files:
        rows = read_file(file, [*columns, "run"] if file in copied else columns, ops, kind, runs)
        if file in copied:
            rows = rows.filter(~pc.field("run").isin(copied[file]))
        parts.append(rows.select(columns))
    return pa.concat_tables(parts)


def read_regions(path: Path) -> pa.Table:
    """The regions of the runs that `read_rows` reads, each with its own count in `count`."""
    return read_rows(path, kind=RowKind.REGIONS)


def copy_notes(path: Path) -> list[str]:
    """What the user should know about files of a folder that hold the same run."""
    notes = list(dict.fromkeys(map(str, repeats(files_of(path)))))
    if len(notes) > _MOST_NOTES:
        return [*notes[:_MOST_NOTES], f"{len(notes) - _MOST_NOTES:,} more files repeat a run"]
    return notes
