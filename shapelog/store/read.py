"""Reading the rows of logs of any age, as today's columns. Reading never changes a file."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shapelog.errors import ShapeLogError
from shapelog.ops.families import RULES_VERSION
from shapelog.store.columns import conform
from shapelog.store.copies import Holder, Repeat, repeats
from shapelog.store.derive import SOURCE_COLUMNS, derive, with_column
from shapelog.store.parquet import open_attachment, open_parquet
from shapelog.store.places import STATUS_FOLDER, log_files
from shapelog.store.schema import (
    ADDED_IN_FORMAT_2,
    ADDED_IN_FORMAT_3,
    COST_COLUMNS,
    DESCRIPTIVE_COLUMNS,
    FORMAT,
    FORMAT_1,
    SCHEMA,
)
from shapelog.store.status import gpu_peaks

_ESSENTIAL = ("op", "args", "count")  # all else can be derived, or done without
_NAMED_AFTER_FILE = ("run", "model")  # where a file lacks them
_MOST_NOTES = 3
_ROWS_AT_ONCE = 1 << 15  # small chunks keep each later copy of one small
_NEVER_NULL = (*_ESSENTIAL, *_NAMED_AFTER_FILE, "id", "family", "signature")


@contextmanager
def open_log(path: Path) -> Iterator[tuple[pq.ParquetFile, dict]]:
    """Yields the file and its header, which is empty if another tool saved the file."""
    with open_parquet(path, "log", FORMAT, known_by=_ESSENTIAL) as (file, header):
        yield file, header


def has_current_costs(header: dict) -> bool:
    stamp = header.get("rules")
    return header.get("format", 1) > 1 and isinstance(stamp, int) and stamp >= RULES_VERSION


def own_columns(schema: pa.Schema, header: dict) -> list[str]:
    """The file's columns that mean what ours do. A user may have used a name before we did."""
    names = [name for name in SCHEMA.names if name in schema.names]
    if header.get("format") == FORMAT:
        return names
    is_whole_old_log = set(FORMAT_1) <= set(names) and len(ADDED_IN_FORMAT_3.keys() & names) < 3
    if header or is_whole_old_log:
        names = [name for name in names if name not in ADDED_IN_FORMAT_3]
    if header.get("format") == 2:
        return names
    if header or not {"tp", "measured_us", "kernels"} <= set(names):  # it began in format 1
        taken = {c.name for c in schema if ADDED_IN_FORMAT_2.get(c.name, c.type) != c.type}
        return [name for name in names if name not in taken]
    return names


def files_of(path: Path) -> list[Path]:
    """What is read when `--logs` names this file or folder."""
    return log_files(path) if path.is_dir() else [path]


def read_rows(
    path: Path, columns: Sequence[str] = SCHEMA.names, ops: Collection[str] | None = None
) -> pa.Table:
    """The rows of a log file or folder; with `ops`, only those of these overloads.

    A run of which the folder also holds a copy is read once.
    """
    files = files_of(path)
    if not files:
        raise ShapeLogError(f"{path} holds no logs; run `shapelog harvest`, or name other --logs")
    copied = defaultdict(list)
    for repeat in _repeats(files):
        if repeat.is_copy:
            copied[repeat.path].append(repeat.run)
    return pa.concat_tables(_read_other_runs(file, columns, ops, copied[file]) for file in files)


def read_patterns(path: Path) -> pa.Table:
    """The fused patterns of the runs that `read_rows` reads, from the files' footers."""
    files = files_of(path)
    copies = {(repeat.path, repeat.run) for repeat in _repeats(files) if repeat.is_copy}
    parts = [SCHEMA.empty_table()]
    for file in files:
        rows = _read_file(file, SCHEMA.names, None, patterns=True)
        # A user who has filtered a run's calls away may have kept the footer.
        if rows.num_rows and (runs := _runs_in(file, _version(file))):
            kept = [run for run in runs if (file, run) not in copies]
            rows = rows.filter(pc.is_in(rows["run"], pa.array(kept, pa.string())))
        parts.append(rows)
    return pa.concat_tables(parts)


def copy_notes(path: Path) -> list[str]:
    """What the user should know about files of a folder that hold the same run."""
    notes = list(dict.fromkeys(map(str, _repeats(files_of(path)))))
    if len(notes) > _MOST_NOTES:
        return [*notes[:_MOST_NOTES], f"{len(notes) - _MOST_NOTES:,} more files repeat a run"]
    return notes


def _repeats(files: list[Path]) -> list[Repeat]:
    if len(files) < 2:
        return []
    files_by_run = defaultdict(list)
    for file in files:
        for run in _runs_in(file, _version(file)):
            files_by_run[run].append(file)
    found = []
    for run, holders in files_by_run.items():
        if len(holders) > 1:
            found += repeats([_holder(file, run) for file in holders])
    return found


def _version(path: Path) -> object:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:  # which reading it will explain
        return object()
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size


@functools.lru_cache(maxsize=8192)
def _runs_in(path: Path, version: object) -> tuple[str, ...]:
    return tuple(pc.unique(_read_file(path, ["run"], None)["run"]).to_pylist())


@functools.lru_cache(maxsize=8)
def _peaks_in(folder: Path, version: object) -> tuple[pa.Array, pa.Array]:
    peaks = gpu_peaks(folder)
    return pa.array(peaks, pa.string()), pa.array(peaks.values(), pa.int64())


def _holder(path: Path, run: str) -> Holder:
    columns = ["op", "args", "phase", "count"]
    rows = _read_file(path, ["run", *columns], None).filter(pc.field("run") == run)
    calls = set(zip(*(rows[name].to_pylist() for name in columns), strict=True))
    with open_log(path) as (_, header):
        return Holder(path, run, header.get("source"), bool(header), calls)


def _read_other_runs(
    path: Path, columns: Sequence[str], ops: Collection[str] | None, left_out: list[str]
) -> pa.Table:
    if not left_out:
        return _read_file(path, columns, ops)
    rows = _read_file(path, list(dict.fromkeys([*columns, "run"])), ops)
    return rows.filter(~pc.field("run").isin(left_out)).select(columns)


def _read_file(
    path: Path, columns: Sequence[str], ops: Collection[str] | None, patterns: bool = False
) -> pa.Table:
    with open_log(path) as (file, header):
        if patterns and (file := open_attachment(file)) is None:
            return SCHEMA.empty_table().select(columns)
        usable = own_columns(file.schema_arrow, header)
        if not has_current_costs(header):
            usable = [name for name in usable if name not in COST_COLUMNS]
        derivable = (*DESCRIPTIVE_COLUMNS, *COST_COLUMNS)
        to_derive = [name for name in columns if name in derivable and name not in usable]
        needed = {"op", *columns, *(SOURCE_COLUMNS if to_derive else ())}
        if lacks_peak := "gpu_peak_bytes" in needed - set(usable):
            needed.add("run")
        rows = _stored_rows(file, [name for name in usable if name in needed], ops)

    for name in needed - {*rows.column_names, *to_derive}:
        stand_in = path.stem if name in _NAMED_AFTER_FILE else None
        cell = pa.scalar(stand_in, SCHEMA.field(name).type)
        rows = with_column(rows, name, pa.repeat(cell, rows.num_rows))
    if lacks_peak:
        runs, peaks = _peaks_in(path.parent, _version(path.parent / STATUS_FOLDER))
        rows = with_column(rows, "gpu_peak_bytes", peaks.take(pc.index_in(rows["run"], runs)))
    if to_derive:
        rows = derive(path, rows, to_derive)
    return rows.select(columns)


def _stored_rows(file: pq.ParquetFile, columns: list[str], ops: Collection[str] | None) -> pa.Table:
    required = [name for name in _NEVER_NULL if name in columns]
    parts = [pa.schema(map(SCHEMA.field, columns)).empty_table()]
    for group in range(file.num_row_groups):
        if ops is not None:
            names = conform(file.read_row_group(group, ["op"]), SCHEMA, ["op"])
            if not _of_ops(names, ops).num_rows:
                continue
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
            rows = conform(pa.Table.from_batches([batch]), SCHEMA, required)
            parts.append(rows if ops is None else _of_ops(rows, ops))
    return pa.concat_tables(parts)


def _of_ops(rows: pa.Table, ops: Collection[str]) -> pa.Table:
    return rows.filter(pc.is_in(rows["op"], pa.array(ops, pa.string())))
